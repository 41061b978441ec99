"""A language model as forecaster. It sums up the evidence in lessons (cards), and forecasts from them."""

from trialfleet_workers.forecasters.llm.forecaster import LanguageModel

__all__ = ["LanguageModel"]
