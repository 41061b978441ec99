"""Artifacts and checkpoints: the store that holds them, and moving files between it and a folder."""
