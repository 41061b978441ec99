"""The presentation of the async design."""

import json
import shlex
from collections import Counter
from collections.abc import Sequence

from trialfleet.ledger.records import ACTIVE, State
from trialfleet.results.presentation.interface import Presentation, interval_text, p_text, verdict_caveats
from trialfleet.results.text import Block, count, number, signed, values
from trialfleet_core.designs.asynchronous.comparisons import is_corrected_member
from trialfleet_core.designs.asynchronous.picks import Pick
from trialfleet_core.designs.findings import best_seen
from trialfleet_core.digests import Json
from trialfleet_core.protocol.evaluations import Evaluation
from trialfleet_core.protocol.steps import at_rungs
from trialfleet_core.space.axes import bound_reached
from trialfleet_core.stats.betting import THRESHOLD
from trialfleet_core.study.spec import objectives

_VERDICTS = {
    "helps": "{}s made from the true outcomes ranked higher than those from shuffled outcomes or none.",
    "harms": "{}s made from the true outcomes ranked lower than those from shuffled outcomes or none.",
}
_SCOPE = (
    "That holds for some stage of this one search. It does not show that the best result is better for it, "
    "or that another search would agree. The rounds design, with replicates, compares whole searches."
)


class AsyncPresentation(Presentation):
    pick = "pick"
    unit = "evaluation"
    """What the arms make, and what `design.evaluations` counts."""

    def overview(self) -> str:
        if not self.has_controls:
            return ""
        return (
            f"It is one search, with a few control {self.pick}s in it that test whether its guidance learned."
        )

    def settings(self) -> list[tuple[str, str]]:
        design, inheritance = self.plan.design, self.plan.inheritance
        keys = {
            name: getattr(design, name)
            for name in ("evaluations", "sample", "stop_at", "patience", "minutes")
        }
        keys |= {"controls": design.control_budget, "seed": self.plan.seed}
        text = "; ".join(f"{name} {number(value)}" for name, value in keys.items() if value is not None)
        follows = [("continues", inheritance.after)] if inheritance and inheritance.picks else []
        return [("design", f"async; {text}"), *follows]

    def best_sentences(self) -> list[str]:
        own = self._bound_sentences() + super().best_sentences()
        outside = self._outside_sentences()
        sentences = outside + (own if self.summary["best"] or not outside else [])
        end = len(sentences) - ("versus_baseline" in (self.summary["best"] or {}))
        return [*sentences[:end], *self._memory_sentences(), *sentences[end:]]

    def _outside_sentences(self) -> list[str]:
        """A row that a person ran outside the space cannot be the best, but must not go unmentioned."""
        if not self.plan.evaluator.traits.manual:
            return []
        picks, first = self.history.picks, self.plan.metrics[0]
        rows = [
            one for one in picks if one.amended and isinstance(one, Pick) and one.arm is None and one.outside
        ]
        row, best = best_seen(rows, self.plan), self.summary["best"]
        found = best and best["metrics"].get(first.name)
        if not row or (found is not None and first.score(row["metrics"][first.name]) <= first.score(found)):
            return []
        return [
            f"A row outside [options] has {self.measured(row['metrics'])}, with {values(row['params'])}. "
            "It can be the best once the study includes those conditions."
        ]

    def _memory_sentences(self) -> list[str]:
        if not (earlier := self.summary.get("memory_best")):
            return []
        first, own = self.plan.metrics[0], self.summary["best"]
        mean = f", the mean of {earlier['n']:,} rows" * (earlier["n"] > 1)
        sentences = [
            f"Best in [memory]: {self.measured(earlier['metrics'])}{mean}, with {values(earlier['params'])}"
            + ", which is not among the options" * (not earlier["in_space"])
            + "."
        ]
        found = own and own["metrics"].get(first.name)
        if found is not None and first.score(earlier["metrics"][first.name]) > first.score(found):
            sentences[0] += " That is better than this run's best."
        return sentences

    def _bound_sentences(self) -> list[str]:
        if (best := self.summary["best"]) is None or self.plan.catalogue:
            return []
        space, _ = self.history.design.read_space(self.history.payload)
        reached = [
            f"{column.name} is at its {bound} of {number(getattr(column.range, bound))}"
            for column in space.columns
            if (bound := bound_reached(column, best["params"].get(column.name)))
        ]
        if not reached:
            return []
        return [
            f"It lies at the bound of a range: {', and '.join(reached[:5])}. A better option may lie beyond. "
            "Widen the range and run the study again; the results so far are kept."
        ]

    def verdict_blocks(self) -> list[Block]:
        verdict = self.summary["verdict"]
        if not self.has_controls or not self.summary["evaluations"]:
            return []
        rows = [["memory against", "comparisons", "e-value", "effect", "90% interval", ""]]
        rows += [
            [
                row["against"],
                str(row["n"]),
                f"{row['e_value']:.3g}",
                signed(row["effect"]),
                interval_text(row["interval"]),
                p_text(row["p"]),
            ]
            for row in verdict["comparisons"]
        ]
        spent = count(verdict["control_evaluations"], f"control {self.unit}")
        evidence = Block(f"Evidence from {spent} (an e-value of {THRESHOLD:g} decides):", rows)
        title = f"Verdict{'' if self.finished else ' so far'}: {verdict['result']}"
        return [evidence] * (verdict["result"] != "untested") + [
            Block(title, paragraphs=self.verdict_sentences(verdict))
        ]

    def verdict_sentences(self, verdict: Json) -> list[str]:
        if not self.has_controls:
            return [
                f"It has no control {self.pick}s. Set [design] controls, for example to 30, to get a verdict."
            ]
        if verdict["result"] == "untested":
            return [f"No comparison {'was' if self.finished else 'has been'} completed after the sample."]
        sentences = (
            [_VERDICTS[verdict["result"]].format(self.pick.capitalize()), _SCOPE]
            if verdict["result"] in _VERDICTS
            else self._undecided(verdict)
        )
        if self.summary["outcomes"].get("pruned"):
            sentences.append("Picks that were pruned are compared at early steps.")
        if len(objectives(self.plan.metrics)) > 1:
            first = self.plan.metrics[0].name
            sentences.append(
                f"Picks are ranked by the limits and {first} alone, although they serve every objective."
            )
        if verdict["exploratory"] and any(map(is_corrected_member, self.history.picks)):
            sentences.append(
                "Exploratory: a compared row was corrected, and its comparison keeps the score that it had."
            )
        elif verdict["exploratory"]:
            sentences.append(
                "Exploratory: an earlier run of this study was tested too, and its evidence could not "
                "be carried over, so this is a second look."
            )
        return sentences + verdict_caveats(verdict)

    def _undecided(self, verdict: Json) -> list[str]:
        rows, budget = verdict["comparisons"], self.plan.design.control_budget
        beaten = [row["against"] for row in rows if row["decided"] == "helps"]
        sentences = [
            f"Memory beat the {beaten[0]} arm, but not both controls."
            if beaten
            else "Memory has not clearly beaten, or lost to, both controls."
        ]
        if self.finished and (undecided := sum(row["decided"] is None for row in rows)):
            used_up = (
                verdict["control_evaluations"] + undecided > budget or max(row["n"] for row in rows) >= budget
            )
            keys = "controls and evaluations" if used_up else "evaluations"
            sentences.append(f"To gather more evidence, raise [design] {keys} and run the study again.")
        return sentences

    def counted(self) -> Sequence[Evaluation]:
        """The picks that are a `unit` each."""
        return self.history.picks

    def closing_blocks(self) -> list[Block]:
        row, lines = self.history.row, list[str]()
        if sources := Counter(run for one in self.counted() if (run := one.inherited_from)):
            runs = ", ".join(sources) if len(sources) <= 3 else count(len(sources), "earlier run")
            lines.append(f"Inherited {count(sources.total(), self.unit)} from {runs}.")
        lines += self._nothing_to_prune()
        amended = Counter(one.amended for one in self.history.picks if one.amended and one.outcome)
        if amended:
            lines.append(f"Amended rows: {', '.join(f'{n:,} {how}' for how, n in sorted(amended.items()))}.")
        if self.finished:
            lines.append(self._why_finished())
        name = shlex.quote(row.id)
        if row.state in ACTIVE:
            lines.append(f"Next: trialfleet wait {name}, or end it early with: trialfleet finish {name}")
        elif row.state == State.PAUSED and self.plan.evaluator.traits.manual:
            lines.append(f"Next: trialfleet ask {name}")
        elif not self.finished:
            lines.append(
                f"Next: trialfleet resume {name}, or conclude it as it is with: trialfleet finish {name}"
            )
        elif self.summary["outcomes"]["ok"]:
            lines.append(f"Next: trialfleet report {name}")
        else:
            lines.append(f"Next: trialfleet logs {name} --failed")
        return [Block("\n".join(lines))]

    def _nothing_to_prune(self) -> list[str]:
        """A misnamed metric or a wrong pattern would otherwise turn pruning off unnoticed."""
        prune, metric = self.plan.prune, self.plan.metrics[0]
        own = [one.outcome for one in self.history.picks if one.outcome and not one.inherited_from]
        if not (prune and any(one.status == "ok" for one in own)):
            return []
        if any(at_rungs(one.steps, metric, prune) for one in own):
            return []
        last = next((one.steps[-1] for one in own if one.steps), None)
        found = f"one ended with {json.dumps(last):.200}" if last else "none reported a step"
        return [
            f"[prune] had no effect: it needs {metric.name} at step {prune.grace:,} or later, and {found}."
        ]

    def _why_finished(self) -> str:
        design, metric = self.plan.design, self.plan.metrics[0]
        cause = self.summary["stopped_by"]
        if cause == "options":
            outcomes = self.summary["outcomes"]
            again = " `run --retry-failed` measures the unsuccessful ones again."
            return "Every option has been measured." + again * bool(outcomes["failed"] + outcomes["timeout"])
        if cause == "amended":
            return "A row was amended after its search had ended. To search on, change the study and run it."
        if cause == "finish":
            return "It was finished on request. To search on, change the study and run it again."
        reasons = {
            "evaluations": f"It made all its {self.unit}s",
            "stop_at": f"{metric.label} reached {number(metric.quantity(design.stop_at or 0))}",
            "patience": f"There was no new best in {count(design.patience or 0, self.unit)}",
            "minutes": "Its time was up",
        }
        return f"{reasons[cause]}. To search on, change [design] {cause} and run the study again."
