"""Driving runs: sending the protocol's tasks to the broker, and recording their results in the ledger."""
