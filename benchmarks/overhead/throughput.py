"""Tasks a second, and CPU for each, against bare Celery, DBOS and Optuna."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

from benchmarks.overhead.rig import PEERS, ROOT, Rig, cpu_of, show, table_study, timed

from support.desk import Desk, Process

REPEATS = 3


@contextmanager
def _peer_desk(rig: Rig) -> Iterator[Desk]:
    with rig.desk() as desk:
        desk.env |= {
            "PEER_REDIS": rig.redis.url,
            "PEER_DATABASE": rig.postgres.new_database(),
            "PYTHONPATH": ROOT,
        }
        yield desk


def _celery_worker(desk: Desk) -> Process:
    command = [sys.executable, "-m", "celery", "-A", PEERS, "worker", "-c", "2", "--without-mingle"]
    desk.processes.append(worker := Process(command, desk.folder, desk.env, "celery"))
    timed(desk, "celery", 10, module=PEERS)
    return worker


def _peer_rate(rig: Rig, peer: str, count: int) -> float:
    with _peer_desk(rig) as desk:
        if peer == "celery":
            _celery_worker(desk)
        return count / float(timed(desk, peer, count, module=PEERS).out.split()[-1])


def _our_rate(rig: Rig, ledger: str) -> float:
    with rig.desk(ledger) as desk:
        desk.worker(slots=2)
        design = {"sample": 500, "batch": 500, "rounds": 1, "replicates": 20}
        cost = timed(desk, "run", table_study(desk, [4, 12, 4, 3, 3], design=design), "--json")
        return float(cost.summary["evaluations"] / cost.seconds)


def throughput(rig: Rig) -> None:
    sizes = {"celery": 2000, "dbos": 300, "optuna": 200}
    peers = {peer: median(_peer_rate(rig, peer, n) for _ in range(REPEATS)) for peer, n in sizes.items()}
    ours = {name: median(_our_rate(rig, name) for _ in range(REPEATS)) for name in ("sqlite", "postgresql")}
    rows = [
        [f"trialfleet, {k}", f"{v:,.0f}", *(f"{v / peer:.1f}" for peer in peers.values())]
        for k, v in ours.items()
    ]
    rows += [[peer, f"{rate:,.0f}", "", "", ""] for peer, rate in peers.items()]
    show("Evaluations a second", ["system", "a second", *(f"times {peer}" for peer in peers)], rows)


def _celery_cpu(rig: Rig, count: int) -> float:
    with _peer_desk(rig) as desk:
        worker = _celery_worker(desk)
        before = cpu_of([worker.pid]) + rig.server_cpu()
        client = timed(desk, "celery", count, module=PEERS).cpu
        return client + cpu_of([worker.pid]) + rig.server_cpu() - before


def _our_cpu(rig: Rig, count: int, ledger: str) -> float:
    with rig.desk(ledger) as desk:
        desk.write("empty-1.dist-info/METADATA", "Name: empty\nVersion: 1\n")
        desk.write(
            "empty-1.dist-info/entry_points.txt",
            "[trialfleet.evaluators]\nempty=benchmarks.overhead.empty:Empty",
        )
        desk.env["PYTHONPATH"] = f"{ROOT}:{desk.folder}"
        worker, grid = desk.worker(slots=2), {"grid": {"x": list(range(count))}}
        study = desk.study(options=grid, evaluator={"kind": "empty"}, design={"sample": count, "rounds": 0})
        before = cpu_of([worker.pid]) + rig.server_cpu()
        return timed(desk, "run", study).cpu + cpu_of([worker.pid]) + rig.server_cpu() - before


def alone(rig: Rig) -> None:
    """All processes count, servers too. Start-up cancels in the difference between two sizes."""
    systems = {
        "celery": lambda count: _celery_cpu(rig, count),
        "trialfleet, sqlite": lambda count: _our_cpu(rig, count, "sqlite"),
        "trialfleet, postgresql": lambda count: _our_cpu(rig, count, "postgresql"),
    }
    each = {name: median((cpu(2100) - cpu(100)) / 2 for _ in range(REPEATS)) for name, cpu in systems.items()}
    rows = [[name, f"{ms:.2f}", f"{ms / each['celery']:.2f}"] for name, ms in each.items()]
    show("CPU for a task that travels alone", ["system", "ms", "times celery"], rows)
