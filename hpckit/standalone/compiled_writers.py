"""Raises Python's audit event `open` for the functions that write a file from compiled code, such as torch.save.

hpckit's audit hooks then treat these writes like any other.
Jobs import this file as _hpckit_compiled_writers, in a Python that may be 3.6 and has no hpckit.
"""

import functools
import importlib.machinery
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# For each module: the function, and the position and the name of its parameter for the path.
_WRITERS = {
    "torch.serialization": ("save", 1, "f"),
    "safetensors": ("serialize_file", 1, "filename"),
    "pyarrow.parquet": ("ParquetWriter.__init__", 1, "where"),
    "pyarrow.feather": ("write_feather", 1, "dest"),
    "cv2": ("imwrite", 0, "filename"),
    "h5py._hl.files": ("make_fid", 0, "name"),
}
_REPLACES = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
_H5PY_MODES = {"r": os.O_RDONLY, "w": _REPLACES}  # The other modes keep the file's content.


class WriterFinder:
    """An import finder that wraps each of those functions when its module is imported."""

    @staticmethod
    def find_spec(name: str, path: "Any" = None, target: object = None) -> "Any":
        if name not in _WRITERS:
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        loader: Any = spec and spec.loader
        if type(loader) is not importlib.machinery.SourceFileLoader:  # Any other loader may serve several modules.
            return None
        vars(loader)["exec_module"] = functools.partial(_load_and_wrap, loader.exec_module)
        return spec


def _load_and_wrap(exec_module: "Any", module: "Any") -> None:
    exec_module(module)
    full_name, position, keyword = _WRITERS[module.__name__]
    class_name, _, name = full_name.rpartition(".")
    owner = getattr(module, class_name, None) if class_name else module
    write = vars(owner).get(name) if owner else None
    if write is None:
        return

    @functools.wraps(write)
    def audited(*arguments: "Any", **options: "Any") -> "Any":
        file = arguments[position] if len(arguments) > position else options.get(keyword)
        flags = _H5PY_MODES.get(arguments[1], os.O_RDWR) if name == "make_fid" else _REPLACES
        if isinstance(file, (str, bytes, os.PathLike)):  # It may also be an open file.
            sys.audit("open", file, None, flags)
        return write(*arguments, **options)

    audited.__module__ = module.__name__  # pickle finds a function by this.
    setattr(owner, name, audited)


def start() -> None:
    if hasattr(sys, "audit"):
        sys.meta_path.insert(0, WriterFinder)
