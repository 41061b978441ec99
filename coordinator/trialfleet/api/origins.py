"""Telling the user's own code from that of Python and of installed libraries."""

import sys
import sysconfig
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec, resolve_name
from pathlib import PurePath
from types import FunctionType, ModuleType

_STANDARD = sysconfig.get_path("stdlib")
_OURS = frozenset({"trialfleet", "trialfleet_broker", "trialfleet_core", "trialfleet_workers"})


def is_own(module: str | None) -> bool:
    """Whether the module of this name is a script, a notebook, or a file that no installer put there."""
    if module == "__main__" or (found := sys.modules.get(module or "")) is None:
        return True
    return is_own_module(found)


def is_own_class(kind: type) -> bool:
    """A class that is defined in a namespace with no name claims to be built in."""
    return is_own(kind.__module__) or (
        kind.__module__ == "builtins" and any(isinstance(one, FunctionType) for one in vars(kind).values())
    )


def fixtures(module: str) -> dict[int, str]:
    """By id, the names of the objects that a library's module holds, such as its random generator."""
    names = {} if module == "builtins" or is_own(module) else vars(sys.modules[module]).copy()
    return {id(value): name for name, value in names.items()}


def is_own_module(module: ModuleType) -> bool:
    names = vars(module)
    place = names.get("__file__") or next(iter(names.get("__path__", ())), None)
    return module.__name__ == "__main__" or _is_own_place(module.__name__, place)


def own_imports(name: str, package: str | None) -> list[ModuleType]:
    """Import a module, and the packages above it, if it is the user's own. Libraries are left unloaded."""
    with suppress(Exception):  # the function will meet the same error, and fail with its traceback
        parts = resolve_name(name, package).split(".")
        if (spec := find_spec(parts[0])) is None:
            return []
        if _is_own_place(parts[0], spec.origin or next(iter(spec.submodule_search_locations or ()), None)):
            return [import_module(".".join(parts[:length])) for length in range(1, len(parts) + 1)]
    return []


def _is_own_place(module: str, place: str | None) -> bool:
    if place in (None, "built-in", "frozen") or module.partition(".")[0] in _OURS:
        return False
    path = PurePath(str(place))
    return not (path.is_relative_to(_STANDARD) or {"site-packages", "dist-packages"} & set(path.parts))
