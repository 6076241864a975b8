"""The keys for long and distributed training: `launcher`, `procs`, `requeue`, `warn` and `recover`."""

import re
from typing import NamedTuple

from hpckit.spec import units, values
from hpckit.spec.problems import BadValue, did_you_mean, shown
from hpckit.spec.yamltree import Node

LAUNCHERS = ("torchrun", "deepspeed", "srun")
SIGNALS = ("USR1", "USR2", "TERM", "INT", "HUP", "URG", "XCPU", "ALRM")
MAX_PROCS = 1024
MAX_RETRIES = 100
LONGEST_WARNING = 65535  # seconds; Slurm's limit
_ON = ("true", "yes", "on")


class Notice(NamedTuple):
    """The warning that a program gets before its job ends."""

    before: int  # seconds
    signal: str | None  # such as USR1

    def as_typed(self) -> dict[str, str | None] | bool:
        return {"before": f"{self.before}s", "signal": self.signal} if self.before else False


class Recover(NamedTuple):
    hang: int | None = None  # seconds without progress. With None, the run's own rhythm decides.
    retries: int = 3

    def as_typed(self) -> dict[str, str | int | None]:
        return {"hang": self.hang and f"{self.hang}s", "retries": self.retries}


DEFAULT_WARNING = Notice(120, None)
NO_WARNING = Notice(0, None)  # With `requeue`, the program is ended at the time limit.


def launcher(node: Node) -> str | None:
    name = values.line(node).lower()
    if name in values.OFF:
        return None
    if name not in LAUNCHERS:
        guess = did_you_mean(name, LAUNCHERS)
        fix = f"Did you mean {guess}?" if guess else f"Write one of {', '.join(LAUNCHERS)}, with no options."
        raise BadValue(f"{shown(name)} is not a launcher. {fix}")
    return name


def procs(node: Node) -> int:
    count = values.count(node)
    if count > MAX_PROCS:
        raise BadValue(f"{count} is over the limit of {MAX_PROCS} processes. `procs` is the number on each node.")
    return count


def requeue(node: Node) -> int | None:
    text = values.line(node)
    if text.lower() in (*values.OFF, "0"):
        return None
    if not re.fullmatch(r"\+?[0-9]{1,6}(\.0+)?", text):
        raise BadValue(f"{shown(text)} is not a number of restarts. Give the maximum, as in `requeue: 10`.")
    return int(float(text)) or None


def warn(node: Node) -> Notice:
    if isinstance(node.value, str) and node.value.lower() in (*_ON, *values.OFF):
        return DEFAULT_WARNING if node.value.lower() in _ON else NO_WARNING
    if not isinstance(node.value, dict):
        raise BadValue("write it like `warn: {before: 5m, signal: USR1}`. Either key may be left out.")
    for key in node.value.keys() - Notice._fields:
        guess = did_you_mean(key, Notice._fields)
        fix = f"Did you mean `{guess}`?" if guess and ":" not in key else "Write it like {before: 5m, signal: USR1}."
        raise BadValue(f"unknown key {shown(key)} under `warn`. {fix}")
    given = {key: values.line(entry) for key, entry in node.value.items() if not entry.is_null}
    return Notice(
        _before(given["before"]) if "before" in given else DEFAULT_WARNING.before,
        _signal(given["signal"]) if "signal" in given else None,
    )


def recover(node: Node) -> Recover | None:
    if isinstance(node.value, str) and node.value.lower() in (*_ON, *values.OFF):
        return Recover() if node.value.lower() in _ON else None
    if not isinstance(node.value, dict):
        raise BadValue("write `recover: true`, or settings such as `recover: {hang: 30m, retries: 3}`.")
    given = values.entries(node, Recover._fields, "recover")
    retries = values.count(given["retries"]) if "retries" in given else Recover().retries
    if retries > MAX_RETRIES:
        raise BadValue(f"{retries} is over the limit of {MAX_RETRIES} retries.")
    return Recover(_hang(values.line(given["hang"])) if "hang" in given else None, retries)


def _hang(text: str) -> int:
    if text.isdecimal() and text.strip("0"):
        raise BadValue(f"a bare {text} could be seconds or minutes. Write `hang: {text}s` or `hang: {text}m`.")
    if not (seconds := units.parse_duration(text)):
        raise BadValue("`hang` is how long the program may show no progress. Write it like `hang: 30m`.")
    return seconds


def _before(text: str) -> int:
    if text.isdecimal() and text.strip("0"):  # sbatch reads seconds for --signal, but minutes for --time.
        raise BadValue(f"a bare {text} could be seconds or minutes. Write `before: {text}s` or `before: {text}m`.")
    seconds = units.parse_duration(text)
    if not 0 < seconds <= LONGEST_WARNING:
        raise BadValue("the warning must come from 1 second to 18 hours before the limit. Write it like `before: 5m`.")
    return seconds


def _signal(text: str) -> str | None:
    name = text.upper().removeprefix("SIG")
    if name not in SIGNALS and text.lower() not in values.OFF:
        raise BadValue(f"{shown(text)} is not a signal that `warn` can send. Write one of {', '.join(SIGNALS)}.")
    return name if name in SIGNALS else None
