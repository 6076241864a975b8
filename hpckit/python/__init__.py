"""The Python API. `hpckit.__all__` names what is public."""
