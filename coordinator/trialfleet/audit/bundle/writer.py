"""Writing a run's bundle."""

from collections.abc import Collection, Iterable
from contextlib import closing
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile, ZipInfo

from trialfleet.audit import verification
from trialfleet.audit.bundle import archive
from trialfleet.ledger.records import Attempt
from trialfleet.results.history import History
from trialfleet_core.digests import Json, encode
from trialfleet_core.errors import BadInput
from trialfleet_core.protocol.receipts import Receipt
from trialfleet_core.protocol.tasks import Result


def write_bundle(history: History, path: Path) -> str:
    """Verify the run, write exactly what verifying read, and return its head. Sealed files are left out."""
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise BadInput(f"{path}: a bundle must be a regular file in a folder that exists")
    snapshot = _Snapshot(history)
    head = verification.verify(History(snapshot, history.row), sealed=False).head
    partial = path.with_name(f".{path.name}.partial")
    try:
        with ZipFile(partial, "w") as out:
            _write(out, history, snapshot, head)
        with closing(archive.Archive(partial)):  # opening it checks the limits on a bundle's size
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return head


def _write(out: ZipFile, history: History, snapshot: "_Snapshot", head: str) -> None:
    row = history.row
    manifest = {"format": archive.FORMAT, "run": row.id, "state": row.state, "head": head}
    results = (
        {name: getattr(result, name) for name in ("key", "digest", "attempt", "source", "second_look")}
        | {"body": result.body.decode(), "after_seq": after}
        for result, after in snapshot.results(row.id)
    )
    _add(out, archive.MANIFEST, _lines([manifest]))
    _add(out, archive.RECEIPTS, _lines(receipt.to_json() for receipt in history.receipts))
    _add(out, archive.RESULTS, _lines(results))
    _add(out, archive.ATTEMPTS, _lines(attempt.to_row() for attempt in history.attempts))
    digests = sorted(snapshot.read)
    for digest, body in zip(digests, history.payloads(digests), strict=True):
        _add(out, archive.PAYLOADS + digest, body)


def _lines(records: Iterable[Json]) -> bytes:
    return b"".join(encode(record) + b"\n" for record in records)


def _add(out: ZipFile, name: str, body: bytes) -> None:
    """Members carry no date, so that the same run always gives the same bytes."""
    member = ZipInfo(name)
    member.external_attr = 0o644 << 16
    out.writestr(member, body, ZIP_DEFLATED if len(body) <= archive.MAX_INFLATED_BYTES else ZIP_STORED)


class _Snapshot:
    """A consistent view of a run that may still be running. It records which payloads are read."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._receipts = history.receipts  # read first, so every result that they refer to is read below
        self._results = history.source.results(history.row.id)
        self.read: set[str] = set()

    def receipts(self, run: str, last: bool = False) -> list[Receipt]:
        return self._receipts[-1:] if last else self._receipts

    def payloads(self, digests: Collection[str]) -> dict[str, bytes]:
        self.read.update(digests)
        return self._history.source.payloads(digests)

    def results(self, run: str) -> list[tuple[Result, int]]:
        return self._results

    def attempts(self, run: str) -> list[Attempt]:
        return self._history.attempts

    def reused(self, run: str) -> dict[str, int]:
        return self._history.source.reused(run)
