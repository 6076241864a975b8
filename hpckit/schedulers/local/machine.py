"""This machine, described as a Slurm node."""

import os
from pathlib import Path

import psutil

from hpckit.runs.run import this_host
from hpckit.schedulers.local.board import Board
from hpckit.schedulers.local.gpus import gpu_pool
from hpckit.slurm.gres import UNTYPED
from hpckit.slurm.nodes import Node
from hpckit.spec.experiment import LOCAL


def this_machine(storage: Path) -> tuple[list[Node], int]:
    """The node, and how many jobs wait for its GPUs. CPUs are not handed out, so all count as free."""
    board, pool, memory, cpus = Board(storage, this_host()), gpu_pool(), psutil.virtual_memory(), os.cpu_count() or 1
    node = Node(
        name=this_host(),
        host=this_host(),
        state="IDLE",
        partitions=(LOCAL,),
        features=(),
        cpus=cpus,
        cpus_free=cpus,
        mem=memory.total // 1024**2,
        mem_free=memory.available // 1024**2,
        gpus={UNTYPED: len(pool)} if pool else {},
        gpus_used={UNTYPED: sum(map(board.is_taken, pool))},
    )
    return [node], sum(board.is_alive(ticket.stem) for ticket in board.folder.glob("*.turn"))
