"""Drawing points within the region that constraints leave, however small it is.

Values are chosen one after another, each within the interval that still lets the others meet the constraints.
That favours the first, so Gibbs sampling follows: each point moves along lines that keep the equalities.
Recorded runs depend on every number drawn here. See `versions.py` before you change one.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Self

import numpy as np
from numpy.typing import NDArray

from trialfleet_core.space.axes import Numbers
from trialfleet_core.space.constraints import Constraint, amounts
from trialfleet_core.space.drawing import Rng
from trialfleet_core.space.elimination import Inequality, implied, null_vector
from trialfleet_core.space.intervals import Variable
from trialfleet_core.space.options import Column

_ERROR = 4e-15
"""The error of floating point in a sum, as a share of the most that its terms can add up to."""
_STRICT_MARGIN = Fraction(1, 10**11)
_MOVES_PER_VARIABLE = 8
_MAX_MOVES = 2000
_MAX_ORDERS = 16

Flags = NDArray[np.bool_]


def regions(columns: Sequence[Column], constraints: Sequence[Constraint]) -> list["Region"]:
    """A region for each set of constraints that are linked by their parameters."""
    groups: list[list[Constraint]] = []
    for constraint in constraints:
        own = set(constraint.columns)
        linked = [group for group in groups if any(own.intersection(one.columns) for one in group)]
        groups = [group for group in groups if group not in linked]
        groups.append([*(one for group in linked for one in group), constraint])
    return [Region(columns, group) for group in groups]


@dataclass(frozen=True)
class _System:
    """The inequalities `matrix @ values <= bounds`. The first `exact` follow from equalities alone."""

    matrix: Numbers
    bounds: Numbers
    errors: Numbers
    sources: Flags
    """For each inequality and constraint, whether the one follows from the other."""
    exact: int

    def take(self, rows: Flags) -> Self:
        parts = (self.matrix[rows], self.bounds[rows], self.errors[rows], self.sources[rows])
        return type(self)(*parts, int(rows[: self.exact].sum()))

    def limits(self, void: Flags) -> Numbers:
        """The bounds for each point. One that follows from a constraint which is `void` there is infinite."""
        return np.where(self.sources @ void, np.inf, self.bounds[:, None])

    def slack(self, values: Numbers, void: Flags) -> Numbers:
        slack = self.limits(void)
        # A matrix product would round differently on different machines.
        for coefficients, own in zip(self.matrix.T, values, strict=True):
            slack -= coefficients[:, None] * own
        return slack

    def error(self, index: int) -> float:
        """How far a variable may be off through rounding, in the inequality that fixes it most precisely."""
        rows = np.flatnonzero(self.matrix[:, index])
        errors = self.errors[rows] / np.abs(self.matrix[rows, index])
        return max(float(errors.min()) if len(rows) else 0, 1e-290)


class Region:
    """Arrays here have a row for each variable, inequality or constraint, and a column for each point."""

    def __init__(self, columns: Sequence[Column], constraints: Sequence[Constraint]) -> None:
        self._indices = sorted({index for one in constraints for index in one.columns})
        self._variables = [Variable(columns[index]) for index in self._indices]
        self._names = np.array([np.isin(self._indices, one.columns) for one in constraints])
        self._equalities = [dict(one.terms) for one in constraints if one.relation == "=="]
        self._system = system = self._implied_by(constraints)
        self._exact = system.take(np.arange(len(system.bounds)) < system.exact)
        self._given = system.take(system.sources.sum(axis=1) == 1)
        self._variables = [
            replace(one, width=width)
            for one, width in zip(self._variables, self._widths(constraints), strict=True)
        ]
        # The last variables make up an equality's sum. They need fine steps, and a coefficient by which a
        # decimal can be divided.
        awkward = {
            index
            for one in constraints
            for index, coefficient in one.terms
            if one.relation == "==" and 10**30 % coefficient
        }
        self._ranks = [
            (-one.step, index not in awkward) if self._equalities else (0.0, False)
            for index, one in zip(self._indices, self._variables, strict=True)
        ]

    def _implied_by(self, constraints: Sequence[Constraint]) -> _System:
        sizes = [max(map(abs, one.bounds)) for one in self._variables]
        size_of = dict(zip(self._indices, map(Fraction, sizes), strict=True))
        equal, unequal = list[Inequality](), list[Inequality]()
        for number, one in enumerate(constraints):
            margin = _STRICT_MARGIN * sum(abs(value) * size_of[index] for index, value in one.terms)
            row = Inequality(
                dict(one.terms), one.bound - margin * (one.relation == "<"), frozenset([2 * number])
            )
            if one.relation == "==":
                negated = {index: -value for index, value in one.terms}
                equal += [row, Inequality(negated, -one.bound, frozenset([2 * number + 1]))]
            else:
                unequal.append(row)
        rows = implied(unequal, exact := implied(equal))
        matrix, bounds = np.zeros((len(rows), len(sizes))), np.empty(len(rows))
        sources = np.zeros((len(rows), len(constraints)), bool)
        for number, row in enumerate(rows):
            largest = max(map(abs, row.coefficients.values()), default=abs(row.bound) or 1)
            matrix[number] = [row.coefficients.get(index, 0) / largest for index in self._indices]
            bounds[number] = row.bound / largest
            sources[number, [source // 2 for source in row.sources]] = True
        errors = _ERROR * (np.abs(bounds) + (np.abs(matrix) * sizes).sum(axis=1))
        return _System(matrix, bounds, errors, sources, len(exact))

    def _widths(self, constraints: Sequence[Constraint]) -> list[float]:
        """How far each variable can vary within the region, or across it if the region is a thin band."""
        system, bounds = self._system, {one.terms: one.bound for one in constraints if one.relation != "=="}
        ends = np.array([[*one.bounds, 0 if one.column.when else one.bounds[0]] for one in self._variables])
        least = (system.matrix[:, :, None] * ends).min(axis=2)
        room = system.bounds - least.sum(axis=1)
        widths = {}
        for place, (index, variable) in enumerate(zip(self._indices, self._variables, strict=True)):
            low, high, error = _interval(system, place, (room + least[:, place])[:, None], *variable.bounds)
            widths[index] = float(high[0] - low[0]) if high[0] - low[0] > 100 * error else math.inf
        for terms, bound in bounds.items():
            if (gap := bound + bounds.get(tuple((index, -value) for index, value in terms), -bound)) > 0:
                widths |= {index: min(widths[index], float(gap / abs(value))) for index, value in terms}
        return list(widths.values())

    def moved_inside(
        self, points: Numbers, active: Flags, fixed: Collection[int], rng: Rng, grain: float, nearest: bool
    ) -> Numbers:
        """The points, with each that breaks a constraint moved into the region if that is possible.

        It moves as little as it can if `nearest`, and otherwise to a random place. Parameters that are not
        `active`, and the `fixed` columns, stay as they are.
        """
        active = active[:, self._indices].T
        pairs = list(zip(self._indices, self._variables, strict=True))
        given = np.where(active, [amounts(one.column, points[:, index]) for index, one in pairs], 0)
        free = active & ~np.isin(self._indices, list(fixed))[:, None]
        void, grain = ~(self._names @ active), grain / max(len(pairs) / 3, 1)
        values, orders = given.copy(), min(max(300 // len(pairs), 2), _MAX_ORDERS, len(points))
        for part in (slice(start, None, orders) for start in range(orders)):
            values[:, part] = self._fitted(
                self._system, given[:, part], free[:, part], void[:, part], rng, grain, nearest
            )
        if not nearest and (changed := (values != given).any(axis=0)).any():
            values[:, changed] = self._mixed(
                values[:, changed], free[:, changed], void[:, changed], rng, grain
            )
        moved = points.copy()
        for (index, variable), own, changes in zip(pairs, values, free & (values != given), strict=True):
            moved[changes, index] = variable.numbers(own[changes])
        return moved

    def _order(self, count: int, rng: Rng) -> list[int]:
        chosen = np.argsort(rng.uniform(len(self._variables)), kind="stable")[:count].tolist()
        return sorted(chosen, key=self._ranks.__getitem__)

    def _fitted(
        self, system: _System, given: Numbers, free: Flags, void: Flags, rng: Rng, grain: float, nearest: bool
    ) -> Numbers:
        """Each variable in turn keeps its value if that fits, and else takes the nearest or a random one."""
        ends = np.array([one.bounds for one in self._variables])
        lows, highs = np.where(free, ends[:, :1], given), np.where(free, ends[:, 1:], given)

        def least(index: int) -> Numbers:
            coefficients = system.matrix[:, index, None]
            terms: Numbers = np.minimum(coefficients * lows[index], coefficients * highs[index])
            return terms

        # This is the slack if each variable that has not had its turn takes its most favourable value.
        values: Numbers = given.copy()
        room = system.limits(void)
        for index in range(len(given)):
            room -= least(index)
        for index in self._order(len(given), rng):
            room += least(index)
            variable, (low, high, error) = (
                self._variables[index],
                _interval(system, index, room, *ends[index]),
            )
            chosen = variable.choose(low, high, error, given[index], grain)
            changes = free[index] & (np.abs(chosen - given[index]) > error)
            if not nearest:
                chosen = variable.draw(low, high, error, rng.uniform(len(low)), grain)
            values[index, changes] = chosen[changes]
            room -= system.matrix[:, index, None] * values[index]
        return values

    def _mixed(self, values: Numbers, free: Flags, void: Flags, rng: Rng, grain: float) -> Numbers:
        """Gibbs sampling. No move breaks an inequality further, so a point outside the region drifts in.

        Halfway, each point that is still outside starts again from one that is inside.
        """
        system = self._given
        for half in range(2):
            if half:
                inside = np.asarray((system.slack(values, void) >= -100 * system.errors[:, None]).all(axis=0))
                if not inside.any():
                    return values
                values = values.take(_replacements(inside, free), axis=1)
            slack = system.slack(values, void)[system.exact :]
            for _ in range(min(_MOVES_PER_VARIABLE * (len(values) + 2), _MAX_MOVES) // 2):
                if direction := self._direction(rng):
                    self._move(direction, values, free, slack, rng, grain)
        # Many moves add up the errors of rounding, which this removes.
        return self._fitted(self._exact, values, free, void, rng, grain, nearest=True)

    def _direction(self, rng: Rng) -> dict[int, float]:
        """Changes to a few random variables that keep every equality. The first changes by 1."""
        block = self._order(len(self._equalities) + 1, rng)
        rows = [[one.get(self._indices[index], 0) for index in block] for one in self._equalities]
        return {block[place]: change for place, change in null_vector(rows, len(block)).items()}

    def _move(
        self,
        direction: dict[int, float],
        values: Numbers,
        free: Flags,
        slack: Numbers,
        rng: Rng,
        grain: float,
    ) -> None:
        """Move each point to a random place on its line in this direction, changing `values` and `slack`."""
        system, (first, *others) = self._given, direction
        rates = np.zeros(len(system.bounds))
        for index, change in direction.items():
            rates += system.matrix[:, index] * change
        rates = np.where(np.abs(rates) > 1e-12, rates, 0)[system.exact :]
        room = np.maximum(slack, 0)
        back = (room[rates < 0] / rates[rates < 0, None]).max(axis=0, initial=-np.inf)
        forth = (room[rates > 0] / rates[rates > 0, None]).min(axis=0, initial=np.inf)
        for index, change in direction.items():
            ends = [(end - values[index]) / change for end in self._variables[index].bounds]
            back, forth = np.maximum(back, np.minimum(*ends)), np.minimum(forth, np.maximum(*ends))
        start, error = values[first], system.error(first)
        drawn = self._variables[first].draw(
            start + back, start + forth, error, rng.uniform(len(start)), grain
        )
        distance, moved, accepted = drawn - start, [drawn], free[list(direction)].all(axis=0)
        for index in others:
            exact, error = values[index] + distance * direction[index], system.error(index)
            moved.append(self._variables[index].at_exactly(exact, error))
            accepted &= np.abs(moved[-1] - exact) <= 100 * error
        values[list(direction)] = np.where(accepted, moved, values[list(direction)])
        slack -= rates[:, None] * (distance * accepted)


def _replacements(inside: Flags, free: Flags) -> list[int]:
    """Each point's own index if it is inside, or else that of one inside with the same free variables."""
    patterns, found = [own.tobytes() for own in free.T], dict[bytes, list[int]]()
    for point in np.flatnonzero(inside).tolist():
        found.setdefault(patterns[point], []).append(point)
    return [
        point if inside[point] or own not in found else found[own][point % len(found[own])]
        for point, own in enumerate(patterns)
    ]


def _interval(
    system: _System, index: int, room: Numbers, least: float, most: float
) -> tuple[Numbers, Numbers, float]:
    """The values that a variable can take, and the error of the ends. In a conflict, equalities win."""
    coefficients, count = system.matrix[:, index], room.shape[1]
    low, high = np.full(count, float(least)), np.full(count, float(most))
    for rows in (np.arange(system.exact), np.arange(system.exact, len(coefficients))):
        below, above = rows[coefficients[rows] < 0], rows[coefficients[rows] > 0]
        start = np.clip((room[below] / coefficients[below, None]).max(axis=0, initial=-np.inf), low, high)
        end = np.clip((room[above] / coefficients[above, None]).min(axis=0, initial=np.inf), low, high)
        middle = (start + end) / 2
        low, high = np.minimum(start, middle), np.maximum(end, middle)
    return low, high, system.error(index)
