"""Decides for each file in a project whether it is frozen, stored, read live or left out."""

import os
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import islice
from pathlib import Path

from hpckit.errors import InputError
from hpckit.snapshot.git import Checkout, TooManyFiles, read_checkout
from hpckit.snapshot.ignore_rules import IGNORE_ALL, GitRules, PatternRules, Rules, SyncedRules
from hpckit.snapshot.inputs import Roles, usual_data_folders
from hpckit.snapshot.walk import (
    NEVER_COPIED,
    Entry,
    is_environment,
    list_folder,
    parents,
    points_outside,
    walk,
    walk_data,
)
from hpckit.spec.dotenv import DOTENV
from hpckit.spec.project import Source, is_synced
from hpckit.spec.units import describe_bytes
from hpckit.standalone.manifest import CODE_SUFFIXES, is_under
from hpckit.util.patterns import lazy_pattern

LARGE_FILE_BYTES = 10 * 1024**2
MAX_ENTRIES = 20_000
MAX_TOTAL_BYTES = 500 * 1024**2
MAX_STORED_BYTES = 4 * 1024**3
_MAX_FROZEN_DATA_BYTES = 100 * 1024**2  # If one data folder has more, its small files are stored like large ones.
_MAX_ENTRIES_IN_AN_IGNORED_FOLDER = 100
_MAX_LEFT_OUT = 5000

SLURM_LOG = lazy_pattern(r"slurm-[0-9]+(_[0-9]+)?\.out")
# A build writes these into a package. git ignores them, but the package cannot be imported without them.
_BUILT_IN_PLACE = lazy_pattern(r".*\.(so|dylib)|_{0,2}version_{0,2}\.py|.*_pb2(_grpc)?\.py")
_EXTENSION_MODULE = lazy_pattern(r"\w+\.(cpython-[\w-]+|abi3)\.so")  # Its folder needs no __init__.py.
# An empty copy of these would mislead the tools that look for them.
_NOT_RECREATED = lazy_pattern(r"\..*|.*\.(egg|dist)-info|node_modules")


class Listing:
    """The files of a project, sorted by how a job gets them. All paths are relative to the project.

    With `follows_links`, a link to a folder outside the project counts as data. Without `lists_code`, only the paths
    in `roles` are listed.
    """

    def __init__(
        self, source: Source, roles: Roles, storage: Path, follows_links: bool = True, lists_code: bool = True
    ) -> None:
        self.root, self.roles = source.project, roles
        self.files: dict[str, os.stat_result] = {}  # to be frozen
        self.stored: dict[str, os.stat_result] = {}
        self.live: set[str] = set()  # data files and folders that do not fit into the storage budget
        self.oversized: dict[str, int] = {}  # the live files that are in no data folder, with their sizes
        self.inputs: set[str] = set()  # the links that the job may write through
        self.links: dict[str, str] = {}  # every link that the job gets, with its target
        self.folders: set[str] = set()
        self.data_folders: set[str] = set()
        self.emptied: set[str] = set()  # folders that the job gets without their contents
        self.ignored: list[str] = []  # A folder here stands for everything in it.
        self.left_out: list[str] = []  # ignored files, and with a final slash the folders that have too many to list
        self.dotenv: list[str] = []
        self.senders_variables: list[str] = []  # the names that are set on the machine that sent the project
        self.checkouts: dict[str, Checkout] = {}  # by their folders, each of which is empty or ends with a slash
        self.empty_submodules: list[str] = []
        self.sent_git: str | None = None  # the id of the copy of git's history that another machine has sent
        self.storage = os.path.realpath(storage)
        self._experiment_folder = source.subfolder
        self._follows_links = follows_links
        self._frozen_bytes = 0
        self._sent: set[str] = set()  # In a copy of another machine's project, that machine has sent these.
        self._deleted: set[str] = set()  # That machine has deleted these, but they are kept here.
        self._inner_links: dict[str, str] = {}  # the links that point into the project, with their targets
        self._usual_data = list(usual_data_folders(source))
        self._data_entries = 0  # The entries in data folders do not count towards MAX_ENTRIES.
        self._data: dict[str, os.stat_result] = {}  # files that are stored if they fit
        self._large: dict[str, os.stat_result] = {}  # large files outside the data folders
        self._scan(lists_code)

    def _scan(self, lists_code: bool) -> None:
        roles = self.roles
        rules = self._top_rules() if lists_code else PatternRules()
        self._skipped = roles.inputs | roles.outputs | self._deleted
        tops = [top for top in roles.data_folders if os.path.isdir(self.root / top)]
        self._data_walks = {top: walk_data(self.root, top, self._skips) for top in tops}
        try:
            self._walk("", list_folder(self.root) if lists_code else [], rules)
        except TooManyFiles:
            raise self._too_large_error(f"more than {MAX_ENTRIES:,} files") from None
        for top in sorted(self._data_walks):  # The walk has not reached these, as they are in an ignored folder.
            self._add_data_folder(top, IGNORE_ALL)
        self._add_roles()
        for path, target in list(self._inner_links.items()):
            is_held = target == "." or self.has(target) or target in self._data or target in self._large
            if not is_held and not self._is_output(target):
                self._add_link_target(path)
        self._store_or_link_data()
        self.left_out = [path for path in self.left_out if not self.has(path) and not self._is_output(path)]

    @property
    def checkout(self) -> Checkout | None:
        return self.checkouts.get("")

    def link_built_files(self, built: Path, prefix: str = "") -> None:
        """Gives the job the files that its environment's build has made, in place of those made by hand."""
        for entry in list_folder(built / prefix):
            path = prefix + entry.name
            # Tools write in their hidden folders, so those are real ones.
            if entry.is_dir(follow_symlinks=False) and (path in self.folders or entry.name.startswith(".")):
                if path not in self.links:
                    self.folders.add(path)
                    self.emptied.discard(path)
                    self.link_built_files(built, f"{path}/")
            elif path not in self.folders and path not in self.inputs and not self._is_output(path):
                self.files.pop(path, None)
                self.stored.pop(path, None)
                self.links[path] = entry.path
        if not prefix:
            self.left_out = [path for path in self.left_out if not self.has(path)]

    def has(self, path: str) -> bool:
        """Returns whether the job will find what the live project has at this path."""
        if path in self.files or path in self.stored or (path in self.folders and path not in self.emptied):
            return True
        return any(parent in self.links for parent in (path, *parents(path)))

    def is_uncommitted(self, path: str) -> bool:
        return not self.checkout or path in self.checkout.uncommitted

    def keep_live(self, path: str) -> None:
        self.files.pop(path, None)
        self.stored.pop(path, None)
        self.live.add(path)
        self._link_to_original(path)

    def _link_to_original(self, path: str) -> None:
        self.links[path] = str(self.root / path)

    def _is_output(self, path: str) -> bool:
        return not self.roles.outputs.isdisjoint([path, *parents(path)])

    def _skips(self, path: str, entry: Entry) -> bool:
        if path in self._skipped:
            return True
        return self.storage.endswith(entry.name) and os.path.realpath(entry) == self.storage

    def _top_rules(self) -> Rules:
        if not is_synced(self.root):
            return PatternRules()
        from hpckit.snapshot.sync_note import SyncNote

        note = SyncNote.read(self.root)
        if note.checkout:
            self.checkouts[""] = Checkout(set(), note.checkout[0], set(note.checkout[1]))
        self.sent_git = note.git
        self._sent, self._deleted = set(note.files), set(note.deleted)
        self.left_out += note.left_out
        self.dotenv += note.dotenv
        self.senders_variables = note.variables
        self.roles.data_folders |= set(note.data_folders)
        code = [path for path, sent in note.files.items() if not sent.is_data]
        return SyncedRules(GitRules("", [*code, *note.links]), note.files.keys() - code, PatternRules())

    def _walk(self, prefix: str, entries: list[Entry], rules: Rules) -> None:
        folder, names = self.root / prefix, {entry.name for entry in entries}
        included_before, ignored_before = self._count_included(), len(self.ignored)
        if ".git" in names:
            checkout = read_checkout(folder, self._folders_git_must_skip(prefix))
            rules = GitRules(prefix, checkout.paths) if checkout else PatternRules()
            if checkout:
                self.checkouts[prefix] = checkout
        elif not names and any(prefix[len(top) : -1] in found.paths for top, found in self.checkouts.items()):
            self.empty_submodules.append(prefix[:-1])  # git lists no other folder.
        rules = rules.inside(folder, prefix, ".gitignore" in names)
        is_package = "__init__.py" in names
        is_home = not prefix and self.root == Path.home().resolve()
        for entry in entries:
            path = prefix + entry.name
            if entry.name.startswith(".env") and DOTENV.fullmatch(entry.name) and os.path.isfile(entry):
                if path not in self._skipped and path not in self.dotenv:
                    self.dotenv.append(path)
            # A home's hidden files are keys, tokens and caches, not code.
            elif self._skips(path, entry) or (is_home and entry.name.startswith(".")):
                continue
            elif _is_folder(entry):
                self._add_folder(path, entry, rules)
            elif NEVER_COPIED.fullmatch(entry.name):
                continue
            elif SLURM_LOG.fullmatch(entry.name) and not self._is_committed_or_sent(path):
                self.ignored.append(path)
            elif rules.includes(path, is_folder=False) or _is_built_in_place(entry.name, is_package):
                self._add_file(path, entry)
            else:
                self.ignored.append(path)
                self._leave_out([path])
        if prefix and len(self.ignored) - ignored_before > 1 and self._count_included() == included_before:
            self.ignored[ignored_before:] = [prefix[:-1]]  # The folder's name stands for all its files.
        if self._count_entries() > MAX_ENTRIES + self._data_entries:
            raise TooManyFiles

    def _count_entries(self) -> int:
        return len(self.files) + len(self.links) + len(self.folders)

    def _count_included(self) -> int:
        return len(self.files) + len(self.links) + len(self._large) + len(self._data)

    def _folders_git_must_skip(self, prefix: str) -> list[str]:
        """Returns the folders that git must not search for untracked files, relative to its repository."""
        paths = [*self._skipped, *(folder for found in self._data_walks.values() for folder in found.too_large)]
        paths = [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]
        if len(paths) > 100:  # The length of a command line is limited.
            paths = [top.removeprefix(prefix) for top, found in self._data_walks.items() if found.too_large] + paths[
                :100
            ]
        return paths

    def _is_committed_or_sent(self, path: str) -> bool:
        """In a copy of another machine's project, that machine has decided which files belong to the project."""
        if self._sent:
            return path in self._sent
        return not self.is_uncommitted(path)

    def _add_folder(self, path: str, entry: Entry, rules: Rules) -> None:
        included = rules.includes(path, is_folder=not entry.is_symlink())
        if included and entry.is_symlink() and path not in self._data_walks and points_outside(self.root, entry):
            included = not self._is_ignored_as_a_folder(path)
        if is_environment(entry.path):
            self._link_to_original(path)  # An environment works only at its own path.
        elif f"{self._experiment_folder}/".startswith(f"{path}/") and not included:
            # The experiment's own folder is frozen even if git ignores it.
            self.folders.add(path)
            inner_rules: Rules = PatternRules() if path == self._experiment_folder else IGNORE_ALL
            self._walk(f"{path}/", list_folder(entry), inner_rules)
        elif NEVER_COPIED.fullmatch(entry.name):
            return
        elif path in self._data_walks:
            self._add_data_folder(path, rules if included else IGNORE_ALL)
        elif not included and _is_subpackage(entry):
            self._add_data_folder(path, rules)  # A pattern such as `data/` ignores this subpackage by accident.
        elif not included and _holds_only_extensions(entry):
            self.folders.add(path)
            self._walk(f"{path}/", list_folder(entry), IGNORE_ALL)
        elif not included:
            self._add_ignored_folder(path, entry.name)
        elif entry.is_symlink():
            if self._follows_links and points_outside(self.root, entry):
                self._add_data_folder(path, IGNORE_ALL)
            elif not self._keep_inner_link(path):
                self._link_to_original(path)
        elif os.access(entry, os.R_OK | os.X_OK):
            self.folders.add(path)
            self._walk(f"{path}/", list_folder(entry), rules)

    def _is_ignored_as_a_folder(self, link: str) -> bool:
        """For git, a pattern such as `checkpoints/` does not match a link, although the user wants it to."""
        rules: Rules = PatternRules()
        for prefix in ("", *(f"{folder}/" for folder in parents(link))):
            rules = rules.inside(self.root / prefix, prefix, has_gitignore=True)
        return not rules.includes(link, is_folder=True)

    def _add_ignored_folder(self, path: str, name: str) -> None:
        self.ignored.append(path)
        found = walk(self.root, [path], _MAX_ENTRIES_IN_AN_IGNORED_FOLDER, self._skips, follows=False)
        left_out = list(found.files)
        if found.too_large:
            left_out.append(f"{path}/")
        self._leave_out(left_out)
        if not _NOT_RECREATED.fullmatch(name):  # A program may write logs/x without making logs/ first.
            subfolders = [*found.folders, *found.too_large]
            self._add_empty(path, [folder for folder in subfolders if "/." not in folder.removeprefix(path)])

    def _add_empty(self, top: str, folders: list[str]) -> None:
        self.folders.update([top, *folders])
        self.emptied.update([top, *folders])

    def _leave_out(self, paths: list[str]) -> None:
        if len(self.left_out) < _MAX_LEFT_OUT:
            self.left_out += paths

    def _add_file(self, path: str, entry: Entry) -> None:
        if entry.is_symlink() and self._keep_inner_link(path):
            return
        try:
            status = entry.stat()  # This follows a link out of the project, because its target is code too.
        except OSError:
            if entry.is_symlink():  # Its target may exist on the compute nodes.
                self._link_to_original(path)
            return
        if not entry.is_file():
            return
        if status.st_size > LARGE_FILE_BYTES:
            if is_under(path, self._usual_data):
                self._data[path] = status
            else:
                self._large[path] = status
            return
        self.files[path] = status
        self._frozen_bytes += status.st_size
        if self._frozen_bytes > MAX_TOTAL_BYTES:
            raise self._too_large_error(f"more than {describe_bytes(MAX_TOTAL_BYTES)} of small files")
        if len(self.files) > MAX_ENTRIES + self._data_entries:
            raise TooManyFiles

    def _keep_inner_link(self, path: str) -> bool:
        """If the link points into the project, this makes it relative and returns True.

        The job's link then points to the job's own copy of the target.
        """
        target = Path(os.path.realpath(self.root / path))
        if target.is_relative_to(self.root):
            self.links[path] = os.path.relpath(target, (self.root / path).parent)
            self._inner_links[path] = os.path.relpath(target, self.root)
        return path in self._inner_links

    def _add_link_target(self, path: str) -> None:
        """The link is not ignored but its target is, so the job gets the target's content in place of the link."""
        if os.path.isfile(self.root / path):
            del self.links[path]
            self._data[path] = os.stat(self.root / path)
        elif os.path.isdir(self.root / path):
            del self.links[path]
            self._add_data_folder(path, IGNORE_ALL)

    def _add_data_folder(self, top: str, rules: Rules) -> None:
        found = self._data_walks.pop(top) if top in self._data_walks else walk_data(self.root, top, self._skips)
        before = self._count_entries()
        self.data_folders.add(top)
        self._make_parents(top)
        self.folders.update(found.folders)
        for path in found.too_large:
            self.keep_live(path)
        for path in found.links:
            if not self._keep_inner_link(path):
                self._link_to_original(path)
        statuses = {}
        for path, entry in found.files.items():
            with suppress(OSError):
                statuses[path] = entry.stat()
        small = {path: status for path, status in statuses.items() if status.st_size <= LARGE_FILE_BYTES}
        code = {path: status for path, status in small.items() if path.endswith(CODE_SUFFIXES)}
        frozen = code | {path: status for path, status in small.items() if rules.includes(path, is_folder=False)}
        if _total_size(frozen) > _MAX_FROZEN_DATA_BYTES:
            frozen = code if _total_size(code) <= _MAX_FROZEN_DATA_BYTES else {}
        self.files |= frozen
        self._data |= {path: status for path, status in statuses.items() if path not in frozen}
        self._data_entries += self._count_entries() - before

    def _make_parents(self, path: str) -> None:
        """Gives the job the folders above this path, even if they are ignored."""
        if path in self.emptied:
            inside = {folder for folder in self.emptied if f"{folder}/".startswith(f"{path}/")}
            self.folders -= inside
            self.emptied -= inside
        above = parents(path)
        if not self.folders.issuperset(above) or not self.emptied.isdisjoint(above):
            self.folders.update(above)
            self.emptied.difference_update(above)
            self.ignored = [f"the rest of {other}" if other in above else other for other in self.ignored]

    def _add_roles(self) -> None:
        excluded = {*self.roles.prepared, *self._deleted}  # These must not be reachable through the link to an input.
        parents_of_excluded = {folder for path in excluded for folder in parents(path)}
        for path in sorted(self.roles.inputs):
            self._add_input(path, excluded, parents_of_excluded)
        for path in sorted(self.roles.prepared):
            if self.has(path) or path in self._data or self._is_output(path):
                continue
            if path in self._large:
                self._data[path] = self._large.pop(path)
            elif os.path.isdir(self.root / path):
                self._add_data_folder(path, IGNORE_ALL)
            elif os.path.isfile(self.root / path):
                self._make_parents(path)
                self._data[path] = os.stat(self.root / path)
        for path in sorted(self.roles.outputs):
            if not any(parent in self.links for parent in parents(path)) and os.path.isdir((self.root / path).parent):
                self.folders.update(parents(path))
                if os.path.isdir(self.root / path) and path not in self.folders:
                    self._add_empty(path, [])

    def _add_input(self, path: str, excluded: set[str], parents_of_excluded: set[str]) -> None:
        if path in excluded or any(parent in self.links for parent in parents(path)):
            return
        self._make_parents(path)
        if path in parents_of_excluded and os.path.isdir(self.root / path):
            self.folders.add(path)
            for entry in list_folder(self.root / path):
                if not NEVER_COPIED.fullmatch(entry.name):
                    self._add_input(f"{path}/{entry.name}", excluded, parents_of_excluded)
        elif path not in self.folders:
            self.inputs.add(path)
            self._link_to_original(path)

    def _store_or_link_data(self) -> None:
        """Stores what fits into the budget. A folder's large files stay together, as half a data set is useless."""
        groups: dict[tuple[str, bool], dict[str, os.stat_result]] = defaultdict(dict)
        for path, status in self._data.items():
            groups[os.path.dirname(path), status.st_size > LARGE_FILE_BYTES][path] = status
        singles = [{path: status} for path, status in self._large.items()]
        budget = MAX_STORED_BYTES
        for group in (*sorted(singles, key=_total_size), *sorted(groups.values(), key=_total_size)):
            if _total_size(group) <= budget:
                budget -= _total_size(group)
                self.stored |= group
                continue
            for path, status in group.items():
                self.keep_live(path)
                if path in self._large:
                    self.oversized[path] = status.st_size

    def _too_large_error(self, amount: str) -> InputError:
        by_top = Counter(path.partition("/")[0] for path in (*self.files, *self.folders) if "/" in path)
        most = f", most of them in {by_top.most_common(1)[0][0]}/" if by_top else ""
        return InputError(
            f"{self.root} is too large to freeze: it has {amount}{most}.\n"
            "Submit from a folder that holds just the project, list data under `inputs`, "
            "or add what jobs do not need to .gitignore."
        )


def _total_size(files: dict[str, os.stat_result]) -> int:
    return sum(status.st_size for status in files.values())


def _is_built_in_place(name: str, is_in_a_package: bool) -> bool:
    return bool((_BUILT_IN_PLACE if is_in_a_package else _EXTENSION_MODULE).fullmatch(name))


def _holds_only_extensions(folder: Entry) -> bool:
    """git lists no file of such a package, so it looks like an ignored folder."""
    if not folder.name.isidentifier():
        return False
    with suppress(OSError), os.scandir(folder) as entries:
        names = [entry.name for entry in islice(entries, 20) if not NEVER_COPIED.fullmatch(entry.name)]
        return bool(names) and all(map(_EXTENSION_MODULE.fullmatch, names))
    return False


def _is_subpackage(folder: Entry) -> bool:
    return os.path.exists(f"{folder.path}/__init__.py") and os.path.exists(f"{folder.path}/../__init__.py")


def _is_folder(entry: Entry) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # The link loops, or points to a folder that the user may not read.
        return False
