"""A user's program as a plug-in's keys: what to pin, how to confine it, and how to run it."""
