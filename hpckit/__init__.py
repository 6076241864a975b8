"""Run machine-learning experiments on Slurm, or with no Slurm at all.

Only the names in `__all__` and `hpckit.job` are public. Every other submodule is internal and may change in
any release.
"""

__version__ = "0.5.0"

__all__ = ["Executor", "HpckitError", "InputError", "Run", "__version__", "submit"]

TYPE_CHECKING = False  # importing `typing` would slow every command
if TYPE_CHECKING:
    from hpckit.errors import HpckitError, InputError
    from hpckit.python.executor import Executor
    from hpckit.python.runs import Run, submit
else:
    _MODULES = {"Executor": "python.executor", "Run": "python.runs", "submit": "python.runs"}

    def __getattr__(name):
        import importlib

        if name not in __all__:
            raise AttributeError(f"module 'hpckit' has no attribute {name!r}")
        return getattr(importlib.import_module(f"hpckit.{_MODULES.get(name, 'errors')}"), name)
