"""The command line. Heavy libraries are imported inside commands, so that help is instant."""

import sys

from trialfleet_core.errors import NEEDS_WSL

# The commands' modules import what only Unix has, so this cannot wait for `main`.
if sys.platform == "win32":
    sys.exit(f"error: {NEEDS_WSL}")
