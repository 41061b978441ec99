"""Deleting runs, and giving back the space that they took."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from trialfleet.ledger.artifact_folders import Folder, drop_folders, store_address
from trialfleet.ledger.deletion import delete_rows, require_halted
from trialfleet.ledger.records import RunRow
from trialfleet.ledger.store import Ledger
from trialfleet.results.artifacts import path_of
from trialfleet.results.history import History
from trialfleet.results.retention import apply_retention, sweep, uses_store
from trialfleet_core.designs.async_evolve.candidates import as_experiment
from trialfleet_core.designs.evolve.candidates import candidates_in
from trialfleet_core.digests import Json
from trialfleet_core.errors import Unreachable
from trialfleet_workers.artifacts.store import Store


@dataclass
class Freed:
    shared_bytes: int
    """What stays in the ledger and the stores, because other runs need it."""
    ledger_bytes: int | None = None
    """By how much a SQLite file has shrunk."""
    artifact_bytes: int = 0
    warnings: list[str] = field(default_factory=list)


def remembered(history: History) -> list[Json]:
    """What `[memory] runs` takes from a run, and so what deleting the run must leave."""
    if not history.plan.evolve:
        return [one.to_json() for one in history.observations()]
    decided = (one for one in candidates_in(history.picks) if one.decision)
    return [as_experiment(one, history.row.id) for one in decided]


def delete_runs(ledger: Ledger, rows: Sequence[RunRow]) -> Freed:
    """Delete all the runs or none. Files go after that, and any that cannot are tried again the next time."""
    for row in rows:
        require_halted(row.id, row.state)
    ids = {row.id for row in rows}
    named = {run for row in ledger.runs() if row.id not in ids for run in row.config.get("remembers", ())}
    left = {row.id: remembered(History(ledger, row)) for row in rows if row.id in named}
    size = ledger.db.file_bytes()
    deleted = delete_rows(ledger, rows, left)
    freed = Freed(deleted.shared_payload_bytes + deleted.shared_artifact_bytes)
    places = {(folder.store, folder.made_by): list[Folder]() for folder in deleted.unneeded}
    places |= {(store_address(ledger, row.config), row.id): [] for row in rows if uses_store(row)}
    for folder in deleted.unneeded:
        places[folder.store, folder.made_by].append(folder)
    for (address, run), folders in places.items():
        try:
            _remove_files(ledger, address, run, folders)
            freed.artifact_bytes += sum(folder.bytes for folder in folders if not folder.removed)
        except Unreachable as error:
            again = "; the next `delete` tries again" * bool(folders)
            freed.warnings.append(f"files of {run} were not removed: {error}{again}")
    surplus = _remove_surplus(ledger, {row.name for row in rows})
    freed.artifact_bytes += surplus
    freed.shared_bytes = max(freed.shared_bytes - surplus, 0)
    try:
        ledger.db.reclaim_space()
    except Unreachable as error:
        freed.warnings.append(
            f"the ledger was not compacted, but later runs will reuse its free space: {error}"
        )
    if size is not None:
        freed.ledger_bytes = max(size - (ledger.db.file_bytes() or 0), 0)
    return freed


def _remove_surplus(ledger: Ledger, names: Iterable[str]) -> int:
    """Remove inherited files that were among the best only of a deleted run, and return their size."""
    limited = (
        row for name in names for row in ledger.runs(name) if row.config.get("artifacts", {}).get("keep")
    )
    return sum(folder.bytes for row in limited for folder in apply_retention(ledger, row.id))


def _remove_files(ledger: Ledger, address: str, run: str, folders: Sequence[Folder]) -> None:
    if ledger.has_run(run):  # it has been run again since
        for folder in folders:
            Store(address).remove(path_of(ledger.uuid, folder))
    else:
        sweep(ledger, run, address)
    ledger.db.write(partial(drop_folders, ids=[folder.id for folder in folders]))
