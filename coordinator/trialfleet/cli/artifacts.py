"""The command `artifacts`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trialfleet.cli.arguments import AsJson, LedgerUrl, RunName, opened
from trialfleet.cli.terminal import say, show, show_table
from trialfleet.results.text import count, metric_values, one_line, size
from trialfleet_core.errors import BadInput

if TYPE_CHECKING:
    from trialfleet.results.artifacts import EvaluationFiles
    from trialfleet.results.history import History

_FILES_SHOWN = 3


def artifacts(
    run: RunName,
    best: Annotated[bool, typer.Option("--best", help="Only the best option's files.")] = False,
    option: Annotated[str | None, typer.Option(metavar="ID", help="Only this option's files.")] = None,
    top: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Only the N best that are kept.")
    ] = None,
    name: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="With -o, only files that match. Repeatable.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="DIR", help="Fetch the files into this folder.")
    ] = None,
    as_json: AsJson = False,
    ledger: LedgerUrl = None,
) -> None:
    """List the files that a run's evaluations left, the best first, or fetch them with -o."""
    from trialfleet.results.artifacts import fetch, select

    if best + (option is not None) + (top is not None) > 1:
        raise BadInput("give only one of --best, --option and --top")
    if name and output is None:
        raise BadInput("--name chooses the files to fetch, so it needs -o DIR")
    if output and output.exists() and not output.is_dir():
        raise BadInput(f"{output} is a file; -o names the folder to fetch the files into")
    with opened(run, ledger) as history:
        chosen = select(history, best, option, top)
        paths = fetch(history, output, best, option, top, name or ()) if output else []
        if as_json:
            listing = {"run": history.row.id, "evaluations": [one.to_json() for one in chosen]}
            print(json.dumps(listing | ({"written": list(map(str, paths))} if output else {})))
        elif output:
            show("\n".join(one_line(str(path)) for path in paths))
            of = f" of {_described(history, chosen[0])}" if best or option is not None else ""
            say(f"Wrote {count(len(paths), 'file')} ({size(sum(p.stat().st_size for p in paths))}){of}.")
        else:
            _show(history, chosen)


def _measured(history: "History", one: "EvaluationFiles") -> str:
    outcome = one.evaluation.outcome
    assert outcome
    return metric_values(outcome.metrics, history.plan.metrics) or outcome.status


def _described(history: "History", one: "EvaluationFiles") -> str:
    return f"option {one.evaluation.option.id}, with {_measured(history, one)}"


def _show(history: "History", chosen: list["EvaluationFiles"]) -> None:
    from trialfleet.results.artifacts import WHY_GONE, why_no_files

    kept = [one for one in chosen if one.state == "kept"]
    if len(kept) == 1:
        show(f"Files of {_described(history, kept[0])}:")
        show_table([(file.name, size(file.bytes)) for file in kept[0].files], "  ")
    elif kept:
        rows = [
            (k.evaluation.option.id, _measured(history, k), size(k.artifacts.bytes), _names(k)) for k in kept
        ]
        show_table([("option", "outcome", "size", "files"), *rows])
    elif not chosen:
        show(f"No evaluation of {history.row.id} has left files{why_no_files(history, history.evaluations)}.")
    for state, why in WHY_GONE.items():
        if gone := sum(one.state == state for one in chosen):
            show(f"The files of {count(gone, 'evaluation')} were {why}.")


def _names(one: "EvaluationFiles") -> str:
    more = len(one.files) - _FILES_SHOWN
    return ", ".join(file.name for file in one.files[:_FILES_SHOWN]) + f", and {more:,} more" * (more > 0)
