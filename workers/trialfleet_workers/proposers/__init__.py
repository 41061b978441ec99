"""Proposers: from a tree and its history to an edit and the hypothesis behind it."""
