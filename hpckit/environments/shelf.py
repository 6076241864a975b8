"""The built environments. Each lives at its final path from the start, as none can be moved, and is marked last."""

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hpckit import locks
from hpckit.files import disk_usage, mark_used, remove_tree, write_atomically
from hpckit.progress import Progress

MARKER = "hpckit-env.json"


class BuiltEnv(NamedTuple):
    key: str
    kind: str  # `conda` or `venv`
    prefix: Path
    source: str  # the file that it was first built from
    size: int
    last_used: float


class Shelf:
    def __init__(self, storage: Path) -> None:
        self.folder = storage / "envs"

    def prefix(self, key: str) -> Path:
        return self.folder / key

    def has(self, key: str) -> bool:
        """Scratch storage gets purged file by file, so the marker alone is not trusted."""
        with suppress(OSError, ValueError, KeyError):
            witnesses = json.loads((self.prefix(key) / MARKER).read_bytes())["witnesses"]
            return all(os.path.exists(self.prefix(key) / path) for path in witnesses)
        return False

    def use(self, key: str) -> None:
        mark_used(self.prefix(key) / MARKER)

    def build(
        self, key: str, kind: str, source: Path, install: Callable[[Path, int], None], progress: Progress
    ) -> bool:
        """False if another process built it meanwhile. `install` gets the prefix, and the lock for its children."""
        prefix = self.prefix(key)
        with locks.exclusive(self.folder / f"{key}.lock", lambda: progress.status("waiting for another build")) as lock:
            if self.has(key):
                return False
            self.remove(key)
            try:
                install(prefix, lock)
            except BaseException:
                with suppress(OSError):
                    self.remove(key)
                raise
            facts = {"kind": kind, "source": str(source), "built": time.time(), "size": disk_usage(prefix)}
            witnesses = _seal(prefix)
            write_atomically(prefix / MARKER, json.dumps(facts | {"witnesses": witnesses}, indent=1) + "\n")
            prefix.chmod(prefix.stat().st_mode & ~0o222)
        return True

    def remove(self, key: str) -> None:
        with suppress(FileNotFoundError):
            self.prefix(key).chmod(0o700)
            (self.prefix(key) / MARKER).unlink()  # first, so that a removal which is cut short leaves no finished env
        remove_tree(self.prefix(key))

    def keys(self) -> list[str]:
        """Of unfinished builds too."""
        return sorted(path.name for path in self.folder.glob("*") if path.is_dir())

    def describe(self, key: str) -> BuiltEnv | None:
        marker = self.prefix(key) / MARKER
        with suppress(OSError, ValueError, KeyError):
            facts = json.loads(marker.read_bytes())
            return BuiltEnv(key, facts["kind"], marker.parent, facts["source"], facts["size"], marker.stat().st_mtime)
        return None


def _seal(prefix: Path) -> list[str]:
    """Make all that is inside read-only. Gives a few of its files, spread evenly."""
    files = []
    for parent, folders, names in os.walk(prefix):
        for path in (f"{parent}/{name}" for name in (*folders, *names)):
            if not os.path.islink(path):
                with suppress(PermissionError):  # a hard link to a file in another user's package cache
                    os.chmod(path, os.stat(path).st_mode & ~0o222)
        files += [os.path.relpath(path, prefix) for name in names if os.path.exists(path := f"{parent}/{name}")]
    return [path for path in files if path == "bin/python"] + files[:: len(files) // 12 + 1]
