"""The presentation of the rounds design."""

from typing import ClassVar

from trialfleet.results.presentation.interface import Presentation, interval_text, p_text, verdict_caveats
from trialfleet.results.text import Block, count, number, signed
from trialfleet_core.designs.rounds.verdict import MIN_REPLICATES
from trialfleet_core.digests import Json
from trialfleet_core.study.spec import STANDARD_ARMS, objectives

_VERDICTS = {
    "helps": "Memory's picks were better on average than both the placebo's and those made without evidence.",
    "harms": "Memory's picks were worse on average than both the placebo's and those made without evidence.",
    "inconclusive": "Memory did not clearly beat, or lose to, both controls.",
}


class RoundsPresentation(Presentation):
    notes = {"progress": "Arms start from a shared sample, chosen blind."}
    ways: ClassVar[str] = "choosing what to measure"
    """What the arms do differently."""

    def overview(self) -> str:
        arms, replicates = len(self.plan.arms), self.plan.design.replicates
        repetitions = f"{replicates:,} independent repetitions (replicates)"
        if arms == 1:
            return f"It has {repetitions}." if replicates > 1 else ""
        over = f", over {repetitions}" if replicates > 1 else ""
        return f"It compares {arms} ways of {self.ways} (arms) on equal budgets{over}."

    def settings(self) -> list[tuple[str, str]]:
        design = self.plan.design
        rounds = (
            f"sample {design.sample:,}, then {count(design.rounds, 'round')} of {design.batch:,} for each arm"
        )
        rest = f"{count(design.replicates, 'replicate')}; reuse {design.reuse}; seed {self.plan.seed}"
        return [("design", f"{rounds}; {rest}")]

    def verdict_blocks(self) -> list[Block]:
        if not (verdict := self.summary["verdict"]) or not self.has_controls:
            return []
        blocks = [self._arms(verdict)] if verdict["arms"] else []
        for title, key in (
            ("", "comparisons"),
            ("Every pair, two-sided, with p corrected by Holm's method:", "pairs"),
        ):
            if verdict.get(key):
                blocks.append(Block(title, [_comparison(row) for row in verdict[key]]))
        return [*blocks, Block(f"Verdict: {verdict['result']}", paragraphs=self.verdict_sentences(verdict))]

    def _arms(self, verdict: Json) -> Block:
        spent = self.summary["spent_by_arm"]
        costs = ("model_calls", "tokens", "usd", "invalid_replies") if spent else ()
        rows = [["arm", "mean rank", "90% interval", f"mean best {self.plan.metrics[0].label}"]]
        rows[0] += [key.replace("_", " ") for key in costs]
        for arm in verdict["arms"]:
            best = "" if arm["best"] is None else number(arm["best"])
            rows.append([arm["arm"], f"{arm['score']:.2f}", interval_text(arm["interval"], ""), best])
            rows[-1] += [str(spent.get(arm["arm"], {}).get(key, 0)) for key in costs]
        return Block(
            f"Arms over {count(verdict['replicates'], 'replicate')} (picks rank from 0, worst, to 1):", rows
        )

    def verdict_sentences(self, verdict: Json) -> list[str]:
        if verdict["result"] == "untested":
            if not set(STANDARD_ARMS) <= {arm.name for arm in self.plan.arms}:
                return ["Whether memory helps can be tested only with the memory, placebo and neutral arms."]
            have = f"this run has {verdict['replicates']} with picks"
            return [f"A verdict needs at least {MIN_REPLICATES} replicates, and {have}; use 10 or more."]
        sentences = self.meaning(verdict["result"])
        if len(objectives(self.plan.metrics)) > 1:
            sentences.append(f"Picks are ranked by the limits and {self.plan.metrics[0].label} alone.")
        if not self.finished:
            sentences.append(
                "Exploratory: the run is unfinished, and only rounds that every arm completed count."
            )
        elif verdict["exploratory"]:
            sentences.append(
                "Exploratory: it reuses outcomes that already gave a verdict, so this is a second look."
            )
        return sentences + verdict_caveats(verdict)

    def meaning(self, result: str) -> list[str]:
        return [_VERDICTS[result]]


def _comparison(row: Json) -> list[str]:
    return [
        f"{row['arm']} against {row['against']}",
        signed(row["effect"]),
        interval_text(row["interval"]),
        p_text(row["p"]),
    ]
