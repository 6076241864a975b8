"""The cache, in Hugging Face's own layout, so that its tools and hpckit share it.

KINDs--OWNER--NAME/blobs/HASH            a file's content
KINDs--OWNER--NAME/snapshots/COMMIT/...  links to blobs
KINDs--OWNER--NAME/hpckit/COMMIT.json    the list of the commit's files. Its time is that of the last use
KINDs--OWNER--NAME/hpckit/COMMIT.own     hpckit made the snapshot, so `gc` may remove it
KINDs--OWNER--NAME/hpckit/COMMIT.ID      a long list of files, named by ID, has been fetched completely
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hpckit.spec.config import Config
from hpckit.spec.repos import Repo
from hpckit.util.files import mark_used, short_hash, write_atomically

_CACHE_VARIABLES = (
    ("HF_HUB_CACHE", ""),
    ("HUGGINGFACE_HUB_CACHE", ""),
    ("HF_HOME", "hub"),
)  # with the cache's subfolder
_MOST_CHECKED = 200  # files of one repository, each time that it is used


class File(NamedTuple):
    path: str
    size: int
    hash: str  # SHA-256 of a large file, git's SHA-1 of a small one, or empty if it is not known


class Snapshot(NamedTuple):
    kind: str
    repo: str
    commit: str
    folder: Path
    last_used: float
    was_fetched: bool  # by hpckit


def cache_root(config: Config, own: Mapping[str, str] = {}) -> Path:
    """`own` are an experiment's variables. Without those, use the config's cache, a moved one, or hpckit's own."""
    for name, below in _CACHE_VARIABLES:
        if own.get(name):
            return Path(own[name], below)
    if config.hub_cache:
        return config.hub_cache
    for name, below in _CACHE_VARIABLES:
        if value := os.environ.get(name):
            folder = Path(os.path.expandvars(value), below).expanduser().absolute()
            # Inside a job, the variable names that job's view.
            link = folder.parent / "hpckit-cache"
            return link.readlink() if link.is_symlink() else folder
    linked = default_root().resolve()
    return linked if linked.is_dir() and not linked.is_relative_to(Path.home().resolve()) else config.storage / "hub"


def default_root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "huggingface", "hub")


def datasets_root(storage: Path, own: Mapping[str, str]) -> Path:
    """Where `datasets` keeps the tables of data sets that no experiment lists."""
    for name, below in (("HF_DATASETS_CACHE", ""), ("HF_HOME", "datasets")):
        if own.get(name):
            return Path(own[name], below)
    inherited = os.environ.get("HF_DATASETS_CACHE")
    if inherited and not Path(inherited).is_relative_to(storage / "views"):
        return Path(inherited).expanduser().absolute()
    if home := os.environ.get("HF_HOME"):
        return Path(home, "datasets").expanduser().absolute()
    return storage / "datasets"


def folder_name(kind: str, name: str) -> str:
    return f"{kind}s--{name.replace('/', '--')}"


class CachedRepo:
    """One repository's folder."""

    def __init__(self, root: Path, repo: Repo) -> None:
        self.root, self.folder = root, root / folder_name(repo.kind, repo.repo)

    def snapshot(self, commit: str) -> Path:
        return self.folder / "snapshots" / commit

    def blob(self, file: File) -> Path:
        return self.folder / "blobs" / file.hash

    def ref(self, branch: str) -> str | None:
        with suppress(OSError):
            return (self.folder / "refs" / branch).read_text().strip()
        return None

    def set_ref(self, branch: str, commit: str) -> None:
        self._write(self.folder / "refs" / branch, commit)  # with a line end, the Hub's client would not find it

    def listing(self, commit: str) -> list[File] | None:
        with suppress(OSError, ValueError, TypeError):
            return [File(*file) for file in json.loads(self.listing_file(commit).read_bytes())]
        return None

    def listing_file(self, commit: str) -> Path:
        return self.folder / "hpckit" / f"{commit}.json"

    def save_listing(self, commit: str, files: list[File]) -> None:
        self._write(self.listing_file(commit), json.dumps(files))

    def files_on_disk(self, commit: str) -> list[File]:
        """List the files of a snapshot that another tool has fetched."""
        top = self.snapshot(commit)
        return [File(str(path.relative_to(top)), path.stat().st_size, "") for path in top.rglob("*") if path.is_file()]

    def has(self, commit: str, file: File) -> bool:
        with suppress(OSError):
            return os.stat(f"{self.snapshot(commit)}/{file.path}").st_size == file.size
        return False

    def missing(self, commit: str, files: list[File]) -> list[File]:
        """Return the files that the cache lacks. If a long list was once complete, a sample shows a purge."""
        sample = files[:: len(files) // _MOST_CHECKED + 1]
        is_known = len(sample) < len(files) and self._mark(commit, short_hash(repr(files))).exists()
        if is_known and all(self.has(commit, file) for file in sample):
            return []
        return [file for file in files if not self.has(commit, file)]

    def mark_complete(self, commit: str, files: list[File]) -> None:
        if len(files) < _MOST_CHECKED:
            return
        mark = self._mark(commit, short_hash(repr(files)))
        if not mark.exists():
            self._write(mark, "")

    def _mark(self, commit: str, kind: str) -> Path:
        return self.listing_file(commit).with_suffix(f".{kind}")

    def link(self, commit: str, file: File) -> None:
        if not self.snapshot(commit).exists():
            self._write(self._mark(commit, "own"), "")
        path = self.snapshot(commit) / file.path
        self.make_folder(path.parent)
        path.unlink(missing_ok=True)
        path.symlink_to(os.path.relpath(self.blob(file), path.parent))

    def use(self, commit: str) -> None:
        mark_used(self.listing_file(commit))

    def make_folder(self, folder: Path) -> None:
        if folder == self.root:
            folder.mkdir(parents=True, exist_ok=True)
        elif not folder.is_dir():
            self.make_folder(folder.parent)
            folder.mkdir(exist_ok=True)
            self.share(folder)

    def share(self, path: Path) -> None:
        """Give the path the group and the modes of the cache's top folder, whatever this user's umask is."""
        top, own = self.root.stat(), path.stat()
        with suppress(PermissionError):
            os.chown(path, -1, top.st_gid)
        with suppress(PermissionError):
            path.chmod(own.st_mode & 0o700 | top.st_mode & (0o2077 if path.is_dir() else 0o066))

    def _write(self, path: Path, text: str) -> None:
        self.make_folder(path.parent)
        write_atomically(path, text)
        self.share(path)


def snapshots(root: Path) -> Iterator[Snapshot]:
    for folder in sorted(root.glob("*s--*/snapshots/*")):
        kind, _, name = folder.parent.parent.name.partition("s--")
        listing = folder.parent.parent / "hpckit" / f"{folder.name}.json"
        used = (listing if listing.exists() else folder).stat().st_mtime
        yield Snapshot(kind, name.replace("--", "/"), folder.name, folder, used, listing.with_suffix(".own").exists())


def blobs_of(folder: Path) -> dict[Path, int]:
    """The files that a snapshot's links lead to, with their sizes."""
    return {path.resolve(): path.stat().st_size for path in folder.rglob("*") if path.is_file()}
