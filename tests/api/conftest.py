import os
from unittest import mock

import pytest


@pytest.fixture
def here(desk, monkeypatch):
    """The desk, with this process in its folder and under its settings."""
    monkeypatch.chdir(desk.folder)
    with mock.patch.dict(os.environ, desk.env, clear=True):
        yield desk
