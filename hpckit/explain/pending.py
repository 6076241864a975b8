"""Explains why a job is waiting in the queue."""

import re
import shlex
import time

from hpckit.checks import maintenance, slurm_request
from hpckit.checks.fit import Obstacle, ObstacleKind
from hpckit.checks.suggestions import Change, describe_limit, describe_time
from hpckit.explain.causes import Cause
from hpckit.explain.explanation import Explanation, Subject
from hpckit.explain.reasons import family
from hpckit.slurm.cluster import Cluster
from hpckit.slurm.limits import Limit
from hpckit.slurm.partitions import Partition, list_reservations
from hpckit.slurm.request import Request, read_request

# A reason such as QOSMaxGRESPerUser names a resource and a column of sacctmgr. The first pattern that matches applies.
_RESOURCE_BY_REASON = {
    "MaxNode": "node",
    "(?i)gres": "gres/gpu",
    "(?i)cpu": "cpu",
    "(?i)mem": "mem",
    "(?i)billing": "billing",
    "(?i)wall": "time",
    "(?i)jobs?(limit|per)": "jobs",
    "": "node",
}
_COLUMN_BY_REASON = {
    "RunMin": "GrpTRESRunMins",
    "Grp.*Minutes": "GrpTRESMins",
    "MinutesPerJob": "MaxTRESMins",
    "Grp": "Grp(TRES|Jobs|Wall)",
    "PerUser": "Max(TRES|Jobs)PU",
    "PerAccount": "Max(TRES|Jobs)PA",
    "PerNode": "MaxTRESPerNode",
    "QOSMin": "MinTRES",
    "": "Max(TRES|Jobs|Wall)",
}
_LONGEST_ESTIMATE = 360 * 86400  # When Slurm cannot estimate a start, it gives a time one year from now.


def explain_waiting(subject: Subject, cluster: Cluster | None) -> Explanation:
    """Explain a pending job. With a cluster, the explanation also names the limit or reservation in its way."""
    job = subject.job
    request = read_request(job.options or {})
    explanation = _from_reason(subject, request)
    if cluster:
        # Slurm gives only one of its reasons, which may be temporary even though the job can never start.
        if obstacle := _permanent_obstacle(request, cluster, explanation.cause):
            return _never_starts(subject, request, cluster, obstacle, explanation.cause)
        partitions = slurm_request.candidates(request, cluster) if job.options else []
        if partitions and explanation.cause in (Cause.USAGE_LIMIT, Cause.BUDGET_SPENT, Cause.NEVER_STARTS):
            limits = cluster.limits(request.account, request.qos, partitions[0])
            if limit := _limit_named_by(job.reason or "", limits):
                explanation = explanation._replace(message=f"{explanation.message} The {describe_limit(limit)}.")
        if partitions and explanation.cause in (Cause.MAINTENANCE, Cause.NODES_UNAVAILABLE):
            explanation = _with_reservation(explanation, subject, partitions[0])

    message, now = explanation.message, time.time()
    if job.expected_start and now < job.expected_start < now + _LONGEST_ESTIMATE:
        message += f" Slurm expects it to start by {describe_time(job.expected_start)}."
    elif explanation.cause in (Cause.PRIORITY, Cause.RESOURCES) and job.options:
        message += " Slurm has not estimated its start time yet."
    return explanation._replace(message=message)


def _from_reason(subject: Subject, request: Request) -> Explanation:
    job, run = subject.job, subject.run
    cause, description = family(job.reason)
    if run and run.experiment.may_restart and run.events().get("start"):
        if cause == Cause.BEGIN_TIME:
            description = "is waiting for the short delay that Slurm adds after a requeue"
        description = f"was requeued, and {description}"
    message = f"{subject.label} {description} ({job.reason})." if job.reason else f"{subject.label} {description}."
    awaited = [run.caller.label(run_id) for run_id in run.record["after"]] if run else []
    if cause in (Cause.DEPENDENCY, Cause.DEPENDENCY_FAILED) and job.dependency:
        message += f" It depends on {', '.join(awaited) or job.dependency}."
    if cause == Cause.DEPENDENCY and awaited:
        return Explanation(cause, message, f"hpckit why {shlex.quote(awaited[0])}")
    return Explanation(cause, message, _advice(cause, subject, request))


def _permanent_obstacle(request: Request, cluster: Cluster, cause: Cause) -> Obstacle | None:
    """Slurm has accepted the job, so an obstacle that it would have refused applies only if its reason agrees."""
    if not request.partitions:
        return None
    slurm_agrees = cause in (Cause.NEVER_STARTS, Cause.NOT_PERMITTED)
    for obstacle in slurm_request.find_obstacles(request, cluster):
        if slurm_agrees or obstacle.kind in (ObstacleKind.LIMIT, ObstacleKind.POLICY):
            return obstacle
    return None


def _never_starts(
    subject: Subject, request: Request, cluster: Cluster, obstacle: Obstacle, cause: Cause
) -> Explanation:
    change = obstacle.change
    if not change and (other_partitions := slurm_request.alternatives(request, cluster)):
        change = Change("partition", other_partitions[0].name)
    advice = _cancel_and_rerun(subject, change) if change else "hpckit avail"
    if cause != Cause.NOT_PERMITTED:
        cause = Cause.NEVER_STARTS
    return Explanation(cause, f"{subject.label} will never start: {obstacle.text}", advice)


def _with_reservation(explanation: Explanation, subject: Subject, partition: Partition) -> Explanation:
    """If a reservation keeps the job from starting, name it, and suggest a time limit that ends before it."""
    reservation = maintenance.next_reservation(list_reservations(), partition, subject.job.time_limit)
    if not reservation:
        return explanation
    start, end = describe_time(reservation.start), describe_time(reservation.end)
    shorter = maintenance.time_limit_before(reservation)
    return Explanation(
        Cause.MAINTENANCE if reservation.is_maintenance else explanation.cause,
        f"{explanation.message} Reservation {reservation.name} lasts from {start} to {end}.",
        _cancel_and_rerun(subject, shorter) if shorter else subject.command("wait"),
    )


def _cancel_and_rerun(subject: Subject, change: Change) -> str:
    return f"{subject.command('cancel')}; {subject.rerun_command(change)}"


def _limit_named_by(reason: str, limits: list[Limit]) -> Limit | None:
    resource = next(name for pattern, name in _RESOURCE_BY_REASON.items() if re.search(pattern, reason))
    column = next(name for pattern, name in _COLUMN_BY_REASON.items() if re.search(pattern, reason))
    for limit in limits:
        if limit.resource.startswith(resource) and re.fullmatch(column, limit.column):
            return limit
    return None


def _advice(cause: Cause, subject: Subject, request: Request) -> str:
    match cause:
        case Cause.HELD:
            return subject.command("release")
        case Cause.HELD_BY_ADMIN:
            return f"ask the administrators, and show them the output of: scontrol show job {subject.job.id}"
        case Cause.UNCONFIRMED:
            return "hpckit ps"
        case Cause.BUDGET_SPENT:
            return "ask for a larger budget, or use another account. To see the usage: sshare -l"
        case Cause.USAGE_LIMIT:
            return "wait, or cancel one of your other jobs. To list them: squeue --me"
        case Cause.NOT_PERMITTED:
            return "sacctmgr show user $USER withassoc format=account,partition,qos"
        case Cause.NODES_UNAVAILABLE:
            return "sinfo --list-reasons"
        case Cause.DEPENDENCY_FAILED | Cause.NEVER_STARTS:
            return subject.command("cancel")
        case Cause.PRIORITY | Cause.RESOURCES | Cause.PARTITION_DOWN:
            return _avail_command(request)
        case Cause.MAINTENANCE | Cause.RESERVATION:
            return "scontrol show reservation"
    return subject.command("wait")


def _avail_command(request: Request) -> str:
    command = "hpckit avail"
    if gpus := sum(request.gpus.values()):
        command += f" --gpu {gpus}"
    if request.time:
        command += f" {Change('time', request.time).as_flag()}"
    return command
