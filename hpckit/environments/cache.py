"""The cache of built environments. An env cannot be moved, so it is built in place and gets its marker file last.

An env is named after its key. One that is damaged, or was built from other files of the project, may still be in use.
It is left as it is, and the next one gets a name that differs in the last digits.
"""

import json
import os
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hpckit.environments import edits
from hpckit.util import locks
from hpckit.util.files import disk_usage, mark_used, read_json, remove_tree, write_atomically
from hpckit.util.progress import Progress

MARKER = "hpckit-env.json"
_SHARED_DIGITS = 12  # of the 16 in a name


class BuiltEnv(NamedTuple):
    key: str
    kind: str  # `conda`, `venv` or `container`
    prefix: Path
    source: str  # the file that it was first built from
    size: int
    last_used: float


Fits = Callable[[Path], bool]  # says whether an env was built from the project as it is now


def _always(prefix: Path) -> bool:
    return True


def is_same_recipe(first: str, second: str | None) -> bool:
    return first[:_SHARED_DIGITS] == (second or "")[:_SHARED_DIGITS]


class EnvCache:
    def __init__(self, storage: Path) -> None:
        self.folder = storage / "envs"

    def prefix(self, key: str) -> Path:
        return self.folder / key

    def find(self, key: str, fits: Fits = _always) -> str | None:
        """The name of an undamaged env for the key."""
        fitting = (name for name in self._builds(key) if fits(self.prefix(name)))
        return next((name for name in fitting if not self.damage(name, is_thorough=False)), None)

    def damage(self, name: str, is_thorough: bool = True) -> str | None:
        """What is wrong with an env, as the rest of a sentence that has the env as its subject.

        An env may have 100,000 files. Without `is_thorough`, they are compared only if there is a sign of an edit.
        """
        lost, last_change = self._check_folders(name)
        if lost:
            return f"has lost {lost}"
        if not is_thorough and not edits.is_suspected(self.prefix(name), last_change):
            return None
        if edited := edits.first_edited(self.prefix(name), self.built_at(name), skipped=MARKER):
            return f"was changed in {edited}"
        return None

    def earlier_damage(self, key: str, fits: Fits = _always) -> str | None:
        """For a key that `find` does not find: what is wrong with its latest finished env, if it has had one."""
        for name in self._builds(key):
            if fits(self.prefix(name)) and not self._unfinished_note(name).exists():
                return self.damage(name)
        return None

    def built_at(self, name: str) -> float:
        return float((read_json(self.prefix(name) / MARKER) or {}).get("built", 0))

    def _builds(self, key: str) -> list[str]:
        """The names of the envs for the key. The most recently used comes first."""

        def last_used(name: str) -> float:
            with suppress(OSError):
                return (self.prefix(name) / MARKER).stat().st_mtime
            return 0

        names = [path.name for path in self.folder.glob(f"{key[:_SHARED_DIGITS]}*") if not path.suffix]
        return sorted(names, key=last_used, reverse=True)

    def _check_folders(self, key: str) -> tuple[str | None, float]:
        """Return a file that the env has lost, and the time of the last change to a folder.

        Sites purge scratch storage file by file. Removing a file changes the time of its folder, so this takes one
        call for each folder and none for a file.
        """
        prefix, last_change = self.prefix(key), 0.0
        try:
            facts = json.loads((prefix / MARKER).read_bytes())
            required, folders = facts["witnesses"], facts.get("folders", {})  # hpckit 0.4 listed no folders
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError):
            return MARKER, last_change
        for folder, (modified, names) in folders.items():
            try:
                status = os.stat(f"{prefix}/{folder}")
                if status.st_mtime_ns == modified:
                    continue
                last_change = max(last_change, status.st_ctime)
                lost = set(names.split("/")) - set(os.listdir(f"{prefix}/{folder}"))
            except (FileNotFoundError, NotADirectoryError):
                lost = set(names.split("/"))
            if lost:
                return os.path.normpath(f"{folder}/{min(lost)}"), last_change
        return next((path for path in required if not os.path.exists(prefix / path)), None), last_change

    def use(self, key: str) -> None:
        mark_used(self.prefix(key) / MARKER)

    def build(
        self,
        key: str,
        kind: str,
        source: str,
        install: Callable[[Path, int], None],
        progress: Progress,
        fits: Fits = _always,
    ) -> tuple[str, bool]:
        """Return the env's name, and whether this call built it. Another process may have built it meanwhile.

        `install` gets the prefix, and the lock's descriptor for its child processes.
        """
        with locks.exclusive(self.folder / f"{key}.lock", lambda: progress.status("waiting for another build")) as lock:
            if name := self.find(key, fits):
                return name, False
            for name in self._builds(key):
                if self._unfinished_note(name).exists() and not (self.prefix(name) / MARKER).exists():
                    self.remove(name)  # its build was killed, so no job has it
            name = key
            while os.path.lexists(prefix := self.prefix(name)):
                name = key[:_SHARED_DIGITS] + os.urandom(2).hex()
            self._unfinished_note(name).touch()
            try:
                prefix.mkdir(0o700)  # it may hold packages from private folders, repositories and indexes
                install(prefix, lock)
                edits.record_files(prefix)
            except BaseException:
                with suppress(OSError):
                    self.remove(name)
                raise
            facts = {"kind": kind, "source": str(source), "built": time.time(), "size": disk_usage(prefix)}
            # A venv's Python is a link out of it, so it can break while every folder is as it was.
            required = ["bin/python"] if (prefix / "bin/python").exists() else []
            marker = json.dumps(facts | {"witnesses": required, "folders": _seal(prefix)})
            write_atomically(prefix / MARKER, marker + "\n")
            self._unfinished_note(name).unlink()
            prefix.chmod(stat.S_IRUSR | stat.S_IXUSR)
            edits.note_check(prefix)
        return name, True

    def _unfinished_note(self, key: str) -> Path:
        """This file marks a killed build. A missing marker alone could also mean a purged env that is in use."""
        return self.folder / f"{key}.unfinished"

    def remove(self, key: str) -> None:
        with suppress(FileNotFoundError):
            self.prefix(key).chmod(0o700)
            (self.prefix(key) / MARKER).unlink()  # first, so that a removal which is cut short leaves no finished env
        remove_tree(self.prefix(key))
        edits.record_file(self.prefix(key)).unlink(missing_ok=True)
        self._unfinished_note(key).unlink(missing_ok=True)

    def keys(self) -> list[str]:
        """The names of all envs, including unfinished ones."""
        return sorted(path.name for path in self.folder.glob("*") if path.is_dir())

    def describe(self, key: str) -> BuiltEnv | None:
        marker = self.prefix(key) / MARKER
        with suppress(OSError, ValueError, KeyError):
            facts = json.loads(marker.read_bytes())
            return BuiltEnv(key, facts["kind"], marker.parent, facts["source"], facts["size"], marker.stat().st_mtime)
        return None


def _seal(prefix: Path) -> dict[str, tuple[int, str]]:
    """Make the contents read-only. Return each folder's time, and the names in it with slashes between them."""
    listing = {}
    for parent, folders, files in os.walk(prefix):
        for path in (f"{parent}/{name}" for name in (*folders, *files)):
            if not os.path.islink(path):
                with suppress(PermissionError):  # a hard link to a file in another user's package cache
                    os.chmod(path, os.stat(path).st_mode & ~0o222)
        names = [name for name in (*folders, *files) if name != "__pycache__"]
        if names and os.path.basename(parent) != "__pycache__":  # Python can do without bytecode
            listing[os.path.relpath(parent, prefix)] = (os.stat(parent).st_mtime_ns, "/".join(names))
    return listing
