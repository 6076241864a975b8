"""Turns the parameters of an Executor, which may have submitit's names, into the settings of an experiment."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from hpckit.errors import InputError

_OWN = ("name", "partition", "gpus", "cpus", "mem", "time", "nodes", "parallel", "account", "qos", "constraint")
# submitit's names, each with hpckit's key and the unit that its value is in.
_RENAMED = {
    "timeout_min": ("time", "m"),
    "slurm_time": ("time", ""),
    "mem_gb": ("mem", "G"),
    "gpus_per_node": ("gpus", ""),
    "num_gpus": ("gpus", ""),
    "job_name": ("name", ""),
    "array_parallelism": ("parallel", ""),
}
_SBATCH_OPTIONS = "comment cpus_per_gpu dependency exclude exclusive gres mail_type mail_user mem_per_cpu mem_per_gpu"
_SBATCH_OPTIONS += " nodelist wckey"
_FOR_TASKS = ("tasks_per_node", "ntasks_per_node", "cpus_per_task", "gpus_per_task")
_OTHERS = ("additional_parameters", "setup", "signal_delay_s", "max_num_timeout", "python")
_WITHOUT_EFFECT = ("stderr_to_stdout", "use_srun")  # A run has one log, and srun starts several tasks in any case.
NAMES = (*_OWN, *_RENAMED, *_SBATCH_OPTIONS.split(), *_FOR_TASKS, *_OTHERS, *_WITHOUT_EFFECT)


class Settings(NamedTuple):
    keys: dict[str, str]  # as flags would set them
    parallel: int | None
    tasks: int | None  # on each node
    setup: list[str]
    warn_before: int | None  # seconds
    restarts: int | None
    python: str | None


def checked_name(typed: str, value: Any) -> str | None:
    """Return the parameter's name without submitit's prefix, or None if its value asks for nothing."""
    name = typed if typed in NAMES else typed.removeprefix("slurm_")
    if name not in NAMES:
        if name in ("srun_args", "teardown") and not value:
            return None
        raise InputError(f"hpckit does not support the parameter {typed}. Remove it, or use: {', '.join(NAMES)}.")
    is_count = name in ("parallel", "array_parallelism", *_FOR_TASKS[:3])
    if is_count and value is not None and not (str(value).isdecimal() and int(value)):
        raise InputError(f"{typed} is {value}. Make it a whole number of 1 or more.")
    return name


def to_settings(parameters: Mapping[str, Any]) -> Settings:
    """If two parameters say the same, the later one counts."""
    given, keys = dict(parameters), dict[str, str]()
    for option, value in (given.pop("additional_parameters", None) or {}).items():
        name = "slurm_time" if option == "time" else option.replace("-", "_")
        given[name if name in NAMES else f"sbatch.{option}"] = value
    tasks = int(given.get("ntasks_per_node") or given.get("tasks_per_node") or 0)
    for name, value in given.items():
        key, unit = _RENAMED.get(name, (name, ""))
        if key in _OWN:
            keys[key] = f"{value}{unit}"
        elif name == "cpus_per_task":
            keys["cpus"] = str(int(value) * max(tasks, 1))
        elif name == "gpus_per_task" and tasks > 1:
            raise InputError("hpckit does not bind a GPU to each task, so it refuses gpus_per_task. Use gpus_per_node.")
        elif name == "gpus_per_task":
            keys["gpus"] = str(value)
        elif name == "gres" and (gpus := re.fullmatch(r"gpu:((?:[\w.-]+:)?[0-9]+)", str(value))):
            keys["gpus"] = gpus[1]
        elif name in _SBATCH_OPTIONS.split() or name.startswith("sbatch."):
            keys[f"sbatch.{name.removeprefix('sbatch.').replace('_', '-')}"] = str(value)
    if keys.get("mem", "").isdecimal() and "mem" in given:  # For sbatch, a bare number is megabytes.
        keys["mem"] += "M"
    parallel = keys.pop("parallel", None)
    return Settings(
        keys,
        int(parallel) if parallel else None,
        tasks or None,
        list(given.get("setup") or ()),
        given.get("signal_delay_s"),
        given.get("max_num_timeout"),
        given.get("python"),
    )
