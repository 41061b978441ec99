"""Sandboxes: the ways in which a user's program is started, confined and stopped."""
