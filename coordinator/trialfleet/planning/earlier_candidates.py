"""What an async run that evolves a repository takes over from the last run of its study, of either design."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from trialfleet.planning.binding import Binder
from trialfleet.planning.earlier import Flags
from trialfleet.planning.evaluator_changes import EvaluatorChange
from trialfleet.planning.inheritance import HOW_TO_KEEP, Inherited, Source
from trialfleet.results.history import History
from trialfleet.results.text import count, few
from trialfleet_core.designs.async_evolve.candidates import (
    AsyncCandidate,
    InheritedCandidate,
    inherited_candidates,
    to_stored,
)
from trialfleet_core.designs.async_evolve.search import take_proposal
from trialfleet_core.designs.asynchronous.picks import InheritedPick
from trialfleet_core.designs.evolve.candidates import Candidate, candidates_in
from trialfleet_core.designs.evolve.decisions import Decision
from trialfleet_core.designs.evolve.design import EvolveDesign, TreeDesign
from trialfleet_core.designs.evolve.lineage import open_reviews, tips
from trialfleet_core.digests import Json, encode
from trialfleet_core.protocol.plan import Inheritance, Plan
from trialfleet_core.protocol.tasks import Result
from trialfleet_core.protocol.trees import matches
from trialfleet_core.study.spec import guiding


class TreeSource(Source):
    def __init__(self, run: History, plan: Plan, binder: Binder, flags: Flags) -> None:
        super().__init__(run, plan, binder, flags)
        assert run.plan.evolve and plan.evolve
        self._rules = plan.evolve.proposer.traits.data["evolve"]
        self._evaluator = EvaluatorChange(run.plan, plan, {}, self._read)
        before, now = (json.loads(self._read(one.tree)) for one in (run.plan.evolve, plan.evolve))
        # A candidate holds whole files, so it would undo the user's changes to those that it could edit.
        self._rewritten = sorted(
            name
            for name in before.keys() | now.keys()
            if before.get(name) != now.get(name)
            and _may_edit(name, run.plan.evolve.proposer.traits.data["evolve"])
        )
        self._changes = [] if flags.keep_results else self._evaluator.differences()
        self.usable = not (self._rewritten or self._changes)

    @cached_property
    def _answers(self) -> dict[str, Result]:
        """The run's results, by the name of the candidate that a proposer's gives."""
        return {key[:12]: result for key, result in self._run.results.items()}

    @property
    def _was_unconfined(self) -> bool:
        return isinstance(design := self._run.design, TreeDesign) and not design.confined

    def began_with(self) -> int:
        return len(inherited_candidates(self._run.plan, self._run.payload))

    def inherited(self, after: str) -> Inherited:
        verdict, verdict_notice = self._verdict()
        earlier = list(self._proposed())
        kept = self._converted(earlier, keeps_comparisons="scores" in verdict) if self.usable else []
        start, keep = self._start() if self.usable else None, self._binder.keep
        inheritance = Inheritance(
            after=after,
            picks=keep(encode([start.to_stored()])) if start else None,
            candidates=keep(encode(list(map(to_stored, kept)))) if kept else None,
            unconfined=bool(kept) and self._was_unconfined,
            **verdict,
        )
        return Inherited(inheritance, len(kept), [*self._notices(earlier, kept), *verdict_notice])

    def _start(self) -> InheritedPick | None:
        """The starting tree's measurement, unless that has to be made again."""
        for one in self._run.picks:
            if (
                one.round == 0
                and not isinstance(one, Candidate)
                and one.outcome
                and one.outcome.status == "ok"
            ):
                self._sort_values(start := self._record_of(one), one.outcome)
                return start if start.outcome and start.outcome.is_complete(self._plan.metrics) else None
        return None

    def _proposed(self) -> Iterator[Candidate]:
        """Every candidate whose proposer has answered, even if the run halted before a receipt said so."""
        for one in candidates_in(self._run.picks):
            if not isinstance(one, AsyncCandidate) or one.decision or one.option.params["tree"]:
                yield one
            elif answer := self._answers.get(one.name):
                if ruling := take_proposal(one := replace(one), answer.value):
                    one.decide(ruling)
                yield one
        yield from self._of_unfinished_round()

    def _of_unfinished_round(self) -> Iterator[Candidate]:
        """Proposals of a round that never got to its picks. With several lineages their parent is unknown."""
        run, earlier = self._run, candidates_in(self._run.picks)
        if run.design.paced or len(run.plan.arms) * run.plan.design.replicates > 1:
            return
        known, parent = {one.name for one in earlier}, self._incumbent(earlier)
        for key, result in run.results.items():
            if key[:12] not in known and "hypothesis" in (value := result.value):
                round = 1 + max((one.round or 0 for one in earlier), default=0)
                one = AsyncCandidate.awaited(
                    key, round, run.plan.arms[0].name, parent.name if parent else None
                )
                if ruling := take_proposal(one, value):
                    one.decide(ruling)
                yield one

    def _incumbent(self, earlier: Sequence[Candidate]) -> Candidate | None:
        """The tree that the earlier run was building on, which may still await review."""
        plan = self._run.plan
        leaders = [*open_reviews(earlier, plan.metrics), *tips(earlier, plan.metrics)]
        return next((one for one in leaders if _was_incumbent(one, plan)), None)

    def _converted(self, earlier: Sequence[Candidate], keeps_comparisons: bool) -> list[AsyncCandidate]:
        """Decided ones come first in the new history, in the order in which they were decided."""
        old, new = self._run.plan, self._plan
        kept, trees = list[AsyncCandidate](), set[str]()
        for one in earlier:
            if one.decision == Decision.CRASH and not one.key and (cause := self._why_replaced(one)):
                self._dropped[cause] += 1
                continue
            candidate = self._candidate(one)
            if not (candidate.decision or candidate.outcome) and candidate.option.id in trees:
                continue
            trees |= {candidate.option.id} if candidate.outcome or not candidate.decision else set()
            if not (keeps_comparisons and isinstance(candidate, InheritedCandidate)):
                candidate.comparison = None
            kept.append(candidate)
        best, named = self._incumbent(earlier), {one.name: one for one in kept}
        if best and guiding(old.metrics) == guiding(new.metrics) and not named[best.name].outside:
            self._number_bests(named, best, earlier)
        else:
            self._reopen(kept)
        order = {one.name: one.place for one in earlier}
        decided = sorted((one for one in kept if one.decision), key=lambda one: order[one.name])
        for place, candidate in enumerate(decided, 1):
            candidate.settled = place
        return kept

    def _number_bests(
        self, named: dict[str, AsyncCandidate], best: Candidate, earlier: Sequence[Candidate]
    ) -> None:
        """The incumbents of the best tree's lineage, of which it is the last even if a person chose it."""
        before = [
            one
            for one in earlier
            if one.lineage == best.lineage and one.place < best.place
            if _was_incumbent(one, self._run.plan) and not named[one.name].outside
        ]
        for number, one in enumerate([*sorted(before, key=lambda one: one.place), best], 1):
            named[one.name].best_number = number

    def _reopen(self, kept: Sequence[AsyncCandidate]) -> None:
        """If the aims have changed or the best tree is out, every measured tree competes again."""
        same_aims = guiding(self._run.plan.metrics) == guiding(self._plan.metrics)
        for one in kept:
            was_kept = one.decision in (Decision.KEEP, Decision.REVIEW)
            if (
                one.outcome
                and not one.outside
                and one.decision != Decision.CRASH
                and (was_kept or not same_aims)
            ):
                one.decision = one.why = one.retest = None

    def _candidate(self, one: Candidate) -> AsyncCandidate:
        fields: Json = Candidate.fields_from(Candidate.details(one)) | {"approved": False}
        fields["second_parent"] = one.second_parent
        outside, outcome = self._touches_protected(one), one.outcome
        again = outcome and outcome.is_failure and self._measured_again(one)
        if not outside and (again or not (outcome or one.decision)):
            fields |= {"decision": None, "why": None}
            return AsyncCandidate("evaluate", 0, 0, one.arm, one.option, "", **fields)
        record = self._record_of(one)
        if outcome and outcome.status == "ok":
            self._sort_values(record, outcome)
            outside |= not (record.outcome and record.outcome.is_complete(guiding(self._plan.metrics)))
        record.outside = outside
        if outside and fields["decision"] in (None, Decision.KEEP, Decision.REVIEW):
            fields |= {"decision": Decision.REJECT, "why": "the study has changed, and it no longer fits"}
        return InheritedCandidate.from_stored(record.to_stored(), **fields)

    def _why_replaced(self, crashed: Candidate) -> str | None:
        """Why a proposer's crash no longer counts towards `design.evaluations`, if so."""
        if self._flags.retry_failed:
            return "their proposers crashed, and --retry-failed replaces them"
        assert self._plan.evolve
        answer, limits = self._answers.get(crashed.name), self._plan.evolve.proposer.limits
        if answer and any(limits.get(key) != old for key, old in answer.value.get("limits", {}).items()):
            return "a limit that has changed stopped their proposers, so they are replaced"
        return None

    def _measured_again(self, one: Candidate) -> bool:
        assert one.outcome
        return self._flags.retry_failed or self._evaluator.stopped_by_old_limit(one.outcome)

    def _touches_protected(self, one: Candidate) -> bool:
        tree = one.option.params["tree"]
        if not tree or not (one.key or one.decision is None):
            return False
        return not all(_may_edit(name, self._rules) for name in json.loads(self._read(str(tree))))

    def _notices(self, earlier: Sequence[Candidate], kept: Sequence[AsyncCandidate]) -> Iterator[str]:
        run = self._run.row.id
        yield self._what_changed()
        remarks = {
            "only as history, for a protected file or an unknown metric": sum(one.outside for one in kept),
            "to be measured": sum(not isinstance(one, InheritedCandidate) for one in kept),
        }
        details = "; ".join(f"{number:,} {remark}" for remark, number in remarks.items() if number)
        yield f"Kept {count(len(kept), 'candidate')} of {run}{f' ({details})' if details else ''}."
        if kept and self._was_unconfined and EvolveDesign(self._plan).confined:
            yield "Some were made without a confining sandbox, so new gains will await review too."
        for cause, number in self._dropped.items():
            yield f"Dropped {count(number, 'candidate')}, because {cause}."
        if self.usable or not earlier:
            return
        dropped = f"Dropped {count(len(earlier), 'candidate')}, because"
        if self._rewritten:
            yield f"{dropped} editable files of the starting tree have changed: {few(self._rewritten)}."
        else:
            yield f"{dropped} the evaluator has changed: {', '.join(self._changes[:5])}."
            yield HOW_TO_KEEP
        yield f'To show them to the proposer all the same, set [memory] runs = ["{run}"].'


def _may_edit(name: str, rules: dict[str, list[str]]) -> bool:
    return matches(name, rules["editable"]) and not matches(name, rules["hidden"])


def _was_incumbent(one: Candidate, plan: Plan) -> bool:
    """A candidate under review was one, unless it broke a limit and was set aside."""
    if one.decision == Decision.REVIEW and not isinstance(one, AsyncCandidate):
        return one.retested.feasible(plan.metrics)
    return one.decision in (Decision.KEEP, Decision.REVIEW) and one.precedence is not None
