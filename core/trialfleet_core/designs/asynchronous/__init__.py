"""The async design: one search that picks whenever a slot is free, with control picks inside it."""
