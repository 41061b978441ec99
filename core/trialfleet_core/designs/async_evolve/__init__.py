"""Evolving a repository with the async design: a free slot starts a proposal from some parent."""
