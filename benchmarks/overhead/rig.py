"""Private servers, a scratch folder, and meters for processes."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from support.desk import Desk
from support.servers import PostgresServer, RedisServer

PEERS = "benchmarks.overhead.peers"
ROOT = str(Path(__file__).parents[2])


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu: float
    megabytes: float
    out: str

    @property
    def summary(self) -> Any:
        return json.loads(self.out)


@dataclass(frozen=True)
class Rig:
    redis: RedisServer
    postgres: PostgresServer

    @contextmanager
    def desk(self, ledger: str = "sqlite", broker: bool = True) -> Iterator[Desk]:
        self.redis.client.flushall()
        with tempfile.TemporaryDirectory() as folder:
            desk = Desk(Path(folder), **({"broker": self.redis.url} if broker else {}))
            if ledger == "postgresql":
                desk.set(ledger=self.postgres.new_database())
            try:
                yield desk
            finally:
                desk.close()

    def server_cpu(self) -> float:
        postmaster = int((self.postgres.folder / "data/postmaster.pid").read_text().split()[0])
        return cpu_of([self.redis.process.pid, postmaster])


@contextmanager
def rig() -> Iterator[Rig]:
    with RedisServer() as redis, PostgresServer(durable=True) as postgres:
        yield Rig(redis, postgres)


def cpu_of(pids: Iterable[int]) -> float:
    """CPU seconds so far of these processes and all their descendants, living or ended."""
    total = 0.0
    for pid in pids:
        for process in (parent := psutil.Process(pid), *parent.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                total += sum(process.cpu_times()[:4])
    return total


def timed(desk: Desk, *arguments: object, module: str = "trialfleet") -> Cost:
    """A whole command, from its start to its exit."""
    began = time.perf_counter()
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        command = [sys.executable, "-m", module, *map(str, arguments)]
        process = subprocess.Popen(command, cwd=desk.folder, env=desk.env, stdout=out, stderr=err)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - began, os.waitstatus_to_exitcode(status)
        out.seek(0)
        err.seek(0)
        if process.returncode not in (0, 3):
            raise SystemExit(f"{' '.join(command)} failed:\n{err.read()}")
        return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, out.read())


def table_study(desk: Desk, sides: Sequence[int], **tables: Any) -> str:
    """A study of a made-up table with a row for each point of a grid. Only its size matters here."""
    rows = [()]
    for side in sides:
        rows = [(*row, level) for row in rows for level in range(side)]
    header = ",".join([*(f"p{index}" for index in range(len(sides))), "score"])
    lines = (
        ",".join(map(str, (*row, hash(row) % 997 / 500 - sum((v - 2) ** 2 for v in row)))) for row in rows
    )
    desk.write("table.csv", "\n".join([header, *lines]))
    return desk.study(options={"file": "table.csv"}, **tables)


def ranges_study(desk: Desk, median_seconds: float, **tables: Any) -> str:
    """A study of four ranges, whose evaluator is `trial.awk`."""
    desk.write(name := "trial.awk", Path(__file__).with_name(name).read_text())
    command = ["awk", "-f", name, "{seed}", str(median_seconds), "{a}", "{b}", "{c}", "{d}"]
    grid = {name: {"min": 0.0, "max": 1.0} for name in "abcd"}
    evaluator = {"kind": "command", "command": command, "files": [name]}
    return desk.study(options={"grid": grid}, evaluator=evaluator, **tables)


def show(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [header, ["---"] * len(header), *rows]
    print(f"\n### {title}\n", *(f"| {' | '.join(map(str, line))} |" for line in lines), sep="\n", flush=True)
