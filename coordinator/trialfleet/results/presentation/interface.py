"""What a design's presentation provides, and the sentences that all designs share."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from statistics import fmean
from typing import ClassVar

from trialfleet.ledger.records import State
from trialfleet.results.history import History
from trialfleet.results.text import Block, count, metric_values, number, second_look, signed, span, values
from trialfleet_core.digests import Json
from trialfleet_core.space.options import Params
from trialfleet_core.study.spec import objectives

_PARETO_SHOWN = 10


class Presentation(ABC):
    subject: ClassVar[str] = "option"
    """What the run looks for."""
    baseline: ClassVar[str] = "baseline"
    """What the best one is compared with."""
    start: ClassVar[str] = "blind sample"
    """What is measured before any arm picks."""
    notes: ClassVar[Mapping[str, str]] = {}
    """Sentences that sections of the report add for this design, by the section's name."""

    def __init__(self, history: History) -> None:
        self.history, self.plan = history, history.plan
        self.finished = history.row.state == State.FINISHED

    @cached_property
    def summary(self) -> Json:
        return self.history.summary()

    @abstractmethod
    def overview(self) -> str:
        """A sentence on what the run compares, or nothing."""

    @abstractmethod
    def settings(self) -> list[tuple[str, str]]:
        """The design's keys in words, each with a label."""

    @abstractmethod
    def verdict_blocks(self) -> list[Block]:
        """The verdict and its evidence, for the terminal."""

    @abstractmethod
    def verdict_sentences(self, verdict: Json) -> list[str]:
        """What the verdict means, and then what limits it."""

    @property
    def has_controls(self) -> bool:
        """Whether the run compares arms, and so has a verdict that is worth showing."""
        return len(self.plan.arms) > 1

    def roles(self) -> dict[str, list[str]]:
        """The kinds of plug-in that the run uses, by role."""
        kinds: dict[str, dict[str, None]] = {}
        for role, plugin in self.plan.plugins:
            kinds.setdefault(role, {})[plugin.kind] = None
        return {role: list(found) for role, found in sorted(kinds.items())}

    def described(self, option: str, params: Params) -> Params:
        """The values by which a reader knows an option."""
        return params

    def best_facts(self, best: Json) -> Params:
        """What the report lists under the best option's metrics."""
        params: Params = best["params"]
        return params

    def best_blocks(self) -> list[Block]:
        """The best option and the Pareto set, for the terminal."""
        best, pareto = self.summary["best"], self.summary.get("pareto")
        blocks = [Block(self.best_title(), [[values(best["params"])]] if best else [], self.best_sentences())]
        if pareto:
            cut = f", the first {_PARETO_SHOWN} shown; `export` marks them all" * (
                len(pareto) > _PARETO_SHOWN
            )
            rows = [
                (self.measured(one["metrics"]), values(one["params"], 24)) for one in pareto[:_PARETO_SHOWN]
            ]
            blocks.append(Block(f"Pareto set: {count(len(pareto), 'option')}{cut}", rows))
        return blocks

    def best_title(self) -> str:
        best = self.summary["best"]
        measured = (self.measured(best["metrics"]) or "it failed when measured again") if best else "none"
        return f"Best {self.subject}{'' if self.finished else ' so far'}: {measured}"

    def measured(self, metrics: Mapping[str, float]) -> str:
        return metric_values(metrics, self.plan.metrics)

    def best_sentences(self) -> list[str]:
        """How far the best option's figures can be trusted. Any comparison with the baseline comes last."""
        if (best := self.summary["best"]) is None:
            return ["No option has succeeded within the limits."]
        if "cases" not in best:
            return self._tie_sentences(best) + self.unconfirmed_sentences(best)
        interval = f" ({_spread(best['interval'])})" if best["interval"] else ""
        if best["confirmed"]:
            sentences = [f"Confirmed: the mean of {count(best['n'], 'fresh measurement')}{interval}."]
        else:
            repeats = self.plan.design.confirm.repeats if self.plan.design.confirm else 0
            cause = (
                f"only {best['n']} of {repeats} succeeded"
                if best["n"] < repeats
                else "their mean breaks a limit"
            )
            sentences = [f"Not confirmed by its fresh measurements: {cause}."]
        sentences += self._tie_sentences(best)
        if best["cases"] == "sealed":
            sides = [self.measured(best[key]) or "nothing" for key in ("search_metrics", "metrics")]
            sentences.append(f"On the search cases: {sides[0]}. On the sealed cases: {sides[1]}.")
            if earlier := self.summary.get("sealed", {}).get("earlier_runs"):
                sentences.append(second_look(earlier))
        if "versus_baseline" in best:
            sentences.append(self._baseline_sentence(best, best["versus_baseline"]))
        return sentences

    def _tie_sentences(self, best: Json) -> list[str]:
        if not best.get("ties"):
            return []
        first, *others = (metric.label for metric in objectives(self.plan.metrics))
        broken = f"the tie was broken by {', then '.join(others)}" if others else "any of them is as good"
        return [f"It ties on {first} with {count(best['ties'], 'other ' + self.subject)}; {broken}."]

    def closing_blocks(self) -> list[Block]:
        """What the terminal shows last."""
        return []

    def unconfirmed_sentences(self, best: Json) -> list[str]:
        if self.plan.evaluator.traits.recorded:
            return self._draw_sentences(best)
        return [
            "This is the best single measurement, so if there is noise it is probably too good. "
            "[design] confirm measures the best options again."
        ]

    def _draw_sentences(self, best: Json) -> list[str]:
        """A table evaluator draws one of an option's rows, so with repeated rows the best may be luck."""
        evaluator, first = self.plan.evaluator, self.plan.metrics[0].name
        if evaluator.kind != "table":
            return []
        names, rows = json.loads(self.history.payload(evaluator.traits.data["table"]))
        drawn_from = [row[names.index(first)] for row in rows.get(best["option"], ())]
        if len(set(drawn_from)) < 2:
            return []
        mean = fmean(value for value in drawn_from if value is not None)
        return [
            f"This is one draw from the option's {len(drawn_from):,} repeated rows, whose mean {first} is "
            f"{number(mean)}. [design] confirm ranks the best options by the mean of several draws."
        ]

    def _baseline_sentence(self, best: Json, versus: Json) -> str:
        baseline = f"the {self.baseline}"
        if versus["option"] == best["option"]:
            return f"No change: {baseline} is itself the best option."
        if versus["interval"] is None:
            side = baseline if versus["n"] < 2 else "the winner"
            return f"It cannot be compared with {baseline}: too few measurements of {side} succeeded."
        name = self.plan.metrics[0].label
        gain = f"gain in {name} {number(versus['gain'])}, {_spread(versus['interval'])}"
        comparison = f"{baseline} ({self.measured(versus['metrics'])}): {gain}."
        if versus["better"]:
            return f"It beats {comparison}"
        answer = "It is worse than" if versus["interval"][1] < 0 else "It is not shown to beat"
        advice = "The advice is no change." if versus["meets_limits"] else f"But {baseline} breaks a limit."
        return f"{answer} {comparison} {advice}"


def verdict_caveats(verdict: Json) -> list[str]:
    sentences = []
    if verdict["recorded_values"]:
        sentences.append("It is about these recorded values, noise included.")
    if verdict.get("steered"):
        sentences.append(
            "The run was steered. All arms got the same messages, which may tell the controls what worked."
        )
    if verdict["notes"]:
        sentences.append(
            "Notes were part of the evidence; one that names its option can tell the placebo the truth."
        )
    return sentences


def p_text(p: float) -> str:
    return "p < 0.0001" if p < 0.0001 else f"p = {p:.2g}"


def interval_text(interval: list[float] | None, sign: str = "+") -> str:
    """Replicates that agree exactly leave an interval with no width, which must not pass for certainty."""
    if not interval:
        return ""
    if (ends := [signed(end, sign) for end in interval])[0] == ends[1]:
        return "none (no spread)" if math.isclose(*interval, abs_tol=1e-9) else f"within 0.01 of {ends[0]}"
    return " to ".join(ends)


def _spread(interval: list[float]) -> str:
    if number(interval[0]) == number(interval[1]):
        return "no interval, as the measurements did not vary"
    return f"90% interval {span(interval)}"
