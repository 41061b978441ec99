"""What one long search costs: CPU, ledger, and the time to resume it. Runs are embedded, on SQLite."""

import sqlite3
from contextlib import closing
from pathlib import Path

from benchmarks.overhead.rig import PEERS, ROOT, Cost, Rig, ranges_study, show, table_study, timed

from support.desk import Desk


def _design(kind: str, evaluations: int, batch: int = 1) -> dict[str, object]:
    """One arm, which makes `batch` picks from each forecast."""
    if kind == "async":
        return {"kind": "async", "evaluations": evaluations, "parallel": batch, "controls": 0}
    return {"sample": batch, "batch": batch, "rounds": evaluations // batch - 1, "arms": ["memory"]}


def _kilobytes(path: Path) -> float:
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    return path.stat().st_size / 1000


def _ledger_kilobytes(desk: Desk) -> float:
    return _kilobytes(desk.folder / ".trialfleet/ledger.db")


def _paused_and_resumed(rig: Rig, kind: str, evaluations: int, batch: int) -> tuple[Cost, Cost, Cost, float]:
    """Run until one evaluation is left, show the status, and run to the end. Also return the ledger's KB."""
    sides = [16] * 3 if evaluations <= 2000 else [30] * 3
    with rig.desk(broker=False) as desk:
        design = _design(kind, evaluations, batch)
        run = timed(
            desk, "run", table_study(desk, sides, design=design, budget={"evaluations": evaluations - 1})
        )
        status = timed(desk, "status", "small")
        resume = timed(desk, "run", table_study(desk, sides, design=design), "--json")
        assert (resume.summary["state"], resume.summary["evaluations"]) == ("finished", evaluations)
        return run, status, resume, _ledger_kilobytes(desk)


def _long_runs(rig: Rig, title: str, sizes: tuple[int, int], batch: int) -> None:
    rows = []
    for kind in ("async", "rounds"):
        measured = [_paused_and_resumed(rig, kind, evaluations, batch) for evaluations in sizes]
        for evaluations, (run, status, resume, kilobytes) in zip(sizes, measured, strict=True):
            times = [run.cpu, run.cpu / measured[0][0].cpu, resume.cpu, status.cpu, kilobytes / evaluations]
            rows.append([kind, f"{evaluations:,}", *(f"{one:.1f}" for one in times), f"{run.megabytes:.0f}"])
    header = ["design", "evaluations", "run", "ratio", "resume", "status", "KB each", "MB of RAM"]
    show(f"CPU seconds, {title}", header, rows)


def one_pick(rig: Rig) -> None:
    _long_runs(rig, "one pick from each forecast", (200, 2000), 1)


def many_picks(rig: Rig) -> None:
    _long_runs(rig, "50 picks from each forecast", (2000, 20_000), 50)


def storage(rig: Rig, evaluations: int = 300) -> None:
    """The async run has its default controls. Each run is recomputed, to show that the ledger suffices."""
    with rig.desk(broker=False) as desk:
        desk.env["PYTHONPATH"] = ROOT
        timed(desk, "optuna-sqlite", evaluations, module=PEERS)
        sizes = {"Optuna, TPE": _kilobytes(desk.folder / "optuna.db")}
    designs = {kind: _design(kind, evaluations) for kind in ("async", "rounds")}
    del designs["async"]["controls"]
    for kind, design in designs.items():
        with rig.desk(broker=False) as desk:
            timed(desk, "run", ranges_study(desk, 0, forecaster={"kind": "gp"}, design=design))
            timed(desk, "verify", "small", "--recompute")
            sizes[f"trialfleet, {kind}"] = _ledger_kilobytes(desk)
    rows = [[k, f"{v / evaluations:.1f}", f"{v / sizes['Optuna, TPE']:.1f}"] for k, v in sizes.items()]
    show(f"Storage of {evaluations} evaluations with `gp`", ["system", "KB each", "times Optuna"], rows)
