import json
import random
import runpy
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

SQLITE = Path(__file__).parents[2] / "examples" / "sqlite"


def shortened(study):
    study["design"].update(sample=4, evaluations=5, confirm={"top": 1, "repeats": 2})
    study["evaluator"]["command"][-1] = "20"


def test_settings_are_tuned_and_confirmed_beside_the_defaults(desk, example):
    study = example("sqlite", shortened)
    summary = desk.call("run", "study.toml", "--json").json
    best, lines = summary["best"], desk.export(summary["run"])
    assert best["confirmed"] and best["n"] == 2 and best["versus_baseline"]["metrics"]["seconds"] > 0
    assert {line["status"] for line in lines} == {"ok"}
    baselines = [
        json.dumps(line["params"], sort_keys=True) for line in lines if line.get("role") == "baseline"
    ]
    assert baselines == [json.dumps(study["options"]["baseline"], sort_keys=True)] * 2
    for params in (line["params"] for line in lines):
        assert params["synchronous"] == "full" or params["journal_mode"] == "wal"


def test_a_setting_that_is_ignored_or_a_wrong_balance_fails_the_workload():
    workload = runpy.run_path(SQLITE / "workload.py")
    with closing(sqlite3.connect(":memory:")) as db:
        with pytest.raises(SystemExit, match="journal_mode is memory"):
            workload["configure"](db, {"page_size": 4096, "locking_mode": "normal", "journal_mode": "wal"})
        workload["open_accounts"](db)
        books = workload["trade"](db, 5, random.Random(1))
        workload["audit"](db, 5, books)
        db.execute("UPDATE accounts SET balance = balance + 1 WHERE id = 7")
        with pytest.raises(SystemExit, match="the ledger"):
            workload["audit"](db, 5, books)
