"""A replicate that evolves a repository: rounds of proposal, evaluation, retest and decision."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from trialfleet_core.designs.evolve import decisions
from trialfleet_core.designs.evolve.candidates import Candidate, Repeat, Retest
from trialfleet_core.designs.evolve.decisions import Decision, Ruling
from trialfleet_core.designs.evolve.feedback import briefing, first_stage, with_first_stage
from trialfleet_core.designs.evolve.proposals import Lineage, Proposal
from trialfleet_core.designs.rounds.replicate import Replicate
from trialfleet_core.digests import Json, encode, shuffled
from trialfleet_core.protocol.evaluations import Evaluation, average
from trialfleet_core.protocol.evidence import EvidenceLog
from trialfleet_core.protocol.lane import Picks, Steps
from trialfleet_core.protocol.outcomes import Observation, Outcome
from trialfleet_core.protocol.tasks import Job, Position, Task
from trialfleet_core.protocol.trees import START, blobs_of, tree_option
from trialfleet_core.space.options import Option

MAX_CRASHES = 10
"""If a replicate begins with so many proposals that all crash, the run pauses without trying the rest."""


@dataclass
class _Challenge:
    """A lineage's apparent gains of one round, best first, and the retest of the first of them."""

    lineage: Lineage
    waiting: list[Proposal]
    ours: list[Outcome] = field(default_factory=list)
    theirs: list[Outcome] = field(default_factory=list)
    """The retest's outcomes of the candidate, and of the incumbent."""


@dataclass
class Evolution(Replicate):
    failed_sample = "the starting tree did not succeed ({cause}). {fix} the repository and commit,"

    proposer: Job
    confined: bool

    def __post_init__(self) -> None:
        self._truth = EvidenceLog(self.plan)

    def steps(self) -> Steps[list[Evaluation]]:
        design = self.plan.design
        picks = yield from self.sample([START])
        lineages = [Lineage(arm, [one.outcome for one in picks if one.outcome]) for arm in self.plan.arms]
        self._learn(picks)
        round, last, crashes = 0, design.rounds, list[Candidate]()
        while (round := round + 1) <= last and (growing := self._growing(lineages, round)):
            picks += (candidates := (yield from self._round(round, growing)))
            self._learn(candidates)
            crashes += candidates
            if self._only_crashes(picks) and (
                len(crashes) >= MAX_CRASHES or round == last or not self._growing(lineages, round + 1)
            ):
                yield from self._hold_after(round, crashes)
                # The rounds that only crashed do not count, since the user has now dealt with the cause.
                last, crashes = round + design.rounds, []
                for lineage in lineages:
                    lineage.advanced_in = round
        return picks

    def _growing(self, lineages: Sequence[Lineage], round: int) -> list[Lineage]:
        return [one for one in lineages if round - one.advanced_in <= (self.plan.design.plateau or round)]

    def _learn(self, picks: Sequence[Evaluation]) -> None:
        for one in picks:
            if one.outcome:
                self._truth.add(Observation(one.option, one.outcome))

    def _only_crashes(self, picks: Sequence[Evaluation]) -> bool:
        chosen = (one for one in picks if isinstance(one, Candidate) and one.chosen)
        return self.plan.rules.pause_on_crashes and all(one.decision == Decision.CRASH for one in chosen)

    def _hold_after(self, round: int, candidates: Sequence[Candidate]) -> Steps[None]:
        crashed = [one for one in candidates if one.chosen]
        causes = Counter(
            (one.outcome and one.outcome.cause) or (one.why or "").partition("\n")[0] for one in crashed
        )
        reason = (
            f"every proposal has crashed ({len(crashed)} in a row): {causes.most_common(1)[0][0]}. "
            "Fix the cause, and run the study again; `trialfleet logs {run} --failed` shows the output"
        )
        return self.hold(round, round, reason, crashed[-1].name)

    def allocated(self, picks: Picks) -> Json:
        """The later `select` receipt picks these, together with proposals that needed no forecast."""
        return {}

    def _round(self, round: int, lineages: Sequence[Lineage]) -> Steps[list[Candidate]]:
        proposed = yield from self._propose(round, lineages)
        yield from self._narrow(round, lineages, proposed)
        challenges = yield from self._screen(round, lineages, proposed)
        while challenges := [challenge for challenge in challenges if challenge.waiting]:
            if self.plan.design.retests:
                yield from self._retest(round, challenges)
            else:
                self._judge_at_once(round, challenges)
        candidates = [one.candidate for proposals in proposed for one in proposals]
        for lineage, proposals in zip(lineages, proposed, strict=True):
            lineage.proposals += proposals
        yield from self.lane.commit("decide", round, {"decisions": [one.details() for one in candidates]})
        return candidates

    def _propose(self, round: int, lineages: Sequence[Lineage]) -> Steps[list[list[Proposal]]]:
        count = self.plan.design.proposals or self.plan.design.batch
        tasks = []
        for lineage in self.in_secret_order(round, lineages, self._truth):
            position = Position("propose", self.lane.replicate, round, lineage.arm.name)
            changes = self.jobs.changes.get(lineage.option.id, {})
            evidence, seed = lineage.arm.evidence, self.seed("placebo", round)
            told = briefing(self.plan, evidence, lineage.proposals, lineage.measurements, seed)
            kept = self.lane.keep(encode(told))
            for index in range(count):
                args = {"briefing": kept, "changes": changes, "seed": self.seed("propose", round, index)}
                needs = (kept, *blobs_of(changes))
                tasks.append(Task(self.proposer, position, position.label(index), args, needs))
        values = yield from self.lane.phase("propose", round, tasks)
        answers = list(zip(tasks, values, strict=True))
        return [
            [self._proposal(lineage, task, value) for task, value in answers if task.arm == lineage.arm.name]
            for lineage in lineages
        ]

    def _proposal(self, lineage: Lineage, task: Task, value: Json) -> Proposal:
        option = (
            tree_option(value["changes"]) if "changes" in value else Option(task.key[:16], {"tree": None})
        )
        candidate = Candidate(
            "evaluate",
            task.position.replicate,
            task.position.round,
            task.arm,
            option,
            key="",  # set if it is measured
            name=task.key[:12],
            parent=lineage.incumbent.name if lineage.incumbent else None,
            hypothesis=value["hypothesis"],
            patch=value.get("blobs", {}).get("patch"),
        )
        if "decision" in value:
            candidate.decide(Ruling(Decision(value["decision"]), value["why"]))
        elif option.id in lineage.tried:
            candidate.decide(Ruling(Decision.REJECT, "this tree has been tried already"))
        else:
            lineage.tried.add(option.id)
            self.jobs.changes[option.id] = value["changes"]
            self.lane.keep(encode(value["changes"]))
        before = next((one for one in reversed(lineage.measurements) if one.status == "ok"), None)
        return Proposal(candidate, value.get("excerpt", ""), parent_outcome=before)

    def _narrow(self, round: int, lineages: Sequence[Lineage], proposed: list[list[Proposal]]) -> Steps[None]:
        """Where there are more valid proposals than a batch, let the forecaster choose among them."""
        crowded = [
            (lineage, fresh)
            for lineage, proposals in zip(lineages, proposed, strict=True)
            if len(fresh := _undecided(proposals)) > self.plan.design.batch
        ]
        if not crowded:
            return
        views = [lineage.view(self.plan, fresh, self.seed("shuffle", round)) for lineage, fresh in crowded]
        chosen = {
            (pick.arm, pick.option.id) for pick, _ in (yield from self.guide(round, views, self._truth))
        }
        for lineage, fresh in crowded:
            for candidate in (proposal.candidate for proposal in fresh):
                if (lineage.arm.name, candidate.option.id) not in chosen:
                    candidate.decide(Ruling(Decision.REJECT, "the forecaster chose others"))
                    candidate.chosen = False
                    lineage.tried.remove(candidate.option.id)

    def _screen(
        self, round: int, lineages: Sequence[Lineage], proposed: list[list[Proposal]]
    ) -> Steps[list[_Challenge]]:
        """Measure each candidate once, and the incumbent again with them, because machines drift."""
        picks: Picks = []
        incumbents: dict[str, Picks] = {}
        for lineage, proposals in zip(lineages, proposed, strict=True):
            for candidate in (proposal.candidate for proposal in _undecided(proposals)):
                [(_, task)] = self.picks(round, lineage.arm.name, [candidate.option])
                seed = self.seed("first stage", round)
                task = with_first_stage(task, first_stage(self.plan, lineage.measurements, seed))
                candidate.key = task.key
                picks.append((candidate, task))
                if self.plan.design.retests:
                    incumbents[lineage.arm.name] = [self._repeat(round, lineage, lineage.option, "control")]
        repeats = [pick for own in incumbents.values() for pick in own]
        listed = [one.candidate.to_pick() for proposals in proposed for one in proposals]
        output = {"for": "evaluate", "picks": listed, "retests": [task.key for _, task in repeats]}
        yield from self.lane.commit("select", round, output)
        yield from self.evaluate(round, picks + repeats)
        for lineage in lineages:
            lineage.measurements += _outcomes(incumbents.get(lineage.arm.name, []))
        return [self._challenge(*pair) for pair in zip(lineages, proposed, strict=True)]

    def _challenge(self, lineage: Lineage, proposals: Sequence[Proposal]) -> _Challenge:
        metrics, gains = self.plan.metrics, []
        for proposal in _undecided(proposals):
            outcome = proposal.candidate.outcome
            assert outcome
            if ruling := decisions.screen(outcome, lineage.measurements, metrics):
                proposal.candidate.decide(ruling)
            else:
                gains.append((outcome.standing(metrics), proposal))
        return _Challenge(lineage, [one for _, one in sorted(gains, key=lambda gain: gain[0], reverse=True)])

    def _repeat(
        self, round: int, lineage: Lineage, option: Option, *which: object
    ) -> tuple[Evaluation, Task]:
        place = (self.lane.replicate, round, lineage.arm.name)
        position = Position("retest", *place)
        task = self.jobs.evaluation(option, position, position.label(*which))
        return Repeat("retest", *place, option, task.key), task

    def _retest(self, round: int, challenges: Sequence[_Challenge]) -> Steps[None]:
        """Measure each open retest up to its next interim test: in pairs, each pair in a seeded order."""
        picks: Picks = []
        for challenge in challenges:
            lineage, candidate, done = challenge.lineage, challenge.waiting[0].candidate, len(challenge.ours)
            for repeat in range(done, next(n for n in decisions.looks(self.plan.design.retests) if n > done)):
                which = (candidate.name, repeat)
                pair = shuffled([candidate.option, lineage.option], self.seed("interleave", round, *which))
                picks += [self._repeat(round, lineage, option, *which) for option in pair]
        yield from self.lane.commit("challenge", round, {"retests": [task.key for _, task in picks]})
        yield from self.lane.measure("retest", round, picks)
        for challenge in challenges:
            incumbent = challenge.lineage.option
            own = [pick for pick in picks if pick[0].arm == challenge.lineage.arm.name]
            challenge.theirs += _outcomes([pick for pick in own if pick[0].option == incumbent])
            challenge.ours += _outcomes([pick for pick in own if pick[0].option != incumbent])
            self._judge(round, challenge)

    def _judge_at_once(self, round: int, challenges: Sequence[_Challenge]) -> None:
        """For a deterministic evaluator, whose first measurements need no retest."""
        for challenge in challenges:
            outcome = challenge.waiting[0].candidate.outcome
            assert outcome
            challenge.ours, challenge.theirs = [outcome], challenge.lineage.measurements[-1:]
            self._judge(round, challenge)

    def _judge(self, round: int, challenge: _Challenge) -> None:
        plan, lineage, ours, theirs = self.plan, challenge.lineage, challenge.ours, challenge.theirs
        ruling = decisions.retest(ours, theirs, plan.metrics, plan.design.retests, self.confined)
        if ruling is None:
            return
        proposal = challenge.waiting.pop(0)
        proposal.candidate.decide(ruling)
        estimate, interval = decisions.gain(ours, theirs, plan.metrics, plan.design.retests)
        after, before = (dict(average(side, plan.metrics).metrics) for side in (ours, theirs))
        proposal.candidate.retest = Retest(
            len(ours) if plan.design.retests else 0,
            after,
            before,
            estimate,
            list(interval) if interval else None,
        )
        lineage.measurements += theirs
        challenge.ours, challenge.theirs = [], []
        if ruling.advances:
            proposal.advances = True
            lineage.incumbent, lineage.measurements, lineage.advanced_in = proposal.candidate, ours, round
            while challenge.waiting:
                loser = challenge.waiting.pop().candidate
                loser.decide(Ruling(Decision.REJECT, "another candidate won this round"))


def _undecided(proposals: Sequence[Proposal]) -> list[Proposal]:
    return [proposal for proposal in proposals if proposal.candidate.decision is None]


def _outcomes(picks: Picks) -> list[Outcome]:
    return [pick.outcome for pick, _ in picks if pick.outcome]
