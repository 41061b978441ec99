"""A function's fingerprint: a digest of its code and of the values and the user's code that it reaches.

A change that is missed brings back stale results, while a needless new id only costs time. So whatever
can be read is read, and only the function's own state is left out: tallies, which its code shows, and
whatever else it is seen to change during a run.
"""

import copyreg
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from hashlib import sha256
from io import IOBase
from pickle import PickleBuffer
from types import CellType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

from trialfleet.api.bytecode import Names, meaning, names_in
from trialfleet.api.origins import fixtures, is_own, is_own_class, is_own_module, own_imports
from trialfleet_core.errors import BadInput

MAX_VALUES = 5_000_000

_Tally = tuple[int, str]
"""A variable: the id of its cell or of its module's namespace, and its name."""

_SCALARS = frozenset({type(None), type(...), bool, float, complex, str})
_MACHINERY = frozenset(
    {"_thread", "asyncio", "concurrent", "logging", "multiprocessing", "queue", "threading"}
)
_CLASS_RECORDS = frozenset({"_abc_impl", "_value2member_map_"})
_UNSEEN = b"unseen"

_before_runs: dict[tuple[int, bytes], bytes] = {}
"""For an object's id and the digest that a run left it with, the digest that it had before."""


@contextmanager
def fingerprinted(function: Callable[..., Any]) -> Iterator[str]:
    """Give the fingerprint. What changes in place during the block is no edit, for this process."""
    try:
        reading = _read(function, {})
    except RecursionError:
        raise BadInput(_too_much("is nested too deeply")) from None
    try:
        yield reading.fingerprint
    finally:
        with suppress(BadInput, RecursionError):
            _read(function, reading.variables)


def _too_much(problem: str) -> str:
    return (
        f"the data that the evaluator reaches {problem} to enter the run's id; "
        "keep it in arrays or data frames, or load it inside the function"
    )


def _read(function: Callable[..., Any], before: dict[int, tuple[object, bytes]]) -> "_Reading":
    """One function may read a variable before another shows it to be a tally. Then start again."""
    tallies: set[_Tally] = set()
    while True:
        reading = _Reading(function, tallies, before)
        if not tallies & reading.consulted:
            return reading


class _Reading:
    def __init__(
        self, function: Callable[..., Any], tallies: set[_Tally], before: dict[int, tuple[object, bytes]]
    ) -> None:
        self.variables: dict[int, tuple[object, bytes]] = {}
        """By id, the value of each variable and the digest that it counted as."""
        self.consulted: set[_Tally] = set()
        self._tallies, self._before = tallies, before
        self._digests: dict[int, tuple[object, bytes]] = {}
        self._modules: dict[int, ModuleType] = {}
        self._attributes: set[str] = set()
        self._fixtures = cache(fixtures)
        self._wanted: deque[tuple[dict[str, Any], str]] = deque()
        self._count = 0
        root = self._variable(function)
        self.fingerprint = _joined("function", [root, *sorted(self._globals())]).hex()
        self._digests.clear()  # it may hold copies of large data, and the reading lasts as long as the run

    def _globals(self) -> Iterator[bytes]:
        """Globals stand beside the function, not within it, so that no change to one is put down to a run."""
        while True:
            for namespace in map(vars, list(self._modules.values())):
                self._wanted += ((namespace, name) for name in sorted(self._attributes & namespace.keys()))
            count = len(self.consulted)
            while self._wanted:
                namespace, name = self._wanted.popleft()
                place = id(namespace), name
                if name in namespace and place not in self.consulted and place not in self._tallies:
                    self.consulted.add(place)
                    yield _joined(name, [self._variable(namespace[name])])
            if len(self.consulted) == count:
                return

    def _variable(self, value: object) -> bytes:
        digest = self._digest(value)
        if id(value) in self._before:
            _before_runs[id(value), digest] = self._before[id(value)][1]
        digest = _before_runs.get((id(value), digest), digest)
        self.variables[id(value)] = value, digest
        return digest

    def _digest(self, value: Any) -> bytes:
        self._count += 1
        if self._count > MAX_VALUES:
            raise BadInput(_too_much(f"has more than {MAX_VALUES:,} separate values, too many"))
        kind = type(value)
        if kind in _SCALARS:
            return repr(value).encode(errors="backslashreplace")
        if kind is int:
            return b"%#x" % value
        if id(value) not in self._digests:
            self._digests[id(value)] = value, b"cycle"
            self._digests[id(value)] = value, _joined(kind.__name__, self._parts(value))
        return self._digests[id(value)][1]

    def _parts(self, value: Any) -> Iterable[bytes]:
        kind = type(value)
        if kind in (bytes, bytearray):
            return [value]
        if kind is PickleBuffer:  # an array's own memory
            return [value.raw()]
        if kind in (list, tuple):
            return map(self._digest, tuple(value))
        if kind in (dict, MappingProxyType):
            return [self._digest(part) for item in value.copy().items() for part in item]
        if kind in (set, frozenset):
            return sorted(map(self._digest, value.copy()))
        if kind is CodeType:
            return [self._digest(meaning(value))]
        if kind is FunctionType:
            return self._function(value)
        if issubclass(kind, type):
            return self._class(value)
        if issubclass(kind, ModuleType):
            if is_own_module(value):
                self._modules[id(value)] = value
            return [value.__name__.encode()]
        if name := self._fixtures(kind.__module__).get(id(value)):
            return [self._digest(kind), name.encode()]
        return [self._digest(kind), *map(self._digest, _contents(value))]

    def _function(self, function: FunctionType) -> list[bytes]:
        code, module = function.__code__, function.__globals__.get("__name__")
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if not is_own(module):  # a library's, but it may wrap the user's
            held = [value for value in map(_held, cells.values()) if _is_setting(value)]
            return [self._digest([module, code.co_qualname, vars(function).get("__wrapped__"), held])]
        self._note(names_in(code), function.__globals__, cells)
        parts = [self._digest(code), self._variable(vars(function))]
        parts += map(self._variable, (*(function.__defaults__ or ()), function.__kwdefaults__))
        for name, cell in cells.items():
            if (id(cell), name) not in self._tallies:
                self.consulted.add((id(cell), name))
                parts.append(_joined(name, [self._variable(_held(cell))]))
        return parts

    def _note(self, names: Names, namespace: dict[str, Any], cells: dict[str, CellType]) -> None:
        for name in names.assigned | names.gathering:
            value = _held(cells[name]) if name in cells else namespace.get(name)
            if name in names.assigned or isinstance(value, list | set | deque):
                self._tallies.add((id(cells.get(name, namespace)), name))
        self._wanted += ((namespace, name) for name in sorted(names.read) if not name.startswith("__"))
        self._attributes |= {name for name in names.attributes if not name.startswith("__")}
        for name in sorted(names.imports):
            self._modules |= {
                id(module): module for module in own_imports(name, namespace.get("__package__"))
            }

    def _class(self, kind: type) -> list[bytes]:
        if not is_own_class(kind):
            return [f"{kind.__module__}.{kind.__qualname__}".encode()]
        members = {name: member for name, member in sorted(vars(kind).items()) if _is_written(name, member)}
        return [kind.__name__.encode(), self._digest(kind.__bases__), self._digest(members)]


def _contents(value: Any) -> list[object]:
    """What makes up any other object: as a rule, what pickling it would keep."""
    kind = type(value)
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, cached_property):
        return [value.func]
    if isinstance(value, Iterator | IOBase) or kind.__module__.partition(".")[0] in _MACHINERY:
        return [_UNSEEN] if not is_own_class(kind) else [getattr(value, "__dict__", None)]
    try:
        if callable(value) and hasattr(value, "__wrapped__") or isinstance(value, classmethod):  # noqa: RUF021
            return [value.__wrapped__, vars(value) if is_own_class(kind) else None]
        reduced = copyreg.dispatch_table.get(kind, lambda one: one.__reduce_ex__(5))(value)
        if isinstance(reduced, str):
            return [reduced]
        return [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]
    except Exception:
        return [getattr(value, "__dict__", None) if is_own_class(kind) else _UNSEEN]


def _is_setting(value: object) -> bool:
    """Whether a value in a library's closure is something that the user gave it, not its workings."""
    return callable(value) or type(value) in (*_SCALARS, int, tuple)


def _is_written(name: str, member: object) -> bool:
    """Whether a member of a class comes from its author, and not from Python's bookkeeping."""
    if not name.startswith("__") or name == "__pydantic_fields__":
        return name not in _CLASS_RECORDS
    return isinstance(member, FunctionType | staticmethod | classmethod) or hasattr(member, "__wrapped__")


def _held(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _joined(label: str, parts: Iterable[bytes]) -> bytes:
    whole = sha256(label.encode() + b"\0")
    for part in parts:
        whole.update(b"%d:" % len(part))
        whole.update(part)
    return whole.digest()
