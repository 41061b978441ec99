"""The spans of a run, its rounds and its phases. They follow from receipts, so all owners agree on them."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from trialfleet.ledger.fence import FencedWriter
from trialfleet.ledger.records import LedgerWrite, RunRow, State
from trialfleet_core.protocol.messages import scope_of
from trialfleet_core.protocol.receipts import Receipt
from trialfleet_core.protocol.tasks import Task
from trialfleet_workers.runtime.spans import Attributes, Span, incoming_span, span_id, trace_id
from trialfleet_workers.runtime.tracing import span_exporter

RESENT_SECONDS = 5
"""A killed owner may not have sent its last spans, so its successor sends those of this period again."""


def trace_run(writer: FencedWriter, receipts: Sequence[Receipt]) -> "RunTrace | None":
    """Trace what `writer` commits from now on, if this process sends traces."""
    if (opened := span_exporter()) is None:
        return None
    trace = RunTrace(writer.ledger.uuid, writer.row, opened.send)
    had_halted = any(request.body.get("halted") for request in writer.ledger.requests(writer.row.id))
    trace.catch_up(receipts, resend=not had_halted)
    writer.listeners.append(trace.recorded)
    return trace


@dataclass
class _LaneSpans:
    """A replicate's phases, or the run's own."""

    phases: int = 0
    """How many have ended, which is the position of the one under way."""
    since: float = 0
    round: int | None = None
    round_since: float = 0
    waiting: tuple[str, int | None] | None = None
    """The name and round of the phase under way, once a task has been sent for it."""


@dataclass
class RunTrace:
    ledger: str
    row: RunRow
    send: Callable[[Span], None]
    _lanes: dict[int | None, _LaneSpans] = field(default_factory=lambda: defaultdict(_LaneSpans))

    def catch_up(self, receipts: Sequence[Receipt], resend: bool) -> None:
        recent = _seconds(receipts[-1]) - RESENT_SECONDS
        for receipt in receipts:
            spans = list(self._ended_by(receipt))
            if resend and _seconds(receipt) >= recent:
                self._send(spans)

    def parents(self, tasks: Iterable[Task]) -> list[str]:
        """The span that each task belongs to. A lane stays in one phase while it has tasks in flight."""
        return [self._parent(task) for task in tasks]

    def recorded(self, changes: LedgerWrite) -> None:
        for receipt in changes.receipts:
            self._send(self._ended_by(receipt))
        if (state := changes.run.get("state")) == State.PAUSED:
            now = time.time()
            self.send(self._span("pause", ("pause", self.row.epoch), (), now, now, {}))
        elif state is not None:
            self._send(self._still_open(state, time.time()))

    def _send(self, spans: Iterable[Span]) -> None:
        for span in spans:
            self.send(span)

    def _parent(self, task: Task) -> str:
        replicate = task.position.replicate
        if task.phase == "evaluate" and replicate is None:  # all replicates share it
            return span_id(self._scope)
        lane = self._lanes[replicate]
        lane.waiting = (task.phase, task.position.round)
        return span_id(self._scope, "phase", replicate, lane.phases)

    def _ended_by(self, receipt: Receipt) -> Iterator[Span]:
        if receipt.replicate is None:  # the run's own phases wait for every replicate
            for replicate, lane in self._lanes.items():
                yield from self._end_round(replicate, lane)
        yield from self._end_phase(receipt.phase, receipt.replicate, receipt.round, _seconds(receipt))

    def _end_phase(self, phase: str, replicate: int | None, round: int | None, at: float) -> Iterator[Span]:
        lane = self._lanes[replicate]
        started = self._start_of(replicate)
        if round != lane.round:
            yield from self._end_round(replicate, lane)
            lane.round, lane.round_since = round, started
        position, parent = ("phase", replicate, lane.phases), ("round", replicate, round)
        where = {"trialfleet.phase": phase, "trialfleet.replicate": replicate, "trialfleet.round": round}
        lane.phases, lane.since, lane.waiting = lane.phases + 1, at, None
        yield self._span(f"phase {phase}", position, () if round is None else parent, started, at, where)

    def _start_of(self, replicate: int | None) -> float:
        """A phase begins when the last of those that it follows has ended."""
        before = self._lanes.values() if replicate is None else (self._lanes[replicate], self._lanes[None])
        return max(self.row.created_at, *(lane.since for lane in before))

    def _end_round(self, replicate: int | None, lane: _LaneSpans) -> Iterator[Span]:
        round, lane.round = lane.round, None
        if round is not None:
            where = {"trialfleet.replicate": replicate, "trialfleet.round": round}
            yield self._span("round", ("round", replicate, round), (), lane.round_since, lane.since, where)

    def _still_open(self, state: str, now: float) -> Iterator[Span]:
        """A run that was cancelled or has failed ends in the middle of phases and rounds."""
        for replicate, lane in list(self._lanes.items()):
            if lane.waiting:
                yield from self._end_phase(lane.waiting[0], replicate, lane.waiting[1], now)
            yield from self._end_round(replicate, lane)
        attributes = {"trialfleet.run": self.row.id, "trialfleet.state": state}
        ids = (self._trace, span_id(self._scope), incoming_span(self.row.config.get("traceparent"))[1])
        error = state if state == State.FAILED else None
        yield Span(f"run {self.row.name}", *ids, self.row.created_at, now, attributes, error)

    def _span(
        self,
        name: str,
        position: tuple[object, ...],
        parent: tuple[object, ...],
        started: float,
        ended: float,
        attributes: Attributes,
    ) -> Span:
        ids = (self._trace, span_id(self._scope, *position), span_id(self._scope, *parent))
        return Span(name, *ids, started, ended, {"trialfleet.run": self.row.id, **attributes})

    @property
    def _trace(self) -> str:
        return incoming_span(self.row.config.get("traceparent"))[0] or trace_id(self._scope)

    @property
    def _scope(self) -> str:
        return scope_of(self.ledger, self.row.id)


def _seconds(receipt: Receipt) -> float:
    return datetime.fromisoformat(receipt.at).timestamp()
