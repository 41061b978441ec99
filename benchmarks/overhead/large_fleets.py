"""Hundreds of real slots, and a thousand simulated ones: how busy they are, and what each part uses."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from benchmarks.overhead.busy import decision_seconds, share_of_slots
from benchmarks.overhead.rig import ROOT, Rig, cpu_of, ranges_study, show

from support.desk import Desk, Process
from support.servers import wait_for
from trialfleet.ledger.store import Ledger
from trialfleet.planning.planner import plan_file
from trialfleet.scheduler import running

_PARTS = ("coordinator", "forecasts", "slots", "servers")
_HEADER = ["evaluations", "busy", "in the second half", *(f"{part}: of a core, ms each" for part in _PARTS)]
_SEARCH_HEADER = [*_HEADER, "time in a decision", "picks from each"]


@dataclass(frozen=True)
class _Fleet:
    desk: Desk
    ledger: Ledger
    slots: int
    cpu: Callable[[], list[float]]

    def measure(self, study: str, seconds: float, runs: int = 1) -> list[object]:
        """Submit the runs, and cancel them after `seconds`. Slots count from the first evaluation's start."""
        planned = plan_file(self.desk.folder / study)
        for number in range(runs):
            plan = planned.plan.model_copy(update={"name": f"run{number}"})
            running.submit(self.ledger, replace(planned, plan=plan))
        coordinator = self.desk.start("coordinator")
        wait_for(lambda: "ready" in coordinator.err)
        before = [cpu_of([coordinator.pid]), *self.cpu()]
        time.sleep(seconds)
        ended, after = time.time(), [cpu_of([coordinator.pid]), *self.cpu()]
        begun = [row.id for row in self.ledger.runs() if row.state != "queued"]
        for run in begun:
            self.ledger.ask(run, "cancel", {})
        wait_for(lambda: not {row.id for row in self.ledger.runs(active=True)}.intersection(begun))
        attempts = [one for run in begun for one in self.ledger.attempts(run) if one.phase == "evaluate"]
        times = [(one.started_at, one.ended_at) for one in attempts if one.started_at and one.ended_at]
        done = sum(end < ended for _, end in times)
        first = min(times)[0]
        busy = [share_of_slots(times, since, ended, self.slots) for since in (first, (first + ended) / 2)]
        used = (end - start for start, end in zip(before, after, strict=True))
        return [f"{done:,}", *busy, *(f"{cpu / seconds:.0%}, {1000 * cpu / done:.1f}" for cpu in used)]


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
        wait_for(lambda: desk.call("status", "--json").json["queues"]["evaluate"]["slots"] == slots)
        groups = ([guide.pid], [worker.pid for worker in workers])
        yield _Fleet(desk, ledger, slots, lambda: [*map(cpu_of, groups), rig.server_cpu()])


def _search(fleet: _Fleet, median_seconds: float, seconds: float) -> list[object]:
    design = {"kind": "async", "evaluations": 100_000, "sample": fleet.slots}
    figures = fleet.measure(ranges_study(fleet.desk, median_seconds, forecaster=None, design=design), seconds)
    with fleet.desk.history("run0") as history:
        decisions = decision_seconds(history)
        picks = (len(history.picks) - fleet.slots) / len(decisions)
    return [*figures, f"{sum(decisions) / seconds:.0%}", f"{picks:.0f}"]


def slots_256(rig: Rig) -> None:
    with _fleet(rig, 256) as fleet:
        show("One search on 256 real slots", _SEARCH_HEADER, [_search(fleet, 15, seconds=90)])


def slots_1000(rig: Rig) -> None:
    """The shorter evaluations ask for more than the search can give, which shows what limits it."""
    rows = []
    for median_seconds, seconds in ((15, 60), (2, 40)):
        with _fleet(rig, 1000, simulated_seconds=median_seconds) as fleet:
            rows.append([median_seconds, *_search(fleet, median_seconds, seconds)])
    show("One search on 1,000 simulated slots", ["median, s", *_SEARCH_HEADER], rows)


def runs_1000(rig: Rig) -> None:
    """Each run is a sample of four evaluations, so together they could fill the slots four times."""
    with _fleet(rig, 1000, simulated_seconds=5) as fleet:
        study = ranges_study(fleet.desk, 5, design={"sample": 4, "rounds": 0})
        show("1,000 runs on 1,000 simulated slots", _HEADER, [fleet.measure(study, seconds=45, runs=1000)])
