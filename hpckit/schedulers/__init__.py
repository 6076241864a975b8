"""Where a script runs: on Slurm, or on this machine."""
