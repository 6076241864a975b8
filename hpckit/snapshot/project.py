"""Turns an experiment's project into a manifest, and puts the frozen code and the stored data on storage."""

import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from hpckit.runs.record import Code
from hpckit.runs.store import Store
from hpckit.snapshot.empty_folders import folders_to_omit
from hpckit.snapshot.frozen_code import Freezer
from hpckit.snapshot.ignored_files import IgnoredFileUse, find_ignored_file_use
from hpckit.snapshot.index import Index, SecretSearch
from hpckit.snapshot.inputs import usual_data_folders
from hpckit.snapshot.listing import Listing
from hpckit.snapshot.live_paths import live_paths
from hpckit.snapshot.program import Program
from hpckit.snapshot.pythonpath import replaced_pythonpaths
from hpckit.snapshot.walk import parents, walk
from hpckit.spec.experiment import Experiment
from hpckit.spec.project import Source
from hpckit.spec.secrets import searchable
from hpckit.standalone.manifest import CODE_SUFFIXES, Manifest, file_hash, is_under
from hpckit.util.files import short_hash
from hpckit.util.progress import Progress

_SEES_WARNING = r"STOP_FILE|should_stop|hpckit-stop"
_MAX_WATCHED_FILES = 10_000  # in all the live folders together
_MAX_HASHED_FILES = 200
_MAX_HASHED_BYTES = 256 * 1024  # of one file


class Project:
    """An experiment's project as it is now."""

    def __init__(self, experiment: Experiment, source: Source, listing: Listing) -> None:
        self.experiment, self.source, self.listing = experiment, source, listing
        readable = {*self.listing.files, *(path for path in self.listing.stored if path.endswith(CODE_SUFFIXES))}
        self.program = Program.of(experiment, source, readable)

    @cached_property
    def ignored(self) -> IgnoredFileUse:
        return find_ignored_file_use(self.listing, self.program)

    def freeze(self, store: Store, secrets: Mapping[str, str], dry_run: bool, progress: Progress) -> Manifest:
        listing = self.listing
        manifest = Manifest(str(store.root), str(listing.root))
        index = Index(store.root, listing.root)
        search = SecretSearch(searchable(secrets), index)
        if dry_run:
            manifest.stored = {path: ["", status.st_size, 0] for path, status in listing.stored.items()}
        elif listing.stored:
            from hpckit.snapshot.stored_data import DataStorer

            DataStorer(listing, store, index, search, progress).store(manifest)
        Freezer(listing, store, index, search, dry_run).freeze(manifest)
        if not dry_run:
            index.save()
        for path, name in search.withheld.items():
            progress.warn(f"{path} holds the value of the secret {name}, so it is linked, not frozen.")
        manifest.refreshed = time.time()
        omitted = folders_to_omit(listing, self.program)
        manifest.folders, manifest.omitted_folders = sorted(listing.folders - omitted), sorted(omitted)
        manifest.links = listing.links
        manifest.inputs = sorted(listing.inputs | listing.roles.outside_inputs)
        manifest.live_links = sorted(listing.live)
        live = [*manifest.inputs, *manifest.live_links, *self.read_in_place()]
        watched, manifest.partly_watched = _first_files(listing.root, live)
        manifest.live, manifest.watched_since = _states(listing.root, watched), time.time()
        manifest.data_folders = sorted(usual_data_folders(self.source) | listing.data_folders)
        manifest.left_out = [path for path in listing.left_out if not path.endswith("/")]
        manifest.variable_names = sorted({*manifest.variable_names, *self.program.variable_names()})
        manifest.may_see_warning = bool(re.search(_SEES_WARNING, self.program.text))
        replaced = list(replaced_pythonpaths(self.experiment, self.program, listing))
        manifest.drops_pythonpath = bool(replaced)
        manifest.startup_links = sorted({link for command in replaced for link in command.links})
        if not dry_run:
            self._copy_git(manifest, store.root, progress)
        return manifest

    def _copy_git(self, manifest: Manifest, storage: Path, progress: Progress) -> None:
        listing = self.listing
        if listing.checkouts:
            from hpckit.snapshot.git_copy import GitCopy, descriptions

            if copy_id := GitCopy(listing).store(storage, progress):
                manifest.git = copy_id
                manifest.git_folders = [f"{prefix}.git" for prefix in descriptions(storage, copy_id)]
                manifest.git_ignored = [*self._unknown_to_git(), *manifest.startup_links]
        outer = Path(os.path.realpath(storage), "runs").parents
        if ".git" not in manifest.git_folders and any(os.path.lexists(folder / ".git") for folder in outer):
            manifest.git_folders.append(".git")

    def _unknown_to_git(self) -> list[str]:
        """The job's `.gitignore` files may miss these: a pattern for a folder does not match a link, for example."""
        listing = self.listing
        uncommitted = {prefix + path for prefix, found in listing.checkouts.items() for path in found.uncommitted}
        shown = uncommitted.union(*map(parents, uncommitted))
        data_folders = [folder for folder in listing.data_folders if folder not in shown]
        others = (*listing.links, *listing.dotenv, *listing.stored)
        return sorted(
            [*data_folders, *(path for path in others if path not in shown and not is_under(path, data_folders))]
        )

    def read_in_place(self) -> list[str]:
        """Returns the frozen and stored files that a command names by a full path, so that it reads the original."""
        named = [path.in_project for path in live_paths(self.listing, self.program)]
        if not named:
            return []
        return [path for path in (*self.listing.files, *self.listing.stored) if is_under(path, named)]

    def summary(self, manifest: Manifest) -> Code:
        listing, checkout = self.listing, self.listing.checkout
        not_frozen = {*listing.links, *listing.dotenv, *listing.stored}
        prepared = [(path, manifest.entry(path)) for path in sorted(listing.roles.prepared)]
        return Code(
            snapshot=manifest.snapshot,
            commit=checkout.commit if checkout else None,
            uncommitted=len(checkout.uncommitted - not_frozen) if checkout else 0,
            git=manifest.git or None,
            files=len(manifest.frozen),
            stored=sum(size for _, size, _ in manifest.stored.values()),
            prepared=short_hash(str([(path, entry[0]) for path, entry in prepared if entry])) if prepared else None,
        )


def live_states(root: Path, paths: list[str]) -> dict[str, list[Any]]:
    """Returns the size and the time of these files, and of the first files in these folders."""
    return _states(root, _first_files(root, paths)[0])


def _first_files(root: Path, paths: list[str]) -> tuple[list[str], list[str]]:
    """Returns the files to watch, and the folders that may have more files than those."""
    folders = [path for path in paths if os.path.isdir(root / path)]
    files, partly_listed = sorted(set(paths).difference(folders)), []
    groups = [folders]
    if len(folders) * 100 <= _MAX_WATCHED_FILES:  # Each gets a share, so that a huge one does not hide the others.
        groups = [[folder] for folder in folders]
    for group in groups:
        found = walk(root, group, _MAX_WATCHED_FILES // len(groups))
        files += found.files
        if found.too_large:
            partly_listed += group
    return files, partly_listed


def _states(root: Path, files: list[str]) -> dict[str, list[Any]]:
    """A small file also gets a hash, which is None for the others."""
    states: dict[str, list[Any]] = {}
    hashed = 0
    for path in files:
        with suppress(OSError):
            status = os.stat(os.path.join(root, path))
            states[path] = [status.st_size, status.st_mtime_ns, None]
            if hashed < _MAX_HASHED_FILES and status.st_size <= _MAX_HASHED_BYTES:
                hashed += 1
                states[path][2] = file_hash(os.path.join(root, path))
    return states
