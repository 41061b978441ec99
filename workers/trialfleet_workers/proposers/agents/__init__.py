"""Proposers that hold a conversation with an agent: `acp` and `tools`, and the lifecycle that they share."""
