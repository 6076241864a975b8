"""Deciding, for each thing in a project, whether a job gets a frozen copy, a link to the live one, or nothing."""

import functools
import os
from collections import Counter, deque
from collections.abc import Collection
from contextlib import suppress
from itertools import islice
from pathlib import Path

from hpckit.errors import InputError
from hpckit.patterns import lazy_pattern
from hpckit.spec.project import Source, is_synced
from hpckit.spec.units import describe_bytes
from hpckit.staging.git import Checkout, TooManyFiles, read_checkout
from hpckit.staging.mentions import SOURCE_SUFFIXES, is_imported, source_text
from hpckit.staging.rules import GitRules, PatternRules, Rules, SyncedRules

DEFAULT_INPUTS = ("data", "datasets")
CHECKPOINTS = (".pt", ".pth", ".ckpt", ".safetensors", ".gguf", ".h5", ".onnx", ".msgpack", ".distcp")
LARGE_FILE_BYTES = 10 * 1024**2
MAX_ENTRIES = 20_000
MAX_TOTAL_BYTES = 500 * 1024**2
_ENTRIES_SEARCHED_FOR_CODE = 2_000  # in each input
_ENTRIES_SEARCHED_FOR_FOLDERS = 30  # in each ignored folder

NEVER = lazy_pattern(
    r"\.(git|hg|svn|hpckit(-partial)?|ipynb_checkpoints|tox|DS_Store)|__pycache__|\.(mypy|ruff|pytest)_cache"
    r"|\.env(rc)?|\.env\.(?!example|sample|template).*"
)
SLURM_LOG = lazy_pattern(r"slurm-[0-9]+(_[0-9]+)?\.out")
# Built into a package and ignored by git, yet the package cannot be imported without them.
_BUILT_IN_PLACE = lazy_pattern(r".*\.(so|dylib)|_{0,2}version_{0,2}\.py|.*_pb2(_grpc)?\.py")
# An empty copy of these would mislead the tools that look for them.
_NOT_RECREATED = lazy_pattern(r"\..*|.*\.(egg|dist)-info|node_modules")
# Inside an ignored folder, these are an earlier run's. An empty one could be taken for a checkpoint to resume from.
_OF_ONE_RUN = lazy_pattern(r"^[._]|[0-9]|best|last|latest|final|-info$")

Entry = os.DirEntry[str]


class Listing:
    """Paths are relative to the project."""

    def __init__(self, source: Source, inputs: Collection[str], storage: Path) -> None:
        self.root = source.project
        self.files: dict[str, os.stat_result] = {}
        self.links: dict[str, str] = {}
        self.folders: set[str] = set()
        self.emptied: set[str] = set()  # folders that the job gets without their contents
        self.ignored: list[str] = []
        self.large: dict[str, os.stat_result] = {}
        self.live_links: list[str] = []  # the user's own links to things that are not frozen
        self.live_code: list[str] = []  # scripts and configs that are under an input
        self.checkout: Checkout | None = None
        self.inputs, self._start, self._storage = set(inputs), source.subfolder, os.path.realpath(storage)
        self._bytes, self._sent = 0, set[str]()
        self._inner_links: dict[str, str] = {}
        try:
            self._walk("", _entries(self.root), self._first_rules())
        except TooManyFiles:
            raise self._too_large(f"more than {MAX_ENTRIES:,} files") from None
        for path in sorted(self.inputs):
            self._add_input(path)
        for path, target in self._inner_links.items():
            if target != "." and not self.has(target):
                self._keep_live(path)

    def has(self, path: str) -> bool:
        """Whether the job will find what the live project has at this path."""
        if path in self.files or (path in self.folders and path not in self.emptied):
            return True
        return any(parent in self.links for parent in (path, *_parents(path)))

    @functools.cached_property
    def source_text(self) -> str:
        """Read only when a rare case calls for it."""
        return source_text(self.root, self.files)

    def link(self, path: str) -> None:
        self.files.pop(path, None)
        self.links[path] = str(self.root / path)

    def _first_rules(self) -> Rules:
        if not is_synced(self.root):
            return PatternRules()
        from hpckit.staging.synced import Synced

        synced = Synced.read(self.root)
        if synced.checkout:
            self.checkout = Checkout(set(), synced.checkout[0], set(synced.checkout[1]))
        self._sent = set(synced.files)
        code = [path for path, sent in synced.files.items() if not sent.is_data]
        return SyncedRules(GitRules("", [*code, *synced.links]), synced.files.keys() - code, PatternRules())

    def _walk(self, prefix: str, entries: list[Entry], rules: Rules) -> None:
        folder, names = self.root / prefix, {entry.name for entry in entries}
        taken, ignored = len(self.files) + len(self.links), len(self.ignored)
        if ".git" in names:
            inputs = [
                p.removeprefix(prefix) for p in self.inputs if p.startswith(prefix) and os.path.isdir(self.root / p)
            ]
            checkout = read_checkout(folder, inputs)
            rules = GitRules(prefix, checkout.paths) if checkout else PatternRules()
            self.checkout = self.checkout if prefix else checkout
        rules = rules.inside(folder, prefix, ".gitignore" in names)
        is_home = not prefix and self.root == Path.home().resolve()
        for entry in entries:
            path = prefix + entry.name
            # A home's hidden files are keys, tokens and caches, not code.
            if path in self.inputs or entry.path == self._storage or (is_home and entry.name.startswith(".")):
                continue
            if _is_folder(entry):
                self._add_folder(path, entry, rules)
            elif NEVER.fullmatch(entry.name):
                continue
            elif SLURM_LOG.fullmatch(entry.name) and not self._is_wanted(path):
                self.ignored.append(path)
            elif rules.includes(path, False) or ("__init__.py" in names and _BUILT_IN_PLACE.fullmatch(entry.name)):
                self._add_file(path, entry)
            else:
                self.ignored.append(path)
        if prefix and self.ignored[ignored + 1 :] and taken == len(self.files) + len(self.links):
            self.ignored[ignored:] = [prefix[:-1]]  # one name for all, as for pulled results
        if len(self.files) + len(self.links) + len(self.folders) > MAX_ENTRIES:
            raise TooManyFiles

    def _is_wanted(self, path: str) -> bool:
        """Whether it was committed, or sent here by a machine that has judged that."""
        return path in self._sent or bool(not self._sent and self.checkout and path not in self.checkout.uncommitted)

    def _add_folder(self, path: str, entry: Entry, rules: Rules) -> None:
        included = rules.includes(path, not entry.is_symlink())
        if os.path.exists(f"{entry.path}/pyvenv.cfg") or os.path.exists(f"{entry.path}/conda-meta"):
            self.link(path)  # an environment works only at its own path
        elif f"{self._start}/".startswith(f"{path}/") and not included:
            # The experiment's own folder is frozen even if git ignores it.
            self.folders.add(path)
            self._walk(f"{path}/", _entries(entry), PatternRules() if path == self._start else GitRules("", ()))
        elif NEVER.fullmatch(entry.name):
            return
        elif not included and all(os.path.exists(f"{entry.path}/{up}__init__.py") for up in ("", "../")):
            self.inputs.add(path)  # a subpackage that a pattern such as `data/` ignores by accident
        elif not included:
            self.ignored.append(path)
            if not _NOT_RECREATED.fullmatch(entry.name):  # a program may write logs/x and never make logs/
                self._add_empty(path, depth=2)
        elif entry.is_symlink():
            if not self._keep_inner_link(path, entry):
                self._keep_live(path)
        elif os.access(entry, os.R_OK | os.X_OK):
            self.folders.add(path)
            self._walk(f"{path}/", _entries(entry), rules)

    def _add_empty(self, path: str, depth: int) -> None:
        self.folders.add(path)
        self.emptied.add(path)
        with suppress(OSError):
            for entry in _entries(self.root / path, _ENTRIES_SEARCHED_FOR_FOLDERS) if depth else ():
                if entry.is_dir(follow_symlinks=False) and not _OF_ONE_RUN.search(entry.name):
                    self._add_empty(f"{path}/{entry.name}", depth - 1)

    def _add_file(self, path: str, entry: Entry) -> None:
        if entry.is_symlink() and self._keep_inner_link(path, entry):
            return
        try:
            status = entry.stat()  # through a link that leaves the project: that file is code too
        except OSError:
            if entry.is_symlink():  # its target may exist on the compute nodes
                self.link(path)
            return
        if not entry.is_file():
            return
        if status.st_size > LARGE_FILE_BYTES:
            self.large[path] = status
            self.link(path)
            return
        self.files[path] = status
        self._bytes += status.st_size
        if self._bytes > MAX_TOTAL_BYTES:
            raise self._too_large(f"more than {describe_bytes(MAX_TOTAL_BYTES)} of small files")
        if len(self.files) > MAX_ENTRIES:
            raise TooManyFiles

    def _keep_inner_link(self, path: str, entry: Entry) -> bool:
        """A link within the project is made relative, so that it leads to the frozen copy."""
        target = Path(os.path.realpath(entry))
        if target.is_relative_to(self.root):
            self.links[path] = os.path.relpath(target, os.path.dirname(entry))
            self._inner_links[path] = os.path.relpath(target, self.root)
        return path in self._inner_links

    def _keep_live(self, path: str) -> None:
        self.link(path)
        self.live_links.append(path)

    def _add_input(self, path: str) -> None:
        """Link an input. `data/` and `datasets/` are often Python packages too, and that part is frozen."""
        if path in self.emptied:  # it lies in an ignored folder
            inside = {folder for folder in self.emptied if f"{folder}/".startswith(f"{path}/")}
            self.folders, self.emptied = self.folders - inside, self.emptied - inside
        if self.has(path):
            return
        self.folders.update(_parents(path))
        self.emptied.difference_update(_parents(path))
        self.ignored = [f"the rest of {other}" if path.startswith(f"{other}/") else other for other in self.ignored]
        code, listed = _search_for_code(self.root, path)
        package = os.path.basename(path)
        if code and not (f"{path}/__init__.py" in code or self._imports(package, code)):
            self.live_code += sorted(code)
            code = set()
        holding_code = {parent for file in code for parent in _parents(file) if parent in listed}
        self.folders |= holding_code
        if not code:
            self.link(path)
        for folder in holding_code:
            for entry in listed[folder]:
                if (child := f"{folder}/{entry.name}") in code:
                    self._add_file(child, entry)
                elif child not in holding_code and not NEVER.fullmatch(entry.name):
                    self.link(child)

    def _imports(self, package: str, code: set[str]) -> bool:
        return any(file.endswith(".py") for file in code) and is_imported(package, self.source_text)

    def _too_large(self, amount: str) -> InputError:
        by_top = Counter(path.partition("/")[0] for path in (*self.files, *self.folders) if "/" in path)
        most = f", most of them in {by_top.most_common(1)[0][0]}/" if by_top else ""
        return InputError(
            f"{self.root} is too large to freeze: it has {amount}{most}.\n"
            "Submit from a folder that holds just the project, list data under `inputs`, "
            "or add what jobs do not need to .gitignore."
        )


def _search_for_code(root: Path, top: str) -> tuple[set[str], dict[str, list[Entry]]]:
    """Code and config near the top of an input, and the folders that were listed whole. A data set is never walked."""
    code: set[str] = set()
    listed: dict[str, list[Entry]] = {}
    queue = deque([top] if os.path.isdir(root / top) and not os.path.islink(root / top) else [])
    budget = _ENTRIES_SEARCHED_FOR_CODE
    while queue and budget > 0:
        folder = queue.popleft()
        try:
            entries = _entries(root / folder, _ENTRIES_SEARCHED_FOR_CODE + 1)
        except OSError:
            continue
        budget -= len(entries) + 1
        if len(entries) <= _ENTRIES_SEARCHED_FOR_CODE:
            listed[folder] = sorted(entries, key=lambda entry: entry.name)
            for entry in listed[folder]:
                if entry.is_dir(follow_symlinks=False) and not NEVER.fullmatch(entry.name):
                    queue.append(f"{folder}/{entry.name}")
                elif entry.name.endswith(SOURCE_SUFFIXES):
                    code.add(f"{folder}/{entry.name}")
    return code, listed


def _entries(folder: Path | Entry, most: int | None = None) -> list[Entry]:
    with os.scandir(folder) as entries:
        return list(islice(entries, most))


def _is_folder(entry: Entry) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link that loops, or that leads where the user may not look
        return False


def _parents(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[:end]) for end in range(1, len(parts))]
