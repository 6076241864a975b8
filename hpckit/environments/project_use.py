"""Which files of the project an environment was built from. If one of them changes, it is built again.

Only a finished build shows this, so it is recorded in the environment and is not a part of its key. An edit to the
Python code of an editable install changes nothing here, unless the build has read that file.
"""

import filecmp
import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from hpckit.environments.project_copy import GIT_HEAD, ProjectCopy, ProjectFiles
from hpckit.standalone.manifest import file_hash, is_under
from hpckit.util.files import for_display, read_json, short_hash
from hpckit.util.patterns import lazy_pattern

RECORD_NAME = "hpckit-project.json"
_LARGEST_HASHED = 10 * 1024**2  # bytes. A larger file is known by its size and its time.
# The files that describe a package, and the code that must be compiled. They count even if the build was not seen to
# read them, because they may be new, or the build may have run on another machine.
_BUILD_INPUT = lazy_pattern(
    r"(.*/)?(pyproject\.toml|setup\.(py|cfg)|(hatch|pdm)_build\.py|MANIFEST\.in|requirements[^/]*\.txt|Makefile"
    r"|CMakeLists\.txt|meson\.build|Cargo\.(toml|lock)|[^/]*\.(c|cc|cpp|cxx|cu|cuh|h|hh|hpp|hxx|inl|inc|hip|pyx|pxd|pxi|rs"
    r"|[fF](90|95)?|cmake|mk|proto))"
)
# A build reads these only for the package's description, or because git does.
_NO_INPUT = lazy_pattern(
    r"(?i)(.*/)?(\.git[^/]*|(README|LICEN[CS]E|COPYING|NOTICE|AUTHORS|CHANGE|HISTORY)[^/]*)|.*\.(md|rst)"
)
_MADE_BY_HAND_TOO = lazy_pattern(r".*(\.so|\.egg-info/.*)")
_TOP_PACKAGE = lazy_pattern(r"(src/)?[^/]+/__init__\.py")
_BUILD_TOOLS = {"make", "cmake", "ninja", "cargo", "maturin"}  # They read the working folder without naming it.


class ProjectUse(NamedTuple):
    """Paths are relative to the project, even those outside it."""

    asked: list[str]  # the local packages that the environment's file names
    editable: list[str]  # folders of which only the build inputs matter
    copied: list[str]  # folders whose code is in the environment
    files: list[str]
    made: list[str]  # by the build. If the project has such a file itself, it is an input.
    asked_git: bool  # A package may take its version from the tags.
    built: str  # the folder with what the build has made in the project, relative to the environment
    digest: str = ""

    def inputs(self, project: ProjectFiles) -> list[str]:
        """The files whose content decides whether the environment is up to date."""
        found = set(self.files).union(
            set(self.made).intersection(project.list_files(project.root)) if self.made else ()
        )
        for folder in (*self.editable, *self.copied):
            names = (
                name for name in _files_in(folder, project) if folder in self.copied or _BUILD_INPUT.fullmatch(name)
            )
            found.update(os.path.normpath(f"{folder}/{name}") for name in names)
        return sorted(found)

    def current_digest(self, project: ProjectFiles) -> str:
        states = {name: _state(project.root / name) for name in self.inputs(project)}
        # Some editable installs list the packages.
        packages = [sorted(filter(_TOP_PACKAGE.fullmatch, _files_in(folder, project))) for folder in self.editable]
        return short_hash(json.dumps([states, packages, project.tags() if self.asked_git else []]))


def read_use(prefix: Path) -> ProjectUse | None:
    stored = read_json(prefix / RECORD_NAME, *ProjectUse._fields)
    return ProjectUse(*(stored[name] for name in ProjectUse._fields)) if stored else None


def changed_inputs(prefix: Path, project: ProjectFiles, frozen: ProjectFiles, submitted: float) -> list[str]:
    """The files that the env was built from in `project`, and that are not as they were for an earlier run.

    `frozen` is that run's code. A file that is not in there is judged by the time of its last change.
    """
    use = read_use(prefix)
    if not use:
        return []
    frozen_files, changed = set(frozen.list_files(frozen.root)), []
    for name in sorted({*use.inputs(project), *frozen_files.intersection(use.inputs(frozen))}):
        file = project.root / name
        if name in frozen_files:
            is_same = file.is_file() and filecmp.cmp(file, frozen.root / name, shallow=False)
        else:
            is_same = not file.exists() or file.stat().st_ctime <= submitted
        if not is_same:
            changed.append(for_display(Path(os.path.normpath(file))))
    return changed


def finish_copy(copy: ProjectCopy, prefix: Path, asked: list[str], build: str, in_key: Iterable[Path]) -> None:
    """Find out what the build has used, record that, and remove the code from the copy.

    The environment's key stands for the files `in_key` already.
    """
    project, opened = copy.project, copy.opened_files()
    editable, copied, files = _installed_paths(copy, prefix)
    built = copy.keep_only_built_files() if copy.root.is_dir() else []
    words = re.findall(r"[^\s;&|<>()=\"'\[]+", build)
    named = list(filter(None, (_in_project(word, project) for word in words)))
    if build and (named or built or opened or _BUILD_TOOLS.intersection(words)):
        editable.append(project.root)
    if editable:
        copy.redirect_editable_installs(prefix, [copy.path_of(folder) for folder in editable])
        # An installer copies a package's scripts, even for an editable install.
        programs = set(os.listdir(prefix / "bin")) if (prefix / "bin").is_dir() else set()
        files += [project.root / name for name in project.list_files(project.root) if Path(name).name in programs]
    read = {project.root / name for name in opened or () if name != GIT_HEAD and not _NO_INPUT.fullmatch(name)}
    files += [*filter(os.path.isfile, named), *read.difference(in_key)]
    if opened and project.root in copied:  # Most of a project is not a part of its package.
        copied.remove(project.root)
        copied += {project.root / name.partition("/")[0] for name in opened - {GIT_HEAD} if "/" in name}
        editable.append(project.root)
    use = ProjectUse(
        asked,
        _relative(editable, project),
        _relative(copied, project),
        _relative(files, project),
        made=[name for name in built if not _MADE_BY_HAND_TOO.fullmatch(name)],
        asked_git=GIT_HEAD in (opened or ()),
        built=os.path.relpath(copy.root, os.path.realpath(prefix)),
    )
    (prefix / RECORD_NAME).write_text(json.dumps(use._replace(digest=use.current_digest(project))._asdict()))


def _installed_paths(copy: ProjectCopy, prefix: Path) -> tuple[list[Path], list[Path], list[Path]]:
    """The folders that are installed as editable, those whose code was copied, and the archives."""
    editable, copied, archives = list[Path](), list[Path](), list[Path]()
    for path, is_editable in installed_from_paths(prefix).values():
        original = copy.original_of(path)
        if original.is_file():
            archives.append(original)
        elif is_editable and original.is_relative_to(copy.project.root):
            editable.append(original)
        elif not original.is_relative_to(os.path.realpath(prefix)):  # pip keeps editable clones in there.
            copied.append(original)
    copied += set(copy.folders_that_setuptools_copied()).difference(editable, copied)
    return editable, copied, archives


def installed_from_paths(prefix: Path) -> dict[str, tuple[Path, bool]]:
    """The path that each local package came from, and whether it is editable, by the name of its metadata."""
    found = {}
    for file in prefix.glob("lib/python3*/site-packages/*.dist-info/direct_url.json"):
        origin = read_json(file, "url")
        # A conda package names the folder in which its publisher built it.
        if origin and origin["url"].startswith("file:") and "vcs_info" not in origin and not _is_condas(file.parent):
            path = Path(os.path.realpath(unquote(urlsplit(origin["url"]).path)), origin.get("subdirectory", ""))
            found[file.parent.name] = (path, bool(origin.get("dir_info", {}).get("editable")))
    for file in prefix.glob("lib/python3*/site-packages/*.egg-link"):  # from `setup.py develop`
        found[file.name] = (Path(os.path.realpath(os.path.join(*file.read_text().splitlines()))), True)
    return {name: origin for name, origin in found.items() if origin[0].exists()}


def _is_condas(metadata: Path) -> bool:
    with suppress(OSError):
        return (metadata / "INSTALLER").read_text().strip() == "conda"
    return False


def _in_project(word: str, project: ProjectFiles) -> Path | None:
    path = Path(os.path.normpath(project.folder / word))
    return path if path.is_relative_to(project.root) and os.path.exists(path) else None


def _relative(paths: Iterable[Path], project: ProjectFiles) -> list[str]:
    return sorted({os.path.relpath(path, project.root) for path in paths})


def _files_in(folder: str, project: ProjectFiles) -> list[str]:
    if is_under(folder, [".."]):
        outside = Path(os.path.normpath(project.root / folder))
        return project.list_files(outside) if outside.is_dir() else []
    prefix = "" if folder == "." else f"{folder}/"
    return [name.removeprefix(prefix) for name in project.list_files(project.root) if name.startswith(prefix)]


def _state(file: Path) -> str:
    try:
        status = file.stat()
        return file_hash(str(file)) if status.st_size <= _LARGEST_HASHED else f"{status.st_size} {status.st_mtime_ns}"
    except OSError:
        return "missing"
