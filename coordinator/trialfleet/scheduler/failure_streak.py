"""Noticing that a search's evaluations have begun to fail one after another."""

from collections.abc import Iterable

from trialfleet_core.designs.evolve.decisions import Decision
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.protocol.tasks import Result


class FailureStreak:
    def __init__(self, newest_first: Iterable[Result] = ()) -> None:
        """Start from the results that the search's evaluations have had since the run was last resumed."""
        self.length, self._cause = 0, ""
        for result in newest_first:
            if (outcome := _outcome(result)) is None:
                continue
            if not outcome.is_failure:
                break
            self.length, self._cause = self.length + 1, self._cause or outcome.cause or outcome.status

    def add(self, result: Result) -> None:
        if outcome := _outcome(result):
            self.length = self.length + 1 if outcome.is_failure else 0
            self._cause = outcome.cause or outcome.status

    def pause_reason(self, run: str, limit: int | None) -> str | None:
        if limit is None or self.length < limit:
            return None
        return (
            f"{self.length} evaluations in a row have failed, the last because {self._cause}. "
            "Fix the cause, and run the study with --retry-failed. To go on regardless, use "
            f"`trialfleet resume {run}`, or raise [design] failures"
        )


def _outcome(result: Result) -> Outcome | None:
    """A proposer's crash is a failure too. Any other proposal says nothing until it is measured."""
    if "hypothesis" not in (value := result.value):
        return Outcome.from_json(value)
    return Outcome("failed", reason=value["why"]) if value.get("decision") == Decision.CRASH else None
