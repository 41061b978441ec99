"""The reflect, forecast and allocate tasks: from arguments to a plug-in's request, and on to the result."""

from dataclasses import asdict

from trialfleet_core.digests import Json
from trialfleet_core.errors import Fault, FaultKind
from trialfleet_core.protocol.forecasts import Forecast, read_parts
from trialfleet_core.protocol.outcomes import Observation
from trialfleet_core.protocol.tasks import Job
from trialfleet_workers.plugins.context import Context
from trialfleet_workers.plugins.interfaces import (
    AllocateRequest,
    Allocator,
    Card,
    Forecaster,
    ForecastRequest,
    ReflectRequest,
)
from trialfleet_workers.runtime.views import TaskView, options_digest, read_view


def _evidence(view: TaskView) -> tuple[list[Observation], list[Observation]]:
    """The finished observations and the others, since a plug-in may take any that is not ok for a failure."""
    finished, unfinished = list[Observation](), list[Observation]()
    for one in view.evidence():
        (unfinished if one.outcome.status in ("pruned", "running") else finished).append(one)
    return finished, unfinished


def reflect_request(job: Job, args: Json, context: Context) -> ReflectRequest:
    evidence, unfinished = _evidence(read_view(job, args, context))
    return ReflectRequest(evidence, job.metrics, args["seed"], unfinished)


def reflect(plugin: Forecaster, request: ReflectRequest, args: Json, context: Context) -> Json:
    cards = plugin.reflect(request, context)
    shown = {one.option.id for one in (*request.evidence, *request.unfinished)}
    if not all(shown.issuperset(card.cites) for card in cards):
        raise Fault("a card cites an option that is not in the evidence", FaultKind.INVALID)
    return {"cards": [asdict(card) for card in cards]}


def forecast_request(job: Job, args: Json, context: Context) -> ForecastRequest | None:
    """`None` if the space has run out of options for this part."""
    view, (start, end) = read_view(job, args, context), args["part"]
    options = view.options()
    if start >= len(options):
        return None
    cards = [Card(**card) for card in args.get("cards", ())]
    own = options.take(range(start, min(end, len(options))))
    evidence, unfinished = _evidence(view)
    return ForecastRequest(own, evidence, job.metrics, args["seed"], cards, view.pending(), unfinished)


def forecast(plugin: Forecaster, request: ForecastRequest, args: Json, context: Context) -> Json:
    made = plugin.forecast(request, context)
    made.check(len(request.options), len(request.metrics))
    if "view" not in args:
        context.attachments["forecast"] = made.encode()
        return {}
    start = args["part"][0]
    covers = {"part": [start, start + len(request.options)], "options": options_digest(request.options)}
    size, batch = args.get("shortlist") or (len(request.options), 1)
    if len(request.options) > size:
        from trialfleet_workers.allocators.shortlist import shortlist

        everything = AllocateRequest(
            request.options,
            made,
            request.evidence,
            request.metrics,
            batch,
            request.seed,
            request.pending,
            request.unfinished,
        )
        rows = shortlist(everything, size)
        made, covers["rows"] = made.take(rows), [start + row for row in rows]
    context.attachments["forecast"] = (made.take([0]) if made.flat else made).encode()
    return {"covers": covers}


def allocate_request(job: Job, args: Json, context: Context) -> AllocateRequest | None:
    """`None` if the space has run out of options."""
    if not args["forecast"]:
        return None
    view = read_view(job, args, context)
    options = view.options()
    if "view" in args:
        for part in args["forecast"]:
            if part["part"][1] > len(options) or part["options"] != options_digest(
                options.take(range(*part["part"]))
            ):
                raise Fault(
                    "this machine draws other options from the space than the one that made the forecast; "
                    "give the forecast and allocate pools the same versions of trialfleet and NumPy",
                    FaultKind.FATAL,
                )
        made, rows = read_parts(args["forecast"], context.blob)
        options = options.take(rows)
    else:
        made = Forecast.join([Forecast.decode(context.blob(part)) for part in args["forecast"]])
    batch = min(args["batch"], len(options))
    evidence, unfinished = _evidence(view)
    return AllocateRequest(
        options, made, evidence, job.metrics, batch, args["seed"], view.pending(), unfinished
    )


def allocate(plugin: Allocator, request: AllocateRequest, args: Json, context: Context) -> Json:
    rows = [int(row) for row in plugin.allocate(request, context)]
    if not len(rows) == len(set(rows)) == request.batch or min(rows) < 0 or max(rows) >= len(request.options):
        raise Fault(f"the allocator did not pick {request.batch} distinct eligible options", FaultKind.FATAL)
    if "view" not in args:
        return {"rows": rows}
    return {"rows": rows, "picks": [[option.id, option.params] for option in request.options.take(rows)]}
