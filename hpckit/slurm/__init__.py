"""Slurm's commands, and what they print. Output is read as text: no JSON schema spans the versions in use."""
