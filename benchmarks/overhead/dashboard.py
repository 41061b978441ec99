"""What the dashboard costs for a long run, beside reading the same run with `status`."""

import time
from collections.abc import Callable
from functools import partial

from benchmarks.overhead.rig import Rig, cpu_of, show, table_study, timed

from support.dashboard import Dashboard
from support.desk import Desk

NEW = 100
RUNS = {
    "rounds": (100_000, [12] * 3, {"sample": 400, "batch": 400, "rounds": 3, "replicates": 26}),
    "async": (10_000, [48] * 3, {"kind": "async", "evaluations": 100_200, "parallel": 250, "controls": 0}),
}
"""The evaluations at which each run is paused, the sides of its table, and its design."""
PAGES = {
    "the overview": "",
    "the table, sorted": "evaluations?sort=-params.p0",
    "the table, filtered": "evaluations?params.p1=3..9&q=ok",
    "parameters": "parameters?params.p1=3..9",
    "the verdict": "verdict",
    "the timeline": "timeline",
}


def _run_to(desk: Desk, kind: str, evaluations: int) -> None:
    _, sides, design = RUNS[kind]
    timed(desk, "run", table_study(desk, sides, design=design, budget={"evaluations": evaluations}))


def measure(desk: Desk, design: str) -> dict[str, str]:
    """For a paused run. Each figure is seconds, and then CPU seconds of the server."""
    status, site = timed(desk, "status", "small"), Dashboard(desk)
    found = {"`status RUN`, for comparison": f"{status.seconds:.1f} / {status.cpu:.1f}"}

    def take(name: str, request: Callable[[], object]) -> None:
        began, cpu = time.perf_counter(), cpu_of([site.process.pid])
        request()
        found[name] = f"{time.perf_counter() - began:.2f} / {cpu_of([site.process.pid]) - cpu:.2f}"

    take("the first answer after its start", partial(site.get, "/runs/small/"))
    take("then, until the run has been read", partial(site.page, "/runs/small/"))
    take("then, until its forecasts have been read", partial(site.page, "/runs/small/forecasts"))
    for name, path in PAGES.items():
        take(name, partial(site.page, f"/runs/small/{path}"))
    made = desk.row("small").evaluations
    take(
        "`evaluations?after=N`, with nothing new",
        partial(site.get, f"/api/runs/small/evaluations?after={made}"),
    )
    _run_to(desk, design, made + NEW)
    take(f"the same, with {NEW} new", partial(site.get, f"/api/runs/small/evaluations?after={made}"))
    return found


def dashboard(rig: Rig) -> None:
    columns = []
    for design in RUNS:
        with rig.desk(broker=False) as desk:
            _run_to(desk, design, RUNS[design][0])
            columns.append(measure(desk, design))
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    show(
        "The dashboard: seconds / CPU seconds",
        ["", *(f"{kind}, {run[0]:,}" for kind, run in RUNS.items())],
        rows,
    )
