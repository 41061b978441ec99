"""Faults that prevent a program from starting."""

from trialfleet_core.errors import Fault, FaultKind


class Unavailable(Fault):
    """A sandbox, or a limit that the study sets, is not available on this machine."""

    def __init__(self, problem: str, remedy: str, kind: FaultKind = FaultKind.FATAL) -> None:
        super().__init__(f"{problem}; {remedy}", kind)
        self.problem = problem
        self.remedy = remedy


def cannot_start(program: str, why: str, remedy: str) -> Fault:
    return Fault(f'the command "{program:.200}" cannot start: {why}; {remedy}', FaultKind.FATAL)
