"""How many replicates would be likely to settle an inconclusive verdict."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev

import numpy as np
from scipy.special import ndtr, stdtrit

from trialfleet_core.stats.inference import ALPHA

POWER = 0.8

# An effect under this share of its spread among replicates would need many hundreds of them.
_TINY_EFFECT = 0.1


def advice(differences: Mapping[str, Sequence[float]]) -> list[str]:
    """`differences` has, for each control, memory's lead in mean rank in each replicate."""
    if no_effect := [control for control, leads in differences.items() if _about_zero(leads)]:
        return [
            f"The effect seen against {' and '.join(no_effect)} is about zero, so no number of "
            "replicates can be promised to settle it: more would mostly narrow the interval."
        ]
    effects = {control: fmean(leads) for control, leads in differences.items()}
    behind, ahead = min(effects, key=effects.__getitem__), max(effects, key=effects.__getitem__)
    if effects[behind] < 0 < effects[ahead]:
        return [
            f"Memory was ahead of {ahead} but behind {behind}. "
            "If that is real, no number of replicates will give a verdict."
        ]
    needed = replicates_needed(list(differences.values()))
    return [
        f"If the effects seen are the true ones, about {needed:,} replicates would show that memory "
        f"{'helps' if effects[ahead] > 0 else 'harms'}, four times in five.",
        "That is a rough guide: half the effect needs four times as many, and it may be zero.",
        "Use a new seed, or the larger run reuses these outcomes and its verdict is only exploratory.",
    ]


def _about_zero(leads: Sequence[float]) -> bool:
    """Whether the mean is tiny, or within half a standard error of zero, where its sign is uncertain."""
    return abs(fmean(leads)) <= max(stdev(leads) * max(_TINY_EFFECT, 0.5 / math.sqrt(len(leads))), 1e-9)


def replicates_needed(differences: Sequence[Sequence[float]]) -> int:
    """The fewest, beyond those made, at which all the tests pass together with the chance `POWER`.

    The t-test approximates the sign-flip test. The chances that each test fails are added up, which
    overestimates the number a little.
    """
    made = len(differences[0])
    sizes = np.arange(made + 1, made + 20 / _TINY_EFFECT**2)
    strengths = [abs(fmean(leads)) / max(stdev(leads), 1e-12) for leads in differences]
    missing = sum(ndtr(stdtrit(sizes - 1, 1 - ALPHA) - strength * np.sqrt(sizes)) for strength in strengths)
    fewest = int(sizes[np.argmax(missing <= 1 - POWER)])
    step = 1 if fewest < 20 else 5 if fewest < 100 else 50
    return math.ceil(fewest / step) * step
