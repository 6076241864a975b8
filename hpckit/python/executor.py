"""A submitit executor whose jobs are hpckit's runs."""

import io
import json
import os
import re
import shlex
import sys
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import cloudpickle
import submitit
from submitit.core.utils import DelayedSubmission

from hpckit.backends.base import Plan
from hpckit.backends.registry import missing_feature
from hpckit.backends.request import JobRequest, SubmitOptions
from hpckit.backends.table import Feature
from hpckit.core import router, status
from hpckit.core.run_info import asset_paths
from hpckit.core.submit import jobs
from hpckit.core.submit.job_shell import run_in_environment
from hpckit.core.submit.jobs import storage_in_use
from hpckit.core.submit.planner import Planner
from hpckit.errors import InputError
from hpckit.python.jobs import Job
from hpckit.python.parameters import Settings, checked, to_settings
from hpckit.runs.kinds import TRIALS_NAME
from hpckit.runs.lookup import find_run
from hpckit.runs.run import CALLS_NAME, Run
from hpckit.runs.store import Store
from hpckit.script.prepared import AssetPaths
from hpckit.snapshot.runtime import runtime_folder
from hpckit.spec.config import Config, load_config, site_settings
from hpckit.spec.experiment import Experiment
from hpckit.spec.load import Overrides, load_command, load_file
from hpckit.spec.problems import Problems
from hpckit.spec.project import Source
from hpckit.spec.sweep import MAX_TRIALS, Param, Sweep
from hpckit.spec.training import DEFAULT_WARNING, Notice
from hpckit.util.caller import LOCAL_CALLER
from hpckit.util.progress import Lines

MAX_PICKLED_BYTES = 1024**3
_RESTARTS = 3  # of a Checkpointable, as in submitit
_CALL = "HPCKIT_RUN_CALL"  # the var that has the number of a trial's call


class Executor(submitit.Executor):
    """Runs Python functions as jobs, with an experiment file's resources, env and models. Its `run` is not used.

    With None for the file, only the config's defaults apply. `parameters` are as for `update_parameters`: name,
    partition, gpus, cpus, mem, time, nodes and parallel, or those of submitit.
    """

    job_class = Job

    def __init__(self, experiment: str | os.PathLike[str] | None = "exp.yaml", **parameters: object) -> None:
        self.experiment = None if experiment is None else Path(experiment).absolute()
        if self.experiment and not self.experiment.is_file():
            raise InputError(f"There is no experiment file {experiment}. Name one, or write it with `hpckit init`.")
        super().__init__(status.open_store(LOCAL_CALLER).runs)
        # The plugins for submitit and Hydra set these three.
        self.output_folders: list[Path] = []  # They are not frozen, and a job may write there by a full path.
        self.has_task_on_each_node = False
        self.same_packages: list[str] = []  # The job's env needs the caller's versions, to load the pickles.
        self.update_parameters(**parameters)

    def _internal_update_parameters(self, **parameters: Any) -> None:
        for name, value in checked(parameters).items():
            self.parameters.pop(name, None)
            if value is not None:
                self.parameters[name] = value

    def _internal_process_submissions(self, delayed_submissions: list[DelayedSubmission]) -> list[submitit.Job[Any]]:
        return self.submit_with_arguments(delayed_submissions, [])

    def submit_with_arguments(
        self, calls: Sequence[DelayedSubmission], values: Sequence[Mapping[str, str]]
    ) -> list[submitit.Job[Any]]:
        """This is for hpckit's Hydra launcher. `values` are the vars of each call, which it gets in `sys.argv`."""
        if len(calls) > MAX_TRIALS:
            raise InputError(f"{len(calls):,} calls are over the limit of {MAX_TRIALS:,}. Give each more to do.")
        runs = list[Run]()
        with storage_in_use(LOCAL_CALLER):
            plan = self._plan(calls, values)
            jobs.submit([plan._replace(attachments={CALLS_NAME: _packed(calls, plan.request)})], runs.append, Lines())
        (run,), experiment = runs, plan.request.experiment
        ranks = range(experiment.ranks_per_node * (experiment.nodes or 1) if experiment.launcher else 1)
        if not run.is_sweep:
            return [Job(run.dir, run.id, ranks)]
        return [Job(run.dir / TRIALS_NAME / str(number), f"{run.id}.{number}", ranks) for number in range(len(calls))]

    def _plan(self, calls: Sequence[DelayedSubmission], values: Sequence[Mapping[str, str]]) -> Plan:
        problems, progress, settings = Problems(), Lines(), to_settings(self.parameters)
        config, overrides = load_config(problems, LOCAL_CALLER), Overrides(settings.keys)
        if self.experiment:
            experiment, source = load_file(self.experiment, overrides, problems, config.defaults, needs_run=False)
        else:
            experiment, source = load_command(["python"], overrides, problems, config.defaults)
        site = site_settings(config.defaults, source.project, problems)
        problems.raise_if_any()
        _check_place(experiment, config)
        if experiment.sweep:
            progress.warn(
                "The file's `sweep` is ignored, because the calls are the trials. Each swept var has its first value."
            )
        parallel = settings.parallel or (experiment.sweep and experiment.sweep.parallel) or None
        python = "python" if experiment.environment_key or site.modules_for(experiment) else sys.executable
        program = str(runtime_folder(config.storage, create=False) / "_hpckit_call.py")
        command = (*(shlex.split(settings.python) if settings.python else [python]), program)
        experiment = replace(experiment, run=command, sweep=None)
        if self.has_task_on_each_node:
            settings = settings._replace(tasks=settings.tasks or 1)
        experiment = _with_slurm_ids(experiment, status.open_store(LOCAL_CALLER))
        experiment = _with_checkpoints(_with_tasks(experiment, settings), calls, settings)
        experiment = _with_trials(experiment, len(calls), values, parallel)
        setup = "\n".join(filter(None, [experiment.setup, *settings.setup])) or None
        experiment = replace(
            experiment,
            setup=setup,
            outputs=(
                *experiment.outputs,
                *(os.path.relpath(folder, source.folder) for folder in self._outputs_in(source)),
            ),
        )
        (plan,) = Planner(config, SubmitOptions(), problems, progress).plan(
            [JobRequest(experiment, source, site, overrides)]
        )
        if python != sys.executable and not (settings.python or settings.setup):
            _check_environment(plan, self.same_packages)
        assert plan.manifest
        plan.manifest.writable = [os.path.relpath(folder, source.project) for folder in self._outputs_in(source)]
        return plan

    def _outputs_in(self, source: Source) -> list[Path]:
        folders = (folder.resolve() for folder in self.output_folders)
        inside = (folder for folder in folders if folder.is_relative_to(source.project))
        return [folder for folder in inside if not source.folder.is_relative_to(folder)]


def _check_place(experiment: Experiment, config: Config) -> None:
    if where := experiment.where("steps"):
        raise InputError(f"{where}: an Executor cannot run a pipeline. Give it a file without `steps`.")
    if host := router.host_for(config, None, experiment.partition):
        raise InputError(f"An Executor's results come through shared storage, so run this program on {host.name}.")
    if refusal := missing_feature(config, experiment.partition, Feature.SHARED_STORAGE):
        raise InputError(f"An Executor's results come through shared storage, and {refusal}")


def _with_slurm_ids(experiment: Experiment, store: Store) -> Experiment:
    """A program builds a dependency from `job.job_id`, which is the id of a run."""

    def slurm_id(found: re.Match[str]) -> str:
        run = find_run(store, found[0])
        if run.sweep:
            raise InputError(f"A dependency cannot name the trial {run.id}. Name its sweep, {run.sweep.id}.")
        return ":".join(run.record["job_ids"])

    if not isinstance(dependency := experiment.sbatch.get("dependency"), str):
        return experiment
    dependency = re.sub(r"(?<=:)[^:,?]+-[0-9]+(\.[0-9]+)?(?![^:,?])", slurm_id, dependency)
    return replace(experiment, sbatch={**experiment.sbatch, "dependency": dependency})


def _with_tasks(experiment: Experiment, settings: Settings) -> Experiment:
    """One task on each node is what a file's own launcher gets anyway."""
    if not settings.tasks or (settings.tasks == 1 and (experiment.launcher or (experiment.nodes or 1) == 1)):
        return experiment
    return replace(experiment, launcher=experiment.launcher or "srun", tasks=settings.tasks)


def _with_checkpoints(experiment: Experiment, calls: Sequence[DelayedSubmission], settings: Settings) -> Experiment:
    functions = [call.function for call in calls]
    can_resume = any(hasattr(one, "checkpoint") or hasattr(one, "__submitit_checkpoint__") for one in functions)
    if not (can_resume or settings.warn_before) or (not experiment.requeue and "requeue" in experiment.origins):
        return experiment
    usual = min(DEFAULT_WARNING.before, (experiment.time or 10**9) // 4)
    before = experiment.warn.before if experiment.warn else 0
    if settings.warn_before:
        before = min(settings.warn_before, (experiment.time or 10**9) * 3 // 4)
    restarts = (experiment.requeue or _RESTARTS) if settings.restarts is None else settings.restarts
    return replace(
        experiment,
        requeue=(restarts or None) if can_resume else experiment.requeue,
        warn=Notice(before or max(usual, 1), "USR2"),
    )


def _with_trials(
    experiment: Experiment, count: int, values: Sequence[Mapping[str, str]], parallel: int | None
) -> Experiment:
    if not values:
        sweep = Sweep({_CALL: Param("int", high=count - 1)}, parallel=parallel) if count > 1 else None
        return replace(experiment, args=None, sweep=sweep)
    if any(own.keys() != values[0].keys() for own in values):
        raise InputError("The jobs of one launch must override the same keys. Launch the others separately.")
    varied = [name for name, text in values[0].items() if any(own[name] != text for own in values)]
    trials = [{_CALL: str(number), **{name: own[name] for name in varied}} for number, own in enumerate(values)]
    sweep = Sweep(combinations=trials, parallel=parallel) if count > 1 else None
    run = (*experiment.run, "${args}")
    if experiment.args == "hydra":
        return replace(experiment, run=run, args="hydra", vars={**experiment.vars, **values[0]}, sweep=sweep)
    if experiment.on_resume or any("$" in text for text in experiment.vars.values()):
        raise InputError(f"{experiment.where('file')}: to use its `vars` and `on_resume` here, add `args: hydra`.")
    # The file's own vars stay environment variables, because the program's config does not have them.
    env = {name: text for name, text in experiment.vars.items() if name not in values[0]} | dict(experiment.env)
    return replace(experiment, run=run, args="hydra", vars=values[0], env=env, sweep=sweep)


def _check_environment(plan: Plan, same_packages: Sequence[str]) -> None:
    ready = asset_paths(plan.store.root, plan.assets) if plan.assets else AssetPaths(None, {})
    for name in same_packages:
        version = metadata.version(name)
        check = ("python", "-c", f"from importlib.metadata import version; assert version({name!r}) == {version!r}")
        if run_in_environment(plan.request, ready, check, {}, lambda line: None).code:
            raise InputError(f"The job's env needs {name}=={version}, as this program has. Add it there.")
    probe = ("python", "-c", "import sys, submitit; print('%d.%d' % sys.version_info[:2])")
    done = run_in_environment(plan.request, ready, probe, {}, lambda line: None)
    ours = "{}.{}".format(*sys.version_info)
    if done.code:
        raise InputError(f"The job's env cannot import submitit. Add it there.\n{done.tail(1)}")
    if done.lines[-1] != ours:
        raise InputError(
            f"The job's env has Python {done.lines[-1]}, which cannot load the pickles of {ours}. Use {ours} there."
        )


def _packed(calls: Sequence[DelayedSubmission], job: JobRequest) -> bytes:
    """Return a zip file of the calls. It names the project's folders on `sys.path`, whose copies the job uses."""
    project = job.source.project
    folders = (Path(entry or ".").resolve() for entry in [*sys.path, str(job.source.folder)])
    own = [
        str(f.relative_to(project)) for f in folders if f.is_relative_to(project) and not f.is_relative_to(sys.prefix)
    ]
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("path", json.dumps(own))
        for number, call in enumerate(calls):
            archive.writestr(str(number), cloudpickle.dumps(call))
            if buffer.tell() > MAX_PICKLED_BYTES:
                raise InputError("The pickled calls are over the limit of 1 GB. Pass paths instead of data.")
    return buffer.getvalue()
