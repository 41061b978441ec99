"""One conversation: recording what happens in it, passing on the user's messages, and deciding to stop it."""

import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from trialfleet_core.digests import Json, digest, encode
from trialfleet_core.errors import Fault, FaultKind
from trialfleet_core.protocol.cases import clipped
from trialfleet_core.protocol.conversations import AGENT
from trialfleet_workers.plugins.context import Context
from trialfleet_workers.proposers.agents.checkpoints import Checkpoints
from trialfleet_workers.proposers.agents.repetition import Repetition
from trialfleet_workers.proposers.agents.settings import AgentSettings
from trialfleet_workers.sandboxes.output import Mask

ALLOW, REFUSE = "allow", "refuse"
POLL_SECONDS = 0.05
MAX_EVENTS = 20_000
MAX_QUESTIONS = 100
MAX_CHOICES = 50
_TEXT_CHARACTERS, _TOOL_CHARACTERS, _NAME_CHARACTERS = 8000, 2000, 200


@dataclass
class Progress:
    """The part of a conversation that a checkpoint keeps."""

    token: str = field(default_factory=lambda: secrets.token_hex(8))
    """Makes the ids of its questions differ from those of other conversations."""
    id: str | None = None
    turns: int = 0
    open_prompt: str | None = None
    """The prompt of the turn that is in progress."""
    done: bool = False
    """Whether the agent ended its last turn of its own accord."""
    steering: list[str] = field(default_factory=list)
    """The user's messages that have been delivered."""
    asked: list[str] = field(default_factory=list)
    """The ids of the questions that have been settled."""
    last_message: str = ""
    seconds: float = 0
    """Its length up to the last event, without the time spent waiting for the user."""
    costs: dict[str, tuple[str, str]] = field(default_factory=dict)
    """For each of the agent's ids for the conversation, the currency and amount that it last reported."""
    events: list[Json] = field(default_factory=list)
    agent: Json = field(default_factory=dict)
    """Whatever else this kind of agent needs."""


@dataclass(frozen=True)
class ToolCall:
    name: str
    """A name that says nothing of the arguments, so that a span may have it."""
    title: str
    arguments: str
    began: float = field(default_factory=time.time)


class Conversation:
    """Any thread may use it."""

    def __init__(
        self,
        settings: AgentSettings,
        timeout: float,
        context: Context,
        checkpoints: Checkpoints,
        mask: Mask,
        capped: Callable[[], str | None],
    ) -> None:
        self.progress = Progress(**(checkpoints.restore() or {}))
        self.stopped: str | None = None
        """What ended it before the agent had finished. No checkpoint has it, since a budget may be raised."""
        self.interrupt = threading.Event()
        """Set when the present turn must end at once."""
        self.checkpoints, self.mask = checkpoints, mask
        self._settings, self._timeout, self._context = settings, timeout, context
        self._capped = capped
        self._repetition = Repetition(settings.repeats)
        self._fault: Fault | None = None
        self._save_problem: str | None = None
        self._lock, self._asking = threading.RLock(), threading.Lock()
        self._clock_start = time.monotonic() - self.progress.seconds
        self._waiting_since: float | None = None

    def record(self, event: str, text: str = "", *, wait: bool = False, **fields: object) -> None:
        """With `wait`, return once the event is in the ledger and the user's newest messages are known."""
        self._publish(self._event(event, text, **fields), wait)

    def said(self, text: str, since: float, event: str = "message") -> None:
        if text.strip():
            self.record(event, text.strip(), since=since, conversation=self.progress.id)

    def call_began(self, call: ToolCall) -> None:
        self.record("call", self._safe(call.arguments, _TOOL_CHARACTERS), tool=self._name(call.title))

    def call_ended(self, call: ToolCall, result: str, failed: bool) -> None:
        """The checkpoint comes first, so that a call which the user has seen end is never made again."""
        names = {"tool": self._name(call.title), "name": self._name(call.name)}
        fields = {"failed": failed, "since": call.began, "conversation": self.progress.id}
        event = self._event("result", self._safe(result, _TOOL_CHARACTERS), **names, **fields)
        if self.is_over:
            return self._publish(event)
        self.save()
        self._publish(event)
        tree = self.checkpoints.tree_digest() or object()
        with self._lock:
            count = self._repetition.add(call.title + call.arguments, result, tree)
        return self._stop_repeating(call, count) if count else None

    def calls_left_open(self, call: ToolCall, count: int) -> None:
        """An agent need not report that a call has ended, so equal calls that are still open count too."""
        if count >= self._repetition.most_without_equal_results:
            self._stop_repeating(call, count)

    def _stop_repeating(self, call: ToolCall, count: int) -> None:
        self.stop(f'the call "{self._name(call.title)}", made {count} times without progress', "repeats")

    def save(self) -> None:
        if (problem := self.checkpoints.save(self._state)) and problem != self._save_problem:
            self.record("warning", f"no checkpoint was saved: {problem}")
        self._save_problem = problem

    def _state(self) -> Json:
        with self._lock:
            return vars(self.progress) | {
                "events": self.progress.events[:],
                "costs": dict(self.progress.costs),
            }

    def _event(self, event: str, text: str, **fields: object) -> Json:
        body = {"event": event, "at": time.time(), "text": self._safe(text, _TEXT_CHARACTERS), **fields}
        with self._lock:
            self.progress.seconds = self._seconds()
            self.progress.events.append(body)
            if len(self.progress.events) == MAX_EVENTS:
                self.stop(f"the limit of {MAX_EVENTS:,} messages and tool calls")
        return body

    def _publish(self, event: Json, wait: bool = False) -> None:
        self._context.channel.add(AGENT, event, needs_answer=wait)
        if wait:
            self._context.channel.wait_for_answer()

    def _safe(self, text: str, limit: int) -> str:
        """Secrets are masked before the text is shortened, because the mask cannot find half of one."""
        return clipped(self.mask.text(text).replace("\0", "\ufffd"), limit)

    def _name(self, text: str) -> str:
        return " ".join(self._safe(text, _NAME_CHARACTERS).split())

    def stop(self, at: str, key: str | None = None) -> None:
        """End the conversation. What is in the tree is still measured. `key` names the study's limit."""
        with self._lock:
            if self.stopped is None:
                self.stopped = self._safe(at, _TOOL_CHARACTERS)
                self._context.limits_reached.update([key] if key else ())
            self.interrupt.set()

    def look_for_cap(self) -> None:
        """An agent whose call was refused at a cap may have seemed to finish, or to fail."""
        if cap := self._capped():
            with self._lock:
                self.stopped = cap
                self.interrupt.set()

    def fail(self, fault: Fault) -> None:
        """End the attempt, for a cause that is not the agent's."""
        with self._lock:
            self._fault = self._fault or fault
            self.interrupt.set()

    @property
    def is_over(self) -> bool:
        return bool(self.stopped or self._fault)

    def raise_fault(self) -> None:
        self._look_for_stop()
        if self._fault:
            raise self._fault

    def _look_for_stop(self) -> None:
        if self._context.stop.is_set() or self._context.pruned.is_set():
            self.fail(Fault("the agent was ended, because the task was stopped", FaultKind.STOPPED))

    @contextmanager
    def watched(self) -> Iterator[None]:
        """While the block runs, interrupt the turn at a limit, or for a message that cannot wait."""

        def watch() -> None:
            while not ended.wait(POLL_SECONDS):
                with self._lock:
                    self._look_for_stop()
                    if self.progress.done:
                        continue
                    self.look_for_cap()
                    if self._seconds() > self._timeout:
                        self.stop(f"its timeout of {self._timeout:g} s", "timeout")
                    elif any(message["now"] for message in self.queued_steering()):
                        self.interrupt.set()

        ended = threading.Event()
        (thread := threading.Thread(target=watch, name="trialfleet-conversation")).start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    def _seconds(self) -> float:
        return (self._waiting_since or time.monotonic()) - self._clock_start

    def queued_steering(self) -> list[Json]:
        known = [message for message in self._context.channel.messages if "question" not in message]
        known += [{"text": text, "now": False} for text in self._context.steering[len(known) :]]
        return known[len(self.progress.steering) :]

    def deliver_steering(self) -> list[str]:
        """The queued messages, which the caller must put in the next prompt."""
        with self._lock:
            texts = [message["text"] for message in self.queued_steering()]
            for text in texts:
                self.progress.steering = [*self.progress.steering, text]
                self.record("steered", text, number=len(self.progress.steering))
            if not self.is_over:
                self.interrupt.clear()
            return texts

    def permits(self, what: str) -> bool:
        policy = self._settings.permissions
        return self._settle("permission", what, (ALLOW, REFUSE), None if policy == "ask" else policy) == ALLOW

    def ask(self, question: str, choices: Sequence[str] = ()) -> str | None:
        """The user's answer, or `None` if the study refuses questions or no answer came."""
        if self._settings.questions == REFUSE:
            self._settle("question", question, choices, REFUSE)
            return None
        return self._settle("question", question, choices, None)

    def _settle(self, kind: str, text: str, choices: Sequence[str], by_study: str | None) -> str | None:
        """A later attempt gives the same question the same id, and so gets an answer that was recorded."""
        shown = {self._name(choice): choice for choice in choices} if len(choices) <= MAX_CHOICES else {}
        with self._asking:
            progress, text = self.progress, self._safe(text, _TEXT_CHARACTERS)
            name = digest(encode([progress.token, text, len(progress.asked)]))[:6]
            fields: Json = {"id": name, "kind": kind, "choices": list(shown)}
            if by_study or len(progress.asked) >= MAX_QUESTIONS:
                self.record("question", text, **fields)
                self.record("answered", by_study or REFUSE, id=name, by="the study")
                return by_study
            self.save()
            until = time.time() + self._settings.answer_timeout
            self.record("question", text, **fields, until=until, wait=True)
            answer = self._wait_for_answer(name, until)
            by = "the user" if answer else "an interruption" if self.interrupt.is_set() else "the time limit"
            self.raise_fault()
            self.record("answered", answer or REFUSE, id=name, by=by)
            progress.asked = [*progress.asked, name]
            return answer and shown.get(answer, answer)

    def _wait_for_answer(self, name: str, until: float) -> str | None:
        """The conversation's timeout does not run meanwhile."""
        self._waiting_since = began = time.monotonic()
        try:
            while True:
                for message in self._context.channel.messages:
                    if message.get("question") == name:
                        return str(message["text"])
                if time.time() > until or self.interrupt.wait(POLL_SECONDS):
                    return None
        finally:
            with self._lock:
                self._clock_start += time.monotonic() - began
                self._waiting_since = None
