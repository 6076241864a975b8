"""The least that a job needs, worked out from its sbatch options."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from hpckit.slurm.gres import Gpus, count_gpus
from hpckit.slurm.records import megabytes, names, number
from hpckit.spec.problems import BadValue
from hpckit.spec.units import parse_duration

Options = Mapping[str, str | bool]  # by long name; True is a bare flag


class Request(NamedTuple):
    """Lower bounds: a value that cannot be read asks for nothing, and is left for Slurm to judge."""

    options: Options
    partitions: tuple[str, ...]
    account: str | None
    qos: str | None
    constraint: str | None
    time: int | None  # seconds; 0 is no limit
    nodes: int
    cpus: int  # on one node
    mem: int  # megabytes on one node
    gpus: Gpus  # on one node
    total_cpus: int
    total_gpus: Gpus

    def totals(self) -> dict[str, int]:
        """The whole job, by Slurm's names for resources."""
        return {"node": self.nodes, "cpu": self.total_cpus, "mem": self.mem * self.nodes} | _gpu_tres(self.total_gpus)

    def per_node(self) -> dict[str, int]:
        return {"cpu": self.cpus, "mem": self.mem} | _gpu_tres(self.gpus)


def read_request(options: Options) -> Request:
    text = {name: value for name, value in options.items() if isinstance(value, str)}
    count = {name: number(value) or 0 for name, value in text.items()}
    sizes = [int(size) for size in re.findall(r"[0-9]{1,7}", text.get("nodes", "").partition(":")[0]) if int(size)]
    nodes, most_nodes = min(sizes, default=1), max(sizes, default=None)

    def busiest(total: int) -> int:
        """What some node must hold of a total. With no bound on the nodes, it can be spread thin."""
        return math.ceil(total / most_nodes) if most_nodes else min(total, 1)

    # Beside --ntasks, --ntasks-per-node is only an upper bound.
    tasks = busiest(count["ntasks"]) if count.get("ntasks") else count.get("ntasks-per-node") or 1
    total_tasks = count.get("ntasks") or tasks * nodes
    gpus = dict(count_gpus(text.get("gres", ""))) or _gpus(text.get("gpus-per-node"))
    total_gpus = {kind: n * nodes for kind, n in gpus.items()}
    if per_task := _gpus(text.get("gpus-per-task")):
        gpus, total_gpus = ({kind: n * factor for kind, n in per_task.items()} for factor in (tasks, total_tasks))
    if whole := _gpus(text.get("gpus")):
        gpus, total_gpus = gpus or {kind: busiest(n) for kind, n in whole.items()}, whole
    per_task_cpus, per_gpu = count.get("cpus-per-task") or 1, count.get("cpus-per-gpu", 0)
    cpus = max(tasks * per_task_cpus, per_gpu * sum(gpus.values()), count.get("mincpus", 0))
    shares = {"mem": 1, "mem-per-cpu": cpus, "mem-per-gpu": sum(gpus.values())}
    time = None
    with suppress(KeyError, BadValue):
        time = parse_duration(text.get("time-min") or text["time"])
    return Request(
        options=options,
        partitions=names(text.get("partition")),
        account=text.get("account"),
        qos=text.get("qos"),
        constraint=text.get("constraint"),
        time=time,
        nodes=nodes,
        cpus=cpus,
        mem=max((megabytes(text.get(name)) or 0) * factor for name, factor in shares.items()),
        gpus=gpus,
        total_cpus=max(total_tasks * per_task_cpus, per_gpu * sum(total_gpus.values())),
        total_gpus=total_gpus,
    )


def _gpus(text: str | None) -> dict[str, int]:
    """From `2` or `a100:2,v100:1`."""
    return dict(count_gpus(",".join(f"gpu:{part}" for part in names(text))))


def _gpu_tres(gpus: Gpus) -> dict[str, int]:
    return {"gres/gpu": sum(gpus.values())} | {f"gres/gpu:{kind}": n for kind, n in gpus.items() if kind}
