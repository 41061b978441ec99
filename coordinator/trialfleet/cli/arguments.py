"""Arguments and flags that several commands share, and opening what they name."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from trialfleet.results.history import History

StudyPath = Annotated[Path, typer.Argument(metavar="STUDY", help="The study's TOML file.")]
RunName = Annotated[
    str,
    typer.Argument(
        metavar="RUN", help="A run's id, or a study's name for the run that was last run or resumed."
    ),
]
LedgerUrl = Annotated[
    str | None,
    typer.Option(
        "--ledger",
        metavar="PATH|URL",
        help="A SQLite file, or a PostgreSQL URL. Default: TRIALFLEET_LEDGER, or .trialfleet/ledger.db.",
    ),
]
BrokerUrl = Annotated[
    str | None, typer.Option("--broker", metavar="URL", help="A Redis URL. Default: TRIALFLEET_BROKER.")
]
LeaseSeconds = Annotated[
    float | None,
    typer.Option(
        "--lease-seconds",
        help="How long a silent process counts as alive. Default: TRIALFLEET_LEASE_SECONDS, or 10.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Fresh = Annotated[bool, typer.Option("--fresh", help="Start a new async run that keeps no earlier results.")]
KeepResults = Annotated[
    bool, typer.Option("--keep-results", help="Keep the last run's results although the evaluator changed.")
]
RetryFailed = Annotated[
    bool, typer.Option("--retry-failed", help="Measure the options that failed or timed out again.")
]
Workers = Annotated[
    int | None,
    typer.Option(
        "--workers",
        min=1,
        max=1024,
        help="Tasks at once, with no broker. Default: design.parallel, or else one per core, up to 8.",
    ),
]


@contextmanager
def opened(run: str, ledger: str | None) -> Iterator["History"]:
    from trialfleet.fleet.settings import Settings
    from trialfleet.ledger.store import Ledger
    from trialfleet.results.history import History

    with Ledger(Settings.given(ledger).ledger, create=False) as store:
        yield History(store, store.run(run))
