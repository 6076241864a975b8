"""The command line itself: help, refusals, naming runs, completion."""

import importlib.util
import json
import re
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from support.site import need

from hpckit.cli.main import COMMANDS
from hpckit.cli.submit import submit


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_examples(local, command):
    assert f"Examples:\n    hpckit {command}" in local.hpckit(command, "--help").stdout


def test_a_misspelt_command(local):
    assert "Did you mean submit?" in local.refused("sumbit")


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["--help"], {"yaml", "psutil", "hpckit.core", "hpckit.cli.options"}),
        (["ps"], {"hpckit.script.render", "psutil", "hpckit.snapshot"}),
        (["submit", "--hold", "--", "true"], {"psutil", "dotenv", "pathspec", "difflib", "importlib.resources"}),
        (["submit", "--hold", "--", "true"], {"msgspec", "hpckit.core.status", "hpckit.explain"}),
    ],
)
def test_imports_stay_light(slurm, arguments, unwanted):
    report = slurm.call(sys.executable, "-X", "importtime", "-m", "hpckit", *arguments).stderr
    imported = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "click" in imported
    assert all(map(importlib.util.find_spec, unwanted)), "a renamed module would pass unchecked"
    assert not imported & unwanted


def test_init_writes_a_file_that_runs(local):
    local.write({"train.py": "print('trained')"})
    assert local.json("init")["created"]
    assert local.finish()["text"] == "trained\n"
    local.write({"exp.yaml": "mine"})
    local.hpckit("init", "-y")
    assert (local.project / "exp.yaml").read_text() == "mine"


def test_init_sets_storage_and_keeps_the_rest_of_the_config(local):
    del local.env["HPCKIT_STORAGE"]
    local.write({".config/hpckit/config.yaml": "# mine\ndefaults:\n  cpus: 2"}, local.home)
    for name in ("first", "with # and ' in it"):
        assert local.json("init", "--storage", local.root / name)["storage"] == str(local.root / name)
    assert (local.home / ".config/hpckit/config.yaml").read_text().startswith("# mine\ndefaults:\n  cpus: 2\n")


def test_every_file_is_checked_before_any_is_submitted(local):
    local.write({"good.yaml": "run: 'true'", "a.yaml": "run: x\nmem: lots", "b.yaml": "run: x\n\ntme: 1"})
    lines = local.refused("submit", "good.yaml", "a.yaml", "b.yaml", "god.yaml").splitlines()
    assert [line.split()[0] for line in lines] == ["a.yaml:2:", "b.yaml:3:", "god.yaml:", "Nothing"]
    assert "Did you mean good.yaml?" in lines[2]
    assert not local.storage.exists()
    assert [run["id"] for run in local.json("submit", "good.yaml", "good.yaml", "--wait")] == ["good-1", "good-2"]


def test_what_would_fail_after_the_wait_is_refused_now(local):
    local.write(
        {
            "exp.yaml": "run: echo 'open\nvenv: gone\nsecrets: [HF_TOKEN]\ninputs: [nothing]\ngpsu: 1",
            ".env": b"\nHF TOKEN",
        }
    )
    lines = local.refused("submit").splitlines()
    assert [line.split()[0] for line in lines] == [*(f"exp.yaml:{n}:" for n in range(1, 6)), "Nothing"]
    assert ".env:2 is not NAME=value" in lines[2]


def test_a_secrets_value_is_refused_where_it_would_be_stored(local):
    local.env["TOKEN"] = "hunter2-hunter2"
    local.write({"exp.yaml": "run: x\nvars: {key: none}\nsecrets: TOKEN"})
    messages = [local.refused(command, "-s", "key=hunter2-hunter2") for command in ("submit", "render")]
    local.write({"train.py": "login('hunter2-hunter2')"})
    messages.append(local.refused("submit"))
    assert all("the secret TOKEN" in message and "hunter2" not in message for message in messages)


def test_a_secret_of_one_file_stays_out_of_the_code_of_the_others(local):
    local.write({"a.yaml": "run: 'true'\nsecrets: KEY", "b.yaml": "run: 'true'", "keys.txt": "hunter2-hunter2"})
    local.write({"data/keys.txt": "hunter2-hunter2", ".gitignore": "data/"})
    local.hpckit("submit", "a.yaml", "b.yaml", "--wait", env={"KEY": "hunter2-hunter2"})
    assert [path.is_symlink() for path in local.storage.rglob("keys.txt")] == [True] * 4
    local.call("grep", "-r", "hunter2", local.storage, code=1)


def test_what_looks_like_a_variable_but_stays_text_gets_a_note(local):
    local.write({"exp.yaml": 'run: [echo, "${lrr}"]\nvars: {lr: 1}\nenv: {A: "${B:-c}", D: ~/x}'})
    notes = local.hpckit("render").stderr.splitlines()
    assert ["`${B:`" in notes[0], "`~/`" in notes[1], "Did you mean ${lr}?" in notes[2]] == [True] * 3


def test_a_dry_run_prints_the_script_and_stores_nothing(local):
    local.write({"exp.yaml": "run: echo hi"})
    script = local.hpckit("submit", "--dry-run").stdout
    assert local.json("submit", "--dry-run")[0]["text"] == script
    assert not local.storage.exists()
    assert Path(local.finish()["script"]).read_text() == script


def test_naming_a_run(local):
    first, second = local.finish("-n", "a", "--", "true"), local.finish("-n", "a", "--", "true")
    elsewhere = local.finish("-n", "b", "--", "true", cwd=local.home)
    for typed, run in {"a-1": first, "a": second, first["job_ids"][0]: first, first["dir"]: first}.items():
        assert local.json("show", typed)["id"] == run["id"]
    shutil.rmtree(local.storage / "index")
    assert (local.json("show")["id"], local.json("show", cwd=local.home)["id"]) == ("a-2", elsewhere["id"])
    assert "no runs yet" in local.refused("show", cwd=local.bin)
    assert "no run '../x'" in local.refused("show", "../x")
    assert "Missing argument" in local.refused("cancel")
    local.finish("-n", "a-1", "--", "true")
    assert f"{first['dir']} or a-1-1" in local.refused("cancel", "a-1")


def test_a_number_is_never_used_again(local):
    shutil.rmtree(local.finish("--", "true")["dir"])
    assert local.json("ps") == []
    assert local.finish("--", "true")["id"] == "project-2"


def test_ps_shows_the_unfinished_and_the_last_to_end(local):
    held, ended = local.submit("--hold", "-n", "held", "--", "true"), local.finish("--", "true")
    for number in range(2, 14):
        shutil.copytree(ended["dir"], local.storage / "runs" / f"project-{number}")
    shutil.rmtree(local.storage / "index")
    for _ in range(2):
        recent = [run["id"] for run in local.json("ps")]
        assert (len(recent), recent[0]) == (11, held["id"])
    assert len(local.json("ps", "-a")) == 14
    assert "JobHeldUser" in local.hpckit("ps").stdout


def test_a_damaged_or_later_record_hides_no_other_run(local):
    damaged, later, good = (Path(local.finish("--", "true")["dir"], "hpckit-run.json") for _ in range(3))
    damaged.write_text(damaged.read_text()[:50])
    later.write_text(json.dumps({"format": 2}))
    done = local.hpckit("ps", "--json")
    assert [run["id"] for run in json.loads(done.stdout)] == [good.parent.name]
    assert "project-1 is damaged" in done.stderr
    assert "Upgrade" in local.hpckit("show", "project-2", code=1).stderr


def test_keys_from_a_later_release_are_shown_past_but_not_rerun(local):
    file = Path(local.finish("--", "true")["dir"], "hpckit-run.json")
    record = json.loads(file.read_text())
    record["experiment"]["novel"] = record["outcome"]["novel"] = record["novel"] = 1
    file.write_text(json.dumps(record))
    assert "COMPLETED" in local.hpckit("show").stdout
    assert "`novel`" in local.refused("rerun")


def test_a_module_may_set_the_path_of_the_venv(local):
    local.write({"exp.yaml": "run: 'true'\nmodules: x\nvenv: $EBROOT/venv"})
    assert 'hpckit_use_venv "${EBROOT}/venv"' in local.hpckit("submit", "--dry-run").stdout


def test_logs(local):
    local.finish("--", "seq", "200000")
    assert local.hpckit("logs", "--tail", "2").stdout == "199999\n200000\n"
    assert local.json("logs", "--tail", "1")["text"] == "200000\n"
    piped = local.call("bash", "-c", "hpckit logs | head -n 1")
    assert (piped.stdout, piped.stderr) == ("1\n", "")


def test_storage_that_cannot_be_written(slurm):
    done = slurm.hpckit("submit", "--", "true", env={"HPCKIT_STORAGE": "/usr/hpckit"}, code=1)
    assert "/usr/hpckit: Permission denied" in done.stderr
    assert done.stderr.endswith("Nothing was submitted.\n")


COMPLETE = {
    "bash": 'source <(hpckit completion bash); COMP_WORDS=(hpckit $1 $2); COMP_CWORD=2; _hpckit_completion hpckit; echo "${COMPREPLY[@]}"',  # noqa: E501
    "fish": 'hpckit completion fish | source; complete -C "hpckit $argv"',
}


@pytest.mark.parametrize("shell", COMPLETE)
def test_completion(local, shell):
    need(shutil.which(shell), shell)
    local.finish("-n", "dit", "--", "true")
    name = ["bash"] if shell == "bash" else ["--"]
    assert local.call(shell, "-c", COMPLETE[shell], *name, "logs", "d").stdout.split() == ["dit", "dit-1"]
    assert local.call(shell, "-c", COMPLETE[shell], *name, "submit", "--dr").stdout.split()[0] == "--dry-run"


def test_zsh_loads_its_completion(local):
    need(shutil.which("zsh"), "zsh")
    script = 'autoload -U compinit; compinit -u; eval "$(hpckit completion zsh)"; echo $_comps[hpckit]'
    assert local.call("zsh", "-c", script).stdout == "_hpckit_completion\n"


def suggested(site, run):
    advice = site.hpckit("why", run["id"]).stdout
    return shlex.split(re.search(r"hpckit submit .*", advice)[0])[2:]


def test_the_command_that_why_suggests_has_every_flag(local):
    local.write({"exp.yaml": "run: python3 -c 'raise ValueError'\nvars: {lr: 1}"})
    first = local.finish("-n", "prep", "--", "true")
    flags = "-p local --gpu 0 --cpus 1 --mem 1G --time 5m --nodes 1 --max-price 1 --max-cost 2 -n fit -s lr=2"
    flags += " -A lab --qos high -C ib --array 3 --sbatch nice=1"
    flags += " --sweep seed=1,2 --parallel 1 --hold --no-check --skip-data --profiler cpu --after"
    run = local.submit("exp.yaml", *flags.split(), "prep")
    local.hpckit("release", run["id"])
    local.hpckit("wait", run["id"], code=1)

    def parsed(words):
        return submit.make_context("submit", words).params

    given = parsed(["exp.yaml", *flags.split(), first["id"]])
    assert parsed(suggested(local, {"id": f"{run['id']}.0"})) == given
    # --profile is --profiler cpu. The others say where and how the command itself runs, and -y may spend money.
    # --from is only for a pipeline, whose own tests check it.
    others = {"from_steps", "command", "profile", "cluster", "dry_run", "wait", "follow", "as_json", "yes"}
    assert {name for name, value in given.items() if not value} == others

    (again,) = local.json("rerun", run["id"], "--wait", code=1)
    kept = parsed(suggested(local, {"id": f"{again['id']}.0"}))
    assert (kept["after"], kept["parallel"], kept["hold"]) == ((first["id"],), 1, False)


def test_the_largest_var_that_is_accepted_reaches_the_program(local):
    local.write({"exp.yaml": f"run: printenv v | wc -c\nvars: {{v: {'x' * (128 * 1024 - 3)}}}"})
    assert local.finish()["text"].strip() == str(128 * 1024 - 2)
    local.write({"exp.yaml": f"run: printenv v\nvars: {{v: {'x' * (128 * 1024 - 2)}}}"})
    assert "v is over Linux's limit" in local.refused("submit")


def test_a_secret_that_the_shell_has_expanded_is_never_recorded(local):
    local.env["MY_TOKEN"] = "hunter2-hunter2"
    local.write({"exp.yaml": "run: 'true'\nvars: {key: none}", "job.sbatch": "#!/bin/sh\ntrue"})
    local.finish()
    for typed in (
        "submit -- echo --token $MY_TOKEN",
        "submit -s key=$MY_TOKEN",
        "submit --sweep key=a,$MY_TOKEN",
        "submit job.sbatch -- $MY_TOKEN",
        "rerun -s key=$MY_TOKEN",
    ):
        said = local.call("bash", "-c", f"hpckit {typed}", code=2).stderr
        assert "the secret MY_TOKEN" in said
        assert "hunter2" not in said
    assert local.finish("--", "echo ${#MY_TOKEN} characters")["text"] == "15 characters\n"
    local.call("grep", "-r", "hunter2", local.storage, code=1)


def test_windows_line_ends_and_curly_quotes_are_named(local):
    local.write({"go.sh": b"#!/bin/bash\r\necho hi\r\n", "go.py": b"#!/usr/bin/env python3\r\nprint(1)\r\n"})
    local.sh("chmod +x go.*")
    for command in ("./go.sh", "bash go.sh", "./go.py"):
        assert "has Windows line ends" in local.refused("submit", "--", *command.split())
    assert "note" not in local.hpckit("submit", "--dry-run", "--", "python3", "go.py").stderr
    local.write({"exp.yaml": "setup: source .env; source go.sh\nrun: python3 go.py --name “a b”"})
    local.write({".env": "PLAIN='a'\r\nKEY=“hunter2”\r\n".encode()})
    notes = local.hpckit("submit", "--dry-run").stderr
    for cause in ("`run` has curly quotes", "In .env, KEY is in curly quotes", "go.sh has Windows", ".env has Windows"):
        assert cause in notes
    assert "hunter2" not in notes
    assert "PLAIN" not in notes


def test_nodes_that_nothing_could_use_are_refused(slurm):
    slurm.write({"exp.yaml": "run: python3 train.py\npartition: a800", "train.py": "print(1)"})
    refusal = "--nodes: the command starts on one node, and nothing in it reaches the other."
    assert refusal in slurm.refused("submit", "--nodes", "2", "--gpu", "4")
    run = slurm.submit("--hold")
    assert refusal in slurm.refused("rerun", run["id"], "--nodes", "2")
    slurm.hpckit("submit", "--nodes", "2", "--dry-run", "--no-check")


@pytest.mark.parametrize("variable", ["HPCKIT_STORAGE", "HOME"])
def test_storage_behind_a_link_that_only_the_login_node_has(slurm, variable):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # each of the cluster's nodes has a /tmp of its own
        Path(folder).chmod(0o755)
        Path(folder, "link").symlink_to(slurm.home)
        slurm.env |= {"HPCKIT_STORAGE": None, variable: f"{folder}/link"}
        slurm.sh("python3 -m venv --without-pip ~/env")
        slurm.write({"exp.yaml": "run: echo hello\nvenv: ~/env"})
        run = slurm.finish()
    assert run["text"] == "hello\n"
    assert run["dir"].startswith(f"{slurm.home}/")


def test_submit_waits_for_its_own_run_if_another_is_named_like_its_id(local):
    local.submit("--hold", "-n", "dit-1", "--", "true")
    assert [run["id"] for run in local.json("submit", "-n", "dit", "--wait", "--", "true")] == ["dit-1"]
