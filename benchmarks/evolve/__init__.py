"""Populations beside OpenEvolve and GEPA, with one scripted mutator in place of a model."""
