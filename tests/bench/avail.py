"""How `hpckit avail` scales. A stand-in for `scontrol show node` prints a generated listing; all else is real."""

import os
import random
import shutil
import subprocess
import tempfile
from pathlib import Path

from timing import HPCKIT, report, take_turns

TARGET = 3  # 5,000 nodes over 3


def listing(count):
    """Copies of a real node's line, with other names, loads and states."""
    real = subprocess.run(["scontrol", "-d", "-o", "show", "node", "gpu-001"], capture_output=True, text=True).stdout
    rng, lines = random.Random(0), []
    for index in range(count):
        used = rng.randrange(5)
        changes = {
            "NodeName": f"node{index}",
            "NodeHostName": f"node{index}",
            "CPUAlloc": rng.randrange(1, 33),
            "AllocMem": rng.randrange(256_000),
            "GresUsed": f"gpu:a800:{used}(IDX:{','.join(map(str, sorted(rng.sample(range(4), used)))) or 'N/A'})",
            "State": rng.choice(["MIXED"] * 8 + ["ALLOCATED", "MIXED+DRAIN"]),
        }
        words = (word.partition("=") for word in real.rstrip().split(" "))
        lines.append(" ".join(f"{key}{equals}{changes.get(key, value)}" for key, equals, value in words))
    return "\n".join(lines) + "\n"


def environment_with(folder, count):
    folder.mkdir()
    (folder / "nodes").write_text(listing(count))
    stand_in = (
        f'#!/bin/sh\ncase "$*" in *"show node") exec cat {folder}/nodes;; esac\nexec {shutil.which("scontrol")} "$@"\n'
    )
    (folder / "scontrol").write_text(stand_in)
    (folder / "scontrol").chmod(0o755)
    return os.environ | {"PATH": f"{folder}:{os.environ['PATH']}", "XDG_CACHE_HOME": str(folder)}


def main():
    with tempfile.TemporaryDirectory(dir=Path.home()) as root:
        sizes = {f"{count:,} nodes": environment_with(Path(root, str(count)), count) for count in (3, 5000)}
        times = take_turns({name: ([HPCKIT, "avail"], environment) for name, environment in sizes.items()}, root)
    report("`hpckit avail` on", times, "5,000 nodes", "3 nodes", TARGET)


if __name__ == "__main__":
    main()
