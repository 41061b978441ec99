"""What every plug-in builds on: the interfaces, what a task may use, and finding a plug-in by its kind."""
