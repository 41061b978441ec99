import os
import pickle
import runpy
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from pathlib import Path

import psutil
import pytest
import typing_extensions

import trialfleet_core
import trialfleet_workers
from support.images import base_image
from support.plugins import context_for, pinning_for
from trialfleet_core.space.options import Column, Option
from trialfleet_workers.plugins.interfaces import EvaluateRequest
from trialfleet_workers.plugins.registry import find
from trialfleet_workers.sandboxes.interface import Limits

DRIVER = Path(__file__).with_name("driver.py")
ORDINARY_USER = 54321
# Tests that are not run as root have an ordinary user already.
CONFINING = ["bubblewrap", *(["bubblewrap-user"] if os.geteuid() == 0 else []), "podman"]


class Box:
    """One kind of sandbox, as one user."""

    def __init__(self, name, open_folder, source_copy, prepared):
        self.kind, _, self.user = name.partition("-")
        self.open_folder, self.source_copy, self.prepared = open_folder, source_copy, prepared
        self.scratch = open_folder / "scratch"

    def job(self, command, files=None, limits=None, **fields):
        command = ["sh", "-c", command] if isinstance(command, str) else command
        fields |= {"limits": Limits(**{"seconds": 120, **(limits or {})}), "prepared": self.prepared}
        return self.kind, self.scratch, command, files or {}, fields

    def run(self, command, **fields):
        if not self.user:
            return runpy.run_path(DRIVER)["perform"](*self.job(command, **fields))
        with self.worker(command, **fields) as worker:
            return pickle.load(worker.stdout)

    def worker(self, command, **fields):
        """A process of its own that runs the program."""
        python, identity = sys.executable, {}
        if self.user:
            python, identity = (
                "/usr/bin/python3",
                {"user": ORDINARY_USER, "group": ORDINARY_USER, "extra_groups": []},
            )
        env = os.environ | ({"PATH": "/usr/bin:/bin"} if self.user else {})
        with tempfile.TemporaryFile() as job:
            pickle.dump(self.job(command, **fields), job)
            job.seek(0)
            script = [python, "-B", self.source_copy / DRIVER.name]
            return subprocess.Popen(
                script,
                stdin=job,
                stdout=subprocess.PIPE,
                cwd="/",
                env=env,
                start_new_session=True,
                **identity,
            )


@pytest.fixture
def open_folder():
    """A folder that every user can enter, unlike `tmp_path`."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        os.chmod(name, 0o777)
        yield Path(name)


@pytest.fixture(scope="session")
def source_copy():
    """A copy of the source that another user can read."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        for package in (trialfleet_core, trialfleet_workers):
            shutil.copytree(package.__path__[0], Path(name, package.__name__))
        for module in (DRIVER, typing_extensions.__file__):
            shutil.copy(module, name)
        subprocess.run(["chmod", "-R", "a+rX", name], check=True)
        yield Path(name)


@pytest.fixture(scope="session")
def resolved_image():
    return find("sandbox", "podman")().prepare(base_image(), threading.Event())


@pytest.fixture
def make_box(request, open_folder, source_copy):
    return lambda name: Box(
        name, open_folder, source_copy, request.getfixturevalue("resolved_image") if name == "podman" else {}
    )


@pytest.fixture(params=["process", *CONFINING])
def box(request, make_box):
    return make_box(request.param)


@pytest.fixture(params=CONFINING)
def confined(request, make_box):
    return make_box(request.param)


def _until(condition):
    deadline = time.monotonic() + 90
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


@pytest.fixture
def until():
    return _until


class Sleepers:
    """Processes of one test, told from all others by how long they ask to sleep."""

    def __init__(self):
        self.seconds = f"200.{uuid.uuid4().int % 10**12}"
        self.command = f"sleep {self.seconds}"

    def alive(self):
        wanted = ["sleep", self.seconds]
        return [one for one in psutil.process_iter(["cmdline"]) if one.info["cmdline"] == wanted]

    def wait_for(self, count):
        _until(lambda: len(self.alive()) >= count)

    def started_here(self):
        """One that descends from this process, and so may be signalled."""
        return _until(lambda: set(psutil.Process().children(recursive=True)) & set(self.alive())).pop()


@pytest.fixture
def sleepers():
    """Any that a failing test leaves behind end by themselves."""
    return Sleepers()


class BoundEvaluator:
    """An evaluator that has been bound to a study in `folder`."""

    def __init__(self, folder, kind, keys, params, tables):
        if keys.get("isolation") == "podman":
            keys.setdefault("image", base_image())
        self.params, self.scratch = params, folder.parent / "scratch"
        self.evaluator = find("evaluator", kind).parse(keys, "evaluator")
        self.pinning = pinning_for(folder, **tables)
        self.pinning.columns = [Column(name, "category", (value,)) for name, value in params.items()]
        self.traits = self.evaluator.bind(self.pinning)

    def request(self, cases="search"):
        return EvaluateRequest(Option.of(self.params), list(self.pinning.study.metrics), 7, cases)

    def fresh_context(self, **fields):
        self.context = context_for(self.scratch, self.pinning, self.traits, **fields)
        return self.context

    def __call__(self, cases="search", **fields):
        sealed = self.pinning.sealed if cases == "sealed" else {}
        return self.evaluator.evaluate(self.request(cases), self.fresh_context(sealed=sealed, **fields))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "study").mkdir()
    return tmp_path / "study"


@pytest.fixture
def bound(folder):
    """`bound("shell text" or [arguments], **keys)`, or `bound(function=...)`; `write` makes files first."""

    def bind(command=None, params=None, tables=None, write=None, **keys):
        for name, text in (write or {}).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        if command is not None:
            keys["command"] = ["sh", "-c", command] if isinstance(command, str) else command
        kind = "python" if "function" in keys else "command"
        return BoundEvaluator(folder, kind, keys, params or {"x": 2}, tables or {})

    return bind
