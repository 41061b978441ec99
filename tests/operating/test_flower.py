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
from support.desk import Desk
from support.servers import RedisServer, free_port, wait_for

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


def test_a_login_guards_the_pages_the_api_and_the_metrics(desk, redis_server):
    desk.set(broker=redis_server.url, flower_auth="me:a,b:c")
    flower = start(desk, "--address", "127.0.0.2")
    for path in ("/", "/tasks", "/api/workers", "/metrics"):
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
