"""Submitting, listing and cancelling the Slurm jobs that run one script."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from trialfleet_broker.urls import masked
from trialfleet_core.errors import BadInput, Unreachable

_COMMAND_SECONDS = 120
_ENDED_WELL = ("COMPLETED", "CANCELLED", "TIMEOUT", "PREEMPTED", "DEADLINE", "NODE_FAIL", "REVOKED")
_FAILED = ("FAILED", "OUT_OF_MEMORY", "BOOT_FAIL")
_REFUSED_OPTIONS = {
    ("--array", "-a"): "each worker is a job of its own; use --max-jobs",
    ("--wrap",): "the job's command is the worker; use --setup to run something before it",
    ("--wait", "-W", "--test-only"): "each job must be submitted without waiting for it",
    ("--clusters", "-M"): "set SLURM_CLUSTERS instead, so that squeue and scancel use that cluster too",
}
# Slurm stores a job's environment, and workers must not have the ledger. The others would hide jobs from
# squeue, or change what sbatch and scancel do.
_WITHHELD_PREFIXES = (
    *("TRIALFLEET_LEDGER", "TRIALFLEET_BROKER", "TRIALFLEET_NOTIFY", "PGPASSWORD"),
    *("TRIALFLEET_DASHBOARD_AUTH", "TRIALFLEET_FLOWER_AUTH"),
    *("SQUEUE_", "SCANCEL_", "SBATCH_ARRAY_INX", "SBATCH_WAIT"),
)


@dataclass(frozen=True)
class Job:
    id: str
    state: str
    reason: str

    @property
    def failed(self) -> bool:
        return self.state in _FAILED

    @property
    def ended(self) -> bool:
        return self.failed or self.state in _ENDED_WELL


def check_options(options: Sequence[str]) -> None:
    """Refuse the options of `sbatch` with which one call would not give one worker."""
    for before, option in pairwise(["=", *options]):
        is_no_value = "=" in before or not before.startswith("-") or _is_script(option)
        if is_no_value and not option.startswith("-"):
            raise BadInput(
                f'"{option}" is not an option of sbatch; trialfleet writes the job\'s script itself, '
                "and --setup adds lines to it"
            )
        name = option.partition("=")[0] if option.startswith("--") else option[:2]
        for names, why in _REFUSED_OPTIONS.items():
            if name in names:
                raise BadInput(f"sbatch's {name} cannot be used: {why}")


def _is_script(word: str) -> bool:
    """After an option such as `--exclusive`, sbatch would run it in place of the worker's."""
    with suppress(OSError):
        if Path(word).is_file():
            with open(word, "rb") as file:
                return file.read(2) == b"#!"
    return False


def require_slurm() -> None:
    for program in ("sbatch", "squeue", "scancel"):
        if not shutil.which(program):
            raise BadInput(f"{program} is not on PATH; run this on a machine that can submit Slurm jobs")


class Jobs:
    """A job is ours if we submitted it, or if it is this user's and runs our script.

    So a later process finds the jobs of an earlier one, and a job's name is the user's to choose.
    Any method may raise `Unreachable`.
    """

    def __init__(self, script: Path, options: Sequence[str], urls: Sequence[str]) -> None:
        """Slurm gets no variable that holds one of `urls` with its password, whatever the variable's name."""
        self._script, self._options = script, options
        secrets = [url for url in urls if masked(url) != url]
        self._env = {
            name: value
            for name, value in os.environ.items()
            if not (name.upper().startswith(_WITHHELD_PREFIXES) or any(url in value for url in secrets))
        }
        self._submitted: set[str] = set()

    def check(self) -> None:
        """Raise `BadInput` if Slurm would never accept such a job. A limit on the user's jobs may pass."""
        try:
            self._run("sbatch", "--test-only", *self._options, str(self._script))
        except Unreachable as error:
            if "MaxSubmit" not in str(error):
                raise BadInput(str(error)) from None

    def submit(self) -> str:
        answer = self._run("sbatch", "--parsable", *self._options, str(self._script))
        self._submitted.add(job := answer.strip().rpartition("\n")[2].partition(";")[0])
        return job

    def listed(self) -> list[Job]:
        """Slurm goes on listing a job for some minutes after its end."""
        flags = (f"--user={os.getuid()}", "--all", "--states=all", "--noheader", "--format=%i|%T|%r|%o")
        rows = (line.split("|", 3) for line in self._run("squeue", *flags).splitlines())
        jobs = [
            Job(*row[:3])
            for row in rows
            if len(row) == 4 and (row[0] in self._submitted or row[3] == str(self._script))
        ]
        self._submitted &= {job.id for job in jobs}  # Slurm uses an id again in the end
        return jobs

    def cancel(self, jobs: Sequence[Job], *flags: str) -> None:
        if jobs:  # without an id, scancel would take every job that its flags match
            self._run("scancel", "--quiet", *flags, *(job.id for job in jobs))

    def _run(self, *command: str) -> str:
        try:
            done = subprocess.run(
                command,
                env=self._env,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_COMMAND_SECONDS,
                start_new_session=True,  # Ctrl-C must not end sbatch between submitting and printing the id
            )
        except (subprocess.TimeoutExpired, OSError) as error:
            raise Unreachable(f"{command[0]} failed: {error}") from None
        if done.returncode:
            raise Unreachable(f"{command[0]} failed: {'; '.join(done.stderr.strip().splitlines())}")
        return done.stdout
