"""A run's logs as lines of text: programs' output, agents' conversations, cards, and failed attempts."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from trialfleet.ledger.records import Attempt, LiveRow
from trialfleet.results.accounts import call_cost
from trialfleet.results.conversations import conversations
from trialfleet.results.history import History
from trialfleet.results.news import watch
from trialfleet.results.text import first_line, metric_values, number, one_line, values
from trialfleet_core.digests import Json
from trialfleet_core.protocol.conversations import describe
from trialfleet_core.protocol.evaluations import Evaluation


@dataclass(frozen=True)
class Selection:
    """The flags of `trialfleet logs`."""

    failed: bool = False
    option: str | None = None
    calls: bool = False

    @property
    def streams(self) -> tuple[str, ...]:
        output = ("stdout", "stderr", "scorer stdout", "scorer stderr", "patch")
        return (*output, "calls", "gateway") if self.calls else output

    def has(self, one: Evaluation) -> bool:
        is_failure = one.outcome is not None and one.outcome.is_failure
        return one.option.id.startswith(self.option or "") and (is_failure or not self.failed)


def log_lines(history: History, chosen: Selection) -> Iterator[str]:
    for one in filter(chosen.has, [*history.evaluations, *history.repeats]):
        yield from _evaluation(history, one, chosen.streams)
    if chosen.option is None:
        if history.plan.evolve and not chosen.failed:
            yield from _conversations(history)
        yield from _forecasts_and_proposals(history, chosen.streams, chosen.failed)
        yield from _task_errors(history, history.attempts, chosen.streams)


def followed_lines(history: History, chosen: Selection) -> Iterator[str]:
    """Like `log_lines`, and then steps and output as they come, until the run halts."""
    assert history.ledger
    printed: dict[str, Counter[str]] = {}
    """For each running evaluation, the lines that were shown while it ran."""
    told, state = set[str](), None
    for news in watch(history.ledger, history.row.id):
        history, row = news.history, news.history.row
        for record in news.conversations if chosen.option is None and not chosen.failed else ():
            if record.key:
                yield from _agent_event(record.key[:12], record.body)
            else:
                yield (one_line(f"== steering message queued: {record.body['text']}"))
        for one, record in news.live:
            if chosen.has(one):
                yield from _live_record(one, record, printed)
        for one in filter(chosen.has, news.ended):
            yield from _evaluation(history, one, chosen.streams, printed.pop(one.key, None))
        if chosen.option is None:
            yield from _forecasts_and_proposals(history, chosen.streams, chosen.failed, told)
            yield from _task_errors(history, news.failed_attempts, chosen.streams)
        if state != (state := (row.state, first_line(row.reason or row.held_up or ""))):
            yield (one_line(f"== {row.id} is {state[0]}{f': {state[1]}' if state[1] else '.'}"))


def _live_record(one: Evaluation, record: LiveRow, printed: dict[str, Counter[str]]) -> Iterator[str]:
    if one.key not in printed:
        yield (f"== option {one.option.id} is running\n   {one_line(values(one.option.params))}")
    lines, body, name = printed.setdefault(one.key, Counter()), record.body, one.option.id[:8]
    if record.name == "step":
        numbers = (f"{k} = {'NaN' if v is None else number(v)}" for k, v in body.items() if k != "step")
        yield (one_line(f"   {name} step {body['step']}: {', '.join(numbers)}"))
    elif record.name == "output":
        for line in filter(None, body["text"].splitlines()):
            lines[line] += 1
            if not _is_step(line):
                yield (f"   {name} {body['stream']} | {line}")


def _conversations(history: History) -> Iterator[str]:
    for one in conversations(history):
        yield (f"== {_place('conversation', None, None, one['arm'])}, candidate {one['candidate']}")
        for event in one["events"]:
            yield from _agent_event(one["candidate"], event)


def _agent_event(candidate: str, event: Json) -> Iterator[str]:
    for line in describe(event).splitlines():
        yield (f"   {candidate} | {line}")


def _is_step(line: str) -> bool:
    return line.startswith("{") and '"step":' in line


def _place(phase: str, replicate: int | None, round: int | None, arm: str | None) -> str:
    parts = [
        phase,
        replicate is not None and f"replicate {replicate}",
        round is not None and f"round {round}",
        arm,
    ]
    return ", ".join(part for part in parts if part)


def _evaluation(
    history: History, one: Evaluation, streams: tuple[str, ...], printed: Counter[str] | None = None
) -> Iterator[str]:
    outcome = one.outcome
    assert outcome
    detail = outcome.cause or metric_values(outcome.metrics, history.plan.metrics)
    yield (
        f"== {_place(one.phase, one.replicate, one.round, one.arm)}, option {one.option.id}: {outcome.status}"
    )
    yield (f"   {one_line(values(one.option.params))}\n   {one_line(detail)}")
    if one.earlier_outcomes:
        told = (
            metric_values(o.metrics, history.plan.metrics) or o.status if o else "skipped"
            for o in one.earlier_outcomes
        )
        yield (f"   corrected; it was told before as {one_line(', then as '.join(told))}")
    if one.inherited_from:
        if history.ledger and not history.ledger.has_run(one.inherited_from):
            yield f"   inherited from {one.inherited_from}, which has been deleted or was not imported"
            return
        yield f"   inherited; `trialfleet logs {one.inherited_from}` has its output"
        return
    result = history.results.get(one.key)  # an outcome from a lab sheet is in a receipt instead
    value = result.value if result else {}
    observed = {k: v for k, v in value.get("observed", {}).items() if isinstance(v, str | int | float)}
    for name in ("artifacts", "checkpoint"):
        if name in observed:
            yield (f"   {name}: {one_line(str(observed.pop(name)))}")
    if observed:
        yield (f"   observed: {one_line(values(observed, 80))}")
    if outcome.notes:
        yield (f"   notes: {one_line(outcome.notes)}")
    if result and result.source:
        yield (f"   reused from {result.source}")
    yield from _attachments(history, value.get("blobs", {}), streams, printed)


def _forecasts_and_proposals(
    history: History, streams: tuple[str, ...], failed: bool, told: set[str] | None = None
) -> Iterator[str]:
    """`told` holds the keys of the tasks to leave out, and is added to."""
    told = set() if told is None else told
    for _, task in history.tasks("reflect", "forecast", "propose"):
        if task.key in told:
            continue
        told.add(task.key)
        value = history.results[task.key].value
        blobs = {name: digest for name, digest in value.get("blobs", {}).items() if name in streams}
        if value.get("decision") in ("crash", "invalid") or (not failed and (value.get("cards") or blobs)):
            where = _place(task.phase, task.position.replicate, task.position.round, task.arm)
            yield (f"== {where}" + f", candidate {task.key[:12]}" * ("hypothesis" in value))
            if "decision" in value:
                yield (f"   {value['decision']}: {one_line(first_line(value['why']))}")
            for card in value.get("cards", ()):
                yield (f"   card {card['id']}: {one_line(card['text'])} (cites {', '.join(card['cites'])})")
            yield from _attachments(history, blobs, streams)


def _task_errors(history: History, attempts: Sequence[Attempt], streams: tuple[str, ...]) -> Iterator[str]:
    for attempt in attempts:
        for task_error in {task_error.message: task_error for task_error in attempt.task_errors}.values():
            where = _place(attempt.phase, None, None, attempt.arm) + f", on {attempt.host}" * bool(
                attempt.host
            )
            yield (f"== attempt {attempt.number} ({where}) gave no result: {task_error.kind}")
            yield (f"   {one_line(first_line(task_error.message))}")
            yield from _attachments(history, task_error.blobs, streams)


def _model_calls(records: Sequence[Json]) -> Iterator[str]:
    for position, record in enumerate((one for one in records if "model" in one), 1):
        yield (one_line(f"   call {position} to {record['model']}: {call_cost(record) or 'no usage'}"))


def _attachments(
    history: History,
    blobs: Mapping[str, str],
    streams: tuple[str, ...],
    printed: Counter[str] | None = None,
) -> Iterator[str]:
    """Lines in `printed` were shown while the program ran, as its steps were, and are left out."""
    for name in streams:
        if name in blobs:
            text = history.payload(blobs[name]).decode(errors="replace")
            if name in ("calls", "gateway"):
                yield from _model_calls(records := json.loads(text))
                text = json.dumps(records, indent=1, ensure_ascii=False)
            for line in text.splitlines():
                if printed is not None and (printed[line] > 0 or _is_step(line)):
                    printed[line] -= 1
                else:
                    yield (f"   {name} | {line}")
