"""Planning the rerun of a pipeline, and the resume of runs that others wait for."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from hpckit.backends.base import Plan
from hpckit.backends.request import PipelineRequest, SubmitOptions
from hpckit.core.cancel import cancel
from hpckit.core.status import reconcile
from hpckit.core.submit.again import plan_rerun
from hpckit.core.submit.pipelines import check_backend, flags_to_repeat, with_ids
from hpckit.core.submit.planner import Planner
from hpckit.core.submit.requests import request_again
from hpckit.errors import InputError
from hpckit.explain.pipelines import describe_missing_steps
from hpckit.runs.lookup import run_with_id
from hpckit.runs.pipeline import as_steps, dependants, has_succeeded, own_steps
from hpckit.runs.record import Step
from hpckit.runs.run import Run
from hpckit.runs.status import Status
from hpckit.runs.store import Store
from hpckit.spec.config import valid_config
from hpckit.spec.experiment import BEST_SUFFIX
from hpckit.spec.load import Overrides, apply
from hpckit.spec.pipeline import overrides_by_step
from hpckit.spec.problems import Problems
from hpckit.spec.states import State
from hpckit.util.progress import Progress


def repeat_pipeline(pipeline: Run, overrides: Overrides, options: SubmitOptions, progress: Progress) -> list[Plan]:
    """Plan a new pipeline, whose steps have the code and the inputs of this one's."""
    config, problems, steps = valid_config(progress.caller), Problems(), _queued_steps(pipeline)
    name = apply(
        pipeline.experiment, Overrides({"name": overrides.keys.get("name", pipeline.record["name"])}), problems
    ).name
    by_step = overrides_by_step(overrides, {step: run.experiment for step, run in steps.items()}, problems)
    problems.raise_if_any()
    ids = {run.id: f".{step}" for step, run in steps.items()}
    new_steps = {
        step: Step(id=ids.get(old["id"], old["id"]), after=old["after"])
        for step, old in (pipeline.record["steps"] or {}).items()
    }
    new, requests = PipelineRequest(name, new_steps, rerun_of=pipeline.id), []
    for step, run in steps.items():
        request = request_again(run, by_step[step], config, problems, progress)
        experiment = replace(with_ids(request.experiment, ids), name=f"{name}-{step}")
        # Each step has the flags of all steps, because the pipeline's record takes them from the first.
        then = flags_to_repeat(run.record.get("assignments", []), pipeline.record.get("sweeps", []), overrides)
        flags = request.overrides._replace(
            assignments=[*then.assignments, *overrides.assignments], sweeps=[*then.sweeps, *overrides.sweeps]
        )
        requests.append(request._replace(experiment=experiment, overrides=flags, pipeline=new, step=step))
    check_backend(requests, config)
    planner = Planner(config, options, problems, progress)
    return [
        planner.plan_again(request, run, None, False) for request, run in zip(requests, steps.values(), strict=True)
    ]


def resume_pipeline(
    pipeline: Run, overrides: Overrides, options: SubmitOptions, failed: bool, progress: Progress
) -> Iterator[Plan]:
    """Resume the steps that did not complete. With `failed`, repeat every failed trial, even if none is needed."""
    if options.after:
        raise InputError("--after: a resumed pipeline keeps its order. Remove --after, or name one step.")
    steps = _queued_steps(pipeline)
    known = reconcile(Store(pipeline.storage, pipeline.caller), list(steps.values()), progress)
    ended = {name: known[run.id] for name, run in steps.items() if known[run.id].finished}
    names = [name for name, status in ended.items() if not has_succeeded(pipeline, name, status)]
    if failed:
        names = [name for name, status in ended.items() if status.state != State.COMPLETED]
    if not names:
        raise InputError(
            f"No step of {pipeline.label} has failed. To continue a step, name it, as in {pipeline.step_ids[-1]}."
        )
    later = dependants(pipeline.record["steps"] or {}, names)
    first = {name: steps[name].experiment for name in names if name not in later or steps[name].has_started}
    problems = Problems()
    by_step = overrides_by_step(overrides, first, problems)
    problems.raise_if_any()
    plans = {}
    for name in first:
        repeats_trials = steps[name].is_sweep and (failed or ended[name].reason == "TrialsFailed")
        plans[steps[name].id] = plan_rerun(
            steps[name], by_step[name], options, progress, resume=not repeats_trials, failed=repeats_trials
        )
    return with_later_runs(plans, progress)


def with_later_runs(plans: Mapping[str, Plan], progress: Progress) -> Iterator[Plan]:
    """Yield these plans of resumed runs, and one for each later run that has not started.

    Queue each plan before you take the next. Slurm cannot move a dependency to a new job, so the later runs get new
    jobs too.
    """
    first = next(iter(plans.values()))
    if first.options.dry_run:
        yield from plans.values()
        return
    later, is_cleared = _later_runs(plans, progress), False
    waiting = [run for run, _ in later if not (run.id in plans or run.has_started)]
    for run, status in later:
        if run.id in plans:
            yield plans[run.id]
            if not is_cleared:  # Only now, so that they keep their jobs if the scheduler refuses the first one.
                cancel(first.store, [other for other in reversed(waiting) if not other.outcome], progress)
                is_cleared = True
        elif run in waiting:
            is_held = first.options.hold or (status.reason == "JobHeldUser" and not run.pipeline_id)
            options = SubmitOptions(hold=is_held, check=first.options.check, profiler=run.record.get("profiler"))
            try:
                yield plan_rerun(run, Overrides(), options, progress, resume=True)
            except InputError as error:
                progress.warn(f"{run.label} is not queued again: {error}")
        elif run.pipeline_id:
            progress.warn(f"{run.label} has started already, and keeps what it took. To repeat it: --from {run.id}")


def _later_runs(plans: Mapping[str, Plan], progress: Progress) -> list[tuple[Run, Status]]:
    """Return the resumed runs, the later steps of their pipeline, and other runs that still wait, in order."""
    first = next(iter(plans.values()))
    assert first.resumed
    pipeline = run_with_id(first.store, first.resumed.pipeline_id) if first.resumed.pipeline_id else None
    own = own_steps(pipeline) if pipeline else [first.resumed]
    recent = as_steps(first.store.load(first.store.recent_ids())) if any(run.is_sweep for run in own) else []
    others = [run for run in recent if not run.outcome]
    reached, later = set(plans), []
    for run in {run.id: run for run in (*own, *others)}.values():
        awaited = run.record["after"]
        if pipeline and run.pipeline_id == pipeline.id:  # A step that was cancelled at once has waited for no job.
            awaited = [name.removesuffix(BEST_SUFFIX) for name in run.experiment.after]
        if run.id in plans or not reached.isdisjoint(awaited):
            reached.add(run.id)
            later.append(run)
    known = reconcile(first.store, later, progress)
    return [(run, known[run.id]) for run in later]


def _queued_steps(pipeline: Run) -> dict[str, Run]:
    if pipeline.is_being_submitted():
        raise InputError(f"{pipeline.label} is still being submitted. Try again once that command has ended.")
    if missing := describe_missing_steps(pipeline):
        raise InputError(missing)
    return {str(step.step_name): step for step in own_steps(pipeline)}
