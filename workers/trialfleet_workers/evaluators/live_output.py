"""Sending the newest lines of a running program's output to the ledger, for `logs --follow`."""

import os
import threading
from typing import Self

from trialfleet_core.protocol.messages import OUTPUT
from trialfleet_workers.plugins.context import Context
from trialfleet_workers.sandboxes.output import Mask, without_escapes

_BATCH_BYTES = 4096
_MAX_BYTES = 4 * 2**20
_BYTES_PER_SECOND_OF_DELAY = 32 * 2**10
"""Lines are sent each second at first, and more rarely as they add up, so that a day's fit the limit."""


class LiveOutput:
    """A program that ends within a second sends nothing, as its result has its output."""

    def __init__(self, context: Context, secrets: list[str]) -> None:
        """`secrets` are the names of variables whose values must not be recorded."""
        values = [os.environ.get(name, "") for name in secrets]
        # A value of several lines may be split between two batches, so each line is masked too.
        self._mask = Mask([*values, *(line for value in values for line in value.splitlines())])
        self._context = context
        self._pending: dict[str, bytes] = {}
        self._sent_bytes = 0
        self._timer: threading.Timer | None = None
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._pending.clear()
            if self._timer:
                self._timer.cancel()

    def add(self, stream: str, lines: bytes) -> None:
        if self._context.sealed or self._sent_bytes > _MAX_BYTES:
            return
        with self._lock:
            text = self._pending.get(stream, b"") + lines[-2 * _BATCH_BYTES :] + b"\n"
            if len(text) > _BATCH_BYTES:  # only whole lines are kept, since a part of a secret is not masked
                text = b"[...]\n" + text[-_BATCH_BYTES:].partition(b"\n")[2]
            self._pending[stream] = text
            if self._timer is None:
                self._timer = threading.Timer(1 + self._sent_bytes / _BYTES_PER_SECOND_OF_DELAY, self._send)
                self._timer.daemon = True
                self._timer.start()

    def _send(self) -> None:
        with self._lock:
            pending, self._pending, self._timer = self._pending, {}, None
            for stream, lines in pending.items():
                text = self._mask.data(without_escapes(lines)).decode(errors="replace")
                self._sent_bytes += len(lines)
                self._context.report(OUTPUT, {"stream": stream, "text": text})
