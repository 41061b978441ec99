"""The command `finish`."""

from trialfleet.cli.arguments import AsJson, BrokerUrl, LeaseSeconds, LedgerUrl, RunName, Workers
from trialfleet.cli.terminal import say


def finish(
    run: RunName,
    workers: Workers = None,
    as_json: AsJson = False,
    ledger: LedgerUrl = None,
    broker: BrokerUrl = None,
    lease_seconds: LeaseSeconds = None,
) -> None:
    """End an async search: pick no more, let running evaluations end, confirm and conclude.

    If the run was embedded and no broker is set, this waits for it. Otherwise a coordinator finishes it.
    """
    from trialfleet.cli.runs import drive_here, show_and_exit
    from trialfleet.cli.summary import show_run
    from trialfleet.fleet.settings import Settings
    from trialfleet.ledger.store import Ledger
    from trialfleet.results.history import History
    from trialfleet.results.text import count
    from trialfleet.scheduler import running

    settings = Settings.given(ledger, broker, lease_seconds)
    with Ledger(settings.ledger, create=False) as store:
        row = store.run(run)
        history = History(store, row)
        if (
            history.plan.evaluator.traits.manual
            and history.design.paced
            and row.state != "finished"
            and (waiting := sum(not pick.closed for pick in history.picks))
        ):
            say(
                f"warning: {count(waiting, 'row')} will stay unanswered. If you measure any later, "
                "`trialfleet tell` still takes them"
            )
        if not running.finish(store, row):
            say(f"{row.id} is already finished.")
        elif running.continues_here(row, settings):
            show_and_exit(store, drive_here(store, None, row.id, settings, workers), as_json)
        else:
            say(f"A coordinator will finish {row.id} once its running evaluations have ended.")
        show_run(store, store.run(row.id), as_json)
