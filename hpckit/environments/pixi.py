"""`conda: pixi.toml`: one environment of a pixi project, which pixi itself installs from its lock."""

import json
import os
import re
import shlex
from collections.abc import Sequence
from itertools import dropwhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpckit.environments.base import Activation, Environment
from hpckit.environments.builder import Builder, BuildOptions
from hpckit.environments.project_copy import ProjectCopy
from hpckit.environments.sources import this_platform
from hpckit.errors import HpckitError, InputError
from hpckit.spec.env_files import is_pixi_file
from hpckit.spec.experiment import Experiment
from hpckit.spec.problems import BadValue
from hpckit.spec.text import read_text
from hpckit.spec.units import listed
from hpckit.util import toml
from hpckit.util.files import for_display, short_hash
from hpckit.util.patterns import lazy_pattern

if TYPE_CHECKING:
    from hpckit.environments.build_context import BuildContext

_LOCAL_SOURCE = lazy_pattern(r"(?m)^- (?:pypi|conda|conda_source): (?:.* @ )?(?!\S+://)(\S.*)")
_PIXI_RUN = lazy_pattern(r"\bpixi r(?:un)?(?: +--[\w-]+)* +(?:-e|--environment)[ =]*([\w-]+)")
# A job gets these from hpckit's own activation.
_NOT_KEPT = lazy_pattern(r"export (PATH|PS1|CONDA_(PREFIX|SHLVL|ENV_SHLVL\w+))=.*|\. .*/etc/conda/activate\.d/.*")
# `pixi run` sets the project's variables again, and a PYTHONPATH among them would hide hpckit's sitecustomize.
_KEEP_SITECUSTOMIZE = (
    "import os, sys; 'HPCKIT_RUN_MANIFEST' in os.environ and 'BASH_ENV' in os.environ"
    " and sys.path.insert(0, os.path.dirname(os.environ['BASH_ENV']))\n"
)


class Pixi(Environment):
    key = "conda"

    @classmethod
    def accepts(cls, experiment: Experiment) -> bool:
        return bool(experiment.conda and is_pixi_file(experiment.conda.value))

    @property
    def must_build(self) -> bool:
        return True

    @property
    def where_to_add_packages(self) -> str:
        return "the project with `pixi add`"

    def project_files(self, folder: Path) -> list[Path]:
        return [path for file in super().project_files(folder) for path in (file, file.with_name("pixi.lock"))]

    def builder(self, folder: Path, options: BuildOptions) -> Builder:
        manifest, name = self._as_file(folder), self.spec.environment or "default"
        if manifest.name == "pixi.lock":
            choices = [manifest.with_name("pixi.toml"), manifest.with_name("pyproject.toml")]
            manifest = next(filter(os.path.exists, choices), choices[0])
        settings = _read_settings(manifest)
        if name not in (known := sorted({"default", *settings.get("environments", ())})):
            raise BadValue(f"{for_display(manifest)} has no environment {name}. The choices are {listed(known, 8)}.")
        if not manifest.with_name("pixi.lock").is_file():
            raise BadValue(
                f"{for_display(manifest)} has no pixi.lock beside it. Run `pixi lock`, and commit that file."
            )
        for other in set(_PIXI_RUN.findall(self.experiment.command_text)) - {name}:
            raise BadValue(
                f"the command asks pixi for the environment {other}, but the job gets {name}. "
                f"Write `conda: {{file: {self.value}, environment: {other}}}`."
            )
        return _PixiBuilder(manifest, options, name, settings)

    def activation(self, prefix: Path | None, is_committed: bool = False) -> Activation | None:
        return Activation("hpckit_use_built_conda", str(prefix)) if prefix else None


class _PixiBuilder(Builder):
    kind = "conda"

    def __init__(self, manifest: Path, options: BuildOptions, name: str, settings: dict[str, Any]) -> None:
        super().__init__(manifest, options, manifest.with_name("pixi.lock"))
        self.name, self._settings = name, settings
        self._locked = manifest.with_name("pixi.lock").read_text()

    def key_of_packages(self) -> str:
        """A task may change with no need to build again."""
        settings = json.dumps(_without_tasks(self._settings), sort_keys=True, default=str)
        return short_hash("\n".join([this_platform(), self.name, self.file.name, settings, self._locked]))

    def local_packages(self) -> list[str]:
        """The workspace itself counts, because its activation scripts and `pixi run` need a place in the project."""
        return [os.path.relpath(path, self.options.project.root) for path in (self.file.parent, *self._local_sources())]

    def _local_sources(self) -> list[Path]:
        return [Path(os.path.normpath(self.file.parent / path)) for path in _LOCAL_SOURCE.findall(self._locked)]

    def install(self, context: "BuildContext", prefix: Path, copy: ProjectCopy, pins: Sequence[str]) -> None:
        pixi, workspace = context.pixi(), copy.path_of(self.file.parent)
        for path in filter(os.path.exists, [*self.input_files(), *self._local_sources()]):
            copy.include(path)
        self._configure(context, prefix, workspace / ".pixi/config.toml")
        chosen = ("--manifest-path", workspace / self.file.name, "--environment", self.name)
        done = context.run(f"installing from {self.label}", pixi, "install", "--locked", *chosen, is_locked=True)
        if done.code and re.search(r"lock.?file (is )?not up.to.date", done.tail(50)):
            raise InputError(f"{self.label} does not match {self.file.name}. Run `pixi lock`.")
        if done.code:
            raise HpckitError(f"Installing from {self.label} failed:\n{done.tail(25)}")
        installed = (workspace / ".pixi/envs" / self.name).resolve()
        hook = context.must_run("activating", pixi, "shell-hook", "--frozen", "--shell=bash", *chosen)
        (installed / "etc/conda/activate.d").mkdir(parents=True, exist_ok=True)
        (installed / "etc/conda/activate.d/zz-pixi.sh").write_text(_activation(hook.lines, copy.root, pixi))
        for site_packages in installed.glob("lib/python3*/site-packages"):
            (site_packages / "hpckit-pixi.pth").write_text(_KEEP_SITECUSTOMIZE)
        (workspace / ".pixi/config.toml").unlink()  # With it, `pixi run` in a job would look for another folder.
        for name, text in {".gitignore": "*\n", ".condapackageignore": ".pixi\n"}.items():  # pixi would write them.
            (workspace / ".pixi" / name).write_text(text)
        # pixi chooses the folder's name, and an installed env cannot be moved.
        for entry in installed.iterdir():
            (prefix / entry.name).symlink_to(os.path.relpath(entry, prefix.resolve()))

    def _configure(self, context: "BuildContext", prefix: Path, file: Path) -> None:
        """The project's own settings for pixi stay, unless hpckit has one of the same name."""
        own = self.file.parent / ".pixi/config.toml"
        settings = toml.loads(read_text(own)) if own.is_file() else {}
        settings["detached-environments"] = str(prefix.resolve())
        if context.conda_mirror:
            settings.setdefault("mirrors", {})["https://conda.anaconda.org"] = [context.conda_mirror]
        if context.pip_mirror:
            index = context.pip_mirror.rstrip("/")
            settings.setdefault("mirrors", {})["https://pypi.org/simple"] = [index]
            settings["mirrors"]["https://files.pythonhosted.org"] = [index.removesuffix("/simple")]
        file.parent.mkdir(exist_ok=True)
        file.write_text("".join(f"{json.dumps(name)} = {_as_toml(value)}\n" for name, value in settings.items()))
        context.environment["PIXI_CACHE_DIR"] = context.environment["RATTLER_CACHE_DIR"] = str(context.caches / "pixi")
        context.environment["PIXI_CACHE_NETFS_REDIRECT"] = "never"  # Compute nodes cannot see this node's own disk.
        # The login node may have no GPU, and pixi would then refuse an environment that needs one.
        context.environment.setdefault("CONDA_OVERRIDE_CUDA", "99")


def _read_settings(manifest: Path) -> dict[str, Any]:
    try:
        content = toml.loads(read_text(manifest))
    except (OSError, toml.TOMLDecodeError) as error:
        raise BadValue(f"{for_display(manifest)} cannot be read: {error}. Correct it.") from None
    if manifest.name == "pixi.toml":
        return content
    if "pixi" not in content.get("tool", {}):
        raise BadValue(f"{for_display(manifest)} has no `tool.pixi` table. For a uv project, write `venv: uv.lock`.")
    return {**content["tool"]["pixi"], "python": [content.get("project"), content.get("dependency-groups")]}


def _without_tasks(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    kept = {name: _without_tasks(value) for name, value in settings.items() if name != "tasks"}
    return {name: value for name, value in kept.items() if value != {}}


def _as_toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(name)} = {_as_toml(entry)}" for name, entry in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)


def _activation(hook: Sequence[str], project: Path, pixi: str) -> str:
    """Keep pixi's variables and the project's scripts, but let them lead to the job's own code."""
    lines = []
    for line in dropwhile(lambda line: not line.startswith("export "), hook):  # Its warnings come first.
        if line.startswith(("pixi()", "# shellcheck")):  # The rest is for a shell with a prompt.
            break
        if line.startswith(("export PIXI_PROJECT_ROOT=", "export PIXI_PROJECT_MANIFEST=", ". ")):
            before, is_in_project, path = " ".join(shlex.split(line)).partition(str(project))
            if is_in_project:
                line = f'{before}"$HPCKIT_RUN_CODE"{shlex.quote(path)}'
        if not _NOT_KEPT.fullmatch(line) or re.search(r"\$\{?PATH", line):
            lines.append(line)
    lines.append("export PIXI_FROZEN=true PIXI_NO_INSTALL=true")
    lines.append(f"type pixi &>/dev/null || export PATH=$PATH:{shlex.quote(os.path.dirname(pixi))}")
    return "\n".join(lines) + "\n"
