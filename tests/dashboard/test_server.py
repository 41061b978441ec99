"""The dashboard over HTTP: its routes for programs, and whom it answers."""

import re
import shutil
import signal
import socket

import pytest

from operating.web import ask
from support.dashboard import Dashboard
from support.servers import wait_for

# Each evaluation waits until the test lets its option end.
HELD = """
while not os.path.exists(f"{folder}/go-{x}"):
    time.sleep(0.02)
print(json.dumps({"score": x, "cost": 1}))
"""


def test_it_starts_before_the_ledger_and_only_appends_the_lines_of_an_active_run(desk):
    site = Dashboard(desk)
    assert site.get("/api/runs").json == [] and "No runs yet" in site.page("/")
    assert site.get("/api/runs/small").status == 404 and not (desk.folder / ".trialfleet").exists()

    first = [{"x": x, "y": 0} for x in range(3)]
    design = {"kind": "async", "parallel": 3, "sample": 0, "first": first, "evaluations": 3}
    study = desk.study(evaluator=desk.program(HELD), design=design, metrics={"score": "max", "cost": "min"})
    running = desk.start("run", study)
    wait_for(lambda: len(desk.starts()) == 3)
    seen = []

    def next_lines():
        path = f"/api/runs/small/evaluations?after={len(seen)}"
        wait_for(lambda: site.get(path).json)
        return site.get(path).json

    for x in (1, 2):
        desk.write(f"go-{x}", "")
        seen += next_lines()
        assert site.get("/api/runs/small/evaluations").json == seen == desk.export("small")
    assert site.get("/api/runs/small").json == desk.call("status", "small", "--json").json
    desk.write("go-0", "")
    running.finish()
    lines = site.get("/api/runs/small/evaluations?after=0").json
    assert [(line["params"]["x"], line["pareto"]) for line in lines] == [(1, False), (2, True), (0, False)]
    assert site.get("/api/runs/small/evaluations?after=9").json == []
    assert site.get("/api/runs").json == [desk.call("status", "small", "--json").json]
    for after in ("-1", "x", ""):
        answer = site.get(f"/api/runs/small/evaluations?after={after}")
        assert answer.status == 400 and '{"error": "after must be' in answer.text

    shutil.rmtree(desk.folder / ".trialfleet")
    assert site.get("/api/runs").json == []
    run = desk.call("submit", study).out.strip()
    assert site.get(f"/api/runs/{run}/evaluations").json == []
    site.process.signal(signal.SIGINT)
    assert site.process.finish(0).err == ""


def test_an_action_needs_the_token_and_the_dashboards_own_origin_and_host(desk):
    run = desk.call("submit", desk.study()).out.strip()
    site = Dashboard(desk, "--url", "https://example.org/trials")
    cancel, token = f"/runs/{run}/actions/cancel", {"token": site.token(run)}
    refused = [
        site.post(cancel, {}),
        site.post(cancel, {"token": "é"}),
        site.post(cancel, token, Origin=None),
        site.post(cancel, token, Origin="http://127.0.0.1:1"),
        site.post(cancel, token, Origin="http://other.example", Host="other.example"),
        site.get("/api/runs", Host="other.example"),
    ]
    assert [answer.status for answer in refused] == [403] * len(refused)
    assert site.get(cancel).status == 405 and desk.row(run).state == "queued"

    page = site.page(f"/trials/runs/{run}/", Host="example.org")
    assert 'href="../../static/style.css"' in page and not re.search(r'(href|src|action)="(/|http)', page)
    assert site.get("/trials").headers["Location"] == "./trials/"
    assert site.post(f"/trials{cancel}", token, Origin="https://example.org").status == 303
    assert desk.row(run).state == "cancelled"


def test_a_login_covers_everything_and_read_only_refuses_actions(desk):
    run = desk.call("submit", desk.study()).out.strip()
    site = Dashboard(desk, "--auth", "me:made-up", "--read-only")
    for path in ("/", "/api/runs", f"/runs/{run}/report.html", "/static/style.css", "/nowhere"):
        assert (site.get(path).status, site.get(path, login="me:wrong").status) == (401, 401)
    assert 'method="post"' not in site.page(f"/runs/{run}/", login="me:made-up", Host="any.example")
    answer = site.post(f"/runs/{run}/actions/cancel", {}, login="me:made-up")
    assert answer.status == 403 and "read-only" in answer.text


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--address", "0.0.0.0", "--ledger", "mysql://x"], "needs a login"),
        (["--auth", "nobody"], "USER:PASSWORD"),
        (["--url", "example.org"], "such as https://example.org/trials"),
        (["--ledger", "mysql://x"], "is neither a path"),
    ],
)
def test_bad_settings_are_refused(desk, flags, words):
    assert words in desk.call("dashboard", *flags, code=2).err


def test_a_port_in_use_is_named(desk):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "is in use" in desk.call("dashboard", "--port", taken.getsockname()[1], code=2).err


def test_run_serves_a_dashboard_for_as_long_as_it_runs(desk):
    desk.shut_gate(after=0)
    study = desk.study(evaluator=desk.program(), design={"arms": ["memory"], "sample": 1, "rounds": 0})
    running = desk.start("run", study, "--dashboard", "--json")
    wait_for(desk.starts)
    port, path = re.search(r"Dashboard: http://127.0.0.1:(\d+)(\S+)", running.err).groups()
    wait_for(lambda: "In progress" in ask(int(port), path).text)
    desk.open_gate()
    assert running.finish().json["state"] == "finished"
    with pytest.raises(ConnectionRefusedError):
        ask(int(port), "/")


def test_an_inherited_evaluation_links_to_the_run_that_measured_it_only_if_that_exists(desk):
    deleted, kept, last = (desk.run(design={"kind": "async", "evaluations": n})["run"] for n in (1, 2, 3))
    desk.call("delete", deleted, "--yes")
    site = Dashboard(desk)
    names = re.findall(r'href="[^"]*evaluations/(\w+)"', site.page(f"/runs/{last}/evaluations"))
    pages = "".join(site.page(f"/runs/{last}/evaluations/{name}") for name in set(names))
    assert f'href="../../{kept}/evaluations/' in pages and f"{deleted}, which has been deleted" in pages
