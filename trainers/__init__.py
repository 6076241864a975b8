"""Example programs, each with its exp.yaml."""
