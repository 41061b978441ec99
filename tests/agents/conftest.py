import pytest

from support.model_server import ModelServer


@pytest.fixture
def server(desk):
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL"):
        desk.env.pop(name, None)
    with ModelServer(lambda request: request["messages"][-1]["content"]) as running:
        yield running
