"""Choosing the steps of a pipeline that are to run, and queueing them."""

import shutil
import time
import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from hpckit.backends import registry
from hpckit.backends.base import Plan
from hpckit.backends.request import JobRequest, PipelineRequest
from hpckit.backends.table import Feature
from hpckit.core.submit import jobs
from hpckit.errors import InputError
from hpckit.runs.lookup import find_run
from hpckit.runs.pipeline import dependants, own_steps
from hpckit.runs.record import Step
from hpckit.runs.run import Run
from hpckit.runs.store import Store
from hpckit.spec.config import Config
from hpckit.spec.experiment import BEST_SUFFIX, Experiment
from hpckit.spec.load import Overrides, apply
from hpckit.spec.notify import Notify
from hpckit.spec.pipeline import overrides_by_step
from hpckit.spec.problems import Problems, did_you_mean, shown
from hpckit.spec.units import listed
from hpckit.util.permissions import close_like
from hpckit.util.progress import Progress


def choose_steps(
    requests: Sequence[JobRequest], from_steps: Sequence[str], config: Config, problems: Problems, progress: Progress
) -> list[JobRequest]:
    """Return the steps to queue. `from_steps` are the values of --from."""
    problems.raise_if_any()
    pipeline = requests[0].pipeline
    if not any(request.pipeline for request in requests):
        raise InputError("--from is for a pipeline, and this experiment has no `steps`. Remove --from.")
    if not pipeline or any(request.pipeline is not pipeline for request in requests):
        raise InputError("A pipeline cannot be submitted together with other files. Submit it by itself.")
    check_backend(requests, config)
    if not from_steps:
        return list(requests)
    first = [_step_in(typed, pipeline) for typed in from_steps]
    chosen = {*first, *dependants(pipeline.steps, first)}
    needed = {name.removesuffix(BEST_SUFFIX) for step in chosen for name in pipeline.steps[step]["after"]} - chosen
    store = Store(config.storage, config.caller)
    earlier = _earlier_pipeline(from_steps, requests[0], store)
    earlier_steps = (earlier and earlier.record["steps"]) or {}
    kept = {name: step["id"] for name, step in earlier_steps.items() if name not in chosen}
    if lacking := sorted(name for name in needed if not (name in kept and (store.runs / kept[name]).is_dir())):
        subject = f"{earlier.label} has not run" if earlier else f"no pipeline named {pipeline.name} has run"
        raise InputError(f"--from: {subject} the step {lacking[0]} here. Start there: --from {lacking[0]}")
    if needed:
        sources = [config.caller.label(kept[name]) for name in pipeline.steps if name in needed]
        progress.step("from", f"the outputs of {listed(sources, 20)}")
    if earlier:
        requests = _with_earlier_vars(requests, chosen, earlier, problems, progress)
    _point_out_other_vars(requests, chosen, kept, store, progress)
    return _with_earlier_steps([request for request in requests if request.step in chosen], kept)


def _with_earlier_vars(
    requests: Sequence[JobRequest], chosen: Collection[str], earlier: Run, problems: Problems, progress: Progress
) -> list[JobRequest]:
    """Repeat the -s and --sweep of the earlier submit, except for the vars that this one names."""
    today = {str(request.step): request.experiment for request in requests}
    then = flags_to_repeat(
        earlier.record.get("assignments", []), earlier.record.get("sweeps", []), requests[0].overrides
    )
    by_step = overrides_by_step(then, today, Problems())  # It is no mistake if the file has lost a var since.
    taken = {typed for own in by_step.values() for typed in (*own.assignments, *own.sweeps)}
    assignments = [typed for typed in then.assignments if typed in taken]
    sweeps = [typed for typed in then.sweeps if typed in taken]
    updated, repeated = [], dict[str, None]()
    for request in requests:
        own, now, experiment = by_step[str(request.step)], request.overrides, request.experiment
        if own.assignments or own.sweeps:
            experiment = apply(experiment, own, problems)
            origins = {key: where for key, where in experiment.origins.items() if where}
            experiment = replace(experiment, origins={**request.experiment.origins, **origins})
        if request.step in chosen:
            repeated |= dict.fromkeys([*own.assignments, *own.sweeps])
        # Each step has the flags of all steps, because the pipeline's record takes them from the first.
        flags = now._replace(assignments=[*assignments, *now.assignments], sweeps=[*sweeps, *now.sweeps])
        updated.append(request._replace(experiment=experiment, overrides=flags))
    problems.raise_if_any()
    if repeated:
        progress.step("vars", f"{listed(list(repeated), 20)}, as for {earlier.label}")
    return updated


def flags_to_repeat(assignments: Sequence[str], sweeps: Sequence[str], now: Overrides) -> Overrides:
    """Return those earlier values of -s and --sweep whose vars are not named in `now`."""
    named = _by_var([*now.assignments, *now.sweeps])
    swept = _by_var(sweeps, without=named)
    assigned = _by_var(assignments, without={*named, *swept})
    return Overrides(assignments=[*assigned.values()], sweeps=[*swept.values()])


def _by_var(flag_values: Sequence[str], without: Collection[str] = ()) -> dict[str, str]:
    """Return the last NAME=VALUE for each name."""
    return {name: typed for typed in flag_values if (name := typed.partition("=")[0]) not in without}


def _point_out_other_vars(
    requests: Sequence[JobRequest], chosen: Collection[str], kept: Mapping[str, str], store: Store, progress: Progress
) -> None:
    """The file or a flag may have changed a var that the steps share."""
    used = {name for request in requests if request.step in chosen for name in request.experiment.vars}
    today = {request.step: request.experiment for request in requests}
    for run in store.each(run_id for name, run_id in kept.items() if name in today):
        then, now = run.experiment, today[run.step_name].vars
        varied = [
            *(then.sweep.names if then.sweep else ()),
            *(name for own in run.choices.values() for name in own["vars"]),
        ]
        for name in sorted(used.intersection(then.vars, now).difference(varied)):
            if then.vars[name] != now[name]:
                progress.warn(f"{run.label} ran with {name}={then.vars[name]}, but this submit has {name}={now[name]}.")


def _with_earlier_steps(requests: Sequence[JobRequest], kept: Mapping[str, str]) -> list[JobRequest]:
    """Make the steps wait for runs that exist, in place of the steps that are not queued. `kept` has their ids."""
    pipeline, chosen = requests[0].pipeline, {request.step for request in requests}
    assert pipeline
    steps = {
        name: step if name in chosen else Step(id=kept[name], after=step["after"])
        for name, step in pipeline.steps.items()
        if name in chosen or name in kept
    }
    pipeline = pipeline._replace(steps=steps)
    ids = {f".{name}": step["id"] for name, step in steps.items()}
    return [request._replace(experiment=with_ids(request.experiment, ids), pipeline=pipeline) for request in requests]


def with_ids(experiment: Experiment, ids: Mapping[str, str]) -> Experiment:
    """Replace the runs that it waits for. `ids` has the new id by the old one."""
    after = []
    for name in experiment.after:
        run_id = name.removesuffix(BEST_SUFFIX)
        after.append(ids.get(run_id, run_id) + name.removeprefix(run_id))
    return replace(experiment, after=tuple(after))


def check_backend(requests: Sequence[JobRequest], config: Config) -> None:
    """One scheduler holds the order of all steps."""
    first = registry.name_for(config, requests[0].experiment.partition)
    for request in requests:
        if refusal := registry.missing_feature(config, request.experiment.partition, Feature.STEPS):
            raise InputError(f"{request.where('partition')}: {refusal}")
    for request in requests:
        if (other := registry.name_for(config, request.experiment.partition)) != first:
            raise InputError(
                f"{request.where('partition')}: the step {request.step} is for {other}, and {requests[0].step} is for "
                f"{first}. All steps need the same scheduler. Choose one with -p."
            )


def _step_in(typed: str, pipeline: PipelineRequest) -> str:
    name = typed.rpartition(".")[2]
    if name not in pipeline.steps:
        guess = did_you_mean(name, pipeline.steps)
        fix = f"Did you mean {guess}?" if guess else f"The steps are {listed(list(pipeline.steps), 20)}."
        raise InputError(f"--from: there is no step {shown(name)}. {fix}")
    return name


def _earlier_pipeline(from_steps: Sequence[str], request: JobRequest, store: Store) -> Run | None:
    """Return the pipeline that --from names, as in `study-3.eval`, or else this project's newest one of that name."""
    assert request.pipeline
    named = {typed.rpartition(".")[0] for typed in from_steps} - {""}
    if len(named) > 1:
        raise InputError(f"--from: {listed(sorted(named))} are different runs. Name the steps of one.")
    if named:
        if not (run := find_run(store, named.pop(), to_change=True)).is_pipeline:
            raise InputError(f"--from: {run.label} is not a pipeline. To start from its outputs, use --after.")
        return run
    name = request.pipeline.name
    newest_first = store.each(f"{name}-{number}" for number in reversed(store.numbers(name)))
    return next((run for run in newest_first if run.is_pipeline and run.source.project == request.source.project), None)


def queue_pipeline(
    plans: Sequence[Plan], on_created: Callable[[Run], None], on_submitted: Callable[[Run], None], progress: Progress
) -> None:
    """The pipeline's record comes first and lists all steps. If this process is killed, `ps` finds what is missing."""
    _check_same_code(plans)
    pipeline = _create(plans[0], next(filter(None, (plan.request.experiment.notify for plan in plans)), None))
    ids = {f".{plan.request.step}": f"{pipeline.id}.{plan.request.step}" for plan in plans}
    try:
        for plan in plans:
            request = plan.request
            dependencies = [other._replace(id=ids.get(other.id, other.id)) for other in request.dependencies]
            request = request._replace(experiment=with_ids(request.experiment, ids), dependencies=dependencies)
            jobs.submit([plan._replace(request=request, pipeline_id=pipeline.id)], on_submitted, progress)
            if pipeline.is_cancelled:  # `cancel` may not have seen the last step.
                from hpckit.core.cancel import cancel

                cancel(plan.store, [pipeline], progress)
                raise InputError(f"{pipeline.label} was cancelled before all of its steps were queued.")
    finally:
        pipeline.record["submitting"] = False
        with suppress(OSError):  # the end of this process tells other commands the same
            pipeline.save()
        if own_steps(pipeline):
            jobs.mark_newest(plans[0].store, pipeline)
            if any(plan.recipients for plan in plans):
                from hpckit.core.submit.notifier import start_notifier

                start_notifier(pipeline, list(plans))
            on_created(pipeline)
        else:
            shutil.rmtree(pipeline.dir, ignore_errors=True)
            plans[0].store.unmark_recent(pipeline.id)


def _check_same_code(plans: Sequence[Plan]) -> None:
    """Steps with other `inputs`, `outputs` or `prepare` are frozen apart, so the user may have saved a file between."""
    keys: dict[str, str] = {}
    for manifest in (plan.manifest for plan in plans if plan.manifest and not plan.rerun_of):
        for path, (key, _) in manifest.frozen.items():
            if keys.setdefault(path, key) != key:
                raise InputError(f"{path} changed while the steps were frozen, so they would differ. Submit again.")


def _create(first: Plan, notify: Notify | None) -> Run:
    request, store = first.request.pipeline, first.store
    assert request
    folder = store.claim(request.name)
    steps = {
        name: Step(id=folder.name + step["id"] if step["id"].startswith(".") else step["id"], after=step["after"])
        for name, step in request.steps.items()
    }
    record = jobs.new_record(first._replace(identity=(str(uuid.uuid4()), time.time())))
    record.update({"name": request.name, "steps": steps, "submitting": True, "rerun_of": request.rerun_of})
    record["experiment"] = Experiment(request.name, "", notify=notify).to_json()
    record.update({"code": None, "layout": None, "choices": {}, "inherited": None, "provisions": None})
    pipeline = Run(folder, record, store.caller)
    if pipeline.source.file:
        close_like(folder, pipeline.source.file)
    store.mark_recent(pipeline.id)
    pipeline.save()
    return pipeline
