"""Freezes a project's code as a snapshot: a read-only tree under storage/code, named after its content.

A file that has not changed since the project's previous snapshot is a hard link to the file there.
"""

import json
import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from hpckit.errors import InputError
from hpckit.runs.store import Store
from hpckit.snapshot.index import Index, IndexEntry, SecretSearch
from hpckit.snapshot.listing import Listing
from hpckit.snapshot.variables import names_read_by
from hpckit.spec.settings import KEYS
from hpckit.standalone.manifest import Manifest, bytes_hash, file_hash, hash_in, make_key, mode_in
from hpckit.util.files import for_display, keep_from_purge, short_hash
from hpckit.util.permissions import CopyModes


class Freezer:
    def __init__(self, listing: Listing, store: Store, index: Index, secrets: SecretSearch, dry_run: bool) -> None:
        self.listing, self.store, self.index, self.secrets, self.dry_run = listing, store, index, secrets, dry_run
        self._previous = str(store.code(index.snapshot))
        self._draft = store.code(f".{os.urandom(6).hex()}.tmp")
        self._modes = CopyModes(listing.root, store.root)
        self._written: set[str] = set()

    def freeze(self, manifest: Manifest) -> None:
        """Fills in the manifest's snapshot and frozen files."""
        try:
            files = {}
            for path in list(self.listing.files):
                if entry := self._freeze_file(path):
                    files[path] = entry
            manifest.frozen = {path: [entry.key, entry.size] for path, entry in files.items()}
            manifest.snapshot = short_hash(json.dumps(manifest.frozen, sort_keys=True))
            manifest.variable_names = sorted({name for entry in files.values() for name in entry.variables})
            is_on_storage = manifest.snapshot == self.index.snapshot and files and not self._written
            if not self.dry_run and not is_on_storage:
                self._publish(manifest.snapshot, files)
            self.index.snapshot, self.index.frozen = manifest.snapshot, files
        except OSError as error:
            error.filename = error.filename or str(self._draft.parent)
            raise
        finally:
            shutil.rmtree(self._draft, ignore_errors=True)

    def _freeze_file(self, path: str) -> IndexEntry | None:
        """Returns None if the file is not frozen. It reads a changed file only once, so that hash and copy agree."""
        status = self.listing.files[path]
        entry = self.index.frozen.get(path)
        if entry:
            entry = entry.verify_copy(f"{self._previous}/{path}")
        mode = self._modes.of(path, status)
        if entry and self.secrets.was_searched and entry.is_current(status, mode):
            return entry
        try:
            data = (self.listing.root / path).read_bytes()
        except FileNotFoundError:
            del self.listing.files[path]
            return None
        except PermissionError:
            file = for_display(self.listing.root / path)
            raise InputError(f"{file} cannot be read. Change its permissions, or add it to .gitignore.") from None
        if has_notify_url(path, data):  # It is a secret, and no job needs an experiment file.
            del self.listing.files[path]
            return None
        if self.secrets.withholds(path, data, self.listing):
            return None
        key = make_key(bytes_hash(data), mode)
        if entry and entry.key == key:
            copied = entry.copied
        elif self.dry_run:
            copied = 0
        else:
            copied = self._write(path, data, mode_in(key))
        return IndexEntry.of(status, key, copied, names_read_by(path, data))._replace(size=len(data))

    def _write(self, path: str, data: bytes, mode: int) -> int:
        """Writes a file into the draft, and returns its mtime."""
        file = self._draft / path
        file.parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(file, os.O_WRONLY | os.O_CREAT, mode), "wb") as out:
            out.write(data)
        self._written.add(path)
        return file.stat().st_mtime_ns

    def _publish(self, snapshot: str, files: dict[str, IndexEntry]) -> None:
        final = self.store.code(snapshot)
        if not final.is_dir():
            self._link_from_previous(files.keys() - self._written)
            with suppress(OSError):  # Another submit may have published the same snapshot first.
                self._draft.rename(final)
                return
        for path, entry in files.items():  # The snapshot is repaired in place, because jobs may be copying from it.
            if not _has_content(final / path, entry.key):
                if not (self._draft / path).exists():
                    self._link_from_previous([path])
                (final / path).parent.mkdir(parents=True, exist_ok=True)
                (self._draft / path).replace(final / path)
            files[path] = entry._replace(copied=keep_from_purge(final / path).st_mtime_ns)

    def _link_from_previous(self, paths: Iterable[str]) -> None:
        """Adds unchanged files to the draft."""
        paths = list(paths)
        for folder in {"", *map(os.path.dirname, paths)}:
            os.makedirs(self._draft / folder, exist_ok=True)
        for path in paths:
            try:
                os.link(f"{self._previous}/{path}", f"{self._draft}/{path}")
            except OSError:  # Some filesystems have no hard links, and all limit their number.
                shutil.copy2(f"{self._previous}/{path}", self._draft / path)


def _has_content(file: Path, key: str) -> bool:
    try:
        return file_hash(str(file)) == hash_in(key)
    except OSError:
        return False


def has_notify_url(path: str, data: bytes) -> bool:
    """Returns whether this is one of hpckit's own files, with a URL under `notify`."""
    if not path.endswith((".yaml", ".yml")):
        return False
    text = data.replace(b"\0", b"").decode(errors="ignore").replace("\r", "\n")  # It may be in UTF-16.
    if not re.search(r"""\bnotify["']? *:(?:.*\n\s*(?:- |to:|on:)){0,12}.*://""", text):
        return False
    return os.path.basename(path) == "hpckit.yaml" or {*re.findall(r"(?m)^(\w+) *:", text)} <= {*KEYS, "gpu"}
