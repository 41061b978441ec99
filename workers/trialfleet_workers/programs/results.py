"""How a program ended and what it printed. Messages built here have secrets masked."""

import json
import signal
from dataclasses import dataclass

from trialfleet_core.digests import Json
from trialfleet_workers.sandboxes.interface import (
    DEFAULT_DISK_BYTES,
    DEFAULT_PROCESSES,
    Cause,
    Ending,
    Limits,
)
from trialfleet_workers.sandboxes.output import MAX_OUTPUT_BYTES, Mask, Output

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

    @property
    def failure(self) -> str | None:
        """Why the program did not succeed; `None` if it exited with 0."""
        number, limits = self.ending.number, self.limits
        match self.ending.cause:
            case Cause.EXIT:
                return self.quoting(f"the program exited with {number}") if number else None
            case Cause.SIGNAL:
                return self.quoting(f"the program was ended by {_SIGNALS.get(number, f'signal {number}')}")
            case Cause.TIME:
                limit = f"timeout of {limits.seconds:g} s"
            case Cause.MEMORY:
                limit = f"memory limit of {(limits.memory_bytes or 0) >> 20:,} MB"
            case Cause.DISK:
                limit = f"disk limit of {(limits.disk_bytes or DEFAULT_DISK_BYTES) >> 20:,} MB"
            case Cause.PROCESSES:
                limit = f"max_processes limit of {limits.processes or DEFAULT_PROCESSES:,}"
            case Cause.OUTPUT:
                limit = f"output limit of {MAX_OUTPUT_BYTES >> 30} GB"
        return f"the program passed its {limit}"

    def quoting(self, message: str, output: Output | None = None) -> str:
        """`message`, then the program's last words, by default on standard error, unless it was sealed."""
        words = "" if self.sealed else (output or self.stderr).last_words()
        return f"{message}: {words}" if words else message

    def reply(self) -> Json:
        """Parse the last non-blank line as a JSON object. The caller must mask any text that it records."""
        line = self.stdout.last_line
        if not line:
            raise InvalidReply("the program printed nothing; its last line must be a JSON object")
        if len(line) > self.stdout.max_line_bytes:
            raise InvalidReply(
                f"the program's last line is longer than {self.stdout.max_line_bytes >> 20} MB"
            )
        try:
            reply = json.loads(line.decode("utf-8-sig", errors="replace"))
        except (ValueError, RecursionError):
            reply = None
        if not isinstance(reply, dict):
            raise InvalidReply(self.quoting("the program's last line is not a JSON object", self.stdout))
        return reply
