"""The process that continues an embedded run for the dashboard. Its one argument is the run's id.

Unlike `trialfleet resume` it asks nothing of the run, so it cannot undo a cancel that came while it started.
"""

import signal
import sys
from contextlib import suppress

from trialfleet.fleet.settings import Settings
from trialfleet.ledger.store import Ledger
from trialfleet.scheduler import running
from trialfleet_core.errors import TrialfleetError


def drive(run: str) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    settings = Settings.given()
    with Ledger(settings.ledger, create=False) as ledger, running.fleet(ledger, None, None, run) as broker:
        running.drive(ledger, broker, run, settings.lease_seconds)


if __name__ == "__main__":
    try:
        with suppress(KeyboardInterrupt):
            drive(sys.argv[1])
    except TrialfleetError as error:
        sys.exit(f"error: {error}")
