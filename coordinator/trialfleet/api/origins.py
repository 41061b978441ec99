"""Distinguishing the user's code from the standard library and installed packages."""

import sys
import sysconfig
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec, resolve_name
from pathlib import PurePath
from types import FunctionType, ModuleType

_STDLIB = sysconfig.get_path("stdlib")
_TRIALFLEET_PACKAGES = frozenset({"trialfleet", "trialfleet_broker", "trialfleet_core", "trialfleet_workers"})


def is_user_code(module: str | None) -> bool:
    """Whether the named module is a script, a notebook, or another file outside installed packages."""
    if module == "__main__" or (found := sys.modules.get(module or "")) is None:
        return True
    return is_user_module(found)


def is_user_class(kind: type) -> bool:
    """A class defined in a namespace without `__name__` claims the module "builtins", but has methods."""
    return is_user_code(kind.__module__) or (
        kind.__module__ == "builtins" and any(isinstance(one, FunctionType) for one in vars(kind).values())
    )


def library_globals(module: str) -> dict[int, str]:
    """The names of a library module's global objects, such as its random generator, keyed by object id."""
    names = {} if module == "builtins" or is_user_code(module) else vars(sys.modules[module]).copy()
    return {id(value): name for name, value in names.items()}


def is_user_module(module: ModuleType) -> bool:
    names = vars(module)
    place = names.get("__file__") or next(iter(names.get("__path__", ())), None)
    return module.__name__ == "__main__" or _is_user_path(module.__name__, place)


def import_user_modules(name: str, package: str | None) -> list[ModuleType]:
    """Import a module, and the packages above it, if it is the user's own. Libraries are left unloaded."""
    with suppress(Exception):  # The function will raise the same error when it runs, with a traceback.
        parts = resolve_name(name, package).split(".")
        if (spec := find_spec(parts[0])) is None:
            return []
        if _is_user_path(parts[0], spec.origin or next(iter(spec.submodule_search_locations or ()), None)):
            return [import_module(".".join(parts[:length])) for length in range(1, len(parts) + 1)]
    return []


def _is_user_path(module: str, place: str | None) -> bool:
    if place in (None, "built-in", "frozen") or module.partition(".")[0] in _TRIALFLEET_PACKAGES:
        return False
    path = PurePath(str(place))
    return not (path.is_relative_to(_STDLIB) or {"site-packages", "dist-packages"} & set(path.parts))
