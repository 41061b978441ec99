import pytest

from support.receiver import Receiver


@pytest.fixture
def receiver():
    with Receiver() as server:
        yield server
