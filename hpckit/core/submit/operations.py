"""The `submit` and `check` operations."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from hpckit.backends.base import Plan, Unconfirmed
from hpckit.backends.request import SubmitOptions
from hpckit.backends.table import Feature
from hpckit.core.router import Router
from hpckit.core.run_info import RunInfo, awaited_runs, describe_resources, partition, run_info
from hpckit.core.submit import jobs
from hpckit.core.submit.planner import plan_submit
from hpckit.errors import HpckitError, InputError, in_words
from hpckit.remote.host import Host
from hpckit.runs.lookup import exact_name
from hpckit.runs.run import Run
from hpckit.runs.status import Status
from hpckit.spec.load import Overrides
from hpckit.spec.states import State
from hpckit.util.progress import CollectedWarnings, Progress


class QueueSettings(NamedTuple):
    """What `submit` and `rerun` have in common."""

    overrides: Overrides
    options: SubmitOptions
    with_json: bool = False
    will_wait: bool = False  # the caller asks for the states itself


class SubmitRequest(NamedTuple):
    files: Sequence[Path]
    command: Sequence[str]
    settings: QueueSettings


class Preview(NamedTuple):
    """What a dry run would have submitted."""

    id: str
    name: str
    text: str


class SweepJobs(NamedTuple):
    repeated: int  # trials that run again
    parallel: int
    jobs: int


class Queued(NamedTuple):
    exact_name: str
    label: str
    job_id: str | None  # None for a step whose dependency has failed already
    partition: str | None
    resources: str
    after: list[str]
    sweep: SweepJobs | None
    is_rented: bool
    is_sbatch_script: bool
    log: Path
    workdir: Path
    log_offset: int  # the length of the log before the run was resumed


class QueuedPipeline(NamedTuple):
    exact_name: str
    label: str
    steps: list[Queued]


SubmitEvent = Preview | Queued | QueuedPipeline | RunInfo


def send_submit(request: SubmitRequest, router: Router, ui: Progress) -> tuple[Host, Iterator[SubmitEvent]]:
    """Choose the host, and return it with the events of `submit` there."""
    settings, files = request.settings, request.files
    if not files and not request.command:
        files = [Path("exp.yaml")]
    host = router.for_files(files, settings.overrides, request.command, settings.options.skip_data)
    request = request._replace(files=[host.path(file) for file in files])
    return host, host.stream(submit, request, ui, queues_jobs=not settings.options.dry_run)


def submit(request: SubmitRequest, ui: Progress) -> Iterator[SubmitEvent]:
    files, command, settings = request
    return queue_plans(
        lambda: plan_submit(files, tuple(command), settings.overrides, settings.options, ui), settings, ui
    )


def queue_plans(
    make_plans: Callable[[], Iterable[Plan]], settings: QueueSettings, ui: Progress
) -> Iterator[SubmitEvent]:
    """Yield a `Queued` for every job that reaches the queue, even if an error or Ctrl-C follows."""
    runs: list[Run] = []
    try:
        with jobs.storage_in_use(ui.caller):
            steps = []
            for plan in make_plans():
                if settings.options.dry_run:
                    run_id, text = jobs.preview(plan)
                    yield Preview(run_id, plan.request.experiment.name, text)
                elif plan.request.pipeline:
                    steps.append(plan)
                else:
                    yield from _queue(plan, runs, ui)
            if steps:
                yield from _queue_steps(steps, runs, ui)
    except BrokenPipeError:
        raise
    except (HpckitError, OSError, KeyboardInterrupt) as error:
        if settings.with_json:
            yield from (run_info(run, Status(State.PENDING), with_json=True) for run in runs)
        raise _with_queued_runs(error, runs) from None
    if runs and settings.with_json and not settings.will_wait:
        from hpckit.core.status import open_store, reconcile

        known = reconcile(open_store(ui.caller), runs, ui)
        yield from (run_info(run, known[run.id], with_json=True) for run in runs)


def _queue(plan: Plan, runs: list[Run], ui: Progress) -> Iterator[Queued]:
    log_offset = 0
    if plan.resumed and plan.resumed.log.exists():
        log_offset = plan.resumed.log.stat().st_size
    events = []

    def on_submitted(run: Run) -> None:
        runs.append(run)
        ui.caller.note_runs({run.id: run.record["created"]})
        events.append(_describe(run, log_offset))

    try:
        jobs.submit([plan], on_submitted, ui)
    finally:
        yield from events


def _queue_steps(plans: Sequence[Plan], runs: list[Run], ui: Progress) -> Iterator[QueuedPipeline]:
    from hpckit.core.submit.pipelines import queue_pipeline

    steps: list[Queued] = []

    def on_created(pipeline: Run) -> None:
        runs.append(pipeline)
        ui.caller.note_runs({pipeline.id: pipeline.record["created"]})

    try:
        queue_pipeline(plans, on_created, lambda step: steps.append(_describe(step, 0)), ui)
    finally:
        yield from (QueuedPipeline(exact_name(pipeline), pipeline.label, steps) for pipeline in runs)


def _describe(run: Run, log_offset: int) -> Queued:
    layout, sweep = run.record["layout"], None
    if layout and run.supports(Feature.SHARED_STORAGE):
        sweep = SweepJobs(len(layout["again"] or ()) if run.has_started else 0, layout["parallel"], layout["workers"])
    return Queued(
        exact_name=exact_name(run),
        label=run.label,
        job_id=next(iter(run.record["job_ids"]), None),
        partition=partition(run, Status(State.PENDING)),
        resources=describe_resources(run.experiment, is_script=bool(run.batch)),
        after=[run.caller.label(name) for name in awaited_runs(run)],
        sweep=sweep,
        is_rented=not run.supports(Feature.SHARED_STORAGE),
        is_sbatch_script=bool(run.batch),
        log=run.log,
        workdir=run.workdir,
        log_offset=log_offset,
    )


def _with_queued_runs(error: BaseException, runs: Sequence[Run]) -> BaseException:
    """Return the error with a line that says what is in the queue despite it."""
    queued = f"Already queued: {', '.join(run.label for run in runs)}." if runs else "Nothing was submitted."
    for pipeline in (run for run in runs if run.is_pipeline and not run.is_cancelled):
        from hpckit.explain.pipelines import describe_missing_steps

        queued = describe_missing_steps(pipeline) or queued
    if isinstance(error, KeyboardInterrupt):
        return KeyboardInterrupt(f"Interrupted. {queued}")
    if isinstance(error, Unconfirmed) and not runs:
        return error
    kind = InputError if isinstance(error, InputError) and not runs else HpckitError
    return kind(f"{in_words(error)}\n{queued}")


class CheckRequest(NamedTuple):
    files: Sequence[Path]
    overrides: Overrides
    keeps_warnings: bool  # return them, instead of reporting them as they come


class CheckedJob(NamedTuple):
    file: Path
    step: str | None
    place: str
    resources: str


class CheckResult(NamedTuple):
    jobs: list[CheckedJob]
    problems: str | None
    warnings: list[str]


def check(request: CheckRequest, ui: Progress) -> CheckResult:
    collected = CollectedWarnings(ui)
    options = SubmitOptions(dry_run=True, thorough=True)
    try:
        plans = plan_submit(request.files, (), request.overrides, options, collected if request.keeps_warnings else ui)
    except InputError as error:
        return CheckResult([], str(error), collected.lines)
    checked = []
    for index, plan in enumerate(plans):
        file = request.files[0 if plan.request.step else index]
        experiment = plan.request.experiment
        place = experiment.partition or "the default partition"
        if plan.backend.name == "local":
            place = "this machine"
        resources = describe_resources(experiment, is_script=bool(plan.request.existing))
        checked.append(CheckedJob(file, plan.request.step, place, resources))
    return CheckResult(checked, None, collected.lines)
