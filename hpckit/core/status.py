"""Finding runs, and learning their states."""

import re
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence

from hpckit.backends import registry
from hpckit.backends.base import Backend, Need
from hpckit.backends.table import Feature
from hpckit.errors import HpckitError, InputError
from hpckit.runs.dependency import DEPENDENCY_REASONS
from hpckit.runs.filters import RunFilter, older_matches
from hpckit.runs.logs import LogReader, RankReader
from hpckit.runs.lookup import find_run
from hpckit.runs.progress import stalled_since
from hpckit.runs.run import Run
from hpckit.runs.status import INFERRED_REASONS, STEPS_MISSING, UNCONFIRMED, UNKNOWN, Status
from hpckit.runs.store import Store
from hpckit.runs.trials import Trial, Trials
from hpckit.spec.config import valid_config
from hpckit.spec.project import RECORD_NAME
from hpckit.spec.states import State
from hpckit.spec.units import plural
from hpckit.util.caller import Caller
from hpckit.util.progress import Progress

RECENTLY_ENDED = 10  # how many ended runs `ps` shows

Statuses = dict[str, Status]  # by run id


def open_store(caller: Caller) -> Store:
    return Store(valid_config(caller).storage, caller)


def find_runs(store: Store, typed: Sequence[str], to_change: bool = False) -> list[Run]:
    """If nothing is typed, return this project's newest run."""
    runs = [find_run(store, name, to_change) for name in typed] or [find_run(store, None)]
    return list({run.id: run for run in runs}.values())


def open_log(run: Run, last_lines: int | None, rank: int | None) -> LogReader:
    if run.is_sweep and rank is not None:
        raise InputError(f"--rank: a sweep's own log has no ranks. Name a trial, such as {run.label}.0.")
    experiment = run.experiment
    ranks = experiment.ranks_per_node * (experiment.nodes or 1) if experiment.launcher else 1
    if rank is None or (ranks == 1 and rank == 0 and not run.batch):  # a lone rank's lines have no label
        return LogReader(run.log, last_lines)
    if rank >= ranks and not (run.batch or run.resumes):  # those may have, or have had, any number
        has = f"has ranks 0 to {ranks - 1}" if ranks > 1 else "has only rank 0"
        raise InputError(f"--rank: {run.id} {has}{'' if experiment.launcher else ', as it has no `launcher`'}.")
    return RankReader(run.log, rank, last_lines)


def reconcile(store: Store, runs: Sequence[Run], progress: Progress, waits: bool = False) -> Statuses:
    """Return the statuses, store the outcomes of runs that have ended, and let each backend take its next steps.

    On a cloud, that may fetch results and destroy a machine. If the command `waits` for the results, a machine that
    has stopped with them on its disk is started again.
    """
    pipelines = [run for run in runs if run.is_pipeline]
    for pipeline in pipelines:
        pipeline.reload()  # This comes before the steps are read, because its submit may be ending.
    is_being_submitted = {pipeline.id for pipeline in pipelines if pipeline.is_being_submitted()}
    steps, unreadable = _read_steps(store, pipelines, progress)
    tops = _top_level([*steps, *(run for run in runs if not run.is_pipeline)])
    known = reconcile_groups(by_backend(store, tops, progress), tops, Need.RESULTS if waits else Need.STATE)
    for trials in {run.trials for run in runs if isinstance(run, Trial)}:
        trials.status = known[trials.sweep.id]
        trials.journal.read()
    for trial in (run for run in runs if isinstance(run, Trial)):
        trial.reload()
        known[trial.id] = trial.status
    for pipeline in pipelines:
        known[pipeline.id] = _conclude_pipeline(
            pipeline, ChainMap(unreadable, known), pipeline.id in is_being_submitted
        )
    return known


def _read_steps(store: Store, pipelines: Sequence[Run], progress: Progress) -> tuple[list[Run], Statuses]:
    """Return the steps, and a status for each one whose record cannot be read."""
    ids = [step_id for pipeline in pipelines for step_id in pipeline.step_ids]
    steps = list(store.each(ids, progress.warn))
    others = set(ids).difference(step.id for step in steps)
    return steps, {run_id: Status(UNKNOWN) for run_id in others if (store.runs / run_id / RECORD_NAME).exists()}


def _conclude_pipeline(pipeline: Run, known: Mapping[str, Status], is_being_submitted: bool) -> Status:
    """An outcome of a pipeline is not final, because a step may be resumed."""
    from hpckit.runs.pipeline import sum_up

    status = sum_up(pipeline, known, is_being_submitted)
    outcome = status if status.finished else None
    if outcome != pipeline.outcome:
        pipeline.store_outcome(outcome)
    return status


def with_trials(
    store: Store, runs: Sequence[Run], most: int | None, progress: Progress
) -> Iterator[tuple[Run, Status]]:
    """Yield the runs, but for a sweep yield at most `most` of its started trials, the best first."""
    from hpckit.runs.pipeline import as_steps

    runs = as_steps(runs)
    known = reconcile(store, runs, progress)
    for run in runs:
        if not run.is_sweep:
            yield run, known[run.id]
            continue
        trials = Trials(run, known[run.id])
        ranked = trials.ranked()
        if most and len(ranked) > most:
            progress.warn(f"These are {most} of the {len(ranked):,} trials of {run.label}, the best first.")
        for number in ranked[:most]:
            trial = Trial(trials, number)
            yield trial, trial.status


def _top_level(runs: Sequence[Run]) -> list[Run]:
    """Replace each trial by its sweep. If that sweep is among the runs too, that object is the one returned."""
    sweeps = {run.sweep.id: run.sweep for run in runs if run.sweep}
    others = {run.id: run for run in runs if not run.sweep}
    return list((sweeps | others).values())


def list_runs(
    store: Store, everything: bool, progress: Progress, run_filter: RunFilter | None = None
) -> Iterator[tuple[Run, Status]]:
    """Yield all runs, or those that are unfinished or among the last to end. They come in no order.

    A filter applies to all runs.
    """
    marked = store.recent_ids()
    if not run_filter:
        return _list(store, marked, store.ids() if everything else marked, everything, progress)
    listed = _list(store, marked, [*marked, *older_matches(store, run_filter, marked)], True, progress)
    return ((run, status) for run, status in listed if run_filter.accepts_run(run, status))


def runs_and_steps(store: Store, progress: Progress) -> Iterator[tuple[Run, Status]]:
    """Yield all runs, and the steps of pipelines too."""
    steps: list[Run] = []
    yield from _list(store, store.recent_ids(), store.ids(), True, progress, steps.append)
    known = reconcile(store, steps, progress)
    yield from ((step, known[step.id]) for step in steps)


def _list(
    store: Store,
    marked: Sequence[str],
    ids: Sequence[str],
    everything: bool,
    progress: Progress,
    on_step: Callable[[Run], None] = lambda _: None,
) -> Iterator[tuple[Run, Status]]:
    unfinished, ended = [], []
    for run in store.each(ids, progress.warn):
        if run.pipeline_id:
            on_step(run)
            continue
        # A pipeline becomes recent again when one of its steps is resumed.
        if not (outcome := run.outcome) or run.is_worth_asking_about or (run.is_pipeline and run.id in marked):
            unfinished.append(run)
            continue
        ended.append((outcome.ended or run.record["created"], run.record["created"], run.id))
        if everything:
            yield run, outcome
    known = reconcile(store, unfinished, progress)
    for run in unfinished:
        if run.job_id and not run.outcome and not run.is_cancelled and (count := run.trials_without_a_job()):
            progress.warn(
                f"The submit of {run.label} was cut short, so {plural(count, 'trial')} will not start. "
                f"Once it has ended, continue it with: hpckit rerun {run.label} --resume"
            )
        if known[run.id].reason == STEPS_MISSING and not _has_successor(store, run):
            from hpckit.explain.pipelines import describe_missing_steps

            progress.warn(describe_missing_steps(run, known[run.id]) or "")
    if store.has_rentals():
        from hpckit.backends.cloud.leftovers import end_leftovers

        end_leftovers(store, progress)
    now = [(known[r.id].ended or r.record["created"], r.record["created"], r.id) for r in unfinished if r.outcome]
    older = {run_id for _, _, run_id in sorted(ended + now)[:-RECENTLY_ENDED]}
    for run_id in marked:
        if run_id in older or not (store.runs / run_id).exists():
            store.unmark_recent(run_id)
    yield from ((run, known[run.id]) for run in unfinished if everything or run.id not in older)
    if everything:
        return
    for run in store.each((id_ for _, _, id_ in ended if id_ not in older), progress.warn):
        if outcome := run.outcome:
            yield run, outcome


def _has_successor(store: Store, pipeline: Run) -> bool:
    return pipeline.id != f"{pipeline.record['name']}-{store.last_number(pipeline.record['name'])}"


def by_backend(store: Store, runs: Sequence[Run], progress: Progress) -> list[tuple[Backend, list[Run]]]:
    """Runs whose end is certain are left out, because no backend is asked about them again."""
    groups: dict[str, list[Run]] = {}
    for run in runs:
        if run.is_worth_asking_about:
            groups.setdefault(registry.name_of(run), []).append(run)
    return [(registry.open_backend(name, store, progress), group) for name, group in groups.items()]


def reconcile_groups(groups: Sequence[tuple[Backend, list[Run]]], runs: Sequence[Run], need: Need) -> Statuses:
    known: Statuses = {}
    failures = []
    for backend, group in groups:
        for run in group:
            if not run.job_id or run.record.get("submitting"):  # its submit may have got further since
                run.reload()
        try:
            known |= backend.reconcile(group, need)
        except HpckitError as error:  # the other backends may still have machines to destroy
            failures.append(error)
            continue
        for run in group:
            try:
                known[run.id] = _conclude(run, known[run.id])
            except OSError as error:  # one run's files must not hide the other runs
                known[run.id] = Status(UNKNOWN, error.strerror)
    if len(failures) == 1:
        raise failures[0]
    if failures:
        raise HpckitError("\n".join(map(str, failures)))
    return {run.id: run.outcome or known[run.id] for run in runs}


def _conclude(run: Run, status: Status) -> Status:
    """Store the outcome of a run that has ended, or correct an outcome that was only inferred."""
    stored = run.outcome
    if stored and stored.reason not in INFERRED_REASONS:
        return stored
    if stored and (status.state == UNKNOWN or (status.state, status.reason) == (stored.state, stored.reason)):
        return stored
    if run.is_sweep and run.job_id and run.supports(Feature.SHARED_STORAGE):  # else its machine has done this
        if status.finished and run.is_being_submitted() and not run.is_cancelled:
            status = UNCONFIRMED  # further arrays may come
        status = Trials(run).sum_up(status)
    if status.state == State.FAILED and status.reason in DEPENDENCY_REASONS:  # The job has found that out itself.
        status = status._replace(state=State.CANCELLED, exit_code=None, started=None)
    elif status.reason == "Dependency" and status.finished and run.is_cancelled:  # It only waited for one.
        status = status._replace(reason=None)
    run.read_choices()
    status = status._replace(earlier_seconds=_earlier_seconds(run, status), stalled_since=stalled_since(run, status))
    if not status.finished:
        if stored:
            run.store_outcome(None)
    elif not stored or (status.state, status.reason) != (stored.state, stored.reason):
        run.store_outcome(_with_metric(run, with_cause(run, status)))
    return status


def _earlier_seconds(run: Run, status: Status) -> int | None:
    if not (run.may_restart or run.resumes) or run.is_sweep or not status.started:
        return None
    earlier = (attempt for attempt in run.attempts(status)[:-1] if attempt.started < status.started)
    return sum(attempt.ended - attempt.started for attempt in earlier if attempt.ended) or None


def _with_metric(run: Run, status: Status) -> Status:
    if "metric" not in run.record["experiment"] or run.is_sweep:
        return status
    from hpckit.metrics.reader import score_of

    score = score_of(run, has_ended=True)
    return status._replace(metric=repr(score.value) if score else None)


def with_cause(run: Run, status: Status) -> Status:
    if status.state == State.COMPLETED or not status.finished:
        return status
    from hpckit.explain.ended import explain_end
    from hpckit.explain.explanation import Subject, details_of
    from hpckit.explain.sweeps import explain_with_sweep

    explanation = explain_with_sweep(run, status, lambda: explain_end(Subject(details_of(run, status), run)))
    # Only the class is stored. The rest of an error may hold anything, a secret too.
    error = None
    if explanation.cause == "exception":
        quoted = (line for line in explanation.excerpt if f": {line}" in explanation.message)
        named = re.match(r"(?:\w+\.)*(\w+)(:|$)", next(quoted, ""))
        error = named[1] if named else None
    return status._replace(cause=explanation.cause, error=error)
