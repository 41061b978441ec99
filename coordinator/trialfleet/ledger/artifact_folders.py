"""The ledger's record of where each evaluation's artifacts are, and of which retention has removed."""

import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

from trialfleet.ledger.schema import artifact_folders
from trialfleet.ledger.store import Ledger, chunks
from trialfleet_core.digests import Json
from trialfleet_core.protocol.artifacts import Artifacts
from trialfleet_core.protocol.tasks import Result


@dataclass(frozen=True)
class Folder:
    id: str
    made_by: str
    """The run under whose name it is in the store. That run may have been deleted."""
    store: str
    bytes: int
    removed: bool = False


def artifacts_in(result: Result) -> Artifacts | None:
    if b'"artifacts":{' not in result.body or (listed := result.value.get("artifacts")) is None:
        return None
    return Artifacts.model_validate(listed)


def store_address(ledger: Ledger, config: Json) -> str:
    """The store of a run with this configuration. No folder is beside PostgreSQL, so it is by the study."""
    if given := config.get("artifacts", {}).get("store"):
        return str(given)
    if ledger.db.path:
        return str(ledger.db.path.parent / "artifacts")
    return str(Path(config.get("study_folder", "."), ".trialfleet", "artifacts").absolute())


def record_folders(ledger: Ledger, connection: sa.Connection, folders: Iterable[Folder]) -> None:
    if rows := [vars(folder) | {"store": _stored(ledger, folder.store)} for folder in folders]:
        connection.execute(ledger.db.insert_new(artifact_folders), rows)


def new_folders(run: str, results: Iterable[Result]) -> list[Folder]:
    """Those of results that the run's own workers have just reported."""
    made = (artifacts_in(result) for result in results if result.source is None)
    return [Folder(one.folder, run, one.store, one.bytes) for one in made if one and one.store]


def folders_with_ids(ledger: Ledger, ids: Collection[str]) -> dict[str, Folder]:
    queries = (
        sa.select(artifact_folders).where(artifact_folders.c.id.in_(some)) for some in chunks(list(ids))
    )
    return {row.id: read_folder(ledger, row) for query in queries for row in ledger.db.read(query)}


def kept_folders(ledger: Ledger, made_by: str) -> list[Folder]:
    query = sa.select(artifact_folders).where(
        artifact_folders.c.made_by == made_by, ~artifact_folders.c.removed
    )
    return [read_folder(ledger, row) for row in ledger.db.read(query)]


def kept_bytes(ledger: Ledger) -> dict[str, int]:
    """How much of the stores each run has filled."""
    if ledger.db.format < artifact_folders.info["since"]:
        return {}
    table = artifact_folders.c
    query = sa.select(table.made_by, sa.func.sum(table.bytes)).where(~table.removed).group_by(table.made_by)
    return {run: int(total) for run, total in ledger.db.read(query)}


def mark_removed(connection: sa.Connection, ids: Collection[str]) -> None:
    for some in chunks(sorted(ids)):
        connection.execute(
            sa.update(artifact_folders).where(artifact_folders.c.id.in_(some)).values(removed=True)
        )


def drop_folders(connection: sa.Connection, ids: Collection[str]) -> None:
    for some in chunks(sorted(ids)):
        connection.execute(sa.delete(artifact_folders).where(artifact_folders.c.id.in_(some)))


def read_folder(ledger: Ledger, row: Iterable[object]) -> Folder:
    values: Json = dict(zip(artifact_folders.c.keys(), row, strict=True))
    if ledger.db.path and "://" not in values["store"]:
        values["store"] = os.path.normpath(ledger.db.path.parent / values["store"])
    return Folder(**values)


def _stored(ledger: Ledger, store: str) -> str:
    """A folder in the same project as a SQLite ledger is relative to it, so that the project can be moved."""
    if ledger.db.path is None or "://" in store:
        return store
    home = ledger.db.path.parent
    project = home.parent if home.name == ".trialfleet" else home
    return os.path.relpath(store, home) if Path(store).is_relative_to(project) else store
