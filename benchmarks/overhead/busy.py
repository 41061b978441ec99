"""How busy an async search keeps its slots, when evaluations sleep for log-normal times."""

import json
import sys
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from statistics import fmean, median

from benchmarks.overhead.rig import Rig, ranges_study, show, timed

from support.desk import Desk
from trialfleet.results.history import History

MEDIAN_SECONDS = 2
EVALUATIONS_PER_SLOT = 25
_HEADER = ["busy", "asleep", "busy, with start and end", "median sleep, s", "decision, ms", "picks ahead"]


def share_of_slots(intervals: Iterable[tuple[float, float]], start: float, end: float, slots: int) -> str:
    covered = sum(max(min(ended, end) - max(started, start), 0) for started, ended in intervals)
    return f"{covered / (end - start) / slots:.1%}"


def decision_seconds(history: History) -> list[float]:
    at = {(one.phase, one.round): datetime.fromisoformat(one.at).timestamp() for one in history.receipts}
    return [ended - at["decide", round] for (phase, round), ended in at.items() if phase == "allocate"]


def _figures(history: History, slots: int) -> list[object]:
    """The period runs from the first evaluation's start to the last one's, when none is left to start."""
    times = [history.times(pick.key) for pick in history.picks]
    slept = [history.results[pick.key].value["other_values"]["slept"] for pick in history.picks]
    first, last = min(times)[0], max(times)[0]
    asleep = [(ended - seconds, ended) for (_, ended), seconds in zip(times, slept, strict=True)]
    whole = share_of_slots(times, history.row.created_at, max(ended for _, ended in times), slots)
    decided = [receipt for receipt in history.receipts if receipt.phase == "decide"]
    schedules = [json.loads(one)["schedule"] for one in history.payloads([r.output for r in decided])]
    return [
        share_of_slots(times, first, last, slots),
        share_of_slots(asleep, first, last, slots),
        whole,
        f"{median(slept):.2f}",
        f"{1000 * median(decision_seconds(history)):.0f}",
        f"{fmean(one.get('open_picks', 1) for one in schedules) - slots:.0f}",
    ]


def _search(desk: Desk, slots: int, forecaster: dict[str, object], **design: object) -> list[object]:
    design = {"kind": "async", "evaluations": EVALUATIONS_PER_SLOT * slots, **design}
    timed(desk, "run", ranges_study(desk, MEDIAN_SECONDS, forecaster=forecaster, design=design))
    with desk.history("small") as history:
        return _figures(history, slots)


def _on_fleet(rig: Rig, slots: int, own_pools: bool, **design: object) -> list[object]:
    with rig.desk("postgresql") as desk:
        if own_pools:
            desk.worker("--pool", "forecast", "--pool", "allocate", slots=1)
        for _ in range(2):
            desk.worker(*(["--pool", "evaluate"] if own_pools else []), slots=slots // 2)
        return _search(desk, slots, {"kind": "gp"}, **design)


def busy(rig: Rig) -> None:
    rows = [
        [slots, "given" if design else "default", *_on_fleet(rig, slots, True, **design)]
        for slots in (8, 64)
        for design in ({}, {"parallel": slots})
    ]
    show("Slots of a fleet with a worker for forecasts", ["slots", "`parallel`", *_HEADER], rows)


def busy_shared(rig: Rig) -> None:
    rows = [[slots, *_on_fleet(rig, slots, False)] for slots in (8, 64)]
    show("Slots of a fleet whose workers serve all pools", ["slots", *_HEADER], rows)


def busy_embedded(rig: Rig) -> None:
    with rig.desk(broker=False) as desk:
        desk.write(name := "slow_forecaster.py", Path(__file__).with_name(name).read_text())
        slow = {"kind": "command", "command": [sys.executable, "-S", name], "files": [name]}
        rows = [[8, *_search(desk, 8, slow, parallel=8)]]
    show("Embedded slots, with a forecaster that takes 2 s", ["slots", *_HEADER], rows)
