"""Reading a recorded run, finished or not. It runs no protocol, so runs of any version stay readable."""

import json
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from trialfleet.ledger.artifact_folders import artifacts_in
from trialfleet.ledger.records import ACTIVE, Attempt, RunRow, State
from trialfleet.ledger.sealed_uses import looks_at
from trialfleet.ledger.store import Ledger, chunks
from trialfleet.results.accounts import accounts
from trialfleet.results.conversations import with_agent_fields
from trialfleet.results.failures import failure_causes, failure_count
from trialfleet.results.memory import best_of_memory
from trialfleet_core.designs.asynchronous.picks import InheritedPick
from trialfleet_core.designs.findings import counts
from trialfleet_core.designs.interface import Design
from trialfleet_core.designs.registry import design_of
from trialfleet_core.digests import Json
from trialfleet_core.errors import Corrupt
from trialfleet_core.protocol.artifacts import Artifacts
from trialfleet_core.protocol.evaluations import Evaluation
from trialfleet_core.protocol.forecasts import Forecast, read_parts
from trialfleet_core.protocol.outcomes import Observation, Outcome
from trialfleet_core.protocol.plan import Plan
from trialfleet_core.protocol.receipts import Receipt
from trialfleet_core.protocol.stored_views import read_eligible
from trialfleet_core.protocol.tasks import Job, Position, Result, Task
from trialfleet_core.space.options import Catalogue


class Source(Protocol):
    """Where runs are recorded. `Ledger` is one."""

    def receipts(self, run: str, last: bool = False) -> list[Receipt]: ...

    def payloads(self, digests: Collection[str]) -> dict[str, bytes]: ...

    def results(self, run: str) -> list[tuple[Result, int]]: ...

    def attempts(self, run: str) -> list[Attempt]: ...


@dataclass(frozen=True)
class ArmForecast:
    position: Position
    ids: NDArray[np.uint64]
    """The ids of the options that `forecast` is for."""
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
        """By key, in the order of arrival. It leaves out any that came after `receipts` was read."""
        last = self.receipts[-1].seq if self.row.state in ACTIVE else math.inf
        return {result.key: result for result, after in self.source.results(self.row.id) if after <= last}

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
            self._jobs[digest] = Job.decode(self.payload(digest)).with_limits_of(self.plan)
        return self._jobs[digest]

    def tasks(self, *phases: str) -> Iterator[tuple[Receipt, Task]]:
        """The tasks of these phases, each with the receipt that binds it. A task's `needs` are not set."""
        binding = self.design.binding_phases(phases)
        receipts = [receipt for receipt in self.receipts if receipt.phase in binding]
        for receipt, given in zip(receipts, self.payloads([r.input for r in receipts]), strict=True):
            for job, label, args in json.loads(given)["tasks"]:
                if label[0] in phases:
                    yield receipt, Task(self.job(job), Position.recorded(receipt, label), label, args)

    @cached_property
    def picks(self) -> list[Evaluation]:
        """Every committed pick, by replicate and then as picked, whether it has an outcome or not."""
        return self._with_outcomes(self.design.read_picks(self.picking_outputs(), self.payload))

    def picking_outputs(self) -> Iterator[tuple[Receipt, Json]]:
        receipts = [receipt for receipt in self.receipts if receipt.phase in self.design.picking_phases]
        outputs = map(json.loads, self.payloads([receipt.output for receipt in receipts]))
        return zip(receipts, outputs, strict=True)

    @property
    def evaluations(self) -> list[Evaluation]:
        """The picks that have an outcome."""
        return [one for one in self.picks if one.outcome]

    @cached_property
    def repeats(self) -> list[Evaluation]:
        """Measurements that are not picks, such as those that judge an evolved repository's candidates."""
        tasks = (task for _, task in self.tasks("retest"))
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

    def artifacts(self, one: Evaluation) -> Artifacts | None:
        """The files that an evaluation left. `results.artifacts` says whether they are still kept."""
        try:
            if isinstance(one, InheritedPick):
                return Artifacts.model_validate(one.artifacts) if one.artifacts else None
            return artifacts_in(self.results[one.key]) if one.key in self.results else None
        except ValueError:
            raise Corrupt(f"the list of artifacts of task {one.key} in {self.row.id} is damaged") from None

    @property
    def ledger(self) -> Ledger | None:
        """`None` for a run that is read from a bundle."""
        return self.source if isinstance(self.source, Ledger) else None

    def times(self, key: str) -> tuple[float | None, float | None]:
        """When the attempt that gave a task's result started and ended, if one of this run's did."""
        attempt = self._attempts_by_number.get(self.results[key].attempt) if key in self.results else None
        if attempt and attempt.ended_at is None:  # it was pruned, and then lost
            return attempt.sent_at, self.results[key].value.get("ended")
        return (attempt.started_at, attempt.ended_at) if attempt else (None, None)

    @cached_property
    def _attempts_by_number(self) -> dict[int | None, Attempt]:
        return {attempt.number: attempt for attempt in self.attempts}

    def observations(self) -> list[Observation]:
        """Each measurement of the search once, in order of task key. None of them used sealed files."""
        search = {one.key: one for one in self.picks if one.phase == "evaluate"}
        return [Observation(one.option, one.outcome) for _, one in sorted(search.items()) if one.outcome]

    def forecasts(self) -> Iterator[ArmForecast]:
        """For each allocation, what was forecast for the options that it picked."""
        load = lru_cache(maxsize=1)(lambda name: Catalogue.decode(self.payload(name)))
        for _, task in self.tasks("allocate"):
            value, parts = self.results[task.key].value, task.args["forecast"]
            if "view" not in task.args:
                eligible, *blobs = self.payloads([task.args["eligible"], *parts])
                ids = read_eligible(eligible, self.plan.catalogue, load).ids[value["rows"]]
                forecast = Forecast.join([Forecast.decode(blob) for blob in blobs])
            elif parts:
                ids = np.array([int(option, 16) for option, _ in value["picks"]], np.uint64)
                forecast = read_parts(parts, self.payload)[0]
            else:
                continue
            yield ArmForecast(task.position, ids, forecast.take(value["rows"]))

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
            **self.design.conclude(self.picks, None),
            "result_digest": None,
        }

    def _memory_best(self) -> Json:
        if not (self.plan.earlier_results and self.plan.space):
            return {}
        return {"memory_best": best_of_memory(*self.design.read_space(self.payload), self.plan.metrics)}

    def sealed_looks(self) -> Json:
        """It depends on the other runs of the ledger that made the run, so a bundle brings it along."""
        if looks := self.row.config.get("sealed"):
            return {"sealed": looks}
        if not (self.ledger and (sealed := self.plan.evaluator.sealed)):
            return {}
        return {"sealed": looks_at(self.ledger, sealed, self.row.id)}

    def _accounts(self) -> Json:
        """If a finished run's own attempts gave all its results, they are counted without being read."""
        finished = self.row.state == State.FINISHED
        counted = self.ledger.results_by_attempt(self.row.id) if self.ledger and finished else None
        if counted is not None and counted.keys() <= self._attempts_by_number.keys():
            return {"reused": {}, **accounts(self.attempts, (), counted)}
        reused = Counter(result.source for result in self.results.values() if result.source)
        return {"reused": dict(reused), **accounts(self.attempts, self.results.values())}

    def summary(self) -> Json:
        """What `--json` prints."""
        row, findings = self.row, self.findings
        if "outcomes" not in findings:  # the first release did not record the counts
            findings = findings | counts(self.evaluations)
        verdict, has_failures = findings["verdict"], failure_count(findings) > 0
        if row.state != State.FINISHED:
            verdict = self.design.interim_verdict(verdict, active=row.state in ACTIVE)
        summary = {
            "run": row.id,
            "state": row.state,
            "reason": row.reason,
            "waiting": row.held_up,
            **findings,
            **self._memory_best(),
            **self.sealed_looks(),
            "verdict": verdict,
            "failure_causes": failure_causes(self.picks) if has_failures else [],
            "head": row.head,
            **self._accounts(),
        }
        return with_agent_fields(summary, self) if self.plan.evolve else summary
