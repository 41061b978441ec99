"""What planning reads from the ledger."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from trialfleet.ledger.database import NoLedger
from trialfleet.ledger.records import ACTIVE
from trialfleet.ledger.sealed_uses import looks_at
from trialfleet.ledger.store import Ledger
from trialfleet.results.deleting import remembered
from trialfleet.results.history import History
from trialfleet_core.digests import Json
from trialfleet_core.errors import BadInput
from trialfleet_core.protocol.outcomes import Observation
from trialfleet_core.protocol.plan import Plan


@dataclass(frozen=True)
class Flags:
    """What the user has asked to be done with the outcomes of the study's last run."""

    fresh: bool = False
    keep_results: bool = False
    retry_failed: bool = False

    def __post_init__(self) -> None:
        if self.fresh and (self.keep_results or self.retry_failed):
            raise BadInput(
                "--fresh keeps no results, so it cannot be given with --keep-results or --retry-failed"
            )

    def __bool__(self) -> bool:
        return self.fresh or self.keep_results or self.retry_failed


class EarlierRuns:
    """The runs in a ledger, which need not exist yet."""

    def __init__(self, ledger: Ledger | NoLedger) -> None:
        self._ledger = ledger

    def named(self, name: str) -> list[History]:
        """The runs of a study's name, the one last run first."""
        if isinstance(self._ledger, NoLedger):
            return []
        return [History(self._ledger, row) for row in reversed(self._ledger.runs_by_last_run(name))]

    def sealed_uses(self, plan: Plan) -> list[str]:
        """The runs that have measured on the plan's sealed files, unless its own run has too."""
        if isinstance(self._ledger, NoLedger) or not plan.evaluator.sealed:
            return []
        looks = looks_at(self._ledger, plan.evaluator.sealed, plan.run_id)
        return [] if looks["used"] else list(looks["earlier_runs"])

    def observations(self, run: str) -> Sequence[Observation]:
        """For `[memory] runs`."""
        if isinstance(found := self._remembered(run), History):
            return found.observations()
        return [Observation.from_json(one) for one in found]

    def experiments(self, run: str) -> list[Json]:
        """For `[memory] runs` of a study that evolves a repository."""
        found = self._remembered(run)
        stored = remembered(found) if isinstance(found, History) else found
        if not any("extra" in one for one in stored):
            raise BadInput(
                f"[memory] runs: {run} has decided on no change to a repository, so it has none to show"
            )
        return stored

    def _remembered(self, run: str) -> History | list[Json]:
        """The run, or what its deletion left. It must be named in full, and halted so it cannot change."""
        if isinstance(self._ledger, NoLedger):
            raise self._ledger
        left: list[Json] | None = (
            None if self._ledger.has_run(run) else self._ledger.tombstone(run).get("outcomes")
        )
        if left is not None:
            return left
        row = self._ledger.run(run)
        if row.id != run:
            raise BadInput(f'[memory] runs needs the whole id of a run; write "{row.id}" for "{run}"')
        if row.state in ACTIVE:
            raise BadInput(f"[memory] runs needs a run that is not running, and {row.id} is {row.state}")
        return History(self._ledger, row)


NO_FLAGS = Flags()
NO_RUNS = EarlierRuns(NoLedger("there is no ledger with earlier runs"))


@contextmanager
def earlier_runs(url: str) -> Iterator[EarlierRuns]:
    try:
        ledger = Ledger(url, create=False)
    except NoLedger as missing:
        yield EarlierRuns(missing)
    else:
        with ledger:
            yield EarlierRuns(ledger)
