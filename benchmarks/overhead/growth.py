"""How cost grows with the options and with the evaluations. Runs are embedded, on SQLite."""

from benchmarks.overhead.rig import Cost, Rig, show, table_study, timed

from support.plugins import SHARED


def arylation(rig: Rig) -> None:
    if not (table := SHARED / "tables/direct_arylation.csv").exists():
        return print("\nSet SHARED_DATA to the folder of measured tables for the arylation study.")
    with rig.desk(broker=False) as desk:
        study = desk.study(
            options={"file": table},
            metrics={"yield": "max"},
            forecaster={"kind": "gp"},
            evaluator={"kind": "table", "file": table},
            design={"sample": 10, "batch": 5, "rounds": 8, "replicates": 20},
        )
        cost = timed(desk, "run", study, "--json")
    verdict = cost.summary["verdict"]
    best = {arm["arm"]: f"{arm['best']:.1f}" for arm in verdict["arms"]}
    row = [f"{cost.seconds:.1f}", f"{cost.megabytes:.0f}", verdict["result"], *best.values()]
    return show("A whole trial", ["seconds", "MB", "verdict", *(f"mean best, {arm}" for arm in best)], [row])


def _one_round(rig: Rig, sides: list[int]) -> Cost:
    with rig.desk(broker=False) as desk:
        design = {"sample": 10, "batch": 5, "rounds": 1}
        return timed(desk, "run", table_study(desk, sides, forecaster={"kind": "gp"}, design=design))


def options(rig: Rig) -> None:
    rows = []
    for sides in ([10] * 4, [10] * 5):
        cost = sorted((_one_round(rig, sides) for _ in range(3)), key=lambda cost: cost.cpu)[1]
        rows.append([f"{10 ** len(sides):,}", f"{cost.cpu:.1f}", f"{cost.megabytes:.0f}"])
    show("A three-arm round, as a whole `run`", ["listed options", "CPU seconds", "MB"], rows)


def _long_run(rig: Rig, replicates: int) -> list[Cost]:
    """Each replicate makes 1,000 evaluations. The run that is continued was paused one short of its end."""
    design = {"sample": 100, "batch": 100, "rounds": 3, "replicates": replicates}
    with rig.desk(broker=False) as desk:
        whole = timed(desk, "run", table_study(desk, [12, 12, 12], design=design))
        verifying = timed(desk, "verify", "small")
        budget = {"evaluations": 1000 * replicates - 1}
        timed(desk, "run", table_study(desk, [12, 12, 12], name="paused", design=design, budget=budget))
        return [
            whole,
            timed(desk, "run", table_study(desk, [12, 12, 12], name="paused", design=design)),
            verifying,
        ]


def length(rig: Rig) -> None:
    rows = [
        [
            name,
            f"{small.cpu * 100:.0f}",
            f"{large.cpu * 10:.0f}",
            f"{large.cpu / small.cpu / 10:.2f}",
            f"{large.megabytes:.0f}",
        ]
        for name, small, large in zip(
            ("run", "continue", "verify"), _long_run(rig, 10), _long_run(rig, 100), strict=True
        )
    ]
    show(
        "CPU microseconds for each evaluation",
        ["", "of 10,000", "of 100,000", "ratio", "MB at 100,000"],
        rows,
    )
