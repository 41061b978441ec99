"""Faults that prevent a program from starting."""

from trialfleet_core.errors import Fault, FaultKind
from trialfleet_workers.platforms import uses_linux_calls


class Unavailable(Fault):
    """A sandbox, or a limit that the study sets, is not available on this machine."""

    def __init__(self, problem: str, remedy: str, kind: FaultKind = FaultKind.FATAL) -> None:
        super().__init__(f"{problem}; {remedy}", kind)
        self.problem = problem
        self.remedy = remedy


def require_linux(sandbox: str) -> None:
    if not uses_linux_calls():
        raise Unavailable(f"{sandbox} needs Linux", 'use a Linux worker, or isolation = "process"')


def cannot_start(program: str, why: str, remedy: str) -> Fault:
    return Fault(f'the command "{program:.200}" cannot start: {why}; {remedy}', FaultKind.FATAL)
