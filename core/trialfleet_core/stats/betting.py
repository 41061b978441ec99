"""A sequential test, by betting, of whether values between 0 and 1 average more or less than a half.

    test = EProcess()            # or EProcess.of(values)
    test = test.after(x)         # a new value; the old one is unchanged
    test.n, test.effect, test.interval
    test.e_value, test.highest, test.p, test.greater                        # evidence for more than a half
    test.mirror_e_value, test.mirror_highest, test.mirror_p, test.less      # evidence for less
    test.decided                 # `greater` or `less`; none of the three ever turns false again

If each value's mean is at most a half, given the earlier values, `greater` ever becomes true with a
probability of at most 5%, however often it is looked at (Ville's inequality). The same holds for `less`.

Results are recorded and recomputed elsewhere, so they must be the same on every machine. The code uses only
+ - * / on floats, and not `sum`, whose rounding differs between versions of Python.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

from trialfleet_core.stats.inference import Interval

THRESHOLD = 20.0
"""The e-value at which a one-sided test at 0.05 rejects."""
STAKES = (0.5, 0.75, 0.95)
"""The share of its wealth that each of three bettors stakes on every value. The e-value is their mean."""
# Wealth is capped so that it stays finite in JSON. A cap can only make the test more conservative.
_MAX_WEALTH = 1e300
_BISECTIONS = 24

_Wealth = tuple[float, ...]
_START: _Wealth = (1.0,) * len(STAKES)


@dataclass(frozen=True)
class EProcess:
    """The state of the test after `values`. Make one with `EProcess()`, `of` or `after`."""

    values: tuple[float, ...] = ()
    total: float = 0.0
    wealth: _Wealth = _START
    mirror_wealth: _Wealth = _START
    highest: float = 1.0
    """The highest e-value so far, counting the 1 that it starts from."""
    mirror_highest: float = 1.0

    @classmethod
    def of(cls, values: Iterable[float]) -> "EProcess":
        return reduce(cls.after, values, cls())

    def after(self, value: float) -> "EProcess":
        if not 0 <= value <= 1:
            raise ValueError(f"a value to bet on must be between 0 and 1, not {value}")
        wealth, mirror = _bet(self.wealth, value, 0.5), _bet(self.mirror_wealth, 1 - value, 0.5)
        highest = max(self.highest, _mean(wealth)), max(self.mirror_highest, _mean(mirror))
        return EProcess((*self.values, value), self.total + value, wealth, mirror, *highest)

    @property
    def n(self) -> int:
        return len(self.values)

    @property
    def e_value(self) -> float:
        return _mean(self.wealth)

    @property
    def mirror_e_value(self) -> float:
        return _mean(self.mirror_wealth)

    @property
    def p(self) -> float:
        return 1 / self.highest

    @property
    def mirror_p(self) -> float:
        return 1 / self.mirror_highest

    @property
    def greater(self) -> bool:
        return self.highest >= THRESHOLD

    @property
    def less(self) -> bool:
        return self.mirror_highest >= THRESHOLD

    @property
    def decided(self) -> bool:
        return self.greater or self.less

    @property
    def effect(self) -> float:
        """The mean value minus a half, or 0 before the first value."""
        return self.total / self.n - 0.5 if self.values else 0.0

    @cached_property
    def interval(self) -> Interval:
        """A 90% confidence sequence for the effect. It contains `effect`, and its width is never zero.

        It holds the means that the same bets have never rejected, so it excludes 0 when the test is decided.
        The stakes are large, which suits a few dozen values: with many more it stops narrowing, at a
        half-width of up to 0.17. Unlike the other properties, it takes time in proportion to `n`.
        """
        low = _lower_bound(self.values, 0.5 + self.effect)
        mirrored = _lower_bound([1 - value for value in self.values], 0.5 - self.effect)
        return low - 0.5, 0.5 - mirrored


def _bet(wealth: _Wealth, value: float, mean: float) -> _Wealth:
    """Each bettor's wealth after a bet that is fair if the value's expectation is `mean`."""
    payoff = value / mean - 1
    return tuple(min(w * (1 + stake * payoff), _MAX_WEALTH) for w, stake in zip(wealth, STAKES, strict=True))


def _mean(wealth: _Wealth) -> float:
    return reduce(float.__add__, wealth) / len(wealth)


def _lower_bound(values: Sequence[float], observed: float) -> float:
    """The highest mean that the bets have rejected at any time.

    If the values drift downwards, that can pass the `observed` mean. The bound is then the highest mean that
    the final wealth rejects, which is lower and so still valid, and is always below the observed mean.
    """
    bound = _highest_rejected(values, at_any_time=True)
    return bound if bound < observed else _highest_rejected(values, at_any_time=False)


def _highest_rejected(values: Sequence[float], at_any_time: bool) -> float:
    """Wealth falls as the mean under test rises, so bisection applies. Its first step is the test itself."""
    rejected, kept = 0.0, 1.0
    for _ in range(_BISECTIONS):
        mean, wealth = (rejected + kept) / 2, _START
        for value in values:
            wealth = _bet(wealth, value, mean)
            if at_any_time and _mean(wealth) >= THRESHOLD:
                break
        rejected, kept = (mean, kept) if _mean(wealth) >= THRESHOLD else (rejected, mean)
    return rejected
