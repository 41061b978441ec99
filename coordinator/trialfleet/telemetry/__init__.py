"""Traces and metrics of a coordinator. Both follow what it has committed, and decide nothing."""
