"""Sandboxes: the ways in which a user's program is started, confined and stopped."""

from typing import NamedTuple


class SandboxCheck(NamedTuple):
    """Whether one kind of isolation works on this machine and, if it does not, how to fix it."""

    name: str
    ok: bool
    detail: str
    remedy: str | None = None


def diagnose() -> list[SandboxCheck]:
    """Try each kind of isolation that is installed."""
    from importlib.metadata import entry_points

    return [_examine(kind) for kind in sorted(entry_points(group="trialfleet.sandboxes").names)]


def _examine(kind: str) -> SandboxCheck:
    from trialfleet_core.errors import TrialfleetError
    from trialfleet_workers.plugins.registry import find
    from trialfleet_workers.sandboxes.faults import Unavailable

    try:
        return SandboxCheck(kind, True, find("sandbox", kind)().examine())
    except Unavailable as error:
        return SandboxCheck(kind, False, error.problem, error.remedy)
    except TrialfleetError as error:
        return SandboxCheck(kind, False, str(error), "fix that, or choose another isolation")


def sweep() -> None:
    """Remove the containers that dead workers left on this machine."""
    from trialfleet_workers.sandboxes import containers

    containers.sweep()
