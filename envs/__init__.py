"""The place for environment files that ship with hpckit."""
