"""`conda`: an env that the user has made, or one that hpckit locks and builds from a file."""

import json
import os
import re
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from hpckit.environments.base import Activation, Environment
from hpckit.environments.builder import Builder, BuildOptions
from hpckit.environments.cache import MARKER
from hpckit.environments.conda_paths import find_conda, find_named_env
from hpckit.environments.lockfile import LockFile
from hpckit.environments.pins import installed_versions, versions_in
from hpckit.environments.project_copy import ProjectCopy
from hpckit.environments.project_use import installed_from_paths
from hpckit.environments.requirements import plain_name
from hpckit.environments.sources import read_conda_source, this_platform
from hpckit.errors import HpckitError, InputError
from hpckit.spec.env_files import SHIPPED, is_conda_file, lock_for
from hpckit.spec.experiment import Experiment, is_path
from hpckit.spec.problems import BadValue, did_you_mean
from hpckit.spec.project import Source
from hpckit.spec.units import listed
from hpckit.util import locks, processes
from hpckit.util.files import data_folder, short_hash

if TYPE_CHECKING:
    from hpckit.environments.build_context import BuildContext


class Conda(Environment):
    key = "conda"

    @classmethod
    def accepts(cls, experiment: Experiment) -> bool:
        return bool(experiment.conda)

    @property
    def must_build(self) -> bool:
        return is_conda_file(self.value)

    @property
    def can_build(self) -> bool:
        return self.must_build or self.value in SHIPPED

    def existing_path(self, folder: Path, has_modules: bool) -> Path | None:
        return self._as_path(folder, has_modules) if is_path(self.value) else None

    def existing_prefixes(self, source: Source) -> list[Path]:
        if is_path(self.value):
            return super().existing_prefixes(source)
        prefix = find_named_env(self.value)
        return [prefix] if prefix else []

    def project_files(self, folder: Path) -> list[Path]:
        files = super().project_files(folder)
        return [*files, *map(lock_for, files)]

    def check(self, folder: Path, modules: Sequence[str]) -> None:
        self._check_existing_path(folder, bool(modules), "conda-meta")
        # A module may bring conda and its envs. An env that hpckit builds is checked during the build.
        if modules or self.can_build:
            return
        name, program = self.value, find_conda()
        if not program:
            raise BadValue("no conda, mamba or micromamba was found. Add one to PATH, or load it with `modules`.")
        if is_path(name) or name == "base" or find_named_env(name):
            return
        known = _list_envs(program)  # This is slow, so it runs only before a refusal.
        if known is not None and name not in known:
            guess = did_you_mean(name, [*known, *SHIPPED])
            hint = f"Did you mean {guess}? " if guess else ""
            raise BadValue(
                f"there is no conda env called {name}. {hint}The choices are {listed([*known, *SHIPPED], 8)}."
            )

    def builder(self, folder: Path, options: BuildOptions) -> Builder | None:
        if self.value in SHIPPED:
            lock_path = lock_for(folder / self.value)
            # The user's own env of this name is used, until the project has locked the shipped one.
            if not (options.prefers_shipped or options.command or lock_path.exists()) and find_named_env(self.value):
                return None
            return _CondaBuilder(data_folder("envs") / f"{self.value}.yml", options, lock_path)
        if not self.must_build:
            return None
        stem = Path(self.value).stem
        file = self._as_file(
            folder, f"For the one that hpckit ships, write `conda: {stem}`." if stem in SHIPPED else ""
        )
        return _CondaBuilder(file, options, None if LockFile(file).is_lock else lock_for(file))

    def activation(self, prefix: Path | None, is_committed: bool = False) -> Activation | None:
        if prefix:
            return Activation("hpckit_use_built_conda", str(prefix))
        if self.must_build:
            return None
        if is_committed and self.value in SHIPPED:  # Each user of the script may have their own env of this name.
            return Activation("hpckit_use_shipped_conda", self.value)
        return Activation("hpckit_use_conda", self.value, is_path(self.value))


class _CondaBuilder(Builder):
    """With a `lock_path`, the file is an environment.yml. Without one, it is a lock that the user keeps."""

    kind = "conda"

    def __init__(self, file: Path, options: BuildOptions, lock_path: Path | None) -> None:
        super().__init__(file, options, lock_path)
        self._source = read_conda_source(file) if lock_path else None
        self._lock: LockFile | None = None  # the one that the key came from
        if self._source:
            self.requirements = self._source.pip

    def key_of_packages(self) -> str | None:
        self._lock = self._current_lock()
        if self._lock and self._source and self._source.variables:
            return short_hash(json.dumps([self._lock.key, self._source.variables]))
        return self._lock.key if self._lock else None

    def lock(self) -> None:
        lock = self._current_lock() or self._write_lock(again=False)
        if self.options.cuda and (names := lock.cpu_builds()):
            self.progress.warn(f"{self.label} has the CPU build of {' and '.join(names)}, which cannot use the GPUs.")

    def relock(self) -> Path | None:
        return self._write_lock(again=True).path if self.lock_path else None

    def check_lock(self) -> None:
        if self._lock:
            self._lock.packages()

    def install(self, context: "BuildContext", prefix: Path, copy: ProjectCopy, pins: Sequence[str]) -> None:
        from hpckit.environments.conda_install import install_conda_packages, install_pip_packages

        assert self._lock
        if self._source:  # This saves the logins, which the lock does not have.
            context.hide_login("\n".join([*self._source.channels, *self.requirements.lines]))
        install_conda_packages(self._lock, prefix, context, self._source.variables if self._source else {})
        pip = [package for package in self._lock.packages() if package.manager == "pip"]
        install_pip_packages(pip, self.requirements, prefix, self.file.parent, context)
        if self.requirements.local:
            self._install_local_packages(context, prefix, copy, pins)
        if (prefix / "bin/python").exists():
            installed = context.installed_packages(prefix)
            if missing := [package.name for package in pip if plain_name(package.name) not in installed]:
                raise HpckitError(f"pip reported success, but the environment lacks {', '.join(missing[:8])}.")

    def _install_local_packages(
        self, context: "BuildContext", prefix: Path, copy: ProjectCopy, pins: Sequence[str]
    ) -> None:
        """Their dependencies are in the lock, unless they have changed since it was written."""
        from hpckit.environments.pip import pip_install, with_local_packages

        asked = replace(self.requirements, lines=self.requirements.options, constraints=versions_in(pins))
        before = installed_versions(prefix)
        pip_install(with_local_packages(asked, copy), prefix, self.file.parent, context)
        added = sorted(set(installed_versions(prefix, skipped=installed_from_paths(prefix))).difference(before))
        if added and not pins:
            self.progress.warn(
                f"A local package needs {listed(added)}, which {self.label} lacks. pip has installed that. "
                "To give your colleagues the same versions, run `hpckit env lock`."
            )

    def _current_lock(self) -> LockFile | None:
        """Return None if the lock is missing or out of date."""
        if not self._source or not self.lock_path:
            lock = LockFile(self.file)
            if not lock.is_for_here:
                raise InputError(f"{self.label} has no packages for {this_platform()}. Lock it for that platform too.")
            return lock
        if not self.lock_path.exists():
            return None
        lock = LockFile(self.lock_path)
        # A project keeps its lock of a shipped env when hpckit is upgraded.
        is_shipped = self.file.parent != self.lock_path.parent
        is_current = lock.is_for_here and (is_shipped or lock.stamp("source") == self._source.digest)
        if lock.stamp("local") not in (None, self._local_stamp()):
            return None
        return lock if is_current and self._suits_the_gpus(lock.stamp("cuda")) else None

    def _local_stamp(self) -> str:
        """The lock has the dependencies of the local packages, so it must know which ones those were."""
        named = [
            f"{os.path.relpath(package.path, self.file.parent)}{package.extras}" for package in self.requirements.local
        ]
        return short_hash(json.dumps(named))

    def _suits_the_gpus(self, locked_for: str | None) -> bool:
        """A CUDA lock serves CPU jobs too, so that the lock does not change back and forth between jobs."""
        cuda = self.options.cuda
        if not cuda or not locked_for:
            return True
        if locked_for == "none":
            return False
        return _version(locked_for) <= _version(cuda) or not self.options.site.cuda

    def _write_lock(self, again: bool) -> LockFile:
        from hpckit.environments.solve import write_lock

        assert self._source
        assert self.lock_path
        turn = locks.turn_file(self.options.config.storage, str(self.lock_path))
        with locks.exclusive(turn, lambda: self.progress.status("waiting for another command that locks it")):
            if not again and (lock := self._current_lock()):
                return lock
            cuda = self.options.cuda
            if not cuda and not again and self.lock_path.exists():
                before = LockFile(self.lock_path).stamp("cuda")
                cuda = None if before == "none" else before
            with self.open_context() as context:
                copy, stamps = ProjectCopy(self.options.project, context.scratch), {"local": self._local_stamp()}
                lock = write_lock(self._source, self.file, self.lock_path, cuda, context, copy, stamps)
        self.progress.caller.return_file(lock.path)
        target = f"CUDA {cuda}" if cuda else "CPUs"
        self.progress.step("env", f"{self.label} locked for {target}. Commit it.")
        return lock


def _version(text: str) -> list[int]:
    return [int(part) for part in re.findall("[0-9]+", text)]


def _list_envs(program: str) -> list[str] | None:
    """The names of the user's envs, or None if conda does not say."""
    with suppress(OSError, subprocess.SubprocessError, ValueError, KeyError):
        argv = [program, "env", "list", "--json"]
        done = processes.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=60)
        prefixes = json.loads(done.stdout)["envs"]
        return [os.path.basename(prefix) for prefix in prefixes if not os.path.exists(f"{prefix}/{MARKER}")]
    return None
