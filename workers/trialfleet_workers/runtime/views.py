"""Reading the view of a reflect, forecast or allocate task, in either of the forms that protocols give it."""

import json
from bisect import insort
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from operator import attrgetter
from typing import Protocol, TypeVar

import numpy as np

from trialfleet_core.digests import Json, digest, encode
from trialfleet_core.protocol.evidence import by_id, read_evidence
from trialfleet_core.protocol.outcomes import Observation
from trialfleet_core.protocol.stored_views import read_eligible
from trialfleet_core.protocol.tasks import Job
from trialfleet_core.protocol.views import seeded_rows
from trialfleet_core.space.batches import filling_a_batch
from trialfleet_core.space.options import Catalogue, Option
from trialfleet_core.space.space import Space
from trialfleet_core.versions import rules_of
from trialfleet_workers.plugins.context import Context
from trialfleet_workers.runtime.blobs import BlobCache

T = TypeVar("T")

_RECENT = BlobCache(None, ram_bytes=0)
"""With no allowance of bytes it keeps only its last few values, which is enough for three arms."""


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
    """Only a list's last block can change from one view to the next, so what the others give is cached."""

    index: Json
    context: Context

    def evidence(self) -> Sequence[Observation]:
        if not (names := self.index["evidence"]):
            return []
        blocks = (self.context.parsed(name, read_evidence) for name in names[:-1])
        earlier = _cached(("evidence", *names[:-1]), lambda: by_id(chain.from_iterable(blocks)))
        evidence = list(earlier)
        for one in read_evidence(self.context.blob(names[-1])):
            insort(evidence, one, key=attrgetter("option.id"))
        return evidence

    def options(self) -> Catalogue:
        """They are cached because a view's allocate task needs the options that its forecast task had."""
        recipe = {key: value for key, value in self.index.items() if key not in ("evidence", "pending")}
        return _cached(encode(recipe), self._eligible)

    def _eligible(self) -> Catalogue:
        index = self.index
        space = self.context.parsed(index["space"], _space_decoder(index["protocol"]))
        if space.listed is None:
            near = [Option(*pair) for pair in index["near"]]
            options = space.draw(index["draws"], index["seed"], near, self._taken(), index.get("shared"))
            rows = np.arange(len(options))
        else:
            options, rows = space.listed, space.rows_left(self._taken(), index.get("shared"))
            if "filling" in index:
                rows = filling_a_batch(options, rows, *index["filling"])
        return options.take(
            seeded_rows(options, rows, index["seed"], index["size"]) if index["shuffle"] else rows
        )

    def _taken(self) -> list[str]:
        names = self.index["taken"]
        blocks = [self.context.parsed(name, json.loads) for name in names[:-1]]
        blocks += [json.loads(self.context.blob(name)) for name in names[-1:]]
        return list(chain.from_iterable(blocks))

    def pending(self) -> Sequence[Option]:
        return [Option(*pair) for pair in self.index["pending"]]


@cache
def _space_decoder(protocol: int) -> Callable[[bytes], Space]:
    """One function for each protocol, because parsed blobs are cached by the function that parsed them."""
    return partial(Space.decode, drawing=rules_of(protocol).drawing)


def _cached(key: Hashable, make: Callable[[], T]) -> T:
    value: T | None = _RECENT.get(key)
    if value is None:
        _RECENT.put(key, value := make(), 0)
    return value
