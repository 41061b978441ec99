"""Hundreds of real slots, and a thousand simulated ones: how busy they are, and what each part uses."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from benchmarks.overhead.busy import share_of_slots
from benchmarks.overhead.rig import ROOT, Rig, cpu_of, ranges_study, show

from support.desk import Desk, Process
from support.servers import wait_for
from trialfleet.ledger.store import Ledger
from trialfleet.planning.planner import plan_file
from trialfleet.scheduler import running

_PARTS = ("coordinator", "forecasts", "slots", "servers")
_HEADER = ["evaluations", "seconds", "busy", *(f"{part}: of a core, ms each" for part in _PARTS)]


@dataclass(frozen=True)
class _Fleet:
    desk: Desk
    ledger: Ledger
    slots: int
    cpu: Callable[[], list[float]]

    def measure(self, study: str, runs: int = 1) -> list[object]:
        """As for `busy`, the share counts from the first evaluation's start to the last one's."""
        planned = plan_file(self.desk.folder / study)
        before, began = self.cpu(), time.perf_counter()
        for number in range(runs):
            plan = planned.plan.model_copy(update={"name": f"run{number}"})
            running.submit(self.ledger, replace(planned, plan=plan))
        while self.ledger.runs(active=True):
            time.sleep(2)
        used = [end - start for start, end in zip(before, self.cpu(), strict=True)]
        seconds, rows = time.perf_counter() - began, self.ledger.runs()
        assert all(row.state == "finished" for row in rows), {row.reason for row in rows}
        attempts = (one for row in rows for one in self.ledger.attempts(row.id) if one.phase == "evaluate")
        times = [(one.started_at, one.ended_at) for one in attempts if one.started_at and one.ended_at]
        busy = share_of_slots(times, min(times)[0], max(times)[0], self.slots)
        costs = (f"{cpu / seconds:.0%}, {1000 * cpu / len(times):.1f}" for cpu in used)
        return [f"{len(times):,}", f"{seconds:.0f}", busy, *costs]


@contextmanager
def _fleet(rig: Rig, slots: int, simulated_seconds: float | None = None) -> Iterator[_Fleet]:
    with rig.desk("postgresql") as desk, Ledger(desk.env["TRIALFLEET_LEDGER"]) as ledger:
        guide = desk.worker("--pool", "forecast", "--pool", "allocate", slots=1)
        if simulated_seconds is None:
            workers = [desk.worker("--pool", "evaluate", slots=64) for _ in range(slots // 64)]
        else:
            command = [sys.executable, "-m", "benchmarks.overhead.simulated_slots", slots, simulated_seconds]
            workers = [
                Process(list(map(str, command)), desk.folder, desk.env | {"PYTHONPATH": ROOT}, "slots")
            ]
            desk.processes += workers
        coordinator = desk.start("coordinator")
        wait_for(lambda: "ready" in coordinator.err)
        wait_for(lambda: desk.call("status", "--json").json["queues"]["evaluate"]["slots"] == slots)
        groups = ([coordinator.pid], [guide.pid], [worker.pid for worker in workers])
        yield _Fleet(desk, ledger, slots, lambda: [*map(cpu_of, groups), rig.server_cpu()])


def _search(fleet: _Fleet, median_seconds: float, evaluations: int, forecaster: str) -> list[object]:
    design = {"kind": "async", "evaluations": evaluations, "sample": fleet.slots}
    return fleet.measure(
        ranges_study(fleet.desk, median_seconds, forecaster={"kind": forecaster}, design=design)
    )


def slots_256(rig: Rig) -> None:
    with _fleet(rig, 256) as fleet:
        show("One search on 256 real slots", _HEADER, [_search(fleet, 8, 1536, "gp")])


def slots_1000(rig: Rig) -> None:
    with _fleet(rig, 1000, simulated_seconds=5) as fleet:
        show("One search on 1,000 simulated slots", _HEADER, [_search(fleet, 5, 4000, "gp")])


def runs_1000(rig: Rig) -> None:
    """Each run is a sample of two evaluations, so the slots could hold half of all runs at once."""
    with _fleet(rig, 1000, simulated_seconds=2) as fleet:
        study = ranges_study(fleet.desk, 2, design={"sample": 2, "rounds": 0})
        show("1,000 runs on 1,000 simulated slots", _HEADER, [fleet.measure(study, runs=1000)])
