"""Building from a copy of the project, so that installers leave nothing in the real one.

When the build has ended, the copy keeps only the files that the build has made. An environment therefore holds no
code of an editable install, and cannot import an old version of it.
"""

import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from hpckit.environments.opened_files import OpenedFiles
from hpckit.errors import InputError
from hpckit.standalone import editable_installs
from hpckit.util.files import for_display, remove_tree

SOURCE_NAME = "hpckit-source"  # in an env. A folder's copy has its full path below this, so `../lib` still works.
GIT_HEAD = ".git/HEAD"  # Every git command opens it.
_LARGEST_COPIED = 100 * 1024**2  # bytes. A larger file is data, which no installer reads.
_TEMPORARY = re.compile(r"(.*/)?(\.git|__pycache__|\.eggs|build/(lib|temp|bdist)(\.[^/]*)?|target/(debug|release))")


class ProjectFiles(Protocol):
    """The project that an environment is built for."""

    root: Path
    folder: Path  # the experiment's

    def list_files(self, top: Path) -> list[str]:
        """The files that are not ignored, relative to `top`. That is the root, or a folder outside the project."""

    def add_git(self, copy: Path) -> None:
        """Let git work in a copy of the project, because a package may take its version from there."""

    def tags(self) -> list[str]:
        """The tags of the project's repository."""


class ProjectCopy:
    """Nothing is copied until `path_of` asks for it. If the copy `is_watched`, call `opened_files` in the end."""

    def __init__(self, project: ProjectFiles, parent: Path, is_watched: bool = False) -> None:
        self._is_watched = is_watched
        self._watch: OpenedFiles | None = None
        self.project, self.base = project, Path(os.path.realpath(parent), SOURCE_NAME)
        self.root = self._mirrored(project.root)
        self.tops: list[Path] = []  # the folders that have been copied
        self._copied: dict[str, tuple[int, int]] = {}  # the size and the time of each of the project's files

    def path_of(self, path: Path) -> Path:
        """Where the copy has a file or a folder of the project, or a folder outside it."""
        top = self.project.root if path.is_relative_to(self.project.root) else path
        if not any(top.is_relative_to(copied) for copied in self.tops):
            self._copy(top)
        return self._mirrored(path)

    def path_of_package(self, folder: Path) -> Path:
        copy = self.path_of(folder)
        if not copy.exists():
            raise InputError(
                f"The package in {for_display(folder)} is not a part of the project's code, because git ignores it or "
                "it is listed as data. Commit it, make it a submodule, or move it out of the project."
            )
        return copy

    def opened_files(self) -> set[str] | None:
        """Stop watching. Return the project's files that were opened in the copy, or None if that is not known."""
        opened = self._watch.stop() if self._watch else set()
        return opened and {name for name in opened if name in self._copied or name == GIT_HEAD}

    def include(self, path: Path) -> None:
        """Make sure that the copy has a folder, or a file that may be ignored."""
        if path.is_dir() or path.is_relative_to(self.project.root):
            self.path_of(path)
        target = self._mirrored(path)
        if path.is_file() and not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)
            self._copied[os.path.relpath(path, self.project.root)] = _state(target)

    def original_of(self, path: Path) -> Path:
        return Path("/", path.relative_to(self.base)) if path.is_relative_to(self.base) else path

    def _mirrored(self, path: Path) -> Path:
        return self.base / path.relative_to("/")

    def _copy(self, top: Path) -> None:
        self.tops.append(top)
        self._mirrored(top).mkdir(parents=True, exist_ok=True)
        for name in self.project.list_files(top):
            source, target = top / name, self._mirrored(top / name)
            target.parent.mkdir(parents=True, exist_ok=True)
            if source.is_symlink() and source.resolve().is_relative_to(top):
                target.symlink_to(os.path.relpath(source.resolve(), source.parent))
            elif source.is_file() and source.stat().st_size <= _LARGEST_COPIED:
                shutil.copy(source, target)
                target.chmod(target.stat().st_mode | 0o200)  # Frozen code is read-only.
                # git reads a file that is as new as its index, which would make it look like an input of the build.
                os.utime(target, (min(source.stat().st_mtime, time.time() - 5),) * 2)
            if top == self.project.root and os.path.lexists(target):
                self._copied[name] = _state(target)
        if top == self.project.root:
            self.project.add_git(self.root)
            self._watch = OpenedFiles(self.root) if self._is_watched else None

    def folders_that_setuptools_copied(self) -> list[Path]:
        """`setup.py install` leaves no other trace of where it took a package from."""
        built = {folder.parent.parent for folder in self.base.glob("**/build/lib*")}
        installed = (folder for folder in built if [*folder.glob("*.egg-info"), *folder.glob("*/*.egg-info")])
        return [self.original_of(folder) for folder in installed]

    def keep_only_built_files(self) -> list[str]:
        """Return the files that the build has made or changed in the project's copy."""
        built = []
        for name in _entries(self.root):
            path = self.root / name
            if _TEMPORARY.fullmatch(name) or self._copied.get(name) == _state(path):
                remove_tree(path)
            else:
                built.append(name)
        for folder, _, _ in os.walk(self.root, topdown=False):
            if folder != str(self.root):
                with suppress(OSError):  # It is not empty.
                    os.rmdir(folder)
        return built

    def redirect_editable_installs(self, prefix: Path, packages: list[Path]) -> None:
        """Replace the files by which Python finds the copy. `standalone/editable_installs.py` applies them."""
        place = re.compile(re.escape(str(self.root)) + r"""(?![^/'"\s])""")
        moved = self.base.with_name("hpckit-editable")
        for site_packages in {path.resolve() for path in prefix.glob("lib/python3*/site-packages")}:
            moved.mkdir(exist_ok=True)
            finders: list[str] = []
            for file in (*site_packages.glob("*editable*.py"), *site_packages.glob("*.pth")):
                text, count = place.subn(editable_installs.PLACEHOLDER, file.read_text(errors="replace"))
                if count or any(finder in text for finder in finders):
                    (moved / file.name).write_text(text)
                    file.unlink()
                    finders += [file.stem] if file.suffix == ".py" else []
            folders = [str(path) for package in packages for path in (package, package / "src") if path.is_dir()]
            shutil.copyfile(editable_installs.__file__, site_packages / "_hpckit_editable.py")
            call = f"_hpckit_editable.apply({str(moved)!a}, {str(self.root)!a}, {folders!a})"
            (site_packages / "hpckit-editable.pth").write_text(f"import _hpckit_editable; {call}\n")


def _state(path: Path) -> tuple[int, int]:
    status = path.lstat()
    return status.st_size, status.st_mtime_ns


def _entries(root: Path, prefix: str = "") -> Iterator[str]:
    """The files and links under a folder. A temporary folder is one entry."""
    for entry in list(os.scandir(root / prefix)):
        name = prefix + entry.name
        if entry.is_dir(follow_symlinks=False) and not _TEMPORARY.fullmatch(name):
            yield from _entries(root, f"{name}/")
        else:
            yield name
