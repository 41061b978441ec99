"""Writing a run's bundle."""

from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile, ZipInfo

from trialfleet.audit.bundle import archive
from trialfleet.audit.bundle.snapshot import Snapshot
from trialfleet.results.artifacts import ranked_files
from trialfleet.results.history import History
from trialfleet.results.text import size
from trialfleet_core.digests import Json, encode
from trialfleet_core.errors import BadInput


def write_bundle(history: History, path: Path, with_artifacts: bool = False) -> str:
    """Verify the run, write exactly what verifying read, and return its head. Sealed files are left out."""
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise BadInput(f"{path}: a bundle must be a regular file in a folder that exists")
    snapshot = Snapshot(history)
    kept = [one for one in ranked_files(history) if one.state == "kept"] if with_artifacts else []
    files = {file.digest: (one, file) for one in kept for file in one.files}
    if (total := sum(file.bytes for _, file in files.values())) > archive.MAX_BYTES:
        raise BadInput(
            f"the artifacts total {size(total)}, and a bundle is limited to {archive.MAX_BYTES >> 30} GB; "
            "leave them out, and send those that `trialfleet artifacts` fetches"
        )
    partial = path.with_name(f".{path.name}.partial")
    try:
        with ZipFile(partial, "w") as out:
            _write(out, history, snapshot)
            for digest, (one, file) in sorted(files.items()):
                with out.open(_member(archive.ARTIFACTS + digest), "w", force_zip64=True) as member:
                    member.writelines(one.read(file.name))
        with closing(archive.Archive(partial)):  # opening it checks the limits on a bundle's size
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return snapshot.head


def _write(out: ZipFile, history: History, snapshot: Snapshot) -> None:
    row = history.row
    manifest = {"format": archive.FORMAT, "run": row.id, "state": row.state, "head": snapshot.head}
    results = (
        {name: getattr(result, name) for name in ("key", "digest", "attempt", "source", "second_look")}
        | {"body": result.body.decode(), "after_seq": after}
        for result, after in snapshot.results(row.id)
    )
    _add(out, archive.MANIFEST, _lines([manifest | history.sealed_looks()]))
    _add(out, archive.RECEIPTS, _lines(receipt.to_json() for receipt in history.receipts))
    _add(out, archive.RESULTS, _lines(results))
    _add(out, archive.ATTEMPTS, _lines(attempt.to_row() for attempt in history.attempts))
    for digest, body in zip(snapshot.digests, history.payloads(snapshot.digests), strict=True):
        _add(out, archive.PAYLOADS + digest, body)


def _lines(records: Iterable[Json]) -> bytes:
    return b"".join(encode(record) + b"\n" for record in records)


def _add(out: ZipFile, name: str, body: bytes) -> None:
    out.writestr(_member(name), body, ZIP_DEFLATED if len(body) <= archive.MAX_INFLATED_BYTES else ZIP_STORED)


def _member(name: str) -> ZipInfo:
    """Members carry no date, so that the same run always gives the same bytes."""
    member = ZipInfo(name)
    member.external_attr = 0o644 << 16
    return member
