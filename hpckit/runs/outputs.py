"""Telling what a job wrote from the code that it started with."""

import os
from collections.abc import Iterator
from pathlib import Path

from hpckit.runs.run import OWN_NAMES, Run


def outputs(run: Run, code: Path | None) -> Iterator[Path]:
    """New or changed files. A new folder is given whole, so a million checkpoints cost no more than one."""
    yield from _changed(run.tree, code) if code else ()
    for entry in _entries(run.dir):
        if not OWN_NAMES.fullmatch(entry.name) and not entry.name.endswith(".tmp"):
            yield Path(entry.path)


def _changed(folder: Path, frozen_folder: Path) -> Iterator[Path]:
    for entry in _entries(folder):
        path, frozen = Path(entry.path), frozen_folder / entry.name
        if entry.name == "__pycache__" or (entry.is_symlink() and frozen.is_symlink()):
            continue
        if entry.is_dir(follow_symlinks=False) and frozen.is_dir():
            yield from _changed(path, frozen)
        elif not _same_content(path, frozen):
            yield path


def is_unchanged(path: Path, frozen: Path) -> bool:
    """For a file or a link."""
    return frozen.is_symlink() if path.is_symlink() else path.is_file() and _same_content(path, frozen)


def _same_content(path: Path, frozen: Path) -> bool:
    import filecmp

    try:
        return path.samefile(frozen) or filecmp.cmp(path, frozen, shallow=False)
    except OSError:
        return False


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=lambda entry: entry.name)
    except OSError:
        return []
