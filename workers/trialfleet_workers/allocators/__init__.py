"""Allocators, which choose the options to evaluate from a forecast."""
