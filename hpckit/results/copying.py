"""Fetching a run's results from the storage that it ran on: this machine's, or a host's."""

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from hpckit.hosts import rsync
from hpckit.hosts.ssh import Connection
from hpckit.progress import Progress
from hpckit.results.bundle import Item


def from_here(items: Sequence[Item], folder: Path, progress: Progress) -> None:
    for number, item in enumerate(items, 1):
        progress.status(f"copying file {number:,} of {len(items):,}")
        (folder / item.path).parent.mkdir(parents=True, exist_ok=True)
        (folder / item.path).unlink(missing_ok=True)
        with suppress(FileNotFoundError):
            shutil.copy2(item.source, folder / item.path)


def from_host(
    connection: Connection, program: str | None, items: Sequence[Item], folder: Path, progress: Progress
) -> None:
    """Only an sbatch script's logs have another name in the results than on the host."""
    groups: dict[str, dict[str, Item]] = {}
    for item in items:
        name = item.path if item.source.endswith(f"/{item.path}") else os.path.basename(item.source)
        groups.setdefault(item.source.removesuffix(name), {})[name] = item
    for top, named in groups.items():
        is_renamed = any(name != item.path for name, item in named.items())
        (near := folder / ".hpckit" if is_renamed else folder).mkdir(parents=True, exist_ok=True)
        rsync.fetch(connection, rsync.FarFolder(top, program), near, {n: i.size for n, i in named.items()}, progress)
        for name, item in named.items() if is_renamed else ():
            (folder / item.path).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):
                (near / name).replace(folder / item.path)
