"""How a committed script finds what `hpckit prepare` has made: through a file in the clone that git ignores."""

import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from hpckit.environments.registry import environment_for
from hpckit.spec.experiment import VARIABLE, Experiment
from hpckit.spec.project import Source
from hpckit.spec.repos import HUGGINGFACE
from hpckit.util.files import short_hash

FOLDER = ".hpckit"
CACHE_VARIABLES = ("HF_HUB_CACHE", "HF_DATASETS_CACHE")
_CODE_SUFFIXES = (".py", ".sh", ".bash", ".R", ".jl", ".pl")
_EXTENSION_MODULE = re.compile(r"\.(cpython-[^.]+|abi3)\.so$")


class AssetPaths(NamedTuple):
    """Where a script finds the job's assets: the built env, the models and the data sets."""

    prefix: Path | None  # of the built env
    variables: Mapping[str, str]


class AssetsFile(NamedTuple):
    """The file in a clone that has the `AssetPaths` for a committed script."""

    file: str  # relative to the experiment's folder
    command: str  # that makes it
    is_optional: bool  # The user may have the models in a cache, or an env with the name of one that hpckit ships.


def needs_assets(experiment: Experiment) -> bool:
    return bool(_is_certain(experiment) or experiment.models or environment_for(experiment).can_build)


def _is_certain(experiment: Experiment) -> bool:
    """Whether a script cannot run without `hpckit prepare`."""
    is_built = environment_for(experiment).must_build or experiment.build
    from_elsewhere = any(model.source != HUGGINGFACE for model in experiment.models)
    return bool(is_built or from_elsewhere or experiment.datasets or experiment.prepare)


def assets_file_for(experiment: Experiment, source: Source) -> AssetsFile | None:
    if not needs_assets(experiment):
        return None
    used = variables_of_assets(experiment, source)
    # Any other setting may change with no need to prepare again. Committed scripts hold this list's hash, so a new
    # key may join the list only if it is set.
    stored = experiment.to_json()
    asked = [
        stored.get("conda"),
        stored.get("venv"),
        experiment.repos,
        experiment.prepare,
        used,
        bool(experiment.gpu_count),
    ]
    asked += [stored[key] for key in ("container", "build") if key in stored]
    flags = [w for name in used if experiment.where(f"vars.{name}") == "-s" for w in ("-s", f"{name}={used[name]}")]
    flags += ["--gpu", str(experiment.gpu_count)] if experiment.where("gpus") == "--gpu" else []
    file = str(Path(source.subfolder, source.file.name if source.file else ""))
    name = short_hash(json.dumps(asked, sort_keys=True))
    return AssetsFile(
        f"{FOLDER}/{name}.sh", shlex.join(["hpckit", "prepare", file, *flags]), not _is_certain(experiment)
    )


def built_files(experiment: Experiment, prefix: Path | None) -> Path | None:
    """The folder with what `build` has made in the project, if the env's Python does not find all of that by itself."""
    if not (experiment.build and prefix):
        return None
    from hpckit.environments.project_use import read_use

    if not (use := read_use(prefix)):
        return None
    libraries = (path for path in (prefix / use.built).rglob("*.so") if not _EXTENSION_MODULE.search(path.name))
    return prefix / use.built if use.made or any(libraries) else None


def variables_of_assets(experiment: Experiment, source: Source) -> dict[str, str]:
    """The vars that choose a model or a data set, or that `prepare` or `build` uses."""
    named = [name for repo in (*experiment.models, *experiment.datasets) for name in repo.var_names]
    named += sorted(experiment.variables_in("build"))
    used = {name: experiment.vars[name] for name in named if name in experiment.vars}
    return used | {n: value for n, value in variables_of_prepare(experiment, source).items() if n in experiment.vars}


def scripts_of_prepare(experiment: Experiment, source: Source) -> Sequence[Path]:
    """The programs that `prepare` names, by path or as a module, in its own folder or one that it changes to."""
    command = VARIABLE.sub(lambda m: experiment.vars.get(m[1] or m[2], m[0]), experiment.prepare or "")
    words = [word for word in re.findall(r"[^\s;&|<>()=\"']+", command) if len(word) < 200]
    names = [word for word in words if word.endswith(_CODE_SUFFIXES)]
    names += re.findall(r"(?m)(?:^|[;&|]|\b(?:bash|sh|source) )\s*([\w.-]*/[\w./-]{1,200})", command)
    names += [f"{module.replace('.', '/')}.py" for module in re.findall(r"-m +([\w.]{1,200})", command)]
    names += ["Makefile"] if "make" in words else []
    folders = [".", *(folder for before, folder in pairwise(words) if before in ("cd", "pushd", "-C"))]
    paths = dict.fromkeys(Path(os.path.normpath(source.folder / folder / name)) for folder in folders for name in names)
    return [p for p in paths if p.is_relative_to(source.project) and p.is_file() and p.stat().st_size < 1024**2]


def variables_of_prepare(experiment: Experiment, source: Source) -> dict[str, str]:
    """The vars and `env` entries that it or its programs name. A new learning rate downloads nothing."""
    words = _names_in(_own_text(experiment, source))
    words |= {word for name in words & experiment.env.keys() for word in _names_in(experiment.env[name])}
    return {name: value for name, value in {**experiment.vars, **experiment.env}.items() if name in words}


def _names_in(text: str) -> set[str]:
    """The words, and names such as that in ${data.dir}."""
    return {*re.findall(r"\w+", text), *re.findall(r"\$\{([^{}]+)\}", text)}


def text_of_prepare(experiment: Experiment, source: Source) -> str:
    """The command, its programs and the values of its variables, for searching."""
    return " ".join([_own_text(experiment, source), *variables_of_prepare(experiment, source).values()])


def _own_text(experiment: Experiment, source: Source) -> str:
    scripts = (path.read_text(errors="replace") for path in scripts_of_prepare(experiment, source))
    return " ".join([experiment.prepare or "", *scripts])
