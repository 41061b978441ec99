"""`init` and `check`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trialfleet.cli.arguments import Fresh, KeepResults, LedgerUrl, RetryFailed, StudyPath
from trialfleet.cli.terminal import say, show
from trialfleet_core.errors import BadInput, Unreachable

if TYPE_CHECKING:
    from trialfleet.fleet.settings import Settings
    from trialfleet.planning.planner import Planned


def init(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where to write it.")] = Path(),
) -> None:
    """Write a small study that runs as it is."""
    starter = Path(__file__).parent / "starter"
    files = {folder / name: (starter / name).read_bytes() for name in ("study.toml", "bench.py")}
    for path, data in files.items():
        if path.exists() and path.read_bytes() != data:
            raise BadInput(f"{path} already exists; name another folder")
    folder.mkdir(parents=True, exist_ok=True)
    for path, data in files.items():
        path.write_bytes(data)
    show(f"Wrote {' and '.join(map(str, files))}. Next: trialfleet run {folder / 'study.toml'}")


def planned_study(
    study: Path, settings: "Settings", fresh: bool, keep_results: bool, retry_failed: bool
) -> "Planned":
    from trialfleet.planning.earlier import Flags, earlier_runs
    from trialfleet.planning.planner import plan_file

    with earlier_runs(settings.ledger) as earlier:
        return _warned(plan_file(study, earlier, Flags(fresh, keep_results, retry_failed)))


def _warned(planned: "Planned") -> "Planned":
    for warning in planned.warnings:
        say(f"warning: {warning}")
    return planned


def check(
    study: StudyPath,
    fresh: Fresh = False,
    keep_results: KeepResults = False,
    retry_failed: RetryFailed = False,
    ledger: LedgerUrl = None,
) -> None:
    """Show how a study is read, and its cost. Runs nothing."""
    from trialfleet.cli.blocks import show_blocks
    from trialfleet.fleet.settings import Settings
    from trialfleet.planning.planner import plan_file

    try:
        planned = planned_study(study, Settings.given(ledger), fresh, keep_results, retry_failed)
    except Unreachable as error:
        say(f"warning: earlier runs are not taken into account, because {error}")
        planned = _warned(plan_file(study))
    show(f"{study} is valid. Its run is {planned.plan.run_id}.")
    show_blocks(planned.description)
    if planned.notices:
        show("\n" + "\n".join(planned.notices))
