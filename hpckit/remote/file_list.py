"""Which of a project's files go to a host."""

import os
import stat
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpckit.errors import InputError
from hpckit.runs.record import Code
from hpckit.snapshot import git_copy
from hpckit.snapshot.inputs import find_roles, pattern_base, usual_data_folders
from hpckit.snapshot.listing import Listing
from hpckit.snapshot.missing_content import missing_content
from hpckit.snapshot.sync_note import FileManifest
from hpckit.snapshot.variables import used_variables
from hpckit.snapshot.walk import NEVER_COPIED, is_environment, parents
from hpckit.spec.experiment import DATA_FOLDERS, Experiment
from hpckit.spec.problems import Problems
from hpckit.spec.project import Source
from hpckit.spec.secret_rules import has_secret_name
from hpckit.spec.units import listed
from hpckit.standalone.manifest import CODE_SUFFIXES, Manifest, is_under
from hpckit.util.progress import Progress

MAX_DATA_FILES = 200_000
_LARGEST_SEARCHED = 1024**2  # bytes


class FileList:
    """Paths are relative to the project. A file is known by its size and its two times."""

    def __init__(self, project: Path) -> None:
        self.project = project
        self.code: dict[str, list[int]] = {}
        self.data: dict[str, list[int]] = {}
        self.links: dict[str, str] = {}
        self.folders: set[str] = set()
        self.inputs: set[str] = set()  # where the data is, whether or not it is offered
        self.skips_data = False
        self.skipped: dict[str, str] = {}  # with the reason
        self.checkout: list[Any] | None = None
        self.git: str | None = None  # the id of the copy of git's history
        self.read_git: Callable[[Progress], git_copy.Files] = lambda progress: {}
        self.warnings: list[str] = []
        self.data_folders: set[str] = set()
        self.left_out: list[str] = []  # the names of ignored files, which the host checks the program against
        self.dotenv: list[str] = []
        self.variables: list[str] = []
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    def add(self, experiment: Experiment, source: Source, storage: Path, skip_data: bool) -> None:
        # A full path names what the host has, and an input that is missing here may be there.
        experiment = experiment.without_full_paths()
        roles = find_roles(experiment, source, Problems(), most_matches=MAX_DATA_FILES)
        chosen = set(roles.inputs)
        unchosen = {top for pattern in experiment.inputs or () for top in _data_folder_of(pattern, source)} - chosen
        roles.inputs |= unchosen
        listing = Listing(source, roles, storage, follows_links=False)
        self._add_code(listing, usual_data_folders(source) - listing.data_folders)
        history = git_copy.GitCopy(listing)
        self.git, self.read_git = history.id, history.read
        self.warnings = list(missing_content(listing))
        self.left_out += listing.left_out
        self.dotenv += listing.dotenv
        self.variables = [name for name in used_variables(os.environ, os.environ) if not has_secret_name(name)]
        self.data_folders |= listing.data_folders
        for path in sorted(chosen | listing.data_folders):
            if skip_data and path in (*chosen, *roles.data_folders):
                self.skipped[path] = "data"
            else:
                self._add_data(path, frozenset(), roles.outputs)
        tops = [pattern_base(path) or path for path in experiment.inputs or ()]
        self.inputs |= {os.path.relpath(source.folder / top, self.project) for top in tops}
        self.inputs |= roles.data_folders | listing.data_folders
        self.skips_data = skip_data
        self.skipped |= dict.fromkeys((f"the rest of {path}" for path in unchosen), "not under `inputs`")

    @classmethod
    def of_manifest(cls, manifest: Manifest, code: Code, skip_data: bool) -> "FileList":
        """List the files that a run was submitted with. `project` is then a temporary folder of links to them."""
        scratch = tempfile.TemporaryDirectory(prefix="hpckit-")
        files = cls(Path(scratch.name))
        files._scratch, files.skips_data, files.left_out = scratch, skip_data, manifest.left_out
        files.checkout = [code["commit"], []] if code["commit"] else None
        if manifest.git:
            files.git, files.read_git = (
                manifest.git,
                lambda progress: git_copy.load(Path(manifest.storage), manifest.git),
            )
        data = [path for path in (*manifest.inputs, *manifest.live_links) if path in manifest.links]
        files.data_folders = set(manifest.data_folders)
        files.inputs = {*data, *files.data_folders}
        files.folders = {*manifest.folders, *manifest.omitted_folders}
        for folder in manifest.folders:
            (files.project / folder).mkdir()
        for path in (*manifest.frozen, *manifest.stored):
            (files.project / path).symlink_to(manifest.source(path))
            if not is_under(path, manifest.data_folders) or path.endswith(CODE_SUFFIXES):
                files.add_files([files.project / path])
            elif not skip_data:
                files._add_data(path, frozenset())
        for path, target in manifest.links.items():
            (files.project / path).symlink_to(target)
            if not os.path.isabs(target):
                files.links[path] = target
            elif path in data and not skip_data:
                files._add_data(path, frozenset())
            elif not NEVER_COPIED.fullmatch(os.path.basename(path)):
                files.skipped[path] = "data" if path in data else "environments"
        return files

    def add_files(self, files: Iterable[Path]) -> None:
        """Add files that hpckit itself reads, whether or not they are ignored."""
        for file in files:
            if file.is_relative_to(self.project) and file.is_file():
                self.code[str(file.relative_to(self.project))] = signature(file.stat())

    def withhold(self, secrets: Collection[str]) -> None:
        """Remove the small files that hold one of these values."""
        for files in (self.code, self.data):
            for path in [path for path, state in files.items() if state[0] <= _LARGEST_SEARCHED]:
                with suppress(OSError):
                    content = (self.project / path).read_bytes()
                    if any(os.fsencode(value) in content for value in secrets):
                        del files[path]
                        self.skipped[path] = "holds the provider's key"

    def withhold_credentials(self, named: Collection[str]) -> list[str]:
        """Remove the files that hold credentials, unless the user has `named` them. Returns their paths."""
        from hpckit.remote.credential_files import holds_credentials

        paths = sorted(p for p in (*self.code, *self.data) if p not in named and holds_credentials(self.project, p))
        for path in paths:
            self.code.pop(path, None)
            self.data.pop(path, None)
            self.skipped[path] = "credentials"
        self.left_out = [*self.left_out, *paths]
        return paths

    def _add_code(self, listing: Listing, chosen_from: set[str]) -> None:
        """Of the data folders that the user has `chosen_from`, no other large file is sent."""
        if checkout := listing.checkout:
            self.checkout = [checkout.commit, sorted(checkout.uncommitted - listing.links.keys() - {".env"})]
        # With --skip-data, the host may have a link to its own copy in the place of a data folder.
        holding_code = {folder for path in listing.files if path.endswith(CODE_SUFFIXES) for folder in parents(path)}
        data_folders = list(listing.data_folders)
        self.folders |= {path for path in listing.folders if path in holding_code or not is_under(path, data_folders)}
        self.skipped |= dict.fromkeys(listing.ignored, "ignored")
        for path in (*listing.files, *listing.stored, *listing.live):
            is_code = path in listing.files and path.endswith(CODE_SUFFIXES)
            if path not in listing.files and is_under(path, list(chosen_from)):
                self.skipped[path] = "not under `inputs`"
                self.left_out.append(path)
            elif is_code or not is_under(path, data_folders):
                self.code[path] = signature(listing.files.get(path) or os.stat(self.project / path))
        for path, target in listing.links.items():
            if not os.path.isabs(target):
                self.links[path] = target
            elif path in listing.inputs or path in listing.live:
                continue
            elif is_environment(target) and not os.path.islink(target):
                self.skipped[path] = "environments"
            elif os.path.islink(target):  # what it leads to may exist on the host
                self.links[path] = os.readlink(target)
                self.skipped |= {path: "behind a link"} if os.path.exists(target) else {}

    def _add_data(self, path: str, above: frozenset[tuple[int, int]], outputs: Collection[str] = ()) -> None:
        """Links are followed, as what they lead to is not on the host."""
        if path in outputs:
            return
        try:
            status = os.stat(self.project / path)
        except OSError:
            with suppress(OSError):
                self.links[path] = os.readlink(self.project / path)
            return
        self.links.pop(path, None)
        if stat.S_ISREG(status.st_mode) and path not in self.code:
            self.data[path] = signature(status)
            if len(self.data) > MAX_DATA_FILES:
                raise InputError(
                    f"The inputs have more than {MAX_DATA_FILES:,} files, too many to compare at each submit. "
                    "Copy them to the host once, and name their full path under `inputs`, or pass --skip-data."
                )
        elif stat.S_ISDIR(status.st_mode) and (identity := (status.st_dev, status.st_ino)) not in above:
            self.folders.add(path)
            for name in os.listdir(self.project / path):
                if not NEVER_COPIED.fullmatch(name):
                    self._add_data(f"{path}/{name}", above | {identity}, outputs)

    def git_files(self, progress: Progress) -> git_copy.Files:
        """The copy has the earlier content of each edited file, so it is not sent if one of those is withheld."""
        files = self.read_git(progress)
        if withheld := [path for path in git_copy.edited_files(files) if path in self.skipped]:
            progress.warn(f"git will not work in the job, because {withheld[0]} is edited and is not sent.")
            return {}
        return files

    def to_json(self) -> FileManifest:
        links = {path: target for path, target in self.links.items() if path not in self.folders}
        return {
            "code": self.code,
            "data": self.data,
            "links": links,
            "folders": sorted(self.folders),
            "inputs": sorted(self.inputs),
            "checkout": self.checkout,
            "git": self.git,
            "skips_data": self.skips_data,
            "data_folders": sorted(self.data_folders),
            "left_out": self.left_out,
            "dotenv": self.dotenv,
            "variables": self.variables,
        }

    def describe_skipped(self) -> str:
        by_reason: dict[str, list[str]] = {}
        for path, reason in self._not_sent().items():
            slash = "/" if os.path.isdir(self.project / path) else ""
            by_reason.setdefault(reason, []).append(path + slash)
        return "; ".join(f"{reason}: {listed(paths)}" for reason, paths in sorted(by_reason.items()))

    def _not_sent(self) -> dict[str, str]:
        return {p: reason for p, reason in sorted(self.skipped.items()) if p not in self.code and p not in self.data}


def named_inputs(experiment: Experiment, source: Source) -> set[str]:
    """Return the inputs as they are written, without the files inside a folder or the matches of a pattern."""
    return {os.path.relpath(source.folder / typed, source.project) for typed in experiment.inputs or ()}


def signature(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _data_folder_of(pattern: str, source: Source) -> Iterator[str]:
    """`data/*.csv` chooses among the files of data/, so the others must not go along as code."""
    if (base := pattern_base(pattern)) is not None:
        folder = Path(os.path.normpath(source.folder / base))
        for top in (folder, *folder.parents):
            if top.name in DATA_FOLDERS and top.parent in (source.folder, source.project) and top.is_dir():
                yield os.path.relpath(top, source.project)
