"""`venv`: a venv that the user has made, or one that hpckit builds from a requirements.txt."""

import os
import re
import shutil
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from hpckit.environments.base import Activation, Environment
from hpckit.environments.builder import Builder, BuildOptions
from hpckit.environments.pins import pinned
from hpckit.environments.project_copy import ProjectCopy
from hpckit.environments.requirements import plain_name, read_requirements, wheel_folder_states
from hpckit.environments.sources import this_platform
from hpckit.errors import HpckitError
from hpckit.spec.env_files import is_venv_file
from hpckit.spec.experiment import Experiment
from hpckit.util.files import short_hash

if TYPE_CHECKING:
    from hpckit.environments.build_context import BuildContext


class Venv(Environment):
    key = "venv"

    @classmethod
    def accepts(cls, experiment: Experiment) -> bool:
        return bool(experiment.venv)

    @property
    def must_build(self) -> bool:
        return is_venv_file(self.value)

    def existing_path(self, folder: Path, has_modules: bool) -> Path | None:
        return self._as_path(folder, has_modules)

    def check(self, folder: Path, modules: Sequence[str]) -> None:
        self._check_existing_path(folder, bool(modules), "bin/python")

    def builder(self, folder: Path, options: BuildOptions) -> Builder | None:
        return _RequirementsBuilder(self._as_file(folder), options) if self.must_build else None

    def activation(self, prefix: Path | None, is_committed: bool = False) -> Activation | None:
        if prefix:
            return Activation("hpckit_use_built_venv", str(prefix))
        if self.must_build:
            return None
        return Activation("hpckit_use_venv", self.value, is_typed_path=True)


class _RequirementsBuilder(Builder):
    kind = "venv"
    is_locked = False

    def __init__(self, file: Path, options: BuildOptions) -> None:
        super().__init__(file, options)
        project = options.project
        self.requirements = read_requirements(file, [file.parent, project.folder, project.root])

    def key_of_packages(self) -> str:
        asked, modules = self.requirements, self.options.modules
        texts = [*asked.lines, "", *asked.constraints, *wheel_folder_states(asked, self.file.parent)]
        if not modules:
            texts += [sys.base_prefix, sys.version]
        return short_hash("\n".join([this_platform(), *modules, *texts]))

    def install(self, context: "BuildContext", prefix: Path, copy: ProjectCopy, pins: Sequence[str]) -> None:
        from hpckit.environments.pip import pip_install, with_local_packages

        context.hide_login("\n".join(self.requirements.lines))  # This saves the logins, which the pins do not have.
        asked = pinned(self.requirements, pins)
        context.must_run("making a venv", _base_python(context), "-m", "venv", prefix)
        context.activate(prefix, self.kind)
        if asked.local and any("--hash" in line for line in asked.lines):  # pip cannot hash a folder.
            pip_install(asked, prefix, self.file.parent, context)
            pip_install(
                with_local_packages(replace(asked, lines=asked.options), copy), prefix, self.file.parent, context
            )
        else:
            pip_install(with_local_packages(asked, copy), prefix, self.file.parent, context)
        installed = context.installed_packages(prefix)
        missing = [name for name in _required_names(asked.lines) if plain_name(name) not in installed]
        if missing:
            raise HpckitError(f"pip reported success, but the environment lacks {', '.join(missing[:8])}.")


def _base_python(context: "BuildContext") -> str:
    """The Python that the modules provide, or else the one that hpckit's own environment was made from."""
    python = shutil.which("python3", path=context.environment["PATH"]) if context.modules else None
    return python or os.path.realpath(getattr(sys, "_base_executable", sys.executable))


def _required_names(lines: Sequence[str]) -> list[str]:
    """The packages that must be installed. A line with a marker, an option or a file does not name one."""
    matches = (re.match(r"([\w.-]+)\s*($|[\[=<>!~@])", line) for line in lines if ";" not in line)
    return [match[1] for match in matches if match and not re.search(r"^-|\.(whl|gz|zip)$", match[1])]
