"""A function's fingerprint: a digest of its code, and of the values and user code that it refers to.

Missing a change would reuse stale results, whereas an unnecessary new run id only costs time. So everything
readable is included, except the function's own mutable state. That state is the variables that its code
assigns or appends to, such as a call counter, and anything else that is seen to change during a run.

Fingerprints are part of run ids, so the bytes that are hashed here must not change.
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

from trialfleet.api.bytecode import Names, names_in, normalized_code
from trialfleet.api.origins import (
    import_user_modules,
    is_user_class,
    is_user_code,
    is_user_module,
    library_globals,
)
from trialfleet_core.errors import BadInput

MAX_VALUES = 5_000_000

_Variable = tuple[int, str]
"""Identifies a variable by the id of its closure cell or module namespace, and its name."""

_SCALARS = frozenset({type(None), type(...), bool, float, complex, str})
_CONCURRENCY_AND_LOGGING = frozenset(
    {"_thread", "asyncio", "concurrent", "logging", "multiprocessing", "queue", "threading"}
)
_GENERATED_MEMBERS = frozenset({"_abc_impl", "_value2member_map_"})
_OPAQUE = b"unseen"

_before_runs: dict[tuple[int, bytes], bytes] = {}
"""Maps an object's id and its digest after a run to the digest that it had before the run."""


@contextmanager
def fingerprinted(function: Callable[..., Any]) -> Iterator[str]:
    """Yield the fingerprint. In this process, objects mutated during the block keep their old digest."""
    try:
        traversal = _traverse(function, {})
    except RecursionError:
        raise BadInput(_too_large_message("is nested too deeply")) from None
    try:
        yield traversal.fingerprint
    finally:
        with suppress(BadInput, RecursionError):
            _traverse(function, traversal.variables)


def _too_large_message(problem: str) -> str:
    return (
        f"the data that the evaluator reaches {problem} to enter the run's id; "
        "keep it in arrays or data frames, load it inside the function, or give the study a version"
    )


def _traverse(function: Callable[..., Any], before: dict[int, tuple[object, bytes]]) -> "_Traversal":
    """Traverse again whenever a variable that was already hashed turns out to be mutable state."""
    state_variables: set[_Variable] = set()
    while True:
        traversal = _Traversal(function, state_variables, before)
        if not state_variables & traversal.visited:
            return traversal


class _Traversal:
    def __init__(
        self,
        function: Callable[..., Any],
        state_variables: set[_Variable],
        before: dict[int, tuple[object, bytes]],
    ) -> None:
        self.variables: dict[int, tuple[object, bytes]] = {}
        """For each variable's value, by id: the value, and the digest that was used for it."""
        self.visited: set[_Variable] = set()
        self._state_variables, self._before = state_variables, before
        self._digests: dict[int, tuple[object, bytes]] = {}
        self._modules: dict[int, ModuleType] = {}
        self._attributes: set[str] = set()
        self._library_globals = cache(library_globals)
        self._pending: deque[tuple[dict[str, Any], str]] = deque()
        self._count = 0
        root = self._variable(function)
        self.fingerprint = _hash_parts("function", [root, *sorted(self._globals())]).hex()
        # The cache may hold copies of large data, and this object lives as long as the run.
        self._digests.clear()

    def _globals(self) -> Iterator[bytes]:
        """Hash globals apart from the function, so that rebinding one is never taken for mutable state."""
        while True:
            for namespace in map(vars, list(self._modules.values())):
                self._pending += ((namespace, name) for name in sorted(self._attributes & namespace.keys()))
            count = len(self.visited)
            while self._pending:
                namespace, name = self._pending.popleft()
                place = id(namespace), name
                if name in namespace and place not in self.visited and place not in self._state_variables:
                    self.visited.add(place)
                    yield _hash_parts(name, [self._variable(namespace[name])])
            if len(self.visited) == count:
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
            raise BadInput(_too_large_message(f"has more than {MAX_VALUES:,} separate values, too many"))
        kind = type(value)
        if kind in _SCALARS:
            return repr(value).encode(errors="backslashreplace")
        if kind is int:
            return b"%#x" % value
        if id(value) not in self._digests:
            self._digests[id(value)] = value, b"cycle"
            self._digests[id(value)] = value, _hash_parts(kind.__name__, self._parts(value))
        return self._digests[id(value)][1]

    def _parts(self, value: Any) -> Iterable[bytes]:
        kind = type(value)
        if kind in (bytes, bytearray):
            return [value]
        if kind is PickleBuffer:  # This is an array's raw data.
            return [value.raw()]
        if kind in (list, tuple):
            return map(self._digest, tuple(value))
        if kind in (dict, MappingProxyType):
            return [self._digest(part) for item in value.copy().items() for part in item]
        if kind in (set, frozenset):
            return sorted(map(self._digest, value.copy()))
        if kind is CodeType:
            return [self._digest(normalized_code(value))]
        if kind is FunctionType:
            return self._function(value)
        if issubclass(kind, type):
            return self._class(value)
        if issubclass(kind, ModuleType):
            if is_user_module(value):
                self._modules[id(value)] = value
            return [value.__name__.encode()]
        if name := self._library_globals(kind.__module__).get(id(value)):
            return [self._digest(kind), name.encode()]
        return [self._digest(kind), *map(self._digest, _contents(value))]

    def _function(self, function: FunctionType) -> list[bytes]:
        code, module = function.__code__, function.__globals__.get("__name__")
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if not is_user_code(module):  # A library's function may still wrap the user's.
            settings = [value for value in map(_cell_value, cells.values()) if _is_setting(value)]
            return [self._digest([module, code.co_qualname, vars(function).get("__wrapped__"), settings])]
        self._record_names(names_in(code), function.__globals__, cells)
        parts = [self._digest(code), self._variable(vars(function))]
        parts += map(self._variable, (*(function.__defaults__ or ()), function.__kwdefaults__))
        for name, cell in cells.items():
            if (id(cell), name) not in self._state_variables:
                self.visited.add((id(cell), name))
                parts.append(_hash_parts(name, [self._variable(_cell_value(cell))]))
        return parts

    def _record_names(self, names: Names, namespace: dict[str, Any], cells: dict[str, CellType]) -> None:
        for name in names.assigned | names.appended_to:
            value = _cell_value(cells[name]) if name in cells else namespace.get(name)
            if name in names.assigned or isinstance(value, list | set | deque):
                self._state_variables.add((id(cells.get(name, namespace)), name))
        self._pending += ((namespace, name) for name in sorted(names.read) if not name.startswith("__"))
        self._attributes |= {name for name in names.attributes if not name.startswith("__")}
        for name in sorted(names.imports):
            self._modules |= {
                id(module): module for module in import_user_modules(name, namespace.get("__package__"))
            }

    def _class(self, kind: type) -> list[bytes]:
        if not is_user_class(kind):
            return [f"{kind.__module__}.{kind.__qualname__}".encode()]
        members = {
            name: member for name, member in sorted(vars(kind).items()) if _is_user_defined(name, member)
        }
        if "__pydantic_fields__" in members:
            # From Python 3.14, these functions refer to the whole class, where pydantic keeps addresses.
            members = {name: member for name, member in members.items() if not name.startswith("__annotate")}
        return [kind.__name__.encode(), self._digest(kind.__bases__), self._digest(members)]


def _contents(value: Any) -> list[object]:
    """The parts of an object that has no special handling: usually what pickling it would store."""
    kind = type(value)
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, cached_property):
        return [value.func]
    if isinstance(value, Iterator | IOBase) or kind.__module__.partition(".")[0] in _CONCURRENCY_AND_LOGGING:
        return [_OPAQUE] if not is_user_class(kind) else [getattr(value, "__dict__", None)]
    try:
        if callable(value) and hasattr(value, "__wrapped__") or isinstance(value, classmethod):  # noqa: RUF021
            return [value.__wrapped__, vars(value) if is_user_class(kind) else None]
        reduced = copyreg.dispatch_table.get(kind, lambda one: one.__reduce_ex__(5))(value)
        if isinstance(reduced, str):
            return [reduced]
        return [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]
    except Exception:
        return [getattr(value, "__dict__", None) if is_user_class(kind) else _OPAQUE]


def _is_setting(value: object) -> bool:
    """Whether a value in a library function's closure may be a user's argument, not internal state."""
    return callable(value) or type(value) in (*_SCALARS, int, tuple)


def _is_user_defined(name: str, member: object) -> bool:
    """Whether a class member was written by the class's author, rather than generated by Python."""
    if not name.startswith("__") or name == "__pydantic_fields__":
        return name not in _GENERATED_MEMBERS
    return isinstance(member, FunctionType | staticmethod | classmethod) or hasattr(member, "__wrapped__")


def _cell_value(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _hash_parts(label: str, parts: Iterable[bytes]) -> bytes:
    whole = sha256(label.encode() + b"\0")
    for part in parts:
        whole.update(b"%d:" % len(part))
        whole.update(part)
    return whole.digest()
