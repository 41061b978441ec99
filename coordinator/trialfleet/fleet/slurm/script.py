"""The script of a worker job, and the folder that holds it with the jobs' logs."""

import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from hashlib import sha256

from filelock import FileLock, Timeout

from trialfleet.fleet.settings import HOME, write_secret
from trialfleet_core.errors import BadInput

_WARNING_SECONDS = 90
"""How long before its time limit a job is told to hand its tasks back. Slurm may be 30 s earlier."""
_LOG_TAIL_BYTES = 2000


@dataclass(frozen=True)
class WorkerJob:
    queues: Sequence[str]
    slots: int
    has_gpus: bool
    """Whether each slot has a GPU of its own."""
    flags: Sequence[str]
    """Further flags of `trialfleet worker`."""
    setup: Sequence[str]


class JobFolder:
    """There is one for each broker and set of queues. The compute nodes must see it."""

    def __init__(self, broker_name: str, job: WorkerJob) -> None:
        name = sha256(repr((broker_name, sorted(job.queues))).encode()).hexdigest()[:8]
        self.path = (HOME / "slurm" / name).resolve()
        self.script, self._broker_file = self.path / "worker.sh", self.path / "broker"
        self._job = job

    @contextmanager
    def opened(self, broker_url: str) -> Iterator[None]:
        """The broker's URL is in a file that only this user can read, because Slurm stores scripts."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        (self.path / ".gitignore").write_text("*\n")
        lock = FileLock(self.path / "lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise BadInput("`trialfleet slurm` is already serving these queues from this folder") from None
        try:
            write_secret(self._broker_file, broker_url)
            self.script.write_text(self.script_text())
            yield
        finally:
            self._broker_file.unlink(missing_ok=True)
            lock.release()

    def script_text(self) -> str:
        """The worker replaces the shell, so that it gets the signals that are meant for the batch step."""
        job = self._job
        worker = [sys.executable, "-P", "-m", "trialfleet", "worker", *job.flags, "--stop-timeout", "0"]
        slots = f"--concurrency {job.slots}"
        if job.has_gpus:
            slots += ' --gpus "${CUDA_VISIBLE_DEVICES:?Slurm gave this job no GPU}"'
        lines = [
            "#!/bin/bash",
            "set -e",
            *job.setup,
            f'TRIALFLEET_BROKER="$(cat {shlex.quote(str(self._broker_file))})"',
            "export TRIALFLEET_BROKER",
            f"exec {shlex.join(worker)} {slots}",
        ]
        return "\n".join(lines) + "\n"

    def sbatch_options(self, given: Sequence[str]) -> list[str]:
        """The user's options come last, so that they replace the defaults."""
        names = {option.partition("=")[0] for option in given}
        defaults = [
            "--job-name=trialfleet",
            "--nodes=1",
            "--no-requeue",
            f"--signal=B:USR1@{_warning_seconds(given)}",
            f"--output={str(self.path).replace('%', '%%')}/%j.log",
        ]
        if "--cpus-per-gpu" not in names:  # Slurm refuses the two together
            defaults.append(f"--cpus-per-task={self._job.slots}")
        asks_for_gpus = any(name.startswith(("--gpus", "-G")) for name in names)
        if self._job.has_gpus and not asks_for_gpus:
            defaults.append(f"--gres=gpu:{self._job.slots}")
        return [*defaults, *given]

    def log_summary(self, job: str) -> str:
        """The last line of a job's log, and where the log is."""
        path = self.path / f"{job}.log"
        with suppress(OSError), path.open("rb") as log:
            log.seek(max(path.stat().st_size - _LOG_TAIL_BYTES, 0))
            last = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            return f"{last or 'it printed nothing'} (see {path})"
        return f"it left no log in {self.path}; the compute nodes must be able to write there"


def _warning_seconds(options: Sequence[str]) -> int:
    """A time limit of a few minutes gets a shorter warning, which would otherwise take most of it."""
    limits = re.findall(r" (?:--time[= ]|-t ?)(?:(?:0+:)?(\d+):\d+|(\d+))(?= )", f" {' '.join(options)} ")
    minutes = int("".join(limits[-1])) if limits else 0
    return min(max(5 * minutes, 10), _WARNING_SECONDS) if minutes else _WARNING_SECONDS
