"""A worker of a fleet: a Celery worker with one process for each slot."""

import gc
import os
import signal
import socket
import threading
import time
import warnings
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from billiard.process import current_process
from celery import signals
from celery.exceptions import CPendingDeprecationWarning, SecurityWarning
from celery.worker import state
from celery.worker.consumer import Consumer

from trialfleet_broker.interface import Member
from trialfleet_broker.queues import define_tasks
from trialfleet_broker.redis import RedisBroker
from trialfleet_core.errors import Unreachable
from trialfleet_core.protocol.tasks import Job
from trialfleet_workers import sandboxes
from trialfleet_workers.plugins.context import Slot
from trialfleet_workers.plugins.registry import find
from trialfleet_workers.runtime import tracing
from trialfleet_workers.runtime.blobs import BlobCache
from trialfleet_workers.runtime.consumer import TaskConsumer
from trialfleet_workers.runtime.runner import Runner
from trialfleet_workers.runtime.scratch import scratch_folder

_ANNOUNCE_SECONDS = 0.5
_EVENT_SECONDS = 0.1


@dataclass(frozen=True)
class WorkerSettings:
    queues: Sequence[str]
    slots: int
    lease_seconds: float
    allow: Collection[str] | None = None
    gpus: Sequence[str] = ()
    """One for each slot, or none."""


class _Consumer(Consumer):
    event_dispatcher: Any
    task_consumer: Any
    _events_due = 0.0

    def ensure_connected(self, conn: Any) -> Any:
        """Celery waits up to 30 s between tries to reconnect, which is longer than a lease."""
        pause = {"interval_start": 0.25, "interval_step": 0, "interval_max": 0.25}
        return conn.ensure_connection(max_retries=None, callback=state.maybe_shutdown, **pause)

    def on_connection_error_after_connected(self, exc: Exception) -> None:
        """Running tasks go on. Kombu would try to queue their messages again, and dump them to a file."""
        if self.task_consumer:
            self.task_consumer.channel.do_restore = False
        with warnings.catch_warnings(action="ignore", category=CPendingDeprecationWarning):
            super().on_connection_error_after_connected(exc)  # it warns of a default that we set ourselves

    def on_send_event_buffered(self) -> Any:
        """Flower's events go out in bundles. One by one, they cost this process as much as its tasks do."""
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
    name = f"{'+'.join(settings.queues)}-{os.getpid()}@{socket.gethostname()}"
    member = Member(name, settings.queues, settings.slots)
    warnings.simplefilter("ignore", SecurityWarning)  # as root, Celery advises a flag that we do not have
    sandboxes.sweep()
    _load_for_all_slots()
    with scratch_folder() as scratch:
        (scratch / "blobs").mkdir()
        consumer = cache(lambda: _attendant(broker, settings, name, scratch))  # made after the fork
        define_tasks(broker.app, lambda message: consumer().handle(message))
        announcer = threading.Thread(target=_announce, args=(broker, member, settings), daemon=True)
        signals.worker_ready.connect(lambda **_: announcer.start(), weak=False)
        signals.worker_process_init.connect(_block_sigterm)
        signals.worker_ready.connect(lambda **_: _quit_on(signal.SIGQUIT), weak=False)
        signals.worker_shutting_down.connect(lambda **_: _quit_on(signal.SIGINT), weak=False)
        signals.worker_process_shutdown.connect(lambda **_: tracing.flush(), weak=False)
        worker = broker.app.Worker(
            hostname=name,
            pool="prefork",
            consumer_cls=_Consumer,
            concurrency=settings.slots,
            queues=list(settings.queues),
            loglevel="WARNING",
            quiet=True,
            without_mingle=True,
            without_gossip=True,
        )
        worker.start()
        with suppress(Unreachable):
            broker.announce(member, 0)
    return worker.exitcode or 0


def _load_for_all_slots() -> None:
    """Before the fork, or each of many slots would spend its first task importing and building the same."""
    find("sandbox", "process")
    for model in (Job, *(find("evaluator", kind) for kind in ("command", "python", "table"))):
        model.model_rebuild()
    gc.freeze()


def _attendant(broker: RedisBroker, settings: WorkerSettings, name: str, scratch: Path) -> TaskConsumer:
    _outlast_sigterm()
    process: Any = current_process()
    gpu = settings.gpus[process.index] if settings.gpus else None
    return TaskConsumer(
        broker, Runner(name, BlobCache(scratch / "blobs")), Slot(scratch, settings.allow, gpu)
    )


def _block_sigterm(**_: Any) -> None:
    """A service manager signals the whole process group, and a slot must still finish its task.

    The pool installs a handler of its own after this call, so ours has to wait for the first task.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _outlast_sigterm() -> None:
    """A handler that does nothing, unlike a blocked or ignored signal, is not inherited by programs."""
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _quit_on(number: int) -> None:
    """Celery ends slots in a hurry by SIGTERM, which ours outlast. They do die with their parent."""
    signal.signal(number, lambda *_: os._exit(128 + number))


def _announce(broker: RedisBroker, member: Member, settings: WorkerSettings) -> None:
    pause = threading.Event()
    while True:
        leaving = state.should_stop is not None or state.should_terminate is not None
        with suppress(Unreachable):
            broker.announce(member, 0 if leaving else max(settings.lease_seconds, 4 * _ANNOUNCE_SECONDS))
        pause.wait(_ANNOUNCE_SECONDS)
