"""A proposer's input and output. The worker computes the patch from the output; the proposer does not."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from trialfleet_core.designs.evolve.decisions import Ruling
from trialfleet_core.digests import Json, digest
from trialfleet_core.protocol.trees import Changes
from trialfleet_core.study.pinned import Manifest, Pinned
from trialfleet_core.study.spec import Metric
from trialfleet_workers.plugins.context import Context
from trialfleet_workers.plugins.interfaces import Plugin
from trialfleet_workers.sandboxes.workspace import File


@dataclass(frozen=True)
class ProposeRequest:
    files: Manifest
    """The files of the best version so far, without hidden or sealed files."""
    changes: Changes
    editable: Sequence[str]
    history: Sequence[Json]
    best: Mapping[str, float]
    metrics: Sequence[Metric]
    seed: int
    steering: Sequence[str] = ()
    """What the user has said since the run began, oldest first."""
    details: Json = field(default_factory=dict)
    """What else the design tells it, such as the "notes" and "cases" of these files."""
    merged: "Draft | None" = None
    """If it has a second parent whose changes apply without a conflict, the result. No proposer is asked."""

    def briefing(self) -> Json:
        metrics = [metric.model_dump(exclude_none=True) for metric in self.metrics]
        seen = {"history": self.history, "best": self.best, "metrics": metrics, "editable": self.editable}
        return seen | self.details | ({"steering": self.steering} if self.steering else {})


@dataclass(frozen=True)
class Draft:
    hypothesis: str
    edits: Mapping[str, File | None] = field(default_factory=dict)
    """The new contents of each changed file, or `None` if it was deleted."""
    ruling: Ruling | None = None
    """Set if the proposer crashed, or if its output cannot be used as an edit."""
    stopped: str | None = None
    """The limit that ended the proposer early, such as "its timeout of 60 s". Its edits are measured."""


def pinned(file: File | None) -> Pinned | None:
    return None if file is None else Pinned(digest=digest(file.data), executable=file.executable)


class Proposer(Plugin):
    @abstractmethod
    def propose(self, request: ProposeRequest, context: Context) -> Draft:
        """Report the proposer's own failure in `ruling`. Raise `Fault` only if a sandbox or server fails."""
