"""Find the best option with few expensive evaluations, and test whether the guidance really learned."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from trialfleet_core.errors import NEEDS_WSL, BadInput, Corrupt, TrialfleetError, Unreachable

__all__ = [
    "BadInput",
    "Corrupt",
    "Run",
    "Study",
    "Trial",
    "TrialfleetError",
    "Unreachable",
    "open_run",
    "run",
    "submit",
]

if TYPE_CHECKING:
    from trialfleet.api.runs import Run, open_run, run, submit
    from trialfleet.api.study import Study
    from trialfleet.api.trials import Trial
else:
    # The command line imports this package even to print its help, so the libraries load on first use.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if sys.platform == "win32":
            raise TrialfleetError(NEEDS_WSL)
        module = {"Study": "study", "Trial": "trials"}.get(name, "runs")
        return getattr(import_module(f"trialfleet.api.{module}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
