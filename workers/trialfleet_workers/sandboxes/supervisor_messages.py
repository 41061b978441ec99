"""The messages between a worker and its supervisor process."""

import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

START_SECONDS = 120
"""How long a sandbox may take to start or stop. This does not count towards the program's timeout."""
TERMINATE = b"t"
"""A worker sends this, once it has been told the program's process id, to have the program terminated."""


@dataclass(frozen=True)
class ProcessSpec:
    argv: Sequence[str]
    env: dict[str, str]
    cwd: str
    seconds: float
    uses_launcher: bool = False
    """Whether the launcher script starts the program. The timeout then counts from the launcher's first line.
    """
    folder: str = ""
    disk_bytes: int | None = None
    memory_bytes: int | None = None
    oom_file: str | None = None
    """A file that appears when the kernel kills one of the program's processes at the memory limit."""
    processes: int | None = None
    cpus: float | None = None
    cleanup: Sequence[Sequence[str]] = ()
    """Commands that remove the sandbox. They are run however the program ends."""
    grace_seconds: float = 0
    port: int | None = None
    """A loopback port to open in the sandbox's own network, while the launcher waits for a line."""


@dataclass
class ProcessReport:
    status: int | None = None
    """The exit code, or minus the signal; `None` if the supervisor ended it."""
    seconds: float = 0
    limit: str | None = None
    """The `Cause` value of the limit that the program exceeded, or "terminated"."""
    errno: int | None = None
    """Why `argv` could not be executed."""
    port_errno: int | None = None
    """Why `port` could not be opened."""
    launcher: str = ""
    """What the launcher script printed."""
    cleanup_output: list[str] = field(default_factory=list)
    """The standard output of each cleanup command."""

    @property
    def interrupted(self) -> bool:
        """Whether the supervisor was told to stop before the program had ended."""
        return self.status is None and self.limit is None and not (self.errno or self.port_errno)


def run_cleanup(spec: ProcessSpec) -> list[str]:
    outputs = [""] * len(spec.cleanup)
    for index, argv in enumerate(spec.cleanup):
        with suppress(OSError, subprocess.TimeoutExpired):
            done = subprocess.run(
                argv, env=spec.env, stdin=subprocess.DEVNULL, capture_output=True, timeout=60
            )
            outputs[index] = done.stdout.decode(errors="replace")
    return outputs
