"""What is free, and where a request would start soonest. Programs rely on the keys of these rows."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from hpckit.backends.registry import open_backend, refuse_missing_features
from hpckit.backends.table import SLURM
from hpckit.checks.availability import FreeResources, by_partition, fits_now, free_resources
from hpckit.checks.fit import ObstacleKind, obstacles
from hpckit.checks.suggestions import choices, describe_limit
from hpckit.core.router import Router
from hpckit.core.run_info import timestamp
from hpckit.core.status import open_store
from hpckit.errors import HpckitError, InputError
from hpckit.slurm.cluster import Cluster, load_cluster
from hpckit.slurm.details import waiting_jobs
from hpckit.slurm.nodes import Node, list_nodes
from hpckit.slurm.partitions import Partition, Reservation, list_reservations
from hpckit.slurm.site import has_slurm
from hpckit.spec.config import load_config, valid_config
from hpckit.spec.experiment import LOCAL
from hpckit.spec.project import locate
from hpckit.util.caller import Caller
from hpckit.util.progress import Progress

if TYPE_CHECKING:
    from hpckit.backends.request import JobRequest

Row = dict[str, Any]

_MOST_TEST_SUBMITS = 8  # each costs the controller a round of scheduling


class AvailRequest(NamedTuple):
    partition: str | None
    resources: Mapping[str, str]  # as flags give them. With any, the rows say where such a job would start
    by_node: bool


class Availability(NamedTuple):
    rows: list[Row]
    rentable: list[Row]
    is_impossible: bool  # resources or a cloud were asked for, and nothing can provide them


def survey_with_clouds(request: AvailRequest, router: Router, ui: Progress) -> Availability:
    """Survey the host to which a job would go. Unless the user has narrowed the question, add the clouds' offers."""
    from hpckit.backends.cloud.providers import cloud_named, usable_clouds

    config = valid_config(ui.caller)
    host = router.default(request.partition)
    cloud = None if host.name else cloud_named(config, request.partition)
    rows: list[Row] = []
    if cloud:
        clouds = [cloud]
    else:
        is_narrowed = request.partition or router.cluster or request.by_node
        clouds = [] if is_narrowed else usable_clouds(config, locate(Path.cwd()))
        rows = host.call(survey, request, ui)
    rentable = []
    if clouds:
        from hpckit.core.cloud.offers import as_partitions

        rentable = as_partitions(clouds, request.resources, bool(cloud), ui)
    is_impossible = bool(request.resources or cloud) and not rentable and all(row["problem"] for row in rows)
    return Availability(rows, rentable, is_impossible)


def survey(request: AvailRequest, ui: Progress) -> list[Row]:
    found = Survey(request.partition, ui.caller)
    if request.resources:
        return found.for_request(request.resources, ui)
    return found.by_node() if request.by_node else found.by_partition()


class Survey:
    def __init__(self, partition: str | None, caller: Caller) -> None:
        self.caller = caller
        self._test_submits_left = _MOST_TEST_SUBMITS
        partition = LOCAL if caller.is_server else partition
        self.is_local = partition == LOCAL or not has_slurm()
        self.cluster: Cluster | None = None
        if self.is_local:
            from hpckit.backends.local.machine import this_machine

            self.nodes, waiting = this_machine(open_store(caller).root)
            self.waiting: Mapping[str, int] | None = {LOCAL: waiting}
        else:
            self.nodes = list_nodes()
            self.cluster = load_cluster(nodes=self.nodes)
            self.waiting = waiting_jobs()
        self.partitions: Mapping[str, Partition] = self.cluster.partitions if self.cluster else {}
        groups = by_partition(self.nodes)
        if not groups:
            raise HpckitError("Slurm shows no nodes. The site may hide them, so what is free is unknown.")
        if partition and partition not in groups:
            raise InputError(f"There is no partition {partition}. {choices(partition, groups)}")
        hidden = {name for name, known in self.partitions.items() if known.record.get("Hidden") == "YES"}
        in_order = dict.fromkeys(name for name in (*self.partitions, *groups) if name in groups and name not in hidden)
        self.groups = {name: groups[name] for name in ([partition] if partition else in_order)}

    def by_partition(self) -> list[Row]:
        return [self._row(name, free) for name, nodes in self.groups.items() for free in self._free(name, nodes)]

    def by_node(self) -> list[Row]:
        rows: list[Row] = []
        for node in {node.name: node for nodes in self.groups.values() for node in nodes}.values():
            row = {"node": node.name, "partitions": node.partitions, "state": node.state}
            free = {"cpus_free": node.cpus_free * node.takes_jobs, "mem_free_mb": node.mem_free * node.takes_jobs}
            if not node.gpus:
                rows.append({**row, "gpu_type": None, "gpus_total": 0, "gpus_free": 0, **free})
            for kind, total in node.gpus.items():
                gpus = {"gpu_type": kind or "gpu", "gpus_total": total, "gpus_free": node.gpus_free(kind)}
                rows.append({**row, **gpus, **free})
        return rows

    def for_request(self, flags: Mapping[str, str], progress: Progress) -> list[Row]:
        """Return a row for each partition, the soonest first. `start` is None if it is unknown or never comes."""
        from hpckit.backends.request import SubmitOptions
        from hpckit.core.submit.requests import load_requests
        from hpckit.slurm.request import read_request
        from hpckit.spec.load import Overrides
        from hpckit.spec.problems import Problems

        problems = Problems()
        config = load_config(problems, self.caller)
        backend = open_backend(LOCAL if self.is_local else SLURM, open_store(self.caller), progress)
        reservations = [] if self.is_local else list_reservations()
        rows = []
        for name, nodes in self.groups.items():
            (job,) = load_requests([], ["true"], Overrides({**flags, "partition": name}), config, problems, progress)
            problems.raise_if_any()
            refuse_missing_features(config, job, SubmitOptions(), problems)
            job = backend.check(job, problems)
            problems.raise_if_any()
            request = read_request(job.components()[0])
            problem, start = self._estimate_start(name, job, reservations)
            all_kinds = self._free(name, nodes)
            matching = [free for free in all_kinds if set(request.gpus) <= {"", free.gpu_type}]
            best = max(matching or all_kinds, key=lambda free: free.gpus_free or 0)
            wait = None if start is None else max(0, round(start - time.time()))
            rows.append(self._row(name, best) | {"start": timestamp(start), "wait_seconds": wait, "problem": problem})

        def order(row: Row) -> tuple[Any, ...]:
            wait = row["wait_seconds"]
            wastes_gpus = bool(row["gpus_total"]) and not request.gpus
            return bool(row["problem"]), wait is None, (wait or 0) // 60, row["preemptible"], wastes_gpus

        return sorted(rows, key=order)

    def _estimate_start(
        self, name: str, job: "JobRequest", reservations: Sequence[Reservation]
    ) -> tuple[str | None, float | None]:
        """Return why the job can never start in this partition, and when it would start. Either may be None."""
        from hpckit.backends.slurm.backend import test_submit
        from hpckit.checks.maintenance import next_reservation
        from hpckit.checks.slurm_request import lasting_refusal
        from hpckit.slurm.request import read_request

        request, partition = read_request(job.components()[0]), self.partitions.get(name)
        if partition and self.cluster:
            for obstacle in obstacles(request, partition, self.cluster):
                if obstacle.kind != ObstacleKind.UNCERTAIN:
                    return f"{obstacle.text} {obstacle.hint(bool(job.existing))}".rstrip(), None
        if partition and partition.state != "UP":
            return None, None
        maintenance = partition and next_reservation(reservations, partition, request.time or partition.max_time)
        if not maintenance and not (self.waiting or {}).get(name) and fits_now(request, self.groups[name]):
            return None, time.time()
        if self.is_local or not self._test_submits_left:
            return None, None
        self._test_submits_left -= 1
        answer = test_submit(job)
        return lasting_refusal(answer, self.cluster), answer.start

    def _free(self, name: str, nodes: Sequence[Node]) -> list[FreeResources]:
        partition = self.partitions.get(name)
        return list(free_resources(nodes, is_open=not partition or partition.state == "UP"))

    def _row(self, name: str, free: FreeResources) -> Row:
        partition = self.partitions.get(name)
        limits = self.cluster.limits(None, None, partition) if self.cluster and partition else []
        times = [limit.amount for limit in limits if limit.resource == "time" and limit.column == "MaxWall"]
        times += [partition.max_time] if partition and partition.max_time else []
        relevant = (
            limit for limit in limits if limit.resource.startswith(("jobs", "gres/gpu" if free.gpu_type else "cpu"))
        )
        return {
            "partition": self.caller.host_name if self.caller.is_server else name,
            **free._asdict(),
            "is_default": bool(partition and partition.is_default),
            "state": partition.state if partition else None,
            "preemptible": bool(partition and partition.preemptible),
            "max_time_seconds": min(times, default=None),
            "limits": [{**limit._asdict(), "text": describe_limit(limit)} for limit in relevant],
            "jobs_waiting": None if self.waiting is None else self.waiting.get(name, 0),
            "price_per_hour": None,
        }
