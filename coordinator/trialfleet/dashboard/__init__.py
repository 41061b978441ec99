"""The dashboard: the report's views of every run in a ledger, served live, and ways to steer a run."""
