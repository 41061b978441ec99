"""Manual measurements: writing sheets of what to measure, and reading the results back."""
