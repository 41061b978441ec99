"""Reading the view of a reflect, forecast or allocate task, in either of the forms that protocols give it."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from itertools import chain
from typing import Protocol

import numpy as np

from trialfleet_core.digests import Json, digest, encode
from trialfleet_core.protocol.evidence import by_id, read_evidence
from trialfleet_core.protocol.outcomes import Observation
from trialfleet_core.protocol.stored_views import read_eligible
from trialfleet_core.protocol.tasks import Job
from trialfleet_core.protocol.views import seeded_rows
from trialfleet_core.space.options import Catalogue, Option
from trialfleet_core.space.space import Space
from trialfleet_core.versions import rules_of
from trialfleet_workers.plugins.context import Context


class TaskView(Protocol):
    def evidence(self) -> Sequence[Observation]: ...

    def options(self) -> Catalogue:
        """The eligible ones."""

    def pending(self) -> Sequence[Option]: ...


def read_view(job: Job, args: Json, context: Context) -> TaskView:
    if "view" in args:
        return _Compact(json.loads(context.blob(args["view"])), context)
    return _Stored(job, args, context)


def options_digest(options: Catalogue) -> str:
    return digest(options.ids.astype(">u8").tobytes())[:16]


@dataclass(frozen=True)
class _Stored:
    job: Job
    args: Json
    context: Context

    def evidence(self) -> Sequence[Observation]:
        return read_evidence(self.context.blob(self.args["evidence"]))

    def options(self) -> Catalogue:
        payload = self.context.blob(self.args["eligible"])
        return read_eligible(
            payload, self.job.catalogue, lambda name: self.context.parsed(name, Catalogue.decode)
        )

    def pending(self) -> Sequence[Option]:
        return ()


@dataclass(frozen=True)
class _Compact:
    index: Json
    context: Context

    def evidence(self) -> Sequence[Observation]:
        blocks = (self.context.parsed(name, read_evidence) for name in self.index["evidence"])
        return by_id(chain.from_iterable(blocks))

    def options(self) -> Catalogue:
        index, context = self.index, self.context
        space = context.parsed(index["space"], _space_decoder(index["protocol"]))
        taken = list(chain.from_iterable(context.parsed(name, json.loads) for name in index["taken"]))
        if space.listed is None:
            options = _drawn(
                space, _Draw(encode({key: index[key] for key in ("draws", "seed", "near", "taken")}), taken)
            )
            rows = np.arange(len(options))
        else:
            options, rows = space.listed, space.listed.rows_without(taken)
        return options.take(
            seeded_rows(options, rows, index["seed"], index["size"]) if index["shuffle"] else rows
        )

    def pending(self) -> Sequence[Option]:
        return [Option(*pair) for pair in self.index["pending"]]


@cache
def _space_decoder(protocol: int) -> Callable[[bytes], Space]:
    """One function for each protocol, because parsed blobs are cached by the function that parsed them."""
    return partial(Space.decode, drawing=rules_of(protocol).drawing)


@dataclass(frozen=True)
class _Draw:
    recipe: bytes
    taken: Sequence[str] = field(compare=False)


@lru_cache(maxsize=4)
def _drawn(space: Space, draw: _Draw) -> Catalogue:
    """It is cached because a view's allocate task needs the options that its forecast task drew."""
    recipe = json.loads(draw.recipe)
    return space.draw(recipe["draws"], recipe["seed"], [Option(*pair) for pair in recipe["near"]], draw.taken)
