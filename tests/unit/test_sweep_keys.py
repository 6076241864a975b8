import pytest

from hpckit.backends import layout
from hpckit.errors import InputError
from hpckit.spec.experiment import Experiment
from hpckit.spec.load import Overrides, load_file
from hpckit.spec.problems import Problems
from hpckit.sweeps import shares


@pytest.fixture
def load(tmp_path):
    def load(text, **flags):
        (file := tmp_path / "exp.yaml").write_text(f"run: x\n{text}")
        experiment, _ = load_file(file, Overrides(**flags), problems := Problems())
        problems.raise_if_any()
        return experiment

    return load


def grid(experiment):
    sweep = Experiment.from_json(experiment.to_json()).sweep
    return [" ".join(sweep.grid_values(number).values()) for number in range(sweep.size)]


@pytest.mark.parametrize(
    ("typed", "values"),
    [
        ("0..2", ["0", "1", "2"]),
        ("[0..1]", ["0", "1"]),
        ("'-1..1..2'", ["-1", "1"]),
        ("[1e-3, 3.10, no, '', 010]", ["1e-3", "3.10", "no", "", "010"]),
        ("1e-3, 1e-4", ["1e-3", "1e-4"]),
        ("'a, b'", ["a, b"]),
        ("../data", ["../data"]),
        ("{int: [1, 2]}", ["1", "2"]),
    ],
)
def test_values(load, typed, values):
    assert grid(load(f"sweep:\n  params:\n    a: {typed}")) == values


def test_flags_add_replace_and_pin(load):
    text = "sweep: {params: {a: [1, 2], b: [3, 4]}}"
    assert grid(load(text, sweeps=['b=x,"y,z"'])) == ["1 x", "1 y,z", "2 x", "2 y,z"]
    assert grid(load(text, assignments=["a=9"])) == ["3", "4"]
    pinned = load(text, assignments=["a=9", "b=8"])
    assert (pinned.sweep, pinned.vars) == (None, {"a": "9", "b": "8"})


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("{params: {a: 0..999999999999, b: 0..999999999999}}", "over the limit of 100,000"),
        ("{params: {a: 0..3}, method: random, trials: 1e6}", "over the limit of 100,000"),
        ("{seed_: 0..4}", "go under `params`"),
        ("{seed: 0..4}", "seed: '0..4' is not a whole number"),
        ("{params: {a: 4..0}}", "range is empty"),
        ("{params: {a: 0.1..0.5}}", "is not a value for a"),
        ("{params: {a: [0..2, 7]}}", "is not a value for a"),
        ("{params: {a: []}}", "has no values"),
        ("{params: {PATH: [a]}}", "would change how the job runs"),
        ("{params: {a: {uniform: [0, 1]}}}", "a grid cannot cover"),
        ("{params: {a: {log_uniform: [0, 1]}}, method: random, trials: 3}", "above 0"),
        ("{params: {a: [1]}, method: random}", "needs a number of trials"),
        ("{params: {a: [1]}, asha: {min_step: 1}}", "needs a metric with a goal"),
        ("{combinations: [{a: 1}, {b: 1}]}", "some combinations lack a"),
        ("{parallel: 2}", "nothing to sweep"),
    ],
)
def test_mistakes(load, text, said):
    with pytest.raises(InputError, match=f"exp.yaml:2: .*{said}"):
        load(f"sweep: {text}")


@pytest.mark.parametrize(
    ("keys", "room", "expected"),
    [
        ("gpus: 1", {}, (100, 1, 100, False, 2, 3600)),
        ("gpus: 1/8", {}, (13, 8, 100, True, 16, 3660)),
        ("gpus: 0.33", {"jobs": 2, "time": 7200}, (2, 3, 6, True, 6, 7200)),
        ("gpus: 1", {"jobs": 50}, (50, 1, 50, True, 2, 7320)),
    ],
)
def test_layouts(load, keys, room, expected):
    found = layout.on_slurm(load(f"{keys}\ncpus: 2\ntime: 1h", sweeps=["a=1..100"]), None, layout.SiteLimits(**room))
    own = [found[key] for key in ("workers", "slots", "parallel", "is_shared")]
    assert (*own, found["job"]["cpus"], found["job"]["time"]) == expected


@pytest.mark.parametrize("typed", ["1,2,", "1,,2", "range(5)", "1_000..1_002", "{1,2}", "{1..3}", "{uniform: [0,1]}"])
def test_values_that_were_meant_otherwise_are_refused(load, typed):
    with pytest.raises(InputError, match=r"is not a value for a|an extra comma"):
        load("", sweeps=[f"a={typed}"])


def test_workers_on_one_node_never_share_a_port(monkeypatch):
    mine = {shares._port(slot) for slot in range(8)}
    held = shares._reservations
    monkeypatch.setattr(shares, "_reservations", {})  # as in a worker with the same process id
    assert len(mine | {shares._port(slot) for slot in range(8)}) == 16
    for reservation in (*held.values(), *shares._reservations.values()):
        reservation.close()


@pytest.fixture
def load_wandb(tmp_path):
    def load(text):
        (tmp_path / "sweep.yaml").write_text(f"program: t.py\n{text}")
        (file := tmp_path / "exp.yaml").write_text("extends: sweep.yaml")
        experiment, _ = load_file(file, Overrides(), problems := Problems())
        problems.raise_if_any()
        return experiment

    return load


def test_a_search_of_wandb(load_wandb):
    experiment = load_wandb(
        "method: bayes\nrun_cap: 9\nmetric: {name: loss}\nproject: p\ngpus: 1\n"
        "command: ['${env}', '${interpreter}', '${program}', a b, '${args_no_hyphens}']\n"
        "parameters: {a: {min: 1, max: 4}, b: {min: 0, max: 0.5},\n"
        "  c: {distribution: log_uniform_values, min: 1, max: 2}}"
    )
    assert (experiment.sweep.method, experiment.sweep.size, experiment.metric.goal) == ("tpe", 9, "min")
    assert [param.kind for param in experiment.sweep.params.values()] == ["int", "uniform", "log_uniform"]
    assert (experiment.args, experiment.env, experiment.gpu_count) == ("hydra", {"WANDB_PROJECT": "p"}, 1)
    assert experiment.run == "python t.py 'a b' ${args}"


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("method: random\nparameters: {a: {values: [1]}}", "run_cap"),
        ("method: grid\nparameters: {a: {values: [1]}}\nearly_terminate: {type: hyperband}", "support .early"),
        ("method: grid\nparameters: {a: {values: [1]}}\ncommand: [x, '${args_json}']", "args_json"),
        ("method: grid\nparameters: {a: {values: [1], probabilities: [1]}}", "probabilities"),
        ("method: grid\nparameters: {a: {values: [1, '1']}}", "a has '1' both"),
        ("method: grid\nparameters: {a: {values: [2024-01-31]}}", "2024-01-31"),
        ("method: grid\nparameters: {a: {values: [.nan]}}", "nan"),
        ("method: grid\nparameters: {a: {parameters: {b: {value: 1}}}}", "`parameters` for a"),
        ("method: grid\nparameters: {a: {distribution: log_uniform, min: 1, max: 2}}", "distribution .log_uniform"),
    ],
)
def test_what_hpckit_cannot_do_for_wandb_is_refused_by_name(load_wandb, text, named):
    with pytest.raises(InputError, match=named):
        load_wandb(text)
