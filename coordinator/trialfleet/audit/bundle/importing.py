"""Importing a bundle into a ledger. Nothing of the bundle is run, and no store that it names is used."""

import json
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from pydantic import BaseModel, Field

from trialfleet.audit.artifacts import HoldsArtifacts, verify_artifacts
from trialfleet.audit.bundle.reader import RUN_ID, read_bundle
from trialfleet.audit.bundle.snapshot import Snapshot
from trialfleet.ledger.artifact_folders import Folder, folders_with_ids, record_folders, store_address
from trialfleet.ledger.importing import insert_run
from trialfleet.ledger.records import ACTIVE, IMPORTED, RunRow, State
from trialfleet.ledger.store import Ledger
from trialfleet.results.artifacts import path_of, ranked_files
from trialfleet.results.exports import evaluation_lines
from trialfleet.results.history import History
from trialfleet_core.digests import Json
from trialfleet_core.errors import BadInput, Corrupt
from trialfleet_workers.artifacts.store import Store


class _AttemptLine(BaseModel, strict=True, allow_inf_nan=False):
    """No receipt covers attempts, so `verify` does not show that they can be stored and shown."""

    number: int = Field(ge=0, lt=2**31)
    phase: str
    arm: str | None
    queue: str
    tasks: list[str]
    epoch: int = Field(ge=0, lt=2**31)
    after_seq: int = Field(ge=0, lt=2**31)
    sent_at: float
    host: str | None
    started_at: float | None
    ended_at: float | None
    models: dict[str, list[str]]


def import_bundle(location: str, path: Path, head: str | None = None) -> tuple[RunRow, bool]:
    """Verify a bundle and record its run. Return the run, and whether the ledger lacked any of it.

    The ledger at `location` is created if need be, but not for a bundle that is refused.
    """
    with read_bundle(path) as history:
        snapshot, run = Snapshot(history, head), history.row.id
        _check_form(history, snapshot)
        verify_artifacts(history)
        row = _row(history)
        with Ledger(location) as ledger:
            known = next((one for one in ledger.runs(row["name"]) if one.id == run), None)
            is_new = known is None or _continues(history, known, ledger)
            folders = list(_copied_artifacts(history, ledger, store_address(ledger, row["config"])))
            if is_new:
                insert_run(ledger, row, known, snapshot, snapshot.digests, folders)
            else:
                ledger.db.write(lambda connection: record_folders(ledger, connection, folders))
            return ledger.run(run), is_new or bool(folders)


def _check_form(history: History, snapshot: Snapshot) -> None:
    run = history.row.id
    if not RUN_ID.fullmatch(run) or history.plan.name != history.row.name:
        raise Corrupt(f"is labelled {run:.100}, which is not the id of its run")
    numbers = {_AttemptLine.model_validate(attempt.to_row()).number for attempt in history.attempts}
    if len(numbers) < len(history.attempts) or len(history.results) < len(snapshot.results(run)):
        raise Corrupt("is damaged: it has an attempt or a result twice")
    json.dumps([history.summary(), evaluation_lines(history)])


def _row(history: History) -> Json:
    """An unfinished run is paused, so that no coordinator takes it."""
    receipts, findings, state = history.receipts, history.findings, State(history.row.state)
    began, ended = (datetime.fromisoformat(receipt.at).timestamp() for receipt in (receipts[0], receipts[-1]))
    finished = state is State.FINISHED
    folder = {"study_folder": str(Path.cwd())} if history.plan.evaluator.traits.stores_files else {}
    return {
        "id": history.row.id,
        "name": history.row.name,
        "plan": receipts[0].input,
        "config": {"imported": True, **folder, **history.sealed_looks()},
        "state": State.PAUSED.value if state in ACTIVE else state.value,
        "reason": None if finished else IMPORTED,
        "created_at": began,
        "epoch": receipts[-1].epoch,
        "head": receipts[-1].hash,
        "seconds": max(ended - began, 0) if finished else 0,
        "evaluations": int(findings["evaluations"]),
        "planned": history.design.evaluations,
        "tested": finished and findings["verdict"]["result"] != "untested",
    }


def _continues(history: History, known: RunRow, ledger: Ledger) -> bool:
    """Whether the bundle goes on from an earlier import. Refuse one that is another record of the study."""
    if history.receipts[-1].hash in {receipt.hash for receipt in ledger.receipts(known.id)}:
        is_same = known.head == history.receipts[-1].hash and known.config.get("imported")
        return bool(is_same) and len(history.results) > len(ledger.results(known.id))
    if known.config.get("imported") and known.head in {receipt.hash for receipt in history.receipts}:
        return True
    raise BadInput(
        f"the ledger already has a run {known.id}, with another record; import the bundle into a ledger of "
        "its own with --ledger FILE, or delete that run first"
    )


def _copied_artifacts(history: History, ledger: Ledger, address: str) -> Iterator[Folder]:
    """Copy to the store the evaluations whose files the bundle holds, unless the ledger knows them."""
    source, every = history.source, [one.artifacts for one in ranked_files(history)]
    assert isinstance(source, HoldsArtifacts)
    known = folders_with_ids(ledger, [artifacts.folder for artifacts in every])
    for artifacts in every:
        contents = {file.digest: (source.artifact(file), file.bytes) for file in artifacts.files}
        if artifacts.folder not in known and all(pieces for pieces, _ in contents.values()):
            folder = Folder(artifacts.folder, history.row.id, address, artifacts.bytes)
            for digest, (pieces, size) in contents.items():
                Store(address).put(f"{path_of(ledger.uuid, folder)}/{digest}", pieces or (), size)
            yield folder
