"""Evaluators: from an option to its outcome."""
