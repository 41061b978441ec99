"""The `mcp` command."""

import signal
import threading
from functools import partial

from trialfleet.cli.arguments import BrokerUrl, LeaseSeconds, LedgerUrl, Workers
from trialfleet.cli.notices import NOT_STORED, NotifyUrl
from trialfleet.cli.terminal import say
from trialfleet_core.errors import BadInput


def mcp(
    workers: Workers = None,
    ledger: LedgerUrl = None,
    broker: BrokerUrl = None,
    lease_seconds: LeaseSeconds = None,
    notify: NotifyUrl = None,
) -> None:
    """Let an agent run studies through the Model Context Protocol, on standard input and output.

    Unless a broker is set, this process also coordinates, with embedded workers.
    """
    try:
        from trialfleet.integrations.mcp.server import serving
    except ModuleNotFoundError:
        raise BadInput('mcp needs more packages: pip install "trialfleet[mcp]"') from None
    from trialfleet.fleet.settings import Settings
    from trialfleet.integrations.webhook import Notifier
    from trialfleet.ledger.store import Ledger
    from trialfleet.scheduler.running import fleet
    from trialfleet.scheduler.service import coordinate

    settings, notifier = Settings.given(ledger, broker, lease_seconds), Notifier(notify)
    if settings.broker and notifier.wanted:
        say(f"warning: this command posts no notice, because a broker is set; {NOT_STORED}")
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    with Ledger(settings.ledger) as store, serving(store, settings, stop), notifier:
        if settings.broker:
            stop.wait()
            return
        with fleet(store, None, workers) as local:
            coordinate(store, local, settings.lease_seconds, stop, released=partial(notifier.post, store))
