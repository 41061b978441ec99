"""Reading agents' conversations, their questions, and the user's steering messages."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Protocol

from trialfleet.ledger.records import ENDED, Attempt, AttemptState, LiveRow, RunRow
from trialfleet.ledger.store import Ledger
from trialfleet.results.text import Block, count, first_line
from trialfleet_core.digests import Json
from trialfleet_core.protocol.conversations import AGENT, ANSWER, STEER, describe
from trialfleet_core.protocol.tasks import Result

_EVENTS_READ = 100_000


class RecordedRun(Protocol):
    """What this module needs of a `History`, which imports it."""

    @property
    def ledger(self) -> Ledger | None: ...
    @property
    def row(self) -> RunRow: ...
    @property
    def results(self) -> Mapping[str, Result]: ...
    @property
    def attempts(self) -> Sequence[Attempt]: ...
    def payload(self, name: str, /) -> bytes: ...


def _live(history: RecordedRun, name: str) -> list[LiveRow]:
    """A bundle has no live records."""
    return history.ledger.live_records(history.row.id, name=name) if history.ledger else []


def _sent(history: RecordedRun, kind: str) -> list[Json]:
    """What the user has sent, in order. The inbox is read first, so none is missed as it leaves there."""
    requests = history.ledger.requests(history.row.id) if history.ledger else []
    waiting = {one.id: one.body for one in requests if one.kind == kind}
    return list(({row.number: row.body for row in _live(history, kind)} | waiting).values())


def _events(history: RecordedRun, key: str) -> list[LiveRow]:
    """One task's events. Those of a whole run can be too many to read for each summary."""
    ledger = history.ledger
    return ledger.last_live_records(history.row.id, key, AGENT, _EVENTS_READ) if ledger else []


def conversations(history: RecordedRun, newest_first: bool = False) -> Iterator[Json]:
    """Each agent's conversation so far, with its events. It is named by the candidate that it proposes."""
    arms = {key: one.arm for one in history.attempts if one.phase == "propose" for key in one.tasks}
    running = set(_running(history).values())
    for key in sorted(arms, key=running.__contains__)[::-1] if newest_first else arms:
        if events := events_of(history, key):
            yield {"candidate": key[:12], "arm": arms[key], "running": key in running, "events": events}


def events_of(history: RecordedRun, key: str) -> list[Json]:
    """A bundle, or a run that reused the proposal, has only the transcript that came with its result."""
    if rows := _events(history, key):
        return [row.body for row in rows]
    result = history.results.get(key)
    blob = result and result.value.get("blobs", {}).get("transcript")
    return list(json.loads(history.payload(blob))) if blob else []


def _events_of_running(history: RecordedRun) -> Iterator[LiveRow]:
    for attempt, key in _running(history).items():
        yield from (row for row in _events(history, key) if row.attempt == attempt)


def _running(history: RecordedRun) -> dict[int, str]:
    """The task of each open attempt at a proposal."""
    attempts = (one for one in history.attempts if one.phase == "propose")
    return {one.number: one.tasks[0] for one in attempts if one.state is AttemptState.OPEN}


def open_questions(history: RecordedRun) -> list[Json]:
    """The questions, and requests for permission, whose agents are waiting for the user."""
    questions: dict[str, Json] = {}
    for row in _events_of_running(history):
        if row.body["event"] == "question" and "until" in row.body:
            fields = {name: row.body[name] for name in ("id", "kind", "text", "choices", "until")}
            questions[row.body["id"]] = fields | {"candidate": row.key[:12]}
        elif row.body["event"] == "answered":
            questions.pop(row.body["id"], None)
    answered = {answer["question"] for answer in _sent(history, ANSWER)}
    return [question for name, question in questions.items() if name not in answered]


def steering(history: RecordedRun) -> list[Json]:
    """Each steering message, with its state: "queued", "delivered", or "refused" if the run ended first."""
    if not (messages := _sent(history, STEER)):
        return []
    unfinished = {key for one in history.attempts if one.phase == "propose" for key in one.tasks}
    rows = (row for key in unfinished - history.results.keys() for row in _events(history, key))
    reached = {row.key: row.body["number"] for row in rows if row.body["event"] == "steered"}
    for result in _marked(history.results.values(), "steering"):
        if result.source is None:
            reached[result.key] = len(result.value.get("steering", ()))
    undelivered = "refused" if history.row.state in ENDED else "queued"
    listed = []
    for number, message in enumerate(messages, 1):
        proposals = sum(last >= number for last in reached.values())
        state = "delivered" if proposals else undelivered
        listed.append({"number": number, **message, "state": state, "proposals": proposals})
    return listed


def _marked(results: Iterable[Result], field: str) -> list[Result]:
    """Those that may have this field. Parsing every result of a long run would be slow."""
    return [result for result in results if f'"{field}":'.encode() in result.body]


def with_agent_fields(summary: Json, history: RecordedRun) -> Json:
    """Add to a run's summary what it has of steering, open questions and unmetered agents."""
    results, messages = history.results.values(), steering(history)
    if any(one["proposals"] for one in messages) or any(
        "steering" in result.value for result in _marked(results, "steering")
    ):
        summary = summary | {"verdict": summary["verdict"] and summary["verdict"] | {"steered": True}}
    fields = {"steering": messages, "questions": open_questions(history), "unmetered": _unmetered(results)}
    return summary | {name: value for name, value in fields.items() if value}


def _unmetered(results: Iterable[Result]) -> Json | None:
    paid = (result.value for result in _marked(results, "unmetered") if result.source is None)
    observed = [value["observed"] for value in paid if value.get("observed", {}).get("unmetered")]
    costs: dict[str, Decimal] = defaultdict(Decimal)
    for one in observed:
        for currency, amount in one.get("reported_cost", {}).items():
            costs[currency] += Decimal(amount)
    reported = {currency: f"{amount.normalize():f}" for currency, amount in costs.items()}
    return {"proposals": len(observed), "reported_cost": reported} if observed else None


def agent_blocks(summary: Json) -> list[Block]:
    """Steering messages and open questions, for the terminal."""
    blocks = []
    if messages := summary.get("steering"):
        title = "Steering (the run was steered):" if any(m["proposals"] for m in messages) else "Steering:"
        rows = [(str(one["number"]), state_words(one), f"{first_line(one['text']):.70}") for one in messages]
        blocks.append(Block(title, rows))
    if questions := summary.get("questions"):
        title = f"Agents are waiting for `trialfleet answer {summary['run']} ID TEXT`:"
        blocks.append(Block(title, paragraphs=[describe({"event": "question", **one}) for one in questions]))
    return blocks


def state_words(message: Json) -> str:
    return {
        "delivered": f"delivered to {count(message['proposals'], 'proposal')}",
        "refused": "refused, as the run ended first",
    }.get(message["state"], "queued")
