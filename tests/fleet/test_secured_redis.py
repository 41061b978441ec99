"""Passwords and TLS, and that no password is ever shown."""

import re
import subprocess
from urllib.parse import quote, urlsplit

import pytest

from support.sentinel import NAME, SENTINEL_PASSWORD, sentinel
from support.servers import RedisServer, free_port, wait_for
from trialfleet_broker.diagnosis import diagnose
from trialfleet_broker.redis import RedisBroker
from trialfleet_broker.urls import masked

PASSWORD = "hunter2/@#?hunter2"


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem"
    names = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), *names.split()], cwd=folder, check=True, capture_output=True)
    return folder / "cert.pem"


@pytest.fixture
def secured(certificate):
    port = free_port()
    files = ["--tls-cert-file", certificate, "--tls-key-file", certificate.with_name("key.pem")]
    tls = ["--tls-port", str(port), "--tls-auth-clients", "no", *files]
    with RedisServer("--requirepass", PASSWORD, "--bind", "127.0.0.1", "127.0.0.2", *tls) as server:
        server.url = f"rediss://:{quote(PASSWORD, safe='')}@127.0.0.1:{port}/0?ssl_ca_certs={certificate}"
        yield server


def test_a_fleet_works_over_tls_with_a_password_that_nothing_shows(scene, fleet, secured):
    fleet.set(broker=secured.url, ledger=fleet.env["TRIALFLEET_LEDGER"].replace("test@", "test:hunter2@"))
    scene.begin()
    shown = [fleet.call("status"), fleet.call("status", "--json")]
    secured.kill()
    wait_for(lambda: "cannot use the broker" in (scene.row.waiting or ""), "the outage to show")
    wait_for(lambda: "Connection to broker lost" in scene.worker.err, "Celery to complain")
    shown += [fleet.call("status"), fleet.call("run", "study.toml", code=1)]
    secured.start()
    scene.finish()
    texts = [done.out + done.err for done in shown]
    texts += ["".join(path.read_text() for path in process.paths) for process in fleet.processes]
    for text in texts:
        assert "***" in text and "hunter2" not in text


def test_sentinels_and_their_primary_are_reached_over_tls(secured, certificate, tmp_path):
    tls = [f"tls-port {(port := free_port())}", "tls-auth-clients no", f"tls-cert-file {certificate}"]
    tls.append(f"tls-key-file {certificate.with_name('key.pem')}")
    with sentinel(tmp_path, urlsplit(secured.url).port, *tls):
        url = f"sentinels://:{quote(PASSWORD, safe='')}@127.0.0.1:{port}/0?master_name={NAME}"
        url += f"&sentinel_password={SENTINEL_PASSWORD}"
        assert diagnose(RedisBroker(f"{url}&ssl_ca_certs={certificate}")) == []
        assert "certificate verify failed" in diagnose(RedisBroker(url))[0].detail


@pytest.mark.parametrize("command", [["worker"], ["coordinator"], ["run", "study.toml"]], ids=lambda c: c[0])
def test_a_wrong_password_or_certificate_is_refused_at_once(desk, secured, command):
    desk.study()
    wrong = {
        "password": secured.url.replace("hunter2", "hunter3"),
        "(?i)auth": f"redis://127.0.0.1:{secured.port}/0",
        "certificate verify failed": secured.url.partition("?")[0],
        "mismatch": secured.url.replace("127.0.0.1", "127.0.0.2"),
        "not a Redis URL": f"redis://:{PASSWORD}@127.0.0.1:{secured.port}/0",
        "not a file": f"{secured.url}.missing",
        "before an @": f"redis://127.0.0.1:{secured.port}/0?password=hunter2",
    }
    for message, url in wrong.items():
        error = desk.call(*command, "--broker", url, code=2).err
        assert re.search(message, error) and "hunter" not in error


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("redis://:secret@host:6379/0", "redis://:***@host:6379/0"),
        ("rediss://me:se@c:r/et@host/0", "rediss://me:***@host/0"),
        ("redis://host:1/0?password=se@cret&db=1", "redis://host:1/0?password=***&db=1"),
        ("postgresql://me@host:5432/db?sslpassword=secret", "postgresql://me@host:5432/db?sslpassword=***"),
        ("postgresql://me@example.org:secret@host/db", "postgresql://me@example.org:***@host/db"),
        ("me:secret@host", "me:***@host"),
        ("sqlite:////home/me@work/ledger.db", "sqlite:////home/me@work/ledger.db"),
    ],
)
def test_a_url_is_shown_without_its_password_and_otherwise_whole(url, shown):
    assert masked(url) == shown
