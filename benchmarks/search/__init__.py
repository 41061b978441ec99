"""Search quality: trialfleet beside its peers, on measured tables and on test functions."""
