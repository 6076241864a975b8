"""Decides whether a request can ever start in a partition. It only compares known facts, and never calls Slurm."""

import grp
import os
import pwd
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import Enum
from typing import NamedTuple

from hpckit.checks import constraints
from hpckit.checks.suggestions import Change, amount, choices, describe_limit
from hpckit.slurm.cluster import Cluster, Shape
from hpckit.slurm.limits import Limit
from hpckit.slurm.partitions import Partition
from hpckit.slurm.records import Record, names
from hpckit.slurm.request import Request
from hpckit.spec.problems import did_you_mean
from hpckit.spec.units import listed

_KEY_BY_RESOURCE = {"cpu": "cpus", "mem": "mem", "node": "nodes", "time": "time", "gres/gpu": "gpus"}
# hpckit's keys give amounts for one node. With these sbatch options, a suggested amount for the key would be wrong.
_OPTIONS_NOT_PER_NODE = {
    "cpus": {"ntasks-per-node", "ntasks", "cpus-per-gpu", "exclusive"},
    "gpus": {"gpus-per-task"},
    "mem": {"mem-per-cpu", "mem-per-gpu"},
}


class ObstacleKind(str, Enum):
    """What Slurm does with a job that has an obstacle."""

    # sbatch refuses the job. If it accepts the job after all, some fact was hidden from hpckit.
    REFUSED = "refused"
    # sbatch accepts the job, but the job never starts.
    LIMIT = "limit"
    # The same as LIMIT, except that a site's submit filter may choose another QOS.
    POLICY = "policy"
    # A QOS or a parent account may lift the limit, and hpckit cannot read whether one does.
    UNCERTAIN = "uncertain"


class Obstacle(NamedTuple):
    """One reason why a request cannot start in a partition."""

    key: str  # the key of the experiment that causes it
    text: str  # a sentence that starts in lower case, because it follows the key's place
    change: Change | None = None
    kind: ObstacleKind = ObstacleKind.REFUSED
    has_fix: bool = False  # whether `text` already says what to do
    more_nodes: str = ""  # the start of a sentence on how to get all the GPUs from several nodes

    def hint(self, is_script: bool) -> str:
        """Return a sentence with another fix, or an empty text. An sbatch script has no `launcher` key."""
        start = "start the program with srun" if is_script else "set a `launcher`"
        return f"{self.more_nodes} and {start}." if self.more_nodes else ""

    @property
    def allowed(self) -> int:
        """The largest amount that would be allowed, or -1 if no amount is suggested."""
        if self.change and isinstance(self.change.value, int):
            return self.change.value
        return -1


def obstacles(request: Request, partition: Partition, cluster: Cluster) -> list[Obstacle]:
    """Return at most one obstacle for each key. Of two limits the tighter is kept, so one fix is enough."""
    shapes = cluster.shapes_in(partition)
    found = [
        *_hardware(request, partition, shapes),
        *_partition_limits(request, partition, cluster),
        *_permissions(request, partition, cluster),
        *_accounting_limits(_as_allocated(request, shapes), cluster.limits(request.account, request.qos, partition)),
    ]
    by_key: dict[str, Obstacle] = {}
    for obstacle in found:
        if obstacle.key not in by_key or obstacle.allowed < by_key[obstacle.key].allowed:
            by_key[obstacle.key] = obstacle
    for key, options in _OPTIONS_NOT_PER_NODE.items():
        if key in by_key and request.options.keys() & options:
            by_key[key] = by_key[key]._replace(change=None)
    return list(by_key.values())


def _as_allocated(request: Request, shapes: Sequence[Shape]) -> Request:
    """With --exclusive, a job gets all the CPUs of its nodes, and limits apply to that number."""
    if request.options.get("exclusive") is not True or not shapes:
        return request
    cpus = max(request.cpus, min(shape.cpus for shape in shapes))
    return request._replace(cpus=cpus, total_cpus=cpus * request.nodes)


def fitting_shapes(request: Request, shapes: Sequence[Shape]) -> list[Shape]:
    return [
        shape
        for shape in shapes
        if constraints.satisfies(shape.features, request.constraint or "")
        and all(_gpus(shape, gpu_type) >= number for gpu_type, number in request.gpus.items())
        and shape.cpus >= request.cpus
        and shape.mem >= request.mem
    ]


def _gpus(shape: Shape, gpu_type: str) -> int:
    return shape.gpus.get(gpu_type, 0) if gpu_type else sum(shape.gpus.values())


def _hardware(request: Request, partition: Partition, all_shapes: list[Shape]) -> Iterator[Obstacle]:
    """Check each need against the nodes that meet the earlier ones. A need that no node meets excludes none."""
    if not all_shapes:
        return
    place, shapes = f"partition {partition.name}", all_shapes

    def largest_node() -> str:
        return f"the largest node of {place}" if shapes == all_shapes else f"the largest suitable node of {place}"

    if request.constraint:
        if obstacle := _constraint(request.constraint, place, shapes):
            yield obstacle
        else:
            shapes = [shape for shape in shapes if constraints.satisfies(shape.features, request.constraint)]

    for gpu_type, number in request.gpus.items():
        resource = f"gres/gpu:{gpu_type}"
        most = max(_gpus(shape, gpu_type) for shape in shapes)
        total = sum(_gpus(shape, gpu_type) * shape.number for shape in shapes)
        if not most:
            yield _no_such_gpu(gpu_type, number, place, shapes)
        elif most < number:
            text = f"{amount(resource, number)} on a node is more than the {most} of {largest_node()}."
            more_nodes = _more_nodes_hint(number * request.nodes, gpu_type, most, shapes)
            yield Obstacle("gpus", text, _gpu_change(gpu_type, most), more_nodes=more_nodes)
        elif total < request.total_gpus.get(gpu_type, 0) and request.nodes == 1:
            text = f"{place} has {amount(resource, total)} in total, not {request.total_gpus[gpu_type]}."
            yield Obstacle("gpus", text)
        else:
            shapes = [shape for shape in shapes if _gpus(shape, gpu_type) >= number]

    for key, resource, need in (("cpus", "cpu", request.cpus), ("mem", "mem", request.mem)):
        most = max(getattr(shape, key) for shape in shapes)
        if most < need:
            text = f"{amount(resource, need)} on a node is more than the {amount(resource, most)} of {largest_node()}."
            yield Obstacle(key, text, Change(key, most))
        else:
            shapes = [shape for shape in shapes if getattr(shape, key) >= need]

    nodes = sum(shape.number for shape in shapes)
    cpus = sum(shape.cpus * shape.number for shape in shapes)
    if nodes < request.nodes:
        suitable = "" if shapes == all_shapes else " that can run this job"
        text = f"{place} has {amount('node', nodes)}{suitable}, not {request.nodes}."
        yield Obstacle("nodes", text, Change("nodes", nodes))
    elif cpus < request.total_cpus and request.cpus <= max(shape.cpus for shape in shapes):
        yield Obstacle("cpus", f"{place} has {amount('cpu', cpus)} in total, not {request.total_cpus:,}.")


def _gpu_change(gpu_type: str, number: int) -> Change:
    return Change("gpus", f"{gpu_type}:{number}" if gpu_type else number)


def _more_nodes_hint(total: int, gpu_type: str, per_node: int, shapes: Sequence[Shape]) -> str:
    """Suggest spreading the GPUs over several nodes, if they divide evenly and there are enough such nodes."""
    nodes, remainder = divmod(total, per_node)
    if remainder or nodes > sum(shape.number for shape in shapes if _gpus(shape, gpu_type) == per_node):
        return ""
    return f"To get all {total} GPUs, use --gpu {per_node} --nodes {nodes}"


def _constraint(constraint: str, place: str, shapes: Sequence[Shape]) -> Obstacle | None:
    known = sorted({feature for shape in shapes for feature in shape.features})
    unknown = [feature for feature in constraints.features_in(constraint) if feature not in known]
    # Any node satisfies a constraint with counts, such as `a100*2`, so its features are checked by name.
    counts_unknown_feature = "*" in constraint and unknown
    if not counts_unknown_feature and any(constraints.satisfies(shape.features, constraint) for shape in shapes):
        return None
    text = f"no node of {place} meets the constraint {constraint}. {choices(unknown[0] if unknown else '', known)}"
    return Obstacle("constraint", text, has_fix=True)


def _no_such_gpu(gpu_type: str, number: int, place: str, shapes: Sequence[Shape]) -> Obstacle:
    known = sorted({name for shape in shapes for name in shape.gpus})
    if not known:
        return Obstacle("gpus", f"{place} has no GPUs for this job.")
    if not any(known):
        text = f"the GPUs of {place} have no type in Slurm, so you cannot ask for a type."
        return Obstacle("gpus", text, Change("gpus", number))
    similar = [name for name in known if gpu_type.lower() in name.lower()]
    other = next(iter(similar), None) or did_you_mean(gpu_type, known) or known[-1]
    most = max(_gpus(shape, other) for shape in shapes)
    text = f"{place} has no {gpu_type} GPUs, only {listed(filter(None, known), 8)}."
    return Obstacle("gpus", text, Change("gpus", f"{other}:{min(number, most)}"))


def _partition_limits(request: Request, partition: Partition, cluster: Cluster) -> Iterator[Obstacle]:
    def is_lifted(qos_flag: str | None) -> bool | None:
        """Return whether the job's QOS has the flag that lifts a limit, or None if that cannot be read."""
        if not qos_flag:
            return False
        return cluster.may_lift(qos_flag, request.account, request.qos, partition)

    for resource, need, most, qos_flag in (
        ("time", request.time, partition.max_time, "PartitionTimeLimit"),
        ("node", request.nodes, partition.max_nodes, "PartitionMaxNodes"),
        ("cpu", request.cpus, partition.max_cpus, None),
        ("mem", request.mem, partition.max_mem or None, None),
    ):
        if most is None or not _is_over(resource, need, most) or is_lifted(qos_flag):
            continue
        scope = " on a node" if resource in ("cpu", "mem") else ""
        limit = f"the limit of {amount(resource, most)}{scope} in partition {partition.name}"
        key = _KEY_BY_RESOURCE[resource]
        kind = ObstacleKind.UNCERTAIN if is_lifted(qos_flag) is None else ObstacleKind.LIMIT
        yield Obstacle(key, f"{amount(resource, need or 0)} is over {limit}.", Change(key, most), kind)

    has_exact_nodes = "nodes" in request.options and "-" not in str(request.options["nodes"])
    if has_exact_nodes and request.nodes < partition.min_nodes and is_lifted("PartitionMinNodes") is False:
        text = f"partition {partition.name} is only for jobs of at least {partition.min_nodes} nodes."
        yield Obstacle("nodes", text, Change("nodes", partition.min_nodes), ObstacleKind.LIMIT)


def _is_over(resource: str, need: int | None, most: int) -> bool:
    if need is None:
        return False
    is_unlimited = resource == "time" and need == 0
    return is_unlimited or need > most


def _permissions(request: Request, partition: Partition, cluster: Cluster) -> Iterator[Obstacle]:
    if partition.state in ("INACTIVE", "DRAIN"):
        text = f"partition {partition.name} is in the state {partition.state}, and does not accept new jobs."
        yield Obstacle("partition", text)
    yield from _groups(partition)
    if not cluster.associations or not cluster.enforces("associations"):
        return
    association = cluster.association(request.account, partition)
    yield from _account(request, partition, cluster, association)
    if association is not None:
        yield from _qos(request, partition, cluster, association)


def _account(
    request: Request, partition: Partition, cluster: Cluster, association: Record | None
) -> Iterator[Obstacle]:
    accounts = [row["Account"] for row in cluster.associations]
    parents = {account: [row["Account"] for row in cluster.account_and_parents(account)] for account in accounts}
    usable = [account for account in parents if partition.allows("Accounts", account, parents[account])]
    change = _closest_choice("account", request.account, usable)
    if association is not None:
        account = association["Account"]
        if account not in usable:
            knows_all_parents = "root" in parents[account]
            kind = ObstacleKind.POLICY if knows_all_parents else ObstacleKind.UNCERTAIN
            yield Obstacle("account", f"partition {partition.name} is closed to account {account}.", change, kind)
    elif not request.account:
        yield Obstacle("account", "you cannot use your default account here.")
    elif request.account.lower() in accounts:
        yield Obstacle("account", f"you cannot use account {request.account} here.")
    else:
        yield Obstacle("account", f"you have no account {request.account}, only {listed(accounts, 8)}.", change)


def _qos(request: Request, partition: Partition, cluster: Cluster, association: Record) -> Iterator[Obstacle]:
    allowed = names(association.get("QOS"))
    change = _closest_choice("qos", request.qos, [name for name in allowed if partition.allows("Qos", name)])
    qos = cluster.qos(request.account, request.qos, partition)
    if request.qos and request.qos.lower() not in allowed and (cluster.enforces("qos") or not qos):
        text = f"account {association['Account']} has no QOS {request.qos}, only {listed(allowed, 8)}."
        yield Obstacle("qos", text, change)
    elif qos and not partition.allows("Qos", qos["Name"]):
        text = f"partition {partition.name} is closed to QOS {qos['Name']}."
        yield Obstacle("qos", text, change, ObstacleKind.POLICY)


def _closest_choice(key: str, requested: str | None, usable: list[str]) -> Change | None:
    if not usable:
        return None
    return Change(key, did_you_mean(requested or "", usable) or usable[0])


def _groups(partition: Partition) -> Iterator[Obstacle]:
    """Slurm 22.05 refuses the job of a user who is in none of the partition's groups, but 24.11 queues it."""
    groups = names(partition.record.get("AllowGroups", "ALL"))
    if "ALL" in groups or os.getuid() == 0:
        return
    user_gids = {os.getgid(), *os.getgroups()}
    with suppress(KeyError):  # Slurm reads the group database, which also has the groups joined since this login.
        user = pwd.getpwuid(os.getuid())
        user_gids.update(os.getgrouplist(user.pw_name, user.pw_gid))
    allowed_gids = []
    for group in groups:
        with suppress(KeyError):
            allowed_gids.append(grp.getgrnam(group).gr_gid)
    if user_gids.isdisjoint(allowed_gids):
        # The controller may know a group that this machine does not.
        kind = ObstacleKind.LIMIT if len(allowed_gids) == len(groups) else ObstacleKind.REFUSED
        text = f"partition {partition.name} is only for the groups {partition.record['AllowGroups']}."
        yield Obstacle("partition", text, kind=kind)


def _accounting_limits(request: Request, limits: Sequence[Limit]) -> Iterator[Obstacle]:
    """Check the request against the limits of its QOS and its accounts."""
    for limit in limits:
        key = _KEY_BY_RESOURCE.get(limit.resource.partition(":")[0], "account")
        need = _amount_limited_by(limit, request)
        if limit.column == "MinTRES":
            # Only the number of GPUs is known exactly, because Slurm may round CPUs and memory up.
            is_exact = limit.resource == "gres/gpu" and not request.options.keys() & {"exclusive", "ntasks"}
            if is_exact and (need or 0) < limit.amount:
                yield Obstacle(key, f"{describe_limit(limit)}.", Change(key, limit.amount), ObstacleKind.POLICY)
        elif limit.column == "MaxTRESMins":
            if need and request.time and need * request.time > limit.amount * 60:
                change = Change("time", limit.amount // need * 60) if limit.amount >= need else None
                yield Obstacle("time", f"{describe_limit(limit)}.", change, ObstacleKind.POLICY)
        elif not limit.column.endswith("Mins") and _is_over(limit.resource, need, limit.amount):
            text = f"{describe_limit(limit)}, and this job asks for {amount(limit.resource, need or 0)}."
            yield Obstacle(key, text, _change_within(limit, key, request), ObstacleKind.POLICY)


def _amount_limited_by(limit: Limit, request: Request) -> int | None:
    if limit.column == "MaxWall":
        return request.time
    if limit.column == "MaxTRESPerNode":
        return request.per_node().get(limit.resource)
    if limit.resource == "jobs":
        return 1
    return request.totals().get(limit.resource)


def _change_within(limit: Limit, key: str, request: Request) -> Change | None:
    """The experiment's keys give amounts for one node, but most limits apply to the whole job."""
    if key in ("time", "nodes") or limit.column == "MaxTRESPerNode":
        most = limit.amount
    else:
        most = limit.amount // request.nodes
    if not most or key == "account":
        return None
    if key == "gpus":
        return _gpu_change(next(iter(request.gpus), ""), most)
    return Change(key, most)
