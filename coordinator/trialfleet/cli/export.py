"""`export`."""

import json
import sys
from contextlib import nullcontext
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from trialfleet.cli.arguments import LedgerUrl, RunName, opened
from trialfleet_core.errors import BadInput


class Format(StrEnum):
    CSV = "csv"
    JSONL = "jsonl"
    PARQUET = "parquet"


def export(
    run: RunName,
    receipts: Annotated[bool, typer.Option("--receipts", help="The receipts, not the evaluations.")] = False,
    format: Annotated[Format | None, typer.Option(help="Default: by the file's name, or else csv.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Default: standard output.")] = None,
    ledger: LedgerUrl = None,
) -> None:
    """Write a run's evaluations or receipts."""
    from trialfleet.exports import evaluation_lines, flattened
    from trialfleet_core.tables.writer import write_table

    format = format or next(
        (one for one in Format if output and output.suffix.lower() == f".{one}"), Format.CSV
    )
    if format is Format.PARQUET and output is None and sys.stdout.isatty():
        raise BadInput("Parquet is not text; name a file with -o")
    with opened(run, ledger) as history:
        lines = [receipt.to_json() for receipt in history.receipts] if receipts else evaluation_lines(history)
        with output.open("wb") if output else nullcontext(sys.stdout.buffer) as out:
            if format is Format.JSONL:
                out.writelines(json.dumps(line).encode() + b"\n" for line in lines)
            else:
                names, rows = (list(lines[0]), lines) if receipts else flattened(history.plan, lines)
                write_table(rows, names, "csv" if format is Format.CSV else "parquet", out)
            out.flush()
