"""The `site:` settings, which adapt hpckit's requests to one cluster's rules."""

import re
import shlex
from collections.abc import Mapping
from typing import Any, NamedTuple

from hpckit.spec import values
from hpckit.spec.experiment import SBATCH_KEYS, Experiment
from hpckit.spec.problems import BadValue, Problems, shown
from hpckit.spec.settings import unknown_key
from hpckit.spec.yamltree import Node

GPU_OPTIONS = ("gres", "gpus-per-node", "gpus")
_OMISSIBLE = (
    *("partition", *SBATCH_KEYS.values(), "nodes", "gpus", "cpus", "mem", "time", "no-requeue"),
    *("mem-per-cpu", "mem-per-gpu", "exclusive", "export"),
)
_OPTION_NAMES = {"cpus-per-task": "cpus", **dict.fromkeys(GPU_OPTIONS, "gpus")}


class Site(NamedTuple):
    gpu_option: str = "gres"
    omit: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()
    sbatch: tuple[str, ...] = ()  # a command to call instead
    secrets: str | None = None  # how they reach a job: `environment` or `file`. With None, hpckit finds out.
    cuda: str | None = None  # the newest version that the nodes' drivers support
    debug: str = "salloc"  # what allocates a debug session: `salloc` or `sbatch`
    debug_ssh: str | None = None  # how SSH reaches its node: `jump` or `srun`. With None, hpckit finds out.
    container: str | None = None  # what runs a docker:// image: `apptainer` or `pyxis`. With None, hpckit finds out.

    def modules_for(self, experiment: Experiment) -> list[str]:
        return list(dict.fromkeys((*self.modules, *experiment.modules)))


def read_site(site: Site, entries: Mapping[str, Node], is_personal: bool, problems: Problems) -> Site:
    """Apply one more file's settings to `site`."""
    changes: dict[str, Any] = {}
    for key, node in entries.items():
        with problems.at(node.where):
            if key not in Site._fields:
                raise BadValue(unknown_key(key, Site._fields))
            if key in ("sbatch", "secrets") and not is_personal:
                raise BadValue(
                    f"a project cannot set `site.{key}`, because it comes with a clone. Use your own config."
                )
            changes[key] = Site._field_defaults[key] if node.is_null else _read(key, node)
    return site._replace(**changes)


def _read(key: str, node: Node) -> str | tuple[str, ...]:
    if key == "gpu_option":
        return _one_of(_option(values.word(node)), GPU_OPTIONS)
    if key == "secrets":
        return _one_of(values.word(node), ("environment", "file"))
    if key == "debug":
        return _one_of(values.word(node), ("salloc", "sbatch"))
    if key == "debug_ssh":
        return _one_of(values.word(node), ("jump", "srun"))
    if key == "container":
        return _one_of(values.word(node).replace("singularity", "apptainer"), ("apptainer", "pyxis"))
    if key == "cuda":
        version = re.fullmatch(r"([0-9]{2})(\.[0-9]+)?(\.[0-9]+)?", values.word(node))
        if not version:
            raise BadValue("write the CUDA version that nvidia-smi shows on a GPU node, such as 12.4.")
        return version[1] + (version[2] or ".0")
    if key == "omit":
        return tuple(_one_of(_OPTION_NAMES.get(name, name), _OMISSIBLE) for name in map(_option, values.words(node)))
    if key == "modules":
        return values.words(node)
    try:
        return tuple(map(values.text, node.value) if isinstance(node.value, list) else shlex.split(values.line(node)))
    except ValueError as error:
        raise BadValue(f"this is not a command ({error}). Write it like `sbatch: /opt/bin/sbatch`.") from None


def _option(word: str) -> str:
    return word.lstrip("-").replace("_", "-")


def _one_of(word: str, choices: tuple[str, ...]) -> str:
    if word not in choices:
        raise BadValue(f"{shown(word)} is not one of: {', '.join(choices)}.")
    return word
