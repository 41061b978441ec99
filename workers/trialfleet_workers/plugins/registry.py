"""Finding a plug-in's class by its role, kind and version."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import entry_points
from typing import Any

from trialfleet_core.errors import BadInput, suggestion

_registered: dict[tuple[str, str], type] = {}


def find(role: str, kind: str, version: str | None = None) -> Any:
    """The class of this `kind` for a role such as "forecaster", in this version or else the newest."""
    newest: Any = _registered.get((role, kind)) or _installed(role, kind)
    if version is None:
        return newest
    for plugin in (newest, *newest.earlier_versions):
        if plugin.version == version:
            return plugin
    raise BadInput(
        f'the run uses version {version} of the {role} "{kind}", but version {newest.version} is '
        "installed here and does not provide it"
    )


@contextmanager
def registered(role: str, kind: str, plugin: type) -> Iterator[None]:
    """Use `plugin` in this process, in place of any entry point of that kind, until the block ends."""
    _registered[role, kind] = plugin
    try:
        yield
    finally:
        del _registered[role, kind]


@cache
def _installed(role: str, kind: str) -> Any:
    group = entry_points(group="trialfleet.sandboxes" if role == "sandbox" else f"trialfleet.{role}s")
    if kind not in group.names:
        raise BadInput(f'there is no {role} of kind "{kind}"{suggestion(kind, sorted(group.names))}')
    try:
        return group[kind].load()
    except Exception as error:
        raise BadInput(f'the {role} "{kind}" is installed but does not load: {error!r}') from error
