"""The user's own `prepare` command."""

import json
import shutil

import pytest

GET = """
    import os, pathlib
    pathlib.Path("data").mkdir(exist_ok=True)
    pathlib.Path("data/split").write_text(os.environ["split"])
    print("downloading with", os.environ["KEY"])
"""
SETTINGS = "prepare: python3 get.py\nrun: cat data/split\ninputs: [data]\nvars: {split: a, lr: 1}\nsecrets: [KEY]"


def test_it_runs_again_only_when_it_or_its_vars_change(local):
    local.write({"get.py": GET, "exp.yaml": SETTINGS, ".env": "KEY=a-secret-value"})

    def submit(*flags):
        done = local.hpckit("submit", "--follow", *flags)
        assert "a-secret-value" not in done.stderr
        return done.stdout.splitlines()[-1], "downloading with $KEY" in done.stderr

    local.hpckit("check")
    assert not (local.project / "data").exists()
    assert [submit(), submit(), submit("-s", "lr=2")] == [("a", True), ("a", False), ("a", False)]
    assert [submit("-s", "split=b"), submit()] == [("b", True), ("a", True)]
    local.write({"get.py": GET + "    # edited"})
    assert submit() == ("a", True)
    shutil.rmtree(local.project / "data")
    assert submit() == ("a", True)
    assert "downloading" in local.hpckit("prepare", "--force").stderr


def test_a_failure_queues_nothing_and_is_tried_again(local):
    local.write({"exp.yaml": "prepare: echo no route; exit 4\nrun: echo ran"})
    for _ in range(2):
        said = local.hpckit("submit", code=1).stderr
        assert "| no route\nexp.yaml:1: `prepare` exited with code 4" in said
    assert local.json("ps") == []


def test_it_does_not_run_for_a_job_that_is_refused(slurm):
    slurm.write({"exp.yaml": "prepare: touch ran\nrun: echo ran\ntime: 9d"})
    slurm.refused("submit")
    assert not (slurm.project / "ran").exists()


def test_a_committed_script_names_the_flags_that_prepare_needs(local):
    local.write({"sub/get.py": GET, "sub/exp.yaml": SETTINGS, ".env": "KEY=1"})
    local.commit()
    local.hpckit("render", "sub/exp.yaml", "-o", "job.sh", "-s", "split=b c", "-s", "lr=2")
    local.hpckit("prepare", "sub/exp.yaml")
    local.sh(local.call("bash", "job.sh", code=1).stderr.partition("internet: ")[2])
    assert local.sh("bash job.sh") == "b c"


@pytest.mark.parametrize("command", ["cd sub && bash get.sh", "./sub/get", 'bash "$dir/get.sh"'])
def test_an_edit_to_its_script_is_seen(local, command):
    local.write({"exp.yaml": f"prepare: |\n  {command}\nvars: {{dir: sub}}\nrun: echo"})
    for word in ("one", "two"):
        local.write({"sub/get.sh": f"echo {word}", "sub/get": f"#!/bin/sh\necho {word}"})
        (local.project / "sub/get").chmod(0o755)
        assert f"| {word}" in local.hpckit("prepare").stderr


@pytest.mark.parametrize(
    ("folder", "settings"), [("data", ""), ("data", "inputs: [data]"), ("cache", ""), (".", "")], ids=str
)
def test_a_waiting_run_keeps_what_was_made_for_it(local, folder, settings):
    made = f"prepare: mkdir -p {folder}; seq $n >{folder}/t.txt\nrun: wc -l <{folder}/t.txt\nvars: {{n: 1}}\n"
    local.write({"exp.yaml": made + settings, ".gitignore": "t.txt\ncache/"})
    held = local.submit("--hold", "-s", "n=10")
    assert local.finish("-s", "n=500")["text"] == "500\n"
    assert local.release(held)["text"] == "10\n"
    assert local.completed(*local.json("rerun", held["id"]))["text"] == "10\n"
    assert "`prepare` made the data with another n" in local.refused("rerun", held["id"], "-s", "n=3")


def test_submits_at_once_each_get_their_own_data(local):
    local.write({"exp.yaml": "prepare: mkdir -p data; seq $n >data/t.txt\nrun: wc -l <data/t.txt\nvars: {n: 1}"})
    rivals = [local.start("hpckit", "submit", "--json", "-s", f"n={n}") for n in (1, 2, 3, 4)]
    runs = [json.loads(rival.communicate()[0])[0] for rival in rivals]
    assert [local.completed(run)["text"] for run in runs] == ["1\n", "2\n", "3\n", "4\n"]


@pytest.mark.parametrize(
    ("command", "edit"),
    [
        ("cat raw/a.txt", "echo two >raw/a.txt"),
        ("cat raw/*.txt", "echo two >raw/b.txt"),
        ("xargs cat <list", "echo two >raw/a.txt"),
        ("python3 make.py", "echo two >raw/a.txt"),
        ("python3 make.py", "echo two >raw/b.txt"),
        ("python3 make.py", "echo 'END = \"two\"' >helper.py"),
        ("cat raw/a.txt", "echo by hand >data/t.txt; echo two >raw/a.txt"),
    ],
)
def test_it_runs_again_when_what_it_reads_changes(local, command, edit):
    program = (
        "import os, helper\nfor n in sorted(os.listdir('r' + 'aw')): print(open('r' + 'aw/' + n).read(), helper.END)"
    )
    local.write({"exp.yaml": f"prepare: mkdir -p data; {command} >data/t.txt\nrun: cat data/t.txt"})
    local.write({"raw/a.txt": "one\n", "make.py": program, "helper.py": "END = ''", "train.py": ""})
    local.write({"list": "raw/a.txt"})
    assert "two" not in local.finish()["text"]
    local.sh("echo edited >train.py; touch raw/a.txt data/t.txt new.py")
    assert "`prepare` has run before" in local.hpckit("submit", "--wait").stderr
    local.sh(edit)
    assert "two" in local.finish()["text"]


def test_a_committed_script_notices_an_included_requirements_file(local):
    local.write({"exp.yaml": "venv: all.txt\nrun: echo ran", "all.txt": '-r "more of.txt"', "more of.txt": ""})
    assert local.sh("hpckit render -o job.sh; hpckit prepare >&2; bash job.sh") == "ran\n"
    local.write({"more of.txt": "idna"})
    assert "hpckit prepare" in local.call("bash", "job.sh", code=1).stderr


def test_what_others_change_while_it_runs_is_not_taken_for_its_work(local):
    prepare = "mkdir -p data; cp raw.txt data/t.txt; bash ~/meanwhile"
    local.write({"meanwhile": "mkdir out; echo >out/last.pt; echo v2 >raw.txt; : >~/meanwhile"}, local.home)
    local.write({".gitignore": "data/\nout/", "raw.txt": "v1\n"})
    local.write({"exp.yaml": f"prepare: {prepare}\nrun: mkdir -p out; ls out; cat data/t.txt; touch out/last.pt"})
    assert [local.finish()["text"] for _ in range(2)] == ["v1\n", "v2\n"]
    assert "has run before" in local.hpckit("submit", "--wait").stderr


def test_a_job_does_not_get_newer_code_than_its_data_was_made_with(local):
    local.write({"meanwhile": "echo 'WORD = 22' >words.py; : >~/meanwhile"}, local.home)
    local.write({"words.py": "WORD = 1", "get.py": "import words; print(words.WORD)"})
    local.write({"exp.yaml": "prepare: python get.py >made; bash ~/meanwhile\nrun: cat made; python get.py"})
    assert "words.py changed while `prepare` ran" in local.refused("submit")
    assert local.finish()["text"] == "22\n22\n"


def test_it_may_patch_its_own_code(local):
    diff = "--- a/{0}\n+++ b/{0}\n@@ -1 +1 @@\n-print(1)\n+print(2)\n"
    prepare = "sed -i s/1/2/ c.yaml; patch -N m.py m.patch; patch -p1 <fixes/n; python n.py; cat c.yaml"
    local.write({"exp.yaml": f"prepare: {prepare}\nrun: python m.py; python n.py; cat c.yaml", "c.yaml": "1"})
    local.write(
        {"m.py": "print(1)\n", "n.py": "print(1)\n", "m.patch": diff.format("x"), "fixes/n": diff.format("n.py")}
    )
    assert local.finish()["text"].split() == ["2", "2", "2"]
    assert "`prepare` has run before" in local.hpckit("prepare").stderr  # A second `patch -N` would fail.


def test_it_runs_again_after_a_change_to_a_file_that_compiled_code_reads(local):
    program = "import sqlite3; print(sqlite3.connect('raw.db').execute('select count(*) from t').fetchone()[0])"
    local.write({"prep.py": program, "exp.yaml": "prepare: python prep.py >count\nrun: cat count"})
    for statement, count in (("create table t(x)", "0\n"), ("insert into t values (1)", "1\n")):
        local.call("python", "-c", f"import sqlite3; sqlite3.connect('raw.db').executescript({statement!r})")
        assert local.finish()["text"] == count
