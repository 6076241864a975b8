"""The headline table: start-up, a large project, a long history, and memory."""

import json
import os
import subprocess
import sys
import tempfile
from itertools import chain
from pathlib import Path

import submit
from timing import HPCKIT, ROUNDS, measured, ratio, report, take_turns

FILES, RUNS, TRIALS = 5000, 10_000, 100_000
ON_HISTORY = ["ps", "ps -a", "ps -a --json", "results list", "gc", "show old", "submit --hold", "avail", "check"]
ON_HISTORY += ["wait old", "results pull old"]
ON_SWEEP = ["ps", "show", "show --json", "why", "metrics", "metrics --json", "logs", "cancel search"]
ON_SWEEP += ["rerun --failed --hold"]
SEARCH = f"""
name: search
run: echo $lr $decay $dropout
metric: {{name: loss, goal: min}}
sweep:
  params: {{lr: {{uniform: [0, 1]}}, decay: {{uniform: [0, 1]}}, dropout: {{uniform: [0, 1]}}}}
  method: random
  trials: {TRIALS}
  asha: {{min_step: 1}}
"""
misses = []


def row(work, value, target, shown):
    print(f"| {work} | {shown} | {target:g} |", flush=True)
    misses.extend([work] * (value > target))


def compare(work, times, subject, peer, target):
    value, medians = ratio(times, subject, peer)
    row(work, value, target, f"{value:.2f} ({medians})")


class Place:
    def __init__(self, root, name, files=0):
        self.project, self.storage = root / name, root / f"{name}-storage"
        self.env = os.environ | {"HPCKIT_STORAGE": str(self.storage)}
        texts = {"train.py": "pass", "exp.yaml": f"name: {submit.JOB_NAME}\nrun: echo $n\nvars: {{n: 0}}\n"}
        modules = ((f"src/p{n // 50}/m{n}.py", f"# {n}\n" + "x = 1\n" * 600) for n in range(files))
        for path, text in chain(texts.items(), modules):  # not held, as a child's peak of memory counts this process's
            (self.project / path).parent.mkdir(parents=True, exist_ok=True)
            (self.project / path).write_text(text)
        subprocess.run(["sh", "-c", submit.COMMIT], cwd=self.project, check=True)

    def command(self, *words):
        return ["env", "-C", self.project, HPCKIT, *words], self.env

    def hpckit(self, *words):
        return subprocess.run(self.command(*words)[0], env=self.env, check=True, capture_output=True).stdout

    def memory(self, line):
        return measured(self.command(*line.split())[0], env=self.env)[1]


def resubmitting(root):
    places = {"large": Place(root, "large", FILES), "tiny": Place(root, "tiny")}

    peak = places["large"].memory("submit --hold")
    row(f"Megabytes of memory to submit {FILES:,} files", peak, 100, f"{peak:.0f}")

    def edit(number):
        for place in places.values():
            (place.project / "train.py").write_text(f"print({number})\n")

    def stored():
        """By inode: bytes on the disk, and a path."""
        found = subprocess.check_output(["find", places["large"].storage, "-printf", "%i %k %p\n"], text=True)
        return {inode: (int(size) * 1024, path) for inode, size, path in map(str.split, found.splitlines())}

    times = take_turns({name: place.command("submit", "--hold") for name, place in places.items()}, root, edit)
    compare(f"Submit again after editing 1 file of {FILES:,}, over a tiny project", times, "large", "tiny", 3)
    before = stored().keys()
    edit(ROUNDS + 1)
    places["large"].hpckit("submit", "--hold")
    new = [entry for inode, entry in stored().items() if inode not in before]
    megabytes, copies = sum(size for size, _ in new) / 1e6, sum("/src/" in p and p.endswith(".py") for _, p in new)
    row("Megabytes stored for that", megabytes, 1, f"{megabytes:.2f}")
    row("New inodes for unchanged files", copies, 0, copies)


def with_history(root, count):
    """Copies of a real run's record."""
    place = Place(root, f"history-{count}")
    place.hpckit("submit", "-n", "old", "-p", "local", "--wait")
    record = json.loads((place.storage / "runs/old-1/hpckit-run.json").read_text())
    for number in range(2, count + 1):
        (folder := place.storage / f"runs/old-{number}").mkdir()
        own = {"uuid": f"{number:08x}{record['uuid'][8:]}", "created": record["created"] + number / count}
        (folder / "hpckit-run.json").write_text(json.dumps(record | own))
        (place.storage / "index/recent" / folder.name).touch()
    (place.storage / "counters/old").write_text(str(count))
    return place


def with_trials(root):
    """A held search, with a journal as workers write it: three params, ASHA's reports, and a tenth failed."""
    place = Place(root, "sweep")
    (place.project / "exp.yaml").write_text(SEARCH)
    (run,) = json.loads(place.hpckit("submit", "--json", "--hold", "-p", "local"))
    with open(Path(run["dir"], "hpckit-trials"), "w") as journal:
        for number in range(TRIALS):
            start = {"state": "RUNNING", "started": 10**9 + number, "worker": "1", "job": "1", "node": "n"}
            end = {"state": "COMPLETED" if number % 10 else "FAILED", "ended": 10**9 + number, "value": f"{number}.5"}
            start |= {"restarts": 0, "pauses": 0, "interruptions": 0}
            point = {name: number / size for name, size in (("lr", 7e8), ("decay", 3e6), ("dropout", 9e5))}
            chosen = {"params": {name: f"{value:.6g}" for name, value in point.items()}, "point": point}
            lines = (start, chosen, {"rung": 1, "value": "0.5"}, end | {"exit_code": 0, "stopped_at": None})
            journal.writelines(json.dumps({"trial": number, "round": 0, **line}) + "\n" for line in lines)
    return place


def measure(root):
    queued = submit.measure(root)
    compare("`submit`, over a minimal submitit script", queued, "hpckit submit", "submitit", submit.TARGET)
    starts = {"help": ([HPCKIT, "--help"], None), "click": ([sys.executable, "-c", "import click"], None)}
    compare('`hpckit --help`, over `python -c "import click"`', take_turns(starts, root), "help", "click", 1.5)
    histories = {count: with_history(root, count) for count in (10, RUNS)}
    times = take_turns({count: place.command("ps") for count, place in histories.items()}, root)
    compare(f"`ps` with {RUNS:,} finished runs, over 10", times, RUNS, 10, 1.5)
    for place, lines, what in (
        (histories[RUNS], ON_HISTORY, f"{RUNS:,} runs"),
        (with_trials(root), ON_SWEEP, f"{TRIALS:,} trials"),
    ):
        peak, line = max((place.memory(line), line) for line in lines)
        row(f"Megabytes of memory with {what}, the most of {len(lines)} commands", peak, 100, f"{peak:.0f} (`{line}`)")
    resubmitting(root)
    print()
    report("Queue one job with", queued, "hpckit submit", "submitit", float("inf"))


def main():
    print("| Work | Measured | At most |\n|---|---|---|")
    with tempfile.TemporaryDirectory(dir=Path.home()) as root:
        try:
            measure(Path(root))
        finally:
            subprocess.run(["scancel", "--me", f"--name={submit.JOB_NAME}"], check=False)
            for alive in Path(root).glob("*-storage/local/*/*.alive"):
                alive.with_suffix(".cancel").touch()
    if misses:
        sys.exit(f"over target: {'; '.join(misses)}")


if __name__ == "__main__":
    main()
