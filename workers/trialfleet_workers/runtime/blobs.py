"""A worker's cache of blobs: parsed values in memory, and pinned files on a disk that its slots share."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock

from trialfleet_core.digests import digest as digest_of
from trialfleet_core.errors import Fault, FaultKind

T = TypeVar("T")

MEMORY_BYTES = 32 * 2**20
DISK_BYTES = 4 * 2**30
_OVERHEAD_BYTES = 4096


class BlobCache:
    """It holds one process's memory cache, and `folder` is the disk cache, if there is one."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._memory: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._size = 0
        self._written = 0
        self._lock = threading.Lock()

    def recall(self, key: Hashable) -> Any:
        with self._lock:
            if key not in self._memory:
                return None
            self._memory.move_to_end(key)
            return self._memory[key][0]

    def remember(self, key: Hashable, value: object, size: int) -> None:
        """The least recently used values make room, apart from the last few, however large."""
        size += _OVERHEAD_BYTES
        with self._lock:
            self._size += size - self._memory.pop(key, (None, 0))[1]
            self._memory[key] = value, size
            while self._size > MEMORY_BYTES and len(self._memory) > 8:
                self._size -= self._memory.popitem(last=False)[1][1]

    def pinned(self, digest: str, fetch: Callable[[str], bytes]) -> bytes:
        """A blob that many tasks read. One slot fetches it for all, and its bytes are checked at each use."""
        if self._folder is None:
            return fetch(digest)
        path = self._folder / digest
        if (data := self._stored(path)) is not None:
            return data
        with FileLock(self._folder / f"{digest[:2]}.lock"):
            if (data := self._stored(path)) is None:
                data = fetch(digest)
                path.write_bytes(data)
                self._written += len(data) + _OVERHEAD_BYTES
        if self._written > DISK_BYTES // 16:
            self._trim(self._folder)
        return data

    @staticmethod
    def _stored(path: Path) -> bytes | None:
        with suppress(FileNotFoundError):
            if digest_of(data := path.read_bytes()) == path.name:
                path.touch()
                return data
        return None

    def _trim(self, folder: Path) -> None:
        self._written = total = 0
        with suppress(FileNotFoundError):  # another slot is trimming too
            files = [(path.stat(), path) for path in folder.iterdir() if not path.suffix]
            for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
                total += status.st_size
                if total > DISK_BYTES:
                    path.unlink()


@dataclass(frozen=True)
class RunBlobs:
    """The blobs of one run, through a cache. `pinned` are those worth keeping on disk."""

    cache: BlobCache
    fetch: Callable[[str], bytes | None]
    pinned: frozenset[str] = frozenset()

    def read(self, digest: str) -> bytes:
        return self.cache.pinned(digest, self._checked) if digest in self.pinned else self._checked(digest)

    def parsed(self, digest: str, parse: Callable[[bytes], T]) -> T:
        value: T | None = self.cache.recall((digest, parse))
        if value is None:
            data = self.read(digest)
            self.cache.remember((digest, parse), value := parse(data), len(data))
        return value

    def _checked(self, digest: str) -> bytes:
        data = self.fetch(digest)
        if data is None or digest_of(data) != digest:
            raise Fault(
                f"the blob {digest[:12]} is missing from the broker or damaged", FaultKind.MISSING_BLOB
            )
        return data
