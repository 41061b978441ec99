"""Deriving a run again from its plan and its recorded forecasts and outcomes.

The chain shows that a record is whole. This shows that it is what the protocol and the allocator give,
which a forger who hashes the chain again cannot arrange. No forecaster or evaluator is run.
"""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from threadpoolctl import threadpool_limits

from trialfleet.results.history import History
from trialfleet.results.text import count
from trialfleet_core.errors import BadInput, Corrupt, Fault, TrialfleetError
from trialfleet_core.protocol.machine import Diverged, Protocol
from trialfleet_core.protocol.messages import TaskMessage
from trialfleet_core.protocol.plan import Binding
from trialfleet_core.protocol.receipts import Entry, Receipt
from trialfleet_core.protocol.tasks import Task
from trialfleet_core.versions import rules_of
from trialfleet_workers.plugins.context import Slot
from trialfleet_workers.plugins.registry import find
from trialfleet_workers.runtime.actions import TaskCall
from trialfleet_workers.runtime.blobs import BlobCache, RunBlobs

_CONCLUDED = {
    "evaluations",
    "best",
    "pareto",
    "verdict",
    "result_digest",
    "result",
    "exploratory",
    "comparisons",
}
"""Fields of a conclusion and of its verdict that every release records, so that none can be left out."""


@dataclass(frozen=True)
class Recomputed:
    """How much was derived again and found the same, and in `gaps` what was not, with the reason."""

    receipts: int = 0
    samples: int = 0
    allocations: int = 0
    verdict: bool = False
    gaps: list[str] = field(default_factory=list)


def recompute(history: History) -> Recomputed:
    """Raise `Corrupt` at the first difference. The history must have passed `verification.verify`."""
    try:
        rules_of(history.plan.protocol)
    except TrialfleetError as error:
        return Recomputed(gaps=[f"samples, picks and verdict, because {error}"])
    try:
        return _derive(history)
    except (LookupError, TypeError, ValueError) as error:
        raise Corrupt(
            f"a recorded result does not have the form that its task gives ({error!r:.200})"
        ) from None


def _derive(history: History) -> Recomputed:
    obstacle, allocations, differences = _obstacle(history.plan.allocator), 0, list[str]()
    cache = BlobCache(None)
    with TemporaryDirectory() as scratch, threadpool_limits(1, "blas"):  # one thread, as on a worker

        def check(task: Task) -> None:
            nonlocal allocations
            if task.job.action == "allocate" and task.key in history.results:
                allocations += 1
                given = {**task.payloads, **task.derived}
                blobs = RunBlobs(cache, lambda name: given.get(name) or history.payload(name))
                if not (obstacle or differences) and (
                    found := _allocate(history, task, blobs, Slot(Path(scratch)))
                ):
                    differences.append(found)

        _compare_receipts(history, check)
    if differences:
        raise Corrupt(differences[0])
    gaps = []
    if allocations and obstacle:
        gaps, allocations = [f"the picks of {count(allocations, 'allocation')}, because {obstacle}"], 0
    phases = Counter(receipt.phase for receipt in history.receipts)
    return Recomputed(phases.total(), phases["sample"], allocations, "verdict" in phases, gaps)


def _compare_receipts(history: History, on_task: Callable[[Task], None]) -> None:
    """Rebuild the run as resuming does, which compares each derived receipt with the recorded one."""
    steps, results = history.design.steps(history.payload), history.results.values()
    try:
        left = Protocol(steps, results, history.receipts, history.payloads, on_task).unexplained
    except Diverged as diverged:
        if diverged.derived:
            return _explain(history, diverged.receipt, diverged.derived.entry, diverged.derived.payloads)
        left = [diverged.receipt]
    if left:
        first = min(left, key=lambda receipt: receipt.seq)
        raise Corrupt(f"{first.place} is not what the study and the results give: they ask for other work")
    return None


def _explain(history: History, receipt: Receipt, entry: Entry, derived: Mapping[str, bytes]) -> None:
    """Raise `Corrupt` with the difference, unless the conclusion has merely gained fields since."""
    problem = f"{receipt.place} is not what the study and the results give"
    if (receipt.phase, receipt.round) != (entry.phase, entry.round):
        raise Corrupt(f"{problem}: the phase {entry.phase} belongs there")
    side = "input" if receipt.input != entry.input else "output"
    recorded = json.loads(history.payload(getattr(receipt, side)))
    ours = json.loads(derived[getattr(entry, side)])
    if (receipt.phase, side) == ("verdict", "output"):
        for part in (ours, ours["verdict"]):
            known = recorded if part is ours else recorded["verdict"]
            for key in part.keys() - known.keys() - _CONCLUDED:
                del part[key]
        if ours == recorded:
            return
    keys = [f'"{key}"' for key in sorted(ours | recorded) if ours.get(key) != recorded.get(key)]
    raise Corrupt(f"{problem}: its {side} differs in {', '.join(keys[:5]) or 'its encoding'}")


def _obstacle(allocator: Binding) -> str | None:
    try:
        find("allocator", allocator.kind, allocator.version)
    except BadInput as error:
        return str(error)
    return f'the allocator "{allocator.kind}" calls models' if allocator.traits.metered else None


def _allocate(history: History, task: Task, blobs: RunBlobs, slot: Slot) -> str | None:
    """Run the allocator again, and say how its picks differ from the recorded ones, if they do."""
    position, recorded = task.position, history.results[task.key].value
    place = f"replicate {position.replicate}, round {position.round}: the picks of the arm {task.arm}"
    try:
        again = TaskCall(task.job, TaskMessage(task.key, task.args, task.needs), blobs, slot).run()
    except Fault as fault:
        return f"{place} cannot be derived from what is recorded: {fault}"
    if any(again.get(key) != recorded.get(key) for key in ("rows", "picks")):
        return (
            f"{place} are not those that the allocator gives for the recorded forecast. Unless other "
            "numerical libraries or another type of CPU broke a near tie the other way, they were altered"
        )
    return None
