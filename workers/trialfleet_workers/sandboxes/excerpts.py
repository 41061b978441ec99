"""Finding the error in a failed program's output.

The error is rarely the last line: runtimes follow it with stack frames, hints and version numbers, and
scripts with cleanup messages. So each line is ranked by its wording, and the last line of the highest rank is
taken. That is a guess, which is why the lines around it are kept too.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

from trialfleet_workers.sandboxes.output import Output

MAX_HEADLINE_LENGTH = 300
MAX_CONTEXT_LENGTH = 600
_MAX_CONTEXT_LINE_LENGTH = 160
_MAX_CONTEXT_LINES = 10
_MAX_RANKED_LENGTH = 1000  # Ranking reads only this much of a line, which bounds the time that it takes.


class Rank(IntEnum):
    """How likely a line is to say why the program failed."""

    NOISE = 0
    PLAIN = 1
    SUSPECT = 2
    ERROR = 3


_ERROR = re.compile(
    r"""(?:Error|Exception)(?:\ \[\w+\])?(?::|$) | \(\w*Error\)$ | ^Error\ in\ .*: | panicked\ at | what\(\):
    | \b(?i:error|fatal|panic)(?:\[\w+\]|\ \w+\d)?: | \b(?:ERROR|FATAL|CRITICAL)\b | Segmentation\ fault""",
    re.VERBOSE,
)
_SUSPECT = re.compile(
    r"""\b(?:error|exception|fatal|fail(?:s|ed|ure)?|cannot|can't|could\ not|couldn't|unable|no\ such|invalid
    | not\ found|missing|denied|refused|unknown|unbound|unexpected|unsupported|illegal|timed\ out|killed
    | abort(?:ed)?|assertion|diverged|out\ of\ memory|no\ space|must|too\ (?:many|large|small))\b
    | \bline\ \d+[:.]""",
    re.VERBOSE | re.IGNORECASE,
)
_NOISE = re.compile(
    r"""^\W*(?:hint|tip|note|help|usage|warn(?:ing)?|in\ addition|did\ you\ mean|traceback|stack\ backtrace
        | for\ (?:more|further|debugging)|see|try|use\ `|run\ with|during\ handling|the\ above\ exception)\b
    | (?-i:Warning:|\bWARN(?:ING)?\b) | ^\++\  | ^\W*$
    | ^\s+(?:at\ |File\ "|from\ \S+:\d|\d+:\ |\.\.\.\ \d+\ more) | ^Calls:\ | ^goroutine\ \d
    | ^[\w.()\ ]{1,30}\ (?:v|version\ )?\d+\.\d+\.\d+\S*$
    | ^Execution\ halted | ^exit\ status\ \d | ^make\S*:\ (?:\*\*\*\ \[|Leaving)
    | ^error:\ (?:aborting\ due\ to|could\ not\ compile)""",
    re.VERBOSE | re.IGNORECASE,
)
# These lines report what followed an error, so each ranks one step below what its wording would give.
_CONSEQUENCE = re.compile(
    r"""\bclean(?:ing|ed)?[\ -]?up\b | shutting\ down | non-zero\ exit | \bexit(?:ed)?\ (?:with|code|status)
    | \b(?:job|command|build|run|script|task|training)\ failed\W*$ | \bsee\ (?:above|the\ log)
    | ^\W*(?:exiting|removing|closing|done|finished|(?:good)?bye) \b | (?-i:\b(?:INFO|DEBUG)\b)""",
    re.VERBOSE | re.IGNORECASE,
)
# These are measurements that only sound like errors, such as "test error: 0.12" and "0 failed".
_MEASUREMENT = re.compile(r"""errors?["']?\s*[:=]?\s*-?\d+\.\d+(?![.\d])|\b0 (?:errors?|failed)""", re.I)
_PROGRESS = re.compile(r"\d%|[=#\u2588]{5}|\dit/s")
_TQDM_BAR = re.compile(r"^.{0,100}?\d%\|[^|]*\|[^\[]*\[[^\]]*\]")
_PYTHON_FRAME = re.compile(r'\s+File ".*", line \d+')
_POINTER = re.compile(r"\s*\|?[\s~-]*\^[\s~^-]*")
_NUMBERED_SOURCE = re.compile(r"\s*\d+ +\|( |$)")
# A time or a thread id would make every occurrence of one error look different.
_VARYING = re.compile(r"^\[?(?:\d{4}-\d\d-\d\d[ T])?\d\d:\d\d:\d\d[.,\d]*Z?\]? *|(?<=') \(\d+\)(?= panicked)")


@dataclass(frozen=True)
class Excerpt:
    rank: Rank = Rank.NOISE
    headline: str = ""
    """The line that most likely holds the error."""
    context: Sequence[str] = ()
    """That line and those around it, in their order."""


def excerpt(output: Output, folder: str = "") -> Excerpt:
    """Find the error in one stream. Secrets are masked, and paths under `folder` are made relative."""
    text = output.text().replace(f"{folder}/", "") if folder else output.text()
    lines = list(_without_source(list(_without_progress(text))))
    if not lines:
        return Excerpt()
    rank, best = max((rank, index) for index, rank in enumerate(_ranks(lines)))
    headline = lines[best].strip()
    if headline.endswith(":") and lines[best + 1 :]:  # R and Rust put the message on the next line.
        headline += f" {lines[best + 1].strip()}"
    return Excerpt(rank, shortened(headline, MAX_HEADLINE_LENGTH), _context(lines, best))


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."


def _without_progress(text: str) -> Iterator[str]:
    """The non-blank lines, without progress bars, lines that were overwritten, and JSON results."""
    for whole in text.split("\n"):
        *overwritten, last = (part[:_MAX_RANKED_LENGTH] for part in whole.rstrip().split("\r"))
        for part in (*filter(_ERROR.search, overwritten), last):
            line = _VARYING.sub("", _TQDM_BAR.sub("", part)).rstrip()
            is_routine = _PROGRESS.search(line) or line.startswith('{"')
            if line and not (is_routine and _rank(line) < Rank.SUSPECT):
                yield line


def _without_source(lines: Sequence[str]) -> Iterator[str]:
    """Drop the source code that a traceback or a compiler quotes, since code often mentions errors."""
    for previous, line, following in zip(["", *lines], lines, [*lines[1:], ""], strict=False):
        is_source = _NUMBERED_SOURCE.match(line) or (_PYTHON_FRAME.match(previous) and line[:4].isspace())
        is_marked = _POINTER.fullmatch(line) or _POINTER.fullmatch(following)
        if not (is_source or is_marked):
            yield line


def _ranks(lines: Sequence[str]) -> Iterator[Rank]:
    """The unindented line that ends a Python traceback is an error whatever it says.

    Python marks a traceback as ignored if it comes from a destructor or an exit handler.
    """
    in_traceback = ignored = False
    for line in lines:
        ignored |= line.startswith("Exception ignored")
        if in_traceback and not line[0].isspace():
            yield Rank.NOISE if ignored else Rank.SUSPECT if _CONSEQUENCE.search(line) else Rank.ERROR
            in_traceback = ignored = False
        else:
            in_traceback |= bool(_PYTHON_FRAME.match(line))
            yield Rank.NOISE if line.startswith("Exception ignored") else _rank(line)


def _rank(line: str) -> Rank:
    if _NOISE.search(line):
        return Rank.NOISE
    words = _MEASUREMENT.sub("", line)
    rank = Rank.ERROR if _ERROR.search(words) else Rank.SUSPECT if _SUSPECT.search(words) else Rank.PLAIN
    return Rank(rank - 1) if _CONSEQUENCE.search(line) else rank


def _context(lines: Sequence[str], best: int) -> list[str]:
    """The lines nearest to `lines[best]`, as many as fit."""
    kept, room = {}, MAX_CONTEXT_LENGTH
    for index in sorted(range(len(lines)), key=lambda index: abs(index - best))[:_MAX_CONTEXT_LINES]:
        line = shortened(lines[index], _MAX_CONTEXT_LINE_LENGTH)
        if (room := room - len(line)) < 0:
            break
        kept[index] = line
    return [kept[index] for index in sorted(kept)]
