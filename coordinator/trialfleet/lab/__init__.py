"""Lab work: sheets of what to measure, and taking their results back."""
