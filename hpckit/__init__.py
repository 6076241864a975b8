"""Run machine-learning experiments on Slurm, or with no Slurm at all.

Only the names in `__all__` and `hpckit.job` are public. Every other submodule is internal and may change in
any release.
"""

__version__ = "0.2.0"

__all__ = ["__version__"]
