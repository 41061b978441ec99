import pytest

from trialfleet.ledger.store import Ledger
from trialfleet.planning.planner import plan_file
from trialfleet.scheduler import running


@pytest.fixture
def planned(desk):
    return plan_file(desk.folder / desk.study())


@pytest.fixture
def ledger(ledger_url):
    with Ledger(ledger_url) as ledger:
        yield ledger


@pytest.fixture
def run(ledger, planned):
    """The id of a queued run."""
    return running.submit(ledger, planned).id
