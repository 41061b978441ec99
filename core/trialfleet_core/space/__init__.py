"""The search space: which options exist, and seeded ways to choose among them."""
