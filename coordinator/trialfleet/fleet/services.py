"""One service of a local fleet: a child process that can be restarted, and cannot outlive this process."""

import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from signal import Signals

# The shell starts a watcher in the background and then becomes the service. The watcher reads a pipe whose
# other end only this process holds, and kills the service's process group when the pipe closes. The kernel
# closes it however this process ends, even by `kill -9`.
_DIE_WITH_PARENT = """
exec 3<&0 </dev/null
( { trap '' INT TERM HUP; read -r _ <&3; kill -s KILL 0; } & )
exec "$@" 3<&-
"""
_DEATHS, _WITHIN_SECONDS = 5, 120


class Service:
    def __init__(
        self, name: str, command: Sequence[str], env: Mapping[str, str], relay: Callable[[str, str], None]
    ) -> None:
        self.name = name
        self._command, self._env, self._relay = command, env, relay
        self._deaths: deque[float] = deque(maxlen=_DEATHS)
        self.start()

    def start(self) -> None:
        """Use a new session, so that Ctrl-C reaches only this process, which stops the services in order."""
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _DIE_WITH_PARENT, f"trialfleet-{self.name}", *self._command],
            env=self._env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._read, args=(self._process.stdout,), daemon=True)
        self._reader.start()

    def _read(self, lines: Iterable[str]) -> None:
        for line in lines:
            with suppress(OSError):  # keep reading if the terminal is gone, or the service would block
                self._relay(self.name, line.rstrip())

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def reap(self) -> str:
        """Kill the processes that a dead service left behind, and return how it ended."""
        self.kill()
        self._deaths.append(time.monotonic())
        code = self._process.returncode
        if code >= 0:
            return f"exited with code {code}"
        return f"was killed by {Signals(-code).name if -code in list(Signals) else f'signal {-code}'}"

    @property
    def keeps_dying(self) -> bool:
        return len(self._deaths) == _DEATHS and self._deaths[-1] - self._deaths[0] < _WITHIN_SECONDS

    def terminate(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        """Kill its whole process group. The output pipe closes when the last process of the group is gone."""
        self._process.kill()
        assert self._process.stdin
        self._process.stdin.close()
        self._process.wait()
        self._reader.join(timeout=2)
