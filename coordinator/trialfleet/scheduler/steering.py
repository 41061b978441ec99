"""Steering messages and answers: accepting them from a user, and taking them to proposers."""

from collections import defaultdict
from collections.abc import Iterable

from trialfleet.ledger.records import Attempt, LedgerWrite, LiveRow, Request, RunRow
from trialfleet.ledger.store import Ledger
from trialfleet.results import conversations
from trialfleet.results.history import History
from trialfleet.results.text import first_line
from trialfleet.scheduler.dispatch import Dispatch
from trialfleet_core.digests import Json
from trialfleet_core.errors import BadInput, suggestion
from trialfleet_core.protocol.conversations import (
    AGENT,
    ANSWER,
    MAX_MESSAGE_CHARACTERS,
    MAX_STEERING_MESSAGES,
    STEER,
)

_SYNONYMS = {"yes": "allow", "y": "allow", "no": "refuse", "n": "refuse", "deny": "refuse"}


def steer(ledger: Ledger, row: RunRow, text: str, now: bool = False) -> Json:
    """Queue a message for the run's running agents and later proposals. It does not resume a paused run."""
    history = History(ledger, row)
    if not history.plan.evolve:
        raise BadInput(f"{row.id} has no proposer to steer; only a study with [evolve] has one")
    if (number := len(conversations.steering(history)) + 1) > MAX_STEERING_MESSAGES:
        raise BadInput(f"{row.id} has had {MAX_STEERING_MESSAGES} steering messages, which is the limit")
    _send(ledger, row, STEER, {"text": _checked(text, "message"), "now": now})
    return {"run": row.id, "number": number, "state": "queued"}


def answer(ledger: Ledger, row: RunRow, question: str, text: str) -> Json:
    """Answer the open question with this id. A request for permission takes "allow" or "refuse"."""
    waiting = {one["id"]: one for one in conversations.open_questions(History(ledger, row))}
    if question not in waiting:
        hint = suggestion(question, waiting) or "; it may have been answered, or have timed out"
        raise BadInput(f'no agent of {row.id} is waiting for an answer to "{question:.60}"{hint}')
    text = _checked(text, "answer")
    if choices := waiting[question]["choices"]:
        known = {choice.casefold(): choice for choice in choices}
        chosen = known.get(text.casefold()) or known.get(_SYNONYMS.get(text.casefold(), ""))
        if chosen is None:
            raise BadInput(f"the answer to {question} must be one of: {', '.join(choices)}")
        text = chosen
    _send(ledger, row, ANSWER, {"question": question, "text": text})
    return {"run": row.id, "question": question, "answer": text}


def _checked(text: str, what: str) -> str:
    if not (text := text.strip().encode(errors="replace").decode()):
        raise BadInput(f"the {what} is empty")
    if len(text) > MAX_MESSAGE_CHARACTERS:
        raise BadInput(f"the {what} has {len(text):,} characters; the limit is {MAX_MESSAGE_CHARACTERS:,}")
    return text


def _send(ledger: Ledger, row: RunRow, kind: str, body: Json) -> None:
    if not ledger.leave_message(row.id, kind, body):
        state = ledger.run(row.id).state
        advice = "" if state == "finished" else "; resume it first"
        raise BadInput(f"refused: {row.id} has ended ({state}), so no proposer would get it{advice}")


class UserMessages:
    """The run loop's side. A message moves from the inbox to the live records in one write."""

    def __init__(self, ledger: Ledger, run: str, dispatch: Dispatch) -> None:
        self._ledger, self._run, self._dispatch = ledger, run, dispatch
        self._taken: set[int] = set()
        self._steering: list[Json] = []
        self._answers: dict[str, Json] = {}
        self._asked: dict[int, dict[str, Json]] = defaultdict(dict)
        """For each attempt, the questions that it has put to the user and is still waiting on."""
        for name in (STEER, ANSWER, AGENT):
            for row in ledger.live_records(run, name=name):
                self.note(row)

    def take(self, requests: Iterable[Request], changes: LedgerWrite) -> None:
        for request in requests:
            if request.kind in (STEER, ANSWER) and request.id not in self._taken:
                self._taken.add(request.id)
                changes.applied.append(request.id)
                changes.live.append(row := LiveRow(0, request.id, "", request.kind, request.body))
                self.note(row)

    def refresh_at_end_of_turn(self, row: LiveRow, changes: LedgerWrite) -> None:
        """The conversation ends unless a message is queued, so one that has just arrived must count."""
        if row.name == AGENT and row.body["event"] == "idle":
            self.take(self._ledger.requests(self._run), changes)

    def note(self, row: LiveRow) -> None:
        if row.name == STEER:
            self._steering.append(row.body)
            self._dispatch.steer(row.body["text"])
        elif row.name == ANSWER:
            self._answers.setdefault(row.body["question"], row.body)
        elif row.name == AGENT and row.body["event"] == "question" and "until" in row.body:
            self._asked[row.attempt][row.body["id"]] = row.body
        elif row.name == AGENT and row.body["event"] == "answered":
            self._asked[row.attempt].pop(row.body["id"], None)

    def for_attempt(self, attempt: Attempt) -> tuple[Json, ...]:
        """All steering messages, and then the answers that the attempt is waiting for."""
        asked = self._asked.get(attempt.number, ())
        return (*self._steering, *(self._answers[name] for name in asked if name in self._answers))

    @property
    def waiting_reason(self) -> str | None:
        for attempt in self._dispatch.in_flight if self._asked else ():
            for name, question in self._asked.get(attempt.number, {}).items():
                if name not in self._answers:
                    asks = "asks for permission" if question["kind"] == "permission" else "asks"
                    reply = f"{' or '.join(question['choices']):.100} with" if question["choices"] else "with"
                    command = f"trialfleet answer {self._run} {name} TEXT"
                    return f"an agent {asks}: {first_line(question['text']):.200}; reply {reply} `{command}`"
        return None
