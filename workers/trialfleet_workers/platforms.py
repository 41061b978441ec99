"""Choosing between Linux's own calls and the portable ones that macOS uses. The supervisor imports this."""

import os
import sys

PORTABLE_VARIABLE = "TRIALFLEET_PORTABLE"


def uses_linux_calls() -> bool:
    """`TRIALFLEET_PORTABLE=1` makes Linux take the portable path too, which is how that path is tested."""
    return sys.platform == "linux" and os.environ.get(PORTABLE_VARIABLE) != "1"
