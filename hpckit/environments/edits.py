"""Finding a file that was edited in a built env. Its files are read-only, but their owner can change that."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpckit.standalone.manifest import file_hash, sorted_entries
from hpckit.util.files import read_json, write_atomically

_READERS = 4  # threads, because a login node is shared
_CLOCK_SLACK = 600  # seconds by which a file server's clock may differ from this machine's


def record_file(prefix: Path) -> Path:
    """A line with the time of the build, and a line with the size, time and hash of each file, as JSON.

    It is beside the read-only env, because the times are kept up to date.
    Its own time says when the env was last found unchanged. A job that finds an edit sets that time to 0.
    """
    return prefix.with_name(f"{prefix.name}.files")


def record_files(prefix: Path) -> None:
    from concurrent.futures import ThreadPoolExecutor

    statuses = dict(_statuses(prefix))
    with ThreadPoolExecutor(_READERS) as pool:
        hashes = pool.map(_content, (f"{prefix}/{path}" for path in statuses))
        files = {
            path: [status.st_size, status.st_mtime_ns, digest]
            for (path, status), digest in zip(statuses.items(), hashes, strict=True)
        }
    _write_record(prefix, time.time(), files)


def _write_record(prefix: Path, built: float, files: dict[str, list[Any]]) -> None:
    write_atomically(record_file(prefix), f"{built}\n{json.dumps(files)}\n", 0o600)


def _read_record(prefix: Path) -> Any:
    try:
        return json.loads(record_file(prefix).read_text().partition("\n")[2])
    except (OSError, ValueError):
        return None


def note_check(prefix: Path) -> None:
    with suppress(OSError):  # The storage may be read-only, and an env from hpckit 0.4 has no record.
        os.utime(record_file(prefix))


def is_suspected(prefix: Path, last_change_of_a_folder: float) -> bool:
    """Whether a folder or a script has changed since the last check. A job checks the files that its Python opens."""
    try:
        checked = record_file(prefix).stat().st_mtime
    except OSError:
        return False
    scripts = (entry.stat(follow_symlinks=False).st_mtime for entry in sorted_entries(f"{prefix}/bin"))
    return not checked or max([last_change_of_a_folder, *scripts]) > checked


def first_edited(prefix: Path, built: float, skipped: str) -> str | None:
    """Find a file with other content than it was built with, or a package that was added.

    A file is read only if it has a new time and its old size, as after a `touch`, and then only once.
    """
    files, was_touched = _read_record(prefix), False
    for path, status in _statuses(prefix):
        if path == skipped:
            continue
        if files is None:  # Without the record, only the time can tell.
            if status.st_mtime > built + _CLOCK_SLACK:
                return path
        elif path not in files:
            if "/site-packages/" in path and path.endswith((".py", ".pth", ".so")):
                return path
        elif files[path][:2] != [status.st_size, status.st_mtime_ns]:
            size, _, digest = files[path]
            if size != status.st_size or digest != _content(f"{prefix}/{path}"):
                return path
            files[path][1], was_touched = status.st_mtime_ns, True
    if was_touched:
        with suppress(OSError):  # The storage may be full or read-only.
            _write_record(prefix, built, files)
    note_check(prefix)
    return None


def first_edited_in_the_cache(prefix: Path) -> str | None:
    """Find a file of a new env that differs from its conda package.

    conda makes hard links to its cache, so an edit in one env reaches those that are built later.
    """
    hashes: dict[str, list[str]] = {}  # Several packages may have the same file.
    for package in prefix.glob("conda-meta/*.json"):
        for entry in (read_json(package) or {}).get("paths_data", {}).get("paths", ()):
            if entry.get("sha256"):
                hashes.setdefault(entry["_path"], []).append(entry["sha256"])
    if not hashes:
        return None
    for path, status in _statuses(prefix):
        if status.st_nlink > 1 and path in hashes:
            digest = _content(f"{prefix}/{path}")
            if not any(known.startswith(digest) for known in hashes[path]):
                return path
    return None


def _statuses(prefix: Path, folder: str = "") -> Iterator[tuple[str, os.stat_result]]:
    """Each file but bytecode. NFS and Lustre fetch statuses in batches if they are asked in the listing's order."""
    with os.scandir(f"{prefix}/{folder}") as listing:
        entries = [(entry, entry.is_dir(follow_symlinks=False)) for entry in listing]
    for entry, is_folder in entries:
        if not is_folder:
            yield folder + entry.name, entry.stat(follow_symlinks=False)
    for entry, is_folder in entries:
        if is_folder and entry.name != "__pycache__":
            yield from _statuses(prefix, f"{folder}{entry.name}/")


def _content(path: str) -> str:
    if os.path.islink(path):
        return os.readlink(path)
    return file_hash(path) if os.path.isfile(path) else ""
