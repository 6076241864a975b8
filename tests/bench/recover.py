"""What a hang costs with `recover`, what the monitor costs, and whether healthy runs are left alone."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import psutil
from timing import HPCKIT

HANG, MOST_EXTRA, MOST_CPU, HEALTHY_RUNS = 60, 30, 0.01, 24
# Two ranks make a step each second. In the first three attempts, one of them stops, spins or sleeps.
FAULTY = """
import os, pathlib, signal, time
rank, attempt = os.environ["RANK"], int(os.environ["HPCKIT_ATTEMPT"])
own, other = pathlib.Path(f"at{rank}"), pathlib.Path(f"at{1 - int(rank)}")
for step in range(100 * (attempt - 1), 400):
    own.write_text(f"{attempt} {step}".ljust(9))
    if rank == "1" and step == 100 * attempt:
        if attempt == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        while attempt == 2:
            pass
        time.sleep(9999)
    while step == 100 * attempt + 1 or not other.exists():
        print("heartbeat", time.time())
        time.sleep(1)
    time.sleep(1)
    print(f"step {step} loss 1 at {time.time():.1f}")
"""
# Ten minutes of steps of uneven length, with silent evaluations and saves that are longer than the limit.
HEALTHY = """
import os, random, time
seed = int(os.environ["seed"])
chance, limit, end = random.Random(seed), 30 if seed % 2 else 300, time.time() + 600
def load(): time.sleep(chance.uniform(0.02, 0.2))
def forward(): time.sleep(chance.uniform(0.02, 0.2))
def decode(): time.sleep(chance.uniform(0.02, 0.2))
def score(): time.sleep(chance.uniform(0.02, 0.2))
def evaluate(): load(); forward(); decode(); score()
def evaluate_aloud(): time.sleep(chance.uniform(0, limit / 4)); print(f"sample scored {chance.random():.4f}")
def save():
    with open("model.pt", "ab") as file:
        file.write(bytes(1000))
    time.sleep(chance.uniform(0, 5))
time.sleep(chance.uniform(0, limit * 0.6))
step, pace = 0, chance.choice([0.05, 0.5, 3])
while time.time() < end:
    for _ in range(chance.randint(15, 40)):
        step += 1
        time.sleep(min(pace * chance.lognormvariate(0, 1), limit * 0.8))
        print(f"step {step} loss {chance.random():.3f}")
    work, until = chance.choice([evaluate, evaluate_aloud, save]), time.time() + limit * chance.uniform(1.1, 1.6)
    while time.time() < min(until, end + 60):
        work()
"""


def hpckit(project, *words):
    environment = os.environ | {"HPCKIT_STORAGE": f"{project.parent}/storage", "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run([HPCKIT, *words, "--json"], cwd=project, env=environment, capture_output=True, check=False)
    return json.loads(done.stdout)


def monitors_of(run):
    """The CPU seconds and the age of each monitor, with the programs that it has started."""
    found = {}
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or ()
        with suppress(psutil.Error):
            if run["dir"] in words and any(word.endswith("_hpckit_monitor.py") for word in words):
                found[process.pid] = sum(process.cpu_times()[:4]), time.time() - process.create_time()
    return found


def measure(project):
    (project / "faulty.py").write_text(FAULTY)
    (project / "healthy.py").write_text(HEALTHY)
    faulty = f"run: python3 faulty.py\nlauncher: srun\nnodes: 2\npartition: a800\nrecover: {{hang: {HANG}s}}"
    (project / "faulty.yaml").write_text(f"{faulty}\nmem: 1G")
    for name, recover in (("even", "true"), ("odd", "{hang: 30s}")):
        (project / f"{name}.yaml").write_text(
            f"run: python3 healthy.py\nvars: {{seed: 0}}\nrecover: {recover}\nmem: 1G"
        )
    files = [("odd.yaml" if seed % 2 else "even.yaml", "-s", f"seed={seed}") for seed in range(HEALTHY_RUNS)]
    healthy = [hpckit(project, "submit", *words, "-p", "a800")[0]["id"] for words in files]
    (run,) = hpckit(project, "submit", "faulty.yaml")
    events, monitors = Path(run["dir"], "hpckit-events"), {}
    while events.read_text().count(" exit ") <= events.read_text().count(" pause "):
        monitors |= monitors_of(run)
        time.sleep(1)
    (run,) = hpckit(project, "wait", run["id"])
    assert [attempt["cause"] for attempt in run["attempts"]] == ["hang"] * 3 + [None], run
    attempts = [re.findall(r"loss 1 at (\S+)", text) for text in Path(run["log"]).read_text().split("resumed, on")]
    costs = [float(later[0]) - float(earlier[-1]) - 1 for earlier, later in pairwise(attempts)]
    ended = hpckit(project, "wait", *healthy)
    disturbed = sum(other["state"] != "COMPLETED" or len(other["attempts"]) != 1 for other in ended)
    seconds, ages = zip(*monitors.values(), strict=True)
    return max(costs) - HANG, sum(seconds) / sum(ages), disturbed


def main():
    with tempfile.TemporaryDirectory(dir=Path.home()) as root:
        (project := Path(root, "project")).mkdir()
        extra, cpu, disturbed = measure(project)
    print("| What is measured | Result | Target: at most |\n|---|---|---|")
    print(f"| The seconds that the worst of three hangs costs beyond `hang` | {extra:.0f} | {MOST_EXTRA} |")
    print(f"| The monitor's share of one core | {cpu:.2%} | {MOST_CPU:.0%} |")
    print(f"| The number of {HEALTHY_RUNS} healthy runs that were restarted | {disturbed} | 0 |")
    if extra > MOST_EXTRA or cpu > MOST_CPU or disturbed:
        sys.exit("a target is missed")


if __name__ == "__main__":
    main()
