"""Conformance suites for plug-ins. Subclass one in a pytest file, and name the plug-in's `kind`."""

from trialfleet.testing.allocators import AllocatorSuite
from trialfleet.testing.evaluators import EvaluatorSuite
from trialfleet.testing.forecasters import ForecasterSuite

__all__ = ["AllocatorSuite", "EvaluatorSuite", "ForecasterSuite"]
