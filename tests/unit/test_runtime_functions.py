"""The fixed shell functions of job scripts, called one at a time."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest
from hypothesis import example, given, strategies

from hpckit.script import quoting
from hpckit.script.prepared import AssetPaths
from hpckit.script.render import RunPaths, render_prepared, render_session
from hpckit.script.runtime import above_runtime, functions, functions_for
from hpckit.spec.env_files import EnvSpec
from hpckit.spec.experiment import Experiment
from hpckit.spec.project import Source
from hpckit.spec.site import Site
from hpckit.util.files import data_folder

FILES = sorted((data_folder("sbatch_templates") / "runtime").glob("*.sh"))
SOURCE_ALL = "".join(f"source {quoting.word(file)}\n" for file in FILES)


def bash(code, cwd=None, prelude=SOURCE_ALL, **variables):
    env = {"PATH": os.environ["PATH"], **{name: str(value) for name, value in variables.items()}}
    return subprocess.run(["bash", "-c", prelude + code], cwd=cwd, env=env, capture_output=True, text=True)


def test_a_script_gets_each_function_as_bash_reads_it_from_the_files():
    from_files = bash("declare -f").stdout
    assert bash("declare -f", prelude="\n".join(functions().values()) + "\n").stdout == from_files
    assert len(re.findall(r"(?m)^hpckit_\w+\(\)", "".join(file.read_text() for file in FILES))) == len(functions())


def test_a_function_brings_those_that_it_calls_unless_they_are_ruled_out():
    known = functions()
    assert functions_for("hpckit_note_start") == [known["hpckit_note"], known["hpckit_note_start"]]
    assert functions_for("hpckit_note_start", {"hpckit_note"}) == [known["hpckit_note_start"]]


@given(strategies.lists(strategies.text(strategies.sampled_from("ab $`'\"\\*~{}[]()=,#\n"), max_size=12), min_size=1))
@example(["[0]=a", "", "x" * 200, "a,b"])
def test_an_array_holds_its_texts_as_typed(texts):
    assert bash(f"a={quoting.array(texts)}; printf '%s\\0' \"${{a[@]}}\"", prelude="").stdout.split("\0")[:-1] == texts


@pytest.mark.parametrize(
    ("arguments", "variables", "code", "said"),
    [
        ("'lr=a $b'", {}, 0, "a $b\n"),
        ("", {"lr": "stray"}, 0, "default\n"),
        ("", {"lr": "2", "SLURM_EXPORT_ENV": "ALL,lr=2"}, 0, "2\n"),
        ("lr=3", {"lr": "2", "SLURM_EXPORT_ENV": "ALL,lr=2"}, 0, "3\n"),
        ("lr", {}, 2, "'lr' sets no var. Write NAME=VALUE, for one of: lr seed.\n"),
        ("'lr seed=1'", {}, 2, "'lr seed=1' sets no var. Write NAME=VALUE, for one of: lr seed.\n"),
        ("seed=1", {}, 2, "seed is swept, or chooses what is prepared. Render again with -s seed=1.\n"),
        ("--fast lr=4 x=1", {"hpckit_takes_arguments": 1}, 0, "4\n"),
    ],
)
def test_arguments_set_vars(arguments, variables, code, said):
    settings = "set -e; hpckit_vars=(lr seed) hpckit_fixed_vars=(seed)"
    done = bash(
        f'{settings}; hpckit_read_arguments {arguments}; lr=default; hpckit_override_vars; echo "$lr"', **variables
    )
    assert (done.returncode, done.stdout + done.stderr) == (code, said)


def test_only_stars_and_question_marks_match_files(tmp_path):
    for name in ("a1", "[a]1", "b c1", "d\\e1"):
        (tmp_path / name).touch()
    code = r"""
        shopt -s nullglob
        hpckit_find_paths '[a]*' 'b c?' 'd\e*' 'none*' '[new]' ''
        printf '%s\n' "${paths[@]}"
    """
    assert bash(code, tmp_path).stdout.splitlines() == ["[a]1", "b c1", "d\\e1", "[new]"]


@pytest.mark.parametrize(("keep", "path"), [("all", "/usr/bin:/bin"), ("conda", "BASE/bin:/usr/bin:/bin")])
def test_isolation_keeps_conda_only_for_a_job_that_needs_it(tmp_path, keep, path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/conda").touch(0o755)
    shell = {"PATH": f"/v/bin:{tmp_path}/bin:/usr/bin:/bin", "VIRTUAL_ENV": "/v", "CONDA_PREFIX": tmp_path}
    done = bash(f'set -e; hpckit_isolate {keep}; echo "$PATH$VIRTUAL_ENV$CONDA_PREFIX"', **shell)
    assert done.stdout == path.replace("BASE", str(tmp_path)) + "\n"


def test_the_prepared_file_activates_an_env_with_no_function_of_the_script(tmp_path):
    hooks = tmp_path / "etc/conda/activate.d"
    hooks.mkdir(parents=True)
    (hooks / "a.sh").write_text("false\nexport HOOK=$#$NEVER_SET")
    text = render_prepared(
        Experiment("x", "true", conda=EnvSpec("env.yml")),
        Source(tmp_path, tmp_path),
        AssetPaths(tmp_path, {"HF_HUB_CACHE": "/a b"}),
        [],
        [],
    )
    code = f'set -eu\n{text}echo "$HOOK $HF_HUB_CACHE ${{PATH%%:*}}"'
    assert "the built environment is gone" in bash(code, prelude="").stderr
    (tmp_path / "hpckit-env.json").touch()
    assert bash(code, prelude="").stdout == f"0 /a b {tmp_path}/bin\n"


@pytest.mark.parametrize(
    ("slurm_says", "state", "pause", "calls"),
    [
        ("RUNNING/None/N/A", "", "", ""),
        ("RUNNING/None/N/A", "hpckit_warned=1", "time_limit", "requeue incomplete 7_2\n"),
        ("RUNNING/None/2026-01-01T00:00:00", "", "preempted", "requeue incomplete 7_2\n"),
        ("COMPLETING/TimeLimit/N/A", "hpckit_ending=1", "time_limit", "requeue 7_2\n"),
        ("COMPLETING/None/N/A", "hpckit_warned=1", "", ""),
        ("RUNNING/None/N/A", "hpckit_warned=1; touch done", "", ""),
        ("RUNNING/None/N/A", "hpckit_warned=1 SLURM_RESTART_COUNT=1", "time_limit", ""),
    ],
)
def test_only_a_paused_job_with_restarts_left_is_requeued(tmp_path, slurm_says, state, pause, calls):
    code = f"""
        squeue() {{ echo {slurm_says}; }}
        scontrol() {{ echo "$@" >&2; }}
        {state}
        hpckit_restarts=1 HPCKIT_DONE_FILE=done
        hpckit_requeue_if_paused >/dev/null
        echo "$hpckit_pause"
    """
    done = bash(code, tmp_path, SLURM_CLUSTER_NAME="c", SLURM_JOB_ID=9, SLURM_ARRAY_JOB_ID=7, SLURM_ARRAY_TASK_ID=2)
    assert (done.stdout, done.stderr) == (f"{pause}\n", calls)


@pytest.mark.parametrize(
    ("events", "variables", "code"),
    [
        ("", {}, 0),
        ("1 start 7 n\n", {}, 1),
        ("1 start 7 n\n", {"SLURM_RESTART_COUNT": 1}, 1),
        ("1 start 7 n\n", {"SLURM_RESTART_COUNT": 1, "hpckit_restarts": 2}, 0),
        (None, {}, 1),
    ],
)
def test_a_run_starts_once_unless_it_may_be_requeued(tmp_path, events, variables, code):
    if events is not None:
        (tmp_path / "events").write_text(events)
    done = bash("hpckit_exit_unless_first", tmp_path, hpckit_events="events", HPCKIT_RUN_DIR=".", **variables)
    assert done.returncode == code


@pytest.mark.parametrize("name", ["USR1", "INT", "TERM"])
def test_a_signal_for_the_whole_job_is_not_repeated_when_the_witness_is_late(tmp_path, name):
    """The witness is stopped from before the signal until after the wrapper has asked it."""
    script = f"""
import os, signal
signals = [signal.SIG{name}, signal.SIGURG]
signal.pthread_sigmask(signal.SIG_BLOCK, signals)
print("ready", flush=True)
while signal.sigwait(signals) != signal.SIGURG:
    os.write(1, b"caught\\n")
"""
    code = f"""
        exec 7>&1
        echo() {{
          if [[ $1 == ready ]]; then builtin echo "$BASHPID" >witness; fi
          builtin echo "$@"
          if [[ $1 == {name} ]]; then builtin echo asked >&7; fi
        }}
        hpckit_command={quoting.array([sys.executable, "-c", script])}
        hpckit_run_existing
    """
    argv = ["bash", "-c", SOURCE_ALL + code]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True, cwd=tmp_path, start_new_session=True) as wrapper:
        try:
            assert wrapper.stdout.readline() == "ready\n"
            witness = int((tmp_path / "witness").read_text())
            os.kill(witness, signal.SIGSTOP)
            os.killpg(wrapper.pid, signal.Signals[f"SIG{name}"])
            assert {wrapper.stdout.readline() for _ in range(2)} == {"caught\n", "asked\n"}
            os.kill(witness, signal.SIGCONT)
            wrapper.send_signal(signal.SIGURG)  # Only the wrapper gets this one, so it must pass it on.
            assert wrapper.stdout.read() == ""
        finally:
            os.killpg(wrapper.pid, signal.SIGKILL)


def test_a_session_is_told_where_conda_is(tmp_path, monkeypatch):
    (tmp_path / "conda").touch(0o755)
    monkeypatch.setenv("CONDA_EXE", str(tmp_path / "conda"))
    folders = dict.fromkeys(["dir", "log", "manifest", "runtime", "project"], tmp_path)
    run = RunPaths(**dict.fromkeys(RunPaths._fields) | folders | {"id": "x-1"})
    script = render_session(Experiment("x", "", conda=EnvSpec("ml")), Source(tmp_path, tmp_path), Site(), run, 0)
    assert bash('echo "$hpckit_conda_program"', prelude=above_runtime(script) + "\n").stdout == f"{tmp_path}/conda\n"


def test_the_setup_of_a_session_gets_a_var_whose_name_is_no_variable(tmp_path):
    folders = dict.fromkeys(["dir", "log", "manifest", "runtime", "project"], tmp_path)
    run = RunPaths(**dict.fromkeys(RunPaths._fields) | folders | {"id": "x-1"})
    experiment = Experiment("x", "", vars={"batch-size": "8"}, args="flags", setup="echo ${batch-size}; exit")
    script = render_session(experiment, Source(tmp_path, tmp_path), Site(), run, 0)
    assert bash("hpckit_experiment", prelude=above_runtime(script) + "\n").stdout == "8\n"


def test_a_session_keeps_its_variables_after_a_setup_that_changes_ifs(tmp_path):
    code = r"""
        hpckit_start_terminal() { :; }
        hpckit_start_sshd() { :; }
        hpckit_private=. hpckit_kept_variables=(a b)
        touch left
        IFS=$'\n\t'
        hpckit_run_session
    """
    assert bash(code, tmp_path).returncode == 0
    (tmp_path / ".bashrc").write_text("a=other b=other")
    done = bash('source ./.zshrc; echo "$a $b"', tmp_path, HOME=tmp_path, a=1, b=2)
    assert done.stdout == "1 2\n"


def test_a_cached_model_counts_only_if_it_is_known_to_be_whole(tmp_path):
    commit, repo = "a" * 40, tmp_path / "models--a--b"
    for name in (f"snapshots/{commit}/config.json", f"trees/{commit}.json"):
        (repo / name).parent.mkdir(parents=True)
        (repo / name).touch()

    def use(options=""):
        code = f"hpckit_use_cached_models {options} a/b@{commit}"
        return bash(code, HF_HUB_CACHE=tmp_path, HPCKIT_RUN_DIR=tmp_path / "run")

    refusal = use()
    assert refusal.returncode == 1  # It has neither a list of the commit's files nor weights.
    weights = repo / f"snapshots/{commit}/model.safetensors"
    weights.touch()
    assert use().returncode == 0
    (repo / "shard.incomplete").touch()
    assert use().returncode == 1
    bash(refusal.stderr.splitlines()[1], prelude="hf() { :; }; ")
    assert use().returncode == 0
    files = {"config.json": {"size": 0}, "unet/model.safetensors": {"size": 9}}
    (repo / f"trees/{commit}.json").write_text(json.dumps({"format_version": 1, "files": files}, indent=1))
    assert [use(options).returncode for options in ("", "'--include=*.json'", "--exclude=unet")] == [1, 0, 0]
