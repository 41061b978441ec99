"""A worker of a fleet: a Celery worker with one process for each slot."""

import multiprocessing
import os
import signal
import socket
import time
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from celery import signals
from celery.exceptions import CPendingDeprecationWarning, SecurityWarning
from celery.worker import state
from celery.worker.consumer import Consumer

from trialfleet_broker.interface import Member
from trialfleet_broker.redis import RedisBroker
from trialfleet_workers import sandboxes
from trialfleet_workers.runtime.blobs import BlobCache
from trialfleet_workers.runtime.health import HealthMonitor
from trialfleet_workers.runtime.leaving import Departure
from trialfleet_workers.runtime.presence import Presence
from trialfleet_workers.runtime.scratch import scratch_folder
from trialfleet_workers.runtime.slot_process import SlotSetup, prepare_slots

_EVENT_SECONDS = 0.1


@dataclass(frozen=True)
class WorkerSettings:
    queues: Sequence[str]
    slots: int
    lease_seconds: float
    allow: Collection[str] | None = None
    gpus: Sequence[str] = ()
    """A GPU for each slot, or none at all."""
    idle_seconds: float | None = None
    """Leave after this long without a task."""
    stop_seconds: float | None = None
    """Hand tasks back if they are still running this long after SIGTERM."""
    status_file: Path | None = None


class _Consumer(Consumer):
    """Celery's consumer. It takes nothing while the worker has a problem, and tells `presence` of errors."""

    event_dispatcher: Any
    task_consumer: Any
    _events_due = 0.0

    def __init__(self, *args: Any, health: HealthMonitor, presence: Presence, **kwargs: Any) -> None:
        self._health, self._presence = health, presence
        super().__init__(*args, **kwargs)

    def on_ready(self) -> None:
        """Kombu asks `can_consume` before each read of the queues. Celery limits prefetching the same way."""
        qos = self.task_consumer.channel.qos
        has_free_slot = qos.can_consume
        qos.can_consume = lambda: self._health.problem is None and has_free_slot()
        super().on_ready()
        self._presence.consuming()

    def on_connection_error_before_connected(self, exc: Exception) -> None:
        self._presence.cannot_consume(exc)
        super().on_connection_error_before_connected(exc)

    def ensure_connected(self, conn: Any) -> Any:
        """Celery waits up to 30 s between tries to reconnect, which is longer than a lease."""
        pause = {"interval_start": 0.25, "interval_step": 0, "interval_max": 0.25}
        return conn.ensure_connection(max_retries=None, callback=state.maybe_shutdown, **pause)

    def on_connection_error_after_connected(self, exc: Exception) -> None:
        """Running tasks go on, so Kombu must not queue their messages again, or dump them to a file."""
        self._presence.cannot_consume(exc)
        if self.task_consumer:
            self.task_consumer.channel.do_restore = False
        with warnings.catch_warnings(action="ignore", category=CPendingDeprecationWarning):
            super().on_connection_error_after_connected(exc)  # it warns about a setting that we do set

    def on_send_event_buffered(self) -> Any:
        """Send Flower's events in batches. Sent singly, they take as much CPU as receiving the tasks."""
        if (now := time.monotonic()) >= self._events_due:
            self._events_due = now + _EVENT_SECONDS
            self.timer.call_after(_EVENT_SECONDS, self._send_events)

    def shutdown(self) -> None:
        self._send_events()
        super().shutdown()

    def _send_events(self) -> None:
        if self.event_dispatcher:
            self.event_dispatcher.flush()


def serve(broker: RedisBroker, settings: WorkerSettings) -> int:
    """Work until a signal comes, and return the exit code. SIGTERM lets running tasks finish first."""
    departure = Departure(settings.idle_seconds, settings.stop_seconds)
    name = f"{'+'.join(settings.queues)}-{os.getpid()}@{socket.gethostname()}"
    warnings.simplefilter("ignore", SecurityWarning)  # as root, Celery advises a flag that we do not have
    sandboxes.sweep()
    with scratch_folder() as scratch:
        # Otherwise the pool makes a `pymp-*` folder of its own, which a killed worker leaves behind for good.
        vars(multiprocessing.current_process())["_config"]["tempdir"] = str(scratch)
        health = HealthMonitor(scratch, BlobCache(scratch / "blobs").clear_disk)
        health.check()
        member = Member(name, settings.queues, settings.slots)
        presence = Presence(broker, member, health, settings.lease_seconds, settings.status_file)
        setup = SlotSetup(name, os.getpid(), scratch, settings.allow, settings.gpus, health.task_failed)
        prepare_slots(broker, setup, settings.queues, settings.slots)
        signals.worker_ready.connect(lambda **_: _quit_on(signal.SIGQUIT), weak=False)
        signals.worker_shutting_down.connect(lambda **_: _quit_on(signal.SIGINT), weak=False)
        worker = broker.app.Worker(
            hostname=name,
            pool="prefork",
            consumer_cls=partial(_Consumer, health=health, presence=presence),
            concurrency=settings.slots,
            queues=list(settings.queues),
            loglevel="WARNING",
            quiet=True,
            without_mingle=True,
            without_gossip=True,
        )
        signals.worker_ready.connect(lambda **_: departure.start(partial(_slot_pids, worker)), weak=False)
        worker.start()
        presence.leave()
    return worker.exitcode or 0


def _slot_pids(worker: Any) -> list[int]:
    try:
        return list(worker.pool.info["processes"])
    except AttributeError:  # Celery takes its pool apart, in another thread, once the slots have ended
        return []


def _quit_on(number: int) -> None:
    """Exit at once on this signal, which ends the slots too. Celery would only send them SIGTERM."""
    signal.signal(number, lambda *_: os._exit(128 + number))
