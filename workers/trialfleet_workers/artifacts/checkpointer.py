"""Saving a running program's checkpoint after its steps, and never while it is half written.

A program may write its checkpoint before or after it prints a step, in place or by renaming, and it does not
wait for us. So the files are copied only if

- no process has any of them open for writing, which a Linux lease shows;
- they have been unchanged for longer than the program took between writing one and the next;

and the copy counts only if the program lives on, because a program that is killed closes its files too.
"""

import fcntl
import logging
import os
import shutil
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO, Self

from trialfleet_core.digests import Json
from trialfleet_core.errors import Unreachable
from trialfleet_core.study.pinned import MAX_FILES
from trialfleet_workers.artifacts.output_folder import Found, OutputFolder, Version
from trialfleet_workers.artifacts.storage import Storage
from trialfleet_workers.platforms import uses_linux_calls

log = logging.getLogger("trialfleet.worker")

_POLL_SECONDS = 0.02
LONG_QUIET_SECONDS = 2
"""How long files must be unchanged if nothing else shows that the program has finished writing them."""
_SURVIVE_SECONDS = (0.3, 1.5)
"""How long the program must live on, unless it prints another step, if it wrote the files before its step
and if it wrote them after. A sandbox takes a moment to report that its program has died."""
_FLUSH_SECONDS = 10
"""How long a worker that must leave waits for the program to finish writing its checkpoint."""
_MAX_HELD = 256
"""How many files are held open together. Any others are opened one at a time."""


class _Busy(Exception):
    """The program is writing its checkpoint."""


class Checkpointer:
    """Saves in a thread of its own until the `with` block ends, which must be as soon as the program has."""

    def __init__(
        self,
        storage: Storage,
        folder: Path,
        patterns: Sequence[str],
        scratch: Path,
        state: Callable[[], Json],
        stop: threading.Event,
    ) -> None:
        """`state` is called from that thread, and gives what the next attempt gets beside the files."""
        self._error: str | None = None
        """Why the last try saved nothing, if the cause was not the program's."""
        self._storage, self._output, self._patterns = (
            storage,
            OutputFolder(folder, storage.max_bytes),
            patterns,
        )
        self._scratch, self._state, self._stop = scratch, state, stop
        self._steps = 0
        self._step_times: deque[float] = deque([time.time()], maxlen=3)
        """When the program started, and then when its last steps came."""
        self._ended = self._flushing = False
        self._changed = threading.Condition()
        self._saved = self._find().files
        self._thread = threading.Thread(
            target=self._save_after_steps, name="trialfleet-checkpoint", daemon=True
        )

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._ended = True
            self._changed.notify_all()
        self._thread.join()

    def step(self) -> None:
        with self._changed:
            self._steps += 1
            self._step_times.append(time.time())
            self._changed.notify_all()

    def flush(self) -> None:
        """Wait until the newest whole files are saved, even if no step has come since they were written."""
        if not (files := self._find().files):
            return
        with self._changed:
            self._flushing = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._ended or self._is_saved(files), _FLUSH_SECONDS)

    def _is_saved(self, files: Mapping[str, Version]) -> bool:
        """Whether these files, or newer ones, are in the store."""
        newest = max((version.modified_ns for version in self._saved.values()), default=0)
        return newest >= max(version.modified_ns for version in files.values())

    def problem(self) -> str | None:
        """A cause that the user can remove, if there is one."""
        if (found := self._find()).left_out:
            return found.left_out[0]
        return self._error if self._saved or found.files else f'no file matches "{self._patterns[0]}"'

    def _find(self) -> Found:
        return self._output.find(self._patterns, MAX_FILES)

    def _wait(self, seconds: float | None, steps: int | None = None) -> bool:
        """Wait for this long, or until there are more than `steps`. Return whether the program still runs."""
        with self._changed:
            self._changed.wait_for(
                lambda: self._ended or (steps is not None and self._steps > steps), seconds
            )
            return not (self._ended or self._stop.is_set())

    def _await_turn(self, saved_at: int) -> bool:
        """A program that reports no steps has its files saved whenever they have changed and then rested."""
        with self._changed:
            self._changed.wait_for(
                lambda: self._ended or self._flushing or self._steps > saved_at,
                None if self._steps else LONG_QUIET_SECONDS,
            )
        return self._wait(0)

    def _save_after_steps(self) -> None:
        saved_at = 0
        while self._await_turn(saved_at):
            began, steps = time.monotonic(), self._steps
            try:
                saved_at, self._error = self._save(), None
            except _Busy:
                # The files may never change again, so the wait grows with the time since the last step.
                idle = (time.time() - self._step_times[-1]) / 10
                self._wait(min(max(_POLL_SECONDS, idle, time.monotonic() - began), 5), steps)
            except (Unreachable, OSError) as error:
                if self._error is None:
                    log.warning("a checkpoint was not saved: %s", error)
                saved_at, self._error, self._flushing = steps, str(error), False

    def _save(self) -> int:
        """Return the number of steps that the checkpoint covers."""
        found = self._find()
        if found.over_limit or not found.files or found.files == self._saved:
            raise _Busy
        written = [version.modified_ns / 1e9 for version in found.files.values()]
        quiet_seconds = abs(time.time() - max(written))
        if quiet_seconds < self._quiet_needed(written, complete=not found.unmatched):
            raise _Busy
        with TemporaryDirectory(prefix="checkpoint-", dir=self._scratch) as staging:
            with self._held(dict(islice(found.files.items(), _MAX_HELD)), quiet_seconds) as held:
                steps, state, began = self._steps, self._state(), time.monotonic()
                deadline = began + _SURVIVE_SECONDS[max(written) > self._step_times[-1]]
                if self._find().files != found.files or not self._wait(0):
                    raise _Busy
                for name, version in found.files.items():
                    with self._held({} if name in held else {name: version}, quiet_seconds) as own:
                        _copy(held.get(name) or own[name], Path(staging, name))
            copy_seconds = time.monotonic() - began
            alive = self._wait(deadline - time.monotonic(), steps) or self._steps > steps
            if alive and self._storage.save_checkpoint(Path(staging), ["."], state):
                with self._changed:
                    self._saved = found.files
                    self._changed.notify_all()
        self._wait(max(4 * copy_seconds, _POLL_SECONDS))  # a lease makes a program that writes wait
        return steps

    def _quiet_needed(self, written: Sequence[float], complete: bool) -> float:
        """Between two files of one checkpoint, the newer is a whole step later than the other's old version.

        The program goes on to the other much sooner than that, so that state is never quiet for long enough.
        Files that were not written in the last two steps are not part of every checkpoint.
        """
        with self._changed:
            since = self._step_times[-3] if self._steps >= 3 else 0
        if not self._steps or not (complete or since):
            return LONG_QUIET_SECONDS
        spread = max(written) - min((when for when in written if when > since), default=max(written))
        return min(max(spread, _POLL_SECONDS / 2), LONG_QUIET_SECONDS)

    @contextmanager
    def _held(self, files: Mapping[str, Version], quiet_seconds: float) -> Iterator[dict[str, BinaryIO]]:
        """Open files that nobody is writing, and raise `_Busy` unless they stay so until the block ends."""
        with ExitStack() as stack:
            try:
                held = {name: stack.enter_context(self._output.open(name)) for name in files}
            except (FileNotFoundError, BlockingIOError):
                raise _Busy from None
            leased = [stack.enter_context(_read_lease(file)) for file in held.values()]
            if not all(leased) and quiet_seconds < LONG_QUIET_SECONDS:
                raise _Busy
            yield held
            if any(Version.of(os.fstat(file.fileno())) != files[name] for name, file in held.items()):
                raise _Busy


@contextmanager
def _read_lease(file: BinaryIO) -> Iterator[bool]:
    """Yield whether the system gives leases. While one is held, opening the file to write to it waits."""
    leased = False
    if uses_linux_calls():
        with suppress(OSError):  # such as on a network file system
            # The kernel signals that a writer waits. Its default signal, SIGIO, would end this process.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            try:
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            except BlockingIOError:
                raise _Busy from None
            leased = True
    try:
        yield leased
    finally:
        if leased:
            with suppress(OSError):  # the kernel ends a lease that keeps a writer waiting for too long
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)


def _copy(source: BinaryIO, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as target:
        shutil.copyfileobj(source, target, 2**20)
    path.chmod(0o600 | os.fstat(source.fileno()).st_mode & 0o100)
