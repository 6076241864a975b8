"""Telling an environment that hpckit builds from one that exists."""

import os
from pathlib import Path

from hpckit.spec import values
from hpckit.spec.problems import BadValue, shown
from hpckit.spec.yamltree import Node

# The files in envs/. Spelled out, so that reading an experiment lists no folder.
SHIPPED = ("cpu", "imagegen", "llm", "rl")
LOCK_ENDING = ".conda-lock.yml"
PINS_NAME = "hpckit.lock"


def is_conda_file(value: str | None) -> bool:
    return bool(value and value.endswith((".yml", ".yaml")))


def is_venv_file(value: str | None) -> bool:
    return bool(value and (value.endswith(".txt") or os.path.basename(value) == "uv.lock"))


def lock_for(file: Path) -> Path:
    """Its own name, so that a conda-lock.yml which the user made is never replaced."""
    return file.with_name(file.stem + LOCK_ENDING)


def conda_value(node: Node) -> str:
    value = values.line(node)
    if is_venv_file(value):
        raise BadValue(
            f"conda cannot be built from {shown(value)}. Name a .yml, or for pip's or uv's: `venv: {value}`."
        )
    return _buildable(value)


def venv_value(node: Node) -> str:
    value = values.line(node)
    if is_conda_file(value):
        raise BadValue(f"{shown(value)} is conda's. Write `conda: {value}`.")
    return _buildable(value)


def _buildable(value: str) -> str:
    if value.endswith((".lock", ".toml")) and not is_venv_file(value):
        raise BadValue(
            f"hpckit cannot build an environment from {shown(value)}. Name an environment.yml or a conda-lock.yml "
            "under `conda`, or a uv.lock or a requirements.txt under `venv`."
        )
    return value
