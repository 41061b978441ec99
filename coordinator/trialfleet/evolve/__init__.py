"""Evolving a repository, on the side that has the repository: its plan, its branch, and reviews."""
