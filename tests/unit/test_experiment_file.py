import codecs
import json
import textwrap
from pathlib import Path

import pytest
import yaml

from hpckit.errors import InputError
from hpckit.spec.config import load_config
from hpckit.spec.experiment import Experiment
from hpckit.spec.load import Overrides, load_command, load_file
from hpckit.spec.problems import Problems
from hpckit.util.caller import LOCAL_CALLER

FULL = """\
name: größe
run: [python, train.py, --lr, "${lr}"]
vars: {lr: 1e-4, version: 3.10, code: 010, answer: no, none: null, blank: }
env:
  RUN_ID: dit-${lr}
secrets: [HF_TOKEN]
partition: a800
nodes: 2
gpus: a800:2
cpus: 16
mem: 64G
time: 10:00:00
sbatch: {mail-type: END, exclusive: true}
modules: [cuda/12.4]
venv: .venv
inputs: []
setup: |
  ulimit -n 65536
  echo ready
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("HPCKIT_CONFIG", str(tmp_path / "config.yaml"))
    monkeypatch.delenv("HPCKIT_STORAGE", raising=False)
    monkeypatch.setattr("hpckit.spec.config.SYSTEM_FILE", tmp_path / "system.yaml")
    (tmp_path / "my project" / ".git").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "my project")


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())


def load(content, *assignments, file="exp.yaml", **flags):
    write(file, content)
    problems = Problems()
    config = load_config(problems, LOCAL_CALLER)
    with problems.at():
        experiment, _ = load_file(Path(file), Overrides(flags, assignments), problems, config.defaults)
    problems.raise_if_any()
    return experiment


def refusal(*args, **kwargs):
    with pytest.raises(InputError) as caught:
        load(*args, **kwargs)
    return str(caught.value)


def test_values_keep_the_text_that_was_typed():
    experiment = load(FULL)
    assert experiment.time == 36000
    assert experiment.vars == {
        "lr": "1e-4",
        "version": "3.10",
        "code": "010",
        "answer": "no",
        "none": "null",
        "blank": "",
    }


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + FULL.encode(),
        FULL.replace("\n", "\r\n").encode(),
        FULL.replace("\n", "\r").encode(),
        FULL.replace("\n", "\r\n").encode("utf-16"),
        FULL.encode("utf-16-be"),
        f"---\n{FULL}---\n".encode(),
        FULL.replace("64G", "64GB").replace("gpus:", "gpu:").encode(),
        FULL.replace("64G", '"64g"  # plenty').replace("[HF_TOKEN]", "HF_TOKEN").encode(),
        FULL.replace("mail-type", "--mail_type").encode(),
    ],
    ids=range(9),
)
def test_a_file_means_the_same_however_it_was_saved(saved):
    assert load(saved) == load(FULL)


def test_an_experiment_survives_its_record():
    experiment = load(FULL)
    assert Experiment.from_json(json.loads(json.dumps(experiment.to_json()))) == experiment


def test_all_mistakes_come_at_once_with_their_lines():
    lines = refusal("run: x\nparttion: a\nmem: lots\nvars:\n  a-b: 1\n  PATH: 2\nmem: 1G\nmemory: 1G\n").splitlines()
    assert [line.split(" ")[0] for line in lines] == [f"exp.yaml:{n}:" for n in (2, 3, 5, 6, 7, 8)]


@pytest.mark.parametrize(
    ("content", "line", "words"),
    [
        ("run: x\nparttion: a", 2, "Did you mean `partition`?"),
        ("run: x\nGPUS: 1", 2, "Did you mean `gpus`?"),
        ("run: x\nmem-per-cpu: 1G", 2, "under `sbatch:`"),
        ("run: x\npip: requirements.txt", 2, "`venv: requirements.txt`"),
        ("run: x\ndisk: 200M", 2, "Write it like 200G"),
        ("run: x\nconda: poetry.lock", 2, "cannot build an environment"),
        ("run: x\ngpu: 1\ngpus: 2", 3, "set twice"),
        ("name: a\nrun: [python, --lr, ${lr}]", 2, 'Quote it: "${lr}"'),
        ("run: x\nenv: {ID: dit-${lr}}", 2, 'Quote it: "dit-${lr}"'),
        ("run: x\nvars:\n\tlr: 1", 3, "tab"),
        ("run: x\ngpus:1\ncpus: 2", 2, "space after the colon"),
        ("gpus:1\nrun: x", 1, "space after the colon"),
        ("run: x\nvars: {lr:1}", 2, "colon and a space"),
        ("name:\u00a0a\nrun: x", 1, "no-break space"),
        ("```yaml\nrun: x\n```", 1, "Markdown fence"),
        ("run: [echo, --gpus=0,1]", 1, "comma after '--gpus=0'"),
        ("run: x\nsbatch: {mail-type: END,FAIL}", 2, "in quotes"),
        ("run: >\n  python a.py\n    --lr 1", 1, "Give all lines the same indentation"),
        ("run: echo loss: 1", 1, "in quotes"),
        ('run: "echo\ngpus: 1', 1, "never closed"),
        ("run: [a, b\ngpus: 1", 1, "not closed"),
        ('run: "grep \\d"', 1, "backslash"),
        ("run: *.sh", 1, "quote"),
        ("run: !!python/object/apply:os.system [x]", 1, "tag"),
        ("run:\n  python a.py\n  python b.py", 1, "would become an argument"),
        ("run: >\n  cd src\n  python b.py", 1, "would become an argument"),
        ("run: python a.py \\\n  --lr 1", 1, "backslash"),
        ("run:\n  - python a.py\n  - python b.py", 1, "one command"),
        ("run:\ngpus: 1", 1, "empty"),
        ("", 1, "`run` is missing"),
        ("- run: x", 1, "key: value"),
        ("run: x\n---\nrun: y", 3, "second document"),
        ("run: x\nvars: {sizes: [1, 2]}", 2, "in quotes"),
        ("run: x\nname: a/b", 2, "'a-b'"),
        ("run: x\nconda: a\nvenv: b", 3, "Keep one"),
        ("run: x\nmem: 1G\nsbatch: {mem-per-cpu: 1G}", 3, "Keep one"),
        ("run: x\nsbatch: {out: x.log}", 2, "--output cannot be set"),
        ("run: x\nsbatch: {time: 5}", 2, "own key"),
        ('run: x\nsbatch: {comment: "a\\n#SBATCH --qos=x"}', 2, "one line"),
        ("run: x\nvars: {a: 1}\nenv: {a: 2}", 3, "also a var"),
        ("run: x\nextends: gone.yaml", 2, "no file gone.yaml"),
        ("run: x\nextends: exp.yaml", 2, "leads back"),
        ("run: x\nname: \x1b", 2, "control character"),
        ("run: x\n# caf\xe9".encode("cp1252"), 2, "Save the file as UTF-8"),
        ("run: " + "[" * 100_000, 1, "nested more than"),
        ("run: &a x\nmodules: [" + "*a, " * 300 + "]", 2, "aliases"),
        (
            "run: x\nsweep: {params: {a: [&a0 [x]" + "".join(f", &a{n + 1} [*a{n}, *a{n}]" for n in range(90)) + "]}}",
            2,
            "with its aliases written out",
        ),
        ("run: x\nsweep: {params: {a: [&a [x], [*a, *a]]}}", 2, "a list"),
        (f"name: x\nsetup: [&a {'x' * 900_000}{', *a' * 199}]\nrun: x", 2, "with its aliases written out"),
        (f"run: x\nvars:\n  big: {'x' * 200_000}", 3, "big is over Linux's limit of 128 KB"),
        (f"run: x\nvars: {{a: {'é' * 40_000}}}\nenv: {{TWICE: $a$a}}", 3, "TWICE is over"),
        (f"run: [echo, {'x' * 200_000}]", 1, "an argument is over"),
        (f"run: x\nsweep: {{params: {{a: [1, {'x' * 200_000}]}}}}", 2, "a is over"),
        (f"run: x\nvars: {{a: {'x' * 120_000}}}\nenv: {{{', '.join(f'{n}: $a' for n in 'bcdefghij')}}}", 2, "1 MB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_gives_its_line_and_the_fix(content, line, words):
    (message,) = refusal(content).splitlines()
    assert message.startswith(f"exp.yaml:{line}: ")
    assert words in message


@pytest.mark.parametrize(
    "content",
    [
        "secrets: [HF=hunter2]",
        "secrets: {HF: hunter2}",
        "secrets: hf_" + "hunter2" * 5,
        "secrets: HF\nenv: {HF: hunter2}",
    ],
)
def test_a_secret_pasted_into_the_file_is_refused_and_not_echoed(content):
    message = refusal(f"run: x\n{content}")
    assert ".env" in message
    assert "hunter2" not in message


def test_a_huge_file_is_refused():
    assert "limit of 1 MB" in refusal(b"#" * 2_000_000)


def test_long_commands_may_be_wrapped():
    assert load("run: python a.py\n  --lr 1 &&\n  python b.py").run == "python a.py --lr 1 && python b.py"
    for padding in range(60, 90):
        command = f"srun {'x' * padding} python a.py"
        assert load(yaml.safe_dump({"run": command})).run == command


def test_anchors_merge():
    assert load("run: x\nvars: {<<: {a: 1, b: &b 2}, a: 3, c: *b}").vars == {"a": "3", "b": "2", "c": "2"}


def test_the_default_name():
    assert load("run: x").name == "my project"
    assert load("run: x", file="configs/big:1.yaml").name == "big-1"


def test_later_layers_win():
    write("../system.yaml", "defaults: {account: system, qos: system, constraint: system, cpus: 1, time: 1}")
    write("../config.yaml", "defaults: {qos: user, constraint: user, cpus: 2, time: 2, env: {A: user, B: user}}")
    write("hpckit.yaml", "defaults: {constraint: project, cpus: 3, time: 3, gpus: 1}")
    found = load("run: x\ncpus: 4\ntime: 4\nenv: {B: file}\ngpus:", time="5")
    assert (found.account, found.qos, found.constraint, found.cpus, found.time) == ("system", "user", "project", 4, 300)
    assert found.env == {"A": "user", "B": "file"}
    assert found.gpus is None


def test_of_two_keys_that_exclude_each_other_the_later_wins():
    write("base.yaml", "run: x\nconda: a\nsbatch: {mem-per-cpu: 1G, gres: 'lscratch:5'}")
    found = load("extends: base.yaml\nvenv: b", mem="2G", gpus="1")
    assert (found.conda, found.venv.value, found.mem, found.sbatch) == (None, "b", 2048, {"gres": "lscratch:5"})


def test_paths_are_relative_to_the_file_that_names_them():
    write("base.yaml", "run: x\nconda: ./env\ninputs: [data, /big/data]\nvars: {a: 1, b: 2}")
    found = load("extends: ../base.yaml\nvars: {b: 3}", file="configs/one.yaml")
    assert (found.conda.value, found.inputs, found.vars) == ("../env", ("../data", "/big/data"), {"a": "1", "b": "3"})


def test_a_project_cannot_choose_storage():
    write("hpckit.yaml", "storage: /elsewhere")
    assert refusal("run: x").startswith("hpckit.yaml:1: a project cannot set `storage`")


def test_storage(monkeypatch):
    monkeypatch.setenv("USER", "ada")
    write("../config.yaml", "storage: /data/$USER/hpckit")
    assert load_config(Problems(), LOCAL_CALLER).storage == Path("/data/ada/hpckit")
    monkeypatch.setenv("HPCKIT_STORAGE", "/with $USER")
    assert load_config(Problems(), LOCAL_CALLER).storage == Path("/with $USER")
    monkeypatch.delenv("HPCKIT_STORAGE")
    write("../config.yaml", "\nstorage: $NOT_SET/hpckit")
    assert "config.yaml:2: $NOT_SET is not set" in refusal("run: x")


def test_storage_and_the_hub_cache_are_known_by_their_real_paths(tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(real := tmp_path.resolve() / "my project")
    monkeypatch.setenv("HOME", str(tmp_path / "link"))
    write("../config.yaml", "hub_cache: ~/hub")
    config = load_config(Problems(), LOCAL_CALLER)
    assert (config.storage, config.hub_cache) == (real / ".local/share/hpckit", real / "hub")
    monkeypatch.setenv("HPCKIT_STORAGE", str(tmp_path / "link/new"))
    assert load_config(Problems(), LOCAL_CALLER).storage == real / "new"


def test_set_changes_only_declared_vars():
    assert load("run: x\nvars: {lr: 1}", "lr=a=b c").vars == {"lr": "a=b c"}
    assert "Did you mean seed?" in refusal("run: x\nvars: {seed: 1}", "sed=2")
    assert "would change how the job runs" in refusal("run: x", "PATH=/x")
    assert "has no value" in refusal("run: x\nvars: {lr: 1}", "lr")


def test_a_command_declares_the_vars_that_it_names():
    problems = Problems()
    assert load_command(["echo", "${lr}"], Overrides({}, ["lr=1", "seed=1"]), problems, ())[0].vars == {"lr": "1"}
    with pytest.raises(InputError, match="no var called seed"):
        problems.raise_if_any()


def test_commas_without_spaces_are_fine_where_all_are_so():
    found = load("run: [echo,a,b]\nvars: {a: 1,b: 2}")
    assert (found.run, found.vars) == (("echo", "a", "b"), {"a": "1", "b": "2"})


def test_an_experiment_can_be_written_back_as_a_file():
    more = "models: [lab/m]\ndatasets: {repo: lab/d, config: [en]}\nwarn: {before: 5m, signal: USR1}\n"
    more += "metric: {name: loss, goal: min}\nresults: {push: lab/r}\nsweep: {params: {seed: 0..4, size: [a, b]}}\n"
    experiment = load(FULL + more)
    assert load(yaml.safe_dump(experiment.as_typed())) == experiment
