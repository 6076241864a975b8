"""Installed as users install it, and run outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support.site import REPO

DATA_FOLDERS = ("sbatch_templates", "envs", "trainers", "ssh_config")


@pytest.fixture
def source(local):
    folder = local.root / "source"
    folder.mkdir()
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPO / name, folder)
    for name in ("hpckit", "hydra_plugins", *DATA_FOLDERS):
        shutil.copytree(REPO / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    local.sh("git init -q . && git add -A && git commit -qm all", cwd=folder)
    return folder


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *arguments, "--quiet"], check=True)


def install_and_run_hello(local, requirement):
    venv = local.root / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    pip("--python", venv / "bin/python", "install", requirement)
    (hello,) = venv.glob("lib/*/site-packages/hpckit/trainers/hello")
    assert "Saved model.json" in local.call(venv / "bin/hpckit", "submit", hello / "exp.yaml", "--follow").stdout
    local.call(venv / "bin/hpckit", "init")


def test_the_wheel_holds_every_file_and_runs(local, source):
    pip("wheel", "--no-deps", "--wheel-dir", local.root, source)
    (wheel,) = local.root.glob("hpckit_slurm-*.whl")
    tracked = local.call("git", "ls-files", "hpckit", *DATA_FOLDERS, cwd=source).stdout.splitlines()
    expected = {path if Path(path).parts[0] == "hpckit" else os.path.join("hpckit", path) for path in tracked}
    expected.add("hydra_plugins/hpckit_launcher/__init__.py")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
    install_and_run_hello(local, wheel)

    local.write({"environment.yml": "dependencies: [python]", "exp.yaml": "run: x\nconda: environment.yml"})
    local.write({"search.yaml": "run: x\nsweep: {params: {a: [1, 2]}, method: random, trials: 2}"})
    local.write({"scope.yaml": "run: x\nmodels: [{repo: a/b, source: modelscope}]"})
    needing = [
        "submit",
        "env lock",
        "submit search.yaml",
        "submit scope.yaml",
        "board hello",
        "metrics hello --plot a.png",
    ]
    for line in needing:
        said = local.call(local.root / "venv/bin/hpckit", *line.split(), code=2).stderr
        assert "needs more packages" in said, line


def test_an_install_from_git_runs(local, source):
    install_and_run_hello(local, f"git+{source.as_uri()}")
