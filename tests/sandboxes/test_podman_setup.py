"""A Podman that is set up in a way that sandboxes cannot use."""

import subprocess
import threading

import pytest

from support.servers import wait_for
from trialfleet_workers.sandboxes import engine
from trialfleet_workers.sandboxes.faults import Unavailable
from trialfleet_workers.sandboxes.workspace import socket_path


def test_a_remote_service_is_refused_and_a_dead_one_is_not_taken_for_a_missing_image(monkeypatch):
    def refusal():
        engine.host.cache_clear()
        with pytest.raises(Unavailable) as caught:
            engine.resolve("127.0.0.1:1/absent", threading.Event())
        return str(caught.value)

    with socket_path() as path:
        service = subprocess.Popen(["podman", "system", "service", "--time=120", f"unix://{path}"])
        try:
            wait_for(path.exists, "Podman's socket")
            monkeypatch.setenv("CONTAINER_HOST", f"unix://{path}")
            assert "unset CONTAINER_HOST" in refusal()
        finally:
            service.terminate()
            service.wait()
        assert "Podman does not work" in refusal()
