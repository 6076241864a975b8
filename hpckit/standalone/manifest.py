"""A run's manifest lists every file that the job may read from the project, and how the job gets that file.

Jobs import this file as _hpckit_manifest, in a Python that may be 3.6 and has no hpckit.
"""

import json
import os
import stat
import time
import zlib

TYPE_CHECKING = False  # Importing typing would slow down every Python that a job starts.
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence
    from typing import Any

    from hpckit.standalone.packages import PackageRecord

FORMAT = 1
MANIFEST_NAME = "hpckit-manifest.json.gz"
CHANGED_NAME = "hpckit-changed"  # lists the files of the manifest that the job has changed or removed
MISSED_NAME = "hpckit-missed"  # lists the left-out files that the program looked for
PROGRESS_NAME = "hpckit-progress"  # the monitor's notes on a run, as JSON
STACKS_NAME = "hpckit-stacks-{attempt}.txt"
AFTER_NAME = "hpckit-after.json"  # lists the runs that the job has waited for
CODE_SUFFIXES = (".py", ".sh", ".bash", ".yaml", ".yml")
MAX_COPIED_BYTES = 256 * 1024**2
DOTENV_VARIABLE = "HPCKIT_RUN_DOTENV"
_BLOCK_BYTES = 1024**2
_HASH_LENGTH = 24  # hexadecimal digits
_GZIP = 31  # zlib's code for that format
_FICLONE = 0x40049409  # Linux's request for a reflink


class Manifest:
    """The attributes, except `storage`, are stored under their own names, so renaming one changes the format.

    Paths are relative to the project. A `key` is the hash of a file's content, a hyphen, and its mode in octal.
    """

    def __init__(self, storage: str, project: str, snapshot: str = "") -> None:
        self.storage = storage
        self.project = project
        self.snapshot = snapshot
        self.frozen: dict[str, list[Any]] = {}  # the key and size of each file in the snapshot
        self.stored: dict[str, list[Any]] = {}  # the key, size and mtime of each file under storage/data
        self.live: dict[str, list[Any]] = {}  # the size, mtime and hash or None of each file that is not copied
        self.folders: list[str] = []
        self.omitted_folders: list[str] = []  # ignored folders, which are made only when a Python writes there
        self.links: dict[str, str] = {}
        self.inputs: list[str] = []  # The user has named these, so the job may write to them.
        self.writable: list[str] = []  # An Executor's caller has named these folders for the job to write to.
        self.live_links: list[str] = []  # links to data that is not stored, which the job must not write to
        self.partly_watched: list[str] = []  # live folders and inputs that have more files than `live` lists
        self.watched_since = 0.0  # when the files in `live` were listed
        self.data_folders: list[str] = []
        self.left_out: list[str] = []  # ignored files
        self.dotenv: dict[str, dict[str, str]] = {}  # for each .env file, a checksum of each entry
        self.git = ""  # the folder under storage/git that the job's repositories are made from
        self.git_folders: list[str] = []  # each `.git` that the job gets
        self.git_ignored: list[str] = []  # paths that the job has, and that its git must not list as untracked
        self.variable_names: list[str] = []  # the environment variables that the code may read
        self.prepare_variables: list[str] = []
        self.takes_outputs = False  # of the runs that it waits for
        self.expected: list[str] = []  # ignored files that the program reads, which those runs must supply
        self.ancestors: list[str] = []  # the runs that it waits for, and all the runs that they waited for
        self.packages: list[PackageRecord] = []  # for a rerun, the packages that the original run recorded
        self.refreshed = 0.0  # when the files on storage were last touched, to protect them from a purge
        self.copy_time = 0  # The job's copies get this mtime, so another one shows that the job has written the file.
        self.drops_pythonpath = False
        self.startup_links: list[str] = []  # links to hpckit's sitecustomize.py, for a PYTHONPATH that was replaced
        self.may_see_warning = True  # False if nothing in the code looks for the stop file
        self.is_checked = True  # False under --no-check

    @classmethod
    def load(cls, path: str) -> "Manifest":
        """Raises OSError if the file is missing, and ValueError if it is damaged or from a later release."""
        stored = read_compressed(path)
        if stored.pop("format", None) != FORMAT:
            raise ValueError("the manifest has another format")
        storage = os.path.dirname(os.path.dirname(os.path.dirname(path)))
        manifest = cls(storage, stored["project"])
        vars(manifest).update(stored)
        return manifest

    def to_bytes(self) -> bytes:
        stored = {name: value for name, value in vars(self).items() if name != "storage"}
        return compressed(dict(stored, format=FORMAT))

    def entry(self, path: str) -> "list[Any] | None":
        return self.frozen.get(path) or self.stored.get(path)

    def source(self, path: str) -> str:
        """Returns the path of a frozen or stored file on storage."""
        if path in self.frozen:
            return f"{self.storage}/code/{self.snapshot}/{path}"
        return f"{self.storage}/data/{self.stored[path][0]}"

    def has_content(self, path: str, file: str) -> bool:
        """Returns whether `file` has the content that the manifest lists for a frozen or stored path."""
        key = (self.frozen.get(path) or self.stored[path])[0]
        try:
            return file_hash(file) == hash_in(key)
        except OSError:
            return False

    def time_of_copy(self, path: str) -> int:
        """Returns the mtime that the job's copy gets, or 0. Code gets none, because only an edit makes it an output."""
        return 0 if path.endswith(CODE_SUFFIXES) else self.copy_time

    def is_untouched_copy(self, path: str, file: str) -> bool:
        """Data that the job has written again is its output, even with the same bytes."""
        if self.time_of_copy(path) and int(os.stat(file).st_mtime) != self.copy_time:
            return False
        return self.has_content(path, file)

    def is_stored_whole(self, path: str) -> bool:
        """A stored file may be large, so it is read only if its time has changed."""
        _, size, modified = self.stored[path]
        try:
            status = os.stat(self.source(path))
        except OSError:
            return False
        if status.st_size != size:
            return False
        return status.st_mtime_ns == modified or self.has_content(path, self.source(path))

    def live_changes(self, periods: "Sequence[tuple[float, float]]" = (), with_inputs: bool = True) -> "list[str]":
        """Describes each live file that has changed or is gone, as in `data/x has changed`.

        A change to one of `inputs` is accepted if it was made during one of the `periods`.
        """
        changes = []
        for path, state in sorted(self.live.items()):
            is_input = is_under(path, self.inputs)
            file = os.path.join(self.project, path)
            if (is_input and not with_inputs) or matches_state(file, state):
                continue
            if is_input and has_changed_during(file, periods):
                continue
            changes.append(f"{path} has changed" if os.path.exists(file) else f"{path} is gone")
        return changes

    def accepted_periods(self, run_folder: str, with_last_attempt: bool) -> "list[tuple[float, float]]":
        """Returns the times in which `inputs` may change: while the run, or a run that it waited for, was running."""
        periods = running_periods(run_folder)
        if not with_last_attempt:
            del periods[-1:]
        for run_id in self.ancestors:
            periods += running_periods(f"{self.storage}/runs/{run_id}")
        return periods

    def outputs(self, run_folder: str) -> "Iterator[str]":
        """Yields the paths that are new or changed in a job's working folder.

        A new folder is yielded as one path. So is a folder that cannot be read, because it may hold anything.
        """
        changed, folders = read_changed(run_folder), {*self.folders, *self.omitted_folders}
        tree = f"{run_folder}/work"

        def walk(prefix: str) -> "Iterator[str]":
            try:
                with os.scandir(f"{tree}/{prefix}") as listing:
                    entries = sorted(listing, key=lambda entry: entry.name)
            except FileNotFoundError:
                return
            except OSError:
                yield prefix.rstrip("/")
                return
            for entry in entries:
                path = prefix + entry.name
                if path in folders and entry.is_dir(follow_symlinks=False):
                    yield from walk(f"{path}/")
                elif entry.name == "__pycache__" or path in self.git_folders or path in self.startup_links:
                    continue
                elif not self.is_as_submitted(path, entry.path, changed):
                    yield path

        return walk("")

    def is_as_submitted(self, path: str, file: str, changed: "set[str] | None" = None) -> bool:
        """Returns whether a job's file or link is unchanged. `changed` is the result of `read_changed`."""
        entry = self.entry(path)
        if entry and changed is not None:
            return path not in changed
        try:
            if path in self.links:
                return os.readlink(file) == self.links[path]
            if path in self.dotenv:
                return os.path.islink(file)
            if not entry:
                return False
            status = os.lstat(file)
            if stat.S_ISLNK(status.st_mode):
                return os.readlink(file) == self.source(path)
        except OSError:
            return False
        if not stat.S_ISREG(status.st_mode) or status.st_size != entry[1]:
            return False
        return is_same_file(file, self.source(path)) or self.has_content(path, file)


class CopyBudget:
    """A job gets copies of files up to a total size, and read-only links to the rest."""

    def __init__(self) -> None:
        self._left = MAX_COPIED_BYTES

    def allows(self, size: int) -> bool:
        self._left -= size
        return self._left >= 0 or os.geteuid() == 0  # root can write to a read-only file, so it must get copies.


def compressed(value: "Any") -> bytes:
    compressor = zlib.compressobj(1, wbits=_GZIP)
    return compressor.compress(json.dumps(value, separators=(",", ":")).encode()) + compressor.flush()


def read_compressed(path: str) -> "Any":
    with open(path, "rb") as file:
        try:
            return json.loads(zlib.decompress(file.read(), _GZIP))
        except zlib.error as error:
            raise ValueError(str(error)) from None


def read_changed(run_folder: str) -> "set[str] | None":
    """Returns None while the job runs, and if the job was killed before it could write the list."""
    try:
        with open(f"{run_folder}/{CHANGED_NAME}") as file:
            return set(json.load(file))
    except (OSError, ValueError):
        return None


def make_key(content_hash: str, mode: int) -> str:
    """A copy on storage is read-only, and no more readable than its original."""
    return f"{content_hash}-{mode & 0o555 | 0o400:o}"


def hash_in(key: str) -> str:
    return key.partition("-")[0]


def mode_in(key: str) -> int:
    return int(key.partition("-")[2], 8)


def bytes_hash(data: bytes) -> str:
    import hashlib

    return hashlib.sha256(data).hexdigest()[:_HASH_LENGTH]


def file_hash(file: str, on_block: "Callable[[bytes], object] | None" = None) -> str:
    """Returns the short form of the SHA-256, which keys and manifests use."""
    return file_sha256(file, on_block)[:_HASH_LENGTH]


def file_sha256(file: "str | os.PathLike[str]", on_block: "Callable[[bytes], object] | None" = None) -> str:
    """This makes only one system call with the path, because such calls are slow on shared storage."""
    import hashlib

    digest = hashlib.sha256()
    descriptor = os.open(file, os.O_RDONLY | os.O_NONBLOCK)
    try:
        for block in iter(lambda: os.read(descriptor, _BLOCK_BYTES), b""):
            digest.update(block)
            if on_block:
                on_block(block)
    finally:
        os.close(descriptor)
    return digest.hexdigest()


def copy_and_hash(
    source: str, target: str, mode: int, on_bytes: "Callable[[int], object] | None" = None, modified: int = 0
) -> str:
    """Copies a file to a new path, and returns the hash of the bytes that were written. `modified` sets its mtime."""
    descriptor = os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)

    def write(block: bytes) -> None:
        rest = memoryview(block)
        while rest:
            rest = rest[os.write(descriptor, rest) :]
        if on_bytes:
            on_bytes(len(block))

    try:
        content_hash = file_hash(source, write)
        if modified:
            os.utime(descriptor, (time.time(), modified))
        return content_hash
    finally:
        os.close(descriptor)


def reflink(source: str, target: str, mode: int) -> bool:
    """Makes a copy that takes no disk space. Returns False if the filesystem cannot do that."""
    import fcntl

    with open(source, "rb") as original:
        descriptor = os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        try:
            fcntl.ioctl(descriptor, _FICLONE, original.fileno())
        except OSError:
            os.unlink(target)
            return False
        finally:
            os.close(descriptor)
    return True


def link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # Some filesystems have no hard links, and all limit their number.
        os.symlink(source, target)


def matches_state(file: str, state: "Sequence[Any]") -> bool:
    """If the state has a hash, the time is ignored, so touching the file does not count as a change."""
    size, modified, content_hash = state
    try:
        status = os.stat(file)
        if status.st_size != size:
            return False
        if content_hash:
            return bool(file_hash(file) == content_hash)
        return bool(status.st_mtime_ns == modified)
    except OSError:
        return False


def is_same_file(first: str, second: str) -> bool:
    try:
        return os.path.samefile(first, second)
    except OSError:
        return False


def is_under(path: str, tops: "Sequence[str]") -> bool:
    return any(path == top or path.startswith(top + "/") for top in tops)


def sorted_entries(folder: str) -> "list[os.DirEntry[str]]":
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=lambda entry: entry.name)
    except OSError:
        return []


def running_periods(run_folder: str) -> "list[tuple[float, float]]":
    """Returns the start and end time of each attempt of a run. The end is infinite if there is none yet."""
    try:
        with open(f"{run_folder}/hpckit-events", errors="replace") as file:
            lines = [line.split() for line in file]
            last_write = os.fstat(file.fileno()).st_mtime
    except OSError:
        return []
    periods: list[tuple[float, float]] = []
    for words in lines:
        if len(words) < 2 or not words[0].isdecimal():
            continue
        moment, is_task = int(words[0]), words[-1].startswith("task=")
        if words[1] == "start" and not (periods and is_task):
            if periods:
                periods[-1] = (periods[-1][0], min(periods[-1][1], moment))
            periods.append((moment, float("inf")))
        elif words[1] in ("exit", "end") and periods:
            periods[-1] = (periods[-1][0], min(moment + 1, last_write))  # An event's time is rounded down.
    return periods


def has_changed_during(file: str, periods: "Sequence[tuple[float, float]]") -> bool:
    """For a file that is gone, this goes by the ctime of the nearest folder above it."""
    while not os.path.exists(file):
        file = os.path.dirname(file)
    changed = os.stat(file).st_ctime
    return any(start <= changed <= end for start, end in periods)
