"""The values of `conda`, `venv` and `container`. Each names an existing environment, or what to make one from."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from hpckit.spec import values
from hpckit.spec.problems import BadValue, shown
from hpckit.spec.yamltree import Node
from hpckit.util.patterns import lazy_pattern

# These are the files in envs/. They are listed here, so that reading an experiment does not list a folder.
SHIPPED = ("cpu", "imagegen", "llm", "rl")
LOCK_ENDING = ".conda-lock.yml"
PINS_NAME = "hpckit.lock"
DOCKER = "docker://"
_IMAGE_FILES = (".sif", ".simg", ".sqsh", ".squashfs")
_IMAGE_NAME = lazy_pattern(r"([\w.-]+(:\d+)?/)?[a-z0-9][a-z0-9._/-]*(:\w[\w.-]*)?(@sha256:[0-9a-f]{64})?", re.ASCII)


class EnvSpec(NamedTuple):
    """What one of those keys says. A record stores it as plain text if it has no options."""

    value: str  # a name, a folder, a file or an image
    extras: tuple[str, ...] = ()  # of a uv project
    groups: tuple[str, ...] | None = None  # None stands for the default groups
    environment: str = ""  # of a pixi project
    mounts: tuple[str, ...] = ()  # of a container, each as SOURCE[:TARGET[:ro]]
    package: str = ""  # the one member of a uv workspace to install

    def as_typed(self, key_of_value: str = "file") -> str | dict[str, Any]:
        options = {name: value for name, value in self._asdict().items() if value and name != "value"}
        if self.groups == ():
            options["groups"] = ()
        return {key_of_value: self.value, **options} if options else self.value

    def to_json(self) -> str | dict[str, Any]:
        stored = self.as_typed("value")
        if isinstance(stored, str):
            return stored
        return {name: list(value) if isinstance(value, tuple) else value for name, value in stored.items()}

    @classmethod
    def from_json(cls, stored: str | dict[str, Any]) -> "EnvSpec":
        if isinstance(stored, str):
            return cls(stored)
        extras, mounts = (tuple(stored.get(name, ())) for name in ("extras", "mounts"))
        groups = tuple(stored["groups"]) if "groups" in stored else None
        return cls(stored["value"], extras, groups, stored.get("environment", ""), mounts, stored.get("package", ""))


def is_conda_file(value: str) -> bool:
    return value.endswith((".yml", ".yaml"))


def is_pixi_file(value: str) -> bool:
    return os.path.basename(value) in ("pixi.toml", "pixi.lock", "pyproject.toml")


def is_uv_lock(value: str) -> bool:
    return os.path.basename(value) == "uv.lock"


def is_venv_file(value: str) -> bool:
    return value.endswith(".txt") or is_uv_lock(value)


def lock_for(file: Path) -> Path:
    """The lock is named after the file, so that it never replaces a conda-lock.yml that the user made."""
    return file.with_name(file.stem + LOCK_ENDING)


def conda_value(node: Node) -> EnvSpec:
    value, options = _value_and_options(node, "conda", "file", "environment")
    if is_venv_file(value):
        raise BadValue(f"a conda env cannot be built from {shown(value)}. Name a .yml file, or write `venv: {value}`.")
    if is_pixi_file(value):
        return EnvSpec(value, environment=values.word(options["environment"]) if options else "")
    if options:
        raise BadValue(f"`environment` chooses among those of a pixi project, and {shown(value)} is none. Remove it.")
    return EnvSpec(_buildable(value))


def venv_value(node: Node) -> EnvSpec:
    value, options = _value_and_options(node, "venv", "file", "extras", "groups", "package")
    if os.path.basename(value) == "pyproject.toml":
        raise BadValue("hpckit builds a project from its lock. Run `uv lock`, and write `venv: uv.lock`.")
    if is_conda_file(value) or is_pixi_file(value):
        raise BadValue(f"{shown(value)} is a conda file. Write `conda: {value}`.")
    if options and not is_uv_lock(value):
        raise BadValue(f"`{next(iter(options))}` needs a uv.lock. In a requirements file, write `-e .[NAME]`.")
    extras = values.words(options["extras"]) if "extras" in options else ()
    groups = values.words(options["groups"]) if "groups" in options else None
    package = values.word(options["package"]) if "package" in options else ""
    return EnvSpec(_buildable(value), extras, groups, package=package)


def container_value(node: Node) -> EnvSpec:
    image, options = _value_and_options(node, "container", "image", "mounts")
    if image.startswith(DOCKER):
        image = image.replace("#", "/", 1)  # Enroot puts `#` after the registry.
        if not _IMAGE_NAME.fullmatch(image.removeprefix(DOCKER)):  # The text is not shown, as it may have a password.
            raise BadValue("this is not the name of an image. Write it like docker://REGISTRY/NAME:TAG, with no login.")
    elif "://" in image:
        raise BadValue("hpckit pulls only docker:// images. Pull this one yourself, and name its .sif file.")
    elif not (image.endswith(_IMAGE_FILES) or image.startswith(("/", ".", "~", "$"))):
        raise BadValue(f"{shown(image)} is neither a .sif or .sqsh file nor an address. Write {DOCKER}{image}.")
    return EnvSpec(image, mounts=tuple(map(_mount, values.lines(options["mounts"]))) if options else ())


def _mount(text: str) -> str:
    if not re.fullmatch(r"[/~$][^:]*(:[/~$][^:]*)?(:r[ow])?", text):
        raise BadValue(f"{shown(text)} is not a mount. Write full paths, as in /datasets or /datasets:/data:ro.")
    return text


def _value_and_options(node: Node, key: str, key_of_value: str, *options: str) -> tuple[str, dict[str, Node]]:
    if not isinstance(node.value, dict):
        return values.line(node), {}
    given = values.entries(node, (key_of_value, *options), key)
    if key_of_value not in given:
        raise BadValue(f"`{key_of_value}` is missing under `{key}`. Add it.")
    return values.line(given.pop(key_of_value)), given


def _buildable(value: str) -> str:
    if value.endswith((".lock", ".toml")) and not is_venv_file(value):
        raise BadValue(
            f"hpckit cannot build an environment from {shown(value)}. Name an environment.yml, a conda-lock.yml or a "
            "pixi.toml under `conda`, or a uv.lock or a requirements.txt under `venv`."
        )
    return value
