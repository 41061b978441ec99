"""Running recorded evaluations again, with the gateway answering from the ledger. Nothing is recorded."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trialfleet.results.history import History
from trialfleet_core.errors import BadInput, Fault
from trialfleet_core.protocol.messages import TaskMessage
from trialfleet_core.protocol.outcomes import WALL_SECONDS, Outcome
from trialfleet_core.protocol.tasks import Task
from trialfleet_core.protocol.trees import blobs_of
from trialfleet_workers.gateway.recording import RecordedCalls, ReplayContext
from trialfleet_workers.plugins.context import Slot
from trialfleet_workers.runtime.actions import TaskCall
from trialfleet_workers.runtime.blobs import BlobCache, RunBlobs
from trialfleet_workers.runtime.scratch import scratch_folder


@dataclass(frozen=True)
class Replayed:
    task: Task
    matched: int
    """How many calls were answered from the record."""
    divergence: str | None


def replayable(history: History, option: str = "") -> list[Task]:
    """The evaluations of committed phases whose option's id starts with `option`, unless sealed or pruned."""
    run = history.row.id
    if "gateway" not in history.plan.evaluator.traits.data:
        raise BadInput(f"{run} has no [gateway], so no replies are recorded to replay")
    tasks = {
        task.key: task
        for _, task in history.tasks("evaluate", "retest", "confirm")
        if task.args["option"].startswith(option) and not task.job.plugin.sealed
        if history.results[task.key].value["status"] != "pruned"  # it stopped at no particular call
    }
    if not tasks:
        which = f' of an option whose id starts with "{option}"' if option else ""
        raise BadInput(f"{run} has committed no evaluation{which}; `trialfleet logs {run}` lists them")
    return list(tasks.values())


def replay(history: History, tasks: Sequence[Task]) -> Iterator[Replayed]:
    """Run the evaluations one at a time on this machine, each in the sandbox that the study names."""
    blobs = RunBlobs(BlobCache(None), history.payload)
    with scratch_folder() as scratch:
        for task in tasks:
            yield _replay_one(history, task, blobs, Slot(scratch))


def _replay_one(history: History, task: Task, blobs: RunBlobs, slot: Slot) -> Replayed:
    value = history.results[task.key].value
    logs = [digest for name, digest in value.get("blobs", {}).items() if name in ("calls", "gateway")]
    recording = RecordedCalls(record for log in history.payloads(logs) for record in json.loads(log))
    item = TaskMessage(task.key, task.args, blobs_of(task.args.get("changes", {})))
    call = TaskCall(task.job, item, blobs, slot, secrets=history.plan.secrets)
    call.context = ReplayContext(**vars(call.context), recording=recording)
    try:
        given = call.run()
    except Fault:
        if not recording.divergences:
            raise
        return Replayed(task, recording.served, recording.divergences[0])
    return Replayed(
        task, recording.served, _divergence(Outcome.from_json(given), Outcome.from_json(value), recording)
    )


def _divergence(now: Outcome, then: Outcome, recording: RecordedCalls) -> str | None:
    if now.status != then.status:
        return f"the status is {now.status} but was {then.status}: {now.reason or then.reason}"
    if unused := recording.unused:
        return f"{len(unused)} of {len(unused) + recording.served} recorded calls were not made"
    for name, number in now.metrics.items():
        if name != WALL_SECONDS and number != then.metrics[name]:
            return f"every call matched, yet {name} is {number!r} but was {then.metrics[name]!r}"
    return None
