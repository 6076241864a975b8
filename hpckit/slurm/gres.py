"""GPUs in Slurm's strings of generic resources, such as `gpu:a100:4(S:0-1),shard:a100:400`."""

import functools
import re
from collections.abc import Iterator, Mapping

from hpckit.slurm.records import number

UNTYPED = ""

Gpus = Mapping[str, int]  # by type


@functools.cache  # thousands of nodes share a few dozen strings
def count_gpus(text: str) -> Gpus:
    """A MIG slice is a GPU with a type of its own. Shards and MPS shares add none."""
    gpus: dict[str, int] = {}
    for name, kind, count, _ in _entries(text):
        if name == "gpu" and count:
            gpus[kind] = gpus.get(kind, 0) + count
    return gpus


@functools.cache
def count_used(configured: str, used: str) -> Mapping[str, int | None]:
    """By configured type: the GPUs that cannot be given out whole, or None where the text does not tell."""
    have = count_gpus(configured)
    busy: dict[str, int | None] = {}
    unattributed = False
    for name, kind, count, detail in _entries(used):
        if name not in ("gpu", "shard", "mps"):
            continue
        taken: int | None = count
        if name != "gpu" and count:
            # One share blocks a whole GPU. Before 23.11, Slurm does not say how many GPUs the shares are on.
            shares = re.findall(r"(\d+)/\d+", detail)
            taken = sum(share != "0" for share in shares) if shares else None
        if kind not in have and len(have) == 1:
            kind = next(iter(have))
        if kind in have:
            if name == "gpu" or taken != 0:
                so_far = busy.get(kind, 0)
                busy[kind] = None if taken is None or so_far is None else so_far + taken
        elif taken == 0 and name == "gpu" and kind == UNTYPED:
            busy = dict.fromkeys(have, 0) | busy
        elif taken != 0:
            unattributed = True
    return {kind: None if unattributed else busy.get(kind) for kind in have}


def _entries(text: str) -> Iterator[tuple[str, str, int, str]]:
    """Name, type, count and what follows in brackets. Commas occur inside brackets too."""
    for entry, detail in re.findall(r"([^,()]+)(?:\(([^)]*)\))?", text.replace("(null)", "")):
        name, *rest = (
            part for part in re.sub(r"^gres[:/]", "", entry).replace("=", ":").split(":") if part != "no_consume"
        )
        count = number(rest[-1]) if rest else None
        kinds = rest[:-1] if count is not None else rest
        yield name, kinds[0] if kinds else UNTYPED, 1 if count is None else count, detail
