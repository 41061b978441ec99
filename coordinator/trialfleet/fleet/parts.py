"""A part of a local fleet: a process that can be started again, and cannot outlive this one."""

import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from signal import Signals

# The part takes the shell's place. Beside it, in its process group, a watcher waits on a pipe that only we
# hold, and kills the group when that closes. The kernel closes it however we end, `kill -9` included.
_TIED = """
exec 3<&0 </dev/null
( { trap '' INT TERM HUP; read -r _ <&3; kill -s KILL 0; } & )
exec "$@" 3<&-
"""
_DEATHS, _WITHIN_SECONDS = 5, 120


class Part:
    def __init__(
        self, name: str, command: Sequence[str], env: Mapping[str, str], relay: Callable[[str, str], None]
    ) -> None:
        self.name = name
        self._command, self._env, self._relay = command, env, relay
        self._deaths: deque[float] = deque(maxlen=_DEATHS)
        self.start()

    def start(self) -> None:
        """In a session of its own, so that Ctrl-C reaches us alone and the parts stop in order."""
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _TIED, f"trialfleet-{self.name}", *self._command],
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
            with suppress(OSError):  # a part must not block on its output because our terminal is gone
                self._relay(self.name, line.rstrip())

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def bury(self) -> str:
        """Clear away what a dead part left, and say how it ended."""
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
        """End its whole process group. The group's output closes when the last of it is gone."""
        self._process.kill()
        assert self._process.stdin
        self._process.stdin.close()
        self._process.wait()
        self._reader.join(timeout=2)
