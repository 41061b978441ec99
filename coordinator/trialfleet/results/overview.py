"""A short description of each run, cheap enough to list many."""

import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from trialfleet.ledger.artifact_folders import kept_bytes
from trialfleet.ledger.records import RunRow, State
from trialfleet.ledger.references import References
from trialfleet.ledger.store import Ledger
from trialfleet_core.digests import Json
from trialfleet_core.errors import Corrupt
from trialfleet_core.protocol.plan import Plan

_FIELDS = ("name", "state", "evaluations", "planned", "owner")


def run_overviews(ledger: Ledger, rows: Sequence[RunRow]) -> list[Json]:
    """The runs of `status --json`."""
    artifacts = _artifact_bytes(ledger)
    return [
        {
            "run": row.id,
            **{name: getattr(row, name) for name in _FIELDS},
            "reason": _continuation(ledger, row) or row.reason,
            "waiting": row.held_up,
            "created": row.created_at,
            "best": _best(ledger, row),
            "bytes": _ledger_bytes(ledger, row) + artifacts[row.id],
            "artifact_bytes": artifacts[row.id],
        }
        for row in rows
    ]


def _artifact_bytes(ledger: Ledger) -> Counter[str]:
    """Files that a deleted run made, and that are still needed, count for the newest run of its study."""
    sizes: Counter[str] = Counter()
    every = ledger.runs() if (by_maker := kept_bytes(ledger)) else []
    ids, newest = {row.id for row in every}, {row.name: row.id for row in every}
    for run, size in by_maker.items():
        sizes[run if run in ids else newest.get(run.rpartition("-")[0], run)] += size
    return sizes


def _continuation(ledger: Ledger, row: RunRow) -> str | None:
    """Once a paused run's outcomes have been inherited, the advice in its own reason is out of date."""
    if row.state != State.PAUSED:
        return None
    runs = ledger.runs_by_last_run(row.name)
    for later in runs[[one.id for one in runs].index(row.id) + 1 :][:1]:
        with suppress(LookupError, ValueError):
            inheritance = _plan(ledger, later).inheritance
            if inheritance and inheritance.after == row.id:
                return f"the study has changed, and goes on as {later.id}"
    return None


def _best(ledger: Ledger, row: RunRow) -> Json | None:
    """The best value of the first metric, by name. One damaged run must not hide the list of all."""
    if row.state != State.FINISHED and row.progress and "best" in row.progress:
        best: Json | None = row.progress["best"]
        return best
    with suppress(Corrupt, LookupError, ValueError):
        best, name = _findings(ledger, row)["best"], _plan(ledger, row).metrics[0].name
        return best and {name: best["metrics"][name]}
    return None


def _plan(ledger: Ledger, row: RunRow) -> Plan:
    return Plan.decode(ledger.payloads([row.plan])[row.plan])


def _findings(ledger: Ledger, row: RunRow) -> Json:
    """A finished run's are recorded, so listing it needs neither its design nor NumPy, which load slowly."""
    if row.state != State.FINISHED:
        from trialfleet.results.history import History

        return History(ledger, row).findings
    output = ledger.receipts(row.id, last=True)[0].output
    return dict(json.loads(ledger.payloads([output])[output]))


def _ledger_bytes(ledger: Ledger, row: RunRow) -> int:
    """A payload that several runs share counts for each of them."""
    if row.bytes is not None:
        return row.bytes
    references = References()  # a release before format 0003 began the run, and kept no count
    references.add_run(ledger.db, row.id)
    return sum(references.payload_bytes.values()) + references.row_bytes
