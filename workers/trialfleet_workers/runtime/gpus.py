"""Dividing GPUs among the threads of embedded workers."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from queue import Empty, SimpleQueue

from trialfleet_core.protocol.messages import AttemptMessage, Report
from trialfleet_workers.plugins.context import Slot
from trialfleet_workers.plugins.live import LiveChannel
from trialfleet_workers.runtime.blobs import BlobCache
from trialfleet_workers.runtime.runner import Runner

_POLL_SECONDS = 0.05
_PHASES_WITHOUT_GPU = ("prepare", "reflect", "forecast", "allocate", "propose")


class GpuRunner(Runner):
    """Any thread may be given an evaluation, so a GPU belongs to an attempt and not to a thread."""

    def __init__(self, host: str, cache: BlobCache, gpus: Sequence[str]) -> None:
        super().__init__(host, cache)
        self._free: SimpleQueue[str] = SimpleQueue()
        for gpu in gpus:
            self._free.put(gpu)

    def run(
        self,
        message: AttemptMessage,
        fetch: Callable[[str], bytes | None],
        slot: Slot,
        stop: threading.Event,
        channel: LiveChannel | None = None,
    ) -> Report:
        """An evaluation waits for a free GPU. If it is stopped meanwhile, the runner starts no task."""
        gpu = None
        while gpu is None and message.phase not in _PHASES_WITHOUT_GPU and not stop.is_set():
            with suppress(Empty):
                gpu = self._free.get(timeout=_POLL_SECONDS)
        try:
            return super().run(message, fetch, replace(slot, gpu=gpu), stop, channel)
        finally:
            if gpu is not None:
                self._free.put(gpu)
