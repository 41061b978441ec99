"""The `trialfleet` command."""

import os
import sys
from importlib import import_module
from io import TextIOWrapper
from typing import Annotated

import typer

from trialfleet.cli.terminal import Exit, say
from trialfleet_core.errors import BadInput, TrialfleetError

# Each command is the function of that name in the module named beside it.
COMMANDS = {
    "Studies": {"init": "studies", "check": "studies", "run": "runs"},
    "Runs": {"submit": "runs", "status": "status", "wait": "runs", "cancel": "runs", "resume": "runs"},
    "Results": {"logs": "logs", "export": "export", "verify": "verify", "replay": "replay"},
    "Fleet": {"worker": "fleet", "coordinator": "fleet", "doctor": "doctor"},
}

app = typer.Typer(
    name="trialfleet", no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
for commands in COMMANDS.values():
    for name, module in commands.items():
        app.command(name)(getattr(import_module(f"trialfleet.cli.{module}"), name))


def _version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"trialfleet {version('trialfleet')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    """Find the best option with few expensive evaluations, and test whether the guidance really learned.

    Start with: trialfleet init && trialfleet run study.toml
    """


def main() -> None:
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="trialfleet")
    except TrialfleetError as error:
        say(f"error: {error}")
        sys.exit(Exit.BAD_INPUT if isinstance(error, BadInput) else Exit.FAILED)
    except BrokenPipeError:  # the reader, such as `head`, has what it wanted
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        say(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
        sys.exit(Exit.BAD_INPUT if error.filename else Exit.FAILED)
