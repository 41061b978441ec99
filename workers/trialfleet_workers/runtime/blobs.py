"""A worker's cache of blobs: parsed values in RAM, and pinned files on a disk that its slots share."""

import shutil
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

RAM_BYTES = 32 * 2**20
DISK_BYTES = 4 * 2**30
_OVERHEAD_BYTES = 4096


class BlobCache:
    """Each process has its own cache in RAM. `folder`, if given, is the cache on disk."""

    def __init__(self, folder: Path | None, ram_bytes: int = RAM_BYTES) -> None:
        self._folder, self._ram_bytes = folder, ram_bytes
        self._values: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._size = 0
        self._written_since_trim = 0
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Any:
        with self._lock:
            if key not in self._values:
                return None
            self._values.move_to_end(key)
            return self._values[key][0]

    def put(self, key: Hashable, value: object, size: int) -> None:
        """Evict the least recently used values to make room, but keep the last eight, however large."""
        size += _OVERHEAD_BYTES
        with self._lock:
            self._size += size - self._values.pop(key, (None, 0))[1]
            self._values[key] = value, size
            while self._size > self._ram_bytes and len(self._values) > 8:
                self._size -= self._values.popitem(last=False)[1][1]

    def pinned(self, digest: str, fetch: Callable[[str], bytes]) -> bytes:
        """A blob that many tasks read. One slot fetches it for all, and its bytes are checked at each use."""
        if self._folder is None:
            return fetch(digest)
        path = self._folder / digest
        if (data := _read_checked(path)) is not None:
            return data
        self._folder.mkdir(exist_ok=True)
        with FileLock(self._folder / f"{digest[:2]}.lock"):
            if (data := _read_checked(path)) is None:
                self._store(path, data := fetch(digest))
        return data

    def clear_disk(self) -> None:
        with suppress(OSError):
            for _, path in _cached_files(self._folder) if self._folder else ():
                path.unlink(missing_ok=True)

    def _store(self, path: Path, data: bytes) -> None:
        """A task can do without the cache, so a file for which there is no room is not stored."""
        self._written_since_trim += len(data) + _OVERHEAD_BYTES
        try:
            free = shutil.disk_usage(path.parent).free
            if self._written_since_trim > min(DISK_BYTES, free) // 16:
                self._written_since_trim = 0
                if not _make_room(path.parent, len(data), free):
                    return
            path.write_bytes(data)
        except OSError:
            path.unlink(missing_ok=True)


def _read_checked(path: Path) -> bytes | None:
    with suppress(FileNotFoundError):
        if digest_of(data := path.read_bytes()) == path.name:
            path.touch()
            return data
    return None


def _cached_files(folder: Path) -> list[tuple[int, Path]]:
    """Each file with its size, the most recently used first."""
    found = []
    for path in folder.iterdir():
        with suppress(FileNotFoundError):  # another slot has just evicted it
            found += [] if path.suffix else [(path.stat(), path)]
    return [(status.st_size, path) for status, path in sorted(found, key=lambda file: -file[0].st_mtime)]


def _make_room(folder: Path, size: int, free: int) -> bool:
    """Evict files so that one of `size` bytes can be added, or return false if it is too large to cache.

    The cache takes at most half of the space that would be free without it. Programs need the rest.
    """
    files = _cached_files(folder)
    room = min(DISK_BYTES, (free + sum(stored for stored, _ in files)) // 2)
    if fits := size <= room:
        room -= size
    for stored, path in files:
        if (room := room - stored) < 0:
            path.unlink(missing_ok=True)
    return fits


@dataclass(frozen=True)
class RunBlobs:
    """Reads the blobs of one run through a cache. Only those in `pinned` are kept on disk."""

    cache: BlobCache
    fetch: Callable[[str], bytes | None]
    pinned: frozenset[str] = frozenset()

    def read(self, digest: str) -> bytes:
        return self.cache.pinned(digest, self._checked) if digest in self.pinned else self._checked(digest)

    def parsed(self, digest: str, parse: Callable[[bytes], T]) -> T:
        value: T | None = self.cache.get((digest, parse))
        if value is None:
            data = self.read(digest)
            self.cache.put((digest, parse), value := parse(data), len(data))
        return value

    def _checked(self, digest: str) -> bytes:
        data = self.fetch(digest)
        if data is None or digest_of(data) != digest:
            raise Fault(
                f"the blob {digest[:12]} is missing from the broker or damaged", FaultKind.MISSING_BLOB
            )
        return data
