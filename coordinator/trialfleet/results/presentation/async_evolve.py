"""The presentation of the async design for a repository."""

from collections.abc import Sequence

from trialfleet.results.presentation.asynchronous import AsyncPresentation
from trialfleet.results.presentation.evolve import TreePresentation
from trialfleet.results.text import Block
from trialfleet_core.designs.evolve.candidates import candidates_in
from trialfleet_core.digests import Json
from trialfleet_core.protocol.evaluations import Evaluation
from trialfleet_core.protocol.plan import Plan
from trialfleet_core.study.spec import objectives


class AsyncEvolvePresentation(TreePresentation, AsyncPresentation):
    pick = "proposal"
    unit = "candidate"

    def settings(self) -> list[tuple[str, str]]:
        own = [("starting commit", self.commit), ("parents", describe_parents(self.plan))]
        return own + super().settings()

    def best_sentences(self) -> list[str]:
        return super(AsyncPresentation, self).best_sentences()

    def verdict_sentences(self, verdict: Json) -> list[str]:
        sentences = super().verdict_sentences(verdict)
        if verdict["result"] != "untested":
            sentences.append(
                "All arms start from the same parents, so this is what feedback adds to selection."
            )
        return sentences

    def counted(self) -> Sequence[Evaluation]:
        return candidates_in(self.history.picks)

    def closing_blocks(self) -> list[Block]:
        return self._nothing_to_rank() + super().closing_blocks()

    def _nothing_to_rank(self) -> list[Block]:
        """Whether an evaluator gives cases is known only once it has run."""
        assert self.plan.evolve
        outcomes = [one.outcome for one in candidates_in(self.history.picks) if one.outcome]
        if self.plan.evolve.parents != "pareto" or len(objectives(self.plan.metrics)) > 1 or not outcomes:
            return []
        if any(outcome.case_scores for outcome in outcomes):
            return []
        return [
            Block(
                'parents = "pareto" only climbs here: it needs a second objective in [metrics], or an '
                'evaluator that returns "cases".'
            )
        ]


def describe_parents(plan: Plan) -> str:
    assert plan.evolve
    return {
        "best": "best: the incumbent",
        "pareto": "pareto: the best on each case and objective",
        "archive": f"archive: the best in each cell, with {plan.evolve.cells:,} parts for "
        + " and ".join(plan.evolve.features),
    }[plan.evolve.parents]
