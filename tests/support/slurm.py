"""A private Slurm of one node on loopback, with its own key, ports and made-up GPUs. It needs root."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from support.servers import free_port, wait_for

CONF = """
ClusterName=check
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket={folder}/munge.socket
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
ReturnToService=2
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4 Gres=gpu:2
PartitionName=main Nodes=localhost Default=YES PriorityTier=1
PartitionName=urgent Nodes=localhost PriorityTier=2
PartitionName=closed Nodes=localhost State=DOWN
"""
# Slurm's daemons listen on the address of the host's name, so they are given the name "localhost".
AS_LOCALHOST = ["unshare", "--uts", "sh", "-c", 'hostname localhost && exec "$@"', "sh"]


class SlurmCluster:
    def __enter__(self):
        self.folder = folder = Path(tempfile.mkdtemp(prefix="trialfleet-slurm-"))
        folder.chmod(0o755)
        self.daemons = []
        self.env = {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": f"{os.environ['PATH']}:/usr/sbin"}
        conf = CONF.format(folder=folder, controller_port=free_port(), node_port=free_port())
        (folder / "slurm.conf").write_text(conf)
        for gpu in range(2):
            os.mknod(folder / f"gpu{gpu}", 0o20600, os.stat(os.devnull).st_rdev)
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
        try:
            self._start("munged", "--foreground", *(f"--{k}={folder}/munge.{v}" for k, v in files.items()))
            wait_for((folder / "munge.socket").exists, "munged to start", 30)
            self._start("slurmctld", "-D")
            self._start("slurmd", "-D", "-N", "localhost")
            wait_for(lambda: "idle" in self.run("sinfo", "-h", "-o", "%T", check=False), "the node", 60)
        except BaseException:
            print(*(log.read_text() for log in folder.glob("*.log")))
            self._stop()
            raise
        return self

    def __exit__(self, *_):
        try:
            self.cancel_all()
        finally:
            self._stop()

    def run(self, *command, check=True):
        done = subprocess.run(command, env=self.env, cwd=self.folder, capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr
        return done.stdout

    def jobs(self, *flags):
        """The state of each job that has not ended, by id."""
        return dict(line.split() for line in self.run("squeue", "-h", "-o", "%i %T", *flags).splitlines())

    def cancel_all(self):
        if jobs := self.jobs():
            self.run("scancel", *jobs, check=False)
        wait_for(lambda: not self.jobs(), "every job to end")

    def _start(self, program, *arguments):
        with (self.folder / f"{program}.log").open("w") as log:
            command = [*AS_LOCALHOST, program, *arguments]
            self.daemons.append(subprocess.Popen(command, env=self.env, stdout=log, stderr=log))

    def _stop(self):
        for daemon in reversed(self.daemons):
            daemon.terminate()
            daemon.wait()
        shutil.rmtree(self.folder)
