"""The `SBATCH_*` variables of the user's shell. They fill in the options that a request leaves open."""

import os

from hpckit.slurm.request import Options
from hpckit.spec.sbatch_options import CLASHES

_OPTIONS = {
    "SBATCH_ACCOUNT": "account",
    "SBATCH_PARTITION": "partition",
    "SBATCH_QOS": "qos",
    "SBATCH_CONSTRAINT": "constraint",
    "SBATCH_RESERVATION": "reservation",
    "SBATCH_TIMELIMIT": "time",
    "SBATCH_MEM_PER_NODE": "mem",
    "SBATCH_MEM_PER_CPU": "mem-per-cpu",
    "SBATCH_MEM_PER_GPU": "mem-per-gpu",
    "SBATCH_CPUS_PER_GPU": "cpus-per-gpu",
    "SBATCH_GRES": "gres",
    "SBATCH_GPUS": "gpus",
    "SBATCH_GPUS_PER_NODE": "gpus-per-node",
    "SBATCH_GPUS_PER_TASK": "gpus-per-task",
    "SBATCH_WCKEY": "wckey",
}
# The options of a group say the same in other words.
_GROUPS = (("mem", *CLASHES["mem"]), ("cpus-per-task", "cpus-per-gpu"), CLASHES["gpus"])


def read_variables(given: Options) -> tuple[dict[str, tuple[str, str]], list[str]]:
    """Return the option and the value of each variable that fills a gap, and the variables that are ignored."""
    filled: dict[str, tuple[str, str]] = {}
    ignored, taken = [], set(given)
    for name, value in sorted(os.environ.items()):
        if not value or not (name.startswith("SBATCH_") or name == "SLURM_HINT"):
            continue
        option = _OPTIONS.get(name)
        group = next((group for group in _GROUPS if option in group), (option,))
        if option and taken.isdisjoint(group):
            filled[name] = option, value
            taken.add(option)
        elif given.get(option or "") != value:
            ignored.append(name)
    return filled, ignored
