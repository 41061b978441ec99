"""Tables on disk: one reader for options, results and descriptors, and one writer."""
