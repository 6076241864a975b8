"""Finds Slurm requests that can never start, and suggests a fix. A fact that cannot be read never blocks a job."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from hpckit.checks.fit import Obstacle, ObstacleKind, fitting_shapes, obstacles
from hpckit.checks.maintenance import describe_reservation, next_reservation
from hpckit.checks.suggestions import Change, choices
from hpckit.runs.store import Warn
from hpckit.slurm.cluster import Cluster, load_cluster
from hpckit.slurm.commands import SlurmDown
from hpckit.slurm.partitions import Partition, Reservation, list_reservations
from hpckit.slurm.request import Request
from hpckit.slurm.sbatch import SubmitTest
from hpckit.spec.clouds import PROVIDERS
from hpckit.spec.units import describe_duration
from hpckit.util.background import Background


class Verdict(NamedTuple):
    """The result of checking one request. It has no obstacles if the job may be submitted."""

    obstacles: Sequence[Obstacle] = ()
    other_partitions: Sequence[Partition] = ()  # the partitions in which the same request can start
    site_message: str = ""  # the site's own message, if it also refuses the job


class Checker:
    """Checks requests against the cluster. It asks Slurm for each fact only once, however many requests it checks."""

    def __init__(self, warn: Warn, fresh: bool = False) -> None:
        self.warn = warn
        self.cluster: Cluster | None = None
        self._reservations: Background[list[Reservation]] | None = None
        self._time_limits: list[tuple[Partition, int | None]] = []  # of the requests that have passed
        self._load(fresh)

    def _load(self, fresh: bool) -> None:
        try:
            self.cluster = load_cluster(fresh)
        except SlurmDown:
            self.cluster = None
            self.warn("Slurm does not answer, so the request was not checked against the cluster.")

    def check(self, request: Request, test_submit: Callable[[], SubmitTest]) -> Verdict:
        """Check one request. `test_submit` runs `sbatch --test-only`, and is called only to confirm an obstacle."""
        if self.cluster and self.cluster.cached and find_obstacles(request, self.cluster):
            self._load(fresh=True)  # The cached facts may be out of date.
        cluster = self.cluster
        if not cluster:
            return Verdict()
        found, site_message = find_obstacles(request, cluster), ""
        if found:
            result = test_submit()
            site_message = result.site_message
            if result.accepted:
                # The site's submit filter may have moved the job to another partition.
                if cluster.rewrites_jobs and result.partition and len(request.partitions) < 2:
                    request = request._replace(partitions=(result.partition,))
                # Slurm does not check limits when it accepts a job, so those obstacles remain.
                found = find_obstacles(request, cluster)
                found = [obstacle for obstacle in found if obstacle.kind != ObstacleKind.REFUSED]
        certain = []
        for obstacle in found:
            if _is_certain(obstacle, cluster):
                certain.append(obstacle)
            else:
                self.warn(f"Unless the site or a QOS makes an exception, the job will wait for ever: {obstacle.text}")
        if certain:
            return Verdict(certain, alternatives(request, cluster), site_message)
        self._warn_of_delays(request, cluster)
        return Verdict()

    def _warn_of_delays(self, request: Request, cluster: Cluster) -> None:
        partitions = candidates(request, cluster)
        if len(partitions) != 1 or "reservation" in request.options:
            return
        (partition,) = partitions
        shapes = fitting_shapes(request, cluster.shapes_in(partition))
        if partition.state == "DOWN":
            self.warn(f"Partition {partition.name} is down, so the job will wait until it is up again.")
        elif shapes and sum(shape.number for shape in shapes if shape.in_service) < request.nodes:
            self.warn(
                f"The job may have to wait, because the suitable nodes of partition {partition.name} "
                "are down, drained or reserved."
            )
        if not self._reservations:  # These are not cached on disk, because the newest ones matter most.
            self._reservations = Background(list_reservations)
        self._time_limits.append((partition, request.time or partition.default_time or partition.max_time))

    def warn_of_reservations(self) -> None:
        """Warn for the requests that have passed. Call this as late as possible, so that Slurm has answered."""
        while self._reservations and self._time_limits:
            partition, time_limit = self._time_limits.pop(0)
            if reservation := next_reservation(self._reservations.result(), partition, time_limit):
                self.warn(describe_reservation(reservation, partition))


def _is_certain(obstacle: Obstacle, cluster: Cluster) -> bool:
    if obstacle.kind == ObstacleKind.POLICY:
        return not cluster.rewrites_jobs
    return obstacle.kind != ObstacleKind.UNCERTAIN


def lasting_refusal(result: SubmitTest, cluster: Cluster | None) -> str | None:
    """Return the refusal of `sbatch --test-only`, unless it may be temporary.

    The test also fails while the suitable nodes are drained or reserved, although a real job would wait for them.
    """
    if result.found_no_nodes and cluster and not all(shape.in_service for shape in cluster.shapes):
        return None
    return result.refusal


def candidates(request: Request, cluster: Cluster) -> list[Partition]:
    """Return the partitions in which the job may run. If it names none, a site's submit filter may choose any."""
    if request.partitions:
        return [cluster.partitions[name] for name in request.partitions if name in cluster.partitions]
    default = [cluster.default_partition] if cluster.default_partition else []
    if not cluster.rewrites_jobs:
        return default
    return default + [partition for partition in cluster.partitions.values() if not partition.is_default]


def find_obstacles(request: Request, cluster: Cluster) -> list[Obstacle]:
    """Return the obstacles in the partition that comes closest to fitting the job, so none if any partition fits."""
    unknown = [name for name in request.partitions if name not in cluster.partitions]
    if unknown and cluster.partitions:
        name = unknown[0]
        clouds = [cloud for cloud in PROVIDERS if name.lower().startswith(cloud)]
        text = f"there is no partition {name}. {choices(name, [*cluster.partitions, 'local', *clouds])}"
        return [Obstacle("partition", text, has_fix=True)]

    def distance(found: list[Obstacle]) -> tuple[int, list[int]]:
        return len(found), [-obstacle.allowed for obstacle in found]

    by_partition = [obstacles(request, partition, cluster) for partition in candidates(request, cluster)]
    return min(by_partition, key=distance, default=[])


def alternatives(request: Request, cluster: Cluster) -> list[Partition]:
    """Return the partitions in which the request can start, the best first."""

    def can_start_in(partition: Partition) -> bool:
        if partition.state != "UP" or partition.record.get("Hidden") == "YES":
            return False
        if cluster.shapes and not cluster.shapes_in(partition):
            return False
        return not obstacles(request, partition, cluster)

    def drawbacks(partition: Partition) -> tuple[bool, bool]:
        wastes_gpus = not request.gpus and any(shape.gpus for shape in cluster.shapes_in(partition))
        return partition.preemptible, wastes_gpus

    return sorted(filter(can_start_in, cluster.partitions.values()), key=drawbacks)


def describe_fix(
    obstacle: Obstacle, other_partitions: Sequence[Partition], format_change: Callable[[Change], str]
) -> str:
    """Return the sentence that says how to avoid the obstacle: with another value, or in another partition."""
    if obstacle.has_fix:
        return ""
    fixes = [format_change(obstacle.change)] if obstacle.change else []
    for partition in other_partitions[:2]:
        notes = []
        if obstacle.key == "time" and partition.max_time:
            notes.append(f"up to {describe_duration(partition.max_time)}")
        if partition.preemptible:
            notes.append("preemptible")
        fixes.append(f"-p {partition.name} ({', '.join(notes)})" if notes else f"-p {partition.name}")
    if not fixes:
        return "Run `hpckit avail` to see what the cluster has."
    return f"Use {', or '.join(fixes)}."
