"""How often the verdict from one search is `helps` when evidence cannot help."""
