"""Record what the installed release stores, for every later release to open and continue.

Run `python tests/released/record.py` once for each release, and commit the new `release-VERSION` folder.
It records each folder of `studies` that this version has no recording of, and the studies in `keys`.
A recording is never edited. If the release adds to the public interface, also write a `client-VERSION`.
"""

import gzip
import json
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
import zipfile
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import sqlalchemy as sa

sys.path.append(str(Path(__file__).parents[1]))

from released.recordings import FOLDER, HERE, LEDGER, StudyFolder, scripted_model
from support.desk import Desk
from support.model_server import ModelServer, error
from support.repos import git
from support.servers import PostgresServer

RELEASE = HERE / f"release-{version('trialfleet')}"
PAUSE_AFTER = {"confirm": 22, "function": 6, "gp": 14, "memory": 4, "models": 4, "proposals": 16}
"""Evaluations before the pause. The other studies pause by themselves, for a sheet or a review."""
PRIVATE = [str(HERE.parents[1]), sys.prefix, tempfile.gettempdir() + "/", socket.gethostname(), "127.0.0.1"]


def pause(study):
    if study.name not in PAUSE_AFTER:
        study.run()
    else:
        study.run(evaluations=PAUSE_AFTER[study.name])
        # A run that stays at its budget could not go on by `resume` alone. So lift the budget, and let
        # the run pause again at once, for a missing variable.
        starts = study.desk.env.pop("STARTS")
        study.run()
        study.desk.env["STARTS"] = starts
    if study.name == "lab":
        study.ask()
        study.tell()
        study.ask()


def finish(study):
    study.run()
    study.finish()


def pack(folder, archive):
    """Zip a study's folder, with a copy of its ledger that names no folder."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, "copy")
        shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("ledger.db*", "*.lock", "filled.csv"))
        with (
            closing(sqlite3.connect(folder / LEDGER)) as live,
            closing(sqlite3.connect(":memory:")) as ledger,
        ):
            live.backup(ledger)
            with ledger:
                for column in ("controls", "lease_domain"):
                    ledger.execute(
                        f"UPDATE runs SET {column} = replace({column}, ?, ?)", [str(folder), FOLDER]
                    )
            ledger.execute("VACUUM INTO ?", [str(copy / LEDGER)])
        shutil.make_archive(archive.with_suffix(""), "zip", copy)


def dump(archive, postgres):
    """The rows of an archive's ledger in the tables that this release makes in PostgreSQL, as SQL."""
    url = postgres.new_database()
    with tempfile.TemporaryDirectory() as scratch:
        shutil.unpack_archive(archive, scratch)
        Desk(Path(scratch), ledger=url).call("status")
        source = sa.create_engine(f"sqlite:///{scratch}/{LEDGER}", poolclass=sa.NullPool)
        target = sa.create_engine(url.replace("://", "+psycopg://"), poolclass=sa.NullPool)
        with source.connect() as reading, target.begin() as writing:
            (tables := sa.MetaData()).reflect(writing)
            for table in tables.sorted_tables:
                writing.execute(table.delete())
                for row in reading.execute(table.select()).mappings():
                    writing.execute(table.insert(), {k: v for k, v in row.items() if v is not None})
    sql = subprocess.check_output(["pg_dump", "--inserts", "--no-owner", "--no-privileges", url])
    return b"".join(line for line in sql.splitlines(True) if not line.startswith((b"\\", b"--")))


def check_portable(archive):
    with zipfile.ZipFile(archive) as members:
        for name in members.namelist():
            found = [word for word in PRIVATE if len(word) > 4 and word.encode() in members.read(name)]
            assert not found, f"{archive.name}: {name} holds {found}"


def faulty_at_first(faults):
    """A model that fails a few times, so that the ledger also holds attempts that were tried again."""
    return lambda request: faults.pop() if faults and request["model"] != "small" else scripted_model(request)


def lay_out(source, desk):
    """Copy a study's files. Those with a value to improve become a repository."""
    shutil.copytree(source, desk.folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    if (source / "value.txt").exists():
        git(desk.folder, "init", "-q", "-b", "main", "--template=")
        git(desk.folder, "config", "core.logAllRefUpdates", "false")
        git(desk.folder, "add", ".")
        git(desk.folder, "commit", "-qm", "Start")


def record(source, desk, kept, postgres):
    lay_out(source, desk)
    expected = {"python": list(sys.version_info[:2])}
    faults = ["not JSON", error(503)]
    for stage, advance in (("paused", pause), ("finished", finish)):
        with ModelServer(faulty_at_first(faults)) as server:
            advance(study := StudyFolder(desk, source.name, server))
        expected[stage] = study.state() | {"starts": study.starts(), "requests": study.requests()}
        assert expected[stage]["summary"]["state"] == stage, expected[stage]["summary"]
        desk.call("export", study.name, "--bundle", "-o", kept / f"{stage}-bundle.zip")
        pack(desk.folder, kept / f"{stage}-folder.zip")
    sql = dump(kept / "paused-folder.zip", postgres)
    (kept / "paused-postgresql.sql.gz").write_bytes(gzip.compress(sql, mtime=0))
    (kept / "expected.json").write_text(json.dumps(expected) + "\n")
    for archive in kept.glob("*.zip"):
        check_portable(archive)


def record_keys(desk):
    """Submit studies that use every key between them. None is run, so they can name any image or server."""
    lay_out(HERE / "keys", desk)
    runs = {
        path.name: desk.call("submit", path.name).out.strip() for path in sorted(desk.folder.glob("*.toml"))
    }
    pack(desk.folder, RELEASE / "keys-folder.zip")
    check_portable(RELEASE / "keys-folder.zip")
    (RELEASE / "keys.json").write_text(json.dumps(runs, indent=2) + "\n")


def main():
    with PostgresServer() as postgres, mock.patch("socket.gethostname", return_value="recorder"):
        for source in sorted((HERE / "studies").iterdir()):
            if not (RELEASE / source.name).exists():
                with tempfile.TemporaryDirectory() as scratch:
                    (kept := Path(scratch, "kept")).mkdir()
                    record(source, Desk(Path(scratch, "desk").resolve()), kept, postgres)
                    shutil.copytree(kept, RELEASE / source.name)
                print(f"Recorded {RELEASE.name}/{source.name}")
        if not (RELEASE / "keys.json").exists():
            with tempfile.TemporaryDirectory() as scratch:
                record_keys(Desk(Path(scratch, "desk").resolve()))


if __name__ == "__main__":
    main()
