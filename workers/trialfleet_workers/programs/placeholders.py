"""Checking and filling the `{name}` placeholders in a command's arguments."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches

from trialfleet_core.errors import BadInput, suggestion
from trialfleet_core.space.options import Value, fold

_BRACES = re.compile(r"\{\{(?P<escaped>[^{}]+)\}\}|(?<!\$)\{(?P<name>[^{}]+)\}")
_NAME = re.compile(r"[^\W\d][\w.-]*")
_CODE = re.compile(r"""[\s'"();$%\\]""")
_AWK = frozenset({"print", "next", "exit"})


def fill(command: Sequence[str], values: Mapping[str, Value]) -> list[str]:
    """Put each value in its place, in one pass, so that braces inside a value stay as they are."""
    folded = {fold(name): value for name, value in values.items()}

    def replacement(found: re.Match[str]) -> str:
        if escaped := found["escaped"]:
            return f"{{{escaped}}}" if fold(escaped) in folded or _NAME.fullmatch(escaped) else found[0]
        return _as_argument(folded[name]) if (name := fold(found["name"])) in folded else found[0]

    return [_BRACES.sub(replacement, argument) for argument in command]


def fill_only(command: Sequence[str], values: Mapping[str, Value]) -> list[str]:
    """Put these values in their places, and leave every other placeholder and escape as it is."""
    folded = {fold(name): _as_argument(value) for name, value in values.items()}
    return [
        _BRACES.sub(lambda found: folded.get(fold(found["name"] or ""), found[0]), one) for one in command
    ]


def _as_argument(value: Value) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value)


def check(command: Sequence[str], names: Sequence[str], key: str) -> Iterator[str]:
    """Raise `BadInput` for an unknown placeholder. If its argument looks like code, yield a warning."""
    known = {fold(name) for name in names}
    for argument in command:
        is_code = _CODE.search(_BRACES.sub("", argument))
        for found in _BRACES.finditer(argument):
            name = found["name"]
            if name is None or fold(name) in known or name in _AWK:
                continue
            near = get_close_matches(fold(name), known, cutoff=0.8)
            problem = f"{key} has {{{name}}}, which is not a parameter{suggestion(name, names)}"
            if not is_code and (_NAME.fullmatch(name) or (near and _NAME.fullmatch(name.replace(" ", "")))):
                raise BadInput(f"{problem} (for the braces themselves, write {{{{{name}}}}})")
            if near and _NAME.fullmatch(name):
                yield problem
