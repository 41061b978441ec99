"""Two network namespaces joined by a cable. The machine's own network is neither used nor changed."""

import os
import subprocess

HUB_ADDRESS = "192.0.2.1"
_AS_ROOT = os.geteuid() == 0


class Network:
    """`hub` and `outpost` are prefixes that run a command on one side."""

    def __enter__(self):
        self._holders = []
        self.hub = self._namespace(["unshare", "--net", *([] if _AS_ROOT else ["--map-root-user"])])
        self.outpost = self._namespace([*self.hub, "unshare", "--net"])
        self._ip(self.hub, f"link add near type veth peer name far netns {self._holders[1].pid}")
        for side, end, address in ((self.hub, "near", HUB_ADDRESS), (self.outpost, "far", "192.0.2.2")):
            for command in (f"address add {address}/30 dev {end}", f"link set {end} up", "link set lo up"):
                self._ip(side, command)
        return self

    def __exit__(self, *_):
        for holder in self._holders:
            holder.communicate()

    def cut(self):
        self._ip(self.outpost, "link set far down")

    def mend(self):
        self._ip(self.outpost, "link set far up")

    def _namespace(self, unshare):
        """It lasts as long as a `cat` inside it, whose echo shows that it exists."""
        holder = subprocess.Popen([*unshare, "cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self._holders.append(holder)
        holder.stdin.write(b"\n")
        assert holder.stdout.read(1), "cannot make a network namespace"
        user = [] if _AS_ROOT else ["--user", "--preserve-credentials"]
        return ["nsenter", f"--target={holder.pid}", "--net", *user]

    @staticmethod
    def _ip(side, command):
        path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
        subprocess.run([*side, "ip", *command.split()], check=True, env={"PATH": path})
