"""Reading a recorded run, finished or not. Nothing here replays the protocol, so old runs stay readable."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from trialfleet.ledger.records import ACTIVE, Attempt, RunRow, State
from trialfleet.ledger.store import chunks
from trialfleet.results.accounts import accounts
from trialfleet_core.designs.findings import conclude
from trialfleet_core.digests import Json
from trialfleet_core.errors import Corrupt
from trialfleet_core.protocol.evaluations import Evaluation
from trialfleet_core.protocol.forecasts import Forecast
from trialfleet_core.protocol.outcomes import Observation, Outcome
from trialfleet_core.protocol.plan import Plan
from trialfleet_core.protocol.receipts import Receipt
from trialfleet_core.protocol.tasks import Job, Result, Task
from trialfleet_core.protocol.views import read_eligible
from trialfleet_core.space.options import Catalogue, Option

# Their outputs can be large, and hold no picks.
_WITHOUT_PICKS = ("study", "reflect", "forecast", "propose", "evaluate", "retest", "confirm", "verdict")


class Source(Protocol):
    """Where runs are recorded. `Ledger` is one."""

    def receipts(self, run: str, last: bool = False) -> list[Receipt]: ...

    def payloads(self, digests: Collection[str]) -> dict[str, bytes]: ...

    def results(self, run: str) -> list[tuple[Result, int]]: ...

    def attempts(self, run: str) -> list[Attempt]: ...

    def reused(self, run: str) -> dict[str, int]: ...


@dataclass(frozen=True)
class ArmForecast:
    replicate: int
    round: int
    arm: str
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
        """The tasks of the committed phases of these names. A task's `needs` and `arm` are not set."""
        receipts = [receipt for receipt in self.receipts if receipt.phase in phases]
        for receipt, given in zip(receipts, self.payloads([r.input for r in receipts]), strict=True):
            for job, slot, args in json.loads(given)["tasks"]:
                yield receipt, Task(self.job(job), slot, args)

    @cached_property
    def picks(self) -> list[Evaluation]:
        """Every committed pick, by replicate and then as picked, whether it has an outcome or not."""
        receipts = [receipt for receipt in self.receipts if receipt.phase not in _WITHOUT_PICKS]
        lanes: dict[int | None, list[Evaluation]] = defaultdict(list)
        decided: dict[str, Json] = {}
        for receipt, made in zip(receipts, self.payloads([r.output for r in receipts]), strict=True):
            output = json.loads(made)
            decided |= {extra["candidate"]: extra for extra in output.get("decisions", ())}
            if receipt.phase == "sample":  # a sample that is measured again replaces the one before
                lanes[receipt.replicate].clear()
            lanes[receipt.replicate] += (
                self._pick(receipt, output["for"], p) for p in output.get("picks", ())
            )
        picks = [one for lane in sorted(lanes, key=lambda lane: (lane is None, lane)) for one in lanes[lane]]
        for one in picks if decided else ():
            one.extra = decided.get(one.extra.get("candidate", ""), one.extra)
        return picks

    def _pick(self, receipt: Receipt, phase: str, pick: Json) -> Evaluation:
        outcome = self._outcome(pick["key"])
        option = Option(pick["option"], pick["params"])
        place = (phase, receipt.replicate, receipt.round, pick["arm"])
        return Evaluation(*place, option, pick["key"], outcome, pick.get("extra", {}))

    @property
    def evaluations(self) -> list[Evaluation]:
        """The picks that have an outcome."""
        return [one for one in self.picks if one.outcome]

    def retests(self) -> Iterator[Evaluation]:
        """The measurements that judge an evolved repository's candidates, and have no line of their own."""
        for _, task in self.tasks("evaluate", "retest") if self.plan.evolve else ():
            if task.phase == "retest":
                _, replicate, round, arm, *_ = task.slot
                option = Option(task.args["option"], task.args["params"])
                yield Evaluation("retest", replicate, round, arm, option, task.key, self._outcome(task.key))

    def _outcome(self, key: str) -> Outcome | None:
        try:
            return Outcome.from_json(self.results[key].value) if key in self.results else None
        except (KeyError, TypeError, ValueError):
            raise Corrupt(f"the result of task {key} in {self.row.id} has been edited") from None

    def observations(self) -> list[Observation]:
        """Each measurement of the search once, in an order that tells nothing of rounds. None is sealed."""
        search = {one.key: one for one in self.picks if one.phase == "evaluate"}
        return [Observation(one.option, one.outcome) for _, one in sorted(search.items()) if one.outcome]

    def forecasts(self) -> Iterator[ArmForecast]:
        """What each arm was told to expect in each round in which it has picked."""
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
            _, replicate, round, arm = task.slot
            yield ArmForecast(replicate, round, arm, read_eligible(eligible, listed, load), forecast)

    def cards(self) -> Iterator[tuple[int, int, str, list[Json]]]:
        """Replicate, round, arm, and the cards that the arm drew."""
        for _, task in self.tasks("reflect"):
            _, replicate, round, arm = task.slot
            yield replicate, round, arm, self.results[task.key].value["cards"]

    @cached_property
    def findings(self) -> Json:
        """As recorded if the run is finished. Otherwise as far as it has come, which is only a look."""
        if self.row.state == State.FINISHED:
            findings: Json = json.loads(self.payload(self.source.receipts(self.row.id, last=True)[0].output))
            return {key: value for key, value in findings.items() if key != "results"}
        return {**conclude(self.plan, self.picks, exploratory=True), "result_digest": None}

    def summary(self) -> Json:
        """What `--json` prints."""
        row, findings = self.row, self.findings
        judged = row.state == State.FINISHED or (
            row.state not in ACTIVE and findings["verdict"]["replicates"]
        )
        return {
            "run": row.id,
            "state": row.state,
            "reason": row.reason,
            "waiting": row.held_up,
            **findings,
            "verdict": findings["verdict"] if judged else None,
            "head": row.head,
            "reused": self.source.reused(row.id),
            **accounts(self.attempts),
        }
