"""The `trialfleet` command."""

import atexit
import gc
import os
import sys
from copy import copy
from importlib import import_module
from io import TextIOWrapper
from keyword import iskeyword
from typing import Annotated

import typer

from trialfleet.cli.terminal import Exit, say
from trialfleet.cli.tracebacks import open_files_explained
from trialfleet.fleet import open_files
from trialfleet_core.errors import BadInput, TrialfleetError

# Each command is the function of that name in the module named beside it, with "_" after a keyword.
COMMANDS = {
    "init": "studies",
    "check": "studies",
    "run": "runs",
    "submit": "runs",
    "status": "status",
    "wait": "runs",
    "finish": "finish",
    "cancel": "runs",
    "resume": "runs",
    "logs": "logs",
    "dashboard": "dashboard",
    "report": "report",
    "compare": "housekeeping",
    "export": "export",
    "artifacts": "artifacts",
    "import": "housekeeping",
    "delete": "housekeeping",
    "verify": "verify",
    "replay": "replay",
    "ask": "lab",
    "tell": "lab",
    "steer": "steering",
    "answer": "steering",
    "approve": "evolve",
    "branch": "evolve",
    "up": "up",
    "worker": "fleet",
    "coordinator": "fleet",
    "slurm": "slurm",
    "flower": "flower",
    "doctor": "doctor",
    "mcp": "mcp",
}

app = typer.Typer(
    name="trialfleet", no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
for name, module in COMMANDS.items():
    app.command(name)(getattr(import_module(f"trialfleet.cli.{module}"), name + "_" * iskeyword(name)))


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


def _with_only(names: list[str]) -> typer.Typer:
    """Typer prepares the options of every command before it runs one, which is slow."""
    chosen = copy(app)
    chosen.registered_commands = [command for command in app.registered_commands if command.name in names]
    return chosen if chosen.registered_commands else app


def main() -> None:
    # A run keeps many small objects, which the garbage collector would by default scan again and again.
    gc.set_threshold(50_000)
    # The garbage collection at exit would take a sixth of a short command's time.
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with open_files_explained():
            open_files.make_room()
            _with_only(sys.argv[1:2])(prog_name="trialfleet")
    except BrokenPipeError:  # the reader, such as `head`, has stopped reading
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        message, code = _described(error)
        say(f"error: {message}")
        sys.exit(code)


def _described(error: Exception) -> tuple[str, Exit]:
    """The message and exit code for an expected error. Any other is a bug, and is raised again."""
    if why := open_files.explanation(error):
        return why, Exit.FAILED
    if isinstance(error, TrialfleetError):
        return str(error), Exit.BAD_INPUT if isinstance(error, BadInput) else Exit.FAILED
    if not isinstance(error, OSError):
        raise error
    return (
        (f"{error.filename}: {error.strerror}", Exit.BAD_INPUT)
        if error.filename
        else (str(error), Exit.FAILED)
    )
