"""What an env and a model that are already there add to `submit`."""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from timing import HPCKIT, report, take_turns

TARGET = 30  # milliseconds
JOB_NAME = f"bench-{os.getpid()}"
PLAIN = f"name: {JOB_NAME}\nrun: python3 -V\n"
FILES = {
    "plain.yaml": PLAIN,
    "staged.yaml": f"{PLAIN}conda: environment.yml\nmodels: [google-t5/t5-small]\n",
    "environment.yml": "dependencies: [python=3.11, numpy, {pip: [einops]}]\n",
}
CONTENDERS = {"nothing to stage": "plain.yaml", "an env and a model": "staged.yaml"}


def main():
    with tempfile.TemporaryDirectory(dir=Path.home()) as root:
        (project := Path(root, "project")).mkdir()
        for name, text in FILES.items():
            (project / name).write_text(text)
        environment = os.environ | {"HPCKIT_STORAGE": f"{root}/storage"}
        commands = {name: ([HPCKIT, "submit", file, "--hold", "-y"], environment) for name, file in CONTENDERS.items()}
        try:
            times = take_turns(commands, project)
        finally:
            subprocess.run(["scancel", "--me", f"--name={JOB_NAME}"], check=False)
    report("`hpckit submit` with", times, "an env and a model", "nothing to stage", float("inf"))
    added = statistics.median(staged - plain for plain, staged in zip(*times.values(), strict=True))
    print(f"\nThe median difference within a round is {added:.0f} ms.")
    if added > TARGET:
        sys.exit(f"that is over the target of {TARGET} ms")


if __name__ == "__main__":
    main()
