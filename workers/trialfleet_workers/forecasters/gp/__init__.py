"""The `gp` forecaster: Gaussian processes for each metric and for success."""

from trialfleet_workers.forecasters.gp.forecaster import GaussianProcess

__all__ = ["GaussianProcess"]
