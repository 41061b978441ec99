"""A search space, listed or not."""

import json
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from trialfleet_core.digests import Json, encode
from trialfleet_core.errors import BadInput
from trialfleet_core.space.axes import Numbers, catalogue_of, extent, locate, on_axis
from trialfleet_core.space.conditions import (
    describe_condition,
    is_active,
    parents_first,
    with_conditions,
)
from trialfleet_core.space.constraints import Constraint, read_constraints, satisfied
from trialfleet_core.space.exclusions import Condition, Rule, allowed, read_rules
from trialfleet_core.space.grid import grid_columns, with_text
from trialfleet_core.space.options import Catalogue, Column, Option, Value
from trialfleet_core.space.sampler import MAX_CELLS, MAX_LISTED, Sampler
from trialfleet_core.space.sampling import spread_rows
from trialfleet_core.space.values import matched, positions
from trialfleet_core.study.spec import Options
from trialfleet_core.versions import Drawing, newest_protocol, rules_of

_NONE_LEFT = "[options] exclude rules out every option; loosen a rule"
Shared = Mapping[str, Sequence[Value]]
"""For each parameter that a batch shares, a list of its one value, which is empty if it is inactive."""


@dataclass(frozen=True, eq=False)
class Space:
    """Every option of a study. A listed space has only those that its rules and constraints allow."""

    columns: tuple[Column, ...]
    listed: Catalogue | None
    rules: tuple[Rule, ...] = ()
    drawing: Drawing = field(default_factory=lambda: rules_of(newest_protocol()).drawing)
    constraints: tuple[Constraint, ...] = ()

    @classmethod
    def from_catalogue(cls, catalogue: Catalogue, options: Options) -> Self:
        columns = with_text(catalogue.columns, options.text)
        rules = read_rules(options.exclude, columns)
        constraints = read_constraints(options.constraints, columns, blanks=True)
        keep, points = allowed(rules, catalogue.codes), catalogue.codes
        if rules and not keep.any():
            raise BadInput(_NONE_LEFT)
        listed = replace(catalogue, columns=columns)
        listed = listed.take(np.flatnonzero(keep & satisfied(constraints, columns, points)))
        if constraints and not len(listed):
            raise _unmet(
                constraints, lambda some: bool((keep & satisfied(some, columns, points)).any()), rules
            )
        return cls(columns, listed, constraints=constraints)

    @classmethod
    def from_grid(cls, options: Options) -> Self:
        grid = options.grid or {}
        columns = with_conditions(with_text(grid_columns(grid), options.text), grid)
        constraints = read_constraints(options.constraints, columns, blanks=False)
        space = whole = cls(columns, None, read_rules(options.exclude, columns), constraints=constraints)
        if not any(column.range for column in columns):
            points = space._sampler.whole(min(MAX_LISTED, MAX_CELLS // len(columns)))
            if points is not None:
                listed = catalogue_of(columns, points[allowed(space.rules, points)])
                space = cls(columns, listed, constraints=constraints)
        if (whole.rules or constraints) and not space.sample(1, 0):
            raise whole._emptiness(certain=space.listed is not None)
        return space

    def _emptiness(self, certain: bool) -> BadInput:
        def has_option(constraints: Sequence[Constraint], rules: tuple[Rule, ...]) -> bool:
            return bool(replace(self, constraints=tuple(constraints), rules=rules).sample(1, 0))

        if not (self.constraints and has_option((), self.rules)):
            nearly = "" if certain else ", or too nearly so to find one"
            return BadInput(_NONE_LEFT.replace("every option", f"every option{nearly}"))
        rules = self.rules if self.rules and has_option(self.constraints, ()) else ()
        return _unmet(self.constraints, lambda some: has_option(some, rules), rules, self._may_miss)

    def _may_miss(self, constraints: Sequence[Constraint]) -> bool:
        """Whether a draw may miss every solution. Equalities among many whole numbers can have very few."""
        named = {index for one in constraints if one.relation == "==" for index in one.columns}
        sizes = [size for index in named if (size := extent(self.columns[index]))]
        return math.prod(sizes) > MAX_LISTED

    @property
    def size(self) -> int | None:
        """How many options there are: at most this many unless they are listed, and `None` if infinite."""
        if self.listed is not None:
            return len(self.listed)
        return self._sampler.size

    def with_columns(self, columns: Sequence[Column]) -> Self:
        """The same options, given the same columns in the same order with descriptors added."""
        own = tuple(column.with_inactive_level() for column in columns)
        listed = None if self.listed is None else replace(self.listed, columns=own)
        return replace(self, columns=tuple(columns), listed=listed)

    def contains(self, options: Sequence[Option]) -> list[bool]:
        """For each option, as `option` gives it, whether the search could pick it."""
        if self.listed is not None:
            return list(
                np.isin(np.array([int(one.id, 16) for one in options], np.uint64), self.listed.ids).tolist()
            )
        inside, points = self._located(options)
        return list((inside & self._sampler.allows(points)).tolist())

    def broken_constraint(self, option: Option) -> str | None:
        """The first rule that an option breaks, if its values are among those of the parameters."""
        inside, point = self._located([option])
        broken = (one.rule for one in self.constraints if inside[0] and not one.holds(self.columns, point)[0])
        return next(broken, None)

    def _located(self, options: Sequence[Option]) -> tuple[NDArray[np.bool_], Numbers]:
        """For each option, whether it has just its active parameters, with possible values; its point."""
        inside, points = np.ones(len(options), bool), np.empty((len(options), len(self.columns)))
        for index, column in enumerate(self.columns):
            values = [one.params.get(column.name) for one in options]
            present = np.array([column.name in one.params for one in options], bool)
            active = (
                np.array([is_active(column, one.params) for one in options], bool) if column.when else True
            )
            points[:, index] = np.where(present, locate(column, values)[0], np.nan)
            inside &= (present == active) & (~present | on_axis(column, values))
        return inside, points

    def sample(
        self, count: int, seed: int, taken: Collection[str] = (), shared: Shared | None = None
    ) -> list[Option]:
        """Distinct options, spread over each parameter's levels. Fewer only if the space runs out."""
        if count < 1:
            return []
        if self.listed is not None:
            left = self.listed.take(self.rows_left(taken, shared)) if taken or shared else self.listed
            return list(left.take(spread_rows(left, count, seed, self.drawing)))
        return list(self._sampler.gather(count, seed, (), taken, self._fixed(shared)))

    def rows_left(self, taken: Collection[str], shared: Shared | None = None) -> NDArray[np.intp]:
        """The rows of a listed space that are not `taken`, and have the `shared` values."""
        assert self.listed is not None
        rows = self.listed.rows_without(list(taken))
        for index, number in self._fixed(shared).items():
            code = len(self.columns[index].levels) if math.isnan(number) else number
            rows = rows[self.listed.codes[rows, index] == code]
        return rows

    def draw(
        self,
        count: int,
        seed: int,
        near: Sequence[Option],
        taken: Collection[str],
        shared: Shared | None = None,
    ) -> Catalogue:
        """Up to `count` options that are not `taken`: some anywhere, some close to the first of `near`."""
        count = max(1, min(count, MAX_CELLS // len(self.columns)))
        return self._sampler.gather(count, seed, near, taken, self._fixed(shared))

    def option(self, params: Json, place: str, strict: bool = True) -> Option:
        """The option that a user wrote at `place`, such as "[options] baseline", in the space or not.

        A value for an inactive parameter is refused if `strict`, and otherwise dropped.
        """
        given = dict(zip(positions(params, self.columns, place), params.values(), strict=True))
        values: dict[str, Value] = {}
        for index in self._parents_first:
            column = self.columns[index]
            if not is_active(column, values):
                if strict and index in given:
                    raise BadInput(
                        f'{place} has a value for "{column.name}", which is active only when '
                        f"{describe_condition(column)}; leave it out"
                    )
                continue
            if index not in given and len(column.levels) != 1:
                raise BadInput(f'{place} needs a value for "{column.name}"')
            value = given[index] if index in given else column.levels[0]
            values[column.name] = matched(column, value, f"{place}.{column.name}")
        return Option.of({one.name: values[one.name] for one in self.columns if one.name in values})

    def encode(self) -> bytes:
        """A listed space has exactly the bytes of its catalogue, so one payload serves as both."""
        if self.listed is not None:
            return self.listed.encode()
        rules = [[condition.to_json() for condition in rule] for rule in self.rules]
        stored = {"axes": [column.to_json() for column in self.columns], "exclude": rules}
        constraints = [one.to_json() for one in self.constraints]
        return encode({**stored, "constraints": constraints} if constraints else stored)

    @classmethod
    def decode(cls, payload: bytes, drawing: Drawing) -> Self:
        if not payload.startswith(b'{"axes":'):
            listed = Catalogue.decode(payload)
            return cls(tuple(one.without_inactive_level() for one in listed.columns), listed, (), drawing)
        data = json.loads(payload)
        rules = tuple(tuple(Condition(**condition) for condition in rule) for rule in data["exclude"])
        constraints = tuple(map(Constraint.from_json, data.get("constraints", ())))
        return cls(tuple(map(Column.from_json, data["axes"])), None, rules, drawing, constraints)

    @cached_property
    def _parents_first(self) -> list[int]:
        return parents_first(self.columns)

    @cached_property
    def _sampler(self) -> Sampler:
        return Sampler(self.columns, self.rules, self.constraints, self.drawing)

    def _fixed(self, shared: Shared | None) -> dict[int, float]:
        """The number that a point must have in each shared column."""
        return {
            index: float(locate(column, values)[0][0]) if values else math.nan
            for index, column in enumerate(self.columns)
            if (values := (shared or {}).get(column.name)) is not None
        }


def _unmet(
    constraints: Sequence[Constraint],
    has_option: Callable[[Sequence[Constraint]], bool],
    rules: Sequence[Rule],
    may_miss: Callable[[Sequence[Constraint]], bool] = lambda _: False,
) -> BadInput:
    """The error for constraints that leave no option. It names a set from which no rule can be left out."""
    last = next((n for n in range(1, len(constraints)) if not has_option(constraints[:n])), len(constraints))
    needed = list(constraints[:last])
    for one in constraints[: last - 1]:
        if not has_option(others := [other for other in needed if other is not one]):
            needed = others
    *earlier, rule = dict.fromkeys(one.rule for one in needed)
    together = f" together with {' and '.join(earlier)}" if earlier else ""
    nearly = ", or too few do to find one" * may_miss(needed)
    return BadInput(
        f"[options] constraints: no option {'that exclude allows ' * bool(rules)}meets {rule}{together}"
        f"{nearly}; loosen it, or change the bounds or steps of its parameters"
    )
