"""Taking a sheet. The CLI, the Python API and the dashboard share this."""

from trialfleet.lab.changes import NEEDS_ASYNC, SheetChanges, Told
from trialfleet.lab.measurements import ManualRun, current_run
from trialfleet.lab.sheets import FilledSheet, SheetSource, read_sheet
from trialfleet.ledger.records import State
from trialfleet.ledger.store import Ledger
from trialfleet_core.errors import BadInput, TrialfleetError

__all__ = ["Told", "tell"]


def tell(
    ledger: Ledger,
    run: str,
    sheet: SheetSource,
    *,
    correct: bool = False,
    name: str = "sheet",
    sheet_name: str | None = None,
    **reading: object,
) -> Told:
    """Submit what is new in a sheet, and queue the run for a coordinator. On `BadInput`, nothing is taken.

    If the study has changed since `run`, the run that inherited its rows takes the sheet. `name` stands for
    the sheet in messages if it is no file, and `reading` has the other keys of a `TableFile`.
    """
    manual_run, notices = ManualRun(ledger, current_run(ledger, run)), list[str]()
    if (given := ledger.run(run).id) != manual_run.row.id:
        notices.append(f"{manual_run.row.id} has taken over the rows of {given}, so the sheet was told to it")
    try:
        filled = read_sheet(sheet, manual_run.columns, notices, name, sheet=sheet_name, **reading)
        told = submit(ledger, manual_run, filled, correct)
    except BadInput as error:
        raise BadInput(f"{error}. Nothing was recorded.") from None
    told.notices[:0] = notices
    return told


def submit(ledger: Ledger, manual_run: ManualRun, sheet: FilledSheet, correct: bool = False) -> Told:
    run, found = manual_run.row, SheetChanges(manual_run, sheet, correct)
    if not found.changes:
        return found.told
    if run.state in (State.CANCELLED, State.FAILED):
        raise BadInput(f"{run.id} is {run.state}; `trialfleet resume {run.id}` lets it take results again")
    if run.config.get("imported"):
        raise BadInput(
            f"{run.id} was imported from a bundle; to give it results, first run its study file, with a "
            "change if it is finished"
        )
    if not manual_run.takes_amendments:
        if not ledger.ask(run.id, "tell", {"results": {one.key: one.outcome for one in found.changes}}):
            raise BadInput(f"{run.id} is finished. Telling a finished run {NEEDS_ASYNC}")
    elif any(receipt.phase == "sample" for receipt in manual_run.history.receipts):
        ledger.ask(run.id, "sheet", {"rows": [one.to_json() for one in found.changes]})
    else:
        raise BadInput(f"{run.id} has not started yet; tell it once `trialfleet ask {run.id}` gives rows")
    try:
        SheetChanges(ManualRun(ledger, run.id), sheet)
    except BadInput as error:
        raise TrialfleetError(
            f"{error}. Another `tell` gave that result just now; the other rows were recorded"
        ) from None
    return found.told
