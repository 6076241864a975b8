"""Reading `steps`, and the numbers of the trials of a grid that has grown."""

import itertools
import textwrap

import pytest
from hypothesis import given, strategies

from hpckit.errors import InputError
from hpckit.script.command import command_text
from hpckit.spec.arguments import shell_name
from hpckit.spec.load import Overrides, apply, read_file
from hpckit.spec.pipeline import MAX_STEPS, load_steps
from hpckit.spec.problems import Problems
from hpckit.spec.sweep import Param, Sweep


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(text, overrides=None, **others):
        for name, content in {"s": text, **others}.items():
            (tmp_path / f"{name}.yaml").write_text(textwrap.dedent(content).lstrip("\n"))
        problems = Problems()
        steps = load_steps(read_file(tmp_path / "s.yaml", problems, ()), overrides or Overrides(), problems)
        problems.raise_if_any()
        return steps.experiments

    return load


def test_a_step_has_the_shared_keys_then_those_of_its_base_then_its_own_then_the_flags(load):
    text = """
        cpus: 1
        mem: 1G
        time: 1h
        gpus: 1
        vars: {a: shared, b: shared}
        steps:
          late: {after: [early], run: x}
          early: {extends: base.yaml, time: 3h, vars: {b: own}}
    """
    steps = load(text, Overrides({"gpus": "4"}), base="name: other\nrun: y\nmem: 2G\ntime: 2h")
    assert list(steps) == ["early", "late"]
    early, late = steps.values()
    assert (early.name, early.cpus, early.mem, early.time, early.gpu_count) == ("s-early", 1, 2048, 3 * 3600, 4)
    assert (early.vars, late.vars["b"], late.mem) == ({"a": "shared", "b": "own"}, "shared", 1024)


def test_a_file_that_extends_a_pipeline_changes_and_adds_steps(load):
    steps = load("extends: base.yaml\nsteps: {a: {cpus: 8}, b: {after: a, run: y}}", base="steps: {a: {run: x}}")
    assert [(step.run, step.cpus) for step in steps.values()] == [("x", 8), ("y", None)]


def test_a_flag_for_a_var_reaches_only_the_steps_that_have_it(load):
    text = "run: x\nvars: {lr: 1}\nsteps: {a: {vars: {n: 1}}, b: {sweep: {params: {seed: 0..1}}}}"
    a, b = load(text, Overrides(assignments=["n=2"], sweeps=["lr=1,2"], parallel=3)).values()
    assert (a.vars, a.sweep) == ({"lr": "1", "n": "2"}, None)
    assert ("n" in b.vars, b.sweep.size, b.sweep.parallel) == (False, 4, 3)


@pytest.mark.parametrize(
    ("steps", "said"),
    [
        (["a: {after: b}", "b: {after: a}"], "s.yaml:4: a waits for b, which waits for a."),
        (["a: {after: a.best}"], "s.yaml:3: a waits for a."),
        (["prep: {}", "b: {after: [prpe]}"], "s.yaml:4: there is no step 'prpe'. Did you mean prep?"),
        (["a: {}", "best: {}"], "s.yaml:4: a step cannot be called 'best'"),
        (["1st: {}"], "s.yaml:3: a step cannot be called '1st'"),
        (["a.b: {}"], "s.yaml:3: a step cannot be called 'a.b'"),
        (["../a: {}"], "s.yaml:3: a step cannot be called '../a'"),
        (["a: python a.py"], "s.yaml:3: a step needs keys, such as `run`"),
        (["a: {}", "b: {}", "c: {after: 'a, b'}"], "Write several as a list: [a, b]."),
        (["a: {needs: b}"], "s.yaml:3: unknown key 'needs'. Did you mean `after`?"),
        (["a: {name: b}"], "s.yaml:3: a step is named by its key"),
        (["a: {steps: {b: {}}}"], "s.yaml:3: a step cannot have `steps`"),
        (["a: {extends: s.yaml}"], "s.yaml:3: s.yaml leads back to this file"),
        (["- run: a"], "s.yaml:2: `steps` needs a name for each step"),
        (["1000"], "For a number of training steps, use a var."),
        ([f"s{n}: {{}}" for n in range(MAX_STEPS + 1)], f"s.yaml:{MAX_STEPS + 3}: a pipeline has at most {MAX_STEPS}"),
    ],
)
def test_a_mistake_is_named_with_its_line(load, steps, said):
    with pytest.raises(InputError) as refusal:
        load("run: x\nsteps:\n" + "".join(f"  {step}\n" for step in steps))
    assert said in str(refusal.value)


def test_a_step_needs_a_command(load):
    with pytest.raises(InputError, match=r"s\.yaml:3: the step b has no command"):
        load("steps:\n  a: {run: x}\n  b: {cpus: 1}")


VALUES = strategies.lists(strategies.sampled_from("01234"), min_size=1, max_size=3, unique=True)
PARAMS = strategies.dictionaries(strategies.sampled_from("abc"), VALUES, min_size=1)


@given(strategies.lists(PARAMS, min_size=2, max_size=4), strategies.sampled_from([(), ({"x": "1"}, {"x": "2"})]))
def test_a_grid_that_grows_keeps_its_trials_and_gets_each_new_point_once(rounds, combinations):
    defaults = dict.fromkeys("abc", "0")

    def grid(params):
        return Sweep({name: Param("choice", values) for name, values in params.items()}, combinations)

    def points(sweep):
        return [tuple(sorted((defaults | sweep.grid_values(number)).items())) for number in range(sweep.size)]

    sweep = grid(rounds[0])
    values = {name: {*rounds[0].get(name, "0")} for name in "abc"}
    for params in rounds[1:]:
        before, sweep = points(sweep), Sweep.from_json(sweep.extended_by(grid(params), defaults).to_json())
        values = {name: {*known, *params.get(name, ())} for name, known in values.items()}
        assert points(sweep)[: len(before)] == before
        axes = [[(name, value) for value in known] for name, known in values.items()]
        axes += [[("x", "1"), ("x", "2")]] if combinations else []
        assert sorted(points(sweep)) == sorted(itertools.product(*axes))


def test_a_step_turns_args_off_and_still_has_the_vars(load):
    text = "args: hydra\nvars: {data.dir: d}\nsteps: {a: {args: false, run: 'ls ${data.dir}'}}"
    (step,) = load(text).values()
    problems = Problems()
    assert command_text(apply(step, Overrides(), problems)) == f"ls ${{{shell_name('data.dir')}}}"
    problems.raise_if_any()
