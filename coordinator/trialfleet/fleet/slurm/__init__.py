"""Worker jobs on a Slurm cluster, started as demand needs them."""
