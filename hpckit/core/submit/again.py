"""Planning a run that repeats or continues an earlier one."""

import json
from dataclasses import replace

from hpckit.backends.base import Plan
from hpckit.backends.registry import backend_of, missing_feature
from hpckit.backends.request import SubmitOptions
from hpckit.backends.table import Feature
from hpckit.core.status import reconcile
from hpckit.core.submit.planner import Planner
from hpckit.core.submit.requests import request_again
from hpckit.errors import InputError
from hpckit.runs.kinds import Sweep
from hpckit.runs.lookup import run_with_id
from hpckit.runs.run import CALLS_NAME, Run
from hpckit.runs.store import Store
from hpckit.spec.config import Config, valid_config
from hpckit.spec.experiment import BEST_SUFFIX, Experiment
from hpckit.spec.load import Overrides
from hpckit.spec.problems import BadValue, Problems
from hpckit.spec.states import State
from hpckit.spec.units import listed
from hpckit.util.progress import Progress


def plan_rerun(
    run: Run, overrides: Overrides, options: SubmitOptions, progress: Progress, *, resume: bool, failed: bool = False
) -> Plan:
    config, problems, trials = valid_config(progress.caller), Problems(), None
    store, continues = Store(config.storage, config.caller), resume or failed
    _refuse_by_kind(run, failed)
    if continues and not (status := reconcile(store, [run], progress)[run.id]).finished:
        raise InputError(f"{run.id} is still {status.state}, and only an ended run can resume. Wait, or cancel it.")
    # A completed run has a result, which continuing in its folder would overwrite.
    makes_new_run = resume and not run.is_sweep and status.state in (State.COMPLETED, State.PRUNED)
    stays_in_place = continues and not makes_new_run
    if stays_in_place and run.sweep:
        raise InputError(
            f"{run.label} did not complete, so it cannot resume alone. "
            f"Resume its sweep: hpckit rerun {run.sweep.label} --failed"
        )
    if stays_in_place:
        _refuse_if_in_use(run, store, progress)
    if stays_in_place and "name" in overrides.keys:
        problems.add("--name", "a resumed run keeps its id. Remove --name or --resume.")
    request = request_again(run, overrides, config, problems, progress)
    if continues and options.after and run.has_started:
        raise InputError(
            f"--after: {run.label} continues from its own files, so it cannot take those of another run. "
            "Remove --after, and use `hpckit wait` first."
        )
    experiment = replace(request.experiment, after=_runs_to_wait_for(run, store, options, progress))
    if continues:
        _refuse_if_not_resumable(run, config, experiment.partition)
        problems.raise_if_any()
        experiment = _with_earlier_trials(experiment, run, may_grow=resume)
        assigned = {assignment.partition("=")[0] for assignment in overrides.assignments}  # A flag comes first.
        on_resume = {name: value for name, value in experiment.on_resume.items() if name not in assigned}
        experiment = replace(experiment, on_resume=on_resume)
    if continues and experiment.sweep:
        from hpckit.core.submit.sweeps import to_repeat

        trials = to_repeat(run, status, failed, experiment.sweep.size)
    request = request._replace(experiment=experiment)
    plan = Planner(config, options, problems, progress).plan_again(request, run, trials, continues)
    if stays_in_place:
        if isinstance(plan.request.kind, Sweep):
            plan.request.kind.layout["starts_clean"] = failed and not resume
        return plan._replace(resumed=run)
    calls = (run.sweep or run).dir / CALLS_NAME
    attachments = {CALLS_NAME: calls.read_bytes()} if calls.exists() else {}
    return plan._replace(continued=run if makes_new_run else _continued_by(run, store), attachments=attachments)


def _refuse_by_kind(run: Run, failed: bool) -> None:
    if run.is_session:
        raise InputError(f"{run.id} is a debug session, which has no frozen code. Start another with `hpckit debug`.")
    if failed and not run.is_sweep:
        raise InputError(f"--failed is for a whole sweep, and {run.label} is not one. Remove --failed.")
    if run.sweep and not run.record["job_ids"] and run.sweep.record["experiment"]["sweep"]["method"] != "grid":
        raise InputError(f"{run.label} has not started, so its values are not chosen yet.")


def _runs_to_wait_for(run: Run, store: Store, options: SubmitOptions, progress: Progress) -> tuple[str, ...]:
    """It follows the same runs again. Under --no-check, it goes without those that are gone or have failed."""
    names = run.experiment.after
    if not names:  # A run of hpckit 0.4 took no outputs, so only the runs that have yet to complete matter.
        names = tuple(other.id for other in store.load((run.sweep or run).record["after"]) if not _has_completed(other))
    if options.after or not names:
        return names
    earlier = {name: run_with_id(store, name.removesuffix(BEST_SUFFIX)) for name in names}
    if options.check or run.pipeline_id:
        if gone := [name for name, other in earlier.items() if not other]:
            raise InputError(
                f"{run.label} started from the outputs of {gone[0]}, which is gone. Name another run with --after."
            )
        return names
    reconcile(store, [other for other in earlier.values() if other], progress)
    kept = [name for name, other in earlier.items() if other and (name != other.id or not _has_failed(other))]
    if dropped := [name for name in names if name not in kept]:
        progress.warn(f"This run does not wait for {listed(dropped)}, and does not get its outputs.")
    return tuple(kept)


def _has_failed(run: Run) -> bool:
    return bool(run.outcome) and not _has_completed(run)


def _has_completed(run: Run) -> bool:
    return bool(run.outcome and run.outcome.state == State.COMPLETED)


def _with_earlier_trials(experiment: Experiment, run: Run, may_grow: bool) -> Experiment:
    """A resumed sweep keeps its trials and their numbers. A grid may get more."""
    old, new = run.experiment.sweep, experiment.sweep
    if not (old or new):
        return experiment
    added_vars = experiment.vars.keys() - run.experiment.vars.keys()
    kept_vars = {name: value for name, value in experiment.vars.items() if name not in added_vars}
    if not (old and new) or kept_vars != run.experiment.vars or not {*old.names} <= {*new.names}:
        raise InputError("A resumed sweep keeps its trials' values. To change them, rerun it as a new sweep.")
    if json.dumps(old._replace(parallel=new.parallel, earlier_sizes=()).to_json()) != json.dumps(new.to_json()):
        if not may_grow:
            raise InputError("With --failed alone, a sweep keeps its trials' values. To add values, pass --resume too.")
        try:
            old = old.extended_by(new, run.experiment.vars)
        except BadValue as error:
            raise InputError(f"--sweep: {error}") from None
    return replace(experiment, sweep=old._replace(parallel=new.parallel))


def _continued_by(run: Run, store: Store) -> Run | None:
    """A rerun starts from the same outputs as the run did."""
    earlier_id = run.record.get("continues")
    if not earlier_id:
        return None
    if earlier := run_with_id(store, earlier_id):
        return earlier
    raise InputError(f"{run.id} continued from the outputs of {earlier_id}, which is gone. Submit from the project.")


def _refuse_if_not_resumable(run: Run, config: Config, partition: str | None) -> None:
    """Both the run's own backend and the one that it is to continue on must have the feature."""
    fix = f"Rerun its trials one by one, as in: hpckit rerun {run.label}.0" if run.is_sweep else None
    if message := run.refusal(Feature.RESUME, fix) or missing_feature(config, partition, Feature.RESUME, fix):
        raise InputError(message)


def _refuse_if_in_use(run: Run, store: Store, progress: Progress) -> None:
    """Two jobs in one folder would overwrite each other's checkpoints."""
    if run.is_being_submitted():
        raise InputError(f"{run.id} is still being submitted. Try again once that command has ended.")
    if live := backend_of(run, store, progress).live_jobs(run):
        raise InputError(f"Job {live[0]} may still be using the folder of {run.id}. Try again once it has ended.")
