"""An audit hook that keeps a job's Python to the files in its manifest. For `prepare`, it records what is read.

Jobs import this file as _hpckit_audit_hook, in a Python that may be 3.6 and has no hpckit. Audit hooks need 3.8.
"""

import errno
import json
import os
import stat
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

    from hpckit.standalone import manifest as files
else:
    import _hpckit_manifest as files

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR
# For each event that changes a folder: the positions of its paths, and of a descriptor that they may be relative to.
FOLDER_CHANGES = {
    "os.mkdir": ((0,), 2),
    "os.remove": ((0,), 1),
    "os.rename": ((0, 1), 2),
    "os.rmdir": ((0,), 1),
    "shutil.rmtree": ((0,), 1),
}
_EVENTS_THAT_NEED_A_FOLDER = ("open", "os.listdir", "os.mkdir", "os.rename", "sqlite3.connect")
_LINKED_DATA = "This data is too large to store, so the job has a link to your project"
_SUBMIT_AGAIN = "Submit again to use the files as they are now, or rerun with --no-check."
_ENV_RECORD = f"{sys.prefix}.files"  # environments/edits.py writes it for an env that hpckit has built.
_HERE = os.path.dirname(__file__)
_STDLIB = os.path.dirname(os.__file__)


class AuditHook:
    def __init__(self, manifest: "files.Manifest", run_folder: str, import_paths: "list[str]") -> None:
        self.manifest = manifest
        self.run_folder = run_folder
        # Both lists have two spellings of one folder, because a program may or may not resolve links.
        self.trees = [f"{run_folder}/work/", f"{os.path.realpath(run_folder)}/work/"]
        home = os.path.expanduser("~")
        self.projects = [f"{manifest.project}/", f"{manifest.project}/".replace(os.path.realpath(home), home, 1)]
        self.live_links = set(manifest.live_links)
        self.left_out = set(manifest.left_out)
        self.omitted_folders = set(manifest.omitted_folders)
        self.is_home = manifest.project == os.path.realpath(home)  # The project then holds many unrelated files.
        installed = [sys.prefix, sys.base_prefix, manifest.storage, os.path.realpath(manifest.storage)]
        # These are the editable installs and the entries of PYTHONPATH that are not frozen.
        self.live_code = [
            os.path.dirname(path) if path.endswith("/__init__.py") else path
            for path in import_paths
            if "-packages" not in path and not files.is_under(path, installed)
        ]
        self.built_env = _BuiltEnv() if os.path.exists(_ENV_RECORD) else None
        self.missed: set[str] = set()
        self.verified: set[str] = set()  # live files that still have the submitted bytes
        self.handlers: dict[str, Callable[[str, tuple[Any, ...]], None]] = {
            "open": self._on_open,
            "os.chdir": lambda event, arguments: self._refuse_live_folder(arguments[0]),
            "subprocess.Popen": _keep_on_pythonpath,
            "os.walk": self._on_walk,
            "pathlib.Path.glob": self._on_walk,
            "pathlib.Path.rglob": self._on_walk,
        }
        self.handlers.update(dict.fromkeys(FOLDER_CHANGES, self._on_folder_change))

    def start(self) -> None:
        if self.omitted_folders:
            add_hook(dict.fromkeys(_EVENTS_THAT_NEED_A_FOLDER, self._make_omitted_folder))
        if not self.manifest.is_checked:
            return
        self._refuse_live_folder(".")
        if self.left_out:
            os.stat = _WatchedStat(lambda file: self._note_if_missed(relative(file, self.trees)))
        add_hook(self.handlers)

    def _make_omitted_folder(self, event: str, arguments: "tuple[Any, ...]") -> None:
        if event == "open" and not arguments[2] & WRITE_FLAGS:
            return
        path = relative(arguments[1 if event == "os.rename" else 0], self.trees)
        folder = path if event == "os.listdir" else os.path.dirname(path or "")
        if folder and folder in self.omitted_folders:
            os.makedirs(self.trees[0] + folder, exist_ok=True)

    def _on_open(self, event: str, arguments: "tuple[Any, ...]") -> None:
        file, _, flags = arguments
        is_write = bool(flags & WRITE_FLAGS)
        path = relative(file, self.trees)
        if self.manifest.partly_watched and not is_write:
            self._refuse_newer_file(file, path or relative(file, self.projects))
        if path is None and self.live_code and isinstance(file, str):
            self._refuse_edited_module(source_of(file))
        if path is None and self.built_env and not is_write:
            self.built_env.refuse_edited_file(file)
        if path is None:
            self._on_open_outside(file, is_write)
        elif is_write:
            self._before_write(path, bool(flags & os.O_TRUNC))
        else:
            self._note_if_missed(path)

    def _refuse_newer_file(self, file: "Any", in_project: "str | None") -> None:
        """A folder may have too many files for the manifest to list. The others are checked by their time when read."""
        manifest = self.manifest
        path = in_project or f"/{relative(file, ['/'])}"
        if path in manifest.live or not files.is_under(path, manifest.partly_watched):
            return
        if not self._was_written_since_the_submit(file):
            return
        if files.is_under(path, manifest.inputs):
            may_be_new = os.stat(os.path.dirname(os.path.abspath(file))).st_mtime > manifest.watched_since
            if may_be_new or files.has_changed_during(file, manifest.accepted_periods(self.run_folder, True)):
                return
        _stop(f"it read {path}, which was written after the run was submitted", _SUBMIT_AGAIN)

    def _refuse_edited_module(self, file: str) -> None:
        """An edit while the job runs is accepted, because the job's own `setup` may have made it."""
        if not file.endswith(".py") or "-packages/" in file:
            return
        if not (files.is_under(file, self.live_code) or file[: -len(".py")] in self.live_code):
            return
        if self.manifest.entry(relative(file, self.projects) or "") or not self._was_written_since_the_submit(file):
            return
        if not files.has_changed_during(file, self.manifest.accepted_periods(self.run_folder, True)):
            _stop(f"it imported {file}, which is not frozen and was written after the run was submitted", _SUBMIT_AGAIN)

    def _was_written_since_the_submit(self, file: "Any") -> bool:
        try:
            status = os.stat(file)
        except OSError:
            return False
        # A file from an archive may have an mtime in the future, and chmod changes the ctime.
        written = min(status.st_mtime, status.st_ctime)
        return stat.S_ISREG(status.st_mode) and 0 < self.manifest.watched_since < written

    def _on_open_outside(self, file: "Any", is_write: bool) -> None:
        """Checks a file that is outside the job's working folder."""
        path = relative(file, self.projects)
        if path is None:
            return
        if is_write and (self.manifest.entry(path) or self._is_live(path)):
            _deny(file, "This file is in the live project")
        if self._is_unrecorded(path) and (is_write or os.path.isfile(file)):
            self._stop_in_the_project("write" if is_write else "read", path)
        if not is_write:
            self._verify(source_of(path))

    def _is_unrecorded(self, path: str) -> bool:
        """Returns whether this is a path in the live project that the manifest does not give to the job."""
        manifest = self.manifest
        if self.is_home:
            return path in self.left_out
        if not path or manifest.entry(path) or path in manifest.live:
            return False
        if any(name.startswith(".") or name.endswith(("__pycache__", "-info")) for name in path.split("/")):
            return False  # Tools keep their own files there.
        if files.is_under(os.path.realpath(self.projects[0] + path), [os.path.realpath(manifest.storage)]):
            return False
        given = [*manifest.links, *manifest.inputs, *manifest.writable]
        return not files.is_under(path, given) and not self._is_in_an_env(path)

    def _is_in_an_env(self, path: str) -> bool:
        return files.is_under(
            self.projects[0] + path, [os.path.realpath(sys.prefix), os.path.realpath(sys.base_prefix)]
        )

    def _stop_in_the_project(self, verb: str, path: str) -> "NoReturn":
        _stop(
            f"it tried to {verb} {self.projects[0]}{path}, which is in the live project and is not a part of this run",
            "Use a path relative to the working folder, or list it under `inputs`. Then submit again.",
        )

    def _before_write(self, path: str, is_replaced: bool) -> None:
        """Gives the job a private file, if a write would otherwise reach stored or live data."""
        own = self.trees[0] + path
        if path in self.live_links and os.path.islink(own) and is_replaced:
            os.unlink(own)
        elif self._is_behind_a_link(path) or (path in self.live_links and os.path.islink(own)):
            _deny(path, _LINKED_DATA)
        elif path in self.manifest.stored and files.is_same_file(own, self.manifest.source(path)):
            mode = files.mode_in(self.manifest.stored[path][0]) | 0o200
            replace_shared_file(own, os.stat(self.manifest.source(path)), mode, is_replaced, self.run_folder)

    def _on_folder_change(self, event: str, arguments: "tuple[Any, ...]") -> None:
        for file in changed_paths(event, arguments):
            path = relative(file, self.trees)
            if path is not None:
                if self._is_behind_a_link(path):
                    _deny(path, _LINKED_DATA)
                continue
            live = relative(file, self.projects)
            if live is None or (event == "os.mkdir" and self._holds_submitted_files(live)):
                continue
            if self.manifest.entry(live) or self._is_unrecorded(live):
                self._stop_in_the_project("change", live)

    def _holds_submitted_files(self, folder: str) -> bool:
        paths = (*self.manifest.frozen, *self.manifest.stored, *self.manifest.links)
        return not folder or any(path.startswith(f"{folder}/") for path in paths)

    def _on_walk(self, event: str, arguments: "tuple[Any, ...]") -> None:
        """These functions do not enter a link to a folder, so the program would read only a part of its data."""
        if (event == "os.walk" and arguments[3]) or (event == "pathlib.Path.glob" and "**" not in str(arguments[1])):
            return
        top = relative(arguments[0], self.trees)
        for path in self.live_links:
            if top and path.startswith(f"{top}/") and os.path.isdir(self.trees[0] + path):
                _stop(
                    f"{event} would skip {path}, which has so many files that the job has a link to it",
                    f"List {top} under `inputs`, and submit again.",
                )

    def _is_live(self, path: str) -> bool:
        while path and path not in self.live_links:
            path = os.path.dirname(path)
        return bool(path)

    def _is_behind_a_link(self, path: str) -> bool:
        folder = os.path.dirname(path)
        return self._is_live(folder) and not os.path.realpath(self.trees[0] + folder).startswith(self.trees[1])

    def _verify(self, path: str) -> None:
        if path in self.verified or not self.manifest.entry(path):
            return
        self.verified.add(path)
        if not self.manifest.has_content(path, self.projects[0] + path):
            _stop(
                f"it read {self.projects[0]}{path} in the live project, and that has changed since it was submitted",
                "Use a path relative to the working folder, and submit again.",
            )

    def _refuse_live_folder(self, folder: "Any") -> None:
        path = relative(folder, self.projects)
        if path is None or self.is_home:
            return
        if not path or any(file.startswith(f"{path}/") for file in self.manifest.frozen):
            _stop(
                f"it moved to {os.path.abspath(folder)}, which is in the live project and is not frozen",
                "Remove that `cd`, or make its path relative, and submit again.",
            )

    def _note_if_missed(self, path: "str | None") -> None:
        if path is None or path not in self.left_out or path in self.missed:
            return
        frame: Any = sys._getframe()
        while frame and _is_hook_or_stdlib(frame.f_code.co_filename):
            frame = frame.f_back
        if not frame:
            return
        # It is harmless if a library looks into its own ignored folder, as wandb does for its settings.
        is_library = "-packages/" in frame.f_code.co_filename
        if not is_library or self._holds_submitted_files(os.path.dirname(path)):
            self.missed.add(path)
            with open(f"{self.run_folder}/{files.MISSED_NAME}", "a") as file:
                file.write(json.dumps(path) + "\n")


class _BuiltEnv:
    """Checks the files that Python opens in a built env. The record is large, so it is read only for a newer file."""

    def __init__(self) -> None:
        with open(_ENV_RECORD) as record:
            self._built = float(record.readline() or 0)
        self._record: dict[str, list[Any]] = {}

    def refuse_edited_file(self, file: "Any") -> None:
        path = source_of(relative(file, [f"{sys.prefix}/"]) or "")
        source = f"{sys.prefix}/{path}"
        try:
            if not path or os.lstat(source).st_mtime <= self._built or os.path.islink(source):
                return
            if not self._record:
                with open(_ENV_RECORD) as record:
                    self._record = json.loads(record.readlines()[-1])
            if path not in self._record:
                return
            size, modified, content_hash = self._record[path]
            if files.matches_state(source, [size, modified, None]) or files.file_hash(source) == content_hash:
                return
        except (OSError, ValueError):
            return
        try:
            os.utime(_ENV_RECORD, (0, 0))  # The next submit then compares all files.
        finally:
            _stop(f"{source} was edited in its built environment", "Rerun it, which builds the environment again.")


class _WatchedStat:
    """Replaces os.stat. Functions such as os.path.exists raise no audit event, but they all call os.stat."""

    __module__, __name__ = "os", "stat"

    def __init__(self, on_missing: "Callable[[Any], None]") -> None:
        self._real, self._on_missing = os.stat, on_missing
        for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            supported.add(self)

    def __call__(self, path: "Any", **options: "Any") -> os.stat_result:
        try:
            return self._real(path, **options)
        except FileNotFoundError:
            self._on_missing(path)
            raise

    def __reduce__(self) -> str:
        return "stat"


def _keep_on_pythonpath(event: str, arguments: "tuple[Any, ...]") -> None:
    """A program may give its subprocess a PYTHONPATH of its own, which would turn off these checks there."""
    environment = os.environ if arguments[3] is None else arguments[3]
    if "HPCKIT_RUN_MANIFEST" not in environment or not hasattr(environment, "__setitem__"):
        return
    entries = os.fsdecode(environment.get("PYTHONPATH", ""))
    if _HERE not in entries.split(os.pathsep):
        environment["PYTHONPATH"] = _HERE + os.pathsep + entries if entries else _HERE


def trace(project: str, log: str) -> None:
    """Appends to `log` each file that this Python reads in the project, and each folder that it lists there."""
    seen = set()

    def on_event(event: str, arguments: "tuple[Any, ...]") -> None:
        if event == "open" and arguments[2] & WRITE_FLAGS:
            return
        if event != "open" and "importlib" in sys._getframe(2).f_code.co_filename:
            return  # An import lists every folder on sys.path.
        path = relative("." if arguments[0] is None else arguments[0], [f"{project}/"])
        if path is not None and path not in seen and "-packages/" not in f"{path}/":
            seen.add(path)
            with open(log, "a") as file:
                file.write(json.dumps(source_of(path)) + "\n")

    add_hook(dict.fromkeys(("open", "os.listdir", "os.scandir"), on_event))


def source_of(path: str) -> str:
    """Returns the source file of a .pyc file, because Python reads the bytecode instead of the source."""
    folder, _, name = path.rpartition("__pycache__/")
    if name == path or not name.endswith(".pyc"):
        return path
    return f"{folder}{name.partition('.')[0]}.py"


def add_hook(handlers: "dict[str, Callable[[str, tuple[Any, ...]], None]]") -> None:
    from _thread import get_ident

    busy = set()  # the threads that are inside a handler, whose own calls raise events too

    def hook(event: str, arguments: "tuple[Any, ...]") -> None:
        if event in handlers and get_ident() not in busy:
            busy.add(get_ident())
            try:
                handlers[event](event, arguments)
            finally:
                busy.discard(get_ident())

    if hasattr(sys, "addaudithook"):
        sys.addaudithook(hook)


def changed_paths(event: str, arguments: "tuple[Any, ...]") -> "list[Any]":
    """Returns the paths of an event in FOLDER_CHANGES. Those that are relative to a descriptor are left out."""
    positions, descriptor = FOLDER_CHANGES[event]
    if len(arguments) > descriptor and arguments[descriptor] not in (None, -1):
        return []
    return [arguments[position] for position in positions]


def replace_shared_file(own: str, shared: os.stat_result, mode: int, is_replaced: bool, run_folder: str) -> None:
    """Gives the job a private file at `own`. With `is_replaced`, the old content is not needed."""
    draft = f"{run_folder}/hpckit-copy-{os.urandom(6).hex()}.tmp"
    files.copy_and_hash(os.devnull if is_replaced else own, draft, mode)
    if os.path.exists(own) and os.path.samestat(os.stat(own), shared):  # Otherwise another rank has been faster.
        os.rename(draft, own)
    else:
        os.unlink(draft)


def relative(file: "Any", roots: "list[str]") -> "str | None":
    """Returns the file's path relative to the first root that holds it, or None. Each root ends with a slash."""
    try:
        path = os.path.abspath(os.fsdecode(file)) + "/"
    except (TypeError, OSError):  # It is a file descriptor, or the working folder was removed.
        return None
    for root in roots:
        if path.startswith(root):
            return path[len(root) : -1]
    return None


def _is_hook_or_stdlib(file: str) -> bool:
    return file == __file__ or file.startswith("<frozen") or (file.startswith(_STDLIB) and "-packages/" not in file)


def _deny(path: "Any", cause: str) -> "NoReturn":
    raise PermissionError(errno.EACCES, f"{cause}. To write there, list it under `inputs`", path)


def _stop(cause: str, fix: str) -> "NoReturn":
    """This exits at once, because the program could catch an exception and continue with the wrong files."""
    sys.stderr.write(f"hpckit: the program was stopped, because {cause}.\nhpckit: {fix}\n")
    sys.stderr.flush()
    os._exit(1)
