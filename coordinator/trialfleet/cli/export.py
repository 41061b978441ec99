"""The `export` command."""

import io
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated, BinaryIO

import typer

from trialfleet.cli.arguments import LedgerUrl, RunName, opened
from trialfleet.cli.terminal import say, show
from trialfleet_core.errors import BadInput


class Format(StrEnum):
    CSV = "csv"
    JSONL = "jsonl"
    PARQUET = "parquet"


def export(
    run: RunName,
    receipts: Annotated[
        bool, typer.Option("--receipts", help="Write the receipts instead of the evaluations.")
    ] = False,
    cases: Annotated[
        bool, typer.Option("--cases", help="Write a row for each case of each evaluation.")
    ] = False,
    bundle: Annotated[
        bool, typer.Option("--bundle", help="Write the whole record as a zip file that `verify` can check.")
    ] = False,
    artifacts: Annotated[
        bool, typer.Option("--artifacts", help="With --bundle, add the artifacts that are kept.")
    ] = False,
    format: Annotated[Format | None, typer.Option(help="Default: by the file's name, or else csv.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Default: standard output.")] = None,
    ledger: LedgerUrl = None,
) -> None:
    """Write a run's evaluations, its receipts, or a bundle for audit."""
    from trialfleet.results.cases import case_lines, case_table
    from trialfleet.results.exports import evaluation_lines, flattened
    from trialfleet_core.tables.writer import write_table

    if cases and (bundle or receipts):
        raise BadInput("--cases cannot be given with --bundle or --receipts")
    if bundle:
        if output is None or receipts or format:
            raise BadInput("--bundle needs a file, such as -o run.zip, and takes no --receipts or --format")
        return _bundle(run, output, artifacts, ledger)
    if artifacts:
        raise BadInput(f"--artifacts needs --bundle; `trialfleet artifacts {run} -o DIR` fetches the files")
    format = format or next(
        (one for one in Format if output and output.suffix.lower() == f".{one}"), Format.CSV
    )
    if format is Format.PARQUET and output is None and sys.stdout.isatty():
        raise BadInput("Parquet is not text; name a file with -o")
    with opened(run, ledger) as history:
        if receipts:
            lines = [receipt.to_json() for receipt in history.receipts]
        elif not cases:
            lines = evaluation_lines(history)
        elif not (lines := list(case_lines(history))):
            say(f'No evaluation of {history.row.id} has returned "cases" beside its metrics.')
        with destination(output) as out:
            if format is Format.JSONL:
                out.writelines(json.dumps(line).encode() + b"\n" for line in lines)
            else:
                if receipts:
                    names, rows = list(lines[0]), lines
                else:
                    names, rows = case_table(history) if cases else flattened(history, lines)
                write_table(rows, names, "csv" if format is Format.CSV else "parquet", out)
    return None


def _bundle(run: str, output: Path, artifacts: bool, ledger: str | None) -> None:
    from trialfleet.audit.bundle import write_bundle

    with opened(run, ledger) as history:
        head = write_bundle(history, output, artifacts)
        if history.plan.evaluator.settings.get("artifacts") and not artifacts:
            say("The bundle has artifacts by digest only; --artifacts adds the files.")
    say(f"Wrote {output}. To check it anywhere: trialfleet verify {output} --head {head}")


@contextmanager
def destination(output: Path | None) -> Iterator[BinaryIO]:
    """Open the file, or else standard output. On a terminal, control characters are written as escapes."""
    if output:
        with output.open("wb") as out:
            yield out
    elif sys.stdout.isatty():
        yield (text := io.BytesIO())
        show(text.getvalue().decode().replace("\r\n", "\n").removesuffix("\n"))
    else:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
