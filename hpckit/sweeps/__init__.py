"""Sweeps: how trials are spread over jobs, and the worker that runs them there."""
