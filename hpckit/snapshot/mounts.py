"""The paths of the host that a job's container must see, so that the links in its working folder lead somewhere."""

import os
from collections import Counter, deque
from contextlib import suppress
from itertools import islice
from pathlib import Path

from hpckit.errors import InputError
from hpckit.snapshot import git_copy
from hpckit.standalone.manifest import Manifest, is_under

_MOST_IN_ONE_FOLDER = 20  # With more mounts there, the folder itself is mounted.
_MOST_MOUNTS = 200  # With more in all, their folders are mounted.
MOST_SEARCHED = 50_000  # entries of the inputs, for links
_SYSTEM_FOLDERS = ("usr", "bin", "sbin", "lib", "lib64", "etc", "dev", "proc", "sys")


def mounts_for(storage: Path, manifest: Manifest | None) -> list[str]:
    """Returns each as PATH or PATH:ro. The job may write only to its inputs and to the storage."""
    is_writable = {}
    if manifest:
        named = [path for path in manifest.live if not is_under(path, [*manifest.inputs, *manifest.live_links])]
        targets = [target for target in manifest.links.values() if os.path.isabs(target)]
        repositories = git_copy.descriptions(storage, manifest.git) if manifest.git else {}
        targets += [description["objects"] for description in repositories.values()]
        is_writable = dict.fromkeys(_grouped([Path(manifest.project, path) for path in (*named, *targets)]), False)
        inputs = [Path(manifest.project, path) for path in manifest.inputs]
        is_writable |= dict.fromkeys(_grouped([*inputs, *_link_targets(inputs)]), True)
    is_writable[storage] = True
    mounts = []
    for path, writes in sorted(is_writable.items()):
        holders = [parent for parent in path.parents if is_writable.get(parent) in (True, writes)]
        if holders and path.is_symlink():  # Inside, it is a link too.
            path = Path(os.path.normpath(path.parent / path.readlink()))
        elif holders:
            continue
        if ":" in str(path):
            raise InputError(f"A container cannot mount {path}, because it has a colon. Rename it.")
        mounts.append(str(path) if writes else f"{path}:ro")
    return mounts


def _link_targets(inputs: list[Path]) -> list[Path]:
    """Where the links inside the inputs lead. The upper levels are searched first."""
    targets: dict[Path, None] = {}
    folders, seen = deque(inputs), 0
    while folders and seen < MOST_SEARCHED:
        with suppress(OSError), os.scandir(folder := folders.popleft()) as entries:
            for entry in islice(entries, MOST_SEARCHED // 10):
                seen += 1
                path = Path(entry.path)
                if entry.is_symlink():
                    path = Path(os.path.normpath(folder / os.readlink(path)))
                    if path in targets or _is_off_limits(path) or any(map(path.is_relative_to, inputs)):
                        continue
                    targets[path] = None
                if entry.is_dir():
                    folders.append(path)
    return list(targets)


def _grouped(paths: list[Path]) -> list[Path]:
    """Adds each folder that holds many of the paths, or many such folders."""
    counts = Counter(path.parent for path in set(paths))
    crowded = [folder for folder, count in counts.items() if count > _MOST_IN_ONE_FOLDER and not _is_off_limits(folder)]
    if len(paths) > _MOST_MOUNTS:
        crowded = [folder for folder in counts if not _is_off_limits(folder)]
    return [*paths, *_grouped(crowded)] if crowded else paths


def _is_off_limits(path: Path) -> bool:
    """The container has its own home and its own system folders."""
    return Path.home().resolve().is_relative_to(path) or path.parts[1] in _SYSTEM_FOLDERS
