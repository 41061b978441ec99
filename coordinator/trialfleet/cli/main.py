"""The `trialfleet` command."""

import atexit
import gc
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
    "init": "studies",
    "check": "studies",
    "run": "runs",
    "submit": "runs",
    "status": "status",
    "wait": "runs",
    "cancel": "runs",
    "resume": "runs",
    "logs": "logs",
    "report": "report",
    "export": "export",
    "verify": "verify",
    "replay": "replay",
    "ask": "lab",
    "tell": "lab",
    "approve": "evolve",
    "branch": "evolve",
    "up": "up",
    "worker": "fleet",
    "coordinator": "fleet",
    "flower": "flower",
    "doctor": "doctor",
    "mcp": "mcp",
}

app = typer.Typer(
    name="trialfleet", no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
for name, module in COMMANDS.items():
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
    gc.set_threshold(50_000)  # a run keeps many small objects, which the default would scan again and again
    atexit.register(gc.freeze)  # collecting every module at exit takes a sixth of a short command's time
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
