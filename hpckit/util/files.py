"""File helpers that are safe on shared storage."""

import importlib
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

REFRESH_AGE = 86400  # seconds


def write_atomically(path: Path, text: str | bytes, mode: int = 0o666, is_durable: bool = False) -> None:
    """Write by rename, so that a reader on any node sees the old text or the new, never a part."""
    temporary = path.with_name(f".{os.urandom(6).hex()}.tmp")
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(text if isinstance(text, bytes) else text.encode(errors="surrogateescape"))
            if is_durable:  # The file must survive a power failure.
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary, path)
    except BaseException as error:
        with suppress(OSError):
            temporary.unlink()
        if isinstance(error, OSError):  # The message must name the real file, not the temporary one.
            error.filename, error.filename2 = str(path), None
        raise


def read_json(path: Path, *keys: str) -> dict[str, Any] | None:
    """Read a JSON object. Return None if the file is missing or damaged, or lacks one of the keys."""
    import json

    with suppress(OSError, ValueError):
        stored = json.loads(path.read_bytes())
        if isinstance(stored, dict) and stored.keys() >= set(keys):
            return stored
    return None


def cache_folder() -> Path:
    """The folder for data that is cheap to lose. It may be missing or read-only."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "hpckit")


def data_folder(name: str) -> Path:
    """Find a folder that ships with hpckit, such as `envs`. importlib.resources would cost a dozen imports."""
    return Path(importlib.import_module(f"hpckit.{name}").__path__[0])


def short_hash(text: str) -> str:
    """Hash any text into a short file name."""
    import hashlib

    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def for_display(path: Path) -> str:
    """The path as a user would type it from the current folder."""
    relative = os.path.relpath(path)
    return str(path) if relative.startswith("../../") or os.getcwd() == "/" else relative


def disk_usage(*folders: Path) -> int:
    """The size of the folders in bytes. A file with several hard links is counted once."""
    sizes = {}
    for parent, _, names in (listing for folder in folders for listing in os.walk(folder)):
        for name in names:
            with suppress(OSError):
                status = os.lstat(f"{parent}/{name}")
                sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


def remove_tree(folder: Path) -> None:
    """Remove a folder, even if parts of it are read-only. Links are removed, never followed."""
    import shutil

    if not folder.is_symlink() and folder.is_dir():
        folder.chmod(folder.stat().st_mode | 0o700)
        for parent, names, _ in os.walk(folder):  # Each folder is opened before the walk enters it.
            for inner in (Path(parent, name) for name in names):
                if not inner.is_symlink():
                    inner.chmod(inner.stat().st_mode | 0o700)
        shutil.rmtree(folder)
    folder.unlink(missing_ok=True)


def mark_used(path: Path) -> None:
    with suppress(OSError):
        os.utime(path)


def keep_from_purge(path: Path | str, status: os.stat_result | None = None) -> os.stat_result:
    """Sites purge files by age, so an old file that a new job needs gets today's date. Returns its new status."""
    status = status or os.stat(path)
    if time.time() - status.st_mtime > REFRESH_AGE:
        with suppress(OSError):
            os.utime(path)
            return os.stat(path)
    return status


def is_inside(folder: Path, path: str, allows_git: bool = False) -> bool:
    """Whether a write to the path stays in the folder and out of .git. Check each path from another machine."""
    parts = path.lower().split("/")
    if "\0" in path or {"", ".", ".."} & set(parts) or (".git" in parts and not allows_git):
        return False
    return Path(os.path.realpath(folder / path)).is_relative_to(os.path.realpath(folder))
