"""What trialfleet itself costs, beside its peers in the same run."""
