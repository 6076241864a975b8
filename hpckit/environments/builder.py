"""Building an environment from a file into the cache. If the cache has it already, this is quick."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from hpckit.environments.cache import EnvCache
from hpckit.environments.edits import first_edited_in_the_cache
from hpckit.environments.pins import installed_versions, read_pins, record_pins, versions_in
from hpckit.environments.project_copy import ProjectCopy, ProjectFiles
from hpckit.environments.project_use import finish_copy, installed_from_paths, read_use
from hpckit.environments.requirements import Requirements
from hpckit.errors import HpckitError
from hpckit.spec.config import Config
from hpckit.spec.site import Site
from hpckit.util.files import for_display, short_hash
from hpckit.util.progress import Progress

if TYPE_CHECKING:
    from hpckit.environments.build_context import BuildContext

DEFAULT_CUDA = "12.9"  # Its builds run on every driver from CUDA 12.0 on.
_MOST_COMPILERS = 4  # processes, because a login node is shared


class BuildCommand(NamedTuple):
    """The experiment's `build`."""

    text: str
    variables: Mapping[str, str]  # the vars and the entries of `env` that it names
    where: str


class BuildOptions(NamedTuple):
    config: Config
    modules: Sequence[str]
    cuda: str | None  # the version to lock for, or None if the job asks for no GPUs
    site: Site
    progress: Progress
    project: ProjectFiles
    command: BuildCommand | None = None
    prefers_shipped: bool = False  # Use hpckit's own `llm`, even if the user has an env of that name.
    builds_again: bool = False  # Build a new env, even if one fits.


class _EditedCache(Exception):
    """The installer has taken an edited file from its package cache."""


class Builder(ABC):
    """Builds one environment. A subclass says what identifies the environment, and how to install it.

    `pins` are the versions that an earlier build installed, as lines of a requirements file.
    """

    kind: ClassVar[str]  # stored in hpckit-env.json
    is_locked: ClassVar[bool] = True  # Two builds from the file have the same packages.

    def __init__(self, file: Path, options: BuildOptions, lock_path: Path | None = None) -> None:
        self.file, self.options, self.progress = file, options, options.progress
        self.lock_path = lock_path  # the lock that hpckit keeps for the file, if it keeps one
        self.label = for_display(lock_path or file)
        self.source = str(lock_path or file)  # for `env list`
        self.env_cache = EnvCache(options.config.storage)
        self.requirements = Requirements()  # the file's pip packages

    @abstractmethod
    def key_of_packages(self) -> str | None:
        """A hash of the packages that the file asks for, or None if the file must be locked first.

        The key names the environment's folder, so a change in how it is computed makes every user build again.
        """

    @abstractmethod
    def install(self, context: "BuildContext", prefix: Path, copy: ProjectCopy, pins: Sequence[str]) -> None:
        """Fill the empty folder `prefix`. Raise HpckitError unless it then holds every package that was asked for."""

    def lock(self) -> None:
        """Lock the file, if it has no lock that is up to date."""
        return

    def relock(self) -> Path | None:
        """Solve the file again, and return the lock's path. Return None if hpckit keeps no lock for this file."""
        return None

    def check_lock(self) -> None:
        """Raise InputError if a build would find the lock damaged. A dry run calls this in place of `build`."""
        return

    def local_packages(self) -> list[str]:
        """A line for each package that the file takes from a path. It is the same in every clone."""
        root = self.options.project.root
        return [
            f"{os.path.relpath(p.path, root)}{p.extras}{p.marker}{p.options} {p.is_editable}"
            for p in self.requirements.local
        ]

    def input_files(self) -> list[Path]:
        """The files that the environment is built from."""
        return [path for path in (self.file, self.lock_path, *self.requirements.included) if path]

    def add_pip(self, context: "BuildContext", prefix: Path) -> None:
        """Without its own pip, the `pip` in `build` would be that of another environment."""
        context.must_run("installing pip", prefix / "bin/python", "-m", "ensurepip", "--default-pip")

    def key(self, pins: Sequence[str] = ()) -> str | None:
        key, command = self.key_of_packages(), self.options.command
        if key and command:
            key = short_hash(json.dumps([key, command.text, command.variables, self.options.modules], sort_keys=True))
        return short_hash(json.dumps([key, pins])) if key and pins else key

    def find(self, key: str) -> str | None:
        """The name of an undamaged environment that has this key, and fits the project as it is now."""
        return self.env_cache.find(key, self._fits)

    def pins(self, name: str) -> list[str]:
        """The versions that the built environment holds, unless a lock fixes them all."""
        if self.is_locked and not self.options.command and not self.requirements.local:
            return []
        return read_pins(self.env_cache.prefix(name))

    def build(self, pins: Sequence[str] = ()) -> str:
        """Lock and build as far as is needed, and return the environment's name in the cache."""
        if not (pins and self.key(pins)):
            self.lock()
        key = self.key(pins)
        assert key
        name, was_built = self.find(key), False
        if not name:
            name, was_built = self._build_in_cache(key, pins)
        self.env_cache.use(name)
        state = "built" if was_built else "ready"
        self.progress.step("env", f"{self.label}, {state} in {self.env_cache.prefix(name)}")
        return name

    def open_context(self) -> "AbstractContextManager[BuildContext]":
        from hpckit.environments.build_context import open_build_context

        return open_build_context(self.options.config, self.options.modules, self.progress)

    def _fits(self, prefix: Path) -> bool:
        if self.options.builds_again:
            return False
        use = read_use(prefix)
        if not use:
            return not self.local_packages()
        return use.asked == self.local_packages() and use.digest == use.current_digest(self.options.project)

    def _build_in_cache(self, key: str, pins: Sequence[str]) -> tuple[str, bool]:
        damage = self.env_cache.earlier_damage(key, self._fits)
        if damage:
            self.progress.warn(f"The env of {self.label} {damage}, so another is built beside it.")

        for package in self.requirements.local:
            if package.path == self.options.project.root and not package.is_editable:
                self.progress.warn(
                    f"{package.where} copies the project into the env, so each edit of its package builds a new env. "
                    "To avoid that, put `-e` before the path."
                )

        def build(uses_caches: bool) -> tuple[str, bool]:
            def install(prefix: Path, lock: int) -> None:
                with self.open_context() as context:
                    context.lock = lock
                    if not uses_caches:
                        context.bypass_caches()
                    self._fill(context, prefix, pins, uses_caches)

            return self.env_cache.build(key, self.kind, self.source, install, self.progress, self._fits)

        try:
            return build(uses_caches=not damage)
        except _EditedCache as edited:
            self.progress.warn(f"{edited} was changed in the package cache, so the packages are downloaded again.")
            return build(uses_caches=False)

    def _fill(self, context: "BuildContext", prefix: Path, pins: Sequence[str], uses_caches: bool) -> None:
        copy, command = ProjectCopy(self.options.project, prefix, is_watched=True), self.options.command
        context.environment["HPCKIT_RUN_CODE"] = str(copy.root)
        try:
            self.install(context, prefix, copy, pins)
            if uses_caches and (edited := first_edited_in_the_cache(prefix)):
                raise _EditedCache(edited)
            if command:
                self._run_command(command, context, prefix, copy, pins)
        finally:
            copy.opened_files()
        has_python = (prefix / "bin/python").exists()
        if has_python:
            self._record_pins(context, prefix)
        if command or self.local_packages():
            finish_copy(copy, prefix, self.local_packages(), command.text if command else "", self.input_files())
        if has_python:
            _compile_bytecode(context, prefix)

    def _run_command(
        self, command: BuildCommand, context: "BuildContext", prefix: Path, copy: ProjectCopy, pins: Sequence[str]
    ) -> None:
        folder = copy.path_of(self.options.project.folder)
        if (prefix / "bin/python").exists() and not (prefix / "bin/pip").exists():
            self.add_pip(context, prefix)
        context.activate(prefix, self.kind)
        context.environment |= command.variables
        if pins:
            (held := context.scratch / "pins.txt").write_text("\n".join(versions_in(pins)))
            context.environment |= {"PIP_CONSTRAINT": held.as_uri(), "UV_CONSTRAINT": held.as_uri()}
        self.progress.step("env", f"running `build`: {command.text.splitlines()[0]}")
        done = context.run("building", "bash", "-eo", "pipefail", "-c", command.text, folder=folder, is_locked=True)
        if done.code:
            raise HpckitError(f"{command.where}: `build` exited with code {done.code}:\n{done.tail(30)}")

    def _record_pins(self, context: "BuildContext", prefix: Path) -> None:
        from hpckit.environments.pins import from_freeze
        from hpckit.environments.pip import freeze

        pins = installed_versions(prefix, skipped=installed_from_paths(prefix))
        if self.requirements.editable_clones:
            clones = {path.name for path in prefix.glob("src/*")}
            lines = [from_freeze(line) for line in freeze(prefix, context) if line.startswith("-e git+")]
            pins += [line for line in lines if line.partition(" ")[0] in clones]
        record_pins(prefix, pins)


def _compile_bytecode(context: "BuildContext", prefix: Path) -> None:
    """A job cannot write into the env, so it would compile each module at each start."""
    folders = {path.resolve() for pattern in ("lib/python[23]*/", "src") for path in prefix.glob(pattern)}
    workers = min(_MOST_COMPILERS, os.cpu_count() or 1)
    # Packages ship files that are not valid Python, such as templates, so an error here means nothing.
    compile_all = ("-I", "-m", "compileall", "-qq", f"-j{workers}", *sorted(map(str, folders)))
    if folders:
        context.run("compiling bytecode", prefix / "bin/python", *compile_all, is_locked=True)
