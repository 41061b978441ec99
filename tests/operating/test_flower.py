import re
import shutil
import signal
import socket
import subprocess
from urllib.parse import quote

import psutil
import pytest
from playwright.sync_api import sync_playwright

from operating.web import ask
from support.desk import SCORE, Desk
from support.servers import RedisServer, free_port, wait_for
from trialfleet.fleet.flower_tasks import LOST, TaskStates
from trialfleet_core.digests import encode
from trialfleet_core.errors import FaultKind
from trialfleet_core.protocol.messages import AttemptMessage, Report, TaskError, TaskMessage
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_workers.runtime.task_result import task_result

PASSWORD = "open-sesame"


def start(desk, *flags, **how):
    flower = desk.start("flower", "--port", 0, *flags, **how)

    def port():
        assert flower.popen.poll() is None, flower.err
        return re.search(r"Flower ready at http://\S+:(\d+)", flower.err)

    flower.port = int(wait_for(port, "Flower to start")[1])
    return flower


def tls_redis(folder):
    """A Redis with a password, and a URL for its TLS port."""
    key, certificate, port = folder / "key.pem", folder / "certificate.pem", free_port()
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*request.split(), *names], check=True, capture_output=True)
    tls = ["--tls-port", str(port), "--tls-cert-file", certificate, "--tls-key-file", key]
    server = RedisServer(*tls, "--tls-auth-clients", "no", "--requirepass", PASSWORD)
    return server, f"rediss://:{PASSWORD}@127.0.0.1:{port}/0?ssl_ca_certs={certificate}"


def test_flower_shows_a_fleet_over_tls_and_gives_nothing_away(tmp_path):
    server, url = tls_redis(tmp_path)
    desk = Desk(tmp_path, broker=url)
    try:
        with server:
            flower = start(desk)
            wait_for(lambda: ask(flower.port, "/api/workers?refresh=1").status == 200)
            desk.worker(slots=1)
            desk.run(design={"rounds": 1})
            [worker] = wait_for(lambda: ask(flower.port, "/api/workers").json, "a worker that joined late")
            check_api(flower.port, worker)
            check_pages(flower.port)
            check_guards(flower, worker)
            flower.signal(signal.SIGTERM)
            assert PASSWORD not in str(flower.finish(0))
    finally:
        desk.close()


def check_api(port, worker):
    def queues():
        return {queue["name"] for queue in ask(port, "/api/queues/length").json["active_queues"]}

    wait_for(lambda: queues() == {"forecast", "allocate", "evaluate"}, "the pools' queues")
    shown = r"'run': 'small-\w+', 'phase': 'forecast', 'arm': '\w+'"
    wait_for(lambda: re.search(shown, ask(port, "/api/tasks").text), "a task's run, phase and arm")
    wait_for(lambda: "broker_url" in ask(port, f"/api/workers?refresh=1&workername={quote(worker)}").text)
    for path in ("/", "/broker", f"/worker/{worker}", "/api/workers", "/api/tasks", "/metrics"):
        answer = ask(port, path)
        assert answer.status == 200
        assert PASSWORD not in answer.text, path


def check_pages(port):
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-quic"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet).new_page()
        page.set_default_timeout(90_000)
        page.goto(f"http://127.0.0.1:{port}/tasks")
        cell = page.locator("td", has_text=re.compile(r"^forecast / \w+ / small-\w+$")).first
        assert cell.evaluate("cell => cell.scrollWidth <= cell.clientWidth"), "the arm is cut off"


def check_guards(flower, worker):
    listening = [c.laddr.ip for c in psutil.Process(flower.pid).net_connections() if c.status == "LISTEN"]
    assert listening == ["127.0.0.1"]
    assert ask(flower.port, f"/api/worker/shutdown/{worker}", "POST").status == 403
    assert ask(flower.port, "/api/task/send-task/trialfleet.evaluate", "POST").status == 403
    assert "Access-Control-Allow-Origin" not in ask(flower.port, "/api/tasks").headers
    assert ask(flower.port, "/api/tasks", Host="elsewhere.test").status == 403
    assert ask(flower.port, "/api/tasks", Host="localhost:8080").status == 200


def test_under_a_path_failures_and_lost_tasks_are_found_and_lead_to_their_run(desk, redis_server):
    desk.set(broker=redis_server.url, dashboard_url="https://trials.test/board/")
    flower = start(desk, "--url-prefix", "/ops/flower/")
    assert f":{flower.port}/ops/flower/ " in flower.err
    worker = desk.worker(slots=1, env={"CANARY": "made-up-secret"})

    def get(path):
        return ask(flower.port, f"/ops/flower{path}")

    def tasks(state):
        return get(f"/api/tasks?state={state}").json

    wait_for(lambda: get("/workers?json=1").json["data"], "Flower to see the worker")
    ending = "if x == 1: sys.exit(\"<b>it's</b> \" + os.environ['CANARY'])\n" + SCORE
    keys = {"options": {"grid": {"x": [1, 2], "y": [0]}}, "design": {"sample": 2, "rounds": 0}}
    run = desk.run(evaluator=desk.program(ending, env=["CANARY"]), **keys)["run"]
    [failed] = wait_for(lambda: tasks("FAILURE"), "the failure").values()
    [option] = [line["option"] for line in desk.export(run) if line["status"] == "failed"]
    assert failed["result"].endswith(f"<b>it's</b> {'*' * 14} (option {option}: x = 1, y = 0)")
    page = get(f"/task/{failed['uuid']}").text
    assert f'href="https://trials.test/board/runs/{run}/"' in page and "<b>it" not in page
    links = set(re.findall(r'(?:href|src)="(/[^"]*)"', page))
    assert len(links) > 5 and all(link.startswith("/ops/flower/") for link in links)
    assert all(ask(flower.port, link).status == 200 for link in links if ".js?" in link or ".css?" in link)
    assert ask(flower.port, "/tasks").status == get("").status == get("/metrics").status == 200

    desk.run(code=3, name="absent", evaluator={"kind": "command", "command": ["no-such-program"]}, **keys)
    wait_for(lambda: "no-such-program" in str(tasks("FAILURE")), "the missing program")

    desk.shut_gate(after=0)
    desk.start("run", desk.study(name="slow", evaluator=desk.program(), **keys))
    [running] = wait_for(lambda: [one for one in tasks("STARTED") if one.startswith("slow")], "a task")
    worker.kill()
    wait_for(lambda: running in tasks("FAILURE"), "the task to be lost")
    [seen] = get("/workers?json=1").json["data"]
    assert (seen["active"], seen["status"], seen["task-failed"]) == (0, False, len(tasks("FAILURE")))
    assert not tasks("STARTED")


def test_a_task_that_was_taken_for_lost_ends_as_its_worker_reports():
    states = TaskStates(max_tasks_in_memory=10)

    def happens(kind, **fields):
        common = {"hostname": "w", "uuid": "t", "timestamp": 1, "local_received": 1, "clock": 1}
        states.event({"type": kind, **common, **fields})
        return states.tasks["t"].state, states.tasks["t"].exception, states.counter["w"]["task-failed"]

    happens("task-started")
    assert happens("worker-online", active=1) == ("STARTED", None, 0)
    assert happens("worker-online", active=0) == ("FAILURE", LOST, 1)
    assert happens("task-succeeded", result="'1 of 1 done'") == ("SUCCESS", None, 0)


def test_a_batch_names_every_failed_option_and_no_secret(monkeypatch):
    monkeypatch.setenv("CANARY", "made-up-secret")
    tasks = [TaskMessage(f"k{n}", {"option": f"{n:016x}", "params": {"x": n}}, ()) for n in range(43)]
    message = AttemptMessage("ledger", "run", 1, "job", "evaluate", None, 1, tasks, secrets={"CANARY": False})
    outcomes = [Outcome("timeout", reason="too slow\nits output")] * 40 + [Outcome("pruned")]
    results = {task.key: encode(one.to_json()).decode() for task, one in zip(tasks, outcomes, strict=False)}
    errors = [TaskError("k41", FaultKind.STOPPED, "cancelled")]
    text = task_result(message, Report(1, "host", 0, results=results, task_errors=errors))
    assert text.startswith("failed: 40 of 43: too slow (option") and "its output" not in text
    assert [task.args["option"] in text for task in tasks] == [True] * 40 + [False] * 3
    errors = [TaskError("k42", FaultKind.TRANSIENT, "the plug-in raised KeyError: made-up-secret")]
    assert "KeyError: ***" in task_result(message, Report(1, "host", 0, task_errors=errors))


def test_a_path_that_is_no_path_is_refused(desk):
    assert "a path such as /flower" in desk.call("flower", "--url-prefix", "/a(b", code=2).err


def test_a_login_guards_the_pages_the_api_and_the_metrics(desk, redis_server):
    desk.set(broker=redis_server.url, flower_auth="me:a,b:c")
    flower = start(desk, "--address", "127.0.0.2", "--url-prefix", "under")
    for path in ("/", "/tasks", "/api/workers", "/metrics", "/under/metrics", "/under/tasks"):
        logins = (None, "me:wrong", "me:a,b:c")
        answers = [
            ask(flower.port, path, login=login, address="127.0.0.2", Host="a.test") for login in logins
        ]
        assert [answer.status for answer in answers] == [401, 401, 200], path
    assert "a,b:c" not in flower.err


def test_a_port_in_use_is_named_with_its_flag(desk, redis_server):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        said = desk.start("flower", "--broker", redis_server.url, "--port", port).finish(2).err
    assert said == f"error: port {port} is in use on 127.0.0.1; choose another with --port\n"


# No broker is set in these, so nothing would listen even if the check were gone.
@pytest.mark.parametrize("address", ["0.0.0.0", "::", "", "0", "192.0.2.1", "localhost.test"])
def test_another_address_needs_a_login(desk, address):
    assert "needs a login" in desk.call("flower", "--address", address, code=2).err


@pytest.mark.parametrize("auth", ["", "sesame", "me:", ":sesame", "me:sésame"])
def test_a_login_needs_a_user_and_a_password(desk, auth):
    said = desk.call("flower", "--auth", auth, code=2).err
    assert "must be USER:PASSWORD" in said
    assert "same" not in said
