"""Every command from the laptop, and what is sent."""

import json
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from support.site import until

LISTING = "find -L . -type f | sort"


def files_in(run):
    return {line.removeprefix("./") for line in run["text"].splitlines()}


def far_processes(lab):
    lines = (" ".join(p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"]))
    return [line for line in lines if str(lab.far.home) in line and "hpckit.server" in line]


def test_a_run_looks_the_same_from_both_ends(lab):
    exp = 'name: dit\nrun: test "$TOKEN" && cat ../words && exit $code\nvars: {code: 3}\nsecrets: [TOKEN]'
    lab.write({"sub/exp.yaml": exp, "words": "hello\n", ".env": "TOKEN=only-on-the-laptop\n", ".gitignore": ".env"})
    lab.write(
        {"config.yaml": (lab.home / ".config/hpckit/config.yaml").read_text() + "defaults: {mem: 300M}"},
        lab.home / ".config/hpckit",
    )
    lab.commit()
    assert "can run on" in lab.hpckit("check", cwd=lab.project / "sub").stdout
    assert "sub/exp.yaml" not in lab.refused("submit", "sub/exp.yaml", "--time", "9h")
    run = lab.ended(lab.submit(lab.project / "sub/exp.yaml", cwd=lab.home))
    assert (run["id"], run["cluster"], run["exit_code"], run["text"]) == ("lab:dit-1", "lab", 3, "hello\n")
    assert run["commit"] == lab.sh("git rev-parse HEAD").strip()
    assert lab.far.job_field(run, "MinMemory") == "300M"
    assert lab.json("ps") == [row | {"id": "lab:dit-1", "cluster": "lab"} for row in lab.far.json("ps")]
    for typed in ([], ["dit"], ["dit-1"], ["lab:dit-1"], run["job_ids"], ["dit-1", "--cluster", "lab"]):
        assert lab.json("show", *typed)["uuid"] == run["uuid"]
    assert "lab:dit-1" in lab.hpckit("why").stdout
    assert lab.hpckit("rerun", "-s", "code=0", "--follow").stdout.endswith("hello\n")
    held = lab.submit("sub", "--hold", "--after", "lab:dit-2")
    assert lab.json("cancel", held["id"])[0]["state"] == "CANCELLED"
    assert subprocess.run(["grep", "-rq", "only-on-the", lab.far.root, lab.storage]).returncode == 1
    assert lab.json("doctor", code=None)[0]["message"].startswith("cluster testcluster")
    assert "no cluster 'lap'. Did you mean lab?" in lab.refused("avail", "--cluster", "lap")


def test_runs_in_two_places(lab):
    here, there = lab.finish("-p", "local", "--", "true"), lab.finish("--", "true")
    assert "There is also lab:project-1" in lab.hpckit("show", here["id"]).stderr
    assert lab.json("show")["uuid"] == lab.json("show", "project")["uuid"] == there["uuid"]
    both = lab.json("wait", "local:project-1", "lab:project-1")
    assert [run["uuid"] for run in both] == [run["uuid"] for run in lab.json("ps")] == [here["uuid"], there["uuid"]]
    before = lab.sessions()
    assert len(lab.json("ps", "--cluster", "lab")) == 1
    assert lab.sessions() == before + 1
    lab.hpckit("cluster", "add", "-y", "twin", "login")
    lab.finish("-n", "b", "--", "true")
    lab.hpckit("ps")
    assert "lab:b-1 or twin:b-1" in lab.refused("cancel", "b-1")
    lab.switch_off_the_login_node()
    done = lab.hpckit("ps")
    assert "lab cannot be reached" in done.stderr
    assert "project-1" in done.stdout
    assert "lab cannot be reached" in lab.hpckit("submit", "--", "true", code=1).stderr


def test_only_what_changed_is_sent_and_the_rest_is_named(lab):
    lab.write({"exp.yaml": f"run: {LISTING}", "a.py": "1", "old/b.py": "2", "data/x.csv": "3", "#odd; name": ""})
    lab.write({".gitignore": "logs/\ndata/\n*.log", "logs/1": "", "model.ckpt": "w", "video.bin": b"0" * 11_000_000})
    lab.write({"kept.log": "", ".env": "A=b"})
    lab.sh("git init -q; git add -f kept.log; ln -s a.py link.py")
    done = lab.hpckit("submit", "--json")
    assert "skip   ignored: logs/\n" in done.stderr
    expected = {"exp.yaml", "a.py", "link.py", "old/b.py", "data/x.csv", ".gitignore", "kept.log", "#odd; name"}
    expected |= {"model.ckpt", "video.bin", ".env"}
    assert files_in(lab.completed(json.loads(done.stdout)[0])) == expected
    lab.sh("echo 22 >a.py; rm -r old")
    before = lab.sessions()
    done = lab.hpckit("submit", "--json")
    assert lab.sessions() == before + 2
    assert "1 file, 3 B, sent to lab" in done.stderr
    run = lab.completed(json.loads(done.stdout)[0])
    assert files_in(run) == expected - {"old/b.py"}
    assert Path(run["workdir"], "a.py").read_text() == "22\n"
    assert not Path(run["workdir"], "old").exists()
    assert "reads logs/1, which is ignored" in lab.refused("submit", "--dry-run", "--", "cat", "logs/1")


def test_inputs_choose_what_goes(lab):
    shared = lab.far.root / "imagenet"
    lab.far.write({"n01": ""}, shared)
    lab.write({"data/a.csv": "", "data/deep/b.csv": "", "data/c.raw": "", "models/one/w.pt": "", "models/two/w.pt": ""})
    lab.write({"exp.yaml": f"run: {LISTING}\ninputs: ['data/**/*.csv', models/one, {shared}]"})
    lab.write({".gitignore": "models/\ndata/"})
    assert "nothing matches the input" in lab.refused("submit", "--skip-data")
    chosen = {"exp.yaml", ".gitignore", "data/a.csv", "data/deep/b.csv", "models/one/w.pt"}
    assert files_in(lab.finish()) == chosen
    assert "note" not in lab.hpckit("submit", "--dry-run").stderr
    lab.sh("rm data/a.csv; touch data/new.csv")
    assert files_in(lab.finish("--skip-data")) == chosen
    assert "Gone here, but lab still keeps it: data/a.csv" in lab.hpckit("sync").stderr
    assert files_in(lab.finish()) == chosen - {"data/a.csv"} | {"data/new.csv"}
    assert "deleted on lab: data/a.csv" in lab.hpckit("sync", "--prune").stderr
    assert files_in(lab.finish()) == chosen - {"data/a.csv"} | {"data/new.csv"}


def test_each_run_keeps_the_data_and_the_dotenv_that_it_was_submitted_with(lab):
    lab.write({"data/a": "1", "data/b": "2", "pool/c": "3", "pool/d": "4", ".env": "LR=5", ".gitignore": "data/"})
    lab.write({"exp.yaml": "run: cat data/* .env; echo $WIDTH", "pool.yaml": "run: cat pool/*\ninputs: [pool]"})
    assert "reads WIDTH from your shell" in lab.hpckit("submit", "--hold", env={"WIDTH": "1"}).stderr
    held = lab.json("show")
    assert lab.finish("pool.yaml")["text"] == "34"
    lab.sh("printf 9 >data/a; rm data/b pool/d")
    assert lab.finish()["text"] == "9LR=5\n"
    assert lab.finish("pool.yaml")["text"] == "3"
    assert lab.release(held)["text"] == lab.completed(*lab.json("rerun", held["id"]))["text"] == "12LR=5\n"
    assert subprocess.run(["grep", "-rl", "--exclude=*.log", "LR=5", lab.far.root]).returncode == 1
    lab.write({".env": "LR=6"})
    assert "in .env, LR has another value" in lab.refused("rerun", held["id"])


def test_a_hosts_file_of_the_same_size_is_not_taken_for_the_same(lab):
    lab.write({"data/same": "aaa", "data/other": "bbb"})
    copy = Path(lab.json("sync", "--skip-data")["folder"])
    lab.far.write({"data/same": "aaa", "data/other": "xxx"}, copy)
    assert "lab has its own data/other, which" in lab.hpckit("sync").stderr


def test_data_that_was_changed_at_both_ends_is_refused(lab):
    lab.write({"exp.yaml": "run: cat data/x", "data/x": "first"})
    copy = Path(lab.json("sync")["folder"])
    lab.far.write({"data/x": "the host's"}, copy)
    lab.write({"data/x": "corrected"})
    assert "changed both here and on lab: data/x" in lab.refused("submit")
    lab.hpckit("submit", "--dry-run", "--skip-data")
    (copy / "data/x").unlink()
    assert lab.finish()["text"] == "corrected"


def test_data_on_the_cluster_outlives_the_laptops(lab):
    lab.write({"corpus/a.txt": "a", "data/m/config.yaml": "b", "data/x": "c"})
    lab.hpckit("sync")  # as code, as nothing lists it yet
    lab.write({"exp.yaml": "run: cat corpus/a.txt data/m/config.yaml data/x\ninputs: [corpus, data]"})
    assert lab.finish("--skip-data")["text"] == "abc"
    lab.sh("rm -r corpus data; ln -s /unplugged data")
    assert lab.finish()["text"] == "abc"


def test_a_transfer_that_broke_off_goes_on_and_spares_later_edits(lab):
    lab.write({"a.txt": "1", "b.txt": "1"})
    copy = Path(lab.json("sync")["folder"])
    lab.write({"a.txt": "22", "b.txt": "22"})
    lab.wrap("rsync", '"$real" "$@"; exit 12')
    assert "broke off" in lab.hpckit("sync", code=1).stderr
    (lab.bin / "rsync").unlink()
    lab.far.write({"a.txt": "edited there"}, copy)
    lab.write({"b.txt": "333"})
    assert "Changed both here and on lab: a.txt." in lab.refused("sync")
    lab.hpckit("sync", "--pull")
    assert lab.far.sh("cat a.txt b.txt", cwd=copy) == "edited there333"


def test_a_sleeping_laptop_does_not_keep_the_project_locked(lab):
    lab.write({"exp.yaml": "run: 'true'"})
    lab.wrap("rsync", "touch ~/sending; while [[ -e ~/sending ]]; do sleep 0.1; done")
    submit = lab.start("hpckit", "submit")
    until((lab.home / "sending").exists)
    (lab.bin / "rsync").unlink()
    ssh = next(child for child in psutil.Process(submit.pid).children() if child.name() == "ssh")
    with open(f"/proc/{ssh.pid}/fd/0", "wb"):
        submit.kill()
        submit.wait()
        assert "cut off queued nothing" in lab.hpckit("submit").stderr
    (lab.home / "sending").unlink()
    assert len(lab.far.slurm_jobs()) == 1


def test_the_clusters_own_data_is_never_overwritten(lab):
    lab.write({"exp.yaml": "run: cat data/x datasets/y", "data/x": "small ", "datasets/y": "sample"})
    copy = Path(lab.json("sync", "--skip-data")["folder"])
    lab.far.write({"real/x": "full "}, lab.far.home)
    lab.far.sh("ln -s ~/real data; mkdir datasets; printf set >datasets/y", cwd=copy)
    assert "lab has its own data, datasets/y" in lab.hpckit("sync", "--force").stderr
    assert lab.finish()["text"] == "full set"
    for sample in ("set", "s"):  # it is not taken over for once having looked the same
        lab.write({"datasets/y": sample})
        lab.hpckit("sync", "--prune")
    assert (copy / "datasets/y").read_text() == "set"


def test_a_value_of_the_wrong_type_hides_only_its_own_run(lab):
    lab.write({"exp.yaml": "run: echo"})
    damaged, whole = lab.submit("--hold"), lab.submit("--hold")
    lab.hpckit("cancel", damaged["id"], whole["id"])
    file = Path(damaged["dir"], "hpckit-run.json")
    record = json.loads(file.read_text())
    record["outcome"]["exit_code"] = "0"
    file.write_text(json.dumps(record))
    listed = lab.hpckit("ps")
    assert [line.split()[0] for line in listed.stdout.splitlines()[1:]] == [whole["id"]]
    assert f"The record of {damaged['id']} is damaged" in listed.stderr


def test_edits_on_the_cluster_are_not_lost(lab):
    lab.write({"exp.yaml": "run: cat a.txt", "a.txt": "first"})
    copy = Path(lab.json("sync")["folder"])
    lab.far.write({"a.txt": "fixed there", "new.py": "made there"}, copy)
    assert "Edited on lab: a.txt." in lab.hpckit("check").stderr
    assert lab.finish()["text"] == "fixed there"
    lab.hpckit("sync", "--pull")
    assert lab.sh("cat a.txt new.py") == "fixed theremade there"
    lab.write({"a.txt": "and then here"})
    assert "note" not in lab.hpckit("sync").stderr
    lab.far.write({"a.txt": "there again"}, copy)
    lab.write({"a.txt": "here too"})
    assert "Changed both here and on lab" in lab.refused("submit")
    lab.hpckit("sync", "--pull")
    assert lab.sh("cat a.txt a.txt.lab") == "here toothere again"
    assert "cut off" not in lab.hpckit("sync", "--force").stderr
    assert lab.finish()["text"] == "here too"


def test_models_are_fetched_there_and_their_pins_come_home(lab, server):
    commit = server.push("models/lab/tiny", {"config.json": "{}", "model.safetensors": "w"})
    lab.in_profile(f"export HF_ENDPOINT={server.url} HF_HUB_DISABLE_XET=1")
    lab.write({"exp.yaml": "run: cat $HF_HUB_CACHE/*/snapshots/*/config.json\nmodels: [lab/tiny]"})
    assert lab.finish()["text"] == "{}"
    assert commit in (lab.project / "hpckit.lock").read_text()
    server.push("models/lab/tiny", {"config.json": "[]", "model.safetensors": "w"})
    assert lab.finish()["text"] == "{}"
    lab.hpckit("hf", "fetch", "--update")
    assert lab.finish()["text"] == "[]"
    assert {row["repo"] for row in lab.json("hf", "list")} == {"lab/tiny"}


def test_an_env_shell_and_an_existing_script(lab):
    lab.far.sh("python3 -m venv --without-pip ~/env")
    lab.write({"exp.yaml": "run: x\nvenv: ~/env", "job.sbatch": "#!/bin/bash\n#SBATCH -o %j.log\necho $1 | tee made\n"})
    said = lab.hpckit("env", "shell", "--", "bash", "-c", "echo $VIRTUAL_ENV; exit 4", code=4).stdout
    assert said == f"{lab.far.home}/env\n"
    assert lab.finish("job.sbatch", "--", "two words")["text"] == "two words\n"
    assert lab.sh("cat hpckit-job.log work/made", cwd=lab.json("results", "pull")["folder"]) == "two words\n" * 2
    lab.write({".env": "LR=5", "t.py": "import dotenv", "job.sbatch": "#!/bin/bash\npython t.py\n"})
    assert "its program reads .env" in lab.refused("submit", "job.sbatch")


@pytest.mark.parametrize("step", ["scontrol", "sbatch"])
def test_a_lost_connection_gives_one_job_or_none(lab, step):
    far, gate = lab.far, lab.far.home / "gate"
    far.wrap(step, f'touch {gate}; while [[ -e {gate} ]]; do sleep 0.1; done; exec "$real" "$@"')
    lab.in_profile(f"PATH={far.bin}:$PATH")
    submit = lab.start("hpckit", "submit", "--hold", "--", "true")
    until(gate.exists)
    lab.drop_connections()
    assert "The next hpckit command says whether" in submit.communicate()[1]
    (far.bin / step).unlink()
    gate.unlink()
    if step == "sbatch":
        assert "cut off queued lab:project-1" in lab.refused("submit", "--hold", "--", "true")
    else:
        assert "cut off queued nothing" in lab.hpckit("ps").stderr
    until(lambda: not far_processes(lab))
    assert len(far.slurm_jobs()) == len(lab.json("ps")) == (step == "sbatch")
    assert "cut off" not in lab.hpckit("ps").stderr


def test_a_submit_that_has_not_noticed_the_loss_cannot_queue_later(lab):
    far, gate = lab.far, lab.far.home / "gate"
    lab.write({"exp.yaml": f"run: 'true'\nprepare: touch {gate}; while [[ -e {gate} ]]; do sleep 0.1; done"})
    submit = lab.start("hpckit", "submit")
    until(gate.exists)
    (ssh,) = psutil.Process(submit.pid).children()
    with open(f"/proc/{ssh.pid}/fd/0", "wb"):  # keeps the connection up, as a network that has gone silent does
        submit.kill()
        submit.wait()
        assert "cut off queued nothing" in lab.hpckit("ps").stderr
        assert far_processes(lab)
        gate.unlink()
        until(lambda: not far_processes(lab))
    assert not far.slurm_jobs()


def test_ctrl_c_leaves_nothing_on_the_login_node(lab):
    run = lab.submit("--", "echo up; sleep 100")
    for command in (["logs", "-f"], ["ps", "--watch"]):
        process = lab.start("hpckit", *command)
        next(line for line in process.stdout if "up" in line or "RUNNING" in line)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait() == 130
        until(lambda: not far_processes(lab))
    assert lab.show(run)["state"] == "RUNNING"
    assert lab.hpckit("attach", "--", "bash", "-c", "echo $SLURM_JOB_ID $PWD").stdout.split() == [
        *run["job_ids"],
        run["workdir"],
    ]


def test_results_come_home(lab):
    script = "mkdir out; echo 1 >out/1.ckpt; ln -s 1.ckpt out/last; echo 2 >$HPCKIT_RUN_DIR/x"
    lab.write({"exp.yaml": f"run: {script}", "code.py": ""})
    run = lab.finish()
    folder = Path(lab.json("results", "pull", run["id"])["folder"])
    assert folder == lab.project / "results/project-1"
    found = {str(path.relative_to(folder)) for path in folder.rglob("[!.]*") if path.is_file()}
    assert {"work/out/1.ckpt", "work/out/last", "x", "hpckit-job.log", "hpckit-job.sh", "hpckit-run.json"} <= found
    assert not found & {"work/code.py", "work/far", "PULL-INCOMPLETE"}
    assert lab.json("results", "pull")["fetched"] == 0
    lab.write({"x": "mine"}, folder)
    lab.far.write({"x": "newer", "work/out/1.ckpt": "newer"}, Path(run["dir"]))
    assert lab.json("results", "pull")["kept"] == ["x"]
    assert lab.sh("cat x work/out/last", cwd=folder) == "minenewer"
    assert "lab is up to date" in lab.hpckit("sync").stderr


def test_a_sweep_and_the_python_api_from_the_laptop(lab):
    lab.write({"exp.yaml": "run: echo loss=$n\nmetric: {name: loss, goal: min}"})
    lab.write(
        {"go.py": "import hpckit\nrun = hpckit.submit('exp.yaml', sweep={'n': [2, 1]})\nprint(run.id, run.wait())"}
    )
    assert lab.call("python", "go.py").stdout == "lab:project-1 COMPLETED\n"
    assert lab.json("show")["best"]["id"] == "lab:project-1.1"
    assert lab.hpckit("logs", "project-1.0").stdout == "loss=2\n"
    assert list(lab.json("metrics")) == ["lab:project-1.1", "lab:project-1.0"]
    assert Path(lab.json("results", "pull")["folder"], "trials/1/hpckit-job.log").read_text() == "loss=1\n"


def test_a_secret_of_the_laptops_shell_is_not_sent_in_a_command(lab):
    lab.env["MY_TOKEN"] = "hunter2-hunter2"
    lab.submit("--hold", "-s", "key=1", "--", "echo", "${key}")
    for words in (["submit", "--", "echo", "hunter2-hunter2"], ["rerun", "-s", "key=hunter2-hunter2"]):
        assert "the secret MY_TOKEN" in lab.refused(*words)
    lab.far.call("grep", "-r", "hunter2", lab.far.storage, code=1)


def test_verbose_shows_the_calls_on_the_host_but_no_secret(lab):
    lab.write({"exp.yaml": "run: 'true'\nsecrets: [WORD]", ".env": "WORD=only-on-the-laptop\n"})
    log = lab.hpckit("submit", "--hold", "--verbose").stderr
    assert "\nend    submit on lab  (" in log
    assert "\nlab: start  sbatch " in log
    assert "only-on-the-laptop" not in log
    assert "lab: start" not in lab.hpckit("ps").stderr


def test_verbose_hides_a_secret_of_the_hosts_profile(lab):
    lab.in_profile("export SITE_TOKEN=project-1")  # which is in the path of the run's script
    log = lab.hpckit("submit", "--hold", "--verbose", "--", "true").stderr
    calls = "\n".join(line for line in log.splitlines() if line.startswith("lab: "))
    assert "/runs/***/" in calls
    assert "project-1" not in calls


def test_a_pipeline_from_the_laptop(lab):
    study = """
        steps:
          search: {run: 'echo $x >model; echo loss:$x', metric: {name: loss, goal: min}, sweep: {params: {x: [2, 1]}}}
          eval: {after: search.best, run: cat model note >report}
    """
    lab.write({"study.yaml": study, "note": "first\n"})
    assert lab.submit("study.yaml", "--wait")["id"] == "lab:study-1"
    assert [(run["id"], run["state"]) for run in lab.json("ps")] == [("lab:study-1", "COMPLETED")]
    assert [step["id"] for step in lab.json("show", "study")["steps"]] == ["lab:study-1.search", "lab:study-1.eval"]
    assert "└─ eval" in lab.hpckit("show").stdout
    assert lab.hpckit("logs", "study-1.search.1").stdout == "loss:1\n"
    lab.write({"note": "second\n"})
    assert "the outputs of lab:study-1.search" in lab.hpckit("submit", "study.yaml", "--from", "eval", "-f").stderr
    lab.hpckit("results", "pull", "study")
    assert (lab.project / "results/study-2/steps/eval/work/report").read_text() == "1\nsecond\n"
    assert lab.submit("--after", "lab:study-1.search.best", "--wait", "--", "test", "${x}", "=", "1")["exit_code"] == 0
