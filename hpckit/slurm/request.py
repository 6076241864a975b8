"""Works out the least that a job needs from its sbatch options."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from hpckit.slurm.gres import Gpus, count_gpus
from hpckit.slurm.records import megabytes, names, number
from hpckit.spec.problems import BadValue
from hpckit.spec.units import parse_duration

Options = Mapping[str, str | bool]  # by long name, with True for a flag that has no value


class Request(NamedTuple):
    """What a job needs at least. A value that hpckit cannot parse is ignored here, and left for Slurm to check."""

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
    total_mem: int

    def totals(self) -> dict[str, int]:
        """Return the amounts for the whole job, by Slurm's names for resources."""
        return {"node": self.nodes, "cpu": self.total_cpus, "mem": self.total_mem} | _gpu_tres(self.total_gpus)

    @property
    def leaves_nodes_open(self) -> bool:
        """Whether Slurm may spread the job over more nodes, as it does when no single node has room."""
        if "nodes" in self.options:
            return len(set(re.findall(r"[0-9]+", str(self.options["nodes"])))) > 1
        if "ntasks" in self.options and "ntasks-per-node" not in self.options:
            return (number(str(self.options["ntasks"])) or 1) > self.nodes
        return "gpus" in self.options and sum(self.total_gpus.values()) > 1

    def per_node(self) -> dict[str, int]:
        return {"cpu": self.cpus, "mem": self.mem} | _gpu_tres(self.gpus)


def read_request(options: Options) -> Request:
    text = {name: value for name, value in options.items() if isinstance(value, str)}
    count = {name: number(value) or 0 for name, value in text.items()}
    node_counts = [int(n) for n in re.findall(r"[0-9]{1,7}", text.get("nodes", "").partition(":")[0]) if int(n)]
    nodes, max_nodes = min(node_counts, default=1), max(node_counts, default=None)

    def on_busiest_node(total: int) -> int:
        """Return how much of a total some node must hold. With no limit on the nodes, each may hold only one."""
        return math.ceil(total / max_nodes) if max_nodes else min(total, 1)

    if count.get("ntasks"):  # --ntasks-per-node is then only an upper bound.
        total_tasks = count["ntasks"]
        tasks = on_busiest_node(total_tasks)
        if most := count.get("ntasks-per-node"):
            nodes = max(nodes, math.ceil(total_tasks / most))
            tasks = math.ceil(total_tasks / max(nodes, max_nodes or 0))
        nodes = min(nodes, total_tasks)  # sbatch lowers it too.
    else:
        tasks = count.get("ntasks-per-node") or 1
        total_tasks = tasks * nodes

    gpus = dict(count_gpus(text.get("gres", ""))) or _gpus(text.get("gpus-per-node"))
    total_gpus = _times(gpus, nodes)
    if gpus_per_task := _gpus(text.get("gpus-per-task")):
        gpus, total_gpus = _times(gpus_per_task, tasks), _times(gpus_per_task, total_tasks)
    if gpus_per_job := _gpus(text.get("gpus")):
        total_gpus = gpus_per_job
        gpus = gpus or {gpu_type: on_busiest_node(n) for gpu_type, n in gpus_per_job.items()}

    cpus_per_task, cpus_per_gpu = count.get("cpus-per-task") or 1, count.get("cpus-per-gpu", 0)
    cpus = max(tasks * cpus_per_task, cpus_per_gpu * sum(gpus.values()), count.get("mincpus", 0))
    total_cpus = max(total_tasks * cpus_per_task, cpus_per_gpu * sum(total_gpus.values()))

    def memory(nodes: int, cpus: int, gpus: Gpus) -> int:
        factors = {"mem": nodes, "mem-per-cpu": cpus, "mem-per-gpu": sum(gpus.values())}
        return max((megabytes(text.get(name)) or 0) * factor for name, factor in factors.items())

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
        mem=memory(1, cpus, gpus),
        gpus=gpus,
        total_cpus=total_cpus,
        total_gpus=total_gpus,
        total_mem=memory(nodes, total_cpus, total_gpus),
    )


def _gpus(text: str | None) -> dict[str, int]:
    """Parse `2` or `a100:2,v100:1`."""
    return dict(count_gpus(",".join(f"gpu:{part}" for part in names(text))))


def _times(gpus: Gpus, factor: int) -> dict[str, int]:
    return {gpu_type: n * factor for gpu_type, n in gpus.items()}


def _gpu_tres(gpus: Gpus) -> dict[str, int]:
    return {"gres/gpu": sum(gpus.values())} | {f"gres/gpu:{name}": n for name, n in gpus.items() if name}
