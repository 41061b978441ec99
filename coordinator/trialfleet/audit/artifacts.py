"""Checking a run's artifacts against the digests that its results record."""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from trialfleet.ledger.artifact_folders import folders_with_ids
from trialfleet.results.artifacts import EvaluationFiles, State, ranked_files
from trialfleet.results.history import History
from trialfleet_core.errors import Corrupt
from trialfleet_core.protocol.artifacts import Artifact
from trialfleet_workers.artifacts.store import Missing


@runtime_checkable
class HoldsArtifacts(Protocol):
    """A source that has the files itself, as a bundle may."""

    def artifact(self, file: Artifact) -> Iterator[bytes] | None:
        """The contents, checked against the digest as they are read, or `None` if it does not hold them."""


@dataclass
class CheckedArtifacts:
    files: Counter[State] = field(default_factory=Counter)
    bytes: int = 0
    """The size of those that are kept, and were read."""


def verify_artifacts(history: History) -> CheckedArtifacts:
    """Read every file that is kept, and raise `Corrupt` for the first that is altered or missing."""
    found = CheckedArtifacts()
    for one in ranked_files(history):
        for file in one.files:
            state = _check(history, one, file)
            found.files[state] += 1
            found.bytes += file.bytes * (state == "kept")
    return found


def _check(history: History, one: EvaluationFiles, file: Artifact) -> State:
    if isinstance(history.source, HoldsArtifacts):
        pieces = history.source.artifact(file)
        deque(pieces or (), 0)
        return "absent" if pieces is None else "kept"
    try:
        deque(one.read(file.name) if one.state == "kept" else (), 0)
    except Missing as error:
        assert history.ledger
        now = folders_with_ids(history.ledger, [one.artifacts.folder]).get(one.artifacts.folder)
        if now and now.removed:  # the run is active, and has just found a better evaluation
            return "removed"
        raise Corrupt(f"{error}, and [artifacts] keep did not remove it") from None
    return one.state
