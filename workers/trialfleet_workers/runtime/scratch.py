"""A worker's temporary folder, which does not stay behind even if the worker is killed."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

_PREFIX = "trialfleet-worker-"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Remove the folders of dead workers, and make one that is locked for as long as this one lives."""
    for left in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/alive"):
        with suppress(Timeout, OSError):
            if left.lstat().st_uid == os.getuid():
                with FileLock(left.with_name("lock"), blocking=False):
                    _remove(left.parent)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
    with FileLock(folder / "lock", thread_local=False):
        (folder / "alive").touch()  # only now may another worker test the lock
        try:
            yield folder
        finally:
            _remove(folder)


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():  # a program left something that it had made read-only
        subprocess.run(["chmod", "-R", "u+rwX", folder], capture_output=True, check=False)
        shutil.rmtree(folder, ignore_errors=True)
