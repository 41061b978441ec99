"""Reading a study file."""

import math
import re
import tomllib
from datetime import date, time
from pathlib import Path

from trialfleet_core.digests import Json
from trialfleet_core.errors import BadInput
from trialfleet_core.study.spec import StudySpec

MAX_STUDY_BYTES = 2 * 2**20
MAX_NESTING = 32

_TOO_DEEP = f"lists and tables may be nested at most {MAX_NESTING} deep"
# Brackets and dots inside strings and comments are not nesting. Each pattern also matches at the end of the
# text, which keeps the search linear when a string is never closed.
_STRINGS_AND_COMMENTS = re.compile(
    r'"""(?:[^"\\]++|\\.|"(?!""))*+"{0,5}'
    r"|'''(?:[^']++|'(?!''))*+'{0,5}"
    r'|"(?:[^"\\\n]++|\\.)*+"?'
    r"|'[^'\n]*+'?"
    r"|#[^\n]*+",
    re.DOTALL,
)
_COMMON_MISTAKES = (
    (r"^```", "remove the ``` lines around the study"),
    (r"\r", "save the file with Unix or Windows line ends"),
    (r"[\u2018\u2019\u201c-\u201e\u00ab\u00bb]", 'use straight quotation marks ("), not curly ones'),
    (r"[\u00a0\u2000-\u200b\u202f\u3000\ufeff]", "replace the invisible character there with a plain space"),
    (r"\u2212|[=\[,]\s*\u2013", 'write a minus sign as "-"'),
    (r"\\", "write a path with / between folders, or put it in 'single quotes'"),
    (r"^\s*(//|;)|\s(//|;)", 'a comment starts with "#"'),
    (r"^\s*[\w.-]+\s*:", "write key = value, not key: value"),
    (r"[=\[,]\s*(True|False|TRUE|FALSE)\b", "write true and false in lower case"),
    (r"=\s*-?\d+,\d+\s*(#|$)", "write a number with a decimal point, and no comma"),
    (r"[=\[,]\s*-?(\.\d|\d+\.(?!\d)|0\d)", "write a number as 0.5, 5.0 or 7, not as .5, 5. or 07"),
    (r"=\s*(#|$)", "give the key a value, or remove the line"),
    (r"=\s*\[?\s*(?!true\b|false\b)[^\W\d][^=\"']*$", 'put text in quotation marks, as in goal = "max"'),
    (r"\{[^}]*$|,\s*\}", "keep a { table } on one line, with no comma after its last value"),
    (r"^\s*[^\s=\"'\[#]+( +[^\s=\"']+)+\s*=", "put a key that has spaces in quotation marks"),
)


def load_study(path: Path) -> StudySpec:
    """The study in a TOML file, or `BadInput` that begins with the file's name."""
    try:
        tables = _parse(_read(path))
        _check_values(tables, ())
        return StudySpec.parse(tables)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None


def _read(path: Path) -> str:
    try:
        if path.is_dir():
            raise BadInput(f"is a folder; name the study file, such as {path / 'study.toml'}")
        with path.open("rb") as stream:
            data = stream.read(MAX_STUDY_BYTES + 1)
        if len(data) > MAX_STUDY_BYTES:
            raise BadInput(
                f"a study file is limited to {MAX_STUDY_BYTES >> 20} MB; list its options in [options] file"
            )
        return data.decode("utf-8-sig")
    except FileNotFoundError:
        raise BadInput('no such file; "trialfleet init" writes a study to start from') from None
    except OSError as error:
        raise BadInput(f"cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadInput(f"line {line}: is not UTF-8 text; save the file as UTF-8") from None


def _parse(text: str) -> Json:
    _check_nesting(text)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise BadInput(_explain(str(error), text)) from None
    except ValueError:
        raise BadInput("has a number with thousands of digits; put it in quotation marks") from None


def _check_nesting(text: str) -> None:
    """Check nesting before parsing, because tomllib recurses on brackets and is quadratic in a dotted key."""
    depth = dots = 0
    for sign in re.findall(r"[\[\]{}.,=\n]", _STRINGS_AND_COMMENTS.sub("", text)):
        depth += (sign in "[{") - (sign in "]}")
        dots = dots + 1 if sign == "." else 0
        if max(depth, dots) > MAX_NESTING:
            raise BadInput(_TOO_DEEP)


def _explain(message: str, text: str) -> str:
    cause, _, position = message.rpartition(" (at ")
    lines = text.rstrip().split("\n")
    found = re.match(r"line (\d+)", position)
    number = min(int(found[1]), len(lines)) if found else len(lines)
    line = lines[number - 1][:1000].rstrip()
    hint = next((hint for pattern, hint in _COMMON_MISTAKES if re.search(pattern, line)), None)
    if "overwrite" in cause or "twice" in cause or "Duplicate" in cause:
        hint = "give each key and each [table] only once"
    elif "\0" in text:
        hint = "save the file as UTF-8"
    shown = "".join(character if character.isprintable() else " " for character in line[:80]).strip()
    return f"line {number}: is not valid TOML ({cause}): {shown}{f'; {hint}' if hint else ''}"


def _check_values(value: object, path: tuple[str, ...]) -> None:
    """Refuse values that TOML allows but JSON does not, since a study is recorded as JSON."""
    if len(path) > MAX_NESTING:
        raise BadInput(_TOO_DEEP)
    if isinstance(value, dict):
        for key, inner in value.items():
            _check_values(inner, (*path, key))
    elif isinstance(value, list):
        for inner in value:
            _check_values(inner, (*path, ""))
    elif isinstance(value, date | time):
        raise BadInput(f'{_name(path)} has the date or time {value}; write it as text, "{value}"')
    elif isinstance(value, float) and not math.isfinite(value):
        raise BadInput(f'{_name(path)} has {value}; write a finite number, or the text "{value}"')
    elif isinstance(value, int) and value.bit_length() > 1000:
        raise BadInput(f"{_name(path)} has a number with hundreds of digits; put it in quotation marks")


def _name(path: tuple[str, ...]) -> str:
    first, *rest = [part for part in path if part] or [""]
    return f"[{first}] {'.'.join(rest)}" if rest else first
