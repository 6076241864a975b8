"""Checking everything that a submit needs, before anything is queued."""

import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hpckit.api import Progress
from hpckit.api.describing import describe_code
from hpckit.api.tracking import open_store, statuses
from hpckit.errors import HpckitError, InputError
from hpckit.files import for_display
from hpckit.runs.lookup import find_run
from hpckit.runs.run import Code, Run
from hpckit.runs.store import Store
from hpckit.schedulers import choose
from hpckit.schedulers.base import Launch, Scheduler
from hpckit.spec import load
from hpckit.spec.config import load_config
from hpckit.spec.experiment import Experiment, is_path, resolve_path
from hpckit.spec.load import Overrides
from hpckit.spec.problems import BadValue, Problems, did_you_mean
from hpckit.spec.project import Source
from hpckit.spec.secrets import find_secrets
from hpckit.staging import code as staging
from hpckit.staging.gaps import describe_gaps
from hpckit.staging.listing import Listing


class Options(NamedTuple):
    hold: bool = False
    after: Sequence[str] = ()
    dry_run: bool = False  # store nothing


class Plan(NamedTuple):
    """A run that is checked, with its code frozen."""

    store: Store
    experiment: Experiment
    source: Source
    scheduler: Scheduler
    launch: Launch
    code: Code
    rerun_of: str | None = None


class _Checked(NamedTuple):
    experiment: Experiment
    source: Source
    scheduler: Scheduler
    launch: Launch


def plan_submit(
    files: Sequence[Path], command: Sequence[str], overrides: Overrides, options: Options, progress: Progress
) -> list[Plan]:
    problems = Problems()
    config = load_config(problems)
    loaded = [] if files else [load.load_command(command, overrides, problems, config.defaults)]
    for file in files:
        with problems.at():
            loaded.append(load.load_file(file, overrides, problems, config.defaults))
    store, after = Store(config.storage), []
    with problems.at():
        after = _unfinished_dependencies(store, options.after, progress)
    checked = [_check(store, *pair, Launch({}, options.hold, after), problems, progress) for pair in loaded]
    inputs = [staging.input_paths(*pair, problems) for pair in loaded]
    problems.raise_if_any()

    listings = [Listing(source, paths, store.root) for (_, source), paths in zip(loaded, inputs, strict=True)]
    if not options.dry_run:
        store.create()
    # Experiments that are submitted together share a project, so each one's code is kept free of all their secrets.
    secrets = {name: value for one in checked for name, value in one.launch.secrets.items()}
    plans = []
    for one, listing in zip(checked, listings, strict=True):
        code = staging.freeze(one.experiment, listing, store, secrets, options.dry_run, progress.warn)
        live = f"; read live: {', '.join(sorted(listing.inputs))}" if listing.inputs else ""
        progress.step("code", f"{describe_code(code)}, {'to be frozen' if options.dry_run else 'frozen'}{live}")
        for gap in describe_gaps(one.experiment, one.source, listing, code["private"]):
            progress.warn(gap)
        plans.append(Plan(store, *one, code))
    return plans


def plan_rerun(typed: str | None, overrides: Overrides, options: Options, progress: Progress) -> Plan:
    store, problems = open_store(), Problems()
    run = find_run(store, typed)
    if unknown := run.record["experiment"].keys() - run.experiment.to_json().keys():
        raise InputError(f"{run.id} uses `{min(unknown)}`, which this version of hpckit does not know. Upgrade it.")
    experiment = load.apply(run.experiment, overrides, problems)
    launch = Launch({}, options.hold, _unfinished_dependencies(store, options.after, progress))
    checked = _check(store, experiment, run.source, launch, problems, progress)
    problems.raise_if_any()
    code = staging.reuse(run, store, progress.warn)
    if not options.dry_run:
        store.create()
    progress.step("code", f"{describe_code(code)}, as frozen for {run.id}")
    return Plan(store, *checked, code, run.id)


def check_text(experiment: Experiment, problems: Problems, progress: Progress) -> None:
    """A stray quote, or a variable that stays as text, would otherwise show only after the wait in the queue."""
    for name, value in experiment.env.items():
        if odd := re.search(r"^~/|\$\(|\$\{\w+[^\w}]", value):
            progress.warn(f"In {name}, `{odd[0]}` stays as text: `env` expands only $NAME. Use $HOME, or `setup`.")
    for name in re.findall(r"\$\{(\w+)\}", "" if isinstance(experiment.run, str) else " ".join(experiment.run)):
        if name not in experiment.vars:
            guess = did_you_mean(name, experiment.vars)
            fix = f"Did you mean ${{{guess}}}?" if guess else "To expand it, write the command as one string."
            progress.warn(f"${{{name}}} is not a var, so the program gets it as text. {fix}")
    for key, text in (("setup", experiment.setup), ("run", experiment.run)):
        if isinstance(text, str):
            try:
                done = subprocess.run(["bash", "-O", "extglob", "-n"], input=os.fsencode(text), capture_output=True)
            except FileNotFoundError:
                raise HpckitError("Jobs are bash scripts, and bash is not on PATH. Install it.") from None
            if complaint := re.search(r"line (\d+): (?:warning: )?(.*)", done.stderr.decode(errors="replace")):
                place = f"line {complaint[1]} of `{key}`" if "\n" in text else f"`{key}`"
                problems.add(experiment.where(key), f"{place} is not valid bash: {complaint[2]}. Check its quoting.")


def _check(
    store: Store, experiment: Experiment, source: Source, launch: Launch, problems: Problems, progress: Progress
) -> _Checked:
    check_text(experiment, problems, progress)
    _check_environment(experiment, source, problems)
    with problems.at():
        launch = launch._replace(secrets=find_secrets(experiment, source, problems))
    try:
        name = choose.name_for(experiment.partition)
    except BadValue as error:
        problems.add(experiment.where("partition"), str(error))
        name = "local"
    scheduler = choose.open_scheduler(name, store, progress.warn)
    for other in launch.after:
        if other.record["scheduler"] != name or not scheduler.is_here(other):
            problems.add("--after", f"{other.id} is in another queue than this job would be. Use `hpckit wait` first.")
    return _Checked(scheduler.check(experiment, problems), source, scheduler, launch)


def _check_environment(experiment: Experiment, source: Source, problems: Problems) -> None:
    for key, path, sign in (("venv", experiment.venv, "bin/python"), ("conda", experiment.conda, "conda-meta")):
        # A variable that is not set here may be set in the job, by a module.
        if path and (key == "venv" or is_path(path)) and not (experiment.modules and "$" in path):
            with problems.at(experiment.where(key)):
                if not os.path.lexists((folder := resolve_path(path, source.folder)) / sign):
                    raise BadValue(f"there is no {key} environment at {for_display(folder)}. Make it first.")


def _unfinished_dependencies(store: Store, typed: Sequence[str], progress: Progress) -> list[Run]:
    runs, problems = [find_run(store, name) for name in typed], Problems()
    known = statuses(store, runs, progress)
    for run in runs:
        status = known[run.id]
        if status.finished and status.state != "COMPLETED":
            problems.add("--after", f"{run.id} ended as {status.state}, so this job would never start. Rerun it first.")
        elif not status.finished and not run.job_id:
            problems.add("--after", f"{run.id} has no job yet. Try again once `hpckit ps` shows one.")
    problems.raise_if_any()
    return [run for run in runs if not known[run.id].finished]
