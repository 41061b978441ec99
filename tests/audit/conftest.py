import pytest

from support.desk import Desk


@pytest.fixture(scope="package")
def audited(tmp_path_factory):
    """A desk with a finished run, which no test may change, its summary, and its bundle in run.zip."""
    desk = Desk(tmp_path_factory.mktemp("audited"))
    rows = (f"{x / 2},{y},{'' if x == 3 else x * y / 7},{x + y}" for x in range(6) for y in range(4))
    desk.write("table.csv", "\n".join(["Dose µ,y,score,cost", *rows]))
    summary = desk.run(
        options={"file": "table.csv", "baseline": {"Dose µ": 0.5, "y": 1}},
        metrics={"score": "max", "cost": "min"},
        forecaster={"kind": "gp"},
        design={"replicates": 2, "confirm": {"top": 2, "repeats": 2}},
    )
    desk.call("export", "small", "--bundle", "-o", "run.zip")
    return desk, summary
