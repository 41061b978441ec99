import pytest

from support.gateway import PRICE
from support.model_server import ModelServer
from support.plugins import context_for, pinning_for
from trialfleet_core.protocol.plan import Traits
from trialfleet_workers.gateway.binding import with_gateway
from trialfleet_workers.programs.confinement import Confinement


@pytest.fixture(autouse=True)
def no_ambient_account(monkeypatch):
    """Whoever runs the tests may have a real key and server in their environment."""
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def server():
    with ModelServer() as running:
        yield running


@pytest.fixture
def bind(server, tmp_path):
    server.script = lambda request: f"reply to {request['seed']}"

    def bind(model=None, study=None, program=None, **keys):
        small = {"model": "m", "base_url": server.url, "price": PRICE, "max_output_tokens": 100} | (
            model or {}
        )
        pinning = pinning_for(tmp_path, gateway={"models": {"small": small}} | keys, **(study or {}))
        return context_for(tmp_path, pinning, with_gateway(Traits(), Confinement(**(program or {})), pinning))

    return bind
