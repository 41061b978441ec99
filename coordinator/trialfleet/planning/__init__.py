"""Turning a study into a plan. Nothing here writes to the ledger."""
