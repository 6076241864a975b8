"""Why a job ended as it did."""

import os
import pwd
import shlex
import signal
from contextlib import suppress
from pathlib import Path

from hpckit.advice.explanation import Explanation, Subject
from hpckit.advice.failure import Failure, find_failure
from hpckit.advice.rented import explain_rented
from hpckit.advice.wording import Change, amount
from hpckit.runs.logs import last_text
from hpckit.runs.run import Run
from hpckit.slurm.cluster import Cluster
from hpckit.slurm.jobs import mentions_out_of_memory
from hpckit.spec.units import describe_duration, plural

_SEARCHED_BYTES = 512 * 1024
_MOST_LINES = 14


def explain_end(subject: Subject, cluster: Cluster | None = None) -> Explanation:
    job = subject.job
    if explanation := explain_rented(subject):
        return explanation
    log = "\n".join(last_text(Path(path), _SEARCHED_BYTES) for path in job.logs)
    for name, value in subject.secrets.items():
        log = log.replace(value, f"${name}").replace(repr(value)[1:-1], f"${name}")
    starved = job.step_out_of_memory or mentions_out_of_memory(log, job.id)
    if job.state == "OUT_OF_MEMORY" or (starved and job.state in ("FAILED", "COMPLETED")):
        return _out_of_memory(subject, cluster)
    if job.reason in ("RequeueLimit", "RequeueFailed"):
        return _unfinished(subject, find_failure(log, 1))
    if job.state == "FAILED":
        return _never_ran(subject) or _from_log(subject, find_failure(log, job.exit_code), cluster)
    label, after = subject.label, _after(subject)
    if job.state == "COMPLETED":
        return Explanation("completed", f"{label} completed{after}.", subject.command("show"))
    if job.state == "TIMEOUT":
        return _time_limit(subject, cluster)
    if job.state == "CANCELLED":
        return _cancelled(subject)
    if job.state == "PREEMPTED":
        safe = (
            [p.name for p in cluster.partitions.values() if not p.preemptible and p.hosts == _hosts(subject, cluster)]
            if cluster
            else []
        )
        change = Change("partition", safe[0]) if safe else None
        return Explanation(
            "preempted", f"{label} was preempted{after} by a job of higher priority.", subject.again(change)
        )
    if job.state in ("NODE_FAIL", "BOOT_FAIL"):
        what = (
            "lost its supervisor, as in a reboot"
            if job.reason == "SupervisorLost"
            else f"lost its node {job.nodes or ''}"
        )
        return Explanation(
            "node_failure", f"{label} {what.rstrip()}{after}. The program was not at fault.", subject.again()
        )
    return Explanation("failed", f"{label} ended as {job.state}{after}.", subject.command("show"))


def _after(subject: Subject) -> str:
    seconds = subject.job.elapsed
    if not seconds:
        return ""
    return f" after {describe_duration(seconds - seconds % (3600 if seconds > 86400 else 60 if seconds > 120 else 1))}"


def _hosts(subject: Subject, cluster: Cluster) -> str | None:
    partition = cluster.partitions.get(subject.job.partition or "")
    return partition.hosts if partition else None


def _out_of_memory(subject: Subject, cluster: Cluster | None) -> Explanation:
    job = subject.job
    part = "had a step that ran" if job.state == "COMPLETED" else "ran"
    limit = f" (limit {amount('mem', job.mem)})" if job.mem else ""
    message = f"{subject.label} {part} out of memory{_after(subject)}{limit}."
    partition = cluster.partitions.get(job.partition or "") if cluster else None
    most = max((shape.mem for shape in cluster.shapes_in(partition)), default=None) if cluster and partition else None
    if job.mem and most and job.mem >= most:
        return Explanation("out_of_memory", f"{message} No node of {job.partition} has more.", "hpckit avail --by-node")
    more = job.mem * 2 if job.mem else 32 * 1024
    return Explanation("out_of_memory", message, subject.again(Change("mem", min(more, most or more))))


def _time_limit(subject: Subject, cluster: Cluster | None) -> Explanation:
    job = subject.job
    limit = job.time_limit or job.elapsed or 3600
    message = f"{subject.label} reached its time limit of {describe_duration(limit)}."
    partition = cluster.partitions.get(job.partition or "") if cluster else None
    most = partition.max_time if partition else None
    if most and limit >= most:
        message += f" Partition {job.partition} allows no more."
        return Explanation("time_limit", message, f"hpckit avail {Change('time', limit * 2).as_flag()}")
    return Explanation("time_limit", message, subject.again(Change("time", min(limit * 2, most or limit * 2))))


def _unfinished(subject: Subject, failure: Failure) -> Explanation:
    restarts = plural(subject.run.experiment.requeue or 0, "restart") if subject.run else "restarts"
    if subject.job.reason == "RequeueLimit":
        cause, what = "requeue_limit", f"was warned before it had finished, and has used up its {restarts}."
    else:
        cause, what = "requeue_failed", "paused, but Slurm did not requeue it."
    error = f" Its last attempt ended with {failure.error}" if failure.error else ""
    excerpt = failure.lines[-_MOST_LINES:] if failure.error else []
    return Explanation(
        cause,
        f"{subject.label} {what}{error}",
        subject.again() if subject.run and subject.run.sweep else subject.command("rerun") + " --resume",
        excerpt,
    )


def _cancelled(subject: Subject) -> Explanation:
    job = subject.job
    if job.reason and job.reason.startswith("Dependency"):
        message = f"{subject.label} never started, because the job that it waited for did not complete."
        awaited = subject.run.record["after"] if subject.run else []
        return Explanation(
            "dependency_failed", message, f"hpckit why {shlex.quote(awaited[0])}" if awaited else "hpckit ps"
        )
    by = ""
    if job.cancelled_by is not None:
        by = f" by user {job.cancelled_by}"
        with suppress(KeyError):
            by = f" by {pwd.getpwuid(job.cancelled_by).pw_name}"
        by += " (you)" if job.cancelled_by == os.getuid() else " (an administrator)" if job.cancelled_by == 0 else ""
    return Explanation("cancelled", f"{subject.label} was cancelled{by}{_after(subject)}.", subject.again())


def _never_ran(subject: Subject) -> Explanation | None:
    job = subject.job
    if job.reason == "NeverSubmitted":
        return Explanation(
            "never_submitted", f"{subject.label} never reached the queue: its submit was cut short.", subject.again()
        )
    if job.exit_code is not None and job.signal != 53 and job.reason != "JobLaunchFailure":
        return None  # 53 is how Slurm reports a log that it cannot open
    for log in job.logs:
        try:
            os.stat(os.path.dirname(log))
        except FileNotFoundError:
            message = f"{subject.label} could not open its log, as the folder {os.path.dirname(log)} does not exist."
            return Explanation(
                "missing_log_folder", message, f"mkdir -p {shlex.quote(os.path.dirname(log))}; {subject.again()}"
            )
        except OSError:
            continue
    if (job.signal == 53 or job.reason == "JobLaunchFailure") and not any(map(os.path.isfile, job.logs)):
        message = (
            f"{subject.label} could not open its log {''.join(job.logs[:1])}: the node cannot see it, or write to it."
        )
        in_storage = subject.run and not subject.run.batch
        return Explanation(
            "missing_log_folder",
            message,
            "hpckit doctor --job" if in_storage else f"change --output, then: {subject.resubmit()}",
        )
    return None


def _from_log(subject: Subject, failure: Failure, cluster: Cluster | None) -> Explanation:
    excerpt = failure.lines[-_MOST_LINES:]
    if failure.cause == "out_of_memory":
        return _out_of_memory(subject, cluster)._replace(excerpt=excerpt[-1:])
    cause, what, advice = _left_out(subject, failure) or _known(subject, failure) or _unknown(subject, failure)
    rank = f" in rank {failure.rank}" if failure.rank else ""
    shown = excerpt if cause in ("exception", "failed", "killed") else excerpt[-1:] if failure.error else excerpt[-3:]
    return Explanation(cause, f"{subject.label} failed{rank}{_after(subject)}: {what}", advice, shown)


def _left_out(subject: Subject, failure: Failure) -> tuple[str, str, str] | None:
    run, missing = subject.run, failure.missing
    if not run or run.batch or not missing:
        return None
    module = missing.replace(".", "/")
    names = {"file_not_found": [missing], "module_not_found": [f"{module}.py", f"{module}/__init__.py"]}
    for name in names.get(failure.cause or "", []):
        if path := _only_in_the_project(run, name):
            what = f"{path} is in your project, but was left out of the frozen code."
            return "file_left_out", what, f"if it is ignored, add `inputs: [{path}]`, then: {subject.resubmit()}"
    return None


def _only_in_the_project(run: Run, name: str) -> str | None:
    in_job = Path(os.path.normpath(run.workdir / name))
    for tree in (run.tree, run.tree.resolve()):
        if in_job.is_relative_to(tree) and not os.path.exists(in_job):
            live = run.source.project / in_job.relative_to(tree)
            return os.path.relpath(live, run.source.folder) if os.path.exists(live) else None
    return None


def _known(subject: Subject, failure: Failure) -> tuple[str, str, str] | None:
    missing, resubmit = failure.missing, subject.resubmit()
    env = (
        "name the right env with `conda`, `venv` or `modules`"
        if subject.run and not subject.run.batch
        else "activate the right env"
    )
    env = "list it under `pip`" if subject.run and subject.run.is_rented else env
    fetch = (
        "list it under `models` or `datasets`, with no `include` that leaves it out, or download it in `prepare`"
        if subject.run and not subject.run.batch
        else "download it here first, and set HF_HUB_OFFLINE=1 for Hugging Face"
    )
    table = {
        "cuda_out_of_memory": (
            "the GPU ran out of memory.",
            f"lower the batch size, or ask for a larger GPU, then: {resubmit}",
        ),
        "disk_full": ("a disk or a quota is full.", f"free some space, then: {subject.again()}"),
        "offline": (
            "it tried to download something, and the node could not reach the internet.",
            f"{fetch}, then: {resubmit}",
        ),
        "nccl_timeout": (
            "NCCL timed out, because a rank hung, died or fell out of step with the others.",
            f"to see which: NCCL_DEBUG=INFO {subject.again()}",
        ),
        "module_not_found": (f"its Python has no module {missing}.", f"install it, or {env}, then: {resubmit}"),
        "library_not_found": (f"the library {missing} was not found.", f"{env}, then: {resubmit}"),
        "command_not_found": (f"the command {missing} was not found.", f"check its name, or {env}, then: {resubmit}"),
        "environment_module_not_found": (
            f"there is no environment module {missing}.",
            f"module spider {shlex.quote((missing or '').partition('/')[0])}",
        ),
        "environment_not_found": (
            f"its environment {missing or '(conda)'} was not found on the node.",
            "hpckit doctor --job",
        ),
        "file_not_found": (f"there is no file {missing}.", f"correct the path, then: {resubmit}"),
    }
    return (failure.cause, *table[failure.cause]) if failure.cause else None


def _unknown(subject: Subject, failure: Failure) -> tuple[str, str, str]:
    job = subject.job
    if failure.error:
        return "exception", failure.error, f"fix it, then: {subject.resubmit()}"
    number = job.signal or (job.exit_code - 128 if job.exit_code and job.exit_code > 128 else 0)
    with suppress(ValueError):
        name = signal.Signals(number).name
        hint = " That is often the system's answer to a lack of memory." if name == "SIGKILL" else ""
        return "killed", f"it was killed by {name}.{hint}", subject.command("logs")
    what = "its end was not recorded." if job.exit_code is None else f"it exited with code {job.exit_code}."
    return "failed", what, subject.command("logs")
