"""Merging files, config and flags into one Experiment. A later layer overrides an earlier one."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

from hpckit.errors import InputError
from hpckit.spec import arguments, env_checks, sbatch_options, sizes, sweep, training_checks, values
from hpckit.spec.config import Defaults, project_defaults
from hpckit.spec.experiment import ENVIRONMENT_KEYS, VARIABLE, Experiment
from hpckit.spec.problems import BadValue, Problems, did_you_mean, shown
from hpckit.spec.project import Source, locate
from hpckit.spec.repos import MODELSCOPE
from hpckit.spec.settings import MAPPINGS, Layer, Setting, mapping, read_layer
from hpckit.spec.yamltree import Node, read_yaml
from hpckit.util.files import for_display

MAX_FILES = 20  # in one chain of `extends`


class Overrides(NamedTuple):
    """The changes that flags make to an experiment, as the user typed them."""

    keys: Mapping[str, str] = {}  # by the experiment's key, such as `mem` or `sbatch.exclude`
    assignments: Sequence[str] = ()  # VAR=VALUE
    sweeps: Sequence[str] = ()  # VAR=VALUES
    parallel: int | None = None
    options: Mapping[str, Sequence[str]] = {}  # for the record: the other flags that shape the run, with their values

    @property
    def texts(self) -> list[str]:
        return [*self.keys.values(), *self.assignments, *self.sweeps]


class StepSource(NamedTuple):
    """Where a step is defined. A file that extends a pipeline can add to the keys of a step."""

    where: str
    parts: Sequence[tuple[Node, Path]]  # each with its file


class ExperimentFile(NamedTuple):
    source: Source
    layers: list[Layer]  # In a pipeline, these are the defaults of every step.
    steps: dict[str, StepSource]


def read_file(path: Path, problems: Problems, defaults: Sequence[Defaults]) -> ExperimentFile:
    file = _experiment_file(path)
    source = locate(file.parent, file)
    stem = source.folder.name if file.stem == "exp" else file.stem
    named = {"name": Setting(values.name_from(stem), ""), "file": Setting(None, for_display(file))}
    chain = _FileChain(source.folder, problems)
    return ExperimentFile(source, [named, *default_layers(source, defaults, problems), *chain.read(file)], chain.steps)


def read_step(step: StepSource, source: Source, problems: Problems) -> list[Layer]:
    layers = []
    for node, file in step.parts:
        if not (node.is_null or isinstance(node.value, dict)):
            raise BadValue("a step needs keys, such as `run`. Write it like `train: {run: python train.py}`.")
        entries = dict(mapping(node, "run: python train.py"))
        if "name" in entries:
            problems.add(entries["name"].where, "a step is named by its key under `steps`. Remove `name`.")
        chain = _FileChain(source.folder, problems)
        layers += chain.read_entries(entries, file, (file.resolve(),))
        if chain.steps:
            raise BadValue("a step cannot have `steps` of its own. List them all in the pipeline.")
    return layers


def load_file(
    path: Path, overrides: Overrides, problems: Problems, defaults: Sequence[Defaults] = (), needs_run: bool = True
) -> tuple[Experiment, Source]:
    """Read an experiment file. `defaults` are the personal ones, which `render` leaves out.

    A key with a mistake is added to `problems` and left out, so that the caller can check the rest too.
    For a pipeline, the experiment has only the keys beside `steps`.
    """
    file = read_file(path, problems, defaults)
    return experiment_in(file, overrides, problems, needs_run), file.source


def experiment_in(file: ExperimentFile, overrides: Overrides, problems: Problems, needs_run: bool = True) -> Experiment:
    if needs_run and not file.steps and not any("run" in layer for layer in file.layers):
        where = f"{file.layers[0]['file'].where}:1"
        problems.add(where, "`run` is missing. Add the command, as in `run: python train.py`.")
    return combine(file.layers, overrides, problems)


def load_command(
    argv: Sequence[str], overrides: Overrides, problems: Problems, defaults: Sequence[Defaults]
) -> tuple[Experiment, Source]:
    """The experiment for `submit -- CMD`. One word with spaces in it is bash, as it is for ssh."""
    source = locate(Path.cwd())
    is_bash = len(argv) == 1 and len(argv[0].split()) > 1 and not os.path.exists(argv[0])
    run = Node(argv[0] if is_bash else [Node(word, "") for word in argv], "the command")
    named = vars_named_in(argv, is_bash)
    assigned = [assignment.partition("=")[0] for assignment in overrides.assignments]
    declared = Node({name: Node("", "-s") for name in assigned if name in named}, "-s")
    layers = [
        {"name": Setting(values.name_from(source.folder.name), "")},
        *default_layers(source, defaults, problems),
        read_layer({"run": run, "vars": declared}, ".", problems),
    ]
    return combine(layers, overrides, problems), source


def vars_named_in(words: Sequence[str], is_bash: bool) -> set[str]:
    """With no file to declare vars in, naming one in the command declares it. An argv needs the form `${NAME}`."""
    matches = (match for word in words for match in VARIABLE.finditer(word))
    return {match[1] or match[2] for match in matches if match[1] or is_bash}


def apply(experiment: Experiment, overrides: Overrides, problems: Problems) -> Experiment:
    """Apply flags to an experiment that is already loaded."""
    layer: Layer = {}
    for key in (item.name for item in fields(experiment) if item.name != "origins"):
        value = getattr(experiment, key)
        if key in MAPPINGS:
            layer |= {f"{key}.{name}": Setting(entry, "") for name, entry in value.items()}
        else:
            layer[key] = Setting(value, "")
    return combine([layer], overrides, problems)


def _experiment_file(path: Path) -> Path:
    if os.path.isdir(path):
        path = path / "exp.yaml"
    if not os.path.exists(path):
        neighbours = [str(file) for file in path.parent.glob("*.y*ml")] if os.path.isdir(path.parent) else []
        guess = did_you_mean(str(path), neighbours)
        fix = f"Did you mean {guess}?" if guess else "`hpckit init` writes one. To run a command, put it after `--`."
        raise InputError(f"{path}: no such file. {fix}")
    if path.suffix == ".py":
        raise InputError(f"{path}: expected an experiment file in YAML. To run it: hpckit submit -- python {path}")
    if path.suffix in (".sh", ".sbatch", ".slurm"):
        raise InputError(
            f"{path}: expected an experiment file in YAML. To run this script as it is, use `hpckit submit`."
        )
    return path.parent.resolve() / path.name


def default_layers(source: Source, personal: Sequence[Defaults], problems: Problems) -> list[Layer]:
    layers = [read_layer(defaults.entries, str(defaults.file.parent), problems) for defaults in personal]
    to_project = os.path.relpath(source.project, source.folder)
    return [*layers, read_layer(project_defaults(source.project, problems).entries, to_project, problems)]


class _FileChain:
    """An experiment file and all that it extends, bases first."""

    def __init__(self, folder: Path, problems: Problems) -> None:
        self.folder, self.problems = folder, problems
        self.files_read = 0
        self.steps: dict[str, StepSource] = {}

    def read(self, file: Path, extended_by: tuple[Path, ...] = ()) -> list[Layer]:
        self.files_read += 1
        root = read_yaml(file, self.problems)
        try:
            entries = dict(mapping(root, "run: python train.py"))
        except BadValue as error:
            raise InputError(f"{root.where}: {error}") from None
        if "parameters" in entries and "method" in entries:
            from hpckit.spec.wandb_sweep import as_experiment

            entries = as_experiment(entries)
        return self.read_entries(entries, file, (*extended_by, file.resolve()))

    def read_entries(self, entries: dict[str, Node], file: Path, chain: tuple[Path, ...]) -> list[Layer]:
        steps = entries.pop("steps", None)
        extends = entries.pop("extends", None)
        own = read_layer(entries, os.path.relpath(file.parent, self.folder), self.problems)
        layers = [*self._read_bases(extends, file, chain), own]
        if steps:
            own["steps"] = Setting(None, steps.where)
            self._add_steps(steps, file)
        return layers

    def _read_bases(self, extends: Node | None, file: Path, chain: tuple[Path, ...]) -> list[Layer]:
        if extends is None or extends.is_null:
            return []
        try:
            bases = [self.base(file.parent, values.line(item), chain) for item in values.items(extends)]
        except BadValue as error:
            raise InputError(f"{extends.where}: {error}") from None
        return [layer for base in bases for layer in self.read(base, chain)]

    def _add_steps(self, steps: Node, file: Path) -> None:
        if not (isinstance(steps.value, dict) and steps.value):
            raise InputError(
                f"{steps.where}: `steps` needs a name for each step, as in `train: {{run: python train.py}}`. "
                "For a number of training steps, use a var."
            )
        for name, node in steps.value.items():
            earlier = self.steps[name].parts if name in self.steps else ()
            self.steps[name] = StepSource(node.where, [*earlier, (node, file)])

    def base(self, folder: Path, typed: str, chain: tuple[Path, ...]) -> Path:
        file = Path(os.path.normpath(folder / os.path.expanduser(typed)))
        if not os.path.isfile(file):
            raise BadValue(f"there is no file {for_display(file)}. The path is relative to this file.")
        if file.resolve() in chain:
            raise BadValue(f"{typed} leads back to this file. Remove one `extends`.")
        if self.files_read >= MAX_FILES:
            raise BadValue(f"more than {MAX_FILES} files extend each other. Merge some of them.")
        return file


def combine(layers: list[Layer], overrides: Overrides, problems: Problems) -> Experiment:
    merged: Layer = {}
    flags = dict(overrides.keys)
    if "array" in flags:
        with problems.at("--array"):
            tasks, parallel = sweep.read_array(flags.pop("array"))
            overrides, layers = _with_array(overrides, tasks, parallel), [*layers, _array_variables(tasks)]
    for layer in (*layers, read_layer(_as_nodes(flags), ".", problems)):
        _merge(merged, layer, problems)
    _add_sweep(merged, overrides, problems)
    for assignment in overrides.assignments:
        with problems.at("-s"):
            merged |= _assigned(assignment, merged)
    _check_names(merged, problems)
    keys: dict[str, Any] = {"run": ""} | {key: {} for key in MAPPINGS}
    for key, setting in merged.items():
        group, _, name = key.partition(".")
        if setting.value is None:
            continue
        if name:
            keys[group][name] = setting.value
        else:
            keys[key] = setting.value
    keys.setdefault("name", layers[0]["name"].value)
    experiment = Experiment(**keys, origins={key: setting.where for key, setting in merged.items()})
    if experiment.args and experiment.run:
        with problems.at(experiment.where("run", "args")):
            experiment = replace(experiment, run=arguments.with_placeholder(experiment.run))
    experiment = _without_bad_repos(experiment, problems)
    env_checks.check(experiment, problems)
    training_checks.check(experiment, problems)
    sizes.check(experiment, problems)
    return experiment


def _with_array(overrides: Overrides, tasks: Sequence[int], parallel: int | None) -> Overrides:
    """For an experiment, an array is a sweep over SLURM_ARRAY_TASK_ID."""
    if any(assignment.startswith(f"{values.ARRAY_TASK}=") for assignment in overrides.assignments):
        return overrides  # The command that `why` suggests for one trial has both flags.
    listed = f"{tasks[0]}..{tasks[-1]}..{tasks.step}" if isinstance(tasks, range) else ",".join(map(str, tasks))
    sweeps = [*overrides.sweeps, f"{values.ARRAY_TASK}={listed}"]
    return overrides._replace(sweeps=sweeps, parallel=overrides.parallel or parallel)


def _array_variables(tasks: Sequence[int]) -> Layer:
    """A program may divide its work by these. Slurm's own would describe the jobs of the sweep."""
    step = tasks.step if isinstance(tasks, range) else 1
    numbers = {"MIN": tasks[0], "MAX": tasks[-1], "COUNT": len(tasks), "STEP": step}
    return {f"env.SLURM_ARRAY_TASK_{name}": Setting(str(number), "--array") for name, number in numbers.items()}


def _as_nodes(flags: Mapping[str, str]) -> dict[str, Node]:
    nodes, options = {}, {}
    for key, text in flags.items():
        if key.startswith("sbatch."):
            options[key.removeprefix("sbatch.")] = Node(text, "--sbatch", plain=True)
        else:
            nodes[key] = Node(text, "--gpu" if key == "gpus" else f"--{key.replace('_', '-')}")
    return nodes | ({"sbatch": Node(options, "--sbatch")} if options else {})


def _without_bad_repos(experiment: Experiment, problems: Problems) -> Experiment:
    """An entry of `models` or `datasets` can be checked only when its vars have their values."""
    checked = replace(experiment, models=(), datasets=())
    for key in ("models", "datasets"):
        with problems.at(experiment.where(key)):
            with_entries = replace(checked, **{key: getattr(experiment, key)})
            for repo in with_entries.swept_revisions:
                if repo.kind != "model" or repo.source == MODELSCOPE:
                    raise BadValue(
                        f"a sweep cannot choose the revision of {repo.repo}, because it is not a model on "
                        "Hugging Face. Submit once for each revision."
                    )
            if with_entries.repos:
                checked = with_entries
    return checked


def _merge(merged: Layer, layer: Layer, problems: Problems) -> None:
    """Add a layer. If two settings exclude each other, the later one is kept. In one layer, they are a mistake."""
    merged |= layer
    pairs = [*combinations(ENVIRONMENT_KEYS, 2), ("sbatch.mem-per-cpu", "sbatch.mem-per-gpu")]
    for key, options in sbatch_options.CLASHES.items():
        present = [name for name in options if f"sbatch.{name}" in merged]
        pairs += [(key, f"sbatch.{n}") for n in present if sbatch_options.clashes(n, merged[f"sbatch.{n}"].value)]
    for first, second in pairs:
        if any(key not in merged or merged[key].value is None for key in (first, second)):
            continue
        # A flag for the CPUs must not quietly change the number of tasks.
        if (first in layer and second in layer) or second.startswith("sbatch.ntasks"):
            fix = "Use `cpus-per-task` under `sbatch`." if second.startswith("sbatch.ntasks") else "Keep one."
            where = (layer.get(second) or merged[first]).where
            problems.add(where, f"`{first}` and `{second}` cannot be used together. {fix}")
        else:
            del merged[second if first in layer else first]


def _add_sweep(merged: Layer, overrides: Overrides, problems: Problems) -> None:
    """--sweep adds or replaces a param, and -s fixes one to a single value. Each param also declares a var."""
    swept, where = merged.get("sweep") or Setting(None, "")
    if not (swept or overrides.sweeps or overrides.parallel):
        return
    if not swept:
        swept, where = sweep.Sweep(), "--sweep" if overrides.sweeps else "--parallel"
    pinned = {assignment.partition("=")[0] for assignment in overrides.assignments}
    added: dict[str, sweep.Param] = {}
    for typed in overrides.sweeps:
        with problems.at("--sweep"):
            name, param = sweep.read_flag(typed)
            if name in added or name in pinned:
                raise BadValue(f"{name} is given twice. Give all its values in one --sweep.")
            added[name] = param
    defaults = {key.removeprefix("vars."): setting.value for key, setting in merged.items() if key.startswith("vars.")}
    had_names, swept = swept.names, swept.without({*added}).with_params(added)
    for name in swept.names:  # Where a var can have only one value, it has its first.
        if name in swept.params:
            first = swept.params[name].at(0)
        else:
            first = next(entry[name] for entry in swept.combinations if name in entry)
        merged.setdefault(f"vars.{name}", Setting(first, where))
    swept = swept.without(pinned)._replace(parallel=overrides.parallel or swept.parallel)
    merged["sweep"] = Setting(None, where)
    with problems.at(where):
        if swept.names:
            metric = merged["metric"].value if "metric" in merged else None
            sweep.check(swept, bool(metric and metric.goal), defaults)
            merged["sweep"] = Setting(swept, where)
        elif not (had_names or overrides.sweeps):
            raise BadValue("there is nothing to sweep. Add `params`, or --sweep seed=0..4.")


def _assigned(assignment: str, merged: Layer) -> Layer:
    name, equals, value = assignment.partition("=")
    is_removal = name.startswith("~") and _has_args(merged) and merged["args"].value == "hydra"
    if not (equals or is_removal):
        raise BadValue(f"{shown(assignment)} has no value. Write it like -s lr=1e-3.")
    if f"vars.{values.var_name(name)}" not in merged and not _has_args(merged) and name != values.ARRAY_TASK:
        _refuse_argument_name(name)
        declared = [key.removeprefix("vars.") for key in merged if key.startswith("vars.")]
        guess = did_you_mean(name, declared)
        listed = f" The vars are: {', '.join(declared)}." if declared else ""
        fix = f"Did you mean {guess}?" if guess else f"Declare it under `vars`, and use it as ${{{name}}}.{listed}"
        raise BadValue(f"there is no var called {name}. {fix}")
    return {f"vars.{name}": Setting(value, "-s")}


def _check_names(merged: Layer, problems: Problems) -> None:
    """Each variable must have one source. Otherwise `-s` or `.env` would be overridden without a warning."""
    secrets = merged.get("secrets", Setting(None, "")).value or ()
    # A step or a file that turns `args` off still inherits the vars, and may use them as ${optim.lr}.
    knows_args = _has_args(merged) or bool("args" in merged and merged["args"].where)
    for key, setting in merged.items():
        group, _, name = key.partition(".")
        if group == "vars" and setting.where and not knows_args:
            with problems.at(setting.where):
                _refuse_argument_name(name)
        if key == "sbatch.export" and setting.where == "--sbatch":
            for var in (var for var in re.findall(r"(\w+)=", str(setting.value)) if f"vars.{var}" in merged):
                problems.add(setting.where, f"the var {var} would replace this value. Use -s {var}=VALUE.")
        if key == "vars.args" and _has_args(merged):
            problems.add(setting.where, "with the key `args`, ${args} means all vars. Give this var another name.")
        if group in ("vars", "env") and name in secrets:
            problems.add(setting.where, f"{name} is a secret, and this would record it. Move its value to .env.")
        elif group == "env" and f"vars.{name}" in merged and setting.value not in (f"${name}", f"${{{name}}}"):
            problems.add(setting.where, f"{name} is also a var, and vars are exported already. Keep one.")


def _has_args(merged: Layer) -> bool:
    return "args" in merged and bool(merged["args"].value)


def _refuse_argument_name(name: str) -> None:
    try:
        if not name.isidentifier():
            values.env_name(name)
    except BadValue as error:
        raise BadValue(f"{error} To pass it as an argument, add `args: hydra` or `args: flags`.") from None
