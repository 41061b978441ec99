"""The `--notify` flag."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Annotated

import typer

from trialfleet_core.errors import Unreachable

if TYPE_CHECKING:
    from trialfleet.integrations.webhook import Notifier
    from trialfleet.ledger.store import Ledger

NotifyUrl = Annotated[
    str | None,
    typer.Option(
        "--notify",
        metavar="URL",
        envvar="TRIALFLEET_NOTIFY",
        show_envvar=False,
        help="Post a run's end or pause to this webhook. Default: TRIALFLEET_NOTIFY.",
    ),
]
NOT_STORED = (
    "a webhook's URL is never recorded, so it must be given to a process that sees the run end: "
    "`trialfleet wait RUN --notify URL`, or `trialfleet coordinator --notify URL`"
)


@contextmanager
def noticed(notifier: "Notifier", store: "Ledger", run: str) -> Iterator[None]:
    """Post the run's state when the block ends, even on an interrupt, and wait briefly for delivery."""
    with notifier:
        try:
            yield
        finally:
            with suppress(Unreachable):
                if notifier.wanted:
                    notifier.post(store, store.run(run))
