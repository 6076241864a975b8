"""Why a job waits or ended, whether or not hpckit submitted it."""

import shlex
from contextlib import suppress
from typing import NamedTuple

from hpckit.backends.table import Feature
from hpckit.core.status import open_store, reconcile
from hpckit.errors import HpckitError
from hpckit.explain.causes import Cause
from hpckit.explain.cloud import explain_machine
from hpckit.explain.divergence import with_divergence
from hpckit.explain.ended import explain_end, read_logs
from hpckit.explain.explanation import Explanation, Subject, details_of
from hpckit.explain.hangs import explain_stall
from hpckit.explain.pending import explain_waiting
from hpckit.explain.pipelines import explain_pipeline
from hpckit.explain.sweeps import explain_with_sweep
from hpckit.runs.dependency import DEPENDENCY_REASONS
from hpckit.runs.lookup import NoSuchRun, find_run, run_with_id
from hpckit.runs.pipeline import own_steps
from hpckit.runs.progress import end_of_progress, stalled_since
from hpckit.runs.run import Run
from hpckit.runs.status import UNKNOWN, Status
from hpckit.runs.store import Store
from hpckit.runs.trials import Trial, Trials
from hpckit.slurm import details
from hpckit.slurm.any_job import find_job, look_up
from hpckit.slurm.cluster import Cluster, load_cluster
from hpckit.slurm.commands import SlurmError
from hpckit.slurm.details import Details
from hpckit.slurm.jobs import comparable_path
from hpckit.slurm.site import has_slurm
from hpckit.spec.experiment import BEST_SUFFIX
from hpckit.spec.secrets import optional_secrets, searchable
from hpckit.spec.states import FINISHED_STATES, State
from hpckit.util.progress import CollectedWarnings, Lines, Progress


class Diagnosis(NamedTuple):
    label: str | None  # None if hpckit did not submit the job
    job_id: str | None
    state: str
    explanation: Explanation


def explain(typed: str | None, progress: Progress) -> Diagnosis:
    store = open_store(progress.caller)
    try:
        run = find_run(store, typed)
    except NoSuchRun:
        if not (typed and details.JOB_ID.fullmatch(typed) and has_slurm()):
            raise
        subject = Subject(find_job(typed))
        with suppress(NoSuchRun):  # one task of a run
            run = find_run(store, typed.partition("_")[0])
            subject = subject._replace(run=run) if subject.job.command == str(run.script) else subject
        label = subject.run.label if subject.run else None
        return Diagnosis(label, subject.job.id or None, subject.job.state, _explain(subject, ask_slurm=True))
    status = reconcile(store, [run], progress)[run.id]
    if status.finished and status.reason in DEPENDENCY_REASONS:
        reconcile(store, _earlier_runs(run), progress)  # so that the first cause can be read from their records
    return Diagnosis(run.label, details_of(run, status).id or None, status.state, explain_run(run, status))


def explain_run(run: Run, status: Status, ask_slurm: bool = True) -> Explanation:
    """For a trial, Slurm is not asked: it knows only the job that the trial shared."""
    for part, own in stalled_parts(run, status)[:1]:
        subject = Subject(details_of(part, own), part, _secrets_of(part))
        return explain_stall(subject, part, own.stalled_since or 0, read_logs(subject, end_of_progress(part)))
    if run.is_pipeline:
        return explain_pipeline(run, status, lambda step: _explain_step(step, ask_slurm))
    explanation = explain_with_sweep(run, status, lambda: _explain_job(run, status, ask_slurm and not run.sweep))
    if explanation.cause in (Cause.DEPENDENCY_FAILED, Cause.NO_BEST_TRIAL) and status.finished:
        return _with_first_cause(run, explanation, ask_slurm)
    return with_divergence(run, status, explanation)


def stalled_parts(run: Run, status: Status) -> list[tuple[Run, Status]]:
    """Return the run, or those of its steps and trials, that have made no progress for unusually long."""
    if status.state != State.RUNNING:
        return []
    if run.is_pipeline:
        states = status.steps or {}
        steps = (step for step in own_steps(run) if states.get(step.step_name or "") == State.RUNNING)
        return [found for step in steps for found in stalled_parts(step, Status(State.RUNNING))]
    if run.is_sweep:
        trials = Trials(run, status)
        running = (Trial(trials, number) for number in trials.journal.running())
        return [found for trial in running for found in stalled_parts(trial, trial.status)]
    since = stalled_since(run, status)
    return [(run, status._replace(stalled_since=since))] if since else []


def _explain_step(step: Run, ask_slurm: bool) -> Explanation:
    status = step.outcome or reconcile(Store(step.storage, step.caller), [step], CollectedWarnings(Lines()))[step.id]
    return explain_run(step, status, ask_slurm)


def _earlier_runs(run: Run) -> list[Run]:
    """Return the runs that it has waited for, directly or through others that never started. The oldest come first."""
    store, found, waiting = Store(run.storage, run.caller), dict[str, Run](), [run]
    while waiting:
        later = waiting.pop()
        for run_id in {*later.record["after"], *(name.removesuffix(BEST_SUFFIX) for name in later.experiment.after)}:
            with suppress(HpckitError):
                if run_id not in found and (earlier := run_with_id(store, run_id)):
                    found[run_id] = earlier
                    if not (earlier.outcome and earlier.outcome.started):
                        waiting.append(earlier)
    return sorted(found.values(), key=lambda earlier: earlier.record["created"])


def _with_first_cause(run: Run, explanation: Explanation, ask_slurm: bool) -> Explanation:
    for earlier in _earlier_runs(run):
        status = earlier.outcome
        if not status or status.state == State.COMPLETED or status.reason in DEPENDENCY_REASONS:
            continue
        is_tolerated = earlier.id not in run.experiment.after and status.reason == "TrialsFailed" and status.metric
        if not is_tolerated:
            first = explain_run(earlier, status, ask_slurm)
            message = f"{explanation.message} The first cause: {first.message}"
            return Explanation(explanation.cause, message, f"hpckit why {shlex.quote(earlier.label)}", first.excerpt)
    return explanation


def _explain_job(run: Run, status: Status, ask_slurm: bool) -> Explanation:
    job = details_of(run, status)
    ask_slurm = ask_slurm and run.supports(Feature.SLURM_COMMANDS) and bool(run.job_id)
    with suppress(SlurmError):
        if (
            ask_slurm
            and (not run.is_sweep or status.state == State.PENDING)
            and (known := _job_of(run, job.id, status))
        ):
            # The run knows best how it ended, and Slurm what it was given.
            ours = {key: getattr(job, key) for key in ("state", "exit_code", "cancelled_by", "elapsed")}
            ours["reason"] = job.reason if status.finished else None
            ours["logs"] = None if known.id != job.id and known.logs else job.logs
            job = known._replace(**{key: value for key, value in ours.items() if value is not None})
    return _explain(Subject(job, run, _secrets_of(run)), ask_slurm and not run.record["sent_to"])


def _explain(subject: Subject, ask_slurm: bool) -> Explanation:
    job = subject.job
    if job.state in FINISHED_STATES:
        needs_limits = job.state not in (State.COMPLETED, State.CANCELLED)
        return explain_end(subject, _cluster(fresh=False) if ask_slurm and needs_limits else None)
    if subject.run and not subject.run.supports(Feature.SHARED_STORAGE) and (explanation := explain_machine(subject)):
        return explanation
    if job.state in ("REQUEUE_HOLD", "SPECIAL_EXIT", "RESV_DEL_HOLD"):
        return Explanation(Cause.HELD, f"{subject.label} is held ({job.state}).", f"scontrol release {job.id}")
    if job.state in (State.SUSPENDED, "STOPPED"):
        return Explanation(
            Cause.SUSPENDED,
            f"{subject.label} is suspended, and continues when Slurm resumes it.",
            subject.command("wait"),
        )
    if job.state == UNKNOWN:
        message = (
            f"The state of {subject.label} is not known: Slurm does not list its job, "
            "and the job has not recorded an end."
        )
        return Explanation(Cause.UNKNOWN, message, subject.command("wait"))
    if job.state in (State.PENDING, State.REQUEUED):
        return explain_waiting(subject, _cluster(fresh=True) if ask_slurm else None)
    where = f" on {job.nodes}" if job.nodes else ""
    return Explanation(Cause.RUNNING, f"{subject.label} is {job.state.lower()}{where}.", subject.command("logs -f"))


def _cluster(fresh: bool) -> Cluster | None:
    with suppress(SlurmError):
        return load_cluster(fresh)
    return None


def _job_of(run: Run, job_id: str, status: Status) -> Details | None:
    """Returns None also if Slurm has given the id to another job since."""
    job = look_up(job_id, run.record["sent_to"], status.finished)
    return job if job and comparable_path(job.workdir or "") == comparable_path(str(run.start_dir)) else None


def _secrets_of(run: Run) -> dict[str, str]:
    with suppress(HpckitError):
        experiment = run.experiment
        names = [*experiment.secrets, *(experiment.notify.variables if experiment.notify else ())]
        return searchable(optional_secrets(names, run.source, run.caller))
    return {}
