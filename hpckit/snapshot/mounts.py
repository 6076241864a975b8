"""The paths of the host that a job's container must see, so that the links in its working folder lead somewhere."""

import os
from collections import Counter
from pathlib import Path

from hpckit.errors import InputError
from hpckit.snapshot import git_copy
from hpckit.standalone.manifest import Manifest, is_under

_MOST_IN_ONE_FOLDER = 20  # With more mounts there, the folder itself is mounted.


def mounts_for(storage: Path, manifest: Manifest | None) -> list[str]:
    """Returns each as PATH or PATH:ro. The job may write only to its inputs and to the storage."""
    is_writable = {}
    if manifest:
        named = [path for path in manifest.live if not is_under(path, [*manifest.inputs, *manifest.live_links])]
        targets = [target for target in manifest.links.values() if os.path.isabs(target)]
        repositories = git_copy.descriptions(storage, manifest.git) if manifest.git else {}
        targets += [description["objects"] for description in repositories.values()]
        is_writable = dict.fromkeys(_grouped([Path(manifest.project, path) for path in (*named, *targets)]), False)
        is_writable |= dict.fromkeys(_grouped([Path(manifest.project, path) for path in manifest.inputs]), True)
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


def _grouped(paths: list[Path]) -> list[Path]:
    counts, home = Counter(path.parent for path in paths), Path.home().resolve()
    return [*paths, *(folder for folder, count in counts.items() if count > _MOST_IN_ONE_FOLDER and folder != home)]
