"""The loop that drives one run. Each call of `step` makes at most one write to the ledger."""

import json
import math
import time
from dataclasses import dataclass
from datetime import UTC, datetime

from trialfleet.ledger.fence import FencedWriter
from trialfleet.ledger.records import IMPORTED, LedgerWrite, Request, State
from trialfleet.results.history import History
from trialfleet.results.retention import open_store
from trialfleet.scheduler.broker_link import BrokerLink, Clock
from trialfleet.scheduler.dispatch import Dispatch, OutgoingAttempt
from trialfleet.scheduler.in_flight import InFlightAttempts
from trialfleet.scheduler.live import LiveAttempts
from trialfleet.scheduler.paced_search import PacedSearch
from trialfleet.scheduler.parking import Stalled
from trialfleet.scheduler.reasons import budget_reason, error_reason, manual_reason, waiting_reason
from trialfleet.scheduler.retries import Retries
from trialfleet.scheduler.traces import trace_run
from trialfleet.scheduler.uploader import BlobUploader
from trialfleet_broker.interface import Broker, Claim
from trialfleet_core.designs.registry import design_of
from trialfleet_core.digests import Json, encode
from trialfleet_core.errors import Corrupt
from trialfleet_core.protocol.conversations import ANSWER, STEER
from trialfleet_core.protocol.lane import Sheet
from trialfleet_core.protocol.machine import Protocol
from trialfleet_core.protocol.messages import AttemptMessage, Report, Update, scope_of
from trialfleet_core.protocol.plan import Plan, RunConfig
from trialfleet_core.protocol.receipts import chain
from trialfleet_core.protocol.tasks import Result, Task
from trialfleet_workers.artifacts.store import CREDENTIAL_VARIABLES
from trialfleet_workers.runtime.blobs import BlobCache
from trialfleet_workers.runtime.spans import incoming_span

TICK_SECONDS = 0.2
"""How often the loop reads the run's requests, its attempts' claims and the list of workers."""
STOP_SECONDS = 5
"""How long the loop waits for the reports of tasks that it has told to stop."""


def timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


@dataclass(frozen=True)
class Components:
    """The classes that a loop is built from. The fault simulation replaces one to remove a guard."""

    protocol: type[Protocol] = Protocol
    dispatch: type[Dispatch] = Dispatch
    in_flight: type[InFlightAttempts] = InFlightAttempts
    live: type[LiveAttempts] = LiveAttempts


_REAL = Components()


@dataclass(frozen=True)
class _Halt:
    state: State
    reason: str
    stop_by: float | None = None
    """If set, running tasks are stopped, and their reports are awaited until then. If not, they finish."""


class RunLoop:
    def __init__(
        self,
        writer: FencedWriter,
        broker: Broker,
        lease_seconds: float,
        *,
        earlier_owner_died: bool = False,
        clock: Clock = time,
        components: Components = _REAL,
    ) -> None:
        """Rebuild the run's state from the ledger alone."""
        ledger, row, scope = writer.ledger, writer.row, scope_of(writer.ledger.uuid, writer.row.id)
        self.over = False
        self.tick_seconds = TICK_SECONDS
        self.stalled: Stalled | None = None
        """Set while the run can do nothing until a worker joins, or somebody makes a request of it."""
        self._writer, self._run, self._lease_seconds, self._clock = writer, row.id, lease_seconds, clock
        self._uploader = BlobUploader(ledger, broker, scope, BlobCache(None))
        receipts = ledger.receipts(row.id)
        if not receipts or receipts[-1].hash != row.head:
            raise Corrupt("the chain of receipts does not end at the run's head")
        self._last_receipt = receipts[-1]
        plan = Plan.decode(self._read(row.plan))
        self._secrets = plan.secrets
        self._trace = trace_run(writer, receipts)
        design, attempts = design_of(plan), ledger.attempts(row.id)
        results = {result.key: result for result, _ in ledger.results(row.id)}
        payloads = History(ledger, row).payloads
        self._protocol = components.protocol(design.steps(self._read), results.values(), receipts, payloads)
        retries = Retries(min(lease_seconds / 20, 0.5), broker.embedded)
        self._in_flight = components.in_flight(broker, ledger.uuid, row.id, lease_seconds)
        self._dispatch = components.dispatch(row, attempts, retries, self._in_flight, self._uploader)
        self._link = BrokerLink(broker, scope, self._dispatch, self._uploader, clock, earlier_owner_died)
        self._paced = (
            PacedSearch(plan, row, self._protocol, self._dispatch, attempts, results)
            if design.paced
            else None
        )
        self._live = components.live(ledger, row.id, plan, self._protocol, self._dispatch)
        same_study = ledger.runs(row.name) if design.reuses_results else []
        self._same_study = [other for other in same_study if other.id != row.id]
        self._manual: dict[str, Task] = {}
        """The tasks that are due and that a person does, by key."""
        self._changes = LedgerWrite()
        self._halt: _Halt | None = None
        self._cancels: set[int] = set()
        """Cancel requests stay in the inbox until the run has halted, so that a new owner sees them."""
        self._started = clock.monotonic() - row.seconds
        self._next_tick = clock.monotonic()
        self._progress: Json = {}

    def halt(self, state: State, reason: str) -> None:
        """Stop the run's programs, keep what they had finished, and end in `state`."""
        self._halt = _Halt(state, reason, self._clock.monotonic() + STOP_SECONDS)
        self._next_tick = self._clock.monotonic()

    def step(self) -> None:
        """Wait briefly for reports, record all that follows from them, and only then send anything."""
        wait = max(self._next_tick - self._clock.monotonic(), 0) if self._protocol.idle else 0
        received = self._link.receive(wait)
        now, self.stalled = self._clock.monotonic(), None
        self._take_due_work()
        reports = {entry: one for entry, one in received.items() if self._take(one, now)}
        ticking = now >= self._next_tick
        if ticking:
            self._tick(now)
        if self._paced:
            self._paced.schedule(now - self._started)
        self._take_due_work()
        if self._paced and self._changes.receipts:
            # The next decision may begin once these are committed, and must know how long this one took.
            self._paced.schedule(now - self._started)
        for result in self._live.without_attempt(self._clock.time()):
            if self._record_result(result) and self._paced:
                self._paced.streak.add(result)
        outgoing = self._start_attempts(now)
        self._end_if_done(now)
        if ticking and not self.over:
            self._record_progress(now)
        changes, self._changes = self._changes, LedgerWrite()
        # A report may be deleted from the broker only after a write has shown that we still own the run.
        if changes or reports:
            self._commit(changes, now)
        if not self.over:
            self._link.answer(self._live.answers(again=ticking))
        self._update_broker(reports, changes, outgoing)
        self._protocol.committed()

    def _read(self, digest: str) -> bytes:
        if (payload := self._uploader.read(digest)) is None:
            raise Corrupt(f"the ledger lacks the payload {digest}")
        return payload

    def _take_due_work(self) -> None:
        """Take the protocol's new receipts and tasks. The tasks follow only from committed receipts."""
        due = self._protocol.take()
        self._record_payloads(due.payloads)
        for entry in due.entries:
            last = self._changes.receipts[-1] if self._changes.receipts else self._last_receipt
            self._changes.receipts.append(chain(entry, last, self._writer.row.epoch, timestamp()))
            if self._paced:
                self._paced.pacing.committed(entry.phase, self._clock.monotonic())
        for task in due.tasks:
            if task.job.pool is None:
                self._manual[task.key] = task
            elif self._protocol.wants(task.key):
                self._dispatch.add(task)
        if any(task.job.action == "propose" for task in due.tasks):  # they must have all steering so far
            self._live.messages.take(self._writer.ledger.requests(self._run), self._changes)
        if self._same_study and (jobs := {t.key: t.job for t in due.tasks if t.job.action != "prepare"}):
            ledger, runs = self._writer.ledger, self._same_study
            for result in ledger.reusable(runs, list(jobs), lambda found: jobs[found.key].accepts(found)):
                self._record_result(result)

    def _record_payloads(self, payloads: dict[str, bytes]) -> None:
        self._changes.payloads |= self._uploader.unrecorded(payloads)

    def _record_result(self, result: Result) -> bool:
        if wanted := self._protocol.record(result):
            self._changes.results.append(result)
            self._dispatch.done(result.key)
            self._live.done(result.key, self._changes)
            self._manual.pop(result.key, None)
        return wanted

    def _take(self, received: Report | Update, now: float) -> bool:
        """Return false to leave a report in the broker until a later step."""
        if isinstance(received, Update):
            self._live.take(received, self._changes)
        elif self._paced and self._paced.one_at_a_time and self._live.judge_first(received):
            return False
        else:
            self._record_report(received, now)
        return True

    def _record_report(self, report: Report, now: float) -> None:
        new = [result for result in self._live.results(report) if self._record_result(result)]
        if self._paced:
            self._paced.reported(self._dispatch.phase_of(report), new, report.ended - report.started, now)
        self._record_payloads(report.blobs)
        self._dispatch.close_with_report(report, now, self._changes)

    def _tick(self, now: float) -> None:
        self._next_tick = now + min(self.tick_seconds, self._lease_seconds / 8)
        requests = self._writer.ledger.requests(self._run)
        if sheets := [request for request in requests if request.kind == "sheet"]:
            self._take_sheets(sheets)
        self._live.messages.take(requests, self._changes)
        for request in requests:
            if request.kind not in ("sheet", STEER, ANSWER) and request.id not in self._cancels:
                self._apply(request)
        halt = self._halt
        withdrawing = halt is not None or self._protocol.draining
        self._link.watch(now, self._changes, withdrawing, halt is not None and halt.stop_by is not None)

    def _take_sheets(self, sheets: list[Request]) -> None:
        """They leave the inbox in the write that has their receipt, and wait there while no lane is ready."""
        if self._protocol.tell(Sheet([row for sheet in sheets for row in sheet.body["rows"]])):
            self._changes.applied += [sheet.id for sheet in sheets]

    def _apply(self, request: Request) -> None:
        if request.kind == "cancel":
            self._cancels.add(request.id)
            self.halt(State.CANCELLED, "cancelled on request")
            return
        self._changes.applied.append(request.id)
        if request.kind == "tell":
            for key, value in request.body["results"].items():
                if key in self._manual:
                    self._record_result(Result.of(key, encode(value)))
        elif request.kind == "resume":
            self._resume(request.body)

    def _resume(self, body: Json) -> None:
        if "controls" in body or body.get("finish"):  # "controls" is the stored name of a configuration
            config = body.get("controls", self._dispatch.config.to_json() | {"finish": True})
            self._dispatch.reconfigure(RunConfig.model_validate(config))
            self._changes.run["config"] = config
        for result in self._dispatch.killed.accepted_as_failed() if body.get("accept_failed") else ():
            self._record_result(result)
        if body["halted"] or self._halt:
            self._halt = None
            self._changes.applied += self._cancels
            self._cancels.clear()
            self._dispatch.reset_retries()
            if self._paced:
                self._paced.streak.length = 0
            self._changes.run["retries_reset_after"] = self._dispatch.last_number
            for task in list(self._manual.values()):
                if task.args.get("until") == "resumed":
                    self._record_result(Result.of(task.key, b"{}"))

    def _seconds_left(self, now: float) -> float:
        minutes = self._dispatch.config.budget.minutes
        return math.inf if minutes is None else 60 * minutes - (now - self._started)

    def _start_attempts(self, now: float) -> list[OutgoingAttempt]:
        dispatch = self._dispatch
        reason = error_reason(self._run, dispatch) or (self._paced.pause_reason if self._paced else None)
        reason = IMPORTED if dispatch.config.imported else reason
        if not self._halt and reason:
            self._halt, self._next_tick = _Halt(State.PAUSED, reason), now
        if not self._halt and self._seconds_left(now) <= 0 and dispatch.has_tasks_to_send:
            self._halt = _Halt(
                State.PAUSED, budget_reason("minutes", dispatch.config.budget, dispatch.committed)
            )
        if self._halt or self._link.outage:
            return []
        return dispatch.start(now, self._clock.time(), self._last_receipt.seq, self._changes)

    def _end_if_done(self, now: float) -> None:
        receipts, dispatch = self._changes.receipts, self._dispatch
        if receipts and receipts[-1].phase == "verdict":
            findings = json.loads(self._read(receipts[-1].output))
            self._end(State.FINISHED, None, now)
            tested = findings["verdict"]["result"] != "untested"
            self._changes.run.update(evaluations=findings["evaluations"], tested=tested)
            return
        if self._protocol.idle and not self._in_flight and not self._halt:
            if dispatch.over_budget:
                reason = budget_reason(dispatch.over_budget, dispatch.config.budget, dispatch.committed)
                self._halt = _Halt(State.PAUSED, reason)
            elif (manual := self._open_manual_tasks()) and not dispatch.has_tasks_to_send:
                self._halt = _Halt(State.PAUSED, manual_reason(self._run, manual[: dispatch.config.parallel]))
        halt = self._halt
        if halt and (not self._in_flight or (halt.stop_by is not None and now >= halt.stop_by)):
            self._end(halt.state, halt.reason, now)

    def _open_manual_tasks(self) -> list[Task]:
        return [task for key, task in self._manual.items() if self._protocol.wants(key)]

    def _end(self, state: State, reason: str | None, now: float) -> None:
        self.over = True
        self._changes.run |= {"state": state.value, "reason": reason, "waiting": None, "owner": None}
        self._changes.run |= self._progress_columns(now)
        self._changes.applied += self._cancels
        for attempt in self._in_flight:
            self._dispatch.give_up(attempt, Claim.UNKNOWN, now, self._changes)

    def _record_progress(self, now: float) -> None:
        """Bring up to date what `status` shows of the run, and `stalled`."""
        waiting = f"stopping: {self._halt.reason}" if self._halt else self._link.waiting_reason
        if waiting is None:
            waiting = waiting_reason(self._run, self._dispatch, self._link.worker_problems)
            waiting = waiting or self._live.messages.waiting_reason
            if self._protocol.idle and self._dispatch.waits_only_for_workers:
                of_search = self._paced.seconds_left(now - self._started) if self._paced else math.inf
                self.stalled = Stalled(
                    self._dispatch.unserved_queues, min(self._seconds_left(now), of_search)
                )
        progress = {"waiting": waiting, **self._progress_columns(now)}
        self._changes.run |= {
            key: value for key, value in progress.items() if self._progress.get(key, "") != value
        }
        self._progress = progress

    def _progress_columns(self, now: float) -> Json:
        details = self._paced.progress(now - self._started) if self._paced else None
        if wanted := self._slots_wanted():
            details = {**(details or {}), "slots_wanted": wanted}
        evaluations = self._protocol.progress["evaluations"]
        if self._paced and not (evaluations or self._protocol.has_begun):
            return {"progress": details}  # the row keeps the inherited count that it was created with
        return {"evaluations": evaluations, "progress": details}

    def _slots_wanted(self) -> dict[str, int]:
        if self._halt or self.over:
            return {} if self.over else dict(+self._in_flight.per_queue)
        return dict(self._dispatch.slots_wanted(self._paced.evaluations_wanted() if self._paced else None))

    def _commit(self, changes: LedgerWrite, now: float) -> None:
        changes.run["seconds"] = now - self._started
        self._writer.write(changes, self._last_receipt.seq)
        self._uploader.committed()
        self._last_receipt = changes.receipts[-1] if changes.receipts else self._last_receipt

    def _update_broker(
        self, reports: dict[str, Report | Update], changes: LedgerWrite, outgoing: list[OutgoingAttempt]
    ) -> None:
        if not self.over:
            self._link.send([(one.attempt.queue, self._message(one)) for one in outgoing])
        closed = {one.number for one in changes.closed}
        closed |= {one.attempt for one in reports.values() if isinstance(one, Report)}
        if closed or reports:
            self._link.forget(list(reports), closed)
        if self.over:
            self._link.close(stop_running=not self._halt or self._halt.stop_by is not None)

    def _message(self, outgoing: OutgoingAttempt) -> AttemptMessage:
        attempt, job = outgoing.attempt, outgoing.tasks[0].job
        identity = (
            self._writer.ledger.uuid,
            self._run,
            attempt.number,
            job.digest,
            attempt.phase,
            attempt.arm,
        )
        parents = self._trace.parents(outgoing.tasks) if self._trace else []
        store, secrets = None, self._secrets
        if job.plugin.traits.stores_files:
            store = open_store(self._writer.ledger, self._dispatch.config.to_json())
            secrets = dict.fromkeys(CREDENTIAL_VARIABLES, False) | secrets
        trace = incoming_span(self._writer.row.config.get("traceparent"))[0]
        return AttemptMessage(
            *identity,
            self._lease_seconds,
            outgoing.messages,
            parents,
            secrets,
            live=True,
            store=store,
            trace=trace,
        )
