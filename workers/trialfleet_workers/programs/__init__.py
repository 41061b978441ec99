"""What all plug-ins that run a user's program share: pinning its files, sandboxing it and running it."""
