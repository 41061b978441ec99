"""The process of one slot of a fleet's worker, which Celery starts by forking or, on macOS, by spawning."""

import gc
import os
import signal
import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from billiard import get_start_method, reduction
from billiard.process import current_process
from celery import Celery, signals

from trialfleet_broker.queues import define_tasks
from trialfleet_broker.redis import RedisBroker
from trialfleet_core.protocol.tasks import Job
from trialfleet_workers.platforms import uses_linux_calls
from trialfleet_workers.plugins.context import Slot
from trialfleet_workers.plugins.registry import find
from trialfleet_workers.runtime import tracing
from trialfleet_workers.runtime.blobs import BlobCache
from trialfleet_workers.runtime.consumer import TaskConsumer
from trialfleet_workers.runtime.leaving import HAND_BACK_SIGNAL, SlotSignals
from trialfleet_workers.runtime.runner import Runner

_MANY_SLOTS = 4
_SLOT_SIGNALS = (signal.SIGTERM, HAND_BACK_SIGNAL)
_PARENT_POLL_SECONDS = 0.1
_SAFE_PATH, _SET_BY_US = "PYTHONSAFEPATH", "trialfleet"


@dataclass(frozen=True)
class SlotSetup:
    """All that a slot gets from its worker. A spawned slot gets it pickled."""

    worker: str
    worker_pid: int
    scratch: Path
    allow: Collection[str] | None
    gpus: Sequence[str]
    on_unhealthy: Callable[[str], None]


def prepare_slots(broker: RedisBroker, setup: SlotSetup, queues: Sequence[str], slots: int) -> None:
    """Call this in the worker's main process, before its pool starts."""
    _define_tasks(broker, setup)
    # Celery pickles its application for a spawned slot, which would leave the tasks behind.
    reduction.register(Celery, lambda _: (_spawned_app, (broker.url, setup)))
    if not uses_linux_calls():
        broker.app.conf.worker_pool_start_method = "spawn"
    if uses_linux_calls() and get_start_method() == "fork":
        _preload(queues, slots)
    else:
        # Otherwise a file such as random.py in the user's folder would take the place of a library.
        os.environ.setdefault(_SAFE_PATH, _SET_BY_US)
        # Celery kills a slot that has not started within 4 s, and many that import at once take longer.
        broker.app.conf.worker_proc_alive_timeout = 300


def _spawned_app(url: str, setup: SlotSetup) -> Celery:
    if os.environ.get(_SAFE_PATH) == _SET_BY_US:
        del os.environ[_SAFE_PATH]  # programs import from their own folder
    _define_tasks(broker := RedisBroker(url), setup)
    if not uses_linux_calls():
        threading.Thread(target=_exit_with, args=[setup.worker_pid], daemon=True).start()
    return broker.app


def _exit_with(worker_pid: int) -> None:
    """On Linux, Celery has the kernel kill a slot whose worker has died."""
    while os.getppid() == worker_pid:
        time.sleep(_PARENT_POLL_SECONDS)
    os._exit(1)


def _define_tasks(broker: RedisBroker, setup: SlotSetup) -> None:
    consumer = cache(lambda: _consumer(broker, setup))  # it has a thread, so each slot makes its own
    define_tasks(broker.app, lambda message: consumer().handle(message))
    signals.worker_process_init.connect(_block_signals)
    signals.worker_process_shutdown.connect(lambda **_: tracing.flush(), weak=False)


def _preload(queues: Sequence[str], slots: int) -> None:
    """Import the common plug-ins before the fork, so that each slot does not have to do it again."""
    find("sandbox", "process")
    for model in (Job, *(find("evaluator", kind) for kind in ("command", "python", "table"))):
        model.model_rebuild()
    # Importing SciPy would delay each slot's first forecast. A small worker of all pools may never need it.
    guides = [queue in ("forecast", "allocate") for queue in queues]
    if all(guides) or (any(guides) and slots >= _MANY_SLOTS):
        import_module("trialfleet_workers.forecasters.gp.ensemble")
        import_module("trialfleet_workers.allocators.batch")
    gc.freeze()


def _consumer(broker: RedisBroker, setup: SlotSetup) -> TaskConsumer:
    slot_signals = _survive_signals()
    process: Any = current_process()
    gpu = setup.gpus[process.index] if setup.gpus else None
    return TaskConsumer(
        broker,
        Runner(setup.worker, BlobCache(setup.scratch / "blobs")),
        Slot(setup.scratch, setup.allow, gpu),
        setup.on_unhealthy,
        slot_signals,
    )


def _block_signals(**_: Any) -> None:
    """A service manager signals the whole process group, and a slot must still finish its task.

    The pool installs a handler of its own after this call, so ours has to wait for the first task.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, _SLOT_SIGNALS)


def _survive_signals() -> SlotSignals:
    """Use handlers, because a blocked or ignored signal would stay so in programs."""
    noted = SlotSignals()
    for number in _SLOT_SIGNALS:
        signal.signal(number, noted.note)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SLOT_SIGNALS)
    return noted
