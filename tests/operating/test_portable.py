"""The path that macOS takes, forced on Linux with TRIALFLEET_PORTABLE=1. No test here has run on a Mac."""

import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from operating.test_up import start
from support.desk import Process
from support.scene import DESIGN, alive
from support.servers import wait_for
from trialfleet.ledger.disk import listed_file_system
from trialfleet_workers.sandboxes import ps
from trialfleet_workers.sandboxes.interface import Limits

DRIVER = Path(__file__).parents[1] / "sandboxes/driver.py"
FORCED = {"TRIALFLEET_PORTABLE": "1"}


@pytest.fixture
def run(tmp_path):
    """Run a program in a process of its own, since supervisors are kept for later programs."""

    def run(command, kind="process", terminal=False, **limits):
        command = ["sh", "-c", command] if isinstance(command, str) else command
        job = (
            kind,
            tmp_path,
            command,
            {},
            {"limits": Limits(**{"seconds": 60, **limits}), "terminal": terminal},
        )
        env = FORCED | {"PATH": "/usr/bin:/bin"}
        done = subprocess.run([sys.executable, DRIVER], input=pickle.dumps(job), capture_output=True, env=env)
        assert not done.stderr
        return pickle.loads(done.stdout)

    return run


@pytest.mark.parametrize(("last", "cause"), [("exit", "exit"), ("wait", "time")])
def test_children_and_orphans_end_with_their_program(run, last, cause):
    own_group = "bash -c 'set -m; sleep 60 & echo $!'"
    own_session = "setsid sleep 60 & echo $!" if last == "wait" else "true"
    ran = run(
        f"sleep 60 & echo $!; {own_group}; {own_session}; {last}", seconds=0.5 if last == "wait" else 60
    )
    assert ran.ending.cause == cause
    assert not any(alive(int(pid)) for pid in ran.stdout.split())


def test_a_process_that_was_listed_is_still_found_after_it_has_lost_its_parent_and_session():
    script = "setsid sleep 60 & echo $!; read line"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["sh", "-c", script], start_new_session=True, **pipes) as program:
        (tree := ps.PsDescendants()).follow(program.pid)
        child = int(program.stdout.readline())
        assert {one.pid for one in tree()} == {program.pid, child}
    found = [(one.pid, one.parent) for one in tree()]
    os.kill(child, signal.SIGKILL)
    assert found == [(child, os.getpid())]


def test_limits_hold_and_a_terminal_is_given(run):
    hungry = "import os, time\nos.fork()\nkept = b'x' * 50 * 2**20\ntime.sleep(60)"
    assert run([sys.executable, "-Sc", hungry], memory_bytes=90 * 2**20).ending.cause == "memory"
    assert run("sleep 60 & sleep 60 & wait", processes=2).ending.cause == "processes"
    assert run("test -t 1 && echo yes", terminal=True).stdout == "yes\n"


@pytest.mark.slow
def test_a_busy_program_is_paused_to_keep_to_its_cpus(run):
    busy = [sys.executable, "-Sc", "import time\nwhile time.process_time() < 2.5: pass"]
    assert run(busy, cpus=0.25).ending.seconds > 6


@pytest.mark.parametrize("kind", ["bubblewrap", "podman"])
def test_a_sandbox_that_needs_linux_says_so(run, kind):
    assert "needs Linux" in run("true", kind).message


def test_what_ps_and_mount_print_on_macos_is_understood():
    one = ps.parse("  412     1 Ss+   10240 125:03.25 Mon Dec 28 09:15:02 2026    ")
    assert one[:6] == (412, 1, "S", 1, 7503.25, 10 * 2**20)
    assert ps.parse("7 1 R 4 1-02:00:03 Mon Dec 28 09:15:02 2026").cpu_seconds == 93603
    mounts = (
        "/dev/disk3s1s1 on / (apfs, sealed, local)\n//me@nas/lab on /Volumes/Lab (old) data (smbfs, nodev)\n"
        "nas:/home on /home type nfs4 (rw,relatime)\n"
    )
    paths = ("/Users/me/a.db", "/Volumes/Lab (old) data/a/b.db", "/home/a.db")
    assert [listed_file_system(Path(path), mounts) for path in paths] == ["apfs", "smbfs", "nfs4"]


@pytest.mark.parametrize("how", ["portable", pytest.param("start method", marks=pytest.mark.slow)])
def test_spawned_slots_do_the_work_and_end_with_their_killed_worker(desk, redis_server, how):
    desk.set(broker=redis_server.url, lease_seconds=2, portable=int(how == "portable"))
    if how == "start method":
        # Spawn is made the default, as on macOS. Once it is set, billiard fails to set it again in a slot.
        default = "from billiard import context as c; c._default_context._default_context = c.SpawnContext()"
        site = desk.write("site/sitecustomize.py", default)
        desk.env["PYTHONPATH"] = str(site.parent)
    desk.write("random.py", "raise SystemExit('a file of the user was imported')")
    seen = 'print(json.dumps({"score": len(os.environ.get("PYTHONSAFEPATH", ""))}))'
    study = desk.study(design=DESIGN, evaluator=desk.program(seen))
    script = Path(sys.executable).with_name("trialfleet")
    desk.processes.append(
        worker := Process([script, "worker", "--concurrency=1"], desk.folder, desk.env, "w")
    )
    summary = desk.call("run", study, "--json").json
    assert (summary["evaluations"], summary["best"]["metrics"]) == (9, {"score": 0})

    desk.shut_gate(after=9)
    desk.call("submit", desk.study(name="second", design=DESIGN, evaluator=desk.program()))
    desk.processes.append(Process([script, "coordinator"], desk.folder, desk.env, "c"))
    program = wait_for(lambda: desk.starts()[9:], "a program to start")[0][1]
    below = psutil.Process(worker.pid).children(recursive=True)
    assert sum("spawn_main" in " ".join(one.cmdline()) for one in below) == 1
    worker.signal(signal.SIGKILL)
    wait_for(lambda: not any(alive(pid) for pid in (program, *(one.pid for one in below))), "all to end")


@pytest.mark.slow
def test_up_runs_a_study_and_stops_quietly(desk):
    desk.set(portable=1)
    up = start(desk, "--flower-port=0")
    run = desk.call("submit", desk.study(design=DESIGN, evaluator=desk.program())).out.strip()
    assert desk.call("wait", run, "--json").json["evaluations"] == 9
    up.signal(signal.SIGTERM)
    assert all(line.startswith(("coordinator | ", "Stopping")) for line in up.finish().err.splitlines())


@pytest.mark.parametrize("code", ["import trialfleet.cli.main", "from trialfleet import run"])
def test_windows_is_told_to_use_wsl_before_anything_that_it_lacks_is_imported(code):
    windows = (
        "import sys; sys.platform = 'win32'; sys.modules.update(fcntl=None, resource=None, termios=None)"
    )
    done = subprocess.run([sys.executable, "-c", f"{windows}; {code}"], capture_output=True, text=True)
    assert done.returncode == 1 and "use WSL" in done.stderr
