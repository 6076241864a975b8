"""Explains why a job ended as it did."""

import os
import pwd
import shlex
from pathlib import Path

from hpckit.checks.suggestions import Change, amount
from hpckit.explain.causes import Cause
from hpckit.explain.cloud import explain_machine
from hpckit.explain.explanation import Explanation, Subject
from hpckit.explain.failure import Failure, find_failure
from hpckit.explain.hangs import explain_hang, explain_silence, explain_start_over, reason_not_restarted
from hpckit.explain.remedies import Remedy, remedy
from hpckit.runs.dependency import DEPENDENCY_REASONS, NO_BEST_TRIAL
from hpckit.runs.logs import SEARCHED_BYTES, last_text
from hpckit.runs.progress import end_of_progress
from hpckit.slurm.cluster import Cluster
from hpckit.slurm.jobs import mentions_out_of_memory
from hpckit.slurm.partitions import Partition
from hpckit.spec.experiment import BEST_SUFFIX
from hpckit.spec.states import State
from hpckit.spec.units import describe_duration, plural
from hpckit.standalone.progress import before_time_limit

_MAX_EXCERPT_LINES = 14
_CANNOT_OPEN_LOG_SIGNAL = 53  # Slurm reports this signal when it cannot open the job's log.


def explain_end(subject: Subject, cluster: Cluster | None = None) -> Explanation:
    """Explain a finished job. With a cluster, the advice stays within the limits of the job's partition."""
    job = subject.job
    if explanation := explain_machine(subject):
        return explanation
    log = read_logs(subject)
    step_ran_out = job.step_out_of_memory or mentions_out_of_memory(log, job.id)
    if job.state == State.OUT_OF_MEMORY or (step_ran_out and job.state in (State.FAILED, State.COMPLETED)):
        return _out_of_memory(subject, cluster)
    if job.reason in ("RequeueLimit", "RequeueFailed", "StoppedEarly"):
        return _unfinished(subject, find_failure(log, 1))
    if job.reason == "StartedOver":
        return explain_start_over(subject, log)
    if (job.reason == "Hang" or job.state == State.TIMEOUT) and (explanation := _after_silence(subject, cluster)):
        return explanation
    if job.state == State.FAILED:
        return _never_ran(subject) or _from_log(subject, find_failure(log, job.exit_code), cluster)
    if job.state == State.COMPLETED:
        return Explanation(Cause.COMPLETED, f"{subject.label} completed{_after(subject)}.", subject.command("show"))
    if job.state == State.TIMEOUT:
        return _time_limit(subject, cluster)
    if job.state == State.CANCELLED:
        return _cancelled(subject)
    if job.state == State.PREEMPTED:
        return _preempted(subject, cluster)
    if job.state in (State.NODE_FAIL, State.BOOT_FAIL):
        return _node_failure(subject)
    message = f"{subject.label} ended with the state {job.state}{_after(subject)}."
    return Explanation(Cause.FAILED, message, subject.command("show"))


def read_logs(subject: Subject, end: int | None = None) -> str:
    """Return the ends of the job's logs, with each secret's value replaced by its name."""
    log = "\n".join(last_text(Path(path), SEARCHED_BYTES, end) for path in subject.job.logs)
    for name, value in subject.secrets.items():
        log = log.replace(value, f"${name}").replace(repr(value)[1:-1], f"${name}")
    return log


def _after_silence(subject: Subject, cluster: Cluster | None) -> Explanation | None:
    """Explain a job that was ended from outside, if it had stopped working before that."""
    log = before_time_limit(read_logs(subject, end_of_progress(subject.run) if subject.run else None))
    failure = find_failure(log, None)
    if failure.is_fatal_error:
        explanation = _from_log(subject._replace(job=subject.job._replace(elapsed=None)), failure, cluster)
        end = "it reached its time limit" if subject.job.state == State.TIMEOUT else "hpckit ended it"
        return explanation._replace(
            message=f"{explanation.message}\nIt did not exit after that error, and waited until {end}."
        )
    if subject.job.reason == "Hang" and subject.run:
        return explain_hang(subject, subject.run, log)
    return explain_silence(subject, subject.job.time_limit or subject.job.elapsed or 0, log)


def _after(subject: Subject) -> str:
    """Return text such as " after 14 minutes", or nothing if the job's duration is not known."""
    seconds = subject.job.elapsed
    if not seconds:
        return ""
    if subject.job.state == State.COMPLETED and subject.run and subject.run.outcome:
        seconds += subject.run.outcome.earlier_seconds or 0
    if seconds > 86400:
        seconds -= seconds % 3600
    elif seconds > 120:
        seconds -= seconds % 60
    return f" after {describe_duration(seconds)}"


def _partition(subject: Subject, cluster: Cluster | None) -> Partition | None:
    return cluster.partitions.get(subject.job.partition or "") if cluster else None


def _preempted(subject: Subject, cluster: Cluster | None) -> Explanation:
    change = None
    if cluster:
        own = _partition(subject, cluster)
        hosts = own.hosts if own else None
        safe = [other.name for other in cluster.partitions.values() if not other.preemptible and other.hosts == hosts]
        if safe:
            change = Change("partition", safe[0])
    message = f"{subject.label} was preempted{_after(subject)} by a job of higher priority."
    return Explanation(Cause.PREEMPTED, message, subject.rerun_command(change))


def _node_failure(subject: Subject) -> Explanation:
    if subject.job.reason == "SupervisorLost":
        event = f"lost the process that supervised it{_after(subject)}, perhaps because the machine restarted"
    else:
        event = f"lost its node {subject.job.nodes or ''}".rstrip() + _after(subject)
    message = f"{subject.label} {event}. Your program did not cause this."
    return Explanation(Cause.NODE_FAILURE, message, subject.rerun_command())


def _out_of_memory(subject: Subject, cluster: Cluster | None) -> Explanation:
    job = subject.job
    verb = "had a step that ran" if job.state == State.COMPLETED else "ran"
    limit = f" (limit {amount('mem', job.mem)})" if job.mem else ""
    message = f"{subject.label} {verb} out of memory{_after(subject)}{limit}."
    partition = _partition(subject, cluster)
    max_mem = None
    if cluster and partition:
        max_mem = max((shape.mem for shape in cluster.shapes_in(partition)), default=None)
    if job.mem and max_mem and job.mem >= max_mem:
        message += f" No node of partition {job.partition} has more memory."
        return Explanation(Cause.OUT_OF_MEMORY, message, "hpckit avail --by-node")
    suggested = job.mem * 2 if job.mem else 32 * 1024
    if max_mem:
        suggested = min(suggested, max_mem)
    return Explanation(Cause.OUT_OF_MEMORY, message, subject.rerun_command(Change("mem", suggested)))


def _time_limit(subject: Subject, cluster: Cluster | None) -> Explanation:
    job = subject.job
    limit = job.time_limit or job.elapsed or 3600
    message = f"{subject.label} reached its time limit of {describe_duration(limit)}."
    suggested = limit * 2
    partition = _partition(subject, cluster)
    if partition and partition.max_time:
        if limit >= partition.max_time:
            message += f" Partition {job.partition} does not allow a longer limit."
            return Explanation(Cause.TIME_LIMIT, message, f"hpckit avail {Change('time', suggested).as_flag()}")
        suggested = min(suggested, partition.max_time)
    return Explanation(Cause.TIME_LIMIT, message, subject.rerun_command(Change("time", suggested)))


def _unfinished(subject: Subject, failure: Failure) -> Explanation:
    """Explain a job that stopped after the warning, and was not started again."""
    run, label = subject.run, subject.label
    if subject.job.reason == "RequeueLimit":
        if run and not run.experiment.requeue:
            message = f"Slurm has restarted {label} more often than `recover` allows."
            return Explanation(Cause.REQUEUE_LIMIT, message, subject.resume_command())
        restarts = plural(run.experiment.requeue or 0, "restart") if run else "restarts"
        cause, message = Cause.REQUEUE_LIMIT, f"{label} was warned before it finished, and has used up its {restarts}."
    elif subject.job.reason == "StoppedEarly":
        cause = Cause.STOPPED_EARLY
        message = f"{label} stopped after the warning, and did not create HPCKIT_DONE_FILE to show that it was done."
    else:
        cause, message = Cause.REQUEUE_FAILED, f"{label} paused, but Slurm did not requeue it."
    advice = subject.rerun_command() if run and run.sweep else f"{subject.command('rerun')} --resume"
    if not failure.error:
        return Explanation(cause, message, advice, [])
    message += f" Its last attempt ended with {failure.error}"
    return Explanation(cause, message, advice, failure.lines[-_MAX_EXCERPT_LINES:])


def _cancelled(subject: Subject) -> Explanation:
    job = subject.job
    if job.reason == NO_BEST_TRIAL and subject.run:
        name = next(
            name for name, choice in subject.run.choices.items() if name.endswith(BEST_SUFFIX) and not choice["is_made"]
        )
        sweep = subject.run.caller.label(name.removesuffix(BEST_SUFFIX))
        message = f"{subject.label} never started, because no trial of {sweep} completed with a number for its metric."
        return Explanation(Cause.NO_BEST_TRIAL, message, f"hpckit why {shlex.quote(sweep)}")
    if job.reason in DEPENDENCY_REASONS:
        message = f"{subject.label} never started, because the job that it waited for did not complete."
        awaited = [subject.run.caller.label(run_id) for run_id in subject.run.record["after"]] if subject.run else []
        advice = f"hpckit why {shlex.quote(awaited[0])}" if awaited else "hpckit ps"
        return Explanation(Cause.DEPENDENCY_FAILED, message, advice)
    if job.reason == "NeverStarted" and subject.run and subject.run.events().lacks_tasks:
        events = subject.run.events()
        counts = f"{len(events.tasks)} of the {events.task_count} tasks of {subject.run.label}"
        message = f"Only {counts} ran. The others were cancelled before they started."
        return Explanation(Cause.CANCELLED, message, subject.rerun_command())
    by = "" if job.cancelled_by is None else f" by {_describe_user(job.cancelled_by)}"
    return Explanation(Cause.CANCELLED, f"{subject.label} was cancelled{by}{_after(subject)}.", subject.rerun_command())


def _describe_user(uid: int) -> str:
    try:
        name = pwd.getpwuid(uid).pw_name
    except KeyError:
        name = f"user {uid}"
    if uid == os.getuid():
        return f"{name} (you)"
    if uid == 0:
        return f"{name} (an administrator)"
    return name


def _never_ran(subject: Subject) -> Explanation | None:
    """Explain a failed job whose script never started. Return None if it may have started."""
    job, label = subject.job, subject.label
    if job.reason == "NeverSubmitted":
        message = f"{label} never reached the queue, because its submit was interrupted."
        return Explanation(Cause.NEVER_SUBMITTED, message, subject.rerun_command())
    launch_failed = job.signal == _CANNOT_OPEN_LOG_SIGNAL or job.reason == "JobLaunchFailure"
    if job.exit_code is not None and not launch_failed:
        return None
    for folder in map(os.path.dirname, job.logs):
        try:
            os.stat(folder)
        except FileNotFoundError:
            message = f"{label} could not open its log, because the folder {folder} does not exist."
            advice = f"mkdir -p {shlex.quote(folder)}; {subject.rerun_command()}"
            return Explanation(Cause.MISSING_LOG_FOLDER, message, advice)
        except OSError:
            continue
    if not launch_failed or any(map(os.path.isfile, job.logs)):
        return None
    message = f"{label} could not open its log {''.join(job.logs[:1])}. The node cannot see it, or cannot write to it."
    if subject.run and not subject.run.batch:  # The log is in hpckit's storage.
        return Explanation(Cause.MISSING_LOG_FOLDER, message, "hpckit doctor --job")
    return Explanation(Cause.MISSING_LOG_FOLDER, message, f"change --output, then: {subject.submit_command()}")


def _from_log(subject: Subject, failure: Failure, cluster: Cluster | None) -> Explanation:
    if failure.cause == Cause.OUT_OF_MEMORY:
        return _out_of_memory(subject, cluster)._replace(excerpt=failure.lines[-1:])
    if failure.cause == Cause.NOT_AS_SUBMITTED:
        fix = failure.lines[-1].partition("hpckit: ")[2]
        return Explanation(failure.cause, f"{subject.label} failed: {failure.detail} {fix}", subject.submit_command())
    found = remedy(subject, failure)
    if failure.setup_line and subject.run:
        found = _with_line_of_setup(found, failure.setup_line, subject, subject.run.experiment.setup or "")
    if found.cause in (Cause.EXCEPTION, Cause.FAILED, Cause.KILLED, Cause.SETUP_FAILED):
        excerpt = failure.lines[-_MAX_EXCERPT_LINES:]
    elif failure.error:
        excerpt = failure.lines[-1:]
    else:
        excerpt = failure.lines[-3:]
    rank = f" in rank {failure.rank}" if failure.rank else ""
    message = f"{subject.label} failed{rank}{_after(subject)}: {found.problem}"
    if refusal := reason_not_restarted(subject):
        message += f"\nIt was not restarted, {refusal}"
    return Explanation(found.cause, message, found.advice, excerpt)


def _with_line_of_setup(found: Remedy, number: int, subject: Subject, setup: str) -> Remedy:
    line = "".join(setup.split("\n")[number - 1 : number]).strip()
    if found.cause != Cause.FAILED:
        return found._replace(problem=f"{found.problem}\nThat was in line {number} of `setup`: {line}")
    problem = f"line {number} of `setup` exited with code {subject.job.exit_code}, so `set -e` ended the job: {line}"
    advice = f"correct that line, or add `|| true` if it may fail, then: {subject.submit_command()}"
    return Remedy(Cause.SETUP_FAILED, problem, advice)
