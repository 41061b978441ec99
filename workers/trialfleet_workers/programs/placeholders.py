"""Checking and filling the `{name}` placeholders in a command's arguments."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from trialfleet_core.digests import Json
from trialfleet_core.errors import BadInput, suggestion
from trialfleet_core.space.options import Column, Params, fold

CONDITIONAL = "conditional"
"""The key in `Traits.data` for the names of the parameters that an option may lack."""
OUT = "out"
BUILT_IN = ("seed", OUT)

_BRACES = re.compile(
    r"\{\{(?P<escaped>[^{}]+)\}\}|(?<!\$)\{(?P<whole>(?:(?P<form>flag|each):)?(?P<name>[^{}]+))\}"
)
_NAME = re.compile(r"(?:flag:|each:)?[^\W\d][\w.-]*")
_CODE = re.compile(r"""[\s'"();$%\\]""")
_AWK = frozenset({"print", "next", "exit"})
_OPTION = re.compile(r"--?[^\W\d][\w.-]*")
# Inline code that has a variable of this name, as for an f-string, means that variable by "{out}".
_OWN_OUT = re.compile(r"""(?<![\w-])out\s*(?:,\s*\w+\s*)*=(?!\s*['"]?\{out\})|\b(?:as|for) out\b""")


class Folder(str):
    """The value of `{out}` when it is the output folder, and not a parameter."""


def fill(command: Sequence[str], values: Mapping[str, Any], inactive: Collection[str] = ()) -> list[str]:
    """Put each value in its place, in one pass, so that braces inside a value stay as they are.

    An argument that names an `inactive` parameter is left out. If it is only the placeholder, so is an
    option such as "--momentum" before it, which would otherwise lack its value.
    """
    folded, absent = {fold(name): value for name, value in values.items()}, set(map(fold, inactive))
    filled: list[str] = []
    for previous, argument in zip(["", *command], command, strict=False):
        alone = _BRACES.fullmatch(argument)
        if any(_named(found, absent) for found in _BRACES.finditer(argument)):
            if alone and alone["form"] != "flag" and _OPTION.fullmatch(previous):
                filled.pop()
        elif alone and (name := _named(alone, folded)):
            filled += _arguments(alone, name, folded[name])
        else:
            filled.append(_filled(argument, folded))
    return filled


def fill_only(command: Sequence[str], values: Mapping[str, Any]) -> list[str]:
    """Put these values in their places, and leave every other placeholder and escape as it is."""
    folded = {fold(name): value for name, value in values.items()}
    filled: list[str] = []
    for argument in command:
        if (alone := _BRACES.fullmatch(argument)) and (name := _named(alone, folded)):
            filled += _arguments(alone, name, folded[name])
        else:
            filled.append(_BRACES.sub(lambda found: _text(found, folded), argument))
    return filled


def _filled(argument: str, values: Mapping[str, Any]) -> str:
    if isinstance(values.get(OUT), Folder) and _CODE.search(argument) and _OWN_OUT.search(argument):
        values = {name: value for name, value in values.items() if name != OUT}

    def replacement(found: re.Match[str]) -> str:
        if escaped := found["escaped"]:
            return f"{{{escaped}}}" if fold(escaped) in values or _NAME.fullmatch(escaped) else found[0]
        return _text(found, values)

    return _BRACES.sub(replacement, argument)


def _named(found: re.Match[str], names: Collection[str]) -> str | None:
    """Which of these folded names the placeholder has. A flag may have "-" where its parameter has "_"."""
    if found["escaped"]:
        return None
    name = fold(found["name"])
    spellings = [fold(found["whole"]), name, *([name.replace("-", "_")] if found["form"] == "flag" else [])]
    return next((one for one in spellings if one in names), None)


def _arguments(found: re.Match[str], name: str, value: Any) -> list[str]:
    form = None if name == fold(found["whole"]) else found["form"]
    if form == "flag":
        return [f"--{found['name'].strip()}"] if value else []
    return list(map(_as_argument, value if form == "each" and isinstance(value, list | tuple) else [value]))


def _text(found: re.Match[str], values: Mapping[str, Any]) -> str:
    name = _named(found, values)
    return found[0] if name is None else ",".join(_arguments(found, name, values[name]))


def _as_argument(value: Any) -> str:
    if value is None or isinstance(value, str):
        return str(value or "")
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def unused(command: Sequence[str], names: Sequence[str]) -> list[str]:
    """The parameters that have no placeholder."""
    known = set(map(fold, names))
    used = {_named(found, known) for argument in command for found in _BRACES.finditer(argument)}
    return [name for name in names if fold(name) not in used]


def check(command: Sequence[str], columns: Sequence[Column], key: str) -> Iterator[str]:
    """Raise `BadInput` for an unknown placeholder. If its argument looks like code, yield a warning."""
    names = [*(column.name for column in columns), *BUILT_IN]
    known, by_name = set(map(fold, names)), {fold(column.name): column for column in columns}
    for argument in command:
        is_code = _CODE.search(_BRACES.sub("", argument))
        for found in _BRACES.finditer(argument):
            if (name := found["name"]) is None or name in _AWK:
                continue
            if matched := _named(found, known):
                if found["form"] == "flag" and matched != fold(found["whole"]):
                    _require_boolean(by_name.get(matched), name, key)
                if matched in by_name and by_name[matched].when and len(argument.split()) > 2:
                    yield (
                        f"{key} has {found[0]} inside a longer argument, all of which is left out when "
                        f'"{name}" is inactive; give it an argument of its own'
                    )
                continue
            near = get_close_matches(fold(name), known, cutoff=0.8)
            problem = f"{key} has {found[0]}, which is not a parameter{suggestion(name, names)}"
            if not is_code and (_NAME.fullmatch(name) or (near and _NAME.fullmatch(name.replace(" ", "")))):
                raise BadInput(f"{problem} (for the braces themselves, write {{{found[0]}}})")
            if near and _NAME.fullmatch(name):
                yield problem


def _require_boolean(column: Column | None, name: str, key: str) -> None:
    if column is None or column.range or not all(level in (True, False, None) for level in column.levels):
        raise BadInput(
            f'{key} has {{flag:{name}}}, but the values of "{name}" are not true and false; '
            f'to pass its value, write "--{name}={{{name}}}"'
        )


def conditional_data(columns: Sequence[Column]) -> Json:
    """What `for_option` needs in `Traits.data`."""
    conditional = sorted(column.name for column in columns if column.when)
    return {CONDITIONAL: conditional} if conditional else {}


def for_option(command: Sequence[str], params: Params, seed: int, data: Json, out: str) -> Sequence[str]:
    """The command of one evaluation. `out` is its output folder as the program sees it."""
    inactive = set(map(fold, data.get(CONDITIONAL, ()))) - set(map(fold, params))
    return fill(command, {"seed": seed, OUT: Folder(out), **params}, inactive)
