"""`container`: an image file that the user has, or an image that hpckit pins and pulls from a registry."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from hpckit.environments.base import Activation, Environment
from hpckit.environments.builder import Builder, BuildOptions
from hpckit.environments.image_registry import ImageName, current_digest
from hpckit.environments.project_copy import ProjectCopy
from hpckit.environments.sources import this_platform
from hpckit.errors import HpckitError, InputError
from hpckit.spec.env_files import DOCKER
from hpckit.spec.experiment import VARIABLE, Experiment, resolve_path
from hpckit.spec.pins import Pins
from hpckit.spec.problems import BadValue
from hpckit.util import processes
from hpckit.util.files import for_display, short_hash

if TYPE_CHECKING:
    from hpckit.environments.build_context import BuildContext

_SET_IN_A_JOB = ("SLURM", "HPCKIT_RUN_", "TMPDIR")
_NO_RUNTIME = (
    "this machine has no Apptainer or Singularity, and its Slurm has no Pyxis, so no container can run. "
    "If your site has one as a module, list it under `modules`."
)


class Container(Environment):
    key = "container"

    @classmethod
    def accepts(cls, experiment: Experiment) -> bool:
        return bool(experiment.container)

    @property
    def must_build(self) -> bool:
        return self.value.startswith(DOCKER)

    @property
    def can_build_on_a_rented_machine(self) -> bool:
        return False  # That machine is a container itself.

    @property
    def where_to_add_packages(self) -> str:
        return "the container's image"

    def existing_path(self, folder: Path, has_modules: bool) -> Path | None:
        return self._as_path(folder, has_modules)

    def project_files(self, folder: Path) -> list[Path]:
        return []  # An image file is one of the inputs.

    def check(self, folder: Path, modules: Sequence[str]) -> None:
        if not self.must_build:  # Otherwise the builder looks for the runtime.
            self._check_image(folder, modules)
        if not self.experiment.after:  # An earlier run may make the folder.
            for mount in self.spec.mounts:
                _check_mount(mount, folder)

    def _check_image(self, folder: Path, modules: Sequence[str]) -> None:
        path = self.existing_path(folder, bool(modules))
        if path and not os.path.exists(path):
            raise BadValue(f"there is no image {for_display(path)}. Pull it, or correct the path.")
        if path and path.is_dir() and not os.path.lexists(path / "bin"):
            raise BadValue(f"{for_display(path)} is a folder, but not an unpacked image. Name a .sif or .sqsh file.")
        variables = _variables_with(modules)
        if _find_apptainer(variables):
            return
        if not (_has_pyxis(variables) or shutil.which("enroot", path=variables.get("PATH"))):
            raise BadValue(_NO_RUNTIME)
        if not self.value.endswith((".sqsh", ".squashfs")):
            raise BadValue("this cluster has Pyxis, which runs only .sqsh files. Name one, or a docker:// address.")

    def builder(self, folder: Path, options: BuildOptions) -> Builder | None:
        return _ImagePuller(self.value, options) if self.must_build else None

    def activation(self, prefix: Path | None, is_committed: bool = False) -> Activation | None:
        if prefix:
            return Activation("hpckit_use_built_container", str(prefix))
        return None if self.must_build else Activation("hpckit_use_container", self.value, is_typed_path=True)


class _ImagePuller(Builder):
    """The env's folder holds one file, image.sif or image.sqsh. Its one pin is the image's digest."""

    kind = "container"

    def __init__(self, address: str, options: BuildOptions) -> None:
        self._pins = Pins(options.project.root, options.config.storage, options.config.caller)
        super().__init__(self._pins.file, options)
        self.address = self.label = self.source = address
        self._digest = self._pins.get_digest(address)
        self._variables = _variables_with(options.modules)
        self._program = self._choose_program()
        self._file_name = "image.sqsh" if self._program.endswith("enroot") else "image.sif"

    def _choose_program(self) -> str:
        chosen, apptainer = self.options.site.container, _find_apptainer(self._variables)
        if apptainer and chosen != "pyxis":
            return apptainer
        if chosen == "apptainer":
            raise BadValue("`site.container` names Apptainer, but it was not found. List its module under `modules`.")
        if enroot := shutil.which("enroot", path=self._variables.get("PATH")):
            return enroot
        if chosen or _has_pyxis(self._variables):
            raise BadValue(
                "this cluster has Pyxis, but this machine has no `enroot` to pull the image with. "
                f"Run `srun enroot import -o image.sqsh {self.address}`, and write `container: image.sqsh`."
            )
        raise BadValue(_NO_RUNTIME)

    def key_of_packages(self) -> str | None:
        return self._digest and short_hash(f"{this_platform()} {self._digest} {self._file_name}")

    def key(self, pins: Sequence[str] = ()) -> str | None:
        if pins:
            self._digest = pins[0]
        return self.key_of_packages()

    def pins(self, name: str) -> list[str]:
        return [self._digest] if self._digest else []

    def input_files(self) -> list[Path]:
        return []

    def lock(self) -> None:
        if not self._digest:
            self.relock()

    def relock(self) -> Path | None:
        if "@" in self.address:
            raise InputError(f"{self.address} names its digest, so there is nothing to pin.")
        self._digest = current_digest(self.address, self._variables)
        self._pins.set_digest(self.address, self._digest)
        self.progress.step("pin", f"{self.address} is pinned in {for_display(self.file)}. Commit it.")
        return self.file

    def install(self, context: "BuildContext", prefix: Path, copy: ProjectCopy, pins: Sequence[str]) -> None:
        from hpckit.environments.pins import record_pins

        name, image = ImageName.parse(self.address), prefix / self._file_name
        # Layers are large, and the runtimes would keep them in the home and unpack them in /tmp.
        for runtime in ("APPTAINER", "SINGULARITY"):
            context.environment.setdefault(f"{runtime}_CACHEDIR", str(context.scratch))
            context.environment.setdefault(f"{runtime}_TMPDIR", str(context.scratch))
        context.environment.setdefault("ENROOT_CACHE_PATH", str(context.scratch))
        if self._file_name == "image.sqsh":
            if name.is_on_this_machine:
                context.environment["ENROOT_ALLOW_HTTP"] = "y"
            # Every release of Enroot takes a digest in the place of the tag.
            pull = ["import", "--output", str(image), f"{DOCKER}{name.registry}#{name.repository}:{self._digest}"]
        else:
            plain = ["--no-https"] if name.is_on_this_machine else []
            registry = re.sub(r"^registry-1\.", "", name.registry)  # Logins and mirrors use this name.
            pull = ["pull", *plain, str(image), f"{DOCKER}{registry}/{name.repository}@{self._digest}"]
        context.must_run(f"pulling {self.address}", self._program, *pull)
        if not image.is_file():
            raise HpckitError(f"{self._program} reported success, but it has not written the image.")
        record_pins(prefix, self.pins(prefix.name))


def _check_mount(mount: str, folder: Path) -> None:
    names = [match[1] or match[2] for match in VARIABLE.finditer(mount)]
    if any(name.startswith(_SET_IN_A_JOB) for name in names):
        return
    fix = "Correct `mounts`. If only the compute nodes have it, pass --no-check."
    if unset := [name for name in names if not os.environ.get(name)]:
        raise BadValue(f"the mount {mount} needs ${unset[0]}, which is not set here. {fix}")
    source = resolve_path(mount.partition(":")[0], folder)
    if not os.path.exists(source):
        raise BadValue(f"there is no {for_display(source)} to mount. {fix}")


def _variables_with(modules: Sequence[str]) -> Mapping[str, str]:
    if not modules:
        return os.environ
    from hpckit.environments.build_context import variables_with_modules

    return variables_with_modules(modules)


def _find_apptainer(variables: Mapping[str, str]) -> str | None:
    path = variables.get("PATH")
    return shutil.which("apptainer", path=path) or shutil.which("singularity", path=path)


def _has_pyxis(variables: Mapping[str, str]) -> bool:
    """Pyxis is a plugin that adds its options to srun."""
    if not (srun := shutil.which("srun", path=variables.get("PATH"))):
        return False
    done = processes.run([srun, "--help"], env=variables, stdin=subprocess.DEVNULL, capture_output=True)
    return b"--container-image" in done.stdout
