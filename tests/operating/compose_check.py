"""The compose fleet for real, from a fresh copy of the project. `make fleet-test` runs these in order."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from dotenv import dotenv_values

from operating.stand_ins import ROOT, images
from support.desk import Desk
from support.servers import wait_for

pytestmark = pytest.mark.timeout(1800)

PROJECT = f"trialfleet-check-{os.getpid()}"
SERVICES = {"redis", "postgres", "coordinator", "forecast", "allocate", "evaluate", "dashboard", "flower"}
CONNECT = "import socket, sys; socket.create_connection((sys.argv[1], int(sys.argv[2])), 3)"
FETCH = """
import base64, sys, urllib.request
login = {"Authorization": "Basic " + base64.b64encode(sys.argv[2].encode()).decode()}
print(urllib.request.urlopen(urllib.request.Request(sys.argv[1], headers=login)).read().decode())
"""
# An evaluation waits until its container has a file, so the test decides how long the run lasts.
BENCH = """
import json, os, sys, time
x = json.load(sys.stdin)["params"]["x"]
open("/tmp/busy", "w").close()
while not os.path.exists("/tmp/go"):
    time.sleep(0.05)
print(json.dumps({"score": x}))
"""


class Site:
    """A copy of the project, and a network namespace in which all of its commands run."""

    def __init__(self, folder, namespace):
        self.folder = folder
        self.enter = ["nsenter", f"--target={namespace}", "--net"]
        kept = {k: v for k, v in os.environ.items() if not k.startswith(("TRIALFLEET_", "MAKE"))}
        path = os.pathsep.join(p for p in kept["PATH"].split(os.pathsep) if not p.startswith(sys.prefix))
        self.env = kept | {"COMPOSE_PROJECT_NAME": PROJECT, "PATH": path}

    def run(self, *command, check=True):
        done = subprocess.run(
            [*self.enter, *command], cwd=self.folder, env=self.env, capture_output=True, text=True
        )
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    def trialfleet(self, arguments):
        return self.run("sh", "-c", f". infra/.env && .venv/bin/trialfleet {arguments}").stdout

    def containers(self):
        """Each container's description, by a name such as evaluate_2."""
        label = f"label=com.docker.compose.project={PROJECT}"
        ids = self.run("podman", "ps", "--all", "--quiet", "--filter", label).stdout.split()
        found = json.loads(self.run("podman", "inspect", *ids).stdout) if ids else []
        return {container["Name"].removeprefix(f"{PROJECT}_"): container for container in found}

    def inside(self, name, *command):
        return self.run("podman", "exec", f"{PROJECT}_{name}", *command, check=False)

    def await_busy(self, name):
        wait_for(lambda: self.inside(name, "test", "-e", "/tmp/busy").returncode == 0, f"work on {name}")

    @property
    def secrets(self):
        return {k: v for k, v in dotenv_values(self.folder / "infra/.env").items() if "PASSWORD" in k}


def copy_project(folder):
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    stand_ins, folder = images(), tmp_path_factory.mktemp("project")
    copy_project(folder)
    holder = ["unshare", "--net", "sh", "-c", "ip link set lo up && echo up && exec cat"]
    with subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as namespace:
        assert namespace.stdout.readline() == b"up\n", "a network namespace needs root"
        site = Site(folder, namespace.pid)
        site.env |= stand_ins
        # Installing is the one step that needs the network, so it is done outside the namespace.
        subprocess.run(["make", ".venv/.compose"], cwd=folder, env=site.env, check=True)
        try:
            site.greeting = site.run("make", "fleet", f"BASE={stand_ins['BASE']}")
            yield site
        finally:
            for name in site.containers():
                site.run("podman", "rm", "--force", "--volumes", "--time=0", f"{PROJECT}_{name}", check=False)
            site.run("podman", "network", "rm", f"{PROJECT}_broker", f"{PROJECT}_ledger", check=False)
            site.run("podman", "volume", "rm", f"{PROJECT}_ledger", check=False)
            site.run("podman", "untag", f"localhost/{PROJECT}", check=False)


def lives(containers):
    return {name: (found["Id"], found["State"]["StartedAt"]) for name, found in containers.items()}


def test_make_fleet_starts_every_service_and_says_how_to_submit(site):
    assert {name.rpartition("_")[0] for name in site.containers()} == SERVICES
    assert ". infra/.env && .venv/bin/trialfleet submit study.toml" in site.greeting.stdout
    assert (site.folder / "infra/.env").stat().st_mode & 0o077 == 0
    assert not any(secret in str(site.greeting) for secret in site.secrets.values())


def test_nothing_runs_as_root_or_with_a_password_on_its_command_line(site):
    for name in site.containers():
        rows = site.run("podman", "top", f"{PROJECT}_{name}", "huser", "args").stdout.splitlines()[1:]
        assert rows, name
        assert not {row.split()[0] for row in rows} & {"root", "0"}, rows
        assert not any(secret in row for row in rows for secret in site.secrets.values())


def test_workers_and_flower_cannot_reach_the_database(site):
    containers = site.containers()
    [network] = containers["postgres_1"]["NetworkSettings"]["Networks"].values()
    for host in ("postgres", network["IPAddress"]):
        assert site.inside("coordinator_1", "python3", "-c", CONNECT, host, "5432").returncode == 0
    for name in ("forecast_1", "allocate_1", "evaluate_1", "flower_1"):
        assert site.inside(name, "python3", "-c", CONNECT, "redis", "6379").returncode == 0
        [own] = containers[name]["NetworkSettings"]["Networks"].values()
        for host, port in (("postgres", "5432"), (network["IPAddress"], "5432"), (own["Gateway"], "15432")):
            assert site.inside(name, "python3", "-c", CONNECT, host, port).returncode == 1, (name, host)
        assert site.secrets["POSTGRES_PASSWORD"] not in json.dumps(containers[name])


def test_redis_wants_its_password_and_evicts_nothing(site):
    assert "NOAUTH" in site.inside("redis_1", "redis-cli", "ping").stdout
    ask = "REDISCLI_AUTH=$REDIS_PASSWORD redis-cli config get maxmemory-policy save"
    words = site.inside("redis_1", "sh", "-c", ask).stdout.splitlines()
    assert dict(zip(words[::2], words[1::2], strict=True)) == {"maxmemory-policy": "noeviction", "save": ""}


def test_the_evaluate_pool_grows_and_shrinks_mid_run_and_nothing_else_restarts(site):
    desk = Desk(site.folder)
    desk.write("bench.py", BENCH)
    evaluator = {"kind": "command", "command": ["python3", "bench.py"], "files": ["bench.py"]}
    desk.study(evaluator=evaluator, forecaster={"kind": "gp"}, design={"sample": 8})
    run = site.trialfleet("submit study.toml").strip()
    site.await_busy("evaluate_1")
    before = lives(site.containers())

    site.run("make", "scale", "N=4")
    for name in ("evaluate_2", "evaluate_3", "evaluate_4"):
        site.await_busy(name)
    assert before.items() < lives(site.containers()).items()

    shrinking = subprocess.Popen([*site.enter, "make", "scale", "N=2"], cwd=site.folder, env=site.env)
    wait_for(lambda: json.loads(site.trialfleet("status --json"))["queues"]["evaluate"]["slots"] == 2)
    for name in ("evaluate_3", "evaluate_4"):
        pid = site.containers()[name]["State"]["Pid"]
        open(f"/proc/{pid}/root/tmp/go", "w").close()  # `podman exec` refuses a container that is stopping
    assert shrinking.wait() == 0
    assert lives(site.containers()) == before
    wait_for(lambda: json.loads(site.trialfleet(f"status {run} --json"))["evaluations"] == 2, "their results")

    for name in ("evaluate_1", "evaluate_2"):
        site.inside(name, "touch", "/tmp/go")
    assert json.loads(site.trialfleet(f"wait {run} --json --timeout 600"))["state"] == "finished"
    site.trialfleet(f"verify {run}")


def test_flower_wants_its_login_and_lists_each_pools_tasks(site):
    fetch = [sys.executable, "-c", FETCH, "http://127.0.0.1:5555/api/tasks"]
    assert "401" in site.run(*fetch, "trialfleet:wrong", check=False).stderr
    tasks = json.loads(site.run(*fetch, f"trialfleet:{site.secrets['FLOWER_PASSWORD']}").stdout)
    pools = {task["name"].removeprefix("trialfleet.") for task in tasks.values()}
    assert pools == {"forecast", "allocate", "evaluate"}


def test_the_dashboard_wants_its_login_and_lists_the_run(site):
    fetch = [sys.executable, "-c", FETCH, "http://127.0.0.1:8484/api/runs"]
    assert "401" in site.run(*fetch, "trialfleet:wrong", check=False).stderr
    [run] = json.loads(site.run(*fetch, f"trialfleet:{site.secrets['DASHBOARD_PASSWORD']}").stdout)
    assert run["state"] == "finished"


def test_make_fleet_again_restarts_only_what_a_new_release_changes(site):
    before = lives(site.containers())
    site.run("make", "fleet")
    assert lives(site.containers()) == before

    (site.folder / "core/trialfleet_core/news.py").write_text("")
    site.run("make", "fleet")
    after = lives(site.containers())
    assert after.keys() == before.keys()
    assert {name for name in after if after[name] == before[name]} == {"redis_1", "postgres_1"}


def test_fleet_down_leaves_only_the_ledger(site):
    dump = site.inside("postgres_1", "pg_dump", "-U", "trialfleet", "trialfleet")
    assert "small-" in dump.stdout
    site.run("make", "fleet-down")
    assert not site.containers()
    assert PROJECT not in site.run("podman", "network", "ls").stdout
    assert "make fleet" in site.run("make", "scale", "N=3", check=False).stderr

    site.run("make", "fleet", "N=1")
    assert json.loads(site.trialfleet("status small --json"))["state"] == "finished"
