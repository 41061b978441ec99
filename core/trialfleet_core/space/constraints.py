"""`options.constraints`: linear equalities and inequalities that every option meets.

An inactive or blank parameter counts as 0, and a constraint none of whose parameters is active holds.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Self

import numpy as np
from numpy.typing import NDArray

from trialfleet_core.digests import Json
from trialfleet_core.errors import BadInput
from trialfleet_core.space.axes import Numbers
from trialfleet_core.space.expressions import CONSTANT, Linear, parse
from trialfleet_core.space.options import Column
from trialfleet_core.space.values import is_number, shown

MAX_CONSTRAINTS = 200
TOLERANCE = 1e-12
"""The share of its terms' size by which a sum may miss, so that 0.1 + 0.2 equals 0.3."""


@dataclass(frozen=True)
class Constraint:
    """The sum of `terms`, each a column's index and its coefficient, is "==", "<=" or "<" `bound`."""

    terms: tuple[tuple[int, int], ...]
    relation: str
    bound: Fraction
    rule: str = field(default="", compare=False)
    """Its number and text in the study, for messages."""

    @property
    def columns(self) -> list[int]:
        return [index for index, _ in self.terms]

    def to_json(self) -> Json:
        return {"terms": self.terms, "relation": self.relation, "bound": str(self.bound)}

    @classmethod
    def from_json(cls, data: Json) -> Self:
        return cls(tuple(map(tuple, data["terms"])), data["relation"], Fraction(data["bound"]))

    def holds(self, columns: Sequence[Column], points: NDArray[np.float64 | np.uint32]) -> NDArray[np.bool_]:
        excess, size = np.full(len(points), -float(self.bound)), np.full(len(points), abs(float(self.bound)))
        applies = np.zeros(len(points), bool)
        for index, coefficient in self.terms:
            values = amounts(columns[index], points[:, index])
            applies |= ~np.isnan(values)
            excess += (term := float(coefficient) * np.nan_to_num(values))
            size += np.abs(term)
        if self.relation == "==":
            excess = np.abs(excess)
        met: NDArray[np.bool_] = (
            excess < -TOLERANCE * size if self.relation == "<" else excess <= TOLERANCE * size
        )
        return met | ~applies


def amounts(column: Column, numbers: NDArray[np.float64 | np.uint32]) -> Numbers:
    """The values for which a column's numbers in points stand. True is 1, and no value is NaN."""
    if column.range:
        return numbers.astype(np.float64)
    levels = np.array([*column.levels, None], np.float64)
    return levels[np.where(np.isnan(numbers), len(column.levels), numbers).astype(np.intp)]


def satisfied(
    constraints: Sequence[Constraint], columns: Sequence[Column], points: NDArray[np.float64 | np.uint32]
) -> NDArray[np.bool_]:
    keep = np.ones(len(points), bool)
    for constraint in constraints:
        keep &= constraint.holds(columns, points)
    return keep


def read_constraints(texts: Sequence[str], columns: Sequence[Column], blanks: bool) -> tuple[Constraint, ...]:
    """With `blanks`, as in a file of options, a parameter may lack a value."""
    if len(texts) > MAX_CONSTRAINTS:
        raise BadInput(f"[options] constraints has {len(texts):,} rules, and the limit is {MAX_CONSTRAINTS}")
    found = []
    for number, text in enumerate(texts, start=1):
        rule = f"rule {number} ({shown(text, 200)})"
        for linear, relation in parse(text, [one.name for one in columns], f"[options] constraints, {rule}"):
            found.append(constraint := _normalised(linear, relation, rule))
            for index in constraint.columns:
                _check_numeric(columns[index], blanks, rule)
    return tuple(dict.fromkeys(found))


def _normalised(linear: Linear, relation: str, rule: str) -> Constraint:
    """With the smallest whole coefficients, so that a run's id does not depend on how a rule is written."""
    terms = sorted((index, value) for index, value in linear.items() if index != CONSTANT and value)
    if not terms:
        raise BadInput(f"[options] constraints, {rule} depends on no parameter; remove it")
    scale = Fraction(
        math.lcm(*(value.denominator for _, value in terms)),
        math.gcd(*(value.numerator for _, value in terms)),
    )
    if relation.startswith(">") or (relation == "==" and terms[0][1] < 0):
        scale = -scale
    whole, bound = (
        tuple((index, int(value * scale)) for index, value in terms),
        -linear.get(CONSTANT, 0) * scale,
    )
    if abs(bound) > 10**150 or any(abs(value) > 10**150 for _, value in whole):
        raise BadInput(
            f"[options] constraints, {rule} has a number that is too large or too small; change the unit"
        )
    return Constraint(whole, relation.replace(">", "<"), bound, rule)


def _check_numeric(column: Column, blanks: bool, rule: str) -> None:
    levels = [level for level in column.levels if level is not None or not blanks]
    if not all(isinstance(level, bool) for level in levels) and not all(map(is_number, levels)):
        odd = next(level for level in levels if not is_number(level))
        raise BadInput(
            f"[options] constraints, {rule} names {shown(column.name)}, whose value {shown(odd)} is not a "
            "number; rule out such values with exclude"
        )
