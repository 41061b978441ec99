"""The gateway's HTTP server by itself: its limits, and what it does when it closes."""

import json
import logging
import socket
import threading
from contextlib import ExitStack

import pytest

from support.model_server import until
from trialfleet_workers.gateway.server import MAX_CONNECTIONS, listening
from trialfleet_workers.sandboxes.workspace import socket_path

REQUEST = b"POST /v1/x?a=1 HTTP/1.1\r\nHost: gateway\r\nContent-Length: 2\r\n\r\n{}"


@pytest.fixture
def path():
    with socket_path() as path:
        yield path


def send(path, data):
    client = socket.socket(socket.AF_UNIX)
    client.connect(str(path))
    client.settimeout(60)
    client.sendall(data)
    return client


def exchange(path, data):
    with send(path, data) as client, client.makefile("rb") as response:
        return response.read()


def echo(method, path, body, exchange):
    return 200, [method, path, body]


@pytest.mark.parametrize(
    "headers",
    [b"", b"Host: /tmp/a socket\r\n", b"Host: x\r\nContent-Type: multipart/form-data\r\n"],
)
def test_a_request_is_read_as_json_whatever_its_host_and_content_type(path, headers):
    with listening(path, echo, lambda: None):
        response = exchange(path, REQUEST.replace(b"Host: gateway\r\n", headers))
    assert json.loads(response.partition(b"\r\n\r\n")[2]) == ["POST", "/x", {}]


@pytest.mark.parametrize(("header", "status"), [(b"A: b", b"411"), (b"Content-Length: 16777217", b"413")])
def test_a_body_of_unknown_or_excessive_length_is_refused_before_it_is_sent(path, header, status):
    with listening(path, echo, lambda: None):
        response = exchange(path, b"POST /v1/x HTTP/1.1\r\n%s\r\n\r\n" % header)
    assert response.split()[1] == status and json.loads(response.partition(b"\r\n\r\n")[2])["error"]


def test_a_malformed_request_is_refused_and_never_logged(path, caplog):
    caplog.set_level(logging.DEBUG)
    with listening(path, echo, lambda: None):
        assert b" 400 " in exchange(path, b"POST / HTTP/1.1\r\ncanary header: x\r\n\r\n")
        assert b" 200 " in exchange(path, REQUEST)
    assert "canary" not in caplog.text


def test_connections_over_the_limit_wait_and_closing_waits_for_handlers(path):
    started, ended, release, polls = [], [], threading.Event(), []

    def handler(*request):
        started.append(request)
        assert release.wait(60)
        ended.append(request)
        return 200, {}

    with ExitStack() as clients, listening(path, handler, lambda: polls.append(1)):
        for _ in range(MAX_CONNECTIONS):
            client = clients.enter_context(send(path, REQUEST))
        until(lambda: len(started) == MAX_CONNECTIONS)
        client.close()
        # A request without a length needs no handler, so only the limit on connections can delay it.
        extra = clients.enter_context(send(path, b"POST / HTTP/1.1\r\n\r\n"))
        polls.clear()
        until(lambda: len(polls) > 3)
        extra.setblocking(False)
        with pytest.raises(BlockingIOError):
            extra.recv(1)

        def release_once_closed():
            extra.settimeout(60)
            with pytest.raises(ConnectionResetError):
                extra.recv(1)
            release.set()

        (releaser := threading.Thread(target=release_once_closed)).start()
    assert len(ended) == MAX_CONNECTIONS
    releaser.join()
