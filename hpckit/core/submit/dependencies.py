"""Finding and checking the runs that `after` names, and the vars that a job takes from a best trial."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace

from hpckit.backends.request import JobRequest
from hpckit.core.status import Statuses, reconcile
from hpckit.runs.dependency import Dependency, describe_conflict, make_choice
from hpckit.runs.lookup import advice_without_best, find_run
from hpckit.runs.record import Choice
from hpckit.runs.status import UNKNOWN, Status
from hpckit.runs.store import Store
from hpckit.runs.trials import Trial, Trials
from hpckit.spec.experiment import BEST_SUFFIX
from hpckit.spec.load import vars_named_in
from hpckit.spec.problems import BadValue, Problems
from hpckit.spec.states import State
from hpckit.util.progress import Progress


class DependencyFinder:
    """Finds the dependencies of all the jobs of one submit. A step must come after the steps that it waits for."""

    def __init__(self, store: Store, problems: Problems, progress: Progress) -> None:
        self.store, self.problems, self.progress = store, problems, progress
        self._known: Statuses = {}
        self._steps: dict[str, JobRequest] = {}

    def resolve(self, request: JobRequest, kept: Mapping[str, Choice]) -> JobRequest:
        """Return the request with its dependencies. `kept` has the choices that a repeated run started with."""
        found: dict[str, Dependency] = {}
        values, where = dict(request.experiment.vars), request.experiment.where("after")
        for name in request.experiment.after:
            with self.problems.at(where):
                dependency = self._find(name)
                if dependency.name in kept:
                    dependency = dependency._replace(choice=_without_set_vars(kept[dependency.name], request))
                else:
                    dependency = dependency._replace(choice=_choice_for(dependency, request, list(found.values())))
                    self._point_out_other_values(dependency, request)
                self._check(dependency)
                found[dependency.name] = dependency
                values = {**dependency.vars, **values} if dependency.is_choice_open else {**values, **dependency.vars}
        if conflict := describe_conflict({name: other.choice for name, other in found.items() if other.choice}):
            self.problems.add(where, f"{conflict}. Set it with -s instead.")
        # The runs are stored by id, because a name may mean another run later.
        experiment = replace(request.experiment, vars=values, after=tuple(found))
        request = request._replace(experiment=experiment, dependencies=list(found.values()))
        if request.step:
            self._steps[f".{request.step}"] = request
        return request

    def _find(self, name: str) -> Dependency:
        typed = name.removesuffix(BEST_SUFFIX)
        if step := self._steps.get(typed):
            return Dependency(typed, typed != name, step.experiment, None, earlier=step.dependencies)
        run = find_run(self.store, typed, to_change=True)
        if run.is_pipeline:
            raise BadValue(f"{run.id} is a pipeline. Name one of its steps, such as {run.step_ids[-1]}.")
        if run.id in self._known:
            run.reload()
        else:
            self._known |= reconcile(self.store, [run], self.progress)
        return Dependency(run.id, typed != name, run.experiment, run)

    def _point_out_other_values(self, dependency: Dependency, request: JobRequest) -> None:
        """Only swept vars are taken, as a later job often means to differ, such as in its number of steps."""
        own, theirs = request.experiment.vars, dependency.experiment.vars
        for name in theirs if dependency.is_best and dependency.run and not request.step else ():
            if name not in dependency.vars and _takes_var(request, name) and own.get(name) != theirs[name]:
                self.progress.warn(
                    f"{dependency.id} did not sweep {name}, so this job keeps its own value. "
                    f"For the sweep's value, add: -s {shlex.quote(f'{name}={theirs[name]}')}"
                )

    def _check(self, dependency: Dependency) -> None:
        if dependency.run and (obstacle := _obstacle(dependency, self._known[dependency.id])):
            raise BadValue(obstacle)


def _choice_for(dependency: Dependency, request: JobRequest, others: Sequence[Dependency]) -> Choice | None:
    """A best trial's values travel with its outputs, so a run that has taken them passes them on."""
    run, experiment = dependency.run, request.experiment
    if run:
        offered = [name for choice in run.choices.values() for name in choice["vars"]]
    else:
        offered = [name for earlier in dependency.earlier for name in earlier.vars]
    if dependency.is_best:
        offered += _swept_names(dependency, request, others)
    names = [name for name in offered if _takes_var(request, name)]
    used = experiment.variables_in("prepare", "build")
    used.update(name for repo in (*experiment.models, *experiment.datasets) for name in repo.var_names)
    for name in names:
        if name in used:
            raise BadValue(
                f"`models`, `datasets`, `prepare` and `build` cannot use {name}, because it comes from the best trial. "
                "List every model, and choose among them in `run`."
            )
    if not (names or dependency.is_best):
        return None
    if run and not dependency.is_best and all(choice["is_made"] for choice in run.choices.values()):
        return make_choice(run, names, is_best=False)
    if run and dependency.is_best and run.outcome and (best := (trials := Trials(run)).best_completed()) is not None:
        return make_choice(Trial(trials, best), names, is_best=True)
    return Choice(is_made=False, trial=None, vars={name: experiment.vars.get(name, "") for name in names})


def _swept_names(dependency: Dependency, request: JobRequest, others: Sequence[Dependency]) -> list[str]:
    """Refuse a sweep that has no best trial, or that sweeps one of the job's vars as another sweep does."""
    sweep, metric, label = dependency.experiment.sweep, dependency.experiment.metric, dependency.id.removeprefix(".")
    if not sweep and not dependency.run and dependency.experiment.where("sweep"):
        raise BadValue(f"-s has left {label} nothing to sweep, so it has no best trial. Give the value with --sweep.")
    if not sweep:
        fix = f"Remove {BEST_SUFFIX}."
        fix = advice_without_best(dependency.run, fix) if dependency.run else fix
        raise BadValue(f"{label} is not a sweep, so it has no best trial. {fix}")
    if not (metric and metric.goal):
        raise BadValue(f"{label} has no best trial, because its `metric` has no `goal`. Add `goal: min` or max to it.")
    for other in (other for other in others if other.is_best and other.id != dependency.id):
        own = other.experiment.sweep.names if other.experiment.sweep else []
        if shared := [name for name in sweep.names if name in own and _takes_var(request, name)]:
            raise BadValue(
                f"both {other.id.removeprefix('.')} and {label} would set {shared[0]}. Set it with -s instead."
            )
    return sweep.names


def _without_set_vars(choice: Choice, request: JobRequest) -> Choice:
    values = {name: value for name, value in choice["vars"].items() if _takes_var(request, name)}
    return Choice(is_made=True, trial=choice["trial"], vars=values)


def _takes_var(request: JobRequest, name: str) -> bool:
    """The job must declare the var, and must not sweep or set it itself."""
    experiment = request.experiment
    if experiment.sweep and name in experiment.sweep.names:
        return False
    if any(assignment.partition("=")[0] == name for assignment in request.overrides.assignments):
        return False
    if name in experiment.vars or request.source.file:
        return name in experiment.vars
    return name in vars_named_in([experiment.command_text], is_bash=isinstance(experiment.run, str))


def _obstacle(dependency: Dependency, status: Status) -> str | None:
    run = dependency.run
    assert run
    if status.finished:
        return obstacle_after_end(dependency, status)
    if dependency.trial is not None:
        return None
    if status.state == UNKNOWN:  # Slurm takes a job that it has forgotten for completed
        return f"the state of {run.id} is not known now. Try again once `hpckit ps` shows one."
    top = run.sweep or run
    if top.is_cancelled:
        return f"{run.id} is being cancelled, so this job would never start. Rerun it first."
    if top.is_sweep and (top.is_being_submitted() or top.trials_without_a_job()):
        return f"some trials of {top.id} have no job yet. Use `hpckit wait` first."
    return None if top.job_id else f"{run.id} has no job yet. Try again once `hpckit ps` shows one."


def obstacle_after_end(dependency: Dependency, status: Status) -> str | None:
    assert dependency.run
    if dependency.is_best:
        if dependency.trial is not None or Trials(dependency.run).best_completed() is not None:
            return None
        return f"no trial of {dependency.id} has completed with a number for its metric, so it has no best trial."
    if status.state == State.COMPLETED:
        return None
    fix = "Rerun it first."
    if status.reason == "TrialsFailed" and status.metric:
        fix = f"Repeat its failed trials first, or wait for {dependency.id}{BEST_SUFFIX} instead."
    return f"{dependency.id} ended as {status.state}, so this job would never start. {fix}"
