"""A fleet on Redis and PostgreSQL: more slots, runs side by side, many runs, large files, waiting runs."""

import os
import time
from dataclasses import replace

import psutil
from benchmarks.overhead.rig import Rig, show, timed

from support.servers import wait_for
from trialfleet.ledger.store import Ledger
from trialfleet.planning.planner import plan_file
from trialfleet.scheduler import running

SLEEP = 2


def _sleeping(**keys: object) -> dict[str, object]:
    return {"kind": "command", "command": ["sh", "-c", f"sleep {SLEEP}; echo '{{\"score\": 1}}'"], **keys}


def slots(rig: Rig) -> None:
    """Each slot makes 16 evaluations, timed from `submit` returning to the run's end."""
    rows = []
    for count in (4, 16, 64):
        with rig.desk("postgresql") as desk:
            desk.worker("--pool", "forecast", "--pool", "allocate", slots=1)
            for _ in range(2):
                desk.worker("--pool", "evaluate", slots=count // 2)
            coordinator = desk.start("coordinator")
            wait_for(lambda coordinator=coordinator: "ready" in coordinator.err)
            study = desk.study(evaluator=_sleeping(), design={"replicates": count})
            desk.call("submit", study)
            began = time.perf_counter()
            made = desk.call("wait", "small", "--json").json["evaluations"]
            rate = made / (time.perf_counter() - began)
        rows.append([count, made, f"{rate:.2f}", f"{rate * SLEEP / count:.0%}"])
    show(f"Evaluations that sleep {SLEEP} s", ["slots", "evaluations", "a second", "of ideal"], rows)


def fairness(rig: Rig) -> None:
    with rig.desk("postgresql") as desk:
        desk.worker(slots=4)
        desk.start("coordinator")
        large = desk.study("large.toml", name="large", evaluator=_sleeping(), design={"replicates": 100})
        small = {"evaluator": _sleeping(), "design": {"rounds": 0}}
        unhindered = timed(desk, "run", desk.study(name="first", **small)).seconds
        desk.call("submit", large)
        wait_for(lambda: desk.row("large").evaluations)
        behind = timed(desk, "run", desk.study(name="second", **small)).seconds
        row = desk.row("large")
    header = ["seconds alone", "seconds behind a large run", "the large run's progress by then"]
    show(
        "A small run",
        header,
        [[f"{unhindered:.1f}", f"{behind:.1f}", f"{row.evaluations} of {row.planned:,}"]],
    )


def many_runs(rig: Rig) -> None:
    rows = []
    with rig.desk("postgresql") as desk:
        desk.worker(slots=2)
        coordinator = psutil.Process(desk.start("coordinator").pid)
        for number in range(1, 101):
            desk.call("submit", desk.study(name=f"run{number}", seed=number, design={"replicates": 3}))
            desk.call("wait", f"run{number}")
            if number in (10, 50, 100):
                redis = rig.redis.client.info("memory")["used_memory"] / 2**20
                rows.append(
                    [
                        number,
                        f"{coordinator.memory_info().rss / 2**20:.0f}",
                        f"{redis:.1f}",
                        rig.redis.client.dbsize(),
                    ]
                )
    show("One coordinator", ["runs", "its MB", "Redis MB", "Redis keys"], rows)


def pinned(rig: Rig) -> None:
    with rig.desk() as desk:
        desk.worker(slots=2)
        for index in range(4):
            (desk.folder / f"data{index}.bin").write_bytes(os.urandom(25 * 2**20))
        evaluator = {"kind": "command", "command": ["echo", '{"score": 1}'], "files": ["*.bin"]}
        before = rig.redis.client.info("stats")["total_net_output_bytes"]
        made = timed(desk, "run", desk.study(evaluator=evaluator), "--json").summary["evaluations"]
        sent = rig.redis.client.info("stats")["total_net_output_bytes"] - before
    show(
        "100 MB of pinned files",
        ["slots", "evaluations", "MB sent by Redis"],
        [[2, made, f"{sent / 2**20:.1f}"]],
    )


def waiting(rig: Rig) -> None:
    """Runs whose queue has no worker: what they cost a coordinator, and whether they delay another run."""
    rows = []
    with rig.desk("postgresql") as desk, Ledger(desk.env["TRIALFLEET_LEDGER"]) as ledger:
        desk.set(lease_seconds=10)
        desk.worker(slots=1)
        coordinator = psutil.Process(desk.start("coordinator").pid)
        wait_for(lambda: desk.call("status", "--json").json["coordinators"])
        evaluator = {"kind": "table", "file": "table.csv", "queue": "unserved"}
        planned = plan_file(desk.folder / desk.study(evaluator=evaluator))
        for count in (0, 1000):
            for number in range(count):
                plan = planned.plan.model_copy(update={"name": f"waiting{number}"})
                running.submit(ledger, replace(planned, plan=plan))
            run = desk.call("submit", desk.study(name=f"beside{count}", design={"rounds": 0})).out.strip()
            began = time.perf_counter()
            desk.call("wait", run)
            seconds = time.perf_counter() - began
            while not all(row.waiting for row in ledger.runs(active=True)):
                time.sleep(2)
            time.sleep(2)
            before = sum(coordinator.cpu_times()[:2]), rig.server_cpu()
            time.sleep(10)
            after = sum(coordinator.cpu_times()[:2]), rig.server_cpu()
            cores = [f"{(end - start) / 10:.1%}" for start, end in zip(before, after, strict=True)]
            megabytes = f"{coordinator.memory_info().rss / 2**20:.0f}"
            rows.append([f"{count:,}", coordinator.num_threads(), megabytes, *cores, f"{seconds:.1f}"])
    header = [
        "waiting runs",
        "threads",
        "MB",
        "of a core",
        "of a core, servers",
        "seconds for a run behind them",
    ]
    show("Runs that wait for a worker", header, rows)
