"""The gateway: how a program with no network and no key reaches the study's models and tools."""
