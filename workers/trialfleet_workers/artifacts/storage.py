"""One attempt's use of the store: keeping its artifacts, and saving and restoring its checkpoint."""

import json
import logging
import os
import posixpath
import stat
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import partial
from hashlib import file_digest
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from trialfleet_core.digests import Json
from trialfleet_core.errors import Corrupt, Fault, FaultKind, Unreachable
from trialfleet_core.protocol.artifacts import MAX_ARTIFACTS, Artifact, Artifacts
from trialfleet_core.protocol.plan import Record
from trialfleet_core.study.pinned import MAX_FILES
from trialfleet_workers.artifacts import store as stores
from trialfleet_workers.artifacts.output_folder import MAX_BYTES, OutputFolder
from trialfleet_workers.artifacts.store import CHECKPOINTS, Store, checked, pieces_of, short, write_file

T = TypeVar("T")

log = logging.getLogger("trialfleet.worker")

RETRY_SECONDS = 600
"""How long a worker waits for a store that has stopped answering, rather than lose finished work."""
_RESTORE_TRIES = 3
_JOURNAL = "journal"


class _Checkpoint(Record):
    files: tuple[Artifact, ...]
    state: Json


class Storage:
    """A plug-in whose traits say `stores_files` finds one as `context.storage`."""

    def __init__(
        self, address: str, ledger: str, run: str, key: str, attempt: int, stop: threading.Event
    ) -> None:
        self.artifacts: Artifacts | None = None
        """What `keep_artifacts` stored. It is recorded with the task's result."""
        self.max_bytes = MAX_BYTES
        """The most that the artifacts, or one checkpoint, may total."""
        self._store, self._ledger, self._stop = Store(address), ledger, stop
        self._run = stores.run_path(ledger, run)
        self._task = f"{self._run}/{CHECKPOINTS}/{short(key)}"
        self._attempt, self._saves = attempt, 0
        self._saved_digests: set[str] = set()
        self._entries = count()

    def check(self) -> None:
        """Raise `Fault` unless this worker can write to the store. Call it before any costly work."""
        address = self._store.address
        if stores.is_folder(address) and not os.path.isdir(f"{address}/{stores.ledger_path(self._ledger)}"):
            raise Fault(
                f"the artifact store {address} is not a folder that this worker shares with the "
                "coordinator; mount it at that path on every machine, or set [artifacts] store to one that "
                'all can reach, such as "s3://bucket/prefix"',
                FaultKind.FATAL,
            )
        try:
            self._store.put(probe := f"{self._run}/probe-{self._attempt}", [], 0)
            self._store.remove(probe)
        except Unreachable as error:
            raise Fault(str(error), FaultKind.FATAL) from None

    def keep_artifacts(self, folder: Path, patterns: Sequence[str]) -> list[str]:
        """Store files that no program is writing any more. Return a sentence on each that is not there."""
        output, identifier, sent = OutputFolder(folder, self.max_bytes), os.urandom(32).hex(), set[str]()
        found = output.find(patterns, MAX_ARTIFACTS)
        upload = partial(self._upload, output, found.files, f"{self._run}/{short(identifier)}", sent)
        if found.files:
            self.artifacts = Artifacts(
                folder=identifier, files=self._retried(upload), store=self._store.address
            )
        return [*(f'no file matches "{pattern}"' for pattern in found.unmatched), *found.left_out]

    def save_checkpoint(self, folder: Path, patterns: Sequence[str], state: Json | None = None) -> bool:
        """Replace the task's checkpoint by files that no program is writing, and `state`.

        Return false if no file matches, or too many do. The earlier checkpoint stays then, and after
        `Unreachable`.
        """
        output, path = OutputFolder(folder, self.max_bytes), f"{self._task}/{self._attempt}"
        if (found := output.find(patterns, MAX_FILES)).over_limit or not found.files:
            return False
        files = self._upload(output, found.files, path, self._saved_digests)
        self._saves += 1
        listing = _Checkpoint(files=files, state=state or {}).encode()
        self._store.put(f"{path}/{self._saves}.json", [listing], len(listing))
        self._saved_digests = {file.digest for file in files}
        for name in set(self._store.names(path)) - {*self._saved_digests, f"{self._saves}.json"}:
            self._store.remove(f"{path}/{name}")
        for attempt in _newest_first(self._store.names(self._task)):
            if attempt < self._attempt:
                self._store.remove(f"{self._task}/{attempt}")
        return True

    def restore_checkpoint(self, folder: Path) -> Json | None:
        """Put back the newest whole checkpoint of the task, and return its state, or else `None`.

        Call it before any program has written to the folder.
        """
        return self._retried(partial(self._restore, folder))

    def append_to_journal(self, entry: Json) -> None:
        """Keep an entry for later attempts at the task. Any thread may call it."""
        data = json.dumps(entry).encode()
        path = f"{self._task}/{_JOURNAL}/{self._attempt:09}-{next(self._entries):09}"
        self._retried(partial(self._store.put, path, [data], len(data)))

    def read_journal(self) -> list[Json]:
        """The entries of all attempts, oldest first, without any that a killed attempt left unfinished."""

        def read() -> list[Json]:
            entries = []
            for name in sorted(self._store.names(folder := f"{self._task}/{_JOURNAL}")):
                with suppress(Corrupt, ValueError):
                    entries.append(json.loads(b"".join(self._store.read(f"{folder}/{name}"))))
            return entries

        return self._retried(read)

    def _restore(self, folder: Path) -> Json | None:
        # An attempt that was recorded as lost may still be running, and replace its checkpoint meanwhile.
        for _ in range(_RESTORE_TRIES):
            if not (listings := self._listings()):
                return None
            for listing in listings:
                with suppress(Corrupt, ValueError):
                    return self._download(listing, folder)
        log.warning("a checkpoint in %s is damaged, so its task starts again", self._store.address)
        return None

    def _listings(self) -> list[str]:
        return [
            f"{self._task}/{attempt}/{number}.json"
            for attempt in _newest_first(self._store.names(self._task))
            for number in _newest_first(self._store.names(f"{self._task}/{attempt}"), ".json")
        ]

    def _download(self, listing: str, folder: Path) -> Json:
        """No file enters the folder until all have matched their digests."""
        checkpoint = _Checkpoint.model_validate(json.loads(b"".join(self._store.read(listing))))
        with TemporaryDirectory(dir=folder) as staging:
            for file in checkpoint.files:
                pieces = self._store.read(f"{posixpath.dirname(listing)}/{file.digest}")
                write_file(Path(staging), file, checked(pieces, file))
            for file in checkpoint.files:
                (folder / file.name).parent.mkdir(parents=True, exist_ok=True)
                Path(staging, file.name).replace(folder / file.name)
        return checkpoint.state

    def _upload(
        self, output: OutputFolder, names: Collection[str], path: str, sent: set[str]
    ) -> tuple[Artifact, ...]:
        """`sent` holds the digests that are under `path` already, and is added to."""
        files = []
        for name in sorted(names):
            with output.open(name) as file:
                source: Any = file
                digest, size = file_digest(source, "sha256").hexdigest(), file.tell()
                if digest not in sent:
                    file.seek(0)
                    self._store.put(f"{path}/{digest}", pieces_of(file), size)
                    sent.add(digest)
                executable = bool(os.fstat(file.fileno()).st_mode & stat.S_IXUSR)
            files.append(Artifact(name=name, digest=digest, bytes=size, executable=executable))
        return tuple(files)

    def _retried(self, work: Callable[[], T]) -> T:
        deadline, wait_seconds = time.monotonic() + RETRY_SECONDS, 0.5
        while True:
            try:
                return work()
            except Unreachable as error:
                if time.monotonic() > deadline:
                    raise Fault(str(error), FaultKind.FATAL) from None
                log.warning("Waiting: %s", error)
                if self._stop.wait(wait_seconds := min(2 * wait_seconds, 30)):
                    raise Fault(f"stopped while waiting: {error}", FaultKind.STOPPED) from None


def _newest_first(names: Iterable[str], suffix: str = "") -> list[int]:
    stems = (name.removesuffix(suffix) for name in names if name.endswith(suffix))
    return sorted((int(stem) for stem in stems if stem.isdecimal()), reverse=True)
