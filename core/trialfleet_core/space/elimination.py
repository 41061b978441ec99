"""The inequalities that constraints imply together, by Fourier-Motzkin elimination.

Take some parameters as fixed, and the others as free within their bounds. The constraints can then be met
exactly if each of these inequalities, taken alone, can be. So values can be drawn one after another, and none
leads to a dead end. If there are too many to list, those that combine the fewest constraints are kept.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

MAX_IMPLIED = 256
_MAX_PAIRS = 40_000


@dataclass(frozen=True)
class Inequality:
    """The sum of each coefficient times its column's value is at most `bound`."""

    coefficients: dict[int, int]
    bound: Fraction
    sources: frozenset[int]
    """What it follows from: `2 * n` for constraint `n`, and `2 * n + 1` for the reverse of an equality."""

    @cached_property
    def support(self) -> frozenset[int]:
        """Its columns, and its sources as negative numbers."""
        return frozenset([*self.coefficients, *(~source for source in self.sources)])


def implied(given: Sequence[Inequality], known: Sequence[Inequality] = ()) -> list[Inequality]:
    """`known`, among which all pairs have been combined already, then `given`, and then what they imply."""
    rows, limit = [*known, *given], len(known) + len(given) + MAX_IMPLIED
    supports = [row.support for row in rows]
    for tried, (one, other, column) in enumerate(_cancelling(rows, len(known))):
        if len(rows) >= limit or tried >= _MAX_PAIRS:
            break
        # A combination that involves all that an earlier row involves adds nothing (Chernikov's rule).
        support = (one.support | other.support) - {column}
        if not any(map(support.issuperset, supports)):
            rows.append(row := _combined(one, other, column))
            supports.append(row.support)
    return rows


def _cancelling(rows: list[Inequality], start: int) -> Iterator[tuple[Inequality, Inequality, int]]:
    """Each pair of rows with each column in which their signs differ. `rows` may grow meanwhile."""
    for number, one in enumerate(rows):
        for other in rows[:number] if number >= start else ():
            if not any(source ^ 1 in other.sources for source in one.sources):
                for column, coefficient in one.coefficients.items():
                    if coefficient * other.coefficients.get(column, 0) < 0:
                        yield one, other, column


def _combined(one: Inequality, other: Inequality, column: int) -> Inequality:
    ours, theirs = abs(other.coefficients[column]), abs(one.coefficients[column])
    sums = {
        index: ours * one.coefficients.get(index, 0) + theirs * other.coefficients.get(index, 0)
        for index in sorted(one.coefficients.keys() | other.coefficients.keys())
    }
    divisor = math.gcd(*sums.values()) or 1
    return Inequality(
        {index: value // divisor for index, value in sums.items() if value},
        (ours * one.bound + theirs * other.bound) / divisor,
        one.sources | other.sources,
    )


def null_vector(rows: Sequence[Sequence[int]], width: int) -> dict[int, float]:
    """A solution of `rows @ x = 0` by its non-zero entries, or nothing if there is only the zero vector.

    The last columns are solved for, so the first entry is an early column's, and it is 1.
    """
    waiting, solved = [list(row) for row in rows], dict[int, list[int]]()
    for column in reversed(range(width)):
        pivot = next((row for row in waiting if row[column]), None)
        if pivot is None:
            return {column: 1.0} | {at: -row[column] / row[at] for at, row in solved.items() if row[column]}
        for row in (*waiting, *solved.values()):
            if row is not pivot and (factor := row[column]):
                row[:] = (
                    ours * pivot[column] - theirs * factor for ours, theirs in zip(row, pivot, strict=True)
                )
                divisor = math.gcd(*row) or 1
                row[:] = [value // divisor for value in row]
        waiting, solved[column] = [row for row in waiting if row is not pivot], pivot
    return {}
