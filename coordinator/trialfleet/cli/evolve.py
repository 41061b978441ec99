"""`approve` and `branch`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trialfleet.cli.arguments import BrokerUrl, LedgerUrl, RunName, Workers, opened
from trialfleet.cli.notices import NotifyUrl, noticed
from trialfleet.cli.terminal import show, show_table
from trialfleet.results.text import one_line
from trialfleet_core.errors import BadInput

if TYPE_CHECKING:
    from trialfleet.results.history import History
    from trialfleet_core.designs.evolve.candidates import Candidate


def approve(
    run: RunName,
    candidate: Annotated[
        str | None, typer.Argument(metavar="[CANDIDATE]", help="Without it: show what awaits review.")
    ] = None,
    none: Annotated[bool, typer.Option("--none", help="Decline every candidate.")] = False,
    workers: Workers = None,
    ledger: LedgerUrl = None,
    broker: BrokerUrl = None,
    notify: NotifyUrl = None,
) -> None:
    """Settle the reviews of a run that evolves a repository.

    The candidate becomes its lineage's final tree, with those that it was built on. The others are declined.
    """
    from trialfleet.cli.runs import drive_here
    from trialfleet.cli.summary import show_run
    from trialfleet.fleet.settings import Settings
    from trialfleet.integrations.webhook import Notifier
    from trialfleet.ledger.store import Ledger
    from trialfleet.results.history import History
    from trialfleet.scheduler import running
    from trialfleet.scheduler.reviews import awaiting_review, settle

    settings, notifier = Settings.given(ledger, broker), Notifier(notify)
    with Ledger(settings.ledger, create=False) as store:
        history = History(store, row := store.run(run))
        if candidate is None and not none:
            return _show_reviews(history, awaiting_review(history))
        if candidate is not None and none:
            raise BadInput("give a candidate or --none, not both")
        settle(store, history, candidate)
        if running.continues_here(row, settings):
            with noticed(notifier, store, row.id):
                return show_run(store, drive_here(store, None, row.id, settings, workers), as_json=False)
        return show(f"Settled. {row.id} is queued, for a coordinator to confirm its final tree.")


def _show_reviews(history: "History", reviews: list["Candidate"]) -> None:
    from trialfleet.results.text import metric_values

    for one in reversed(reviews):
        assert one.retest and one.patch
        show(f"== {one.name}, {one.origin}, {one.arm}: {one_line(one.hypothesis)}")
        before, after = (
            metric_values(side, history.plan.metrics) for side in (one.retest.incumbent, one.retest.metrics)
        )
        rows = [("review", one.why or ""), ("built on", one.parent or "the starting tree")]
        show_table([*rows, ("before", before), ("after", after)], "   ")
        show(history.payload(one.patch).decode())
    run, best = history.row.id, reviews[0].name
    show(f"To keep the best of them: trialfleet approve {run} {best}")
    show(f"To decline them all:      trialfleet approve {run} --none")


def branch(
    run: RunName,
    repo: Annotated[
        Path | None, typer.Option(help="A git repository. Default: the one that was evolved.")
    ] = None,
    ledger: LedgerUrl = None,
) -> None:
    """Write the git branch of a run's kept changes again, from the ledger."""
    from trialfleet.results.branch import branch_name, write_branch
    from trialfleet.results.text import count

    with opened(run, ledger) as history:
        keeps = write_branch(history, repo or Path(history.row.config.get("repo", ".")))
    show(f"{branch_name(history.row.id)} has {count(keeps, 'keep')}.")
