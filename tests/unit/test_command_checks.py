"""What is read out of a command before it is queued: pasted characters, secrets, and ways to other nodes."""

import os
from contextlib import nullcontext

import pytest

from hpckit.checks import idle_nodes, pasted_text
from hpckit.checks.installs import refuse_lasting_install
from hpckit.errors import InputError
from hpckit.snapshot.live_writes import written_by_commands
from hpckit.snapshot.program import Program
from hpckit.spec.experiment import Experiment
from hpckit.spec.problems import BadValue
from hpckit.spec.project import Source
from hpckit.spec.typed_secrets import refuse_secrets

RANDOM = "q7Lm2Xw9Rt4Zb8Nc1Vd6Kp3"


@pytest.mark.parametrize(
    ("run", "cause"),
    [
        ("python a.py --name “a b”", "curly quotes"),
        ("python a.py --name=‘a’", "curly quotes"),
        (("python", "a.py", "--name=“a", "b”"), "curly quotes"),
        ("python a.py —lr 1", "long dash"),
        (("python", "a.py", "–lr", "1"), "long dash"),
        ("python\xa0a.py", "no-break space"),
        ('echo "she said “no” —twice\xa0"', None),
        ("echo ' “a”' # “b”", None),
        ("cat <<END\n“a”\nEND\necho it’s 1–2", None),
        (("echo", "she said “no”"), None),
    ],
)
def test_pasted_characters_are_named_where_they_change_the_meaning(run, cause):
    notes = list(pasted_text.in_experiment(Experiment("", run)))
    assert [cause in note for note in notes] == ([True] if cause else [])


def test_a_var_in_curly_quotes_is_named():
    experiment = Experiment("", "x", vars={"name": "“a b”", "prompt": "“No”, she said"})
    assert [note.split()[0] for note in pasted_text.in_experiment(experiment)] == ["name"]


@pytest.mark.parametrize(
    ("name", "value", "is_secret"),
    [
        ("MY_TOKEN", "supersecret", True),
        ("WANDB_API_KEY", "0123456789abcdef", True),
        ("db_password", "open sesame!", True),
        ("OPENAI_KEY", f"sk-{RANDOM}", True),
        ("METRIC_KEY", "val_top1_accuracy_ema_2", False),
        ("EOS_TOKEN", "endoftext", False),
        ("INSTANCE_TOKEN", "sksperson", False),
        ("IMAGE_TOKEN", "<|image_1|>", False),
        ("SSH_PRIVATE_KEY", "/home/ada/.ssh/id_ed25519", False),
        ("MAX_TOKENS", "100000000", False),
        ("COMMIT", RANDOM, False),
    ],
)
@pytest.mark.parametrize("place", ["shell", ".env"])
def test_only_a_secrets_value_is_refused_in_a_command(tmp_path, monkeypatch, place, name, value, is_secret):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {"HOME": "/home/ada"} | ({name: value} if place == "shell" else {}))
    (tmp_path / ".env").write_text(f"{name}='{value}'" if place == ".env" else "")
    with pytest.raises(InputError, match=f"the secret {name},") if is_secret else nullcontext():
        refuse_secrets(["python", "a.py", f"--option={value}"], [])


@pytest.mark.parametrize(
    ("command", "is_secret"),
    [
        (f"login --token hf_{RANDOM}", True),
        (f"python a.py --verbose --wandb-api-key={RANDOM}", True),
        (f"env HF_TOKEN={RANDOM} python a.py", True),
        (f"python a.py --cache-key {RANDOM} --tokenizer {RANDOM}", False),
        ("python a.py --token secrets/the-token-of-2024.txt", False),
    ],
)
def test_a_secret_from_a_variable_that_is_not_exported_is_known_by_its_option(command, is_secret):
    with pytest.raises(InputError, match="a secret, which would be recorded") if is_secret else nullcontext():
        refuse_secrets(command.split(), [])


FILES = {
    "train.py": "import helper",
    "helper.py": "print(1)",
    "spawn.py": "import subprocess\nsubprocess.run(['srun', 'hostname'])",
    "one.sh": "set -e\nsource .venv/bin/activate\nfor i in 1 2; do python train.py; done",
    "all.sh": "srun python train.py",
}


@pytest.mark.parametrize(
    ("run", "is_idle"),
    [
        ("python train.py --lr=1", True),
        ("nvidia-smi; A=1 python -u -m train >log || true", True),
        ("torchrun --nproc_per_node=4 train.py", True),
        ("bash one.sh", True),
        ("hostname", True),
        ("srun python train.py", False),
        ("mpirun python train.py", False),
        ("bash all.sh", False),
        ("python spawn.py", False),
        ("python -m installed.launcher", False),
        ("site-launcher python train.py", False),
        ("python train.py; bash /opt/start.sh", False),
        ("sleep 1d", False),
    ],
)
def test_nodes_are_idle_only_if_nothing_could_reach_them(tmp_path, run, is_idle):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    experiment = Experiment("", run, nodes=3)
    program = Program.of(experiment, Source(tmp_path, tmp_path), FILES)
    with pytest.raises(BadValue, match="reaches the other 2") if is_idle else nullcontext():
        idle_nodes.check(experiment, program)
    idle_nodes.check(Experiment("", run, nodes=3, launcher="srun"), program)


@pytest.mark.parametrize(
    ("command", "is_refused"),
    [
        ("pip install -e .", True),
        ("cd ..; python -m pip install --no-deps -e '.[dev]' && python a.py", True),
        ("uv pip install --editable=third_party/lib", True),
        ("pip3 install -e $PWD", True),
        ("python setup.py develop", True),
        ("pip install -ve $(pwd) && python a.py --target-kl 1 --prefix a", True),
        ("bash go.sh", True),
        ("pip install -r requirements.txt", True),
        ("make train", False),
        ("python a.py || echo 'did you pip install -e . ?'", False),
        ("pip install --prefix $TMPDIR -e .", False),
        ("uv sync --frozen", True),
        ("uv sync --no-install-project", False),
        ("# pip install -e .\ntrue", False),
        ("pip install -e /home/ada/lib", False),
        ("pip install -e git+https://example.org/lib#egg=lib", False),
        ("pip install numpy; python a.py -e 3", False),
        ("python -m venv $TMPDIR/env; . $TMPDIR/env/bin/activate; pip install -e .", False),
    ],
)
def test_a_job_may_not_point_the_users_env_at_its_own_copy(tmp_path, command, is_refused):
    (tmp_path / ".venv").mkdir()
    files = {"go.sh": "pip install -e .", "Makefile": "all:\n\tpip install -e .", "requirements.txt": "six\n-e ."}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(BadValue, match="once by hand") if is_refused else nullcontext():
        refuse_lasting_install(Experiment("a", command), Program(Source(tmp_path, tmp_path), files, command, {}))


@pytest.mark.parametrize(
    ("command", "written"),
    [
        ("python a.py 2>/dev/null >>data/a.bin", "data/a.bin"),
        ("echo | tee data/*.bin", "data/a.bin"),
        ("cp /shared/a.bin data/ 2>/dev/null", "data/a.bin"),
        ("cp -t data /shared/a.bin", "data/a.bin"),
        ("cp -r /shared/data .", "data/a.bin data/images"),
        ("cd data; echo >a.bin", "data/a.bin"),
        ('cd "$(dirname "$0")"; dd if=/dev/zero of=data/a.bin', "data/a.bin"),
        ("wget -O data/a.bin URL", "data/a.bin"),
        ("curl --output data/a.bin URL", "data/a.bin"),
        ("rm -r data/images/*", "data/images"),
        ("mv new.png data/images", "data/images"),
        ("rm data/a.bin; mv other data/a.bin", ""),
        ("cp notes.txt $FILE data/", ""),
        ("cp data/a.bin $SLURM_TMPDIR/a.bin", ""),
        ("cp --target-directory=/tmp data/a.bin", ""),
        ("rsync -at data /tmp --exclude data/a.bin", ""),
        ("cd /node/disk; cat /shared/a.bin >data/a.bin", ""),
        ("sort data/a.bin >sorted; head <data/a.bin 2>&1", ""),
    ],
)
def test_which_commands_write_to_live_data(tmp_path, command, written):
    (tmp_path / "data/images").mkdir(parents=True)
    program = Program(Source(tmp_path, tmp_path), (), command, {})
    assert written_by_commands(program, {"data/a.bin", "data/images"}) == written.split()
