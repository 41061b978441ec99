"""Submitting, driving, waiting for and cancelling runs. The CLI, the API and the MCP server share this."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from trialfleet.fleet.open_files import make_room
from trialfleet.fleet.settings import Settings, default_slots
from trialfleet.ledger.disk import LedgerFull
from trialfleet.ledger.records import ACTIVE, IMPORTED, TOLD, RunRow, State
from trialfleet.ledger.store import Ledger
from trialfleet.planning.differences import differences
from trialfleet.planning.limits import proposals_to_repeat
from trialfleet.planning.planner import Planned
from trialfleet.results.branch import update_branch
from trialfleet.results.history import History
from trialfleet.results.retention import apply_retention, uses_store
from trialfleet.results.text import count, size
from trialfleet.scheduler.owner import Owner, process_name
from trialfleet.scheduler.pacing import GUIDANCE_SLOTS
from trialfleet.scheduler.run_loop import timestamp
from trialfleet_broker.interface import Broker
from trialfleet_core.designs.interface import study_commit
from trialfleet_core.digests import Json
from trialfleet_core.errors import BadInput, Unreachable
from trialfleet_core.protocol.receipts import chain

Say = Callable[[str], None]
Watch = Callable[[RunRow], None]

MAX_EMBEDDED_SLOTS = 1024
_POLL_SECONDS = 0.2


def _ignore(_: object) -> None:
    pass


def submit(ledger: Ledger, planned: Planned, say: Say = _ignore) -> RunRow:
    """Record a run. If it is there already and unfinished, queue it again under its present budget."""
    plan, first = planned.plan, study_commit(planned.plan)
    earlier = ledger.runs_by_last_run(plan.name)
    known = next((row for row in earlier if row.id == plan.run_id), None)
    if known is None:
        if planned.supersedes:
            _require_stopped(ledger, planned.supersedes)
        blobs = {**planned.blobs, **first.payloads}
        receipt = chain(first.entry, None, 0, timestamp())
        created = ledger.create(plan, planned.config, blobs, receipt, planned.inherited)
        for notice in planned.notices if created else ():
            say(notice)
        if planned.supersedes:  # or a coordinator would take it over, and pay for the old study as well
            old = cancel(ledger, Settings(), planned.supersedes)
            say(f"{old.id} had no coordinator, and is now {old.state}.")
        if created and earlier and not planned.notices:
            last = History(ledger, earlier[-1])
            changed = differences(last.plan, plan, lambda name: blobs.get(name) or last.payload(name))
            say(
                f"The study has changed since {last.row.id}: {changed}. "
                "This is a new run, which reuses what it can."
            )
            if again := proposals_to_repeat(last, plan):
                say(f"{count(again, 'proposal')} that the old setting cut short will be paid for again.")
            if plan.evaluator.traits.manual:
                say(
                    "To keep every result and open row instead, remove it with `trialfleet delete "
                    f'{plan.run_id}`, and run the study with [design] kind = "async".'
                )
    elif known.plan != first.entry.input:
        raise BadInput(f"another study has the id {known.id}; change this one's name or seed")
    else:
        ledger.mark_last_run(known.id)
        if known.config.get("imported"):  # a bundle lacks the sealed files
            ledger.db.write(lambda connection: ledger.store(connection, planned.blobs))
        elif known.state == State.FINISHED and uses_store(known):
            _keep_fewer(ledger, known, planned, say)
        if known.state not in ACTIVE or known.config != planned.config.to_json() or ledger.requests(known.id):
            ledger.ask(known.id, "resume", {"controls": planned.config.to_json()})
    return ledger.run(plan.run_id)


def _keep_fewer(ledger: Ledger, row: RunRow, planned: Planned, say: Say) -> None:
    """A finished run has no owner to take a new configuration, but its `[artifacts] keep` can change."""
    settings = row.config.get("artifacts", {}) | {"keep": planned.config.artifacts.keep}
    ledger.reconfigure_finished(row.id, row.config | {"artifacts": settings})
    if removed := apply_retention(ledger, row.id):
        freed = size(sum(folder.bytes for folder in removed))
        say(f"Removed the files of {count(len(removed), 'evaluation')} ({freed}), for [artifacts] keep.")


def _require_stopped(ledger: Ledger, run: str) -> None:
    """Refuse to inherit from a run that is making more outcomes. One whose owner was killed makes none."""
    first = row = ledger.run(run)
    while row.state in ACTIVE and row.owner and row.held_until == first.held_until > time.time():
        time.sleep(_POLL_SECONDS)
        row = ledger.run(run)
    if any(request.kind in TOLD for request in ledger.requests(run)):
        raise BadInput(
            f"the study has changed, but {run} has been told results that no coordinator has recorded yet, "
            f"and a new run would not inherit them; `trialfleet resume {run}` records them"
        )
    if row.head != first.head or row.held_until != first.held_until:
        raise BadInput(
            f"the study has changed, but its last run is still going. A new run would not inherit what that "
            f"one measures from now on, so end it first: `trialfleet finish {run}` lets its running "
            f"evaluations end, and `trialfleet cancel {run}` stops them"
        )


def finish(ledger: Ledger, row: RunRow) -> bool:
    """Ask a run to end its search, queueing it if it is halted. Return false if it is finished already."""
    if not History(ledger, row).design.paced:
        raise BadInput(
            f'only a run with [design] kind = "async" can be finished early; `trialfleet cancel {row.id}` '
            "stops this one, and keeps its results"
        )
    return resume(ledger, row, {"finish": True})


def resume(ledger: Ledger, row: RunRow, request: Json) -> bool:
    """Queue a halted run, with a request for its owner. Return false if it is finished already."""
    if row.config.get("imported") and row.state != State.FINISHED:
        raise BadInput(f"{row.id} cannot go on by itself: {IMPORTED}")
    return ledger.ask(row.id, "resume", request)


def connect(url: str) -> Broker:
    from trialfleet_broker.redis import RedisBroker

    broker = RedisBroker(url)
    broker.check()
    return broker


@contextmanager
def fleet(
    ledger: Ledger, broker: Broker | None, slots: int | None, run: str | None = None, gpus: Sequence[str] = ()
) -> Iterator[Broker]:
    """Yield the broker that is given, or else an embedded one with its own workers, fitted to `run`."""
    if broker is not None:
        yield broker
        return
    from trialfleet_broker.local import LocalBroker
    from trialfleet_workers.runtime.embedded import embedded_workers

    local = LocalBroker(ledger.db.lock_folder)
    history = History(ledger, ledger.run(run)) if run else None
    spare = GUIDANCE_SLOTS if history and history.design.paced else 0
    slots = slots or (_slots_for(ledger, history) if history else default_slots())
    make_room(slots + spare)
    with embedded_workers(local, slots, spare, gpus):
        yield local


def _slots_for(ledger: Ledger, history: History) -> int:
    """The run's `design.parallel`, which a pending request may have changed, or else the default."""
    config = history.row.config
    for request in ledger.requests(history.row.id):
        config = request.body.get("controls", config)
    if config.get("parallel") and not history.plan.evaluator.traits.manual:
        return min(int(config["parallel"]), MAX_EMBEDDED_SLOTS)
    # Few functions are written to be called from several threads, so that has to be asked for.
    return 1 if history.plan.evaluator.kind == "function" else default_slots()


def drive(
    ledger: Ledger, broker: Broker, run: str, lease_seconds: float, say: Say = _ignore, watch: Watch = _ignore
) -> RunRow:
    """Coordinate a run until it halts. While it has another owner, follow it, and take over if that one dies.

    While the ledger's disk is full, or the broker gives no lease, keep trying.
    On `KeyboardInterrupt` a run that this process owns is paused first.
    """
    owner: Owner | None = None
    followed = last_error = None
    try:
        while (row := ledger.run(run)).state in ACTIVE:
            watch(row)
            if owner is None or owner.ended.is_set():
                if owner and owner.error and not isinstance(owner.error, LedgerFull):
                    raise owner.error
                try:
                    owner = None
                    owner = Owner.take(ledger, broker, run, lease_seconds)
                except LedgerFull:
                    pass  # the ledger logs this itself, and `watch` is shown it
                except Unreachable as error:
                    if str(error) != last_error:
                        last_error = str(error)
                        say(f"Waiting to take {run}: {error}")
            if owner is None and row.owner not in (None, followed, process_name()):
                followed = row.owner
                say(f"{run} is owned by {row.owner}; following it, and taking over if that owner dies.")
            if owner:
                owner.ended.wait(_POLL_SECONDS)
            else:
                time.sleep(_POLL_SECONDS)
    except KeyboardInterrupt:
        if owner:
            owner.interrupt()
            owner.ended.wait()
        raise
    finally:
        if owner:
            owner.leave()
            owner.ended.wait()
    if owner is None:
        update_branch(ledger, run)
        _finish_retention(ledger, row)
    watch(row)
    return row


def wait(ledger: Ledger, run: str, timeout: float | None = None, watch: Watch = _ignore) -> RunRow:
    """Return the run when it has halted, or as it is after `timeout` seconds."""
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    while True:
        watch(row := ledger.run(run))
        if row.state not in ACTIVE or time.monotonic() >= deadline:
            update_branch(ledger, run)  # its coordinator may be on a machine without the repository
            _finish_retention(ledger, row)
            return row
        time.sleep(max(min(_POLL_SECONDS, deadline - time.monotonic()), 0))


def _finish_retention(ledger: Ledger, row: RunRow) -> None:
    """Its coordinator does this just after the run has finished, which a caller could otherwise overtake."""
    if row.state == State.FINISHED and uses_store(row):
        apply_retention(ledger, row.id, logging.DEBUG)  # this machine need not reach the store


def cancel(ledger: Ledger, settings: Settings, run: str) -> RunRow:
    """Ask the run's owner to cancel it. If it has no owner, own it just long enough to cancel it."""
    if (before := ledger.run(run)).state != State.CANCELLED and ledger.ask(run, "cancel", {}):
        from trialfleet_broker.local import LocalBroker

        broker: Broker = LocalBroker(ledger.db.lock_folder)  # with no workers, so it can start nothing
        with suppress(Unreachable):
            broker = connect(settings.broker) if settings.broker else broker
        with suppress(_CancelHandled):
            drive(ledger, broker, run, settings.lease_seconds, watch=partial(_stop_when_handled, ledger))
        ledger.restore_domain(run, before.lease_domain)
    return ledger.run(run)


class _CancelHandled(Exception):
    """The request to cancel has left the inbox. If the run was resumed since, `cancel` must not drive it."""


def _stop_when_handled(ledger: Ledger, row: RunRow) -> None:
    if not any(request.kind == "cancel" for request in ledger.requests(row.id)):
        raise _CancelHandled


def continues_here(row: RunRow, settings: Settings) -> bool:
    """Whether a run that is queued again should go on in this process, because no fleet would take it."""
    return settings.broker is None and (row.lease_domain or "").startswith("file:")
