"""A run's state, from the jobs that Slurm lists and from the run's own folder."""

import time
from collections.abc import Sequence
from contextlib import suppress

from hpckit.runs.events import Events
from hpckit.runs.logs import last_text
from hpckit.runs.run import MISSING_NAME, Run
from hpckit.runs.status import NOT_SUBMITTED, UNCONFIRMED, UNKNOWN, Status
from hpckit.slurm import jobs
from hpckit.slurm.jobs import Job
from hpckit.spec.states import FINISHED_STATES, State

TAG = "hpckit:"
LASTING_ABSENCE = 30  # seconds
_CLOCK_SLACK = 300  # seconds by which this machine's clock and the controller's may differ


def tag(run: Run) -> str:
    """Return the comment of the run's job. The earlier jobs of a resumed run had other comments."""
    return TAG + run.record["uuid"] + (f".{run.resumes}" if run.resumes else "")


def matches(runs: Sequence[Run], known: Sequence[Job]) -> dict[str, list[Job]]:
    """Return each run's job, or the tasks of its array. An id alone proves nothing, because Slurm reuses ids."""
    by_mark: dict[str, list[Job]] = {}
    # In a federation, the cluster that took the job keeps a revoked record beside that of the one which runs it.
    for job in sorted(known, key=lambda job: job.state != State.REVOKED):
        marks = [job.comment] if job.comment and job.comment.startswith(TAG) else [job.command, job.id]
        for mark in marks:
            by_mark.setdefault(mark, []).append(job)
    found = {}
    for run in runs:
        folder, earliest = jobs.comparable_path(str(run.start_dir)), run.record["created"] - _CLOCK_SLACK
        untagged = [
            job
            for mark in run.record["job_ids"] or [str(run.script)]
            for job in by_mark.get(mark, [])
            if jobs.comparable_path(job.workdir) == folder
            and (job.submitted or 0) > earliest
            and (run.job_id or job.id not in run.all_job_ids)
        ]
        if mine := by_mark.get(tag(run)) or untagged:
            job_id = run.job_id if any(job.id == run.job_id for job in mine) else mine[-1].id
            own = (job for job in mine if job.id == job_id or run.is_sweep)
            found[run.id] = list({(job.id, job.task): job for job in own}.values())  # the last attempts
    return found


def matched_statuses(runs: Sequence[Run], known: Sequence[Job]) -> dict[str, Status]:
    found, statuses = matches(runs, known), {}
    for run in runs:
        if tasks := found.get(run.id):
            if missing := sorted({job.id for job in tasks}.difference(run.record["job_ids"]), key=int):
                # The submit was killed before it recorded them.
                record_job_ids(run, run.record["job_ids"] + missing if run.is_sweep else missing)
            job = _as_one(tasks)
            if run.is_sweep and job.state in FINISHED_STATES and all(task.id != run.job_id for task in tasks):
                continue  # the reply is older than the sweep's last array
            if job.state == State.REVOKED:
                statuses[run.id] = status_from_events(run, is_forgotten=False)
            else:
                statuses[run.id] = _status(run, job, {task.task for task in tasks})
    return statuses


def unwanted_jobs(runs: Sequence[Run], known: Sequence[Job]) -> list[str]:
    """Return the live jobs of runs that were cancelled or withdrawn, and the jobs that a resume has replaced."""
    live = [job for job in known if job.state not in (*FINISHED_STATES, State.COMPLETING)]
    current, ids = matches(runs, live), []
    by_uuid: dict[str, list[Job]] = {}
    for job in live:
        by_uuid.setdefault(str(job.comment).partition(".")[0], []).append(job)
    for run in runs:
        if run.id in current and (run.is_cancelled or is_withdrawn(run)) and not run.was_resumed_since():
            ids += [job.id for job in current[run.id]]
        ids += [job.id for job in by_uuid.get(TAG + run.record["uuid"], []) if _resumes_in(job) < run.resumes]
    return list(dict.fromkeys(ids))


def live_arrays(sweep: Run, listed: Sequence[Job]) -> list[str]:
    """Return the arrays that may be live. A stale list lacks those that were queued after the last one it has."""
    live = {job.id for job in listed if job.state not in FINISHED_STATES}
    ids, listed_ids = sweep.record["job_ids"], {job.id for job in listed}
    last = max((place for place, job_id in enumerate(ids) if job_id in listed_ids), default=len(ids))
    return sorted(live.union(ids[last + 1 :]), key=int)


def _resumes_in(job: Job) -> int:
    number = str(job.comment).partition(".")[2]
    return int(number) if number.isdecimal() else 0


def is_withdrawn(run: Run) -> bool:
    """Return whether the user was told that it is safe to submit the run again."""
    return bool(run.outcome and run.outcome.reason == NOT_SUBMITTED.reason)


def _as_one(tasks: Sequence[Job]) -> Job:
    """Sum an array up as one job. It runs while any task does, and has completed only if all tasks have."""

    def rank(job: Job) -> int:
        if job.state == State.COMPLETED:
            return 3
        if job.state in FINISHED_STATES:
            return 2
        return int(job.state == State.PENDING)

    started = min((job.started for job in tasks if job.started and job.nodes), default=None)
    return min(tasks, key=rank)._replace(started=started, ended=max(job.ended or 0 for job in tasks) or None)


def record_job_ids(run: Run, job_ids: list[str]) -> None:
    if run.was_resumed_since():
        return
    run.record["job_ids"] = job_ids
    if not run.is_being_submitted():
        with suppress(OSError):
            run.save()


def _status(run: Run, job: Job, listed_tasks: set[str]) -> Status:
    status = Status(job.state, partition=job.partition)
    if job.nodes and job.state != State.PENDING:
        status = status._replace(nodes=job.nodes, started=job.started)
    if not status.finished:
        return status._replace(reason=job.reason)
    # The script's note comes first, as sacct drops the top bit of a code. NFS may not show the note yet.
    events = run.events()
    code = events.exit_code
    if code is not None and _had_finished(run, events, job):
        return status._replace(state=State.FAILED if code else State.COMPLETED, exit_code=code, ended=job.ended)
    if job.state == State.FAILED and run.is_cancelled and not events.get("start"):  # its script found it withdrawn
        return status._replace(state=State.CANCELLED, ended=job.ended)
    forgotten = (task for task in events.tasks if f"_{task.number}" not in listed_tasks)
    if job.state == State.COMPLETED and any(task.exit_code != 0 for task in forgotten):
        return status._replace(state=State.FAILED, exit_code=code, ended=job.ended)
    known_tasks = listed_tasks.union(f"_{task.number}" for task in events.tasks)
    if job.state == State.COMPLETED and len(known_tasks) < events.task_count:
        # Slurm keeps no record of a task that was cancelled while it waited.
        return status._replace(state=State.CANCELLED, reason="NeverStarted", ended=job.ended)
    if (unfinished := events.get("unfinished")) and job.state in (State.FAILED, State.TIMEOUT):
        return status._replace(state=State.FAILED, ended=job.ended, reason=unfinished.words[0])
    if code is None and job.state in (State.COMPLETED, State.FAILED):
        code = job.exit_code
    is_informative = job.reason in ("DependencyNeverSatisfied", "JobLaunchFailure") or (
        job.reason == "Dependency" and not job.nodes
    )
    return status._replace(exit_code=code, ended=job.ended, reason=job.reason if is_informative else None)


def _had_finished(run: Run, events: Events, job: Job) -> bool:
    """Return whether the program had ended by itself, so that Slurm interrupted only a push or the clean-up."""
    end = events.get("exit")
    is_cut_off = job.state in (State.TIMEOUT, State.CANCELLED, State.NODE_FAIL, State.PREEMPTED) and not (
        run.batch or run.is_sweep
    )
    if events.get("finished"):
        return True
    return bool(events.get("pushing") or (is_cut_off and end and job.ended and end.time < job.ended))


def status_from_events(run: Run, is_forgotten: bool) -> Status:
    """Return what the run's folder says, for when Slurm cannot be asked."""
    events = run.events()
    if not run.job_id and not events.get("start"):
        return UNCONFIRMED
    if (run.batch or run.is_sweep) and not is_forgotten:  # it may have further tasks, or requeue itself
        return events.status(State.RUNNING if events.get("start") else State.PENDING)
    if (events.exit_code == 0 and not events.get("signal")) or events.is_paused or events.get("unfinished"):
        return events.status()
    if run.experiment.may_restart and events.exit_code is None and not is_forgotten:  # Slurm may have requeued it
        return events.status()
    job_id = events.tasks[0].job_id if events.tasks else str(run.job_id)
    return events.status(jobs.state_in_log("\n".join(map(last_text, run.logs()[:2])), job_id))


def recorded_end(run: Run) -> Status | None:
    """Return the end that the job has noted itself, if no further attempt or task can follow it."""
    if run.is_sweep:
        return run.events().status(State.COMPLETED) if run.events().get("end") else None
    status = status_from_events(run, is_forgotten=False)
    return status if status.finished else None


def unrecorded_ids(run: Run, accounted: Sequence[Job]) -> list[str]:
    """Find the jobs of a submit that got no id. Accounting may not keep comments, but it keeps the job's folder."""
    folder = jobs.comparable_path(str(run.dir))
    own = (job for job in accounted if job.comment == tag(run) or jobs.comparable_path(job.workdir) == folder)
    recent = (job for job in own if (job.submitted or 0) > run.record["created"] - _CLOCK_SLACK)
    ids = {job.id for job in recent if job.comment in (None, tag(run)) or not str(job.comment).startswith(TAG)}
    return sorted(ids.difference(run.all_job_ids), key=int)


def without_a_job(run: Run) -> Status:
    """Return the status of a run that has no job id, and that neither squeue nor accounting knows."""
    if run.is_cancelled and run.withdraw():
        return NOT_SUBMITTED._replace(state=State.CANCELLED)
    if not run.is_being_submitted() and _has_lasted(run) and run.withdraw():
        return NOT_SUBMITTED
    return UNCONFIRMED


def _has_lasted(run: Run) -> bool:
    """Return whether the job was already missing a while ago, and has not been seen since."""
    marker = run.dir / MISSING_NAME
    try:
        return time.time() - float(marker.read_text()) >= LASTING_ABSENCE
    except (OSError, ValueError):
        with suppress(OSError):
            marker.write_text(str(time.time()))
        return False


def unknown(run: Run) -> Status:
    return run.events().status(UNKNOWN, "NotInSlurm")


def when_absent(run: Run) -> Status:
    """Return the status of a job that neither squeue nor scontrol knows. It has ended only if that has lasted."""
    status, events = status_from_events(run, is_forgotten=True), run.events()
    if status.finished:
        return status
    if not run.is_cancelled and not _has_lasted(run):
        return unknown(run)
    has_started = events.get("start") or (run.log.exists() and not run.resumes) or not run.withdraw()
    if events.get("signal") or events.is_paused:
        return events.status(State.CANCELLED)
    if not has_started or events.lacks_tasks:
        return events.status(State.CANCELLED, "NeverStarted")
    return events.status(State.CANCELLED if run.is_cancelled else State.FAILED, "EndNotRecorded")


def when_present(run: Run) -> None:
    """Undo what an earlier absence of the job has led to."""
    with suppress(OSError):
        (run.dir / MISSING_NAME).unlink(missing_ok=True)
        if run.outcome:
            run.events_file.touch()
