"""Saving and restoring all that a conversation needs in order to go on in another attempt."""

import json
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from trialfleet_core.digests import Json, digest, encode
from trialfleet_core.errors import Unreachable
from trialfleet_workers.artifacts.storage import Storage
from trialfleet_workers.proposers.agents.mirror import Mirror
from trialfleet_workers.sandboxes.output import Mask
from trialfleet_workers.sandboxes.workspace import Contents, File, UnusableFiles, Workspace

_STATE = "state.json"
_PASSES = 3
_REST_SECONDS, _REST_FACTOR = 0.5, 10
"""A save that is only due to time waits this long after the last, or this many times what the last took."""


class Checkpoints:
    """A checkpoint has the changes to the tree, the agent's home folder, and the conversation's state.

    It replaces the one before. What was paid for goes into the journal instead, as soon as it is known.
    """

    def __init__(self, workspace: Workspace, storage: Storage | None, secrets: Mask) -> None:
        self._storage, self._folder = storage, workspace.root / "checkpoint"
        self._folder.mkdir()
        self._mirrors = {
            "work": Mirror(workspace.work, self._folder / "work"),
            "home": Mirror(workspace.tmp, self._folder / "home", secrets),
        }
        self._lock = threading.Lock()
        self._saved: object = None
        self._rest_until = 0.0
        self._journal = storage.read_journal() if storage else []

    def restore(self) -> Json | None:
        """Put back the files of the last checkpoint, if there is one, and return its state."""
        with TemporaryDirectory(dir=self._folder.parent) as folder:
            if self._storage is None or self._storage.restore_checkpoint(Path(folder)) is None:
                return None
            saved = json.loads(Path(folder, _STATE).read_bytes())
            for name, mirror in self._mirrors.items():
                mirror.restore(Path(folder, name), saved[name])
        state: Json = saved["state"]
        return state

    @property
    def is_due(self) -> bool:
        return time.monotonic() > self._rest_until

    def save(self, state: Callable[[], Json]) -> str | None:
        """Return why nothing could be saved, if so. The earlier checkpoint stays then."""
        if self._storage is None:
            return None
        with self._lock:
            began = time.monotonic()
            try:
                self._save(self._storage, state())
            except (UnusableFiles, Unreachable, OSError) as error:
                return str(error)
            finally:
                now = time.monotonic()
                self._rest_until = now + max(_REST_SECONDS, _REST_FACTOR * (now - began))
        return None

    def _save(self, storage: Storage, state: Json) -> None:
        # Files that belong together, such as a database and its log, match once a pass finds no change.
        for _ in range(_PASSES):
            if not sum(mirror.update() for mirror in self._mirrors.values()):
                break
        text = json.dumps({"state": state} | {name: one.state() for name, one in self._mirrors.items()})
        if (saved := (text, [dict(one.digests) for one in self._mirrors.values()])) == self._saved:
            return
        (self._folder / _STATE).write_text(text)
        if not storage.save_checkpoint(self._folder, ["."]):
            raise UnusableFiles("the agent has written too many files")
        self._saved = saved

    def record(self, kind: str, entry: Json) -> None:
        if self._storage:
            self._storage.append_to_journal({kind: entry})

    def recorded(self, kind: str) -> list[Json]:
        """What earlier attempts gave to `record`."""
        return [entry[kind] for entry in self._journal if kind in entry]

    def tree(self, start: Mapping[str, File]) -> Contents:
        with self._lock:
            self._mirrors["work"].update()
            return self._mirrors["work"].applied_to(start)

    def tree_digest(self) -> str | None:
        """A value that changes whenever the agent changes its tree, or `None` if that cannot be read."""
        with self._lock:
            try:
                (work := self._mirrors["work"]).update()
            except (UnusableFiles, OSError):
                return None
            files = {name: entry for name, entry in work.digests.items() if not name.startswith(".git/")}
            return digest(encode([files, work.state()["deleted"]]))
