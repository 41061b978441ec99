import pytest

from support.model_server import ModelServer


@pytest.fixture(autouse=True)
def no_ambient_account(monkeypatch):
    """Whoever runs the tests may have a real key and server in their environment."""
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def server():
    with ModelServer() as running:
        yield running
