"""Parsing a linear comparison such as "2 * width - depth <= 12". Nothing in it is ever run as code."""

import re
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import pairwise

from trialfleet_core.errors import BadInput, suggestion
from trialfleet_core.space.options import fold

MAX_CHARACTERS = 50_000
MAX_DEPTH = 50
CONSTANT = -1

Linear = dict[int, Fraction]
"""A coefficient for each parameter's index, and the constant term under `CONSTANT`."""

_RELATIONS = {"==": "==", "=": "==", "<=": "<=", "≤": "<=", ">=": ">=", "≥": ">=", "<": "<", ">": ">"}
_NUMBER = r"(?:[0-9][0-9_]{0,39}(?:\.[0-9]{0,40})?|\.[0-9]{1,40})(?:e[-+]?[0-9]{1,3})?"
_NOT_LINEAR = "is not linear: it {}. Only sums of parameters, each times a number, can be compared"


def parse(text: str, names: Sequence[str], place: str) -> list[tuple[Linear, str]]:
    """For each comparison in `text`, the left side minus the right, and how that compares with 0."""
    if len(text) > MAX_CHARACTERS:
        raise BadInput(f"{place} has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}")
    return _Parser(text, names, place).comparisons()


class _Parser:
    def __init__(self, text: str, names: Sequence[str], place: str) -> None:
        self._names, self._place = names, place
        self._left = list(self._tokens(fold(text)))[::-1]

    def _tokens(self, text: str) -> Iterator[Linear | str]:
        """Parameters, numbers and symbols. The longest name wins, so one may have spaces or hyphens."""
        known = {fold(name): index for index, name in enumerate(self._names)}
        bare = [
            re.escape(one) for one in sorted(known, key=len, reverse=True) if not re.fullmatch(_NUMBER, one)
        ]
        pattern = (
            rf"`(?P<quoted>[^`]*)`|(?P<name>{'|'.join(bare) or '(?!)'})(?![\w.])|(?P<number>{_NUMBER})"
            r"|(?P<call>[\w.]+) ?\(|(?P<word>\w[\w.]*)|[=<>!]=|\*\*|\S"
        )
        for found in re.finditer(pattern, text):
            if found["number"]:
                yield {CONSTANT: Fraction(found["number"].replace("_", ""))}
            elif found["call"]:
                raise self._error(_NOT_LINEAR.format(f"calls {found['call']:.60}"))
            elif found[0] in ("**", "^"):
                raise self._error(_NOT_LINEAR.format("has a power"))
            elif found["word"] in ("and", "or"):
                raise self._error(f'has "{found[0]}"; write each comparison as a rule, and all must hold')
            elif found.lastgroup is None:
                yield found[0]
            elif (name := fold(found[found.lastgroup])) in known:
                yield {known[name]: Fraction(1)}
            else:
                raise self._error(
                    f'names "{name:.60}", which is not a parameter{suggestion(name, self._names)}'
                )

    def comparisons(self) -> list[tuple[Linear, str]]:
        sides, relations = [self._sum(0)], []
        while symbol := self._take(*_RELATIONS):
            relations.append(_RELATIONS[symbol])
            sides.append(self._sum(0))
        if self._left or not relations:
            raise self._unexpected("one of + - * / == <= >= < >")
        return [
            (_added(left, right, -1), relation)
            for (left, right), relation in zip(pairwise(sides), relations, strict=True)
        ]

    def _sum(self, depth: int) -> Linear:
        total = self._product(depth)
        while symbol := self._take("+", "-"):
            total = _added(total, self._product(depth), 1 if symbol == "+" else -1)
        return total

    def _product(self, depth: int) -> Linear:
        product = self._factor(depth)
        while symbol := self._take("*", "/"):
            other = self._factor(depth)
            if symbol == "*" and _is_constant(product):
                product, other = other, product
            if not _is_constant(other):
                verb = "multiplies parameters" if symbol == "*" else "divides by a parameter"
                raise self._error(_NOT_LINEAR.format(verb))
            factor = other.get(CONSTANT, Fraction(0))
            if symbol == "/" and not factor:
                raise self._error("divides by zero")
            product = _added({}, product, factor if symbol == "*" else 1 / factor)
            if any(max(abs(one.numerator), one.denominator) > 10**150 for one in product.values()):
                raise self._error("has a number that is too large or too small; change the unit")
        return product

    def _factor(self, depth: int) -> Linear:
        if depth > MAX_DEPTH:
            raise self._error(f"has brackets or signs nested more than {MAX_DEPTH} deep")
        if symbol := self._take("+", "-"):
            return _added({}, self._factor(depth + 1), 1 if symbol == "+" else -1)
        if self._take("("):
            inner = self._sum(depth + 1)
            if not self._take(")"):
                raise self._unexpected('")"')
            return inner
        if not self._left or isinstance(token := self._left[-1], str):
            raise self._unexpected("a parameter or a number")
        self._left.pop()
        return token

    def _take(self, *symbols: str) -> str | None:
        return str(self._left.pop()) if self._left and self._left[-1] in symbols else None

    def _unexpected(self, wanted: str) -> BadInput:
        if not self._left:
            return self._error(f"ends where it needs {wanted}")
        token = self._left[-1]
        found = f'"{token}"' if isinstance(token, str) else "a number" if CONSTANT in token else "a parameter"
        return self._error(f"has {found} where it needs {wanted}")

    def _error(self, problem: str) -> BadInput:
        return BadInput(f"{self._place} {problem}")


def _is_constant(linear: Linear) -> bool:
    return linear.keys() <= {CONSTANT}


def _added(left: Linear, right: Linear, factor: Fraction | int) -> Linear:
    total = dict(left)
    for key, value in right.items():
        total[key] = total.get(key, 0) + factor * value
    return total
