import csv
import io

import pytest

from support.desk import Desk
from trialfleet.audit.bundle.reader import read_bundle
from trialfleet.audit.bundle.writer import write_bundle
from trialfleet.audit.recompute import recompute
from trialfleet.audit.verification import verify
from trialfleet.lab.measurements import ManualRun
from trialfleet.results.exports import evaluation_lines

GRID = {"ligand": ["XPhos", "SPhos", "dppf", "PPh3"], "base": ["KOAc", "K3PO4"], "celsius": [60, 90, 120]}


class Campaign:
    """A person at the bench, with an async study that is measured by hand."""

    def __init__(self, desk):
        self.desk = desk

    def run(self, code=3, grid=GRID, exclude=(), metrics=None, forecaster="random", **design):
        return self.desk.run(
            code=code,
            options={"grid": grid, "exclude": list(exclude)},
            metrics=metrics or {"yield": "max"},
            forecaster={"kind": forecaster},
            evaluator={"kind": "manual"},
            design={"kind": "async", "parallel": 4, "sample": 4, "controls": 0, **design},
        )

    def ask(self, told=False):
        with self.desk.history("small") as history:
            sheet = ManualRun(history.source, "small").sheet("csv", told)
        return list(csv.DictReader(io.StringIO(sheet.decode())))

    def tell(self, rows, *flags, code=0, run="small"):
        with (self.desk.folder / "sheet.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)))
            writer.writeheader()
            writer.writerows(rows)
        return self.desk.call("tell", run, "sheet.csv", *flags, code=code)

    def measure(self, *values, rows=None):
        """Tell these yields for the first open rows, and return the rows as they were told."""
        rows = [row | {"yield": value} for row, value in zip(rows or self.ask(), values, strict=False)]
        self.tell(rows)
        return rows

    @property
    def status(self):
        with self.desk.history("small") as history:
            return history.summary()

    @property
    def best(self):
        return self.status["best"]["metrics"]["yield"]

    @property
    def lines(self):
        with self.desk.history("small") as history:
            return evaluation_lines(history)

    @property
    def yields(self):
        return [line["metrics"].get("yield") for line in self.lines]

    def audit(self):
        """The record must verify and recompute as a bundle. Writing that verifies it in the ledger too."""
        with self.desk.history("small") as history:
            write_bundle(history, self.desk.folder / "run.zip")
        with read_bundle(self.desk.folder / "run.zip") as bundled:
            verify(bundled, sealed=False)
            assert not recompute(bundled).gaps


@pytest.fixture
def lab(desk):
    return Campaign(desk)


@pytest.fixture(scope="module")
def untouched(tmp_path_factory):
    """A campaign with one told row and four open ones. No test may record anything in it."""
    lab = Campaign(Desk(tmp_path_factory.mktemp("untouched")))
    lab.run(sample=6, grid=GRID | {"grams": {"min": 1, "max": 2}})
    return lab, lab.measure(50)[0], lab.ask()
