"""Each kind of task: how its arguments become a plug-in's request, and the answer a result."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from trialfleet_core.digests import Json
from trialfleet_core.errors import BadInput, Fault, FaultKind
from trialfleet_core.protocol.forecasts import Forecast
from trialfleet_core.protocol.messages import TaskMessage
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.protocol.tasks import Job
from trialfleet_core.protocol.usage import Usage
from trialfleet_core.protocol.views import read_eligible, read_evidence
from trialfleet_core.space.options import Catalogue, Option
from trialfleet_workers.plugins.context import Blobs, Context, Slot
from trialfleet_workers.plugins.interfaces import (
    AllocateRequest,
    Allocator,
    Card,
    EvaluateRequest,
    Evaluator,
    Forecaster,
    ForecastRequest,
    Plugin,
    ReflectRequest,
)
from trialfleet_workers.plugins.registry import find
from trialfleet_workers.proposers.patches import propose, propose_request


@dataclass(frozen=True)
class Action:
    request: Callable[[Job, Json, Context], Any]
    answer: Callable[[Any, Any, Context], Json]


def load_plugin(job: Job) -> Plugin:
    binding = job.plugin
    try:
        plugin: type[Plugin] = find(job.role, binding.kind, binding.version)
        return plugin.parse(binding.settings, job.role)
    except BadInput as error:
        remedy = "install the same packages on every worker, or run the study again to start a new run"
        raise Fault(f"{error}; {remedy}", FaultKind.FATAL) from None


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
    ) -> None:
        """`plugin` saves loading the job's plug-in again for each task."""
        self.job, self.task = job, task
        self.plugin = plugin or load_plugin(job)
        self.context = Context(
            blobs=blobs,
            needs=job.needs.union(task.needs) if task.needs else job.needs,
            slot=slot,
            data=job.plugin.traits.data,
            prepared=job.prepared,
            sealed=job.plugin.sealed,
            attempt=task.invalid,
            earlier=task.earlier,
            secrets=secrets or {},
            stop=stop or threading.Event(),
        )

    def run(self) -> Json:
        """The task's result, or a `Fault`."""
        return ACTIONS[self.job.action].answer(self.plugin, self._request(), self.context)

    def worst_case(self) -> Usage:
        return self.plugin.worst_case(self._request(), self.context)

    def _request(self) -> Any:
        return ACTIONS[self.job.action].request(self.job, self.task.args, self.context)


def _eligible(job: Job, args: Json, context: Context) -> Catalogue:
    payload = context.blob(args["eligible"])
    return read_eligible(payload, job.catalogue, lambda digest: context.parsed(digest, Catalogue.decode))


def _reflect_request(job: Job, args: Json, context: Context) -> ReflectRequest:
    return ReflectRequest(read_evidence(context.blob(args["evidence"])), job.metrics, args["seed"])


def _reflect(plugin: Forecaster, request: ReflectRequest, context: Context) -> Json:
    cards = plugin.reflect(request, context)
    shown = {one.option.id for one in request.evidence}
    if not all(shown.issuperset(card.cites) for card in cards):
        raise Fault("a card cites an option that is not in the evidence", FaultKind.INVALID)
    return {"cards": [asdict(card) for card in cards]}


def _forecast_request(job: Job, args: Json, context: Context) -> ForecastRequest:
    options = _eligible(job, args, context).take(range(*args["part"]))
    evidence = read_evidence(context.blob(args["evidence"]))
    cards = [Card(**card) for card in args.get("cards", ())]
    return ForecastRequest(options, evidence, job.metrics, args["seed"], cards)


def _forecast(plugin: Forecaster, request: ForecastRequest, context: Context) -> Json:
    forecast = plugin.forecast(request, context)
    forecast.check(len(request.options), len(request.metrics))
    context.attachments["forecast"] = forecast.encode()
    return {}


def _allocate_request(job: Job, args: Json, context: Context) -> AllocateRequest:
    forecast = Forecast.join([Forecast.decode(context.blob(part)) for part in args["forecast"]])
    evidence = read_evidence(context.blob(args["evidence"]))
    options = _eligible(job, args, context)
    return AllocateRequest(options, forecast, evidence, job.metrics, args["batch"], args["seed"])


def _allocate(plugin: Allocator, request: AllocateRequest, context: Context) -> Json:
    rows = [int(row) for row in plugin.allocate(request, context)]
    if not len(rows) == len(set(rows)) == request.batch or min(rows) < 0 or max(rows) >= len(request.options):
        raise Fault(f"the allocator did not pick {request.batch} distinct eligible options", FaultKind.FATAL)
    return {"rows": rows}


def _evaluate_request(job: Job, args: Json, context: Context) -> EvaluateRequest:
    option, seed, changes = Option(args["option"], args["params"]), args["seed"], args.get("changes")
    return EvaluateRequest(option, job.metric_names, seed, "sealed" if context.sealed else "search", changes)


def _evaluate(plugin: Evaluator, request: EvaluateRequest, context: Context) -> Json:
    """Whatever a plug-in says, a success has every metric as a finite number, and a failure has none."""
    given = plugin.evaluate(request, context)
    if given.status == "ok":
        return Outcome.measured(given.metrics, request.metrics, given.notes).to_json()
    return Outcome(given.status, {}, given.notes, given.reason).to_json()


ACTIONS = {
    "prepare": Action(lambda *_: None, lambda plugin, _, context: {"prepared": plugin.prepare(context)}),
    "reflect": Action(_reflect_request, _reflect),
    "forecast": Action(_forecast_request, _forecast),
    "allocate": Action(_allocate_request, _allocate),
    "propose": Action(propose_request, propose),
    "evaluate": Action(_evaluate_request, _evaluate),
}
