"""The contract that each kind of environment meets."""

import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from hpckit.spec.env_files import EnvSpec
from hpckit.spec.experiment import Experiment, is_rooted, resolve_path
from hpckit.spec.problems import BadValue, did_you_mean
from hpckit.spec.project import Source
from hpckit.util.files import for_display
from hpckit.util.progress import Progress

if TYPE_CHECKING:
    from hpckit.environments.builder import Builder, BuildOptions

_LAUNCHER_PACKAGES = {"torchrun": "torch", "deepspeed": "deepspeed"}


class Activation(NamedTuple):
    """The call by which a job's script activates its environment."""

    function: str  # from a file in sbatch_templates/runtime/. The script gets a copy of it.
    argument: str
    is_typed_path: bool = False  # The argument is a path from the experiment, which the script must resolve.


class Environment(ABC):
    """Where a job's Python and packages come from.

    Making one costs nothing, because it only holds the experiment. A `folder` argument is the folder that the
    experiment's paths are relative to. Each default does nothing, so a kind overrides only what it needs.
    """

    key: ClassVar[str] = ""  # the experiment's key that names this kind, if there is one

    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        self.spec: EnvSpec = getattr(experiment, self.key) if self.key else EnvSpec("")
        self.value = self.spec.value

    @classmethod
    @abstractmethod
    def accepts(cls, experiment: Experiment) -> bool:
        """Whether the experiment asks for this kind. This must not look at the disk."""

    @property
    def must_build(self) -> bool:
        """Whether the value names a file that hpckit builds the environment from."""
        return False

    @property
    def can_build(self) -> bool:
        """Whether hpckit can build the environment, even if the user may have one of that name."""
        return self.must_build

    @property
    def can_build_on_a_rented_machine(self) -> bool:
        return self.can_build

    @property
    def where_to_add_packages(self) -> str | None:
        """The end of the advice "add its package to ...". It is None if the user installs packages by hand."""
        return self.value if self.must_build else None

    def existing_path(self, folder: Path, has_modules: bool) -> Path | None:
        """The folder of an environment that the user has made and named by its path.

        Return None if there is no such path, or if it has a variable that a module may set. Raise BadValue if it has
        a variable that is not set.
        """
        return None

    def existing_prefixes(self, source: Source) -> list[Path]:
        """The user's own environments that the job may get its packages from. This may raise BadValue."""
        path = self.existing_path(source.folder, has_modules=False)
        return [path] if path else []

    def project_files(self, folder: Path) -> list[Path]:
        """The files that another host needs to build the environment, even if git ignores them."""
        if not self.value or is_rooted(self.value) or not Path(self.value).name:
            return []
        return [folder / self.value]

    def check(self, folder: Path, modules: Sequence[str]) -> None:
        """Raise BadValue if an environment that should exist already cannot be used. This must change nothing."""
        return

    def builder(self, folder: Path, options: "BuildOptions") -> "Builder | None":
        """Read the environment's files, and return what builds it. Return None if there is nothing to build.

        A mistake in those files raises BadValue or InputError. Nothing is locked or built yet.
        """
        return None

    def activation(self, prefix: Path | None, is_committed: bool = False) -> Activation | None:
        """Return the call that activates the environment, or None if the script needs none.

        `prefix` is the folder that hpckit has built. A committed script is rendered without one, and gets the call for
        a built environment from the file that `hpckit prepare` writes. This must not look at the disk.
        """
        return None

    def set_up_rented_machine(self, folder: Path, progress: Progress) -> None:
        """Change a rented machine for the job. This runs there before the job, and again after each restart."""
        return

    # Helpers for the kinds.

    def _as_path(self, folder: Path, has_modules: bool) -> Path | None:
        if self.can_build or (has_modules and "$" in self.value):
            return None
        return resolve_path(self.value, folder)

    def _as_file(self, folder: Path, fix: str = "") -> Path:
        file = resolve_path(self.value, folder)
        if file.is_file():
            return file
        guess = did_you_mean(file.name, os.listdir(file.parent) if file.parent.is_dir() else [])
        if guess:
            fix = f"Did you mean {guess}?"
        raise BadValue(f"there is no file {for_display(file)}. {fix or 'The path is relative to the experiment file.'}")

    def _check_existing_path(self, folder: Path, has_modules: bool, required_file: str) -> None:
        path, launcher = self.existing_path(folder, has_modules), self.experiment.launcher
        if not path:
            return
        if not os.path.lexists(path / required_file):
            raise BadValue(
                f"there is no {self.key} environment at {for_display(path)}. Create it, or correct the path."
            )
        if launcher not in _LAUNCHER_PACKAGES or has_modules or self.experiment.setup:  # Either may add the launcher.
            return
        if not os.path.lexists(path / "bin" / launcher) and not shutil.which(launcher):
            raise BadValue(f"{for_display(path)} has no {launcher}. Install {_LAUNCHER_PACKAGES[launcher]} in it.")
