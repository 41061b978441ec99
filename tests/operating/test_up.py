import json
import os
import re
import signal
import socket
import sys
from contextlib import chdir, suppress
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest

from operating.web import ask
from support.desk import Process
from support.servers import free_port, wait_for
from trialfleet.fleet.local_fleet import LocalFleet, WebPorts, private_broker
from trialfleet.fleet.services import Service
from trialfleet.fleet.settings import Settings, folder_defaults
from trialfleet_core.errors import TrialfleetError


@pytest.fixture
def desk(desk):
    """A terminal with no settings at all."""
    del desk.env["TRIALFLEET_LEDGER"]
    return desk


def start(desk, *flags):
    """By the installed script, which unlike `python -m` does not import from the user's folder."""
    command = [Path(sys.executable).with_name("trialfleet"), "up", "--workers=1", "--lease-seconds=2"]
    command += ["--dashboard-port=0", *flags]
    desk.processes.append(up := Process(list(map(str, command)), desk.folder, desk.env, "up"))

    def ready():
        assert up.popen.poll() is None, up.err
        return "submit" in up.paths[0].read_text()

    wait_for(ready, "the ready line")
    return up


def family(up):
    """Its descendants, and whatever else is in their sessions."""
    sessions, found = set(), []
    for child in psutil.Process(up.pid).children(recursive=True):
        with suppress(ProcessLookupError):
            sessions.add(os.getsid(child.pid))
    for process in psutil.process_iter():
        with suppress(ProcessLookupError):
            if os.getsid(process.pid) in sessions:
                found.append(process)
    return found


def running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def part(up, word):
    [found] = [child for child in psutil.Process(up.pid).children() if word in " ".join(child.cmdline())]
    return found


def test_a_run_outlasts_its_fleet_and_no_process_does(desk):
    ledger, port = ("--ledger", "sqlite:///elsewhere.db"), free_port()
    desk.write("redis.py", "raise SystemExit('a file of the user was imported')")
    up = start(desk, *ledger, "--flower-port", port, "--gpus", "7")
    assert f"Flower: http://127.0.0.1:{port}\n" in up.paths[0].read_text()
    assert "already up" in desk.call("up", code=2).err

    desk.shut_gate(after=2)
    run = desk.call("submit", desk.study(evaluator=desk.program())).out.strip()
    wait_for(lambda: len(desk.starts()) == 3, "an evaluation to be running")
    wait_for(lambda: desk.call("status", run, "--json").json["evaluations"] == 2, "two results")
    assert not (desk.folder / ".trialfleet/ledger.db").exists()

    secret = desk.folder / ".trialfleet/fleet.json"
    password = urlsplit(json.loads(secret.read_text())["broker"]).password
    processes = family(up)
    assert desk.starts()[-1][1] in {process.pid for process in processes}
    assert psutil.Process(desk.starts()[-1][1]).environ()["CUDA_VISIBLE_DEVICES"] == "7"
    assert secret.stat().st_mode & 0o077 == 0
    assert password not in str([p.cmdline() for p in processes]) + up.err + up.paths[0].read_text()
    listening = {c.laddr.ip for p in processes for c in p.net_connections() if c.status == "LISTEN"}
    assert listening == {"127.0.0.1"}

    up.signal(signal.SIGKILL)
    wait_for(lambda: not any(map(running, processes)), "every process to end")
    assert "queues" not in desk.call("status", "--json").json

    desk.open_gate()
    up = start(desk, *ledger, "--flower-port", port)
    assert desk.call("wait", run, "--json").json["state"] == "finished"
    seeds = [seed for seed, _ in desk.starts()]
    assert [seeds.count(seed) for seed in seeds[:3]] == [1, 1, 2]

    dashboard = int(re.search(r"Dashboard: http://127.0.0.1:(\d+)", up.paths[0].read_text())[1])
    assert ask(dashboard, f"/api/runs/{run}").json["state"] == "finished"
    wait_for(lambda: "evaluate-" in ask(dashboard, "/fleet").text, "the dashboard to list the workers")

    def pools_seen():
        tasks = ask(port, "/api/tasks").json.values()
        return {(task["name"], task["worker"].partition("-")[0]) for task in tasks if task["name"]}

    pools = {"forecast", "allocate", "evaluate"}
    wait_for(lambda: pools_seen() == {(f"trialfleet.{pool}", pool) for pool in pools}, "each pool's tasks")
    wait_for(lambda: {name.partition("-")[0] for name in ask(port, "/api/workers").json} == pools, "pools")

    worker, redis = part(up, "--pool evaluate"), part(up, "redis-server")
    slot = worker.children()[0]
    worker.kill()
    redis.kill()
    wait_for(lambda: up.err.count("was killed by SIGKILL; starting it again") == 2, "two restarts")
    wait_for(lambda: not running(slot), "the slot of the dead worker to end")
    desk.call("wait", desk.call("submit", desk.study(name="next", design={"rounds": 1})).out.strip())

    processes = family(up)
    up.signal(signal.SIGINT, group=True)
    up.finish(130)
    wait_for(lambda: not any(map(running, processes)), "every process to end")
    assert not secret.exists()


def test_sigterm_while_starting_leaves_nothing(desk):
    up = desk.start("up", "--flower-port", 0)
    wait_for(lambda: len(psutil.Process(up.pid).children()) == 7, "every part to be started")
    processes = family(up)
    up.signal(signal.SIGTERM)
    assert "error" not in up.finish(0).err
    wait_for(lambda: not any(map(running, processes)), "every process to end")


def test_a_missing_redis_is_named_with_its_remedy(desk):
    desk.env["PATH"] = str(desk.folder)
    assert "apt-get install redis-server" in desk.call("up", code=2).err


def test_a_redis_that_cannot_start_is_quoted(desk):
    desk.write("redis-server", "#!/bin/sh\necho no room; exit 7").chmod(0o755)
    desk.env["PATH"] = str(desk.folder)
    said = desk.call("up", "--flower-port", 0, code=1).err
    assert "redis | no room\nerror: redis exited with code 7" in said


def test_a_port_in_use_is_named_with_its_flag(desk):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        said = desk.call("up", "--flower-port", port, code=2).err
    assert re.search(f"port {port} is in use.*--flower-port", said)


def test_a_wrong_ledger_is_refused_before_anything_starts(desk):
    said = desk.call("up", "--flower-port", 0, "--ledger", "mysql://me:hunter2@127.0.0.1/db", code=2).err
    assert "is neither a path" in said
    assert "hunter2" not in said
    assert not (desk.folder / ".trialfleet/redis.conf").exists()


def test_a_service_that_keeps_dying_ends_the_fleet_unless_it_is_flower():
    def say(line):
        said.append(line)
        if "goes on without it" in line:
            fleet._services["coordinator"] = Service("coordinator", ["false"], os.environ, print)

    said = []
    fleet = LocalFleet(Settings.given(broker=private_broker()), WebPorts(0, 0), [], say)
    fleet._services["flower"] = Service("flower", ["false"], os.environ, print)
    with pytest.raises(TrialfleetError, match="coordinator exited with code 1, and keeps dying"):
        fleet.keep_alive()
    assert said.count("warning: coordinator exited with code 1; starting it again") == 4


def test_flags_and_variables_come_before_the_fleet_in_this_folder(tmp_path, monkeypatch):
    for name in ("LEDGER", "BROKER", "LEASE_SECONDS"):
        monkeypatch.delenv(f"TRIALFLEET_{name}", raising=False)
    with chdir(tmp_path):
        fleet = Settings.given("sqlite:///fleet.db", private_broker(), 3)
        with folder_defaults(fleet):
            assert Settings.given() == fleet
            monkeypatch.setenv("TRIALFLEET_LEDGER", "sqlite:///variable.db")
            assert (Settings.given().ledger, Settings.given().broker) == (
                "sqlite:///variable.db",
                fleet.broker,
            )
            assert Settings.given("sqlite:///flag.db").ledger == "sqlite:///flag.db"
        assert Settings.given().broker is None
