"""A bundle's zip file, read within limits. It comes from someone else, so nothing in it is trusted."""

import io
from collections.abc import Iterator
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

from trialfleet_core.errors import BadInput, Corrupt
from trialfleet_workers.artifacts.store import pieces_of

FORMAT = 1
MANIFEST, RECEIPTS, RESULTS, ATTEMPTS = "bundle.json", "receipts.jsonl", "results.jsonl", "attempts.jsonl"
PAYLOADS, ARTIFACTS = "payloads/", "artifacts/"

MAX_BYTES = 16 * 2**30
MAX_MEMBER_BYTES = 2**30
MAX_INFLATED_BYTES = 2 * 2**20
"""Larger members are not compressed, so a small file can never inflate to fill the RAM."""
MAX_DIRECTORY_BYTES = 128 * 2**20


class _LimitedFile(io.BufferedReader):
    """Limits the size of the list of members, which zipfile reads in one call before it can be checked."""

    listing = True

    def read(self, size: int | None = -1) -> bytes:
        if self.listing and (size or 0) > MAX_DIRECTORY_BYTES:
            raise BadInput(f"a bundle's list of members is limited to {MAX_DIRECTORY_BYTES >> 20} MB")
        return super().read(size)


class Archive:
    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise BadInput("no such file; `trialfleet export RUN --bundle -o FILE` writes a bundle")
        if (size := path.stat().st_size) > MAX_BYTES:
            raise BadInput(f"a bundle is limited to {MAX_BYTES >> 30} GB")
        self._file = _LimitedFile(io.FileIO(path))
        try:
            self._zip = self._open_zip()
            self._check(size)
        except BaseException:
            self.close()
            raise
        self.names = frozenset(self._zip.namelist())

    def close(self) -> None:
        self._file.close()

    def read(self, name: str) -> bytes:
        if name not in self.names:
            raise Corrupt(f"is not a complete bundle: it lacks {name}")
        try:
            with self._zip.open(name) as member:  # giving `read` a size limits how much is inflated
                return member.read(self._zip.getinfo(name).file_size + 1)
        except Exception as error:  # damage can surface in zipfile, zlib or struct
            raise Corrupt(f"is damaged: {name} cannot be unpacked ({error!s:.100})") from None

    def pieces(self, name: str) -> Iterator[bytes]:
        try:
            with self._zip.open(name) as member:
                yield from pieces_of(member)
        except Exception as error:
            raise Corrupt(f"cannot be unpacked ({error!s:.100})") from None

    def _open_zip(self) -> ZipFile:
        try:
            return ZipFile(self._file)
        except BadInput:
            raise
        except Exception:
            raise Corrupt(
                "is not a bundle, or is damaged or cut short: it is not a complete zip file"
            ) from None
        finally:
            self._file.listing = False

    def _check(self, size: int) -> None:
        members = self._zip.infolist()
        for member in members:
            most = {ZIP_STORED: MAX_MEMBER_BYTES, ZIP_DEFLATED: MAX_INFLATED_BYTES}.get(member.compress_type)
            if most is None:
                raise Corrupt(f"is damaged: {member.filename:.100} is neither stored nor deflated")
            streamed = member.filename.startswith(ARTIFACTS) and member.compress_type == ZIP_STORED
            if member.file_size > most and not streamed:
                raise BadInput(
                    f"{member.filename:.100} has {member.file_size:,} bytes; a member of a bundle is limited "
                    f"to {MAX_MEMBER_BYTES >> 20} MB, and to {MAX_INFLATED_BYTES >> 20} MB if compressed"
                )
        if sum(member.file_size for member in members) > MAX_BYTES:
            raise BadInput(f"a bundle is limited to {MAX_BYTES >> 30} GB, both packed and unpacked")
        if sum(member.compress_size for member in members) > size:
            raise Corrupt("is damaged: its members overlap, or are larger than the file")
        if len({member.filename for member in members}) < len(members):
            raise Corrupt("is damaged: two of its members have the same name")
