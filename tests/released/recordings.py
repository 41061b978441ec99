"""Runs that a release recorded: laying one out in a desk, continuing it, and comparing what it gives."""

import csv
import gzip
import io
import json
import os
import runpy
import shutil
import sqlite3
import sys
from contextlib import chdir, closing
from hashlib import sha256
from pathlib import Path
from unittest import mock

import psycopg
import pytest

from support.model_server import learner, prompt_of

HERE = Path(__file__).parent
RECORDINGS = sorted(f"{path.parent.name}/{path.name}" for path in HERE.glob("release-*/*") if path.is_dir())
LEDGER = ".trialfleet/ledger.db"
FOLDER = "{folder}"
"""Stands in a recorded ledger for the folder in which the study ran."""

_MESSAGES = {"reason", "waiting", "why"}


def scripted_model(request):
    """Answers as a program's model, a proposer or a forecaster. Recorded results depend on these answers."""
    if request["model"] == "small":
        return str(sum(request["messages"][-1]["content"].encode()) % 97)
    if "editable" not in prompt_of(request):
        return learner(request)
    value = 20 * (1 + len(prompt_of(request)["history"])) + request["seed"] % 17
    edit = {"path": "value.txt", "search": "", "replace": f"{value}\n"}
    return {"hypothesis": f"Try {value}", "edits": [edit]}


def unpack(archive, folder):
    """Lay out a recorded folder, as if its study had run there."""
    shutil.unpack_archive(archive, folder)
    with closing(sqlite3.connect(folder / LEDGER)) as ledger, ledger:
        ledger.execute(_restoring(folder))


def _restoring(folder):
    return f"UPDATE runs SET controls = replace(CAST(controls AS text), '{FOLDER}', '{folder}')"


class StudyFolder:
    """One of the studies in a desk, and its user, who runs it, fills in its sheets and settles its reviews.

    Every program of these studies adds a line to the file that the variable STARTS names.
    """

    def __init__(self, desk, name, server):
        self.desk, self.name, self.server = desk, name, server
        self.starts_file = desk.folder.with_name(f"{desk.folder.name}-starts")
        self.starts_file.write_text("")
        desk.env |= {
            "STARTS": str(self.starts_file),
            "OPENAI_BASE_URL": server.url,
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), desk.env["PATH"]]),
        }

    def starts(self):
        """A line for each program that was started and each measurement that was made by hand."""
        return sorted(self.starts_file.read_text().splitlines())

    def requests(self):
        """The digest of each request that reached the model's server."""
        bodies = (json.dumps(request, sort_keys=True).encode() for request in self.server.requests)
        return sorted(sha256(body).hexdigest()[:16] for body in bodies)

    def summary(self):
        return self.desk.call("status", self.name, "--json").json

    def state(self):
        return {"summary": self.summary(), "evaluations": self.desk.export(self.name)}

    def run(self, **budget):
        """Run the study until it halts, and return its summary."""
        if (program := self.desk.folder / "program.py").exists():
            with chdir(self.desk.folder), mock.patch.dict(os.environ, self.desk.env, clear=True):
                return runpy.run_path(str(program))["run"](**budget).summary()
        text = (study := self.desk.folder / "study.toml").read_text()
        study.write_text(text + "".join(f"\n[budget]\n{key} = {value}\n" for key, value in budget.items()))
        done = self.desk.call("run", "study.toml", "--json", "--workers", 2, code=None)
        study.write_text(text)
        assert done.code in (0, 3), done
        return done.json

    def resume(self):
        done = self.desk.call("resume", self.name, "--workers", 2, code=None)
        assert done.code in (0, 3), done

    def finish(self):
        """Do what the paused run asks of a person, if anything, until it is finished."""
        if (self.desk.folder / "sheet.csv").exists():
            while self.tell():
                self.ask()
        elif reviews := [line for line in self.desk.export(self.name) if line.get("decision") == "review"]:
            best = max(reviews, key=lambda line: line["metrics"]["score"])
            self.desk.call("approve", self.name, best["candidate"], "--workers", 2)

    def ask(self):
        return self.desk.write("sheet.csv", self.desk.call("ask", self.name).out)

    def sheet(self):
        return list(csv.DictReader(io.StringIO((self.desk.folder / "sheet.csv").read_text("utf-8-sig"))))

    def tell(self):
        """Measure the rows of the sheet that is out, tell them, and return how many there were."""
        lines = ["id,yield,status,notes"]
        for row in (rows := self.sheet()):
            with self.starts_file.open("a") as starts:
                starts.write(f"measure {row['id']} {row['ligand']} {row['base']} {row['celsius']}\n")
            result = int(row["celsius"]) / 2 + len(row["ligand"] + row["base"])
            failed = (row["ligand"], row["base"]) == ("dppf", "KOAc")
            lines.append(f"{row['id']},,failed,no product" if failed else f"{row['id']},{result},,")
        if rows:
            self.desk.call("tell", self.name, self.desk.write("filled.csv", "\n".join(lines)))
        return len(rows)


class Recording(StudyFolder):
    """A recording, such as "release-0.1.0/gp", laid out in a desk at the stage "paused" or "finished".

    `expected[stage]` has what the release gave then: `summary` and `evaluations`, and the `starts` and
    `requests` that it paid for since the stage before. With `database`, the URL of an empty PostgreSQL
    database, the ledger is there.
    """

    def __init__(self, desk, server, recording, stage="paused", database=None):
        self.path = HERE / recording
        super().__init__(desk, self.path.name, server)
        self.expected = json.loads((self.path / "expected.json").read_text())
        self.id = self.expected[stage]["summary"]["run"]
        self.bundle = self.path / f"{stage}-bundle.zip"
        unpack(self.path / f"{stage}-folder.zip", desk.folder)
        if database is not None:
            (desk.folder / LEDGER).unlink()
            with psycopg.connect(database) as ledger:
                ledger.execute(gzip.decompress((self.path / f"{stage}-postgresql.sql.gz").read_bytes()))
                ledger.execute(f"SET search_path = public; {_restoring(desk.folder)}::json")
            desk.set(ledger=database)


def assert_kept(found, released, place="the value"):
    """Every released field is still there with the same value. Later releases may add fields.

    A message only has to be present. Statistics may differ in their last digits between processors.
    """
    if isinstance(released, dict):
        assert isinstance(found, dict) and found.keys() >= released.keys(), f"{place} is {found}: {released}"
        for key, value in released.items():
            if key in _MESSAGES or (key == "notes" and isinstance(value, list)):
                assert found[key] or not value, f"{place}.{key} is empty"
            else:
                assert_kept(found[key], value, f"{place}.{key}")
    elif isinstance(released, list):
        assert isinstance(found, list) and len(found) == len(released), f"{place} is {found}: {released}"
        for index, value in enumerate(released):
            assert_kept(found[index], value, f"{place}[{index}]")
    else:
        same = pytest.approx(released, rel=1e-9) if isinstance(released, float) else released
        assert found == same and type(found) is type(released), f"{place} is {found!r}, was {released!r}"
