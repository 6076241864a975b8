"""Finds the node on which a failure began."""

import re
from contextlib import suppress

from hpckit.explain.failure import Failure
from hpckit.slurm.commands import SlurmError, call
from hpckit.spec.experiment import Experiment


def node_of_failure(failure: Failure, nodelist: str | None, experiment: Experiment | None) -> str | None:
    """Return None if the job had several nodes, and the log does not show which one it was."""
    if not nodelist or not re.search(r"[,\[]", nodelist):
        return nodelist
    with suppress(SlurmError):
        nodes = call("scontrol", "show", "hostnames", nodelist).split()
        if failure.rank and experiment and experiment.launcher:
            return nodes[min(int(failure.rank) // experiment.ranks_per_node, len(nodes) - 1)]
        return next((node for node in nodes if failure.host and node == failure.host.partition(".")[0]), None)
    return None
