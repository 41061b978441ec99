"""Find the best option with few expensive evaluations, and test whether the guidance really learned."""
