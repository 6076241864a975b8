"""Reading files, flags or an earlier run into requests, before any check."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hpckit.backends.request import JobRequest, PipelineRequest
from hpckit.errors import InputError
from hpckit.runs.record import Step
from hpckit.runs.run import Run
from hpckit.spec import load
from hpckit.spec.config import Config, load_config, site_settings
from hpckit.spec.load import Overrides
from hpckit.spec.problems import Problems
from hpckit.spec.project import locate
from hpckit.spec.typed_secrets import refuse_secrets
from hpckit.util.progress import Progress


def load_requests(
    files: Sequence[Path],
    command: Sequence[str],
    overrides: Overrides,
    config: Config,
    problems: Problems,
    progress: Progress,
    as_steps: bool = False,
) -> list[JobRequest]:
    """With files, `command` has the arguments of an sbatch script. Without files, it is the command to run.

    A pipeline gives one request with the keys that its steps share, or `as_steps` one request for each step.
    """
    refuse_secrets(command, overrides.texts)
    if not files and command and all(re.fullmatch(r"[\w.+~/@-]+=\S*", word) for word in command):
        raise InputError("The words after `--` set values, and name no program. Put the experiment file before `--`.")
    if not files:
        experiment, source = load.load_command(command, overrides, problems, config.defaults)
        return [JobRequest(experiment, source, site_settings(config.defaults, source.project, problems), overrides)]
    requests = []
    for file in files:
        with problems.at():
            if script := _load_script(file, command, overrides, config, problems, progress):
                requests.append(script)
            else:
                requests += _load_experiments(file, command, overrides, config, problems, as_steps)
    return requests


def request_again(run: Run, overrides: Overrides, config: Config, problems: Problems, progress: Progress) -> JobRequest:
    """Return the request that repeats or resumes the run, with new flags on top of those that it had."""
    refuse_secrets((), overrides.texts)
    site = site_settings(config.defaults, run.source.project, problems)
    earlier = run.record
    # These flags still apply to a repeated run. It is held or profiled only if the user asks again.
    lasting = ("--after", "--parallel") if run.is_sweep else ("--after",)
    all_flags = Overrides(
        {**earlier.get("flags", {}), **overrides.keys},
        [*earlier.get("assignments", []), *_values_of_trial(run), *overrides.assignments],
        [*earlier.get("sweeps", []), *overrides.sweeps] if run.is_sweep else overrides.sweeps,
        overrides.parallel,
        {flag: values for flag, values in earlier.get("options", {}).items() if flag in lasting},
    )
    if run.batch:
        from hpckit.core.submit.sbatch_script import load_script

        _refuse_assignments(overrides)
        experiment, existing = load_script(run.own_script, run.batch, all_flags.keys, site, problems, progress)
        return JobRequest(replace(experiment, after=run.experiment.after), run.source, site, all_flags, existing)
    if unknown := run.record["experiment"].keys() - run.experiment.to_json().keys():
        raise InputError(f"{run.id} uses `{min(unknown)}`, which this version of hpckit does not know. Upgrade it.")
    experiment = replace(run.experiment, results=(run.sweep or run).experiment.results)  # a trial has its sweep's
    return JobRequest(load.apply(experiment, overrides, problems), run.source, site, all_flags)


def _values_of_trial(run: Run) -> list[str]:
    """With these, a submit of the sweep's file runs only this trial."""
    sweep = run.sweep.experiment.sweep if run.sweep else None
    return (
        [f"{name}={run.experiment.vars[name]}" for name in sweep.names if name in run.experiment.vars] if sweep else []
    )


def _load_script(
    file: Path, arguments: Sequence[str], overrides: Overrides, config: Config, problems: Problems, progress: Progress
) -> JobRequest | None:
    """Return None if the file is not an sbatch script."""
    if file.suffix in (".yaml", ".yml"):
        return None
    from hpckit.core.submit.sbatch_script import is_batch_script, load_script, new_batch

    if not is_batch_script(file):
        return None
    _refuse_assignments(overrides)
    source = locate(Path.cwd(), file.resolve())
    site = site_settings(config.defaults, source.project, problems)
    experiment, existing = load_script(file, new_batch(file, arguments), overrides.keys, site, problems, progress)
    return JobRequest(experiment, source, site, overrides, existing)


def _load_experiments(
    path: Path, arguments: Sequence[str], overrides: Overrides, config: Config, problems: Problems, as_steps: bool
) -> list[JobRequest]:
    file = load.read_file(path, problems, config.defaults)
    if arguments:
        has_args = any(layer["args"].value for layer in file.layers if "args" in layer)
        if not has_args or not all("=" in word or word.startswith("~") for word in arguments):
            raise InputError(
                f"{path}: only an sbatch script takes arguments after `--`. To change a var, use -s VAR=VALUE. "
                "With `args: hydra` or `args: flags` in the file, NAME=VALUE works there too."
            )
        assignments = [
            *overrides.assignments,
            *("=".join(word.removeprefix("--").partition("=")[::2]) for word in arguments),
        ]
        overrides = overrides._replace(assignments=assignments)
    site = site_settings(config.defaults, file.source.project, problems)
    if not (file.steps and as_steps):
        return [JobRequest(load.experiment_in(file, overrides, problems), file.source, site, overrides)]
    from hpckit.spec.pipeline import awaited_steps, load_steps

    name, experiments = load_steps(file, overrides, problems)
    steps = {step: Step(id=f".{step}", after=awaited_steps(experiment)) for step, experiment in experiments.items()}
    pipeline = PipelineRequest(name, steps)
    return [
        JobRequest(experiment, file.source, site, overrides, pipeline=pipeline, step=step)
        for step, experiment in experiments.items()
    ]


def _refuse_assignments(overrides: Overrides) -> None:
    if overrides.sweeps or overrides.parallel:
        raise InputError("--sweep: an sbatch script has no vars. Use its own --array, or an experiment file.")
    if overrides.assignments:
        raise InputError("-s: an sbatch script has no vars. Pass the value as an argument, after `--`.")


def load_experiment(
    file: Path, overrides: Overrides, progress: Progress, as_rendered: bool = False
) -> tuple[JobRequest, Config]:
    """With `as_rendered`, the user's own `defaults` are left out, as they are for a committed script."""
    problems = Problems()
    config = load_config(problems, progress.caller)
    if as_rendered:
        config = config._replace(defaults=tuple(layer._replace(entries={}) for layer in config.defaults))
    requests = load_requests([file], (), overrides, config, problems, progress)
    problems.raise_if_any()
    if requests[0].existing:
        raise InputError(f"{file}: expected an experiment file. Name the one that the script was rendered from.")
    return requests[0], config
