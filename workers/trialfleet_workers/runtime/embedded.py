"""Embedded workers: the same Celery tasks, on a pool of threads in the coordinator's process."""

import math
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from celery.bootsteps import CLOSE  # type: ignore[attr-defined]
from celery.concurrency.thread import TaskPool

from trialfleet_broker.interface import Member
from trialfleet_broker.local import LocalBroker
from trialfleet_broker.queues import define_tasks, enqueue
from trialfleet_core.protocol.messages import AttemptMessage
from trialfleet_core.protocol.tasks import POOLS
from trialfleet_workers.plugins.context import Slot
from trialfleet_workers.runtime.blobs import BlobCache
from trialfleet_workers.runtime.consumer import TaskConsumer
from trialfleet_workers.runtime.gpus import GpuRunner
from trialfleet_workers.runtime.runner import Runner
from trialfleet_workers.runtime.scratch import scratch_folder

_WAKE_UP = AttemptMessage("", "", 0, "", "", None, 0, [])


class _ThreadPool(TaskPool):
    """Celery looks a task up in its thread's current application, so each thread makes ours current."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.executor = ThreadPoolExecutor(self.limit, "trialfleet-slot", kwargs["app"].set_current)


@contextmanager
def embedded_workers(
    broker: LocalBroker, slots: int, spare: int = 0, gpus: Sequence[str] = ()
) -> Iterator[None]:
    """Serve every queue, named ones too, until the block ends. Programs still running then are stopped.

    `spare` threads are not announced as slots. A run that keeps to its slots has them free for forecasts.
    """
    with scratch_folder() as scratch:
        cache = BlobCache(None)
        runner = GpuRunner("embedded", cache, gpus) if gpus else Runner("embedded", cache)
        consumer = TaskConsumer(broker, runner, Slot(scratch))
        define_tasks(broker.app, consumer.handle)
        ready = threading.Event()
        worker: Any = broker.app.WorkController(
            pool=_ThreadPool,
            concurrency=slots + spare,
            queues=[broker.prefix + pool for pool in POOLS],
            ready_callback=lambda _: ready.set(),
            without_heartbeat=True,
            without_mingle=True,
            without_gossip=True,
        )
        thread = threading.Thread(target=worker.start, name="trialfleet-embedded", daemon=True)
        thread.start()
        broker.announce(Member("embedded", ["*"], slots), math.inf)
        try:
            yield
        finally:
            consumer.close()
            ready.wait(10)
            # Celery's loop notices that it must stop only when a message comes, or two seconds later.
            # This message was never offered, so no slot can claim it.
            worker.consumer.blueprint.state = CLOSE
            enqueue(broker.app, [(POOLS[0], _WAKE_UP)], broker.prefix)
            thread.join(10)
            worker.stop()
            runner.close()
