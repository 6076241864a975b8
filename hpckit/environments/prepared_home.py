"""What `prepare` has written to its container's home. It is kept in storage, and each job's home starts as a copy."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hpckit.util.files import remove_tree, short_hash
from hpckit.util.permissions import make_private_folder

VARIABLE = "HPCKIT_RUN_PREPARED_HOME"
_LARGEST_COPIED = 1024**2  # bytes, as in hpckit_copy_prepared_home. A job gets a link to a larger file.


@contextmanager
def draft_home(storage: Path) -> Iterator[Path]:
    """An empty folder, which is removed afterwards unless `keep_home` has taken it."""
    make_private_folder(storage / "homes")  # Tools keep their tokens in a home.
    draft = Path(tempfile.mkdtemp(dir=storage / "homes"))
    try:
        yield draft
    finally:
        remove_tree(draft)


def keep_home(draft: Path) -> str:
    """Return the path of the kept folder, or an empty text if it has only the places of mounts."""
    sizes = _sizes(draft)
    if not any(sizes.values()):
        return ""
    for path, size in sizes.items():
        if size > _LARGEST_COPIED:
            os.chmod(draft / path, os.stat(draft / path).st_mode & ~0o222)
    return str(draft.rename(draft.with_name(f"{_digest(sizes)}-{os.urandom(4).hex()}")))


def is_whole(home: str) -> bool:
    return os.path.basename(home).startswith(_digest(_sizes(Path(home))))


def _sizes(folder: Path) -> dict[str, int]:
    paths = (f"{parent}/{name}" for parent, _, names in os.walk(folder) for name in names)
    return {os.path.relpath(path, folder): os.lstat(path).st_size for path in paths}


def _digest(sizes: dict[str, int]) -> str:
    return short_hash(json.dumps(sizes, sort_keys=True))
