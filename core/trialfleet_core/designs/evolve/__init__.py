"""The evolve design: rounds in which the options are proposed changes to a repository."""
