"""Operating a fleet: settings, a complete fleet on this machine, and Flower."""
