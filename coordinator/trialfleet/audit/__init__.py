"""Checking a recorded run: verifying, recomputing, replaying, and bundles."""
