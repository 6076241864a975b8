"""The schema and the loader must agree on these examples."""

import re

import jsonschema
import pytest
import yaml
from support.site import REPO

from hpckit.errors import InputError
from hpckit.spec.load import Overrides, read_file
from hpckit.spec.pipeline import load_steps
from hpckit.spec.problems import Problems
from hpckit.spec.schema import experiment_schema
from hpckit.spec.settings import KEYS

VALID = """
name: 7
run: [python, train.py, 3]
vars: {lr: 3e-4, on: true}
args: hydra
wandb_config: {strings: [version], floats: lr}
env: {A: $B}
secrets: [HF_TOKEN]
partition: [a, b]
nodes: 2
gpus: a100:2
gpu: 0.5
cpus: "8"
mem: 16G
time: 10:00:00
account: lab
qos: high
constraint: a&b
sbatch: {exclusive: true, exclude: [a, b]}
modules: cuda/12
conda: {file: pixi.toml, environment: cuda}
venv: {file: uv.lock, extras: [train], package: a}
container: {image: a.sif, mounts: [/data]}
build: make
inputs: [data]
outputs: out
setup: [a, b]
prepare: make data
models: [a/b, {repo: a/c, include: ["*.json"]}]
datasets: {repo: a/b, config: en}
launcher: false
procs: 2
requeue: 0
warn: {before: 5m, signal: USR1}
warn: false
recover: {hang: 30m, retries: 3}
on_resume: {init: resume}
notify: {to: [$URL], on: [fail, hang]}
metric: {name: loss, goal: min, summary: best}
results: {push: a/b, private: false}
sweep: {params: {a: [1, 2], b: {log_uniform: [1, 2]}}, method: tpe, trials: 4, asha: {min_step: 1}}
sweep: {combinations: [{a: 1}]}
after: prep-1
pip: [timm]
image: a/b
disk: 50G
max_price: 0.5
max_cost: 10
extends: null
steps: {a: {run: x}, b: {run: y, after: [a]}}
"""
INVALID = """
rnu: x
vars: [a]
vars: {a: {b: 1}}
args: [--lr, 1]
nodes: 0
cpus: many
conda: {fil: a.yml}
container: {mounts: [/data]}
models: {revision: v1}
launcher: mpirun
warn: {after: 5m}
recover: 3
notify: {to: $URL, on: [crash]}
metric: {name: loss, goal: low}
results: a/b
sweep: {seed: [1, 2]}
sweep: {params: {a: [1]}, method: bayes}
steps: {a: {run: x, name: b}}
steps: {a: {rnu: x}}
"""


class _AsEditorsRead(yaml.SafeLoader):
    """Editors follow YAML 1.2, in which `on` is text."""


_AsEditorsRead.add_constructor(
    "tag:yaml.org,2002:bool", lambda _, node: {"true": True, "false": False}.get(node.value, node.value)
)


def fits_schema(text):
    return jsonschema.Draft7Validator(experiment_schema()).is_valid(yaml.load(text, _AsEditorsRead))


def loads(text, folder):
    (file := folder / "exp.yaml").write_text(text)
    problems = Problems()
    try:
        if (read := read_file(file, problems, ())).steps:
            load_steps(read, Overrides(), problems)
        problems.raise_if_any()
    except InputError:
        return False
    return True


@pytest.mark.parametrize(("lines", "is_valid"), [(VALID, True), (INVALID, False)], ids=["valid", "invalid"])
def test_the_schema_and_the_loader_agree(tmp_path, lines, is_valid):
    for line in lines.strip().splitlines():
        assert (fits_schema(line), loads(line, tmp_path)) == (is_valid, is_valid), line


def test_every_key_has_an_example():
    jsonschema.Draft7Validator.check_schema(experiment_schema())
    assert {*re.findall(r"(?m)^(\w+):", VALID)} == {*KEYS, "gpu"} == experiment_schema()["properties"].keys()


def test_the_included_experiments_fit():
    assert all(fits_schema(file.read_text()) for file in REPO.glob("trainers/*/exp.yaml"))
