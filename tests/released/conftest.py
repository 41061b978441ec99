from contextlib import ExitStack

import pytest

from released.recordings import Recording, scripted_model
from support.model_server import ModelServer


@pytest.fixture
def recorded(desk):
    """`recorded("release-0.1.0/gp")` lays a recording out in the desk, and returns it as a `Recording`."""
    with ExitStack() as stack:
        yield lambda *which, **how: Recording(
            desk, stack.enter_context(ModelServer(scripted_model)), *which, **how
        )
