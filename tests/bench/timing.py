"""Timing whole processes against each other."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROUNDS = 40
HPCKIT = str(Path(sys.executable).with_name("hpckit"))


def take_turns(contenders, folder, before_each_round=lambda number: None):
    """Milliseconds by name. Each round runs every contender, so that a busy moment falls on all of them."""
    times = {name: [] for name in contenders}
    for number in range(ROUNDS + 1):
        before_each_round(number)
        for name, (command, environment) in contenders.items():
            start = time.perf_counter()
            subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
            times[name].append((time.perf_counter() - start) * 1000)
    return {name: samples[1:] for name, samples in times.items()}  # the first round fills caches


def measured(command, **options):
    """Seconds, and megabytes at the peak."""
    start, process = (
        time.perf_counter(),
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options),
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def ratio(times, subject, peer):
    """Of the medians, with those beside it."""
    own, other = (statistics.median(times[name]) for name in (subject, peer))
    return own / other, f"{own:.0f} and {other:.0f} ms"


def report(title, times, subject, peer, target):
    medians = {name: statistics.median(samples) for name, samples in times.items()}
    print(f"| {title} | Median | Middle half | Ratio to {peer} |\n|---|---|---|---|")
    for name, samples in times.items():
        low, _, high = statistics.quantiles(samples)
        print(f"| {name} | {medians[name]:.0f} ms | {low:.0f} to {high:.0f} ms | {medians[name] / medians[peer]:.2f} |")
    if medians[subject] > target * medians[peer]:
        sys.exit(f"{subject} is over its target of {target}")
