"""How long a job takes from its script's first line to its program's, for hpckit's scripts and hand-written ones."""

import os
import shlex
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from timing import HPCKIT

TARGET = 150  # milliseconds more than the hand-written script
ROUNDS = 11
PROGRAM = 'echo "arrived $EPOCHREALTIME"'
# Bash reads this before the first line of the batch script. Shells further down do not get it.
STOPWATCH = 'echo "started $EPOCHREALTIME"; unset BASH_ENV'
TORCHRUN = "torchrun --standalone --nproc_per_node=2 --no_python"
KINDS = {
    "a plain job": ("", PROGRAM),
    "`requeue`": ("requeue: 3\nwarn: {signal: USR1}", PROGRAM),
    "`requeue` and srun, 2 nodes": ("requeue: 3\nlauncher: srun\nnodes: 2", f"srun bash -c {shlex.quote(PROGRAM)}"),
    "`requeue` and torchrun, 2 ranks": (
        "requeue: 3\nlauncher: torchrun\nprocs: 2",
        f"{TORCHRUN} bash -c {shlex.quote(PROGRAM)}",
    ),
}


def milliseconds(command, folder, environment):
    log = subprocess.run(["bash", "-ec", command], cwd=folder, env=environment, capture_output=True, text=True).stdout
    started, arrived = (min(float(part.split()[0]) for part in log.split(w)[1:]) for w in ("started", "arrived"))
    return (arrived - started) * 1000


def measure(root, settings, by_hand):
    project = Path(tempfile.mkdtemp(dir=root))
    nodes = 2 if "nodes" in settings else 1
    (project / "exp.yaml").write_text(f"run: {PROGRAM}\npartition: a800\n{settings}")
    (project / "hand.sbatch").write_text(f"#!/bin/bash\n#SBATCH -p a800 -N {nodes}\n{by_hand}\n")
    (root / "stopwatch").write_text(f"if [[ $0 == */slurm_script ]]; then {STOPWATCH}; fi")
    environment = os.environ | {"HPCKIT_STORAGE": str(root / "storage"), "BASH_ENV": str(root / "stopwatch")}
    environment["PATH"] = f"{Path(HPCKIT).parent}:{environment['PATH']}"
    subprocess.run([HPCKIT, "render", "-o", "job.sbatch"], cwd=project, check=True, capture_output=True)
    queue = "log=../out; rm -f $log; sbatch -Q -o $log {}; until grep -qs arrived $log; do sleep 0.5; done; cat $log"
    settle = "; until [[ ! $(squeue --me -h) ]]; do sleep 0.2; done"
    commands = {
        "hand": queue.format("hand.sbatch") + settle,
        "render": queue.format("job.sbatch") + settle + "; rm -rf runs",
        "submit": "hpckit submit >&2; until [[ ! $(squeue --me -h) ]]; do sleep 0.5; done; hpckit logs",
    }
    rounds = [[milliseconds(command, project, environment) for command in commands.values()] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def main():
    print("| Start of | Hand-written | `render` adds | `submit` adds | Ratio of `submit` |\n|---|---|---|---|---|")
    worst = 0
    with tempfile.TemporaryDirectory(dir=Path.home()) as root:
        for name, (settings, by_hand) in KINDS.items():
            hand, rendered, submitted = measure(Path(root), settings, by_hand)
            added = f"{rendered - hand:.0f} ms | {submitted - hand:.0f} ms"
            ratio = f"{submitted / hand:.2f}" if hand >= 1 else "-"
            print(f"| {name} | {hand:.0f} ms | {added} | {ratio} |", flush=True)
            worst = max(worst, rendered - hand, submitted - hand)
    if worst > TARGET:
        sys.exit(f"a script adds more than its target of {TARGET} ms")


if __name__ == "__main__":
    main()
