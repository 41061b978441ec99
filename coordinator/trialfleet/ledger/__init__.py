"""The SQL ledger: the only truth about every run."""
