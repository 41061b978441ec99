"""A language model as forecaster: it draws cards from the evidence, and forecasts from the cards."""

from trialfleet_workers.forecasters.llm.forecaster import LanguageModel

__all__ = ["LanguageModel"]
