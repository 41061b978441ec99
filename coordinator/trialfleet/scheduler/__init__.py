"""The one run loop: from the protocol to the broker, and from the broker to the ledger."""
