"""Reading a recorded run, and presenting it as sentences, export lines or a git branch."""
