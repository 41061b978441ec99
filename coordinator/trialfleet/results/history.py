"""Reading a recorded run, finished or not. It runs no protocol, so runs of any version stay readable."""

import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from trialfleet.ledger.records import ACTIVE, Attempt, RunRow, State
from trialfleet.ledger.store import chunks
from trialfleet.results.accounts import accounts
from trialfleet_core.designs.interface import Design
from trialfleet_core.designs.registry import design_of
from trialfleet_core.digests import Json
from trialfleet_core.errors import Corrupt
from trialfleet_core.protocol.evaluations import Evaluation
from trialfleet_core.protocol.forecasts import Forecast
from trialfleet_core.protocol.outcomes import Observation, Outcome
from trialfleet_core.protocol.plan import Plan
from trialfleet_core.protocol.receipts import Receipt
from trialfleet_core.protocol.tasks import Job, Position, Result, Task
from trialfleet_core.protocol.views import read_eligible
from trialfleet_core.space.options import Catalogue


class Source(Protocol):
    """Where runs are recorded. `Ledger` is one."""

    def receipts(self, run: str, last: bool = False) -> list[Receipt]: ...

    def payloads(self, digests: Collection[str]) -> dict[str, bytes]: ...

    def results(self, run: str) -> list[tuple[Result, int]]: ...

    def attempts(self, run: str) -> list[Attempt]: ...

    def reused(self, run: str) -> dict[str, int]: ...


@dataclass(frozen=True)
class ArmForecast:
    position: Position
    options: Catalogue
    forecast: Forecast


class History:
    """Each part is read when it is first asked for, and not again."""

    def __init__(self, source: Source, row: RunRow) -> None:
        self.source = source
        self.row = row
        self._jobs: dict[str, Job] = {}

    @cached_property
    def plan(self) -> Plan:
        return Plan.decode(self.payload(self.row.plan))

    @cached_property
    def design(self) -> Design:
        return design_of(self.plan)

    @cached_property
    def receipts(self) -> list[Receipt]:
        return self.source.receipts(self.row.id)

    @cached_property
    def results(self) -> dict[str, Result]:
        return {result.key: result for result, _ in self.source.results(self.row.id)}

    @cached_property
    def attempts(self) -> list[Attempt]:
        return self.source.attempts(self.row.id)

    def payload(self, digest: str) -> bytes:
        return next(self.payloads([digest]))

    def payloads(self, digests: Sequence[str]) -> Iterator[bytes]:
        """In order, a few at a time."""
        for some in chunks(digests, 64):
            found = self.source.payloads(set(some))
            if missing := [digest for digest in some if digest not in found]:
                raise Corrupt(f"{self.row.id} lacks the payload {missing[0]}")
            yield from (found[digest] for digest in some)

    def job(self, digest: str) -> Job:
        if digest not in self._jobs:
            self._jobs[digest] = Job.decode(self.payload(digest))
        return self._jobs[digest]

    def tasks(self, *phases: str) -> Iterator[tuple[Receipt, Task]]:
        """The tasks of the committed phases of these names. A task's `needs` are not set."""
        receipts = [receipt for receipt in self.receipts if receipt.phase in phases]
        for receipt, given in zip(receipts, self.payloads([r.input for r in receipts]), strict=True):
            for job, label, args in json.loads(given)["tasks"]:
                yield receipt, Task(self.job(job), Position.recorded(receipt, label), label, args)

    @cached_property
    def picks(self) -> list[Evaluation]:
        """Every committed pick, by replicate and then as picked, whether it has an outcome or not."""
        receipts = [receipt for receipt in self.receipts if receipt.phase in self.design.picking_phases]
        outputs = map(json.loads, self.payloads([receipt.output for receipt in receipts]))
        return self._with_outcomes(self.design.read_picks(zip(receipts, outputs, strict=True)))

    @property
    def evaluations(self) -> list[Evaluation]:
        """The picks that have an outcome."""
        return [one for one in self.picks if one.outcome]

    @cached_property
    def repeats(self) -> list[Evaluation]:
        """Measurements that are not picks, such as those that judge an evolved repository's candidates."""
        tasks = (task for _, task in self.tasks("evaluate", "retest"))
        return self._with_outcomes(list(self.design.read_repeats(tasks)))

    def _with_outcomes(self, evaluations: list[Evaluation]) -> list[Evaluation]:
        for one in evaluations:
            one.outcome = one.outcome or self._outcome(one.key)
        return evaluations

    def _outcome(self, key: str) -> Outcome | None:
        try:
            return Outcome.from_json(self.results[key].value) if key in self.results else None
        except (KeyError, TypeError, ValueError):
            raise Corrupt(f"the result of task {key} in {self.row.id} has been edited") from None

    def observations(self) -> list[Observation]:
        """Each measurement of the search once, in order of task key. None of them used sealed files."""
        search = {one.key: one for one in self.picks if one.phase == "evaluate"}
        return [Observation(one.option, one.outcome) for _, one in sorted(search.items()) if one.outcome]

    def forecasts(self) -> Iterator[ArmForecast]:
        """The forecast behind each allocation."""
        listed = self.plan.catalogue
        catalogue = Catalogue.decode(self.payload(listed)) if listed else None

        def load(digest: str) -> Catalogue:
            return (
                catalogue
                if catalogue is not None and digest == listed
                else Catalogue.decode(self.payload(digest))
            )

        for _, task in self.tasks("allocate"):
            eligible, *parts = self.payloads([task.args["eligible"], *task.args["forecast"]])
            forecast = Forecast.join([Forecast.decode(part) for part in parts])
            yield ArmForecast(task.position, read_eligible(eligible, listed, load), forecast)

    def cards(self) -> Iterator[tuple[Position, list[Json]]]:
        """The cards that each reflect task gave."""
        for _, task in self.tasks("reflect"):
            yield task.position, self.results[task.key].value["cards"]

    @cached_property
    def findings(self) -> Json:
        """As recorded if the run is finished. Otherwise provisional, from the outcomes so far."""
        if self.row.state == State.FINISHED:
            findings: Json = json.loads(self.payload(self.source.receipts(self.row.id, last=True)[0].output))
            return {key: value for key, value in findings.items() if key != "results"}
        return {
            **self.design.conclude(self.picks, exploratory=self.design.interim_is_exploratory),
            "result_digest": None,
        }

    def summary(self) -> Json:
        """What `--json` prints."""
        row, findings = self.row, self.findings
        verdict = findings["verdict"]
        if row.state != State.FINISHED:
            verdict = self.design.interim_verdict(verdict, active=row.state in ACTIVE)
        return {
            "run": row.id,
            "state": row.state,
            "reason": row.reason,
            "waiting": row.held_up,
            **findings,
            "verdict": verdict,
            "head": row.head,
            "reused": self.source.reused(row.id),
            **accounts(self.attempts, self.results.values()),
        }
