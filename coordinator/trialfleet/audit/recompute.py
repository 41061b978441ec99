"""Deriving a run again from its plan and its recorded forecasts and outcomes.

The chain shows that a record is whole. This shows that it is what the protocol and the allocator give,
which a forger who hashes the chain again cannot arrange. No forecaster or evaluator is run.
"""

import json
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from threadpoolctl import threadpool_limits

from trialfleet.results.history import History
from trialfleet.results.text import count
from trialfleet_core.errors import BadInput, Corrupt, Fault, TrialfleetError
from trialfleet_core.protocol.machine import Protocol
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
    _compare_receipts(history)
    tasks = [(receipt, task) for receipt, task in history.tasks("allocate") if task.job.action == "allocate"]
    gaps = []
    if tasks and (obstacle := _obstacle(history.plan.allocator)):
        gaps, tasks = [f"the picks of {count(len(tasks), 'allocation')}, because {obstacle}"], []
    blobs = RunBlobs(BlobCache(None), history.payload)
    with TemporaryDirectory() as scratch, threadpool_limits(1, "blas"):  # one thread, as on a worker
        for receipt, task in tasks:
            _allocate(history, receipt, task, blobs, Slot(Path(scratch)))
    phases = Counter(receipt.phase for receipt in history.receipts)
    return Recomputed(phases.total(), phases["sample"], len(tasks), "verdict" in phases, gaps)


def _compare_receipts(history: History) -> None:
    """Let the protocol derive its receipts again, and compare each lane's with the recorded ones."""
    lanes: dict[int | None, deque[Receipt]] = defaultdict(deque)
    for receipt in history.receipts:
        lanes[receipt.replicate].append(receipt)
    protocol = Protocol(history.design.steps(history.payload), history.results.values(), [])
    while (due := protocol.take()).entries:
        for entry in due.entries:
            if lanes[entry.replicate] and (receipt := lanes[entry.replicate].popleft()).entry != entry:
                _explain(history, receipt, entry, due.payloads)
        protocol.committed()
    if left := [lane[0] for lane in lanes.values() if lane]:
        first = min(left, key=lambda receipt: receipt.seq)
        raise Corrupt(f"{first.place} is not what the study and the results give: they ask for other work")


def _explain(history: History, receipt: Receipt, entry: Entry, derived: dict[str, bytes]) -> None:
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


def _allocate(history: History, receipt: Receipt, task: Task, blobs: RunBlobs, slot: Slot) -> None:
    needs = (*json.loads(history.payload(receipt.input))["payloads"], *task.args["forecast"])
    place = f"{receipt.place}: the picks of the arm {task.arm}"
    try:
        again = TaskCall(task.job, TaskMessage(task.key, task.args, needs), blobs, slot).run()
    except Fault as fault:
        raise Corrupt(f"{place} cannot be derived from what is recorded: {fault}") from None
    if again["rows"] != history.results[task.key].value["rows"]:
        raise Corrupt(
            f"{place} are not those that the allocator gives for the recorded forecast. Unless other "
            "numerical libraries or another type of CPU broke a near tie the other way, they were altered"
        )
