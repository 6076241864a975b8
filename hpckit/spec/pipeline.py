"""The `steps` of an experiment file. Each step becomes an experiment of its own."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from hpckit.spec import load
from hpckit.spec.experiment import BEST_SUFFIX, Experiment
from hpckit.spec.load import ExperimentFile, Overrides
from hpckit.spec.problems import BadValue, Problems, did_you_mean, shown
from hpckit.spec.settings import Layer, Setting
from hpckit.spec.units import listed

MAX_STEPS = 100
_STEP_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,39}")
_RUN_ID = re.compile(r".+-[1-9][0-9]*(\..+)?")


class Steps(NamedTuple):
    name: str  # of the pipeline
    experiments: dict[str, Experiment]  # Each follows those that it waits for, and names them as `.STEP` in `after`.


def load_steps(file: ExperimentFile, overrides: Overrides, problems: Problems) -> Steps:
    if len(file.steps) > MAX_STEPS:
        problems.add(
            list(file.steps.values())[MAX_STEPS].where,
            f"a pipeline has at most {MAX_STEPS} steps. Use a `sweep` for steps that differ only in their vars.",
        )
        problems.raise_if_any()
    layers = {name: [*file.layers, *_read_step(name, file, problems)] for name in file.steps}
    problems.raise_if_any()
    plain = {name: load.combine(own, Overrides(), Problems()) for name, own in layers.items()}
    pipeline = load.combine(file.layers, Overrides(_only(overrides.keys, "name")), Problems()).name
    experiments = {}
    for name, own in overrides_by_step(overrides, plain, problems).items():
        experiment = load.combine(layers[name], own, problems)
        with problems.at(experiment.where("after")):
            after = [_as_step(typed, file.steps) for typed in experiment.after]
            experiments[name] = replace(experiment, name=f"{pipeline}-{name}", after=tuple(after))
    problems.raise_if_any()
    return Steps(pipeline, {name: experiments[name] for name in _in_order(experiments, problems)})


def _only(keys: Mapping[str, str], name: str) -> dict[str, str]:
    return {key: text for key, text in keys.items() if key == name}


def _read_step(name: str, file: ExperimentFile, problems: Problems) -> list[Layer]:
    step = file.steps[name]
    if not _STEP_NAME.fullmatch(name) or name == BEST_SUFFIX[1:]:
        problems.add(
            step.where,
            f"a step cannot be called {shown(name)}. Start with a letter, use up to 40 letters, digits, `_` and `-`, "
            "and do not use the name `best`.",
        )
    layers: list[Layer] = []
    with problems.at(step.where):
        layers = load.read_step(step, file.source, problems)
        if not any("run" in layer for layer in (*file.layers, *layers)):
            raise BadValue(f"the step {name} has no command. Add one, as in `run: python train.py`.")
    return [*layers, {"file": Setting(None, step.where)}]


def overrides_by_step(
    overrides: Overrides, steps: Mapping[str, Experiment], problems: Problems
) -> dict[str, Overrides]:
    """-s goes to the steps that have the var, and --sweep to such sweeps. A new var goes to those with `args`."""
    sweeps = {name: step for name, step in steps.items() if step.sweep}
    declared = {var for step in steps.values() for var in step.vars}
    if "array" in overrides.keys:
        problems.add("--array", "a pipeline has several jobs. Give one of its steps a `sweep` instead.")

    def takes(step: Experiment, typed: str) -> bool:
        return _var_in(typed) in step.vars or bool(step.args and _var_in(typed) not in declared)

    for typed in (typed for typed in overrides.assignments if not any(takes(step, typed) for step in steps.values())):
        _check_var("-s", _var_in(typed), "step", steps.values(), problems)
    for typed in (typed for typed in overrides.sweeps if not any(takes(step, typed) for step in sweeps.values())):
        _check_var("--sweep", _var_in(typed), "step with a `sweep`", sweeps.values(), problems)
    if overrides.parallel and not sweeps:
        problems.add("--parallel", "no step has a `sweep`. Remove --parallel.")
    return {
        name: overrides._replace(
            assignments=[typed for typed in overrides.assignments if takes(step, typed)],
            sweeps=[typed for typed in overrides.sweeps if step.sweep and takes(step, typed)],
            parallel=overrides.parallel if step.sweep else None,
        )
        for name, step in steps.items()
    }


def _var_in(typed: str) -> str:
    return typed.partition("=")[0]


def _check_var(flag: str, name: str, what: str, steps: Iterable[Experiment], problems: Problems) -> None:
    declared = sorted({var for step in steps for var in step.vars})
    if name not in declared:
        guess = did_you_mean(name, declared)
        fix = f"Did you mean {guess}?" if guess else "Declare it under `vars`."
        problems.add(flag, f"no {what} has a var called {shown(name)}. {fix}")


def _as_step(typed: str, steps: Mapping[str, object]) -> str:
    """A run outside the pipeline must be named by its id. Otherwise a mistyped step could mean some other run."""
    name = typed.removesuffix(BEST_SUFFIX)
    if name in steps:
        return f".{typed}"
    if _RUN_ID.fullmatch(name):
        return typed
    if "," in name:
        raise BadValue(f"there is no step {shown(name)}. Write several as a list: [{typed}].")
    guess = did_you_mean(name, steps)
    fix = f"Did you mean {guess}?" if guess else f"The steps are {listed(list(steps), 20)}. Name another run by its id."
    raise BadValue(f"there is no step {shown(name)}. {fix}")


def awaited_steps(experiment: Experiment) -> list[str]:
    """Return the steps of the same pipeline that it waits for, as `STEP` or `STEP.best`."""
    return [name[1:] for name in experiment.after if name.startswith(".")]


def _in_order(steps: Mapping[str, Experiment], problems: Problems) -> list[str]:
    """The order of the file is kept where it can be."""
    ordered: dict[str, None] = {}

    def visit(name: str, path: list[str]) -> None:
        if name in path:
            cycle = ", which waits for ".join([*path[path.index(name) + 1 :], name])
            problems.add(steps[path[-1]].where("after"), f"{name} waits for {cycle}. Remove one of these `after`.")
            problems.raise_if_any()
        if name not in ordered:
            for earlier in awaited_steps(steps[name]):
                visit(earlier.removesuffix(BEST_SUFFIX), [*path, name])
            ordered[name] = None

    for name in steps:
        visit(name, [])
    return list(ordered)
