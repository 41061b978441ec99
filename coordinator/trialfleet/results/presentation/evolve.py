"""The presentation of the evolve design."""

import math
from collections import Counter
from collections.abc import Iterator
from functools import cached_property

from trialfleet.results.branch import branch_name, kept
from trialfleet.results.failures import cause_rows, group_failures
from trialfleet.results.presentation.interface import Presentation
from trialfleet.results.presentation.rounds import RoundsPresentation
from trialfleet.results.text import Block, count
from trialfleet_core.designs.evolve.candidates import candidates_in
from trialfleet_core.designs.evolve.decisions import Decision
from trialfleet_core.digests import Json
from trialfleet_core.protocol.evaluations import by_option
from trialfleet_core.space.options import Params


class TreePresentation(Presentation):
    """What the designs that evolve a repository share."""

    subject = "tree"
    baseline = start = "starting tree"
    notes = {
        "progress": "Only a change that was kept counts as the best so far.",
        "arms": "A pick is a candidate's first measurement, and one that was invalid, empty or crashed "
        "ranks last.",
        "pareto": "These are first measurements of all candidates, kept or not; the branch follows the "
        "first metric alone.",
    }

    @property
    def commit(self) -> str:
        assert self.plan.evolve
        return self.plan.evolve.commit

    def roles(self) -> dict[str, list[str]]:
        """A forecaster and an allocator are used only to choose among surplus proposals."""
        unused = () if self.plan.design.proposals else ("forecaster", "allocator")
        return {role: kinds for role, kinds in super().roles().items() if role not in unused}

    def described(self, option: str, params: Params) -> Params:
        """A tree's only parameter is a digest, so it is known by the hypothesis that led to it."""
        return {"change": self._hypotheses.get(option, "none, the starting tree")}

    @cached_property
    def _hypotheses(self) -> dict[str, str]:
        return {one.option.id: one.hypothesis for one in reversed(candidates_in(self.history.picks))}

    def best_facts(self, best: Json) -> Params:
        keeps = len(kept(self.history))
        facts = {"starting commit": self.commit[:12], "changes kept": f"{keeps:,}" if keeps else "none"}
        return facts | ({"branch": branch_name(self.history.row.id)} if keeps else {})

    def best_blocks(self) -> list[Block]:
        decided = Counter(one.decision for one in candidates_in(self.history.picks))
        tally = ", ".join(f"{decided[decision]} {decision}" for decision in Decision if decided[decision])
        title, keeps = f"Candidates: {tally or 'none decided yet'}", kept(self.history)
        if keeps:
            title += f"\nKept on the branch {branch_name(self.history.row.id)}:"
        rows = [(one.origin, self.measured(one.estimate.metrics), f"{one.hypothesis:.70}") for one in keeps]
        return [
            Block(self.best_title(), paragraphs=self.best_sentences()),
            Block(title, rows),
            *self._crashes(),
            *self._offer_to_restore(),
            *(Block("", paragraphs=[advice]) for advice in self._advice()),
        ]

    def _advice(self) -> Iterator[str]:
        """Where what the evaluator returned does not suit the study's keys."""
        design, measured = self.plan.design, [one for one in self.history.picks if one.outcome]
        outcomes = [one.outcome for one in measured if one.outcome]
        if not design.notes and any(o.notes or any(c.notes for c in o.cases.values()) for o in outcomes):
            yield "The evaluator wrote notes that the proposer did not see; [design] notes = true shows them."
        scored = [len(one.case_scores) for one in outcomes if one.status == "ok"]
        if design.first_stage and scored and max(scored) <= design.first_stage:
            most = count(design.first_stage, "case")
            yield f"There was no first stage, as the evaluator never scored more than {most}."
        if not design.retests:
            again = by_option([one for one in measured if getattr(one, "cases", "search") == "search"])
            name = self.plan.metrics[0].name
            values = ([one.metrics[name] for one in own if name in one.metrics] for _, own in again)
            if any(own and not math.isclose(min(own), max(own)) for own in values):
                yield (
                    f"One tree gave different values of {name}, so the evaluator is not deterministic, and "
                    "with retests = 0 a change may have been kept for its luck."
                )

    def _offer_to_restore(self) -> list[Block]:
        key = "[evolve] restore_protected"
        voided = sum(key in (one.why or "") for one in candidates_in(self.history.picks))
        offer = (
            f"{count(voided, 'proposal')} changed protected files and went unmeasured. With {key} = true, "
            "such changes are undone and the rest is measured."
        )
        return [Block("Protected files:", paragraphs=[offer])] if voided else []

    def _crashes(self) -> list[Block]:
        """Proposals that gave no candidate to measure, and so are not among the failed evaluations."""
        crashed = (
            one for one in candidates_in(self.history.picks) if one.decision == Decision.CRASH and not one.key
        )
        groups = group_failures(("crash", one.why or "", {}) for one in crashed)
        rows = cause_rows((group.times, group.message) for group in groups[:3])
        return [Block("Proposals that crashed, by their commonest causes:", rows)] if rows else []

    def unconfirmed_sentences(self, best: Json) -> list[str]:
        return []


class EvolvePresentation(TreePresentation, RoundsPresentation):
    ways = "proposing changes to a repository"

    def settings(self) -> list[tuple[str, str]]:
        design = self.plan.design
        text = f"{count(design.rounds, 'round')} of {count(design.batch, 'candidate')}"
        text += (
            f" from {count(design.proposals, 'proposal')} for each arm"
            if design.proposals
            else " for each arm"
        )
        text += f", or until {count(design.plateau, 'round')} without a keep" if design.plateau else ""
        text += f"; up to {design.retests:,} retests" if design.retests else "; no retests"
        text += f"; {count(design.replicates, 'replicate')}"
        return [("starting commit", self.commit), ("design", f"{text}; seed {self.plan.seed}")]

    def meaning(self, result: str) -> list[str]:
        return [
            *super().meaning(result),
            "Every arm keeps its gains, so this is what feedback adds to selection alone.",
        ]
