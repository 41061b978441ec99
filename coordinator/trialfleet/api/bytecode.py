"""What compiled code does and which names it uses, independent of its file name and line numbers."""

import dis
import inspect
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from types import CodeType
from typing import Any

# These depend only on line layout, or on whether an import was compiled together with the function.
_IGNORED_OPCODES = frozenset({"NOP", "EXTENDED_ARG", "PUSH_NULL"})
_SIGNATURE_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR | inspect.CO_COROUTINE
_APPEND_METHODS = frozenset({"append", "appendleft", "extend", "add"})
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")


def normalized_code(code: CodeType) -> list[Any]:
    """The code's signature, instructions and exception handlers. Constants, even code, stay as objects."""
    steps = _instructions(code)
    offsets = [step.offset for step in steps]

    def argument(step: dis.Instruction) -> object:
        if step.opcode in dis.hasconst:
            return code.co_consts[step.arg or 0]
        if step.opcode in dis.hasjrel:
            return bisect_left(offsets, step.argval)
        return step.argval if step.opcode in dis.hasname else step.arg

    handlers = [
        [*(bisect_left(offsets, offset) for offset in (entry.start, entry.end, entry.target)), entry.depth]
        for entry in dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    ]
    counts = (
        code.co_posonlyargcount,
        code.co_argcount,
        code.co_kwonlyargcount,
        code.co_flags & _SIGNATURE_FLAGS,
    )
    body = [(step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), argument(step)) for step in steps]
    return [counts, code.co_varnames, body, handlers]


@dataclass
class Names:
    """The names in a function, those in its lambdas, comprehensions and inner functions included."""

    read: set[str] = field(default_factory=set)
    """The globals that it reads."""
    attributes: set[str] = field(default_factory=set)
    assigned: set[str] = field(default_factory=set)
    """The globals and closure variables that it assigns to."""
    appended_to: set[str] = field(default_factory=set)
    """The globals and closure variables on which it calls `append` or a similar method."""
    imports: set[str] = field(default_factory=set)
    """The modules that it imports, and the names imported from them, which may be submodules."""


def names_in(code: CodeType) -> Names:
    names = Names()
    for inner, free in _nested(code, set(code.co_freevars)):
        steps = _instructions(inner)
        for index, (step, following) in enumerate(pairwise(steps)):
            kind, name = step.opname, step.argval
            outer = kind.endswith("_GLOBAL") or (kind.endswith("_DEREF") and name in free)
            if kind in _GLOBAL_LOADS:
                names.read.add(name)
            if outer and kind.startswith("STORE"):
                names.assigned.add(name)
            elif outer and following.opname in _ATTRIBUTE_LOADS and following.argval in _APPEND_METHODS:
                names.appended_to.add(name)
            elif kind in (*_ATTRIBUTE_LOADS, "IMPORT_FROM"):
                names.attributes.add(name)
            elif kind == "IMPORT_NAME":
                module, taken = "." * steps[index - 2].argval + name, steps[index - 1].argval or ()
                names.imports |= {module, *(f"{module}{'.' * bool(name)}{part}" for part in taken)}
    return names


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname not in _IGNORED_OPCODES]


def _nested(code: CodeType, free: set[str]) -> Iterator[tuple[CodeType, set[str]]]:
    """Yield the code and all code nested in it, each with the outermost closure variables that it can see."""
    yield code, free
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant, free.intersection(constant.co_freevars))
