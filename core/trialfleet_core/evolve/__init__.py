"""Evolving a repository: its trees, how a candidate is judged, and which trees lead to the best."""
