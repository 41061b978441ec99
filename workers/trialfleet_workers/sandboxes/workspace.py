"""The private folders of one run of a program."""

import os
import shutil
import stat
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from trialfleet_core.errors import Fault, FaultKind
from trialfleet_core.study.pinned import MAX_FILE_BYTES, MAX_FILES, MAX_TOTAL_BYTES


@dataclass(frozen=True)
class File:
    data: bytes
    executable: bool = False


@dataclass(frozen=True)
class Contents:
    """What a work folder holds, by relative path. Links are reported and never followed."""

    files: dict[str, File] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
    special: list[str] = field(default_factory=list)
    """Pipes, sockets and devices, which are never opened."""


class UnusableFiles(Exception):
    """A program left too many files, or one that is too large, unreadable or not allowed."""


@dataclass(frozen=True)
class Workspace:
    """A confined program sees `work` and `tmp`, but never `root`, which only the worker's user can enter."""

    root: Path

    @property
    def work(self) -> Path:
        return self.root / "work"

    @property
    def tmp(self) -> Path:
        return self.root / "tmp"

    @property
    def input(self) -> Path:
        """The file that a built-in sandbox gives the program as its standard input."""
        return self.root / "input"

    def write(self, name: str, file: File) -> None:
        """Add a file, before the program has run."""
        if {"", ".", ".."} & set(name.split("/")) or "\0" in name:
            raise Fault(f"the pinned path {name!r:.200} is not inside the work folder", FaultKind.FATAL)
        path = self.work / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(file.data)
            path.chmod(0o755 if file.executable else 0o644)
        except OSError as error:
            raise Fault(f"cannot write {name} under {self.root.parent}: {error.strerror}") from None

    def link(self, name: str, target: str) -> None:
        """Put a symbolic link in the place of whatever has this name, once all files have been written."""
        path = self.work / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.is_dir():
                shutil.rmtree(path)
            path.unlink(missing_ok=True)
            path.symlink_to(target)
        except OSError as error:
            raise Fault(f"cannot link {name} under {self.root.parent}: {error.strerror}") from None

    def give_to(self, user: int) -> None:
        for parent, _, names in (*os.walk(self.tmp), *os.walk(self.work)):
            for name in (".", *names):
                os.chown(os.path.join(parent, name), user, user, follow_symlinks=False)

    def read_back(self, skip: Callable[[str, bool], bool] = lambda name, is_folder: False) -> Contents:
        """Read what the program left in `work`. Call this only after it has ended, so nothing changes.

        What `skip` accepts is not read, and counts towards no limit.
        """
        contents, total = Contents(), 0
        try:
            for count, (path, status) in enumerate(self._entries(skip)):
                name = path.relative_to(self.work).as_posix()
                total += status.st_size
                if count > 2 * MAX_FILES or status.st_size > MAX_FILE_BYTES or total > MAX_TOTAL_BYTES:
                    raise UnusableFiles(
                        "the work folder holds more files, or larger ones, than can be pinned"
                    )
                if stat.S_ISLNK(status.st_mode):
                    contents.links[name] = os.readlink(path)
                elif stat.S_ISREG(status.st_mode):
                    _make_readable(path, status)
                    contents.files[name] = File(path.read_bytes(), bool(status.st_mode & stat.S_IXUSR))
                elif not stat.S_ISDIR(status.st_mode):
                    contents.special.append(name)
        except OSError as error:
            raise UnusableFiles(f"the work folder cannot be read: {error.strerror}") from None
        return contents

    def _entries(self, skip: Callable[[str, bool], bool]) -> Iterator[tuple[Path, os.stat_result]]:
        pending = [self.work]
        while pending:
            status = (path := pending.pop()).lstat()
            if path != self.work and skip(
                path.relative_to(self.work).as_posix(), stat.S_ISDIR(status.st_mode)
            ):
                continue
            yield path, status
            if stat.S_ISDIR(status.st_mode):
                path.chmod(0o700)
                pending += sorted(path.iterdir(), reverse=True)


def _make_readable(path: Path, status: os.stat_result) -> None:
    if not status.st_mode & stat.S_IRUSR:
        path.chmod(status.st_mode | stat.S_IRUSR)


@contextmanager
def workspace_in(scratch: Path) -> Iterator[Workspace]:
    try:
        scratch.mkdir(parents=True, exist_ok=True)
        workspace = Workspace(Path(tempfile.mkdtemp(prefix="program-", dir=scratch.resolve())))
        workspace.work.mkdir()
        workspace.work.chmod(0o755)  # A sandbox that has dropped root must get in, whatever the umask.
        workspace.tmp.mkdir()
    except OSError as error:
        raise Fault(f"cannot make a folder in {scratch}: {error.strerror}") from None
    try:
        yield workspace
    finally:
        _remove(workspace.root)


def _remove(root: Path) -> None:
    try:
        shutil.rmtree(root)
    except (OSError, RecursionError):  # The program made a folder unreadable, or nested very deeply.
        for command in (["chmod", "-R", "u+rwx"], ["rm", "-rf"]):
            subprocess.run([*command, root], stderr=subprocess.DEVNULL)


@contextmanager
def socket_path() -> Iterator[Path]:
    """A path for a Unix socket, in a private folder and short enough for a socket address."""
    with tempfile.TemporaryDirectory(prefix="trialfleet-", dir="/tmp") as folder:
        yield Path(folder, "socket")


@contextmanager
def scratch_workspace() -> Iterator[Workspace]:
    """A temporary workspace for a program that is not part of a task, such as an image pull."""
    with workspace_in(Path(tempfile.gettempdir())) as workspace:
        yield workspace
