"""Statistical tests, intervals and Pareto sets."""
