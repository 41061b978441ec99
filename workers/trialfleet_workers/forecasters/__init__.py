"""Forecasters: from an arm's evidence to a forecast for every eligible option."""
