"""A replicate that evolves a repository: rounds of proposal, evaluation, retest and decision."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from trialfleet_core.designs.evolve import decisions
from trialfleet_core.designs.evolve.decisions import Decision, Ruling
from trialfleet_core.designs.evolve.proposals import Candidate, Lineage
from trialfleet_core.designs.rounds.replicate import Replicate
from trialfleet_core.digests import Json, encode, shuffled
from trialfleet_core.protocol.evaluations import Evaluation, average
from trialfleet_core.protocol.lane import Picks, Steps
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.protocol.tasks import Task
from trialfleet_core.protocol.trees import START, blobs_of, tree_option
from trialfleet_core.space.options import Option


@dataclass
class _Challenge:
    """A lineage's apparent gains of one round, best first, and the retest of the first of them."""

    lineage: Lineage
    waiting: list[Candidate]
    ours: list[Outcome] = field(default_factory=list)
    theirs: list[Outcome] = field(default_factory=list)


class Evolution(Replicate):
    def steps(self) -> Steps[list[Evaluation]]:
        design = self.plan.design
        lines = yield from self.sample([START])
        lineages = [Lineage(arm, [one.outcome for one in lines if one.outcome]) for arm in self.plan.arms]
        for round in range(1, design.rounds + 1):
            growing = [one for one in lineages if round - one.advanced_in <= (design.plateau or round)]
            if not growing:
                break
            lines += yield from self._round(round, growing)
        return lines

    def _round(self, round: int, lineages: Sequence[Lineage]) -> Steps[list[Evaluation]]:
        proposed = yield from self._propose(round, lineages)
        yield from self._narrow(round, lineages, proposed)
        challenges = yield from self._screen(round, lineages, proposed)
        while challenges := [challenge for challenge in challenges if challenge.waiting]:
            yield from self._retest(round, challenges)
        lines = [candidate.line for candidates in proposed for candidate in candidates]
        for lineage, candidates in zip(lineages, proposed, strict=True):
            lineage.candidates += candidates
        yield from self.lane.commit("decide", round, {"decisions": [line.extra for line in lines]})
        return lines

    def _propose(self, round: int, lineages: Sequence[Lineage]) -> Steps[list[list[Candidate]]]:
        count = self.plan.design.proposals or self.plan.design.batch
        tasks = []
        for lineage in lineages:
            arm, changes = lineage.arm.name, self.jobs.trees[lineage.option.id]
            briefing = self.lane.keep(encode(lineage.briefing(self.plan, self.seed("placebo", round))))
            for index in range(count):
                slot = ["propose", self.lane.replicate, round, arm, index]
                args = {"briefing": briefing, "changes": changes, "seed": self.seed("propose", round, index)}
                tasks.append(
                    Task(self.jobs.of("propose", arm), slot, args, (briefing, *blobs_of(changes)), arm)
                )
        values = yield from self.lane.phase("propose", round, tasks)
        answers = list(zip(tasks, values, strict=True))
        return [
            [self._candidate(lineage, *answer) for answer in answers[place * count : (place + 1) * count]]
            for place, lineage in enumerate(lineages)
        ]

    def _candidate(self, lineage: Lineage, task: Task, value: Json) -> Candidate:
        """A proposal that is not measured has no task, and so no key."""
        _, replicate, round, arm, _ = task.slot
        option = (
            tree_option(value["changes"]) if "changes" in value else Option(task.key[:16], {"tree": None})
        )
        extra = {
            "candidate": task.key[:12],
            "parent": lineage.incumbent and lineage.incumbent.extra["candidate"],
            "hypothesis": value["hypothesis"],
            "patch": value.get("blobs", {}).get("patch"),
            "decision": None,
            "why": None,
        }
        line = Evaluation("evaluate", replicate, round, arm, option, "", extra=extra)
        candidate = Candidate(line, value.get("excerpt", ""))
        if "decision" in value:
            candidate.decide(Ruling(Decision(value["decision"]), value["why"]))
        elif option.id in lineage.tried:
            candidate.decide(Ruling(Decision.REJECT, "this tree has been tried already"))
        else:
            lineage.tried.add(option.id)
            self.jobs.trees[option.id] = value["changes"]
            self.lane.keep(encode(value["changes"]))
        return candidate

    def _narrow(
        self, round: int, lineages: Sequence[Lineage], proposed: list[list[Candidate]]
    ) -> Steps[None]:
        """Where there are more sound proposals than a batch, let the forecaster choose."""
        crowded = [
            (lineage, fresh)
            for lineage, candidates in zip(lineages, proposed, strict=True)
            if len(fresh := _undecided(candidates)) > self.plan.design.batch
        ]
        if not crowded:
            return
        views = [lineage.view(self.plan, fresh, self.seed("shuffle", round)) for lineage, fresh in crowded]
        chosen = {(line.arm, line.option.id) for line, _ in (yield from self.guide(round, views))}
        for lineage, fresh in crowded:
            for candidate in fresh:
                if (lineage.arm.name, candidate.line.option.id) not in chosen:
                    candidate.decide(Ruling(Decision.REJECT, "the forecaster chose others"))
                    candidate.line.extra["chosen"] = False
                    lineage.tried.remove(candidate.line.option.id)

    def _screen(
        self, round: int, lineages: Sequence[Lineage], proposed: list[list[Candidate]]
    ) -> Steps[list[_Challenge]]:
        """Measure each candidate once, and the incumbent among them, since a machine drifts overnight."""
        picks: Picks = []
        controls: dict[str, Picks] = {}
        for lineage, candidates in zip(lineages, proposed, strict=True):
            for candidate in _undecided(candidates):
                [(_, task)] = self.picks(round, lineage.arm.name, [candidate.line.option])
                candidate.line.key = task.key
                picks.append((candidate.line, task))
                controls[lineage.arm.name] = [self._again(round, lineage, lineage.option, "control")]
        again = [pick for control in controls.values() for pick in control]
        lines = [candidate.line.to_pick() for candidates in proposed for candidate in candidates]
        output = {"for": "evaluate", "picks": lines, "retests": [task.key for _, task in again]}
        yield from self.lane.commit("select", round, output)
        yield from self.evaluate(round, picks + again)
        for lineage in lineages:
            lineage.measurements += _outcomes(controls.get(lineage.arm.name, []))
        return [self._challenge(*pair) for pair in zip(lineages, proposed, strict=True)]

    def _challenge(self, lineage: Lineage, candidates: Sequence[Candidate]) -> _Challenge:
        metrics, gains = self.plan.metrics, []
        for candidate in _undecided(candidates):
            outcome = candidate.line.outcome
            assert outcome
            if ruling := decisions.screen(outcome, lineage.measurements, metrics):
                candidate.decide(ruling)
            else:
                gains.append((outcome.standing(metrics), candidate))
        return _Challenge(lineage, [one for _, one in sorted(gains, key=lambda gain: gain[0], reverse=True)])

    def _again(
        self, round: int, lineage: Lineage, option: Option, *position: object
    ) -> tuple[Evaluation, Task]:
        place = (self.lane.replicate, round, lineage.arm.name)
        task = self.jobs.evaluation(option, ["retest", *place, *position], lineage.arm.name)
        return Evaluation("retest", *place, option, task.key), task

    def _retest(self, round: int, challenges: Sequence[_Challenge]) -> Steps[None]:
        """Take every open retest to its next look: in pairs, each in a seeded order, with fresh seeds."""
        picks: Picks = []
        for challenge in challenges:
            lineage, line, done = challenge.lineage, challenge.waiting[0].line, len(challenge.ours)
            for repeat in range(done, next(n for n in decisions.looks(self.plan.design.retests) if n > done)):
                position = (line.extra["candidate"], repeat)
                pair = shuffled([line.option, lineage.option], self.seed("interleave", round, *position))
                picks += [self._again(round, lineage, option, *position) for option in pair]
        yield from self.lane.commit("challenge", round, {"retests": [task.key for _, task in picks]})
        yield from self.lane.measure("retest", round, picks)
        for challenge in challenges:
            own = [pick for pick in picks if pick[0].arm == challenge.lineage.arm.name]
            challenge.theirs += _outcomes(
                [pick for pick in own if pick[0].option == challenge.lineage.option]
            )
            challenge.ours += _outcomes([pick for pick in own if pick[0].option != challenge.lineage.option])
            self._judge(round, challenge)

    def _judge(self, round: int, challenge: _Challenge) -> None:
        plan, lineage, ours, theirs = self.plan, challenge.lineage, challenge.ours, challenge.theirs
        ruling = decisions.retest(ours, theirs, plan.metrics, plan.design.retests, plan.confined)
        if ruling is None:
            return
        candidate = challenge.waiting.pop(0)
        candidate.decide(ruling)
        estimate, interval = decisions.gain(ours, theirs, plan.metrics, plan.design.retests)
        candidate.line.extra["retest"] = {
            "n": len(ours),
            "metrics": average(ours, plan.metrics).metrics,
            "incumbent": average(theirs, plan.metrics).metrics,
            "gain": estimate,
            "interval": interval and list(interval),
        }
        lineage.measurements += theirs
        challenge.ours, challenge.theirs = [], []
        if ruling.advances:
            lineage.incumbent, lineage.measurements, lineage.advanced_in = candidate.line, ours, round
            while challenge.waiting:
                challenge.waiting.pop().decide(Ruling(Decision.REJECT, "another candidate won this round"))


def _undecided(candidates: Sequence[Candidate]) -> list[Candidate]:
    return [candidate for candidate in candidates if candidate.ruling is None]


def _outcomes(picks: Picks) -> list[Outcome]:
    return [line.outcome for line, _ in picks if line.outcome]
