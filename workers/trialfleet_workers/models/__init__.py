"""Language models: calling them and accounting for each call."""
