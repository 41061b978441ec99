"""Values that are computed in the background, so that a page never waits long for a large run."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from concurrent.futures import wait as wait_for
from typing import Generic, TypeVar

T = TypeVar("T")

_SLOW_SECONDS = 0.5
_REST = 2
"""After a slow computation the next one waits this many times as long, to leave most of a core to the run."""


class Latest(Generic[T]):
    """One computation is under way at a time. While it is, the value before it is served."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._value: T | None = None
        self._version: object = None
        self._pending: Future[None] | None = None
        self._rests_until = 0.0

    def get(self, version: object, compute: Callable[[], T], seconds: float) -> T | None:
        """The value for `version` if it is there within `seconds`, or else the last one, or else `None`."""
        with self._lock:
            if self._pending is None:
                if version == self._version or time.monotonic() < self._rests_until:
                    return self._value
                self._pending = Future()
                threading.Thread(
                    target=self._run, args=(version, compute, self._pending), daemon=True
                ).start()
            pending = self._pending
        if wait_for([pending], max(seconds, 0)).done and (error := pending.exception()):
            with self._lock:  # an error is kept until a caller has seen it, and the next one tries again
                self._pending = None if self._pending is pending else self._pending
            raise error
        return self._value

    def _run(self, version: object, compute: Callable[[], T], pending: Future[None]) -> None:
        began = time.thread_time()
        try:
            value = compute()
        except Exception as error:
            return pending.set_exception(error)
        took, first = time.thread_time() - began, self._value is None
        with self._lock:
            self._value, self._version, self._pending = value, version, None
            self._rests_until = time.monotonic() + _REST * took * (took > _SLOW_SECONDS and not first)
        return pending.set_result(None)


class LatestOfEach(Generic[T]):
    """A `Latest` for each of the keys that were last asked for."""

    def __init__(self, most: int) -> None:
        self._most, self._lock = most, threading.Lock()
        self._kept: OrderedDict[Hashable, Latest[T]] = OrderedDict()

    def __getitem__(self, key: Hashable) -> Latest[T]:
        with self._lock:
            self._kept[key] = found = self._kept.pop(key, None) or Latest()
            if len(self._kept) > self._most:
                self._kept.popitem(last=False)
            return found
