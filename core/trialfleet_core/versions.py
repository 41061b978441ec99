"""What each version of the protocol fixes. A run follows the version in its plan for as long as it exists.

Never edit a released entry of `RULES`. To change the tasks, picks or conclusion that a plan gives, add a
field to `Rules`, give the released entries the value that means what they did, and add a new entry.
"""

from dataclasses import dataclass, replace

from trialfleet_core.errors import TrialfleetError


@dataclass(frozen=True)
class Drawing:
    """The constants with which options are sampled and drawn from a space."""

    nearby_share: float
    """The share of a draw that lies near the best options so far."""
    parents: int
    """How many of the best options are varied."""
    parent_bias: int
    """The higher it is, the more of the variations start from the very best option."""
    widest_radius: float
    narrowest_radius: float
    """The largest and smallest change to a number, as a share of its range."""
    category_change: float
    """The highest chance that a variation changes one category."""
    attempts: int
    """How many ever larger draws are made when exclusions leave too few options."""
    sample_blocks: int
    sample_window: int
    sample_pool: int
    """Listed options are sampled in so many blocks, each from a window that moves over a seeded pool."""


@dataclass(frozen=True)
class Rules:
    drawing: Drawing
    compact_views: bool
    """Whether evidence and eligible options are derived when needed, rather than stored in every round."""
    secret_shuffles: bool
    """Whether the placebo's shuffle and the order of the arms' tasks depend on the true outcomes."""
    break_ties: bool
    """Whether options that tie on the first metric are ranked by the others, and ties are counted."""
    pause_on_crashes: bool
    """Whether an evolve run pauses when all its proposals have crashed."""
    fix_word: str
    """The verb in the reason for pausing after a failed sample, which is part of a task's key."""
    detailed_feedback: bool = False
    """Whether proposers are shown diffs, cases and their parent's notes, and must keep to marked blocks."""
    shared_gateway: bool = False
    """Whether a forecaster has the gateway, and a program that calls no model reserves nothing for it."""
    limits_outside_keys: bool = False
    """Whether an evolve run's tasks keep their keys when a timeout or cap changes."""
    ignores_above: bool = False
    """Whether a `.gitignore` above the evolved folder applies to what a proposer leaves."""


_FIRST_DRAWING = Drawing(
    nearby_share=0.6,
    parents=8,
    parent_bias=3,
    widest_radius=0.4,
    narrowest_radius=0.004,
    category_change=0.3,
    attempts=8,
    sample_blocks=128,
    sample_window=256,
    sample_pool=4096,
)

RULES = {
    1: Rules(
        _FIRST_DRAWING,
        compact_views=False,
        secret_shuffles=False,
        break_ties=False,
        pause_on_crashes=False,
        fix_word="Mend",
    ),
    2: Rules(
        _FIRST_DRAWING,
        compact_views=True,
        secret_shuffles=True,
        break_ties=True,
        pause_on_crashes=True,
        fix_word="Fix",
    ),
}
RULES[3] = replace(
    RULES[2], detailed_feedback=True, shared_gateway=True, limits_outside_keys=True, ignores_above=True
)


def newest_protocol() -> int:
    """The version that new runs follow."""
    return max(RULES)


def rules_of(protocol: int) -> Rules:
    if protocol not in RULES:
        raise TrialfleetError(
            f"the run follows protocol {protocol}, and this release knows protocols up to "
            f"{newest_protocol()}; upgrade trialfleet"
        )
    return RULES[protocol]
