"""`init` and `check`."""

import json
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trialfleet.cli.arguments import LedgerUrl, StudyPath
from trialfleet.cli.terminal import say, show, show_table
from trialfleet_core.errors import BadInput

if TYPE_CHECKING:
    from trialfleet.fleet.settings import Settings
    from trialfleet.planning.planner import Planned
    from trialfleet_core.space.options import Column
    from trialfleet_core.study.spec import Metric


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


def planned_study(study: Path, settings: "Settings") -> "Planned":
    from trialfleet.planning.planner import plan_file
    from trialfleet.scheduler.running import recall

    planned = plan_file(study, partial(recall, settings))
    for warning in planned.warnings:
        say(f"warning: {warning}")
    return planned


def check(study: StudyPath, ledger: LedgerUrl = None) -> None:
    """Show how a study is read, and its cost. Runs nothing."""
    from trialfleet.fleet.settings import Settings
    from trialfleet.results.text import count
    from trialfleet_core.protocol.trees import matches

    planned = planned_study(study, Settings.given(ledger))
    plan, space, design, estimate = planned.plan, planned.space, planned.plan.design, planned.estimate
    show(f"{study} is valid. Its run is {plan.run_id}.\n")
    if plan.evolve:
        rules = plan.evolve.proposer.traits.data["evolve"]
        seen = json.loads(planned.blobs[rules["tree"]])
        editable = [name for name in seen if matches(name, rules["editable"])]
        show(f"Starting tree: commit {plan.evolve.commit[:12]}")
        groups = {"editable": editable, "protected": seen.keys() - editable, "unseen": rules["closed"]}
        show_table(
            [(kind, count(len(names), "file"), _few(sorted(names))) for kind, names in groups.items()], "  "
        )
    elif space:
        unlisted = f"not listed; each arm draws {design.candidates:,} in each round"
        show(f"Options: {unlisted if space.listed is None else format(len(space.listed), ',')}")
        show_table([_column(column) for column in space.columns], "  ")
    show("Metrics:")
    show_table([_metric(metric, metric is plan.metrics[0]) for metric in plan.metrics], "  ")
    show("Arms:")
    show_table(
        [(arm.name, f"evidence: {arm.evidence}", f"forecaster: {arm.forecaster.kind}") for arm in plan.arms],
        "  ",
    )
    rounds = f"{count(design.rounds, 'round')} x {count(len(plan.arms), 'arm')} x {design.batch} picks"
    confirming = f" + {plan.evaluations - plan.search_evaluations} to confirm" if design.confirm else ""
    show(
        f"\nCost: {count(design.replicates, 'replicate')} x ({design.sample} sampled + {rounds}){confirming}"
    )
    show(f"  at most {count(estimate.evaluations, 'evaluation')} by the {plan.evaluator.kind} evaluator")
    if plan.evolve:
        show(f"  with the incumbent's each round; and up to {2 * design.retests} more for each apparent gain")
    if estimate.model_calls:
        money = f", ${estimate.usd:.2f}" if estimate.usd else ""
        calls = f"{count(estimate.model_calls, 'model call')}, {count(estimate.tokens, 'token')}"
        retests = ", before retests" if plan.evolve else ""
        show(f"  at most {calls}{money}{retests}, if no reply has to be asked for again")


def _few(names: list[str]) -> str:
    return ", ".join(names if len(names) <= 6 else [*names[:4], "...", names[-1]])


def _column(column: "Column") -> tuple[str, str, str]:
    from trialfleet.results.text import count, number

    if (span := column.range) is not None:
        scale = "".join(
            [", log" * span.log, ", integer" * span.integer, f", step {span.step}" * bool(span.step)]
        )
        return column.name, "range", f"{number(span.min)} to {number(span.max)}{scale}"
    levels = _few(["(missing)" if level is None else f"{level!s:.24}" for level in column.levels])
    described = f", {count(len(column.descriptors[0]), 'descriptor')}" if column.descriptors else ""
    return column.name, column.kind, f"{count(len(column.levels), 'level')}{described}: {levels}"


def _metric(metric: "Metric", primary: bool) -> tuple[str, str]:
    limits = {"at least": metric.at_least, "at most": metric.at_most}
    words = [metric.goal, *(f"{word} {limit:g}" for word, limit in limits.items() if limit is not None)]
    return metric.name, ", ".join(words) + " (primary)" * primary
