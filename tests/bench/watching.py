"""What the sampler costs, and `logs` and `metrics` on a log of 1 GB."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from timing import HPCKIT, measured, report, take_turns

SAMPLED_SECONDS = 60
WORKERS = "for n in {1..16}; do python3 -c 'import time; held = b\"x\" * 10**8; time.sleep(999)' & done; wait"
# A training log: a line of metrics, then one of chatter.
LINES = (
    "step:{0}/9999999 train_loss:{1:.4f} lr:0.0003 step_avg:143.20ms\n[INFO] " + "loaded another shard, " * 20 + "\n"
)


def sampler_share(hpckit, *flags):
    (run,) = json.loads(hpckit("submit", "--json", *flags, "--", WORKERS))
    try:
        while not list(Path(run["dir"]).glob("hpckit-usage-*")):
            time.sleep(0.2)
        time.sleep(SAMPLED_SECONDS)
        (sampler,) = (p for p in psutil.process_iter(["cmdline"]) if {run["dir"], "-S"} <= {*(p.info["cmdline"] or ())})
        return sum(sampler.cpu_times()[:4]) / (time.time() - sampler.create_time())
    finally:
        hpckit("cancel", run["id"])


def main():
    with tempfile.TemporaryDirectory(dir=Path.home()) as root:
        (project := Path(root, "project")).mkdir()
        options = {"cwd": project, "env": os.environ | {"HPCKIT_STORAGE": f"{root}/storage"}}

        def hpckit(*words):
            return subprocess.run([HPCKIT, *words], check=True, capture_output=True, **options).stdout

        shares = [sampler_share(hpckit, "--mem", "4G", "-p", partition) for partition in ("cpu", "local")]
        print(f"The sampler takes {shares[0]:.2%} of a core under Slurm, and {shares[1]:.2%} with no cgroup.\n")
        for name, size in (("small", 10**5), ("large", 2**30)):
            (run,) = json.loads(hpckit("submit", "--json", "--wait", "-n", name, "-p", "local", "--", "true"))
            with open(run["log"], "w") as log:
                for step in range(size // len(LINES.format(10**6, 1)) + 1):
                    log.write(LINES.format(step, 1 / (step + 1) + 2))
        tails = {f"a {n} log": ([HPCKIT, "logs", n, "--tail", "100"], options["env"]) for n in ("small", "large")}
        report("`logs --tail 100` on", take_turns(tails, project), "a large log", "a small log", 1.05)
        first = measured([HPCKIT, "metrics", "large"], **options)
        with open(run["log"], "a") as log:
            log.write(LINES.format(step + 1, 1))
        again, as_json = (measured([HPCKIT, "metrics", "large", *flags], **options) for flags in ([], ["--json"]))
        print(f"\n| `metrics` on 1 GB, {step:,} steps | Time | Ratio | Memory |\n|---|---|---|---|")
        for name, (seconds, memory) in {"first": first, "after one more line": again, "with --json": as_json}.items():
            print(f"| {name} | {seconds:.1f} s | {seconds / first[0]:.3f} | {memory:.0f} MB |")
        if max(shares) >= 0.01 or max(first[1], again[1], as_json[1]) >= 100:
            sys.exit("that is over a target")


if __name__ == "__main__":
    main()
