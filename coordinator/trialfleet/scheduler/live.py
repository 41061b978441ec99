"""What running attempts report: recording it, passing rungs to the protocol, and stopping what is pruned."""

from collections import defaultdict
from collections.abc import Sequence

from trialfleet.ledger.records import Attempt, AttemptState, LedgerWrite, LiveRow
from trialfleet.ledger.store import Ledger
from trialfleet.scheduler.dispatch import Dispatch
from trialfleet.scheduler.steering import UserMessages
from trialfleet_core.digests import Json, encode
from trialfleet_core.protocol.lane import Reached
from trialfleet_core.protocol.machine import Protocol
from trialfleet_core.protocol.messages import OUTPUT, SPENT, Answer, Report, Update
from trialfleet_core.protocol.plan import Plan
from trialfleet_core.protocol.steps import STEP, AttemptSteps, Step, at_rungs
from trialfleet_core.protocol.tasks import Result
from trialfleet_core.protocol.usage import Usage


class LiveAttempts:
    """A recorded decision to prune stands, whatever then becomes of the attempt.

    So the result is `pruned` even if the program finishes first, fails, or dies with its worker, and the
    evaluation is never sent again.
    """

    def __init__(self, ledger: Ledger, run: str, plan: Plan, protocol: Protocol, dispatch: Dispatch) -> None:
        self._plan, self._protocol, self._dispatch = plan, protocol, dispatch
        self._counts: dict[int, int] = {}
        """How many records each attempt that may still be running has had recorded."""
        self._steps: dict[str, AttemptSteps] = defaultdict(AttemptSteps)
        self._passed: dict[str, int] = {}
        """For each task, the highest rung that the protocol has been given."""
        self._told: dict[int, Answer] = {}
        self._with_output: set[str] = set()
        self.messages = UserMessages(ledger, run, dispatch)
        for name in (STEP, OUTPUT):
            for row in ledger.live_records(run, name=name):
                self._note(row)
        for attempt in (one for one in dispatch.in_flight if one.phase == "propose"):
            for row in ledger.last_live_records(run, attempt.tasks[0], SPENT, most=1):
                self._note(row)
        self._counts |= ledger.live_counts(run)

    def take(self, update: Update, changes: LedgerWrite) -> None:
        """Take the records that are next in order. After a gap, the worker sends them all again."""
        attempt, known = self._dispatch.unreported(update.attempt), self._counts.get(update.attempt, 0)
        if attempt is None or update.first > known:
            return
        for number, record in enumerate(update.records[known - update.first :], known):
            row = LiveRow(attempt.number, number, attempt.tasks[record.task], record.name, record.body)
            self._note(row)
            self.messages.note(row)
            self.messages.refresh_at_end_of_turn(row, changes)
            if row.name not in (STEP, OUTPUT) or self._protocol.wants(row.key):
                changes.live.append(row)

    def _note(self, row: LiveRow) -> None:
        self._counts[row.attempt] = row.number + 1
        if row.name == SPENT and (attempt := self._dispatch.unreported(row.attempt)):
            attempt.spent_so_far = Usage.from_json(row.body)
        if row.name == OUTPUT and self._protocol.wants(row.key):
            self._with_output.add(row.key)
        if row.name == STEP and self._protocol.wants(row.key):
            self._steps[row.key].add(row.attempt, row.body)
            prune = self._plan.prune
            if (
                prune
                and self._plan.metrics[0].name in row.body
                and row.body[STEP] >= prune.rung_after(self._passed.get(row.key, 0))
            ):
                self._pass_rungs(row.key)

    def _pass_rungs(self, key: str) -> None:
        assert self._plan.prune
        for at in at_rungs(self._steps[key].joined(), self._plan.metrics[0], self._plan.prune):
            if at.rung > self._passed.get(key, 0):
                self._passed[key] = at.rung
                self._protocol.reached(Reached(key, *at))

    def judge_first(self, report: Report) -> bool:
        """Have a finished attempt judged at all its rungs, and return whether that is still to happen.

        With one evaluation at a time, whether it is pruned must not depend on how soon it ended.
        """
        if not self._plan.prune:
            return False
        for key, body in report.results.items():
            if self._protocol.wants(key) and (steps := Result.of(key, body.encode()).value.get("steps")):
                self._steps[key].replace(report.attempt, steps)
                self._pass_rungs(key)
        attempt = self._dispatch.unreported(report.attempt)
        return attempt is not None and any(map(self._protocol.judging, attempt.tasks))

    def results(self, report: Report) -> list[Result]:
        """The report's results with earlier attempts' steps, and with the coordinator's decisions."""
        found = [
            self._completed(Result.of(key, body.encode(), report.attempt), report.attempt)
            for key, body in report.results.items()
        ]
        return found + [
            self._pruned(error.key, {"blobs": error.blobs} if error.blobs else {}, report.attempt)
            for error in report.task_errors
            if error.key in self._protocol.pruned
        ]

    def _completed(self, result: Result, attempt: int) -> Result:
        key = result.key
        if key not in self._protocol.pruned and not (
            key in self._steps and self._steps[key].has_before(attempt)
        ):
            return result
        value = result.value
        self._steps[key].replace(attempt, value.get("steps", ()))
        if key in self._protocol.pruned:
            return self._pruned(key, value, attempt)
        return Result.of(key, encode(value | {"steps": self._steps[key].joined(attempt)}), attempt)

    def _pruned(self, key: str, value: Json, attempt: int | None) -> Result:
        """What the attempt did after the decision is kept under "late", where it changes nothing."""
        stop = self._protocol.pruned[key]
        steps: Sequence[Step] = self._steps[key].joined(last_step=stop.step)
        late = {
            name: value.pop(name, None) for name in ("metrics", "other_values", "reason", "notes", "cases")
        }
        late["steps"] = [one for one in value.get("steps", ()) if one[STEP] > stop.step]
        value |= {"status": "pruned", "metrics": {}, "reason": stop.reason, "steps": steps}
        return Result.of(key, encode(value | {"late": {k: v for k, v in late.items() if v}}), attempt)

    def without_attempt(self, now: float) -> list[Result]:
        """Results for the pruned evaluations whose attempts were lost or withdrawn."""
        if not self._protocol.pruned:
            return []
        running = {key for attempt in self._dispatch.in_flight for key in attempt.tasks}
        return [
            self._pruned(key, {"ended": now}, self._steps[key].last_attempt)
            for key in self._protocol.pruned
            if key not in running
        ]

    def done(self, key: str, changes: LedgerWrite) -> None:
        """The task's result has its steps and its output now."""
        self._passed.pop(key, None)
        if self._steps.pop(key, None) or key in self._with_output:
            self._with_output.discard(key)
            changes.live_ended.append(key)
            changes.live = [row for row in changes.live if row.key != key or row.name not in (STEP, OUTPUT)]

    def answers(self, again: bool) -> dict[int, Answer]:
        """What workers have not been told yet, or with `again` all of it, since the broker may lose it.

        Call it only when every decision of the protocol is in the ledger.
        """
        for number in [number for number in self._counts if not self._dispatch.unreported(number)]:
            del self._counts[number]
            self._told.pop(number, None)
        reporting = filter(None, map(self._dispatch.unreported, self._counts))
        attempts = (one for one in reporting if self._plan.prune or one.phase == "propose")
        due = {attempt.number: answer for attempt in attempts if (answer := self._answer(attempt))}
        new = {number: answer for number, answer in due.items() if again or self._told.get(number) != answer}
        self._told |= new
        return new

    def _answer(self, attempt: Attempt) -> Answer | None:
        key, protocol = attempt.tasks[0], self._protocol
        if protocol.judging(key):
            return None
        # An attempt that was taken for lost may still be running after another has given the result.
        unwanted = key in protocol.pruned or not protocol.wants(key)
        # One whose reservation was lowered to what it had spent must spend no more.
        unwanted |= attempt.state is AttemptState.LOST and attempt.spent_so_far is not None
        messages = self.messages.for_attempt(attempt) if attempt.phase == "propose" else ()
        return Answer(self._counts[attempt.number], unwanted, messages)
