"""The user's own `prepare` command: when it must run, and what it made."""

import glob
import json
import os
import re
import tempfile
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from hpckit.backends.request import JobRequest
from hpckit.core.submit.job_shell import run_in_environment
from hpckit.core.submit.patched_files import patched_by
from hpckit.environments.opened_files import OpenedFiles
from hpckit.environments.prepared_home import draft_home, is_whole, keep_home
from hpckit.errors import HpckitError, InputError
from hpckit.script.prepared import FOLDER, AssetPaths, scripts_of_prepare, variables_of_prepare
from hpckit.script.quoting import word
from hpckit.snapshot import variables
from hpckit.snapshot.ignored_files import read_and_written
from hpckit.snapshot.inputs import find_input
from hpckit.snapshot.program import Program, variable_values
from hpckit.snapshot.project import live_states
from hpckit.snapshot.runtime import runtime_folder
from hpckit.snapshot.walk import MAX_DATA_ENTRIES, NEVER_COPIED, Entry, is_environment, list_folder, walk
from hpckit.spec.problems import BadValue
from hpckit.spec.secret_rules import has_secret_name
from hpckit.spec.units import listed
from hpckit.standalone.manifest import is_under, matches_state
from hpckit.util import locks
from hpckit.util.files import read_json, short_hash, write_atomically
from hpckit.util.progress import Progress

_MOST_READ = 2000  # files that are watched for a change
_CODE = (".py", ".sh", ".yaml", ".yml", ".toml")
_NOT_READING = ("cd", "pushd", "mkdir", "echo", "printf", "rm", "touch")


@dataclass
class Stamp:
    """The last time that a `prepare` succeeded in this clone. Paths are relative to the project."""

    settings: str = ""
    made: list[str] = field(default_factory=list)  # files, and folders with too many files to list
    files: dict[str, list[Any]] = field(default_factory=dict)  # the state of each file that it read or made
    listings: dict[str, str] = field(default_factory=dict)  # a hash of the names that a folder or a pattern gave
    variables: list[str] = field(default_factory=list)  # the variables that its code names
    home: str = ""  # the full path of what it wrote to its container's home


def own_folder(request: JobRequest) -> Path:
    """The folder, ignored by git, for files that are valid only in this clone."""
    folder = request.source.folder / FOLDER
    if not (folder / ".gitignore").exists():
        folder.mkdir(exist_ok=True)
        write_atomically(folder / ".gitignore", "*\n")
    return folder


def prepare_lock(request: JobRequest, progress: Progress) -> AbstractContextManager[int]:
    """A submit holds this until it has stored what `prepare` made, because the next `prepare` may overwrite that."""
    return locks.exclusive(
        own_folder(request) / "prepare.lock", lambda: progress.status("waiting for another `prepare`")
    )


def _stamp_file(request: JobRequest) -> Path:
    return request.source.folder / FOLDER / f"prepare-{short_hash(str(request.experiment.prepare))}"


def read_stamp(request: JobRequest) -> Stamp:
    with suppress(TypeError):
        return Stamp(**read_json(_stamp_file(request)) or {})
    return Stamp()


def variables_used(request: JobRequest) -> list[str]:
    return sorted({*variables_of_prepare(request.experiment, request.source), *read_stamp(request).variables})


def run_prepare(
    request: JobRequest,
    storage: Path,
    find_paths: Callable[[], AssetPaths],
    commits: list[str],
    secrets: Mapping[str, str],
    force: bool,
    progress: Progress,
) -> None:
    """Run `prepare`, unless nothing that it depends on has changed. The caller must hold `prepare_lock`."""
    experiment, project = request.experiment, request.source.project
    stamp = read_stamp(request)
    is_in_this_storage = not stamp.home or Path(stamp.home).is_relative_to(storage)
    if (
        not force
        and is_in_this_storage
        and stamp.settings == _settings(request, commits, stamp)
        and _is_current(request, stamp)
    ):
        progress.step("data", "`prepare` has run before")
        return
    # If it fails half way, it must run again, and what it made earlier must still be known.
    write_atomically(_stamp_file(request), json.dumps(asdict(Stamp(made=stamp.made))))
    progress.step("data", f"running `prepare`: {str(experiment.prepare).splitlines()[0]}")
    before = _file_states(project, storage)
    with (
        tempfile.NamedTemporaryFile("r") as trace,
        draft_home(storage) if experiment.container else nullcontext() as draft,
    ):
        tracing = f"export HPCKIT_RUN_TRACE={word(trace.name)} HPCKIT_RUN_TRACED={word(str(project))}"
        tracing += f" PYTHONPATH={word(str(runtime_folder(storage, create=True)))}${{PYTHONPATH:+:$PYTHONPATH}}"
        paths = find_paths()
        if draft:
            paths = paths._replace(variables={**paths.variables, "HPCKIT_RUN_DRAFT_HOME": str(draft)})
        watch = OpenedFiles(project, {(project / path).parent for path in before})
        try:
            code = run_in_environment(request, paths, f"{tracing}\n{experiment.prepare}", secrets, progress.output).code
        finally:
            opened = watch.stop() or set()
        traced = [json.loads(line) for line in trace]
        home = keep_home(draft) if draft and not code else ""
    after = _file_states(project, storage)
    program = Program(request.source, after.keys(), str(experiment.prepare), variable_values(experiment))
    changed = {path for path, state in after.items() if before.get(path) != state}
    read, written = read_and_written(program, changed)
    read |= changed.intersection(traced).difference(stamp.made)  # a library may read its own cache
    edited = read.intersection(before) - written
    edited -= patched_by(program, edited)
    if progress.caller.is_rented:  # Nobody else works in that copy of the project.
        edited.clear()
    made = changed - _outputs_of_the_job(request, program, after.keys(), changed - written)
    made |= {path for path in stamp.made if path in after}  # it may skip what it made the last time
    if code:
        write_atomically(_stamp_file(request), json.dumps(asdict(Stamp(made=sorted(made)))))
        where, text = experiment.where("prepare"), f"`prepare` exited with code {code}. Its output is above."
        raise HpckitError(f"{where}: {text}" if where else text)
    # A file that changes at each run is one that `prepare` patches itself.
    edited_code = sorted(path for path in edited if path.endswith(_CODE) and path not in stamp.made)
    # The watch also sees other programs, such as an editor. Python's own trace is exact, and has the .py files.
    traced += sorted(path for path in opened.intersection(before) - changed if not path.endswith(".py"))
    stamp = _new_stamp(request, program, sorted(made), traced)
    stamp.home = home
    if not edited:  # Otherwise it may have read them as they were before, so the stamp stays invalid.
        stamp.settings = _settings(request, commits, stamp)
    elif not edited_code:
        progress.warn(f"{listed(sorted(edited))} changed while `prepare` ran, so the next submit runs it again.")
    write_atomically(_stamp_file(request), json.dumps(asdict(stamp)))
    if edited_code:
        raise InputError(
            f"{listed(edited_code)} changed while `prepare` ran, so the job's code may not fit its data. "
            "Run this command again."
        )


def _outputs_of_the_job(
    request: JobRequest, prepare: Program, existing: Collection[str], changed: set[str]
) -> set[str]:
    """The changed files that the job writes and `prepare` does not name. The user has made them in a run by hand."""
    named = set(re.findall(r"[\w.-]+", " ".join([prepare.text, *map(" ".join, prepare.commands)])))
    unnamed = [path for path in changed if named.isdisjoint(path.split("/"))]
    if not unnamed:
        return set()
    return read_and_written(Program.of(request.experiment, request.source, existing), unnamed)[1]


def _settings(request: JobRequest, commits: list[str], stamp: Stamp) -> str:
    experiment, source = request.experiment, request.source
    scripts = [short_hash(os.fsdecode(path.read_bytes())) for path in scripts_of_prepare(experiment, source)]
    given = {**variables.used_variables(os.environ, stamp.variables), **experiment.vars, **experiment.env}
    named = {name: given[name] for name in stamp.variables if name in given and not has_secret_name(name)}
    named = {name: value for name, value in named.items() if name not in experiment.secrets}
    settings = [scripts, commits, variables_of_prepare(experiment, source), named]
    if experiment.container:  # It has another home than the host.
        settings.append("container")
    return short_hash(json.dumps(settings, sort_keys=True))


def _is_current(request: JobRequest, stamp: Stamp) -> bool:
    project = request.source.project
    return (
        all(_exists(path, request.source.folder) for path in request.experiment.inputs or ())
        and all(matches_state(str(project / path), state) for path, state in stamp.files.items())
        and all(_listing_hash(project, pattern) == known for pattern, known in stamp.listings.items())
        and (not stamp.home or is_whole(stamp.home))
    )


def _file_states(project: Path, storage: Path) -> dict[str, tuple[int, int, int]]:
    """The size and times of each file. A folder with too many files to list stands for them, with its own time."""

    def skips(path: str, entry: Entry) -> bool:
        return entry.is_dir() and (entry.path == os.path.realpath(storage) or is_environment(entry.path))

    states = {}
    for entry in list_folder(project):
        is_private = entry.name.startswith(".") and project == Path.home().resolve()
        if NEVER_COPIED.fullmatch(entry.name) or is_private or skips(entry.name, entry):
            continue
        paths = [entry.name]
        if entry.is_dir():
            found = walk(project, [entry.name], MAX_DATA_ENTRIES, skips)
            paths = [*found.files, *found.too_large[:1000]]
        for path in paths:
            with suppress(OSError):
                status = os.stat(project / path)
                states[path] = (status.st_size, status.st_mtime_ns, status.st_ino)
    return states


def _new_stamp(request: JobRequest, program: Program, made: list[str], traced: list[str]) -> Stamp:
    """A file counts as read if it was opened, or if the commands or the code name it."""
    source = request.source
    read, patterns = sorted(program.named_files), []
    for words in program.commands:
        if words[0] in _NOT_READING:
            continue
        for typed in words:
            for folder in program.working_folders:
                path = os.path.normpath(os.path.join(folder, typed.partition("=")[2] or typed))
                if path == "." or path.startswith(("/", "..")) or not re.search(r"\w", path):
                    continue
                if "*" in path or "?" in path:
                    patterns.append(path)
                    read += _matches(source.project, path)
                elif not any(is_under(file, [path]) for file in made):  # Otherwise it writes there.
                    read.append(path)
                    if os.path.isdir(source.project / path):
                        patterns.append(f"{glob.escape(path)}/*")
    for path in traced:
        if os.path.isdir(source.project / path):
            patterns.append(os.path.join(glob.escape(path), "*"))
        elif not NEVER_COPIED.fullmatch(os.path.basename(path)) or os.path.basename(path).startswith(".env"):
            read.append(path)
    files = live_states(source.project, list(dict.fromkeys(read))[:_MOST_READ])
    files = {path: [*state[:2], None] if ".env" in path else state for path, state in files.items()}
    files |= live_states(source.project, [path for path in made if os.path.isfile(source.project / path)])
    listings = {pattern: _listing_hash(source.project, pattern) for pattern in patterns[:_MOST_READ]}
    names = program.variable_names()
    for path in traced:
        with suppress(OSError):
            if path.endswith(".py"):
                names.update(variables.names_read_by(path, (source.project / path).read_bytes()))
    known = {*os.environ, *request.experiment.vars, *request.experiment.env}
    return Stamp("", made, files, listings, sorted(name for name in names if name in known or name.isupper()))


def _matches(project: Path, pattern: str) -> list[str]:
    return sorted(islice(glob.iglob(pattern, root_dir=project), MAX_DATA_ENTRIES))


def _listing_hash(project: Path, pattern: str) -> str:
    return short_hash(str([path for path in _matches(project, pattern) if not path.endswith("__pycache__")]))


def _exists(typed: str, folder: Path) -> bool:
    try:
        return bool(find_input(typed, folder, most_matches=1))
    except BadValue:
        return False
