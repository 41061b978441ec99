"""The SQL ledger, which is the only durable record of every run."""
