"""The study as the user wrote it: its keys, its file, and the files and commits that it pins."""
