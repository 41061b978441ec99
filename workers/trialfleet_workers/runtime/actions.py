"""Each kind of task: how its arguments become a plug-in's request, and the answer a result."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from trialfleet_core.digests import Json
from trialfleet_core.errors import BadInput, Fault, FaultKind
from trialfleet_core.protocol.messages import TaskMessage
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.protocol.steps import StepLog
from trialfleet_core.protocol.tasks import Job
from trialfleet_core.protocol.trees import Changes, blobs_of, tree_option
from trialfleet_core.protocol.usage import Usage
from trialfleet_core.space.options import Option
from trialfleet_workers.plugins.caps import CapTracker
from trialfleet_workers.plugins.context import Blobs, Context, Slot, T
from trialfleet_workers.plugins.interfaces import (
    EvaluateRequest,
    Evaluator,
    Plugin,
)
from trialfleet_workers.plugins.live import LiveChannel
from trialfleet_workers.plugins.registry import find
from trialfleet_workers.programs.program import MAX_KILLED_ATTEMPTS
from trialfleet_workers.proposers.patches import propose, propose_request
from trialfleet_workers.runtime import guidance
from trialfleet_workers.runtime.spending import LiveSpending


@dataclass(frozen=True)
class Action:
    request: Callable[[Job, Json, Context], Any]
    """Gives the request for the plug-in, or `None` if there is nothing to ask it."""
    answer: Callable[[Any, Any, Json, Context], Json]


def load_plugin(job: Job) -> Plugin:
    binding = job.plugin
    try:
        plugin: type[Plugin] = find(job.role, binding.kind, binding.version)
        return plugin.parse(binding.settings, job.role)
    except BadInput as error:
        remedy = "install the same packages on every worker, or run the study again to start a new run"
        raise Fault(f"{error}; {remedy}", FaultKind.FATAL) from None


@dataclass(frozen=True)
class _WithNewBlobs:
    recorded: Blobs
    new: Mapping[str, bytes]

    def read(self, digest: str) -> bytes:
        return self.new[digest] if digest in self.new else self.recorded.read(digest)

    def parsed(self, digest: str, parse: Callable[[bytes], T]) -> T:
        return self.recorded.parsed(digest, parse)


class TaskCall:
    """One task, ready to be given to its plug-in. Everything that runs or prices a task starts here."""

    def __init__(
        self,
        job: Job,
        task: TaskMessage,
        blobs: Blobs,
        slot: Slot,
        *,
        plugin: Plugin | None = None,
        secrets: Mapping[str, bool] | None = None,
        stop: threading.Event | None = None,
        channel: LiveChannel | None = None,
    ) -> None:
        """`plugin` saves loading the job's plug-in again for each task."""
        self.job, self.task = job, task
        self.plugin = plugin or load_plugin(job)
        self._spent_on_checks = Usage()
        self.context = Context(
            blobs=blobs,
            needs=job.needs.union(task.needs) if task.needs else job.needs,
            slot=slot,
            data=job.plugin.traits.data,
            prepared=job.prepared,
            sealed=job.plugin.sealed,
            attempt=task.invalid,
            earlier=task.earlier,
            steering=task.steering,
            allowance=None if task.allowance is None else CapTracker.within(Usage.from_json(task.allowance)),
            secrets=secrets or {},
            stop=stop or threading.Event(),
            prune=job.prune,
            reduce=job.reduce,
            written_order=job.written_order,
            step_log=StepLog(job.metric_names, job.prune),
            channel=channel or LiveChannel(),
            check=self._check if job.check else None,
        )

    def run(self) -> Json:
        """The task's result, or a `Fault`."""
        if (request := self._request()) is None:
            return {}
        if self.job.action == "propose" and self.job.plugin.traits.stores_files:
            self.context.on_spend = LiveSpending(self.context.channel, self.context.stop).add
            self.context.on_spend(Usage())
        try:
            value = ACTIONS[self.job.action].answer(self.plugin, request, self.task.args, self.context)
        finally:
            if self.job.check:  # only now, because the gateway's threads also add to `spent`
                self.context.spent += self._spent_on_checks
        if not self.context.limits_reached:
            return value
        limits = {key: at for key, at in self.job.plugin.limits.items() if key in self.context.limits_reached}
        return value | {"limits": limits} if limits else value

    def worst_case(self) -> Usage:
        request = self._request()
        usage = Usage() if request is None else self.plugin.worst_case(request, self.context)
        if self.job.check:
            each = self._check_call({}, {}, 0).worst_case() + Usage(evaluations=1)
            usage += each * self.job.plugin.traits.checks
        return usage

    def _check(self, changes: Changes, new_blobs: Mapping[str, bytes], seed: int) -> Outcome:
        """It is an evaluation like any other, but its proposal pays for it, and it is no evidence."""
        call = self._check_call(changes, new_blobs, seed)
        call.context.allowance, call.context.on_spend = self.context.allowance, self.context.on_spend
        self.context.on_spend(Usage(evaluations=1))
        try:
            return Outcome.from_json(call.run())
        finally:
            self._spent_on_checks += call.context.spent + Usage(evaluations=1)

    def _check_call(self, changes: Changes, new_blobs: Mapping[str, bytes], seed: int) -> "TaskCall":
        assert self.job.check
        option, context = tree_option(changes), self.context
        args = {"option": option.id, "params": option.params, "seed": seed, "changes": changes}
        task = TaskMessage(self.task.key, args, blobs_of(changes), MAX_KILLED_ATTEMPTS)
        blobs = _WithNewBlobs(context.blobs, new_blobs)
        return TaskCall(self.job.check, task, blobs, context.slot, secrets=context.secrets, stop=context.stop)

    def _request(self) -> Any:
        request = ACTIONS[self.job.action].request(self.job, self.task.args, self.context)
        if self.plugin.takes_unknown_metrics or not hasattr(request, "evidence"):
            return request
        # Comparing the names first is several times quicker, and settles nearly all of a long history.
        metrics, names = self.job.metrics, {metric.name for metric in self.job.metrics}
        complete = [
            one
            for one in request.evidence
            if one.outcome.metrics.keys() == names or one.outcome.is_complete(metrics)
        ]
        return replace(request, evidence=complete)


def _evaluate_request(job: Job, args: Json, context: Context) -> EvaluateRequest:
    option, seed, changes = Option(args["option"], args["params"]), args["seed"], args.get("changes")
    return EvaluateRequest(
        option,
        job.metric_names,
        seed,
        "sealed" if context.sealed else "search",
        changes,
        args.get("first_stage"),
    )


def _evaluate(plugin: Evaluator, request: EvaluateRequest, args: Json, context: Context) -> Json:
    """Whatever a plug-in says, a success has every metric as a finite number, and a failure has none."""
    given = plugin.evaluate(request, context)
    if given.status == "pruned" and not (context.pruned.is_set() or request.first_stage):
        raise Fault('the evaluator returned "pruned", which only the coordinator decides', FaultKind.FATAL)
    with context.step_lock:
        steps = context.step_log.steps
    return _checked(given, request) | ({"steps": steps} if steps else {})


def _checked(given: Outcome, request: EvaluateRequest) -> Json:
    if given.status == "ok":
        outcome = Outcome.measured(given.returned, request.metrics, given.notes)
        return outcome.to_json() | ({"other_values": outcome.other_values} if outcome.other_values else {})
    return Outcome(given.status, {}, given.notes, given.reason, cases=given.cases).to_json()


ACTIONS = {
    "prepare": Action(lambda *_: (), lambda plugin, _, __, context: {"prepared": plugin.prepare(context)}),
    "reflect": Action(guidance.reflect_request, guidance.reflect),
    "forecast": Action(guidance.forecast_request, guidance.forecast),
    "allocate": Action(guidance.allocate_request, guidance.allocate),
    "propose": Action(propose_request, lambda plugin, request, _, context: propose(plugin, request, context)),
    "evaluate": Action(_evaluate_request, _evaluate),
}
