"""A search space, listed or not."""

import json
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from trialfleet_core.digests import Json, encode
from trialfleet_core.errors import BadInput
from trialfleet_core.space.axes import Numbers, catalogue_of, every_point, extent, locate, on_axis
from trialfleet_core.space.drawing import Rng, nearby, scattered
from trialfleet_core.space.exclusions import Condition, Rule, allowed, read_rules
from trialfleet_core.space.grid import grid_columns, with_text
from trialfleet_core.space.options import Catalogue, Column, Option
from trialfleet_core.space.sampling import spread_rows
from trialfleet_core.space.values import matched, positions
from trialfleet_core.study.spec import Options
from trialfleet_core.versions import Drawing, newest_protocol, rules_of

MAX_LISTED = 250_000
MAX_CELLS = 25_000_000
"""The most values, options times parameters, that are ever listed or drawn at once."""

_NONE_LEFT = "[options] exclude rules out every option; loosen a rule"


@dataclass(frozen=True, eq=False)
class Space:
    """Every option of a study. A listed space has its exclusions applied already, and so no `rules`."""

    columns: tuple[Column, ...]
    listed: Catalogue | None
    rules: tuple[Rule, ...] = ()
    drawing: Drawing = field(default_factory=lambda: rules_of(newest_protocol()).drawing)

    @classmethod
    def from_catalogue(cls, catalogue: Catalogue, options: Options) -> Self:
        columns = with_text(catalogue.columns, options.text)
        rules = read_rules(options.exclude, columns)
        listed = replace(catalogue, columns=columns).take(np.flatnonzero(allowed(rules, catalogue.codes)))
        if rules and not len(listed):
            raise BadInput(_NONE_LEFT)
        return cls(columns, listed)

    @classmethod
    def from_grid(cls, options: Options) -> Self:
        columns = with_text(grid_columns(options.grid or {}), options.text)
        space = cls(columns, None, read_rules(options.exclude, columns))
        if space._listable and not any(column.range for column in columns):
            space = cls(columns, catalogue_of(columns, space._every_allowed()))
        if space.rules and not space.sample(1, 0):
            raise BadInput(_NONE_LEFT.replace("every option", "every option, or too nearly so to find one"))
        if space.size == 0:
            raise BadInput(_NONE_LEFT)
        return space

    @property
    def size(self) -> int | None:
        """How many options there are: at most this many unless they are listed, and `None` if infinite."""
        if self.listed is not None:
            return len(self.listed)
        extents = [extent(column) for column in self.columns]
        return None if None in extents else math.prod(filter(None, extents))

    def with_columns(self, columns: Sequence[Column]) -> Self:
        """The same options, given the same columns in the same order with descriptors added."""
        listed = None if self.listed is None else replace(self.listed, columns=tuple(columns))
        return replace(self, columns=tuple(columns), listed=listed)

    def contains(self, options: Sequence[Option]) -> list[bool]:
        """For each option, as `option` gives it, whether the search could pick it."""
        if self.listed is not None:
            return list(
                np.isin(np.array([int(one.id, 16) for one in options], np.uint64), self.listed.ids).tolist()
            )
        inside, points = np.ones(len(options), bool), np.empty((len(options), len(self.columns)))
        for index, column in enumerate(self.columns):
            values = [one.params[column.name] for one in options]
            points[:, index] = locate(column, values)[0]
            inside &= on_axis(column, values)
        return list((inside & allowed(self.rules, points)).tolist())

    def sample(self, count: int, seed: int, taken: Collection[str] = ()) -> list[Option]:
        """Distinct options, spread over each parameter's levels. Fewer only if the space runs out."""
        if count < 1:
            return []
        if self.listed is not None:
            left = self.listed.take(self.listed.rows_without(list(taken))) if taken else self.listed
            return list(left.take(spread_rows(left, count, seed, self.drawing)))
        return list(self._gather(count, seed, (), taken))

    def draw(self, count: int, seed: int, near: Sequence[Option], taken: Collection[str]) -> Catalogue:
        """Up to `count` options that are not `taken`: some anywhere, some close to the first of `near`."""
        return self._gather(max(1, min(count, MAX_CELLS // len(self.columns))), seed, near, taken)

    def option(self, params: Json, place: str) -> Option:
        """The option that a user wrote at `place`, such as "[options] baseline", in the space or not."""
        given = dict(zip(positions(params, self.columns, place), params.values(), strict=True))
        values = {}
        for index, column in enumerate(self.columns):
            if index not in given and len(column.levels) != 1:
                raise BadInput(f'{place} needs a value for "{column.name}"')
            value = given[index] if index in given else column.levels[0]
            values[column.name] = matched(column, value, f"{place}.{column.name}")
        return Option.of(values)

    def encode(self) -> bytes:
        """A listed space has exactly the bytes of its catalogue, so one payload serves as both."""
        if self.listed is not None:
            return self.listed.encode()
        rules = [[condition.to_json() for condition in rule] for rule in self.rules]
        return encode({"axes": [column.to_json() for column in self.columns], "exclude": rules})

    @classmethod
    def decode(cls, payload: bytes, drawing: Drawing) -> Self:
        if not payload.startswith(b'{"axes":'):
            listed = Catalogue.decode(payload)
            return cls(listed.columns, listed, (), drawing)
        data = json.loads(payload)
        rules = tuple(tuple(Condition(**condition) for condition in rule) for rule in data["exclude"])
        return cls(tuple(map(Column.from_json, data["axes"])), None, rules, drawing)

    @property
    def _listable(self) -> bool:
        size = self.size
        return size is not None and size <= min(MAX_LISTED, MAX_CELLS // len(self.columns))

    def _every_allowed(self) -> Numbers:
        points = every_point(self.columns)
        return points[allowed(self.rules, points)]

    def _gather(self, count: int, seed: int, near: Sequence[Option], taken: Collection[str]) -> Catalogue:
        """The first `count` drawn points that are distinct, allowed and not taken."""
        points, unwanted = np.empty((0, len(self.columns))), list(taken)
        for drawn in self._draws(count, Rng(seed), near):
            points = _distinct(np.concatenate([points, drawn[allowed(self.rules, drawn)]]))
            # Finding the taken points needs their ids, which are costly, so wait until there are enough.
            if len(points) >= count and len(found := self._untaken(points, count, unwanted)) == count:
                return found
        return self._untaken(points, count, unwanted)

    def _untaken(self, points: Numbers, count: int, taken: Sequence[str]) -> Catalogue:
        options = catalogue_of(self.columns, points[: count + len(taken)])
        options = options.take(options.rows_without(taken))
        return options.take(np.sort(np.argsort(options.tie_break_keys(0))[:count]))

    def _draws(self, count: int, rng: Rng, near: Sequence[Option]) -> Iterator[Numbers]:
        """Ever larger and finer draws, and finally the whole space if it is small enough to list."""
        if near:
            yield nearby(self.columns, near, int(count * self.drawing.nearby_share), rng, self.drawing)
        size = self.size
        for attempt in range(self.drawing.attempts if size is None or size > count else 0):
            wanted = min(count << attempt, max(count, MAX_CELLS // 16 // len(self.columns)))
            yield scattered(self.columns, max(wanted, min(4**attempt, 2**14)), 0.01 / 10**attempt, rng)
        if self._listable or (size is not None and size <= count):
            points = self._every_allowed()
            yield points[np.argsort(rng.uniform(len(points)), kind="stable")]


def _distinct(points: Numbers) -> Numbers:
    """Without repeats, in the order of first appearance."""
    rows = np.ascontiguousarray(points).view(f"V{points.itemsize * points.shape[1]}").ravel()
    return points[np.sort(np.unique(rows, return_index=True)[1])]
