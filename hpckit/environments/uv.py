"""`venv: uv.lock`: a venv that hpckit builds with uv."""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpckit.environments.builder import Builder, BuildOptions
from hpckit.environments.project_copy import ProjectCopy
from hpckit.environments.requirements import plain_name
from hpckit.environments.sources import PYPI_LAYOUT, this_platform
from hpckit.environments.venv import Venv
from hpckit.errors import InputError
from hpckit.spec.env_files import EnvSpec, is_uv_lock
from hpckit.spec.experiment import Experiment
from hpckit.spec.problems import BadValue
from hpckit.spec.text import read_text
from hpckit.util.files import for_display, short_hash
from hpckit.util.patterns import lazy_pattern

if TYPE_CHECKING:
    from hpckit.environments.build_context import BuildContext

_LINK_MODE = "--link-mode=copy"  # A hard link to uv's cache would become read-only together with the env.
_LOCAL_SOURCE = lazy_pattern(r'(?m)^source = \{ (editable|directory|path|virtual) = "(.*)" \}')
_UV_RUN_OPTIONS = lazy_pattern(
    r"\buv run((?: +(?:(?:--(?:extra|(?:only-|no-)?group|package|project|directory|python|env-file)|-p)[ =]\S+"
    r"|-[\w-]+))+)"
)


class UvLock(Venv):
    @classmethod
    def accepts(cls, experiment: Experiment) -> bool:
        return bool(experiment.venv and is_uv_lock(experiment.venv.value))

    @property
    def where_to_add_packages(self) -> str:
        return "pyproject.toml and lock again. If it is in an extra or a group, list that under `venv`"

    def project_files(self, folder: Path) -> list[Path]:
        return [path for file in super().project_files(folder) for path in (file, file.with_name(".python-version"))]

    def builder(self, folder: Path, options: BuildOptions) -> Builder:
        file = self._as_file(folder, "Run `uv lock` to make it.")
        manifest = file.with_name("pyproject.toml")
        project = _parse(read_text(manifest)) if manifest.is_file() else {}
        _check_dependencies_are_locked(file, project)
        self._check_uv_run(project)
        return _UvBuilder(file, options, self.spec)

    def _check_uv_run(self, project: dict[str, Any]) -> None:
        """In a job, `uv run` installs nothing, so it would pass over an extra without a word."""
        options = " ".join(_UV_RUN_OPTIONS.findall(self.experiment.command_text))
        known = {
            "extra": project.get("project", {}).get("optional-dependencies", ()),
            "group": project.get("dependency-groups", ()),
        }
        defaults = project.get("tool", {}).get("uv", {}).get("default-groups", ["dev"])
        if defaults == "all":
            defaults = known["group"]
        installed = {"extra": self.spec.extras, "group": defaults if self.spec.groups is None else self.spec.groups}
        for option in known:
            asked = re.findall(rf"--(?:only-)?{option}[ =]([\w.-]+)", options)
            asked += known[option] if f"--all-{option}s" in options else ()
            if missing := [name for name in asked if name not in installed[option]]:
                raise BadValue(
                    f"the command asks uv for the {option} {missing[0]}, but the job's env is built before it runs. "
                    f"Write `venv: {{file: {self.value}, {option}s: [{', '.join(asked)}]}}`."
                )


class _UvBuilder(Builder):
    kind = "venv"

    def __init__(self, file: Path, options: BuildOptions, spec: EnvSpec) -> None:
        super().__init__(file, options)
        self._choices = [f"--package={spec.package}" if spec.package else "--all-packages"]
        self._choices += [f"--extra={name}" for name in sorted(spec.extras)]
        if spec.groups is not None:
            self._choices += ["--no-default-groups", *(f"--group={name}" for name in sorted(spec.groups))]
        self._locked = file.read_text()

    def key_of_packages(self) -> str:
        python = self.file.with_name(".python-version")
        texts = [self._locked, python.read_text()] if python.exists() else [self._locked]
        chosen = [choice for choice in self._choices if choice != "--all-packages"]
        return short_hash("\n".join([this_platform(), *self.options.modules, *texts, *chosen]))

    def local_packages(self) -> list[str]:
        paths = (path for kind, path in self._local_sources() if kind != "virtual")
        return [os.path.relpath(path, self.options.project.root) for path in paths]

    def input_files(self) -> list[Path]:
        return [self.file, *filter(os.path.exists, [self.file.with_name(".python-version")])]

    def _local_sources(self) -> list[tuple[str, Path]]:
        found = _LOCAL_SOURCE.findall(self._locked)
        return [(kind, Path(os.path.normpath(self.file.parent / path))) for kind, path in found]

    def add_pip(self, context: "BuildContext", prefix: Path) -> None:
        install = ("pip", "install", "--python", prefix / "bin/python", "--no-config", _LINK_MODE)
        context.must_run("installing pip", context.uv(), *install, *context.uv_wheelhouse_options, "pip")

    def install(self, context: "BuildContext", prefix: Path, copy: ProjectCopy, pins: Sequence[str]) -> None:
        file, folder, uv = self.file, self.file.parent, context.uv()
        if not file.with_name("pyproject.toml").is_file():
            raise InputError(f"uv needs the pyproject.toml that {file} was made from. Put it beside the lock.")
        context.environment["UV_PROJECT_ENVIRONMENT"] = str(prefix)
        context.must_run("making a venv", uv, "venv", "--allow-existing", prefix, folder=folder)
        if self.local_packages():
            folder = copy.path_of(folder)
            for _, path in self._local_sources():
                self._provide(path, copy)
            self._provide(file, copy)
        is_from_the_mirror = context.pip_mirror and f'registry = "{context.pip_mirror.rstrip("/")}' in self._locked
        if context.replaces_pypi and PYPI_LAYOUT.search(self._locked) and not is_from_the_mirror:
            self._install_through_the_mirror(context, prefix, folder)
        # To uv, a lock that was made with another index is always out of date, so that one is not checked.
        elif context.run(f"checking {file.name}", uv, "lock", "--check", folder=folder).code:
            self.progress.warn(
                f"{file.name} may not match pyproject.toml, and is installed as it is. To update it, run `uv lock`."
            )
        sync = (uv, "sync", "--frozen", *self._choices, *context.uv_wheelhouse_options, _LINK_MODE)
        context.must_run(f"installing from {file.name}", *sync, folder=folder)
        context.installed_packages(prefix)  # This fails if the env's Python does not run.
        if not shutil.which("uv") and not (prefix / "bin/uv").exists():  # Only hpckit has a uv, and `uv run` needs one.
            (prefix / "bin/uv").symlink_to(uv)

    def _provide(self, path: Path, copy: ProjectCopy) -> None:
        """The lock may name a file that git ignores, such as a wheel. It may be such a file itself."""
        if path.is_dir() and not os.listdir(path):
            raise InputError(f"{for_display(path)} is empty. If it is a submodule, run `git submodule update --init`.")
        if path.exists():
            copy.include(path)

    def _install_through_the_mirror(self, context: "BuildContext", prefix: Path, folder: Path) -> None:
        """`uv sync` takes each missing file from its URL in the lock. So PyPI's packages come first, by hash."""
        doing, uv = f"installing from {self.file.name}", context.uv()
        exported, wanted = context.scratch / "pylock.toml", context.scratch / "requirements.txt"
        export = ("export", "--frozen", *self._choices, "--no-emit-local", "--format=pylock.toml")
        context.must_run(doing, uv, *export, "--quiet", "--output-file", exported, folder=folder)
        from_pypi = [entry for entry in _parse(exported.read_text())["packages"] if PYPI_LAYOUT.search(str(entry))]
        wanted.write_text("\n".join(map(_hashed_requirement, from_pypi)))
        install = (uv, "pip", "install", "--python", prefix / "bin/python", "--no-deps", _LINK_MODE)
        # Without --no-config, the project's own indexes would be asked before the mirror.
        context.must_run(
            doing, *install, *context.uv_wheelhouse_options, "--no-config", "--require-hashes", "-r", wanted
        )


def _parse(text: str) -> dict[str, Any]:
    """A file that is not valid TOML reads as empty, because uv itself reports it better."""
    from hpckit.util import toml

    try:
        return toml.loads(text)
    except toml.TOMLDecodeError:
        return {}


def _hashed_requirement(package: dict[str, Any]) -> str:
    """Turn a package's table in a pylock.toml into a line of a requirements file."""
    words = [f"{package['name']}=={package['version']}"]
    if "marker" in package:
        words.append(f"; {package['marker']}")
    for file in (package.get("sdist", {}), package.get("archive", {}), *package.get("wheels", [])):
        if digest := file.get("hashes", {}).get("sha256"):
            words.append(f"--hash=sha256:{digest}")
    return " ".join(words)


def _check_dependencies_are_locked(file: Path, project: dict[str, Any]) -> None:
    """Each submit runs this, so it only searches the lock. Parsing a large lock or asking uv would be slow."""
    locked = file.read_text()
    for requirement in project.get("project", {}).get("dependencies", []):
        name = plain_name(re.split(r"[^\w.-]", requirement.strip())[0])
        if f'name = "{name}"' not in locked:
            raise BadValue(f"{for_display(file)} lacks {name}, which pyproject.toml asks for. Run `uv lock`.")
