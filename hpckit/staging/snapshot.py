"""Frozen code: a read-only tree under storage/code, named after its content.

A file that the project's last snapshot also has is a hard link to it. To spare the reading too, an index
remembers each live file's size, times and hash.
"""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpckit.errors import InputError
from hpckit.files import for_display, read_json, short_hash, write_atomically
from hpckit.runs.store import Store
from hpckit.staging.listing import Listing

# Some filesystems keep times in whole seconds, so a file this fresh could change again unnoticed.
_FRESH_NS = 2 * 10**9
_NO_INDEX: dict[str, Any] = {"snapshot": "none", "secrets": [], "files": {}}


class Freezer:
    def __init__(self, listing: Listing, store: Store, secrets: Mapping[str, str], dry_run: bool) -> None:
        self.listing, self.store, self.dry_run = listing, store, dry_run
        self.secrets = {name: os.fsencode(value) for name, value in secrets.items()}
        # Enough of a hash to notice a new value, and far too little to learn it.
        self._searched = sorted(f"{name} {short_hash(value)[:4]}" for name, value in secrets.items())
        self.withheld: dict[str, str] = {}  # files that are linked because they hold a secret, with its name
        self._index_file = store.root / "index" / "code" / short_hash(str(listing.root))
        self._index = read_json(self._index_file, *_NO_INDEX) or _NO_INDEX
        self._previous = _Tree(store.code(self._index["snapshot"]))
        self._draft = store.code(f".{os.urandom(6).hex()}.tmp")
        self._written: set[str] = set()

    def freeze(self) -> str:
        """The snapshot's id."""
        try:
            hashes = self._hash_files()
            snapshot = _identify({p: entry[3] for p, entry in hashes.items()}, self.listing.links, self.listing.folders)
            if not self.dry_run:
                if (snapshot != self._index["snapshot"] or self._written or not hashes) and not self._exists(snapshot):
                    self._publish(snapshot)
                self._save_index({"snapshot": snapshot, "secrets": self._searched, "files": hashes})
            return snapshot
        except OSError as error:
            error.filename = error.filename or str(self._draft.parent)
            raise
        finally:
            shutil.rmtree(self._draft, ignore_errors=True)

    def _hash_files(self) -> dict[str, list[Any]]:
        """By path: size, mtime, ctime and hash. A changed file is written from the very bytes that were hashed."""
        hashes: dict[str, list[Any]] = {}
        searched_before = set(self._searched) <= set(self._index["secrets"])
        fresh_since = time.time_ns() - _FRESH_NS
        for path, status in list(self.listing.files.items()):
            known = self._index["files"].get(path)
            known = known if known and self._previous.holds(path, known[0]) else None
            if known and searched_before and known[:3] == [status.st_size, status.st_mtime_ns, status.st_ctime_ns]:
                hashes[path] = known
            elif (data := self._read(path)) is not None:
                digest = _digest(data, status.st_mode)
                changed = 0 if status.st_ctime_ns > fresh_since else status.st_ctime_ns
                hashes[path] = [len(data), status.st_mtime_ns, changed, digest]
                if not (known and known[3] == digest) and not self.dry_run:
                    self._write(path, data, status.st_mode)
        return hashes

    def _read(self, path: str) -> bytes | None:
        """None for a file that is not to be frozen after all."""
        file = self.listing.root / path
        try:
            data = file.read_bytes()
        except FileNotFoundError:
            del self.listing.files[path]
            return None
        except PermissionError:
            raise InputError(f"{for_display(file)} cannot be read. Fix its mode, or add it to .gitignore.") from None
        if name := next((name for name, value in self.secrets.items() if value in data), None):
            if path.endswith(".py"):  # a link would make the job run live code
                raise InputError(f"{for_display(file)} holds the value of the secret {name}. Read it from os.environ.")
            self.withheld[path] = name
            self.listing.link(path)
            return None
        return data

    def _write(self, path: str, data: bytes, mode: int) -> None:
        file = self._draft / path
        file.parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(file, os.O_WRONLY | os.O_CREAT, 0o555 if mode & 0o100 else 0o444), "wb") as out:
            out.write(data)
        self._written.add(path)

    def _exists(self, snapshot: str) -> bool:
        tree = _Tree(self.store.code(snapshot))
        return bool(tree.born) and all(tree.holds(p, status.st_size) for p, status in self.listing.files.items())

    def _publish(self, snapshot: str) -> None:
        self._draft.mkdir(parents=True, exist_ok=True)
        for folder in sorted(self.listing.folders):
            with suppress(FileExistsError):
                os.mkdir(f"{self._draft}/{folder}")
        for path in self.listing.files.keys() - self._written:
            try:
                os.link(f"{self._previous.folder}/{path}", f"{self._draft}/{path}")
            except OSError:  # some filesystems have no hard links, and all limit their number
                shutil.copy(self._previous.folder / path, self._draft / path)
        for path, target in self.listing.links.items():
            os.symlink(target, self._draft / path)
        os.utime(self._draft)
        final = self.store.code(snapshot)
        try:
            self._draft.rename(final)
        except OSError:
            if not self._exists(snapshot):  # not another submit's work, but a damaged one: mend it
                damaged = final.rename(self._draft.with_suffix(".old"))
                self._draft.rename(final)
                shutil.rmtree(damaged, ignore_errors=True)

    def _save_index(self, index: dict[str, Any]) -> None:
        if index != self._index:
            self._index_file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._index_file, json.dumps(index, separators=(",", ":")))


class _Tree:
    """A snapshot on disk. Scratch storage gets purged and editors override modes, so it is not trusted blindly."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.born = folder.stat().st_mtime_ns if folder.is_dir() else 0

    def holds(self, path: str, size: int) -> bool:
        try:
            status = os.lstat(f"{self.folder}/{path}")
        except OSError:
            return False
        return status.st_size == size and status.st_mtime_ns <= self.born


def is_intact(snapshot: Path) -> bool:
    """Whether a snapshot's content is still what its name says."""
    digests, links, folders = {}, {}, []
    for parent, subfolders, files in os.walk(snapshot):
        for path in (Path(parent, name) for name in subfolders + files):
            relative = str(path.relative_to(snapshot))
            if path.is_symlink():
                links[relative] = os.readlink(path)
            elif path.is_dir():
                folders.append(relative)
            else:
                digests[relative] = _digest(path.read_bytes(), path.stat().st_mode)
    return snapshot.is_dir() and _identify(digests, links, folders) == snapshot.name


def _digest(data: bytes, mode: int) -> str:
    return hashlib.sha256(data).hexdigest()[:24] + ("x" if mode & 0o100 else "")


def _identify(digests: Mapping[str, str], links: Mapping[str, str], folders: Iterable[str]) -> str:
    """Runs record this id, and `is_intact` works it out again, so the formula cannot change."""
    return short_hash(json.dumps([digests, links, sorted(folders)], sort_keys=True))
