"""How long a whole process takes to queue one held job, for hpckit and its peers side by side.

The contenders take turns within each round, so that a busy moment falls on all of them.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TARGET = 1.25  # hpckit's time over submitit's
JOB_NAME = f"bench-{os.getpid()}"
FILES = {
    "train.py": "print('hello')\n",
    "exp.yaml": f"name: {JOB_NAME}\nrun: python3 train.py\ncpus: 1\nmem: 1G\ntime: 5m\n",
    "job.sbatch": f"#!/bin/bash\n#SBATCH -J {JOB_NAME} -c 1 --mem=1G -t 5 --hold\npython3 train.py\n",
    "with_submitit.py": f"""
import submitit
executor = submitit.AutoExecutor(folder="../submitit", cluster="slurm")
executor.update_parameters(
    name="{JOB_NAME}", cpus_per_task=1, mem_gb=1, timeout_min=5, slurm_additional_parameters={{"hold": True}}
)
print(executor.submit(print, "hello").job_id)
""",
    "with_simple_slurm.py": f"""
from simple_slurm import Slurm
Slurm(job_name="{JOB_NAME}", cpus_per_task=1, mem="1G", time="5", hold=True).sbatch("python3 train.py")
""",
}
CONTENDERS = {
    "sbatch": ["sbatch", "job.sbatch"],
    "simple-slurm": [sys.executable, "with_simple_slurm.py"],
    "submitit": [sys.executable, "with_submitit.py"],
    "hpckit submit": [str(Path(sys.executable).with_name("hpckit")), "submit", "exp.yaml", "--hold"],
}


def measure(root, rounds):
    project = root / "project"
    project.mkdir()
    for name, text in FILES.items():
        (project / name).write_text(text)
    commit = "git init -q . && git add -A && git -c user.name=A -c user.email=a@example.org commit -qm all"
    subprocess.run(["sh", "-c", commit], cwd=project, check=True)
    environment = os.environ | {"HPCKIT_STORAGE": str(root / "storage")}
    times = {name: [] for name in CONTENDERS}
    for number in range(rounds + 1):
        (project / "train.py").write_text(f"print({number})\n")  # so that hpckit freezes new code every time
        for name, command in CONTENDERS.items():
            start = time.perf_counter()
            subprocess.run(command, cwd=project, env=environment, check=True, capture_output=True)
            times[name].append((time.perf_counter() - start) * 1000)
    return {name: samples[1:] for name, samples in times.items()}  # the first round fills caches


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=40)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory(dir=Path.home()) as root:
        try:
            times = measure(Path(root), rounds)
        finally:
            subprocess.run(["scancel", "--me", f"--name={JOB_NAME}"], check=False)
    medians = {name: statistics.median(samples) for name, samples in times.items()}
    print("| Queue one job with | Median | Middle half | Ratio to submitit |\n|---|---|---|---|")
    for name, samples in times.items():
        low, _, high = statistics.quantiles(samples)
        ratio = medians[name] / medians["submitit"]
        print(f"| {name} | {medians[name]:.0f} ms | {low:.0f} to {high:.0f} ms | {ratio:.2f} |")
    sys.exit(f"hpckit is over its target of {TARGET}" if ratio > TARGET else 0)


if __name__ == "__main__":
    main()
