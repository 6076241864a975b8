"""Turns the parameters of an Executor, which may have submitit's names, into the settings of an experiment."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from hpckit.errors import InputError

_OWN = ("name", "partition", "gpus", "cpus", "mem", "time", "nodes", "parallel", "account", "qos", "constraint")
# submitit's names, each with hpckit's key and the unit that its value is in.
_RENAMED = {
    "timeout_min": ("time", "m"),
    "mem_gb": ("mem", "G"),
    "gpus_per_node": ("gpus", ""),
    "num_gpus": ("gpus", ""),
    "job_name": ("name", ""),
    "array_parallelism": ("parallel", ""),
}
_SBATCH_OPTIONS = (
    *("comment", "cpus_per_gpu", "dependency", "exclude", "exclusive", "gres"),
    *("mail_type", "mail_user", "mem_per_cpu", "mem_per_gpu", "nodelist", "wckey"),
)
_COUNTS = ("tasks_per_node", "ntasks_per_node", "cpus_per_task", "signal_delay_s", "max_num_timeout")
_OTHERS = ("additional_parameters", "gpus_per_task", "python", "setup", "stderr_to_stdout", "use_srun")
NAMES = (*_OWN, *_RENAMED, *_SBATCH_OPTIONS, *_COUNTS, *_OTHERS)
# These options of sbatch count for the whole job, and hpckit counts for each node.
_TOTALS = {"ntasks": "tasks_per_node", "ntasks_per_gpu": "tasks_per_node", "gpus": "gpus_per_node"}


class Settings(NamedTuple):
    keys: dict[str, str]  # as flags would set them
    parallel: int | None
    tasks: int | None  # on each node
    setup: list[str]
    warn_before: int | None  # seconds
    restarts: int | None
    python: str | None


def checked(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parameters without submitit's prefix. Each of `additional_parameters` becomes one of them."""
    found: dict[str, Any] = {}
    for typed, value in parameters.items():
        name = typed.removeprefix("slurm_")
        if name in ("srun_args", "teardown") and not value:
            continue
        if name not in NAMES:
            raise InputError(f"hpckit does not support the parameter {typed}. Remove it, or use: {', '.join(NAMES)}.")
        if name == "additional_parameters":
            found |= _sbatch_options(typed, value or {})
            continue
        lowest = 0 if name == "max_num_timeout" else 1
        is_count = name in (*_COUNTS, "parallel", "array_parallelism", "nodes")
        if is_count and value is not None and not (str(value).isdecimal() and int(value) >= lowest):
            raise InputError(f"{typed} is {value}. Make it a whole number of {lowest} or more.")
        found[name] = int(value) if is_count and value is not None else value
    return found


def _sbatch_options(typed: str, options: object) -> dict[str, Any]:
    if not isinstance(options, Mapping):
        raise InputError(f"{typed} must be a dict of sbatch's options, such as {{'nice': 5}}.")
    found: dict[str, Any] = {}
    for option, value in options.items():
        name = str(option).replace("-", "_")
        if name in _TOTALS:
            raise InputError(f"hpckit does not support {option} in {typed}. Use {_TOTALS[name]}.")
        found |= checked({name: value}) if name in NAMES else {f"sbatch.{name}": value}
    return found


def to_settings(given: Mapping[str, Any]) -> Settings:
    """If two parameters say the same, the later one counts."""
    keys: dict[str, str] = {}
    tasks = given.get("ntasks_per_node") or given.get("tasks_per_node") or 0
    if tasks > 1 and given.get("gpus_per_task"):
        raise InputError("hpckit does not bind a GPU to each task, so it refuses gpus_per_task. Use gpus_per_node.")
    if tasks > 1 and given.get("use_srun") is False:
        raise InputError("hpckit starts several tasks with srun, so it refuses use_srun=False. Remove it.")
    for name, value in given.items():
        key, unit = _RENAMED.get(name, (name, ""))
        if name == "mem" and str(value).isdecimal():
            keys["mem"] = f"{value}M"  # as for sbatch
        elif key in _OWN:
            keys[key] = f"{value}{unit}"
        elif name == "cpus_per_task":
            keys["cpus"] = str(value * max(tasks, 1))
        elif name == "gpus_per_task":
            keys["gpus"] = str(value)
        elif name == "gres" and (gpus := re.fullmatch(r"gpu:((?:[\w.-]+:)?[0-9]+)", str(value))):
            keys["gpus"] = gpus[1]
        elif name in _SBATCH_OPTIONS or name.startswith("sbatch."):
            keys[f"sbatch.{name.removeprefix('sbatch.').replace('_', '-')}"] = str(value)
    parallel, setup = keys.pop("parallel", None), given.get("setup") or []
    return Settings(
        keys,
        int(parallel) if parallel else None,
        tasks or None,
        [setup] if isinstance(setup, str) else list(map(str, setup)),
        given.get("signal_delay_s"),
        given.get("max_num_timeout"),
        given.get("python"),
    )
