"""Record this release's ledger and bundle, for every later release to open.

Run it once for each new ledger format. What it has recorded is never edited.
"""

import json
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.desk import Desk
from trialfleet.ledger.schema import FORMAT

kept = Path(__file__).with_name(f"format-{FORMAT}")
kept.mkdir()
with tempfile.TemporaryDirectory() as folder:
    desk = Desk(Path(folder))
    options = {"grid": {"x": list(range(8)), "y": list(range(6))}, "baseline": {"x": 0, "y": 0}}
    study = {
        "options": options,
        "design": {"rounds": 1, "replicates": 2, "confirm": {"top": 2, "repeats": 2}},
    }
    finished = desk.run(name="finished", **study)
    desk.run(name="paused", code=3, budget={"evaluations": 11}, **study)
    desk.call("export", "finished", "--bundle", "-o", kept / "bundle.zip")
    for name in ("study.toml", "table.csv"):
        shutil.copy(desk.folder / name, kept)
    expected = {"summary": finished, "evaluations": desk.export("finished")}
    (kept / "expected.json").write_text(json.dumps(expected) + "\n")
    with closing(sqlite3.connect(desk.folder / ".trialfleet/ledger.db")) as ledger:
        ledger.execute("UPDATE runs SET lease_domain = 'file:elsewhere'")
        ledger.commit()
        ledger.execute("VACUUM INTO ?", [str(kept / "ledger.db")])
