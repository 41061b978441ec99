"""A user's folder and terminal: studies, commands, and the processes of a fleet."""

import io
import json
import os
import signal
import subprocess
import sys
import textwrap
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from unittest import mock

from support.forking import Forked
from support.playing import small_design
from support.servers import wait_for
from trialfleet.cli.main import main
from trialfleet.ledger.store import Ledger
from trialfleet.results.history import History

TRIALFLEET = [sys.executable, "-m", "trialfleet"]
# A real program, quick and deterministic. It notes each start in a file, and waits while a gate is shut.
BENCH = """
import json, os, sys, time
request = json.load(sys.stdin)
x, y = request["params"]["x"], request["params"]["y"]
folder = sys.argv[1]
with open(folder + "/starts", "a") as log:
    log.write(f"{request['seed']} {os.getpid()}\\n")
place = [line.split()[1] for line in open(folder + "/starts")].index(str(os.getpid()))
while os.path.exists(folder + "/gate") and place >= int(open(folder + "/after").read()):
    time.sleep(0.02)
"""
SCORE = 'print(json.dumps({"score": -((x - 3) ** 2) - (y - 2) ** 2 + request["seed"] % 100 / 1000}))'


def scored_with_later_cost(score, cost):
    """An ending for `BENCH` that prints a cost only once the desk has a file named `costs`."""
    costs = f'{{"cost": {cost}}} if os.path.exists(folder + "/costs") else {{}}'
    return f'print(json.dumps({{"score": {score}}} | ({costs})))'


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(toml, value)) + "]"
    return json.dumps(str(value) if isinstance(value, os.PathLike) else value, ensure_ascii=False)


@dataclass
class Done:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]


class Process:
    """A process in a session of its own, with its output in files."""

    def __init__(self, command, folder, env, name):
        self.paths = [folder / f".{name}.{stream}" for stream in ("out", "err")]
        if command[:3] == TRIALFLEET and env.get("PYTHONPATH") == os.environ.get("PYTHONPATH"):
            self.popen = Forked(command[3:], folder, env, self.paths)
        else:
            with self.paths[0].open("w") as out, self.paths[1].open("w") as err:
                streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
                self.popen = subprocess.Popen(command, cwd=folder, env=env, start_new_session=True, **streams)
        self.pid = self.popen.pid

    @property
    def err(self):
        return self.paths[1].read_text()

    def signal(self, number, group=False):
        (os.killpg if group else os.kill)(self.pid, number)

    def wait(self):
        wait_for(lambda: self.popen.poll() is not None, "a process to end", 200)
        return self.popen.returncode

    def finish(self, code=0):
        done = Done(self.wait(), self.paths[0].read_text(), self.err)
        assert code is None or done.code == code, done
        return done

    def kill(self):
        if self.popen.poll() is None:
            with suppress(ProcessLookupError):
                self.signal(signal.SIGKILL, group=True)
        self.wait()


class Desk:
    def __init__(self, folder, **settings):
        self.folder = folder
        folder.mkdir(exist_ok=True)
        self.processes = []
        self.env = {
            k: v for k, v in os.environ.items() if not k.startswith(("TRIALFLEET_", "PYTHONDONTWRITE"))
        }
        self.set(**{"ledger": f"sqlite:///{folder}/.trialfleet/ledger.db", **settings})

    def set(self, **settings):
        self.env |= {f"TRIALFLEET_{name.upper()}": str(value) for name, value in settings.items()}

    def close(self):
        for process in self.processes:
            process.kill()

    def write(self, name, text):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def study(self, file="study.toml", **tables):
        """Write a small study of a table. `design` adds to the defaults; other tables replace them."""
        rows = (f"{x},{y},{-((x - 3) ** 2) - (y - 2) ** 2 + x * y / 100}" for x in range(8) for y in range(6))
        if not (self.folder / "table.csv").exists():
            self.write("table.csv", "\n".join(["x,y,score", *rows]))
        study = {
            "name": "small",
            "options": {"grid": {"x": list(range(8)), "y": list(range(6))}},
            "metrics": {"score": "max"},
            "forecaster": {"kind": "random"},
            "evaluator": {"kind": "table", "file": "table.csv"},
            **tables,
            "design": small_design(tables.get("design", {})),
        }
        self.write(
            file, "".join(f"{key} = {toml(value)}\n" for key, value in study.items() if value is not None)
        )
        return file

    def program(self, ending=SCORE, name="bench.py", **keys):
        """An `[evaluator]` table for `BENCH`, followed by `ending`."""
        self.write(name, BENCH + textwrap.dedent(ending))
        return {
            "kind": "command",
            "command": [sys.executable, "-S", name, self.folder],
            "files": [name],
            **keys,
        }

    def shut_gate(self, after):
        """Once this many evaluations have started, further ones wait inside the program."""
        self.write("after", str(after))
        (self.folder / "gate").touch()

    def open_gate(self):
        (self.folder / "gate").unlink()

    def starts(self):
        """The seed and process id of each evaluation that has started, in order."""
        path = self.folder / "starts"
        return (
            [tuple(map(int, line.split())) for line in path.read_text().splitlines()] if path.exists() else []
        )

    def call(self, *arguments, code=0):
        """Run a command in this process, which saves a second of imports."""
        out, err = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True), io.StringIO()
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        argv = mock.patch.object(sys, "argv", ["trialfleet", *map(str, arguments)])
        with chdir(self.folder), mock.patch.dict(os.environ, self.env, clear=True), argv:
            try:
                with redirect_stdout(out), redirect_stderr(err):
                    main()
            except SystemExit as end:
                done = Done(
                    int(end.code or 0), out.buffer.getvalue().decode(errors="replace"), err.getvalue()
                )
            finally:
                for number, handler in handlers.items():
                    signal.signal(number, handler)
        assert code is None or done.code == code, done
        return done

    def run(self, *flags, code=0, **tables):
        """Write a study, run it, and return its summary."""
        return self.call("run", self.study(**tables), "--json", *flags, code=code).json

    def export(self, run, *flags):
        return self.call("export", run, "--format", "jsonl", *flags).lines

    def start(self, *arguments, prefix=(), env=None):
        """Start a command as a real process. It is killed when the test ends."""
        command = [*prefix, *TRIALFLEET, *map(str, arguments)]
        name = f"{arguments[0]}-{len(self.processes)}"
        self.processes.append(process := Process(command, self.folder, self.env | (env or {}), name))
        return process

    def worker(self, *flags, slots=2, **how):
        """Start a worker, and wait until the fleet lists it."""
        process = self.start("worker", "--concurrency", slots, *flags, **how)

        def listed():
            assert process.popen.poll() is None, process.err
            return f"-{process.pid}@" in self.call("status", "--json").out

        wait_for(listed, "a worker to join")
        return process

    @contextmanager
    def history(self, run):
        with Ledger(self.env["TRIALFLEET_LEDGER"], create=False) as ledger:
            yield History(ledger, ledger.run(run))

    def row(self, run):
        with self.history(run) as history:
            return history.row
