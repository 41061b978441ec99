"""Owning a run: its lease, its epoch, and the thread that drives its loop."""

import logging
import os
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Self
from uuid import uuid4

from trialfleet.ledger.fence import Fenced, FencedWriter, Listener
from trialfleet.ledger.records import TOLD, LedgerWrite, State
from trialfleet.ledger.store import Ledger
from trialfleet.results.branch import branch_listener
from trialfleet.results.retention import retention_while_driven
from trialfleet.scheduler.parking import Stalled
from trialfleet.scheduler.run_loop import TICK_SECONDS, RunLoop
from trialfleet_broker.interface import Broker, Lease
from trialfleet_core.errors import TrialfleetError, Unreachable
from trialfleet_core.protocol.messages import scope_of

log = logging.getLogger("trialfleet.coordinator")


def process_name() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


class Owner:
    def __init__(
        self,
        writer: FencedWriter,
        lease: Lease,
        broker: Broker,
        lease_seconds: float,
        earlier_owner_died: bool,
    ) -> None:
        self.row = writer.row
        self.error: Unreachable | None = None
        """The ledger's error, if that is why it stopped driving the run."""
        self.tick_seconds = TICK_SECONDS
        self.may_park = False
        """Whether to end, without releasing the run in the ledger, once the run only waits for a worker."""
        self.parked: Stalled | None = None
        """What the run waits for, if it ended that way."""
        self._earlier_owner_died = earlier_owner_died
        self.ended = threading.Event()
        self._writer, self._lease, self._broker, self._lease_seconds = writer, lease, broker, lease_seconds
        self._domain = writer.row.lease_domain or ""
        self._leaving = False
        self._interrupted = False
        self._replaced = False
        for target in (self._drive, self._renew):
            threading.Thread(target=target, name=f"trialfleet-{writer.row.id}", daemon=True).start()

    @classmethod
    def take(
        cls,
        ledger: Ledger,
        broker: Broker,
        run: str,
        lease_seconds: float,
        listeners: Sequence[Listener] = (),
    ) -> Self | None:
        """Start to drive an active run, unless it has a live owner."""
        lease = broker.lease(scope_of(ledger.uuid, run), uuid4().hex, lease_seconds)
        if (domain := lease.hold()) is None:
            return None
        writer = None
        try:
            row = ledger.run(run)
            earlier_owner_died = row.owner is not None  # one that leaves clears this column
            broker.cap_epoch(scope_of(ledger.uuid, run), row.epoch)
            writer = FencedWriter.take(ledger, run, process_name(), domain, lease_seconds)
        finally:
            if writer is None:
                lease.release()
        if writer is None:
            return None
        writer.listeners += listeners
        if writer.row.config.get("repo"):
            writer.listeners.append(branch_listener(ledger, run))
        return cls(writer, lease, broker, lease_seconds, earlier_owner_died)

    def interrupt(self) -> None:
        """Stop the run's programs and pause it."""
        self._interrupted = True

    def leave(self) -> None:
        """Hand the run over as it is. Its tasks go on, and their reports wait for the next owner."""
        self._leaving = True

    def _drive(self) -> None:
        try:
            with retention_while_driven(self._writer):
                self._run_loop()
        except Fenced as error:
            with suppress(TrialfleetError):  # deleting another run leaves this one without an owner
                if self._writer.ledger.run(self.row.id).owner not in (None, process_name()):
                    log.warning("%s", error)
        except Unreachable as error:
            self.error = error
        finally:
            self._leaving = True
            with suppress(Unreachable):  # no worker that joins must wait for an owner who has gone
                self._broker.admit(scope_of(self._writer.ledger.uuid, self.row.id), self.row.epoch, None)
            with suppress(Unreachable):
                self._lease.release()
            self.ended.set()

    def _run_loop(self) -> None:
        try:
            loop = RunLoop(
                self._writer, self._broker, self._lease_seconds, earlier_owner_died=self._earlier_owner_died
            )
            halted = False
            while not (loop.over or self._leaving):
                if self._interrupted and not halted:
                    halted = True
                    loop.halt(State.PAUSED, "interrupted; run the study again to continue")
                loop.tick_seconds = self.tick_seconds
                loop.step()
                if loop.stalled and self.may_park:
                    self._writer.renew(self._domain, self._lease_seconds)
                    self.parked = loop.stalled
                    return
            if self._replaced and not loop.over:
                raise Fenced(self._writer.row.id)
        except (Fenced, Unreachable):
            raise
        except Exception as error:
            self._fail(error)
        self._writer.release()

    def _fail(self, error: Exception) -> None:
        """Record the run as failed. Otherwise one coordinator after another would meet the same error."""
        reason = str(error)
        if not isinstance(error, TrialfleetError):
            log.error("the run %s failed", self._writer.row.id, exc_info=error)
            reason = f"the coordinator met an internal error: {error!r}"
        requests = self._writer.ledger.requests(self._writer.row.id)
        applied = [request.id for request in requests if request.kind not in TOLD]  # lab results stay
        self._writer.write(
            LedgerWrite(applied=applied, run={"state": State.FAILED.value, "reason": reason}), 0
        )

    def _renew(self) -> None:
        """Renew the lease, and `held_until` in the ledger for coordinators that cannot see the lease."""
        while not self.ended.wait(self._lease_seconds / 4) and not self._leaving:
            with suppress(Unreachable):
                self._domain = self._lease.hold() or self._domain
            with suppress(Unreachable):
                if not self._writer.renew(self._domain, self._lease_seconds):
                    self._replaced = self._leaving = True
        with suppress(Unreachable):  # a renewal may have taken the lease again just after its release
            self.ended.wait()
            self._lease.release()
