"""Operating a fleet: a whole one on this machine, and Flower for any."""
