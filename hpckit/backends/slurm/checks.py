"""Comparing a request with the cluster: its partitions, its limits, and the disks that its nodes see."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from hpckit.backends import layout
from hpckit.backends.request import JobRequest
from hpckit.checks import storage
from hpckit.checks.fit import ObstacleKind
from hpckit.checks.slurm_request import Checker, candidates, describe_fix
from hpckit.checks.suggestions import Change
from hpckit.environments.registry import environment_for
from hpckit.runs.batch import ANY, log_path
from hpckit.runs.kinds import DebugSession, Sweep
from hpckit.runs.record import Layout
from hpckit.runs.store import Warn
from hpckit.slurm import jobs
from hpckit.slurm.cluster import Cluster
from hpckit.slurm.commands import SlurmError
from hpckit.slurm.records import number
from hpckit.slurm.request import read_request
from hpckit.slurm.sbatch import SubmitTest
from hpckit.spec.experiment import resolve_path
from hpckit.spec.problems import BadValue, Problems
from hpckit.spec.units import describe_duration, plural


def check_resources(
    request: JobRequest, checker: Checker, test_submit: Callable[[], SubmitTest], problems: Problems
) -> None:
    """`request` is for one job."""
    experiment = request.experiment
    if "clusters" in experiment.sbatch or os.environ.get("SLURM_CLUSTERS"):  # the job goes to another cluster
        return
    if experiment.warning and experiment.time is None and checker.cluster:
        _check_warning(request, experiment.warning.before, checker.cluster, problems)
    if request.existing and checker.cluster and not _fits_in_an_array(request, checker.cluster, problems):
        return
    slots = request.kind.layout["slots"] if isinstance(request.kind, Sweep) else 1
    for component, options in enumerate(request.components()):
        verdict = checker.check(read_request(options), test_submit)
        for position, obstacle in enumerate(verdict.obstacles):
            place = request.where(obstacle.key)
            other_partitions = verdict.other_partitions[:1] if position else verdict.other_partitions
            if component:
                place, other_partitions = f"{experiment.where('file')}, component {component + 1}", []
            is_summed = slots > 1 and obstacle.key in ("cpus", "mem")
            if is_summed and obstacle.change:
                each = int(obstacle.change.value) // slots
                obstacle = obstacle._replace(change=obstacle.change._replace(value=each) if each else None)
            fix = describe_fix(obstacle, other_partitions, lambda change: _spell(change, request))
            fix = f"{fix} {obstacle.hint(bool(request.existing))}"
            if is_summed:
                fix = f"That is for the {slots} trials that share a GPU. {fix}"
            text = obstacle.text
            if obstacle.kind != ObstacleKind.REFUSED:
                text = f"{text[:-1]}, so it would wait for ever."
            problems.add(place, f"{text} {fix}".rstrip())
        if verdict.obstacles and verdict.site_message:
            problems.add("", f"The site says:\n{verdict.site_message}")


def _fits_in_an_array(request: JobRequest, cluster: Cluster, problems: Problems) -> bool:
    """Slurm says only that the specification is invalid."""
    size = number(cluster.config.get("MaxArraySize"))
    tasks = re.findall(r"(?<![:0-9])[0-9]{1,9}", str(request.experiment.sbatch.get("array", "")).partition("%")[0])
    if size and (highest := max(map(int, tasks), default=0)) >= size:
        problems.add(
            request.where("array"),
            f"the task {highest:,} is over the cluster's MaxArraySize, which allows numbers up to {size - 1:,}. "
            "Submit several arrays, and add an offset to SLURM_ARRAY_TASK_ID in the script.",
        )
        return False
    return True


def _spell(change: Change, request: JobRequest) -> str:
    """Write a fix in the way that the user wrote the setting: as a flag, or as a line of the file."""
    if change.has_flag and (change.key in request.overrides.keys or not request.source.file):
        return change.as_flag()
    if not request.existing:
        return change.as_key()
    option = change.as_sbatch_option()
    for name in ("gpus-per-node", "gpus"):
        if name in request.experiment.sbatch:
            return option.replace("--gres=gpu:", f"--{name}=")
    return option


def _check_warning(request: JobRequest, before: int, cluster: Cluster, problems: Problems) -> None:
    """A job without a `time` gets the partition's limit."""
    for partition in candidates(read_request(request.components()[0]), cluster):
        limit = partition.default_time or partition.max_time
        if limit and limit <= before:
            problems.add(
                request.where("warn"),
                f"the warning comes {describe_duration(before)} before the limit, but partition {partition.name} gives "
                f"{describe_duration(limit)}, so the job would stop at once. Set `time`, or a shorter `warn.before`.",
            )


def check_visible(request: JobRequest, root: Path, problems: Problems, warn: Warn) -> None:
    """Refuse a job that needs a path on one of the login node's own disks. `root` is hpckit's storage."""
    experiment, source = request.experiment, request.source

    def refuse_if_local(where: str, path: Path | None, fix: str) -> None:
        if path and (disk := storage.node_local_root(path)):
            problems.add(where, f"compute nodes have a {disk} of their own, so they cannot see {path}. {fix}")

    if storage.node_local_root(root):
        refuse_if_local("storage", root, storage.storage_fix())
    if request.existing:
        batch = request.existing.batch
        log = Path(log_path(batch["logs"][0], batch, "0").replace(ANY, "")).parent
        if storage.node_local_root(Path(batch["submit_dir"])):
            refuse_if_local(request.where("chdir"), Path(batch["workdir"]), "Move it.")
        elif disk := storage.node_local_root(log):  # the script names it, so the user may mean it
            warn(f"{request.where('output')}: the log goes to the node's own {disk}, where hpckit cannot read it.")
        return
    with suppress(BadValue):  # the check of the files reports it
        environment = environment_for(experiment)
        prefix = environment.existing_path(source.folder, has_modules=True)
        inputs = [resolve_path(path, source.folder) for path in experiment.inputs or ()]
        refuse_if_local(request.where(environment.key), prefix, "Move it.")
        refuse_if_local(request.where("inputs"), next(filter(storage.node_local_root, inputs), None), "Move it.")
    if isinstance(request.kind, DebugSession):
        refuse_if_local("debug", source.folder, "Move the project.")


def lay_out(
    request: JobRequest,
    again: Sequence[int] | None,
    cluster: Cluster | None,
    root: Path,
    problems: Problems,
    warn: Warn,
) -> Layout:
    experiment, where = request.experiment, request.experiment.where("sweep")
    limits = _site_limits(request, cluster) if cluster else layout.SiteLimits()
    planned = layout.on_slurm(experiment, again, limits)
    if cluster and not cluster.is_this_machine:
        if disk := storage.node_local_root(Path(sys.prefix)):
            problems.add(
                where, f"a sweep runs hpckit on the nodes, which have a {disk} of their own. Install it elsewhere."
            )
        if _needs_locks_across_nodes(planned, option := storage.local_lock_option(root)):
            problems.add(
                where,
                f"a sweep's jobs need locks across nodes, and {root} is mounted with {option}. {storage.locks_fix()}",
            )
    unlimited = layout.on_slurm(experiment, again, limits._replace(jobs=10**9, array_size=10**9))
    if limits.jobs <= planned["workers"] < unlimited["workers"]:
        warn(f"The site has room for {plural(limits.jobs, 'more job')}, so the trials share them.")
    return planned


def _needs_locks_across_nodes(planned: Layout, local_lock_option: str | None) -> bool:
    """Jobs that share the trials could take the same one. All append to one journal, which only Lustre keeps whole."""
    if not local_lock_option or min(planned["workers"], planned["parallel"]) == 1:
        return False
    return planned["is_shared"] or local_lock_option != "localflock"


def _site_limits(request: JobRequest, cluster: Cluster) -> layout.SiteLimits:
    asked, usual = read_request(request.components()[0]), layout.SiteLimits()
    partitions = candidates(asked, cluster)[: len(asked.partitions) or 1]
    limits = [limit for partition in partitions for limit in cluster.limits(asked.account, asked.qos, partition)]
    times = [limit.amount for limit in limits if limit.column == "MaxWall"]
    times += [partition.max_time for partition in partitions if partition.max_time]
    # Half of the jobs that the controller can hold are left to everybody else.
    most = (number(cluster.config.get("MaxJobCount")) or 2 * usual.jobs) // 2
    if allowed := [limit.amount for limit in limits if "Submit" in limit.column]:
        with suppress(SlurmError):
            most = min(most, min(allowed) - jobs.count_queued())
    size = number(cluster.config.get("MaxArraySize")) or usual.array_size
    return layout.SiteLimits(size, max(most, 1), min(times, default=None))
