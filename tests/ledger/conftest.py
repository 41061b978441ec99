import pytest

from trialfleet import running
from trialfleet.ledger.store import Ledger
from trialfleet.planning import plan_file


@pytest.fixture
def planned(desk):
    return plan_file(desk.folder / desk.study(), recall=None)


@pytest.fixture
def ledger(ledger_url):
    with Ledger(ledger_url) as ledger:
        yield ledger


@pytest.fixture
def run(ledger, planned):
    """The id of a queued run."""
    return running.submit(ledger, planned).id
