"""What a proposer is given and gives back. The worker, never the proposer, turns that into a patch."""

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
    """The incumbent's tree, without hidden or sealed files."""
    changes: Changes
    editable: Sequence[str]
    history: Sequence[Json]
    best: Mapping[str, float]
    metrics: Sequence[Metric]
    seed: int

    def briefing(self) -> Json:
        metrics = [metric.model_dump(exclude_none=True) for metric in self.metrics]
        return {"history": self.history, "best": self.best, "metrics": metrics, "editable": self.editable}


@dataclass(frozen=True)
class Draft:
    hypothesis: str
    edits: Mapping[str, File | None] = field(default_factory=dict)
    """Files as they now are, or `None` if deleted."""
    ruling: Ruling | None = None
    """Set if the proposer crashed, or left something that is no edit."""


def pinned(file: File | None) -> Pinned | None:
    return None if file is None else Pinned(digest=digest(file.data), executable=file.executable)


class Proposer(Plugin):
    @abstractmethod
    def propose(self, request: ProposeRequest, context: Context) -> Draft:
        """A proposer that fails costs one candidate; only a broken sandbox or server is a `Fault`."""
