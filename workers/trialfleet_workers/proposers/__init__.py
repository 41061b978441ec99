"""Proposers read a repository's files and earlier experiments, and return an edit with its hypothesis."""
