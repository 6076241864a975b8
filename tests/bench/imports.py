"""The time to import a large package in an env that hpckit has built, against the same env made by hand."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from timing import HPCKIT, ratio, take_turns

TARGET = 1.2
IMPORT = ["-c", "import sympy"]
PIXI = '[workspace]\nchannels = ["conda-forge"]\nplatforms = ["linux-64"]\n'
PIXI += '[dependencies]\npython = "3.11.*"\nsympy = "*"'
# For each kind: its files, the one that hpckit builds from, and the commands that make the env `own` by hand.
KINDS = {
    "conda": (
        {"environment.yml": "channels: [conda-forge]\ndependencies: [python=3.11, sympy]"},
        "environment.yml",
        "micromamba create -qy -p ./own -f environment.yml",
    ),
    "pip": ({"requirements.txt": "sympy"}, "requirements.txt", "python -m venv own && own/bin/pip install -q sympy"),
    "uv": (
        {"pyproject.toml": '[project]\nname = "p"\nversion = "1"\ndependencies = ["sympy"]'},
        "uv.lock",
        f"UV_PROJECT_ENVIRONMENT=own uv sync -q --python {sys.executable}",
    ),
    "pixi": ({"pixi.toml": PIXI}, "pixi.toml", "pixi install -q && ln -s .pixi/envs/default own"),
}


def measure(project, files, built_from, by_hand):
    for name, text in files.items():
        (project / name).write_text(text)
    (project / ".gitignore").write_text("own\n.pixi\nstorage")
    path = f"{sys.prefix}/bin:{sys.prefix}/forge/bin:{os.environ['PATH']}"
    environment = os.environ | {"HPCKIT_STORAGE": f"{project}/storage", "PATH": path}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    subprocess.run(["sh", "-c", by_hand], cwd=project, env=environment, check=True, capture_output=True)
    build = [HPCKIT, "env", "build", built_from]
    prefix = subprocess.check_output(build, cwd=project, env=environment, text=True, stderr=subprocess.DEVNULL).strip()
    pythons = {"built": f"{prefix}/bin/python", "by hand": "own/bin/python"}
    times = take_turns({name: ([python, *IMPORT], environment) for name, python in pythons.items()}, project)
    return ratio(times, "built", "by hand")


def main():
    print("| `import sympy` in a built env, divided by its time in one made by hand | Ratio |\n|---|---|")
    ratios = []
    for kind, recipe in KINDS.items():
        with tempfile.TemporaryDirectory(dir=Path.home()) as project:
            value, times = measure(Path(project), *recipe)
        print(f"| {kind} | {value:.2f} ({times}) |", flush=True)
        ratios.append(value)
    if max(ratios) > TARGET:
        sys.exit(f"that is over the target of {TARGET}")


if __name__ == "__main__":
    main()
