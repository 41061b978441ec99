"""The search space: which options exist, and seeded ways to choose among them."""

from trialfleet_core.space.space import Space

__all__ = ["Space"]
