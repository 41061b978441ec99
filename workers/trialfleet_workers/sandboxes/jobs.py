"""What a worker asks of its supervisor, and what it hears back."""

import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

START_SECONDS = 120
"""How long a sandbox may take to come up. This does not count against the program's own limit."""


@dataclass(frozen=True)
class Job:
    argv: Sequence[str]
    env: dict[str, str]
    cwd: str
    seconds: float
    launched: bool = False
    """The program runs behind the launcher, and its time counts from the launcher's first word."""
    folder: str = ""
    disk_bytes: int | None = None
    memory_bytes: int | None = None
    memory_sign: str | None = None
    """A file that appears once the kernel has killed one of the program's processes for its memory."""
    processes: int | None = None
    cpus: float | None = None
    after: Sequence[Sequence[str]] = ()
    """Commands that take the sandbox down, run however the job ends."""


@dataclass
class Report:
    status: int | None = None
    """The exit code, or minus the signal; `None` if the supervisor ended it."""
    seconds: float = 0
    limit: str | None = None
    errno: int | None = None
    """Why `argv` could not be executed."""
    launcher: str = ""
    after: list[str] = field(default_factory=list)

    @property
    def interrupted(self) -> bool:
        """The supervisor was told to leave before the job had ended."""
        return self.status is None and self.limit is None and self.errno is None


def run_after(job: Job) -> list[str]:
    answers = [""] * len(job.after)
    for index, argv in enumerate(job.after):
        with suppress(OSError, subprocess.TimeoutExpired):
            done = subprocess.run(
                argv, env=job.env, stdin=subprocess.DEVNULL, capture_output=True, timeout=60
            )
            answers[index] = done.stdout.decode(errors="replace")
    return answers
