"""The page of one evaluation. To add a part, write a function like those in `PARTS`, and its template."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from markupsafe import Markup

from trialfleet.dashboard.calls import read_calls
from trialfleet.dashboard.rendering import template
from trialfleet.dashboard.runs import NotFound
from trialfleet.ledger.records import Attempt
from trialfleet.report.data import BLUE, ReportData, ReportSection
from trialfleet.report.panels import Panel, Picture, shape_for
from trialfleet.report.scales import Scale
from trialfleet.report.sections.changes import read_diff
from trialfleet.report.sections.curves import points, reported_names, step_scale
from trialfleet.report.sections.failures import errors_of
from trialfleet.results.artifacts import WHY_GONE, files_of
from trialfleet.results.conversations import events_of
from trialfleet_core.designs.evolve.candidates import Candidate
from trialfleet_core.designs.evolve.feedback import worst_first
from trialfleet_core.digests import Json
from trialfleet_core.protocol.messages import OUTPUT

_LOG_BYTES_SHOWN = 20_000
_DIFF_LINES = 3000
_CURVES_DRAWN = 6
_OTHERS_LISTED = 50
_CASES_LISTED = 500
_STREAMS = ("stdout", "stderr", "scorer stdout", "scorer stderr")
_CALL_LOGS = ("calls", "gateway")


@dataclass(frozen=True)
class Attachment:
    """Something that a task recorded beside its result."""

    source: str
    """Which task or attempt it is of, in words. It is empty for the evaluation itself."""
    name: str
    digest: str


class EvaluationPage:
    def __init__(self, run: ReportData, name: str) -> None:
        self.run, self.history, self.name = run, run.history, name
        if not (rows := run.table.rows_called(name)):
            raise NotFound(f'{run.history.row.id} has no evaluation "{name:.60}"')
        self.row, self.evaluation = rows[0], run.table.rows[rows[0]]
        self.result = self.history.results.get(self.evaluation.key)
        self.value: Json = self.result.value if self.result else {}

    @cached_property
    def proposal_key(self) -> str | None:
        """The key of the task that proposed it, if it is a change to a repository."""
        if not isinstance(self.evaluation, Candidate):
            return None
        return next((key for key in self.history.results if key.startswith(self.name)), None)

    @cached_property
    def keys(self) -> set[str]:
        return {key for key in (self.evaluation.key, self.proposal_key) if key}

    @cached_property
    def attempts(self) -> list[Attempt]:
        return [one for one in self.history.attempts if not self.keys.isdisjoint(one.tasks)]

    @cached_property
    def attachments(self) -> list[Attachment]:
        """These are the only payloads that the page shows or offers."""
        return [Attachment(source, *pair) for source, blobs in self._blobs() for pair in blobs.items()]

    def _blobs(self) -> Iterator[tuple[str, Mapping[str, str]]]:
        results, one = self.history.results, self.evaluation
        yield "", self.value.get("blobs", {})
        if self.proposal_key:
            yield "the proposer", results[self.proposal_key].value.get("blobs", {})
        for attempt in self.attempts:
            yield from (
                (f"attempt {attempt.number}", e.blobs) for e in attempt.task_errors if e.key in self.keys
            )
        if any(arm.name == one.arm and arm.forecaster.traits.metered for arm in self.run.plan.arms):
            for _, task in self.history.tasks("reflect", "forecast"):
                if task.label[1:4] == [one.replicate, one.round, one.arm] and task.key in results:
                    blobs = results[task.key].value.get("blobs", {})
                    calls = {name: blobs[name] for name in _CALL_LOGS if name in blobs}
                    yield f"the {task.phase} task before this pick", calls


def outcome(page: EvaluationPage) -> ReportSection:
    observed = {k: v for k, v in page.value.get("observed", {}).items() if isinstance(v, str | int | float)}
    line = page.history.design.export_line(page.evaluation, page.history.times(page.evaluation.key))
    content = {"line": line, "observed": observed | page.value.get("other_values", {})}
    return ReportSection("outcome", "Outcome", content)


def steps(page: EvaluationPage) -> ReportSection | None:
    reported = page.run.steps.get(page.row, ())
    if not (names := reported_names(page.run, [reported])[:_CURVES_DRAWN]):
        return None

    def picture(name: str) -> Picture:
        x, y = points(reported, name, 400)
        panel = Panel(step_scale(x), Scale.around(y), shape_for(len(names)))
        panel.line(x, y, BLUE, 2)
        panel.dots(x, y, BLUE, 4.5 if len(x) <= 60 else 0)
        return panel.picture(name, "step", name)

    return ReportSection("steps", "Steps", {"pictures": list(map(picture, names)), "last": reported[-1]})


def change(page: EvaluationPage) -> ReportSection | None:
    if not isinstance(one := page.evaluation, Candidate):
        return None
    diff = one.patch and read_diff(page.history.payload(one.patch).decode(errors="replace"), _DIFF_LINES)
    return ReportSection("change", "The change", {"diff": diff})


def cases(page: EvaluationPage) -> ReportSection | None:
    if not ((outcome := page.evaluation.outcome) and outcome.cases):
        return None
    listed = [(name, outcome.cases[name]) for name in worst_first(outcome.cases)[:_CASES_LISTED]]
    return ReportSection("cases", "Cases", {"listed": listed, "left_out": len(outcome.cases) - len(listed)})


def artifacts(page: EvaluationPage) -> ReportSection | None:
    if (found := files_of(page.history, page.evaluation)) is None:
        return None
    return ReportSection("artifacts", "Artifacts", {"files": found.files, "gone": WHY_GONE.get(found.state)})


def logs(page: EvaluationPage) -> ReportSection | None:
    found = []
    for one in (one for one in page.attachments if one.name in _STREAMS):
        text = page.history.payload(one.digest)
        found.append((one, len(text), text[-_LOG_BYTES_SHOWN:].decode(errors="replace")))
    live = "" if page.evaluation.outcome else _live_output(page)
    content = {"logs": found, "most": _LOG_BYTES_SHOWN, "live": live}
    return ReportSection("logs", "Output", content) if found or live else None


def _live_output(page: EvaluationPage) -> str:
    assert page.history.ledger
    rows = page.history.ledger.last_live_records(page.history.row.id, page.evaluation.key, OUTPUT, most=100)
    return "".join(row.body["text"] for row in rows)[-_LOG_BYTES_SHOWN:]


def conversation(page: EvaluationPage) -> ReportSection | None:
    events = events_of(page.history, page.proposal_key) if page.proposal_key else []
    return ReportSection("conversation", "Conversation", {"events": events}) if events else None


def calls(page: EvaluationPage) -> ReportSection | None:
    found = [
        (one, *read_calls(json.loads(page.history.payload(one.digest))))
        for one in page.attachments
        if one.name in _CALL_LOGS
    ]
    return ReportSection("calls", "Model calls", {"logs": found}) if found else None


def attempts(page: EvaluationPage) -> ReportSection | None:
    listed = [(attempt, errors_of(attempt, page.keys)) for attempt in page.attempts]
    return ReportSection("attempts", "Attempts", {"attempts": listed}) if listed else None


def repeats(page: EvaluationPage) -> ReportSection | None:
    same = np.array([one.option.id == page.evaluation.option.id for one in page.run.table.rows])
    same[page.row] = False
    content = {"rows": np.flatnonzero(same)[:_OTHERS_LISTED].tolist(), "total": int(same.sum())}
    return ReportSection("repeats", "Other evaluations of this option", content) if same.any() else None


PARTS: tuple[Callable[[EvaluationPage], ReportSection | None], ...] = (
    outcome,
    change,
    cases,
    steps,
    artifacts,
    conversation,
    logs,
    calls,
    attempts,
    repeats,
)


def render_evaluation(run: ReportData, name: str) -> Markup:
    page = EvaluationPage(run, name)
    shared = {"run": run, "page": page, "one": page.evaluation}
    bodies = [
        (part, Markup(template(f"evaluation/{part.name}.html").render(part.content, **shared)))
        for build in PARTS
        if (part := build(page))
    ]
    return Markup(template("evaluation.html").render(shared, parts=bodies))
