"""Formats amounts, limits and suggested settings for messages."""

import shlex
import time
from collections.abc import Collection
from typing import NamedTuple

from hpckit.script.directives import slurm_memory, slurm_time
from hpckit.slurm.limits import Limit
from hpckit.spec.problems import did_you_mean
from hpckit.spec.units import describe_bytes, describe_duration, listed, plural

_FLAGS = {"time": "--time", "gpus": "--gpu", "cpus": "--cpus", "mem": "--mem", "nodes": "--nodes", "partition": "-p"}
_SCOPE_BY_COLUMN_SUFFIX = {"PerNode": "on a node", "PU": "for each user", "PA": "for each account"}
_NOUNS = {"cpu": "CPU", "gres/gpu": "GPU", "jobs": "job", "node": "node"}


class Change(NamedTuple):
    """A suggested value for one key of the experiment. A time is in seconds, and memory is in megabytes."""

    key: str
    value: int | str

    @property
    def text(self) -> str:
        """The value as a user would type it."""
        if self.key == "time":
            return _short_duration(int(self.value))
        if self.key == "mem":
            return slurm_memory(int(self.value))
        return str(self.value)

    @property
    def has_flag(self) -> bool:
        return self.key in _FLAGS or self.key.startswith("sbatch.")

    def as_flag(self) -> str:
        return shlex.join(flag_words(self.key, self.text))

    def as_key(self) -> str:
        return f"{self.key}: {self.text}"

    def as_sbatch_option(self) -> str:
        if self.key == "gpus":
            return f"--gres=gpu:{self.value}"
        if self.key == "cpus":
            return f"--cpus-per-task={self.value}"
        if self.key == "time":
            return f"--time={slurm_time(int(self.value))}"
        return f"--{self.key.removeprefix('sbatch.')}={self.text}"


def _short_duration(seconds: int) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds % size == 0:
            return f"{seconds // size}{unit}"
    return f"{seconds}s"


def flag_words(key: str, text: str) -> list[str]:
    """Return the flag that sets a key, and its argument."""
    if key.startswith("sbatch."):
        return ["--sbatch", f"{key.removeprefix('sbatch.')}={text}"]
    return [_FLAGS.get(key, f"--{key.replace('_', '-')}"), text]


def amount(resource: str, number: int) -> str:
    """Return text such as "4 GPUs". `resource` is one of Slurm's TRES, or "time" or "jobs"."""
    if resource == "time":
        return describe_duration(number) if number else "unlimited time"
    if resource == "mem":
        return describe_bytes(number * 1024**2)
    if resource.startswith("gres/gpu:"):
        gpu_type = resource.removeprefix("gres/gpu:")
        return plural(number, f"{gpu_type} GPU".lstrip())
    return plural(number, _NOUNS.get(resource, f"{resource} unit"))


def describe_limit(limit: Limit) -> str:
    """Return text such as "QOS normal allows 4 GPUs for each user"."""
    verb = "needs at least" if limit.column == "MinTRES" else "allows"
    if limit.column.endswith("Mins"):
        size = f"{limit.amount:,} {limit.resource.removeprefix('gres/')}-minutes"
    else:
        size = amount(limit.resource, limit.amount)
    return f"{limit.owner} {verb} {size} {_scope(limit)}"


def _scope(limit: Limit) -> str:
    for suffix, scope in _SCOPE_BY_COLUMN_SUFFIX.items():
        if limit.column.endswith(suffix):
            return scope
    if limit.column.startswith("Grp"):
        return "in total"
    return "at a time" if limit.resource == "jobs" else "in a job"


def describe_time(timestamp: int | None) -> str:
    return time.strftime("%a %d %b %H:%M", time.localtime(timestamp))


def choices(word: str, known: Collection[str]) -> str:
    """Return the sentences that suggest the closest known word, and list the others."""
    text = f"The choices are {listed(known, 8)}." if known else "There are none to choose from."
    guess = did_you_mean(word, known)
    return f"Did you mean {guess}? {text}" if guess else text
