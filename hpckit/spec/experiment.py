"""One experiment, with every layer of settings applied.

The fields of `Experiment` are the table of keys. To add a key, add a field with a `Key`, and a row in
docs/reference/experiment-file.md. Reading it from a file, storing it in a run's record and writing it back all follow
from that field. Its value must be text, a number, a bool, a NamedTuple of those, or a tuple of any of these.
"""

import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_args, get_origin

from hpckit.spec import arguments, clouds, env_files, outcomes, training, values
from hpckit.spec.env_files import EnvSpec
from hpckit.spec.notify import Notify, read_notify
from hpckit.spec.outcomes import Metric, Results
from hpckit.spec.problems import BadValue
from hpckit.spec.repos import MAX_SWEPT_REPOS, Repo, read_datasets, read_models, write_repos
from hpckit.spec.sweep import Sweep, read_sweep
from hpckit.spec.training import DEFAULT_WARNING, NO_WARNING, Notice, Recover
from hpckit.spec.units import Gpus
from hpckit.spec.wandb_config import WandbConfig, read_wandb_config
from hpckit.spec.yamltree import Node

LOCAL, CLOUD = "local", "cloud"  # A record names one of these, or `slurm`, as its scheduler.
BEST_SUFFIX = ".best"  # After the name of a sweep, it means the best trial.
DATA_FOLDERS = ("data", "datasets")  # A job gets these even if git ignores them.
VARIABLE = re.compile(r"\$(?:\{([A-Za-z_][A-Za-z0-9_]*)\}|([A-Za-z_][A-Za-z0-9_]*))")


class Key(NamedTuple):
    """How one key of an experiment file is handled."""

    read: Callable[[Node], Any]  # turns the YAML into the field's value, or raises BadValue
    write: Callable[[Any], Any] | None = None  # turns it back, if `read` does not accept the stored form
    rebase: Callable[[Any, str], Any] | None = None  # moves its paths, for a value from a file in another folder
    is_sbatch_option: bool = False  # The value goes to the sbatch option of the same name, and clouds ignore it.
    is_environment: bool = False  # It names the job's environment. An experiment has at most one such key.


def _rebase_path(path: str, base: str) -> str:
    if is_rooted(path):
        return path
    moved = os.path.normpath(os.path.join(base, path))
    if is_rooted(moved) and not moved.startswith("/"):
        return f"./{moved}"  # A folder called `$x` or `~` must not be expanded.
    return moved


def _rebase_paths(paths: tuple[str, ...], base: str) -> tuple[str, ...]:
    return tuple(_rebase_path(path, base) for path in paths)


def _rebase_environment(spec: EnvSpec, base: str) -> EnvSpec:
    if spec.value.startswith(env_files.DOCKER):
        return spec
    return spec._replace(value=_rebase_path(spec.value, base))


def _rebase_conda(spec: EnvSpec, base: str) -> EnvSpec:
    value = spec.value
    if is_rooted(value) or not (is_path(value) or env_files.is_conda_file(value) or env_files.is_pixi_file(value)):
        return spec
    moved = _rebase_path(value, base)
    if not moved.startswith(("/", "./", "../")):  # Without `./`, it would be a name.
        moved = f"./{moved}"
    return spec._replace(value=moved)


_CONDA = Key(env_files.conda_value, EnvSpec.as_typed, _rebase_conda, is_environment=True)
_VENV = Key(env_files.venv_value, EnvSpec.as_typed, _rebase_environment, is_environment=True)
_CONTAINER = Key(
    env_files.container_value, lambda spec: spec.as_typed("image"), _rebase_environment, is_environment=True
)


@dataclass(frozen=True, repr=False)
class Experiment:
    """Run records store these fields by name, so a field can be added but never renamed."""

    name: Annotated[str, Key(values.run_name)]
    run: Annotated[str | tuple[str, ...], Key(values.command)]  # bash, or an argv
    vars: Mapping[str, str] = field(default_factory=dict)  # `settings` reads the mappings, entry by entry.
    args: Annotated[str | None, Key(arguments.read_style)] = None
    wandb_config: Annotated[WandbConfig | None, Key(read_wandb_config)] = None
    env: Mapping[str, str] = field(default_factory=dict)
    secrets: Annotated[tuple[str, ...], Key(values.secret_names)] = ()
    partition: Annotated[str | None, Key(values.partitions)] = None
    nodes: Annotated[int | None, Key(values.count)] = None
    gpus: Annotated[Gpus | None, Key(values.gpus, Gpus.as_typed)] = None
    cpus: Annotated[int | None, Key(values.count)] = None
    mem: Annotated[int | None, Key(values.memory, lambda size: size and f"{size}M")] = None  # megabytes
    time: Annotated[int | None, Key(values.duration, lambda time: time and f"{time}s")] = None  # 0 means no limit
    account: Annotated[str | None, Key(values.word, is_sbatch_option=True)] = None
    qos: Annotated[str | None, Key(values.word, is_sbatch_option=True)] = None
    constraint: Annotated[str | None, Key(values.line, is_sbatch_option=True)] = None
    sbatch: Mapping[str, str | bool] = field(default_factory=dict)  # True is a bare flag.
    modules: Annotated[tuple[str, ...], Key(values.words)] = ()
    conda: Annotated[EnvSpec | None, _CONDA] = None
    venv: Annotated[EnvSpec | None, _VENV] = None
    container: Annotated[EnvSpec | None, _CONTAINER] = None
    build: Annotated[str | None, Key(lambda node: values.setup(node).strip() or None)] = None
    # An empty list differs from None: it also keeps the data folders from the job.
    inputs: Annotated[tuple[str, ...] | None, Key(values.lines, rebase=_rebase_paths)] = None
    outputs: Annotated[tuple[str, ...], Key(values.lines, rebase=_rebase_paths)] = ()
    setup: Annotated[str | None, Key(values.setup)] = None
    prepare: Annotated[str | None, Key(lambda node: values.setup(node).strip() or None)] = None
    models: Annotated[tuple[Repo, ...], Key(read_models, write_repos)] = ()  # `repos` has the vars filled in.
    datasets: Annotated[tuple[Repo, ...], Key(read_datasets, write_repos)] = ()
    launcher: Annotated[str | None, Key(training.launcher)] = None
    procs: Annotated[int | None, Key(training.procs)] = None
    tasks: int | None = None  # the ranks on each node, whatever its GPUs. Only an Executor sets this.
    requeue: Annotated[int | None, Key(training.requeue)] = None  # the most restarts
    warn: Annotated[Notice | None, Key(training.warn, Notice.as_typed)] = None  # `warning` adds the default.
    recover: Annotated[Recover | None, Key(training.recover, Recover.as_typed)] = None
    on_resume: Mapping[str, str] = field(default_factory=dict)  # vars for every attempt but the first
    notify: Annotated[Notify | None, Key(read_notify)] = None
    metric: Annotated[Metric | None, Key(outcomes.metric)] = None
    results: Annotated[Results | None, Key(outcomes.results)] = None
    sweep: Annotated[Sweep | None, Key(read_sweep, Sweep.as_typed)] = None
    after: Annotated[tuple[str, ...], Key(values.lines)] = ()  # runs. A record has them by id.
    # These five apply only on a cloud.
    pip: Annotated[tuple[str, ...], Key(clouds.packages)] = ()
    image: Annotated[str | None, Key(clouds.image)] = None
    disk: Annotated[int | None, Key(clouds.disk)] = None  # gigabytes
    max_price: Annotated[float | None, Key(clouds.dollars)] = None  # dollars an hour
    max_cost: Annotated[float | None, Key(clouds.dollars)] = None  # dollars
    # The FILE:LINE or the flag that set each key, for messages. An entry of a mapping has a key like `vars.lr`.
    origins: Mapping[str, str] = field(default_factory=dict, compare=False)

    @property
    def environment_key(self) -> str | None:
        """The key that names the job's environment, such as `conda`. It is None if the job inherits the shell's."""
        return next((key for key in ENVIRONMENT_KEYS if getattr(self, key)), None)

    @property
    def environment_origin(self) -> str:
        """The line or the flag that named the job's environment."""
        return self.where(self.environment_key or "")

    @property
    def gpu_count(self) -> int:
        return self.gpus.number if self.gpus else 0

    @property
    def repos(self) -> list[Repo]:
        """The models and data sets. In a sweep, these are the ones of all its trials."""
        repos = (*self.models, *self.datasets)
        return list(dict.fromkeys(repo.with_vars(trial) for repo in repos for trial in self._values_for(repo)))

    @property
    def swept_revisions(self) -> list[Repo]:
        """The entries of `models` and `datasets` whose revision differs between the trials."""
        swept = self.sweep.names if self.sweep else ()
        return [repo for repo in (*self.models, *self.datasets) if set(swept).intersection(repo.revision_var_names)]

    def _values_for(self, repo: Repo) -> list[Mapping[str, str]]:
        if not self.sweep:
            return [self.vars]
        return [{**self.vars, **swept} for swept in self.sweep.values_of(repo.var_names, MAX_SWEPT_REPOS)]

    @property
    def keeps_pythonpath(self) -> bool:
        """A job that names its environment does not get the shell's PYTHONPATH, unless `env` refers to it."""
        return not self.environment_key or "PYTHONPATH" in self.env.get("PYTHONPATH", "")

    @property
    def ranks_per_node(self) -> int:
        if not self.launcher:
            return 1
        return self.tasks or self.gpu_count or self.procs or 1

    @property
    def warning(self) -> Notice | None:
        if self.requeue:
            return self.warn or DEFAULT_WARNING
        return None if self.warn == NO_WARNING else self.warn

    @property
    def withheld_variables(self) -> list[str]:
        """The variables of `notify` that the job does not get, because a program might print them."""
        return [name for name in self.notify.variables if name not in self.secrets] if self.notify else []

    @property
    def may_restart(self) -> bool:
        """Whether one job may have several attempts."""
        return bool(self.requeue or self.recover)

    def with_one_attempt(self) -> "Experiment":
        """Drop the keys that warn and restart the program."""
        return replace(self, requeue=None, warn=None, recover=None, on_resume={})

    @property
    def command_text(self) -> str:
        """`setup` and `run` as one text, for searching."""
        return f"{self.setup or ''}\n{self.run if isinstance(self.run, str) else ' '.join(self.run)}"

    def variables_in(self, *keys: str) -> set[str]:
        """The variables that the bash under these keys names."""
        return {match[1] for key in keys for match in re.finditer(r"\$\{?(\w+)", getattr(self, key) or "")}

    def without_full_paths(self) -> "Experiment":
        """Drop the inputs that have a full path. They are on the machine that runs the job, perhaps not here."""
        if not self.inputs:
            return self
        return replace(self, inputs=tuple(path for path in self.inputs if not is_rooted(path)) or None)

    def where(self, *keys: str) -> str:
        """The line or the flag that set the first of these keys."""
        return next(filter(None, map(self.origins.get, keys)), "")

    def to_json(self) -> dict[str, Any]:
        """The keys that are set, in the form that a run's record stores."""
        stored = {}
        for name in _TYPES:
            value = getattr(self, name)
            if value not in (None, {}, getattr(Experiment, name, None)):  # The class holds the defaults.
                stored[name] = _to_stored(value)
        return stored

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Experiment":
        """Keys from a later release are ignored."""
        return cls(**{name: _from_stored(_TYPES[name], value) for name, value in stored.items() if name in _TYPES})

    def as_typed(self) -> dict[str, Any]:
        """The keys that are set, in the form that an experiment file has."""
        typed = self.to_json()
        for name, key in KEY_TABLE.items():
            if key.write and name in typed:
                typed[name] = key.write(getattr(self, name))
        return dict(json.loads(json.dumps(typed)))  # YAML needs lists in place of tuples.


def _named_tuple_in(annotation: Any) -> Any:
    """Find the class in a field's type, such as `Gpus` in `Gpus | None` or `Repo` in `tuple[Repo, ...]`."""
    if hasattr(annotation, "_fields") and isinstance(annotation, type):
        return annotation
    return next(filter(None, map(_named_tuple_in, get_args(annotation))), None)


KEY_TABLE: dict[str, Key] = {f.name: get_args(f.type)[1] for f in fields(Experiment) if get_origin(f.type) is Annotated}
SBATCH_KEYS = {name: name.replace("_", "-") for name, key in KEY_TABLE.items() if key.is_sbatch_option}  # to options
ENVIRONMENT_KEYS = tuple(name for name, key in KEY_TABLE.items() if key.is_environment)
# The stored fields, each with its NamedTuple class, or with None if JSON has its type.
_TYPES = {f.name: _named_tuple_in(f.type) for f in fields(Experiment) if f.name != "origins"}


def _to_stored(value: Any) -> Any:
    if hasattr(value, "to_json"):
        return value.to_json()
    if hasattr(value, "_asdict"):
        return value._asdict()
    if isinstance(value, tuple):
        return [_to_stored(item) for item in value]
    return value


def _from_stored(named_tuple: Any, stored: Any) -> Any:
    if isinstance(stored, list):
        return tuple(_from_stored(named_tuple, item) for item in stored)
    if named_tuple is None:
        return stored
    if hasattr(named_tuple, "from_json"):
        return named_tuple.from_json(stored)
    return named_tuple(**{name: _from_stored(None, stored[name]) for name in named_tuple._fields if name in stored})


def is_path(conda: str) -> bool:
    """Whether a `conda` value is a folder rather than the name of an environment."""
    return "/" in conda or conda.startswith((".", "~", "$"))


def is_rooted(path: str) -> bool:
    """Whether a path starts with `/`, `~` or a variable. `~` and `$NAME` are expanded only in such a path."""
    return path.startswith(("/", "~/", "$")) or path == "~"


def resolve_path(path: str, folder: Path) -> Path:
    """Where a path from an experiment in `folder` points on this machine."""

    def value(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        if not os.environ.get(name):
            raise BadValue(f"${name} is not set here. Set it, or write the path out.")
        return os.environ[name]

    if is_rooted(path):
        path = os.path.expanduser(VARIABLE.sub(value, path))
    return Path(os.path.normpath(folder / path))
