"""Checks and explanations: what is free, what can never start, and why a job waits or died."""
