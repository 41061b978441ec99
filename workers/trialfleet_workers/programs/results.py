"""How a program ended and what it printed. Messages built here have secrets masked."""

import json
import signal
from collections.abc import Mapping
from dataclasses import dataclass

from trialfleet_core.digests import Json
from trialfleet_workers.sandboxes.excerpts import MAX_HEADLINE_LENGTH, Excerpt, Rank, excerpt, shortened
from trialfleet_workers.sandboxes.interface import (
    DEFAULT_DISK_BYTES,
    DEFAULT_PROCESSES,
    Cause,
    Ending,
    Limits,
)
from trialfleet_workers.sandboxes.output import MAX_OUTPUT_BYTES, Mask, Output

OVER_LIMIT = "the program passed its"
"""How the reason starts if a limit ended the program. Recorded reasons are matched against it."""
_SIGNALS = {number.value: number.name for number in signal.Signals}


class InvalidReply(Exception):
    """The program's last line is not a JSON object. The message is safe to record."""


@dataclass(frozen=True)
class ProgramResult:
    ending: Ending
    limits: Limits
    stdout: Output
    stderr: Output
    mask: Mask
    sealed: bool
    folder: str
    """The work folder as the program saw it. It is left out of messages, since it differs on every run."""

    @property
    def failure(self) -> str | None:
        """Why the program did not succeed; `None` if it exited with 0."""
        number = self.ending.number
        match self.ending.cause:
            case Cause.EXIT:
                return self.explain(f"the program exited with {number}") if number else None
            case Cause.SIGNAL:
                name = _SIGNALS.get(number, f"signal {number}")
                return self.explain(f"the program was ended by {name}", Rank.SUSPECT)
            case Cause.TERMINATED:
                return "the program was terminated"
        # The limit is the cause, so any error that was printed goes below the first line.
        errors = {name: one for name, one in self._excerpts().items() if one.rank is Rank.ERROR}
        return f"{OVER_LIMIT} {self.limit}{_context(errors)}"

    @property
    def limit(self) -> str | None:
        """The limit that ended the program, if one did, in words."""
        limits = self.limits
        return {
            Cause.TIME: f"timeout of {limits.seconds:g} s",
            Cause.MEMORY: f"memory limit of {(limits.memory_bytes or 0) >> 20:,} MB",
            Cause.DISK: f"disk limit of {(limits.disk_bytes or DEFAULT_DISK_BYTES) >> 20:,} MB",
            Cause.PROCESSES: f"max_processes limit of {limits.processes or DEFAULT_PROCESSES:,}",
            Cause.OUTPUT: f"output limit of {MAX_OUTPUT_BYTES >> 30} GB",
        }.get(self.ending.cause)

    def explain(self, message: str, min_rank: Rank = Rank.NOISE) -> str:
        """`message` and the likeliest error in the output, on one line, followed by the output around it.

        A line that ranks below `min_rank` is kept out of the first line, by which failures are grouped.
        """
        excerpts = self._excerpts()
        best = max(excerpts.values(), key=lambda one: one.rank, default=Excerpt())
        if best.rank is Rank.ERROR:
            excerpts = {name: one for name, one in excerpts.items() if one.rank >= Rank.SUSPECT}
        if not best.headline or best.rank < min_rank:
            return message + _context(excerpts)
        further = {name: one for name, one in excerpts.items() if list(one.context) != [best.headline]}
        return f"{message}: {best.headline}{_context(further)}"

    def explain_briefly(self, message: str) -> str:
        """The first line of `explain`, for use inside a longer sentence."""
        return self.explain(message).partition("\n")[0]

    def _excerpts(self) -> dict[str, Excerpt]:
        """Standard error is first, so that it wins a tie. Nothing is quoted from a sealed evaluation."""
        if self.sealed:
            return {}
        stderr, stdout = excerpt(self.stderr, self.folder), excerpt(self.stdout, self.folder)
        return {"standard error": stderr, **({"standard output": stdout} if stdout.rank else {})}

    def reply(self) -> Json:
        """Parse the last non-blank line as a JSON object. The caller must mask any text that it records."""
        line = self.stdout.last_line
        if not line:
            problem = "the program printed nothing on standard output, where it must end with a JSON object"
            raise InvalidReply(self.explain(problem, Rank.SUSPECT))
        if len(line) > self.stdout.max_line_bytes:
            raise InvalidReply(
                f"the program's last line is longer than {self.stdout.max_line_bytes >> 20} MB"
            )
        try:
            reply = json.loads(line.decode("utf-8-sig", errors="replace"))
        except (ValueError, RecursionError):
            reply = None
        if not isinstance(reply, dict):
            raise InvalidReply(self._explain_last_line())
        return reply

    def _explain_last_line(self) -> str:
        """A script that ignores the failure of one of its commands exits with 0, but prints that error."""
        problem = "the program's last line is not a JSON object"
        if self.sealed:
            return problem
        if any(one.rank >= Rank.SUSPECT for one in self._excerpts().values()):
            return self.explain(f"{problem}, and it printed an error")
        last = (self.stdout.text().strip().splitlines() or [""])[-1].strip()
        return f"{problem}: {shortened(last, MAX_HEADLINE_LENGTH)}"


def _context(excerpts: Mapping[str, Excerpt]) -> str:
    return "".join("\n  ".join([f"\n{name}:", *one.context]) for name, one in excerpts.items() if one.context)
