"""An artifact store: a folder, or anything else that fsspec opens. Files pass through it in pieces.

Under its address it holds

    LEDGER/RUN/FOLDER/DIGEST                          the artifacts of one evaluation
    LEDGER/RUN/checkpoints/TASK/ATTEMPT/DIGEST        the files of a checkpoint
    LEDGER/RUN/checkpoints/TASK/ATTEMPT/NUMBER.json   their list, which is written after them
"""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from hashlib import sha256
from pathlib import Path
from typing import IO, Any

from trialfleet_core.errors import Corrupt, Unreachable
from trialfleet_core.protocol.artifacts import Artifact

PIECE_BYTES = 6 * 2**20
"""S3 takes no part of an upload under 5 MB."""
_MAX_PARTS = 9000  # S3's limit is 10,000
CHECKPOINTS = "checkpoints"
CREDENTIAL_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "FSSPEC_S3_KEY",
    "FSSPEC_S3_SECRET",
    "FSSPEC_S3_TOKEN",
    "AZURE_STORAGE_ACCOUNT_KEY",
    "AZURE_STORAGE_CONNECTION_STRING",
    "AZURE_STORAGE_SAS_TOKEN",
)
S3_MISSING = "S3 needs an optional package; install it with: pip install 'trialfleet[s3]'"


class Missing(Corrupt):
    """A file is not in the store."""


def is_folder(address: str) -> bool:
    return "://" not in address


def ledger_path(ledger: str) -> str:
    """Ledgers can share a store, since each has its own folder in it."""
    return ledger[:16]


def run_path(ledger: str, run: str) -> str:
    return f"{ledger_path(ledger)}/{run}"


def short(identifier: str) -> str:
    """The name in the store for a folder's id or a task's key."""
    return identifier[:24]


class Store:
    """Paths are relative to the address. Any method may raise `Unreachable`."""

    def __init__(self, address: str) -> None:
        self.address = address

    def put(self, path: str, pieces: Iterable[bytes], size: int) -> None:
        """Write a file durably. If this fails, a part of the file may be left."""
        with self._files(path) as (files, full):
            if "s3" not in files.protocol:  # there it would create a bucket whose name was mistyped
                files.makedirs(posixpath.dirname(full), exist_ok=True)
            with files.open(full, "wb", block_size=max(PIECE_BYTES, size // _MAX_PARTS)) as target:
                for piece in pieces:
                    target.write(piece)
                if is_folder(self.address):
                    target.flush()
                    os.fsync(target.fileno())

    def make_folder(self, path: str) -> None:
        with self._files(path) as (files, full):
            files.makedirs(full, exist_ok=True)

    def read(self, path: str) -> Iterator[bytes]:
        with self._files(path) as (files, full):
            try:
                with files.open(full, "rb", cache_type="none") as source:
                    yield from pieces_of(source)
            except FileNotFoundError:
                raise Missing(f"is missing from the store {self.address}") from None

    def names(self, path: str) -> list[str]:
        """What a folder holds, which is nothing if it does not exist."""
        with self._files(path) as (files, full), suppress(FileNotFoundError):
            return [posixpath.basename(name.rstrip("/")) for name in files.ls(full, detail=False)]
        return []

    def remove(self, path: str) -> None:
        """Remove a file or a whole folder, if it exists."""
        with self._files(path) as (files, full), suppress(FileNotFoundError):
            files.rm(full, recursive=True)

    @cached_property
    def _opened(self) -> tuple[Any, str]:
        import fsspec

        if is_folder(self.address):
            return fsspec.filesystem("file"), self.address
        files, root = fsspec.url_to_fs(self.address)
        return files, root

    @contextmanager
    def _files(self, path: str) -> Iterator[tuple[Any, str]]:
        try:
            files, root = self._opened
            files.invalidate_cache()  # other processes write to the store too
            yield files, f"{root.rstrip('/')}/{path}"
        except Corrupt:
            raise
        except Exception as error:  # each of fsspec's back ends raises its own library's errors
            raise Unreachable(f"cannot use the artifact store {self.address}: {self._cause(error)}") from None

    def _cause(self, error: Exception) -> str:
        if isinstance(error, ImportError) and self.address.startswith("s3"):
            return S3_MISSING
        cause = re.sub(r"://[^/\s]*@", "://***@", str(error) or type(error).__name__)
        for secret in filter(None, map(os.environ.get, CREDENTIAL_VARIABLES)):
            cause = cause.replace(secret, "***")
        return cause


def pieces_of(file: IO[bytes]) -> Iterator[bytes]:
    return iter(partial(file.read, PIECE_BYTES), b"")


def checked(pieces: Iterable[bytes], artifact: Artifact) -> Iterator[bytes]:
    """Raise `Corrupt` before the last piece unless the pieces are the artifact, so no reader gets all."""
    hashed, size, last = sha256(), 0, b""
    for piece in pieces:
        if (size := size + len(piece)) > artifact.bytes:
            break
        hashed.update(piece)
        if last:
            yield last
        last = piece
    if size != artifact.bytes or hashed.hexdigest() != artifact.digest:
        raise Corrupt("has been altered: its contents do not match its digest")
    yield last


def write_file(folder: Path, artifact: Artifact, pieces: Iterable[bytes]) -> Path:
    """Write an artifact under its name. The file appears only if all the pieces come."""
    path = folder / artifact.name
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        with open(
            unfinished, "xb", opener=partial(os.open, mode=0o777 if artifact.executable else 0o666)
        ) as out:
            out.writelines(pieces)
        return unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
