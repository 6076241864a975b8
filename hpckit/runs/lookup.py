"""Finding the run that the user has named."""

import os
import re
import shlex
from pathlib import Path

from hpckit.errors import InputError
from hpckit.runs.run import Run
from hpckit.runs.store import Store
from hpckit.spec.experiment import BEST_SUFFIX, LOCAL
from hpckit.spec.problems import did_you_mean, shown
from hpckit.spec.project import RECORD_NAME, find_project
from hpckit.spec.units import listed

_LONGEST_ID = 200


class NoSuchRun(InputError):
    pass


def find_run(store: Store, typed: str | None, to_change: bool = False) -> Run:
    """Find a run by its id, name, job id or folder. With None, find the newest run of the current project.

    A name means this project's newest run of that name. If there is none, it means another project's run, unless the
    command is `to_change` the run.
    """
    if typed is None:
        return _newest_here(store)
    typed = typed.removeprefix(f"{store.caller.host_name or LOCAL}:")
    if "/" in typed:
        folder = Path(typed).resolve()
        matches = _open(store, folder.name) if folder.parent == store.runs.resolve() else []
    else:
        matches = _open(store, typed) + _newest_named(store, typed)
    if typed.isascii() and typed.isdecimal():
        matches += [run for run in store.each(store.ids()) if typed in run.all_job_ids]
    if not matches and "/" not in typed:
        matches = _parts_named(store, typed)
    if not matches and typed.endswith(BEST_SUFFIX):
        sweep = find_run(store, typed.removesuffix(BEST_SUFFIX), to_change)
        return _best_trial(sweep)
    by_id = {run.id: run for run in matches}
    if len(by_id) > 1:
        choices = " or ".join(shlex.quote(str(run.dir) if run.id == typed else run.id) for run in by_id.values())
        raise InputError(f"{shown(typed)} could mean more than one run. Name one: {choices}")
    if not matches and "/" in typed and os.path.exists(f"{typed}/.hpckit/pulled.json"):
        raise NoSuchRun(f"{typed} holds pulled results, which only `hpckit metrics` reads. Name the run instead.")
    if not matches:
        guess = did_you_mean(typed, store.recent_ids())
        fix = f"Did you mean {shlex.quote(guess)}?" if guess else "`hpckit ps -a` lists them."
        raise NoSuchRun(f"There is no run {shown(typed)}. {fix}")
    run = matches[0]
    whole = run.sweep or run
    is_named = not (typed.startswith(whole.id) or "/" in typed or typed in run.all_job_ids)
    if to_change and is_named and not _is_of(whole, _projects_here()):
        raise InputError(
            f"This project has no run named {shown(typed)}. {run.label} is from {run.record['project']}: "
            "if you mean that one, give its id."
        )
    return run


def run_with_id(store: Store, run_id: str) -> Run | None:
    """Return the run, step or trial that has this id. Unlike `find_run`, this never takes it for a name."""
    sweep_id, _, number = run_id.rpartition(".")
    if number.isdecimal():
        return next(iter(_trials_numbered(int(number), _open(store, sweep_id))), None)
    return next(iter(_open(store, run_id)), None)


def exact_name(run: Run) -> str:
    """Return what `find_run` takes for only this run. An id such as `dit-1` may also be the name of another run."""
    return run.id if run.sweep else str(run.dir)


def _open(store: Store, run_id: str) -> list[Run]:
    folder = store.runs / run_id
    return [Run.load(folder, store.caller)] if len(run_id) < _LONGEST_ID and (folder / RECORD_NAME).is_file() else []


def _parts_named(store: Store, typed: str) -> list[Run]:
    """Return what `SWEEP.NUMBER`, `PIPELINE.STEP` or `PIPELINE.STEP.NUMBER` can mean."""
    whole, _, part = typed.rpartition(".")
    if not whole or len(typed) >= _LONGEST_ID:
        return []
    wholes = (_open(store, whole) + _newest_named(store, whole)) or _parts_named(store, whole)
    if re.fullmatch("[0-9]{1,9}", part):
        return _trials_numbered(int(part), wholes)
    return [_step_named(store, run, part) for run in wholes if run.is_pipeline]


def _step_named(store: Store, pipeline: Run, name: str) -> Run:
    steps = pipeline.record["steps"] or {}
    if name not in steps:
        raise InputError(f"{pipeline.label} has no step {shown(name)}. Its steps are {listed(list(steps), 20)}.")
    found = _open(store, steps[name]["id"])
    if not found:
        raise InputError(f"The step {name} of {pipeline.label} is not queued. See: hpckit why {pipeline.label}")
    return found[0]


def _trials_numbered(number: int, runs: list[Run]) -> list[Run]:
    from hpckit.runs.trials import Trial, Trials

    found: list[Run] = []
    for trials in (Trials(run) for run in runs if run.is_sweep):
        if number >= trials.spec.size:
            raise InputError(f"{trials.sweep.label} has trials 0 to {trials.spec.size - 1}.")
        found.append(Trial(trials, number))
    return found


def advice_without_best(run: Run, otherwise: str = "Name the run itself.") -> str:
    """The rerun of a trial has its sweep's name, and is newer."""
    if trial := re.fullmatch(r"(.+)\.[0-9]+", run.record["rerun_of"] or ""):
        return f"It is a rerun of {trial[0]}. For that sweep's best trial, write {trial[1]}.best."
    return otherwise


def _best_trial(sweep: Run) -> Run:
    from hpckit.runs.trials import Trial, Trials

    if not sweep.is_sweep:
        raise InputError(f"{sweep.label} is not a sweep, so it has no best trial. {advice_without_best(sweep)}")
    trials = Trials(sweep)
    if not (trials.metric and trials.metric.goal):
        raise InputError(
            f"{sweep.label} has no best trial, because its `metric` has no `goal`. "
            f"Name a trial by its number, as in {sweep.label}.0."
        )
    best = trials.best()
    if best is None:
        raise InputError(
            f"{sweep.label} has no best trial, because none has completed with a number for {trials.metric.name}. "
            f"See: hpckit show {shlex.quote(sweep.label)}"
        )
    return Trial(trials, best)


def _newest_named(store: Store, name: str) -> list[Run]:
    """Return this project's newest run of that name, or else any project's."""
    numbers = store.numbers(name)
    if not numbers:
        return []
    projects = _projects_here()
    ids = (f"{name}-{number}" for number in reversed(numbers))
    newest: list[Run] = []
    for run_id in ids:
        # The newest run may be the one that is meant, so only its damaged record is reported.
        found = store.load([run_id]) if newest else _open(store, run_id)
        if found and _is_of(found[0], projects):
            return found
        newest = newest or found
    return newest


def _projects_here() -> list[str]:
    """Without git, a project is one folder, and the current folder may be inside it."""
    here = find_project(Path.cwd())
    around = [] if (here / ".git").exists() else [folder for folder in here.parents if folder != Path.home()]
    return [str(folder) for folder in (here, *around)]


def _is_of(run: Run, projects: list[str]) -> bool:
    return run.record["submitted_from"] == projects[0] or run.record["project"] in projects


def _newest_here(store: Store) -> Run:
    here, projects = find_project(Path.cwd()), _projects_here()
    if (run_id := store.newest_id(str(here))) and (found := _open(store, run_id)):
        return found[0]
    own = (run for run in store.each(store.ids()) if _is_of(run, projects) and not (run.is_session or run.pipeline_id))
    if newest := max(own, key=lambda run: run.record["created"], default=None):
        return newest
    recent = store.load(store.recent_ids())
    if moved := [run for run in recent if not Path(run.record["project"]).exists()]:
        raise InputError(
            f"No run was submitted from {here}. {moved[-1].label} came from {moved[-1].record['project']}, which was "
            "moved or removed since. Name the run, or see them all with `hpckit ps -a`."
        )
    raise InputError("This project has no runs yet. Submit one, or name one from `hpckit ps -a`.")
