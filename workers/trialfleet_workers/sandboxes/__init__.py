"""Sandboxes: the ways in which a user's program is started, confined and stopped."""

from typing import NamedTuple


class Finding(NamedTuple):
    """Whether one kind of isolation works on this machine, and if not, how to mend it."""

    name: str
    ok: bool
    detail: str
    remedy: str | None = None


def diagnose() -> list[Finding]:
    """Try each kind of isolation that is installed."""
    from importlib.metadata import entry_points

    return [_examine(kind) for kind in sorted(entry_points(group="trialfleet.sandboxes").names)]


def _examine(kind: str) -> Finding:
    from trialfleet_core.errors import TrialfleetError
    from trialfleet_workers.plugins.registry import find
    from trialfleet_workers.sandboxes.faults import Unavailable

    try:
        return Finding(kind, True, find("sandbox", kind)().examine())
    except Unavailable as error:
        return Finding(kind, False, error.problem, error.remedy)
    except TrialfleetError as error:
        return Finding(kind, False, str(error), "mend that, or choose another isolation")


def sweep() -> None:
    """Remove the containers that dead workers left on this machine."""
    from trialfleet_workers.sandboxes import containers

    containers.sweep()
