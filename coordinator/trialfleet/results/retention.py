"""Removing the artifacts that `[artifacts] keep` does not cover, and checkpoints that nothing will resume.

The ledger says that a folder is removed before its files go, so a file that is missing without that was lost.
"""

import logging
import threading
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress

from trialfleet.ledger.artifact_folders import Folder, kept_folders, mark_removed, store_address
from trialfleet.ledger.fence import FencedWriter
from trialfleet.ledger.records import LedgerWrite, RunRow, State
from trialfleet.ledger.store import Ledger
from trialfleet.results.artifacts import EvaluationFiles, path_of, ranked_files
from trialfleet.results.history import History
from trialfleet_core.errors import TrialfleetError
from trialfleet_workers.artifacts.store import CHECKPOINTS, Store, is_folder, ledger_path, run_path, short

log = logging.getLogger("trialfleet.coordinator")

_REST_FACTOR = 10
"""Reading a run takes longer as it grows, so the wait between passes is this multiple of the last one."""
_GUIDANCE = ("reflect", "forecast", "allocate")


def uses_store(row: RunRow) -> bool:
    return "study_folder" in row.config


def open_store(ledger: Ledger, config: dict[str, object]) -> str:
    """Return a run's store. In a folder, make the ledger's part, by which workers tell that they share it."""
    if is_folder(address := store_address(ledger, config)):
        with suppress(TrialfleetError):  # a worker finds it missing, and pauses the run with the reason
            Store(address).make_folder(ledger_path(ledger.uuid))
    return address


def apply_retention(ledger: Ledger, run: str, level: int = logging.WARNING) -> list[Folder]:
    """Return the folders that were removed, and log any error. Any process may call it, at any time."""
    removed: list[Folder] = []
    try:
        if not uses_store((history := History(ledger, ledger.run(run))).row):
            return []
        removed = _surplus(ledger, history)
        if removed:
            ledger.db.write(lambda connection: mark_removed(connection, [folder.id for folder in removed]))
        for folder in removed:
            Store(folder.store).remove(path_of(ledger.uuid, folder))
        address = store_address(ledger, history.row.config)
        if history.row.state == State.FINISHED:
            sweep(ledger, run, address)
        else:
            _remove_used_checkpoints(Store(address), run_path(ledger.uuid, run), history.results)
    except TrialfleetError as error:
        log.log(level, "files that %s no longer needs were not removed: %s", run, error)
    return removed


def sweep(ledger: Ledger, run: str, address: str) -> None:
    """Remove all that a finished or deleted run has in a store, apart from the folders that are kept.

    That includes what a lost attempt stored, and what an interrupted removal left.
    """
    store, path = Store(address), run_path(ledger.uuid, run)
    if not (names := store.names(path)) or not (kept := {short(one.id) for one in kept_folders(ledger, run)}):
        return store.remove(path)
    for name in set(names) - kept:
        store.remove(f"{path}/{name}")
    return None


def _surplus(ledger: Ledger, history: History) -> list[Folder]:
    """Only runs of the same name inherit or reuse an evaluation, and each keeps its own best."""
    if _keep(history.row) is None:
        return []
    kept = _kept(history)
    surplus = {one.folder.id: one.folder for one in kept if one.folder}
    others = (History(ledger, row) for row in ledger.runs(history.row.name) if row.id != history.row.id)
    for folder in _wanted(history, kept):
        surplus.pop(folder, None)
    for other in others:
        for folder in _wanted(other, _kept(other)) if surplus else ():
            surplus.pop(folder, None)
    return list(surplus.values())


def _keep(row: RunRow) -> int | None:
    keep: int | None = row.config.get("artifacts", {}).get("keep")
    return keep


def _kept(history: History) -> list[EvaluationFiles]:
    return [one for one in ranked_files(history) if one.state == "kept"]


def _wanted(history: History, kept: list[EvaluationFiles]) -> Iterable[str]:
    """Any finalist may still become the best option, so each keeps the files of one evaluation."""
    yield from (one.artifacts.folder for one in kept[: _keep(history.row)])
    if history.row.state != State.FINISHED:
        finalists = {one.option.id for one in history.picks if one.phase == "confirm"}
        best_of = {one.evaluation.option.id: one.artifacts.folder for one in reversed(kept)}
        yield from (folder for option, folder in best_of.items() if option in finalists)


def _remove_used_checkpoints(store: Store, run: str, done: Collection[str]) -> None:
    for name in set(store.names(f"{run}/{CHECKPOINTS}")).intersection(map(short, done)):
        store.remove(f"{run}/{CHECKPOINTS}/{name}")


@contextmanager
def retention_while_driven(writer: FencedWriter) -> Iterator[None]:
    """Apply retention after each result, and once more when the block ends.

    It has its own thread, so that a slow store does not delay the run.
    """
    if not uses_store(writer.row):
        yield
        return
    due, closed = threading.Event(), threading.Event()

    def listen(changes: LedgerWrite) -> None:
        if changes.results and any(attempt.phase not in _GUIDANCE for attempt in changes.closed):
            due.set()

    def work() -> None:
        while not closed.is_set() and due.wait():
            due.clear()
            if closed.is_set():
                return
            began = time.thread_time()
            apply_retention(writer.ledger, writer.row.id)
            closed.wait(_REST_FACTOR * (time.thread_time() - began))

    writer.listeners.append(listen)
    (
        thread := threading.Thread(target=work, name=f"trialfleet-retention-{writer.row.id}", daemon=True)
    ).start()
    try:
        yield
    finally:
        closed.set()
        due.set()
    thread.join()
    apply_retention(writer.ledger, writer.row.id)
