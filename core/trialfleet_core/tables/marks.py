"""The words with which a table says that a row has no result, as people and the usual tools spell them."""

import re
from collections.abc import Collection
from typing import Literal

from trialfleet_core.space.options import fold
from trialfleet_core.tables.table import Table

Mark = Literal["ok", "failed", "timeout", "pruned", "unmeasured"]

# A cell that has several of these words gets the first mark, so "failed: timed out" is a timeout.
_WORDS: dict[Mark, str] = {
    "timeout": "time ?out|timed ?out|time limit|deadline ?(exceeded)?",
    "failed": "fail(ed|ure|s)?|crash(ed)?|[a-z]*error(ed)?|err|exception|killed|oom ?(killed)?|memout|"
    "out of memory|abort(ed)?|broken|invalid|diverged|(un|not )successful|not ok|segfault",
    "pruned": "pruned?|early ?stop(ped)?|stopped",
    "unmeasured": "(not|never|to be) (yet |been )*(measured|run|done|tested|started|evaluated|finished|"
    "completed?|analy[sz]ed|determined)|not yet|un(measured|tested|finished)|incomplete|n ?m|tb[adc]|to ?do|"
    "planned|pending|a?waiting|queued|scheduled|submitted|staged|candidate|running|in progress|ongoing|"
    "paused|suspended|skip(ped)?|abandoned|cancell?ed|preempt(ed|ing)|interrupted",
    # Ray Tune calls a finished trial "terminated". A change that was measured and not kept is "discard".
    "ok": "ok|success(ful)?|succeeded|completed?|finished|done|terminated|keep|kept|discard(ed)?|"
    "pass(ed)?|valid|measured|good",
}
_NOT_NEGATED = r"(?<!\bno )(?<!\bnot )(?<!without )"
_PATTERNS = {mark: re.compile(rf"{_NOT_NEGATED}\b(?:{words})\b") for mark, words in _WORDS.items()}
_STATUS_NAME = re.compile(r".*status(\W.*)?|(.*[\W_]|run|trial|job)?state|outcome")


def mark_of(text: str) -> Mark | None:
    """What a cell such as "FAIL", "TrialState.PRUNED" or "not measured yet" says, if it is known."""
    words = " ".join(re.findall(r"[^\W_]+", text[:200].casefold()))
    return next((mark for mark, pattern in _PATTERNS.items() if pattern.search(words)), None)


def is_status_column(table: Table, name: str) -> bool:
    """A column named "state" may hold anything, so any but "status" must also have a known word in it."""
    if not _STATUS_NAME.fullmatch(fold(name)):
        return False
    return fold(name) == "status" or any(map(mark_of, table.cells(name).texts))


def status_columns(table: Table, others: Collection[str]) -> list[str]:
    """`others` are the columns that have another use."""
    used = set(map(table.key, others))
    return [name for name in table.names if table.key(name) not in used and is_status_column(table, name)]


def marks_failures(table: Table, name: str) -> bool:
    """Whether a parameter is really a status. A pump's "state" of running or stopped is not one."""
    if not is_status_column(table, name):
        return False
    marks = set(map(mark_of, table.cells(name).texts))
    return bool(marks & {"failed", "timeout", "pruned"}) and ("ok" in marks or fold(name) == "status")
