"""One owner's drive of one run, a step at a time. Each step makes at most one fenced write."""

import json
import time
import typing
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from trialfleet.ledger.fence import FencedWriter
from trialfleet.ledger.records import LedgerWrite, Request, State
from trialfleet.scheduler.backlog import Backlog
from trialfleet.scheduler.dispatch import Dispatch, OutgoingAttempt
from trialfleet.scheduler.in_flight import InFlightAttempts
from trialfleet.scheduler.reasons import budget_reason, people_reason, waiting_reason
from trialfleet.scheduler.traces import trace_run
from trialfleet.scheduler.uploader import BlobUploader
from trialfleet_broker.interface import Broker, Claim
from trialfleet_core.designs.registry import design_of
from trialfleet_core.digests import Json, encode
from trialfleet_core.errors import Corrupt, Unreachable
from trialfleet_core.protocol.machine import Protocol
from trialfleet_core.protocol.messages import AttemptMessage, Report, scope_of
from trialfleet_core.protocol.plan import Plan, RunConfig
from trialfleet_core.protocol.receipts import chain
from trialfleet_core.protocol.tasks import Result, Task

TICK_SECONDS = 0.2
"""How often the inbox, the claims and the fleet are looked at."""
STOP_SECONDS = 5
"""How long stopped programs are given to report."""


def timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


class Clock(typing.Protocol):
    """The functions of the `time` module that the loop uses."""

    def monotonic(self) -> float: ...
    def time(self) -> float: ...
    def sleep(self, seconds: float, /) -> None: ...


@dataclass(frozen=True)
class Components:
    """The classes that a loop is built from. The fault simulation replaces one to remove a guard."""

    protocol: type[Protocol] = Protocol
    dispatch: type[Dispatch] = Dispatch
    in_flight: type[InFlightAttempts] = InFlightAttempts


_REAL = Components()


@dataclass(frozen=True)
class _Halt:
    state: State
    reason: str
    stop_by: float | None = None
    """If set, running tasks are stopped, and waited for until then. Otherwise they finish."""


class RunLoop:
    def __init__(
        self,
        writer: FencedWriter,
        broker: Broker,
        lease_seconds: float,
        *,
        clock: Clock = time,
        components: Components = _REAL,
    ) -> None:
        """Rebuild the run's state from the ledger alone."""
        ledger, row = writer.ledger, writer.row
        self.over = False
        self._writer, self._broker, self._lease_seconds, self._clock = writer, broker, lease_seconds, clock
        self._run, self._scope = row.id, scope_of(ledger.uuid, row.id)
        self._uploader = BlobUploader(ledger, broker, self._scope)
        receipts = ledger.receipts(row.id)
        if not receipts or receipts[-1].hash != row.head:
            raise Corrupt("the chain of receipts does not end at the run's head")
        self._last = receipts[-1]
        plan = Plan.decode(self._read(row.plan))
        self._secrets = plan.secrets
        self._trace = trace_run(writer, receipts)
        self._protocol = components.protocol(
            design_of(plan).steps(self._read),
            (result for result, _ in ledger.results(row.id)),
            receipts,
        )
        backlog = Backlog(self._protocol.wants, backoff_seconds=min(lease_seconds / 20, 0.5))
        self._in_flight = components.in_flight(broker, ledger.uuid, row.id, lease_seconds)
        self._dispatch = components.dispatch(
            row, ledger.attempts(row.id), backlog, self._in_flight, self._uploader
        )
        self._siblings = [other for other in ledger.runs(row.name) if other.id != row.id]
        self._by_hand: dict[str, Task] = {}
        self._changes = LedgerWrite()
        self._halt: _Halt | None = None
        self._cancels: set[int] = set()
        """Requests that stay in the inbox until the run has halted, so that a successor sees them too."""
        self._generation: str | None = None
        self._outage: str | None = None
        self._started = clock.monotonic() - row.seconds
        self._next_tick = clock.monotonic()
        self._shown: Json = {}

    def halt(self, state: State, reason: str) -> None:
        """Stop the run's programs, keep what they had finished, and end in `state`."""
        self._halt = _Halt(state, reason, self._clock.monotonic() + STOP_SECONDS)
        self._next_tick = self._clock.monotonic()

    def step(self) -> None:
        """Wait briefly for reports, record all that follows from them, and only then send anything."""
        reports = self._receive()
        now = self._clock.monotonic()
        self._absorb()
        for report in reports.values():
            self._record(report, now)
        ticking = now >= self._next_tick
        if ticking:
            self._tick(now)
        self._absorb()
        outgoing = self._start(now)
        self._conclude(now, ticking)
        changes, self._changes = self._changes, LedgerWrite()
        if changes or reports:  # a report is forgotten only behind a write that shows we still own the run
            self._commit(changes, now)
        self._tell_broker(reports, changes, outgoing)
        self._protocol.committed()

    def _read(self, digest: str) -> bytes:
        if (payload := self._uploader.read(digest)) is None:
            raise Corrupt(f"the ledger lacks the payload {digest}")
        return payload

    def _receive(self) -> dict[str, Report]:
        wait = max(self._next_tick - self._clock.monotonic(), 0) if self._protocol.idle else 0
        try:
            return self._broker.receive(self._scope, wait)
        except Unreachable as error:
            self._lose_broker(error)
            self._clock.sleep(wait)
            return {}

    def _lose_broker(self, error: Unreachable) -> None:
        self._outage = str(error)
        self._in_flight.disturb(self._clock.monotonic())

    def _absorb(self) -> None:
        """Take what the protocol asks for. Its tasks follow from receipts that are already durable."""
        due = self._protocol.take()
        self._keep(due.payloads)
        for entry in due.entries:
            last = self._changes.receipts[-1] if self._changes.receipts else self._last
            self._changes.receipts.append(chain(entry, last, self._writer.row.epoch, timestamp()))
        for task in due.tasks:
            if task.job.pool is None:
                self._by_hand[task.key] = task
            else:
                self._dispatch.add(task)
        if self._siblings and (keys := [task.key for task in due.tasks if task.job.action != "prepare"]):
            for result in self._writer.ledger.reusable(self._siblings, keys):
                self._accept(result)

    def _keep(self, payloads: dict[str, bytes]) -> None:
        self._changes.payloads |= self._uploader.unrecorded(payloads)

    def _accept(self, result: Result) -> None:
        if self._protocol.record(result):
            self._changes.results.append(result)
            self._dispatch.done(result.key)
            self._by_hand.pop(result.key, None)

    def _record(self, report: Report, now: float) -> None:
        for key, body in report.results.items():
            self._accept(Result.of(key, body.encode(), report.attempt))
        self._keep(report.blobs)
        self._dispatch.settle(report, now, self._changes)

    def _tick(self, now: float) -> None:
        self._next_tick = now + min(TICK_SECONDS, self._lease_seconds / 8)
        for request in self._writer.ledger.requests(self._run):
            if request.id not in self._cancels:
                self._apply(request)
        try:
            self._watch(now)
        except Unreachable as error:
            self._lose_broker(error)

    def _apply(self, request: Request) -> None:
        if request.kind == "cancel":
            self._cancels.add(request.id)
            self.halt(State.CANCELLED, "cancelled on request")
            return
        self._changes.applied.append(request.id)
        if request.kind == "tell":
            for key, value in request.body["results"].items():
                if key in self._by_hand:
                    self._accept(Result.of(key, encode(value)))
        elif request.kind == "resume":
            self._resume(request.body)

    def _resume(self, body: Json) -> None:
        if "controls" in body:
            self._dispatch.steer(RunConfig.model_validate(body["controls"]))
            self._changes.run["config"] = body["controls"]
        if body["halted"] or self._halt:
            self._halt = self._dispatch.trouble = None
            self._changes.applied += self._cancels
            self._cancels.clear()
            self._dispatch.backlog.reset_retries()
            self._changes.run["retries_reset_after"] = self._dispatch.last_number
            for task in list(self._by_hand.values()):
                if task.args.get("until") == "resumed":
                    self._accept(Result.of(task.key, b"{}"))

    def _watch(self, now: float) -> None:
        generation = self._broker.generation()
        if self._generation not in (None, generation.id):
            self._uploader.emptied()
            self._in_flight.disturb(now)
        self._generation, self._outage = generation.id, None
        self._dispatch.members = self._broker.members()
        for attempt, claim in self._in_flight.lost(now, generation.age_seconds):
            self._dispatch.give_up(attempt, claim, now, self._changes)
        for attempt in self._in_flight:
            unwanted = self._halt or self._dispatch.misplaced(attempt)
            if unwanted and self._broker.withdraw(self._scope, attempt.number):
                self._dispatch.give_up(attempt, Claim.OFFERED, now, self._changes)
        if self._halt and self._halt.stop_by is not None:
            self._broker.stop(self._scope, self._dispatch.last_number)

    def _start(self, now: float) -> list[OutgoingAttempt]:
        dispatch, minutes = self._dispatch, self._dispatch.config.budget.minutes
        if not self._halt and dispatch.trouble:
            self._halt, self._next_tick = _Halt(State.PAUSED, dispatch.trouble), now
        if (
            not self._halt
            and minutes is not None
            and now - self._started >= 60 * minutes
            and not dispatch.backlog.empty
        ):
            self._halt = _Halt(
                State.PAUSED, budget_reason("minutes", dispatch.config.budget, dispatch.committed)
            )
        if self._halt or self._outage:
            return []
        return dispatch.start(now, self._clock.time(), self._last.seq, self._changes)

    def _conclude(self, now: float, ticking: bool) -> None:
        """Decide whether this step is the last, and bring the run's row up to date."""
        receipts, dispatch = self._changes.receipts, self._dispatch
        if receipts and receipts[-1].phase == "verdict":
            findings = json.loads(self._read(receipts[-1].output))
            self._end(State.FINISHED, None, now)
            tested = findings["verdict"]["result"] != "untested"
            return self._changes.run.update(evaluations=findings["evaluations"], tested=tested)
        if self._protocol.idle and not self._in_flight and not self._halt:
            if dispatch.over_budget:
                reason = budget_reason(dispatch.over_budget, dispatch.config.budget, dispatch.committed)
                self._halt = _Halt(State.PAUSED, reason)
            elif self._by_hand and dispatch.backlog.empty:
                self._halt = _Halt(State.PAUSED, people_reason(self._run, list(self._by_hand.values())))
        halt = self._halt
        if halt and (not self._in_flight or (halt.stop_by is not None and now >= halt.stop_by)):
            return self._end(halt.state, halt.reason, now)
        if ticking:
            waiting = self._outage or (f"stopping: {halt.reason}" if halt else waiting_reason(dispatch))
            shown = {"waiting": waiting, "evaluations": self._protocol.evaluations}
            self._changes.run |= {
                key: value for key, value in shown.items() if self._shown.get(key, "") != value
            }
            self._shown = shown
        return None

    def _end(self, state: State, reason: str | None, now: float) -> None:
        self.over = True
        self._changes.run |= {"state": state.value, "reason": reason, "waiting": None, "owner": None}
        self._changes.run["evaluations"] = self._protocol.evaluations
        self._changes.applied += self._cancels
        for attempt in self._in_flight:
            self._dispatch.give_up(attempt, Claim.UNKNOWN, now, self._changes)

    def _commit(self, changes: LedgerWrite, now: float) -> None:
        changes.run["seconds"] = now - self._started
        self._writer.write(changes, self._last.seq)
        self._uploader.written()
        self._last = changes.receipts[-1] if changes.receipts else self._last

    def _order(self, outgoing: OutgoingAttempt) -> AttemptMessage:
        parents = self._trace.parents(outgoing.tasks) if self._trace else ()
        message = outgoing.message(self._writer.ledger.uuid, self._run, self._lease_seconds, parents)
        return replace(message, secrets=self._secrets)

    def _tell_broker(
        self, reports: dict[str, Report], changes: LedgerWrite, outgoing: list[OutgoingAttempt]
    ) -> None:
        """An order that fails to go out here is found missing later, and its tasks are sent again."""
        try:
            if not self._outage:
                self._uploader.ship()
            if outgoing and not self.over:
                self._broker.send([(one.attempt.queue, self._order(one)) for one in outgoing])
            ended = {one.number for one in changes.closed} | {report.attempt for report in reports.values()}
            if ended:
                self._broker.forget(self._scope, list(reports), ended, self._uploader.take_spent())
            if self.over:
                self._broker.clear(self._scope)
                if self._dispatch.unaccounted and (not self._halt or self._halt.stop_by is not None):
                    self._broker.stop(self._scope, self._dispatch.last_number)
        except Unreachable as error:
            self._lose_broker(error)
