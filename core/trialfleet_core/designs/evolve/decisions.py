"""The rule that gives each candidate its decision. It depends on outcomes alone.

The reasons are recorded in receipts and shown to proposers, so rewording one needs a new protocol version.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from statistics import mean

from trialfleet_core.protocol.evaluations import average
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.stats.inference import Interval, difference_interval
from trialfleet_core.study.spec import Metric

FALSE_KEEPS = 0.03
"""The highest chance of keeping a change that does nothing, given that it looked like a gain at first."""
FIRST_LOOK = 3
RECENT = 3
"""How many of the incumbent's latest measurements a candidate's first is compared with."""
KEPT = "it gains beyond noise"
KEPT_AT_ONCE = "it gains, and the evaluator is declared deterministic"


class Decision(StrEnum):
    KEEP = "keep"
    REJECT = "reject"
    INVALID = "invalid"
    CRASH = "crash"
    REVIEW = "review"


@dataclass(frozen=True)
class Ruling:
    decision: Decision
    why: str
    advances: bool = False
    """Later proposals start from this candidate."""


def looks(bound: int) -> list[int]:
    """After how many pairs of measurements a retest is judged: 3, 6, 12 and so on, up to the bound."""
    if not bound:
        return []
    sizes = [FIRST_LOOK * 2**doublings for doublings in range(bound.bit_length())]
    return [*(size for size in sizes if size < bound), bound]


def screen(outcome: Outcome, incumbent: Sequence[Outcome], metrics: Sequence[Metric]) -> Ruling | None:
    """Judge a first measurement. `None` is an apparent gain, which must be retested."""
    if outcome.status == "pruned":
        return Ruling(Decision.REJECT, "it was behind its parent after the first stage")
    if outcome.status != "ok":
        return Ruling(
            Decision.CRASH, "its evaluation timed out" if outcome.status == "timeout" else "it failed"
        )
    if _values([outcome], metrics)[0] <= mean(_values(incumbent, metrics)[-RECENT:]):
        return Ruling(Decision.REJECT, "it is no better than the incumbent")
    return None


def gain(
    ours: Sequence[Outcome], theirs: Sequence[Outcome], metrics: Sequence[Metric], bound: int
) -> tuple[float | None, Interval | None]:
    """The candidate's gain in a retest, and an interval that is corrected for the number of interim tests."""
    a, b = _values(ours, metrics), _values(theirs, metrics)
    if not bound:
        return (exact := mean(a) - mean(b)), (exact, exact)
    return mean(a) - mean(b) if a and b else None, difference_interval(a, b, FALSE_KEEPS / len(looks(bound)))


def retest(
    ours: Sequence[Outcome], theirs: Sequence[Outcome], metrics: Sequence[Metric], bound: int, confined: bool
) -> Ruling | None:
    """Judge fresh measurements of a candidate and the incumbent. `None` asks for more of them.

    The measurement that made it look like a gain was chosen for being high, so it is not among them. With
    a `bound` of 0 there is no noise, so `ours` and `theirs` are the successes that are already known.
    """
    if any(outcome.status != "ok" for outcome in ours):
        return Ruling(Decision.CRASH, "it failed when it was measured again")
    estimate, interval = gain(ours, theirs, metrics, bound)
    if interval is None or interval[0] <= 0:
        if not bound:
            return Ruling(Decision.REJECT, "it is no better than the incumbent")
        if len(ours) < bound and (estimate is None or estimate > 0):
            return None
        return Ruling(Decision.REJECT, "its gain did not stand clear of the noise when it was measured again")
    after, before = average(ours, metrics).metrics, average(theirs, metrics).metrics
    for metric in metrics:
        if _excess(metric, after[metric.name]) > _excess(metric, before[metric.name]):
            return Ruling(Decision.REVIEW, f"it gains, but breaks the limit on {metric.name}")
    if not confined:
        return Ruling(Decision.REVIEW, "it gains, but without a confining sandbox", advances=True)
    return Ruling(Decision.KEEP, KEPT if bound else KEPT_AT_ONCE, advances=True)


def _values(outcomes: Sequence[Outcome], metrics: Sequence[Metric]) -> list[float]:
    primary = metrics[0]
    return [primary.score(outcome.metrics[primary.name]) for outcome in outcomes if outcome.status == "ok"]


def _excess(metric: Metric, value: float) -> float:
    """How far a value lies outside the metric's limits."""
    over = 0 if metric.at_most is None else value - metric.at_most
    return max(over, 0 if metric.at_least is None else metric.at_least - value, 0)
