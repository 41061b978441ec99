"""A worker's temporary folder. If the worker is killed, the next one to start removes it."""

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
    for marker in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/alive"):
        with suppress(Timeout, OSError):
            if marker.lstat().st_uid == os.getuid():
                with FileLock(marker.with_name("lock"), blocking=False):
                    _remove(marker.parent)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
    with FileLock(folder / "lock", thread_local=False):
        (folder / "alive").touch()  # other workers try the lock only once this file shows that it was taken
        try:
            yield folder
        finally:
            _remove(folder)


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():  # a program left something that it had made read-only
        subprocess.run(["chmod", "-R", "u+rwX", folder], capture_output=True, check=False)
        shutil.rmtree(folder, ignore_errors=True)
