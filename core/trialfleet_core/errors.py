"""Every error that trialfleet raises on purpose."""

from collections.abc import Iterable
from difflib import get_close_matches
from enum import StrEnum

NEEDS_WSL = (
    "trialfleet needs Linux or macOS. On Windows, use WSL: run `wsl --install`, and install trialfleet there"
)


class TrialfleetError(Exception):
    """A failure whose message is meant for the user, and is shown without a traceback."""


class BadInput(TrialfleetError):
    """A study, file, flag or setting is wrong. Nothing has been recorded."""


class Unreachable(TrialfleetError):
    """The ledger or the broker does not answer, or cannot be used for now."""


class Refused(Unreachable):
    """The broker answered with an error, for example because it is full or read-only."""


class Corrupt(TrialfleetError):
    """A record is damaged or has been edited. The message names the place."""


class FaultKind(StrEnum):
    """Why an attempt gave no result, which decides how often it is tried again."""

    TRANSIENT = "passing"
    PASSING = TRANSIENT  # another name for it, which plug-ins may use
    INVALID = "invalid"  # a reply cannot be used; such replies are counted for each arm
    KILLED = "killed"  # a program was ended by a signal that none of its limits sent
    THROTTLED = "throttled"  # a server's rate limit was reached
    FATAL = "fatal"  # trying again cannot help, so the run pauses at once
    STOPPED = "stopped"  # the run was cancelled or the worker is shutting down, so it is not counted
    MISSING_BLOB = "missing-blob"  # one of the task's inputs is not in the broker
    UNHEALTHY = "unhealthy"  # the worker's machine is at fault, as with a full disk; another may succeed
    BUDGET = (
        "budget"  # the attempt needed more of the budget than it had reserved; the next one reserves more
    )


class Fault(TrialfleetError):
    """A task could not be done. It is never an outcome: the coordinator retries, then pauses the run."""

    def __init__(self, message: str, kind: FaultKind = FaultKind.TRANSIENT, retry_seconds: float = 0) -> None:
        super().__init__(message)
        self.kind = kind
        self.retry_seconds = retry_seconds


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: the closest known word, or else a list of them."""
    names = list(known)
    if near := get_close_matches(word.casefold(), [name.casefold() for name in names], n=1):
        return f'; did you mean "{next(name for name in names if name.casefold() == near[0])}"?'
    if not names:
        return ""
    return f"; there is {', '.join(names[:20])}{', ...' if len(names) > 20 else ''}"
