import json
import os
import signal
from pathlib import Path

import pytest
from support.providers import KEY
from support.renting import QUICK, WAITS, assert_all_is_well, is_at_home, let_it_end, on_its_disk, submit
from support.site import PATIENCE, until

TRAIN = """
import os, pathlib, sys, time
print("step=1 loss=2.5", open("data/in.txt").read(), open("data/made.txt").read(), os.environ["MY_TOKEN"][::-1])
print("gpus", os.environ["CUDA_VISIBLE_DEVICES"], "keys", [name for name in os.environ if "KEY" in name])
while not os.path.exists("/workspace/.go"):
    time.sleep(0.1)
pathlib.Path("result.txt").write_text("precious\\n")
pathlib.Path("data/cache.bin").write_text("in data")
pathlib.Path("pool/cache.bin").write_text("in an input")
pathlib.Path("/workspace/stray.pt").write_text("by a full path")
os.symlink("result.txt", "last.txt")
print("step=2 loss=1.5")
"""


def test_a_run_goes_out_and_comes_home(user, cloud):
    user.write({"train.py": TRAIN, "data/in.txt": "sent", ".env": "MY_TOKEN=the-jobs-secret\n", "notes.txt": KEY})
    keys = "secrets: [MY_TOKEN]\nprepare: printf made-on-${HOSTNAME:0:3} >data/made.txt\nmetric: loss\nqos: high\n"
    keys += "inputs: [pool]"
    user.write({"pool/in.txt": ""})
    user.write({"exp.yaml": f"name: job\ngpus: rtx4090\nrun: python train.py\nenv: {{OUT: ~/out}}\n{keys}"})
    done = user.hpckit("submit", "-p", cloud.name)
    assert done.stderr.count("In OUT, `~/` stays as text") == 1
    assert "at worst, as it ends within 7 hours. A kept disk costs $" in done.stderr
    assert f"Not used on {cloud.name}: qos." in done.stderr
    assert f"on {cloud.name}: 1 rtx4090 GPU, 6 hours." in done.stdout
    assert not (user.project / "data/made.txt").exists()
    assert cloud.only.order["image"] == "pytorch/pytorch:2.11.0-cuda12.8-cudnn9-runtime"

    until(lambda: "gpus 0 keys []" in user.hpckit("logs").stdout)
    assert "sent made-on-box terces-sboj-eht" in user.hpckit("logs").stdout
    header, row = user.hpckit("ps").stdout.splitlines()
    assert "COST" in header
    assert all(word in row for word in ("RUNNING", cloud.name, "loss 2.5", "/h"))
    assert user.json("why")["cause"] == "running"
    assert user.hpckit("attach", "--", "cat", "data/in.txt").stdout == "sent"
    assert "Still billed" in user.hpckit("cloud", "cost").stdout

    let_it_end(cloud.only)
    run = user.completed({"id": "job-1"})
    assert_all_is_well(user, cloud, run)
    assert Path(run["workdir"], "last.txt").readlink() == Path("result.txt")
    assert Path(run["dir"], "project/pool/cache.bin").read_text() == "in an input"
    assert user.show(run)["outputs"][0] == f"{run['workdir']}/data/cache.bin"
    assert os.listdir(Path(run["workdir"], "data")) == ["cache.bin"]
    assert Path(run["dir"], "workspace/stray.pt").read_text() == "by a full path"
    assert not Path(run["dir"], "project/pool/in.txt").exists()
    assert run["metric"]["value"] == 1.5
    assert not run["rental"]["is_billed"]
    assert "1.5" in user.hpckit("metrics").stdout
    user.hpckit("results", "pull")
    assert (user.project / "results/job-1/work/result.txt").read_text() == "precious\n"
    assert user.json("cloud", "cost")[0]["state"] == "destroyed"
    assert "the-jobs-secret" not in json.dumps([exchange.body for exchange in cloud.exchanges])
    assert cloud.name not in (user.home / ".ssh/hpckit/config").read_text()


def test_a_failure_comes_home_too_and_can_be_repeated_here(user, vast):
    run = user.ended(submit(user, vast, QUICK.replace(".txt", ".txt; python -c 'import absent'")))
    assert (run["state"], run["cause"]) == ("FAILED", "module_not_found")
    assert "list it under `pip`" in user.json("why")["advice"]
    assert_all_is_well(user, vast, run)
    assert "cannot resume a run" in user.refused("rerun", "--resume")
    user.write({"exp.yaml": "run: exit 9\n"})
    for flags in ((), ("-p", "local", "--gpu", "0")):
        assert is_at_home(user.ended(user.json("rerun", "job-1", *flags)[0]))
    assert len(vast.made) == 2


def test_a_cancelled_job_saves_and_is_fetched(user, cloud):
    command = "trap 'echo saved >ckpt; exit' TERM; echo precious >result.txt; sleep 999 & wait"
    run = submit(user, cloud, f'name: job\ngpus: 1\nrun: bash -c "{command}"\n')
    on_its_disk(cloud.only, "runs/*/work/result.txt")
    user.hpckit("results", "pull")
    assert (user.project / "results/job-1/work/result.txt").exists()
    assert user.json("cancel", "job")[0]["state"] == "CANCELLED"
    assert Path(run["workdir"], "ckpt").read_text() == "saved\n"
    assert_all_is_well(user, cloud, run)


def test_with_nobody_there_it_stops_and_keeps_its_disk(user, cloud):
    user.configure(**{cloud.name: {"linger": "3s"}})
    run = submit(user, cloud)
    until(lambda: cloud.only.state == "stopped", "the machine to stop itself")
    listed = user.hpckit("ps")
    assert "keeps its disk, at $1." in listed.stderr
    assert "ResultsOnDisk" in listed.stdout
    assert user.json("why")["cause"] == "results_on_disk"
    assert "no stray" in user.hpckit("cloud", "reap", "-y").stderr
    assert cloud.only.state == "stopped"

    cloud.can_start = False
    assert user.show(run)["rental"]["cost_is_at_most"]
    pull = user.start("hpckit", "results", "pull")
    assert any("cannot be started now" in line for line in pull.stderr)
    cloud.can_start = True
    pull.communicate(timeout=PATIENCE)
    assert pull.returncode == 0
    assert not user.show(run)["rental"]["cost_is_at_most"]
    assert_all_is_well(user, cloud, run)


def test_the_machine_ends_a_job_at_its_cost_cap(user, runpod):
    runpod.factor = 36 / 0.43  # a cent a second
    user.configure(runpod={"linger": "2s"})
    run = submit(user, runpod, WAITS, "-y", "--max-cost", "0.52")
    until(lambda: runpod.only.state == "stopped", "the machine to stop itself")
    assert float(on_its_disk(runpod.only, "done").with_name("used").readlink().name) <= 52
    run = user.ended(run)
    assert (run["state"], run["cause"]) == ("TIMEOUT", "rental_limit")
    assert_all_is_well(user, runpod, run)


def test_an_outbid_job_resumes(user, vast):
    user.configure(vast={"interruptible": True})
    script = "echo once >>attempts; echo attempt=$(wc -l <attempts) $MY_TOKEN; "
    user.env["MY_TOKEN"] = "short"
    run = submit(user, vast, WAITS.replace("run: ", f"requeue: 2\nsecrets: [MY_TOKEN]\nrun: {script}"))
    assert vast.only.order["price"] == pytest.approx(0.155 * 1.1)
    on_its_disk(vast.only, "runs/*/work/result.txt")
    vast.stop(vast.only, "outbid")
    assert (user.json("why")["cause"], user.show(run)["state"]) == ("outbid", "SUSPENDED")
    let_it_end(vast.only)
    vast.start(vast.only)
    run = user.completed(run)
    assert [attempt["state"] for attempt in run["attempts"]] == ["PREEMPTED", "COMPLETED"]
    assert "attempt=2 short" in run["text"]
    assert_all_is_well(user, vast, run)


def test_a_restart_does_not_run_the_job_again(user, cloud):
    run = submit(user, cloud, WAITS)
    on_its_disk(cloud.only, "runs/*/work/result.txt")
    cloud.stop(cloud.only)
    cloud.start(cloud.only)
    run = user.ended(run)
    assert (run["state"], run["reason"], run["text"].count("begun")) == ("NODE_FAIL", "MachineRestarted", 1)
    assert_all_is_well(user, cloud, run)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_an_interrupt_before_the_start_releases_the_machine(user, vast, number):
    vast.faults = ["never_starts"] * (number == signal.SIGHUP)
    user.write({"exp.yaml": QUICK + "prepare: touch /workspace/.preparing; sleep 999\n"})
    process = user.start("hpckit", "submit", "-p", "vast")
    until(lambda: vast.rented and (vast.only.fault or (vast.only.box.workspace / ".preparing").exists()))
    process.send_signal(number)
    assert "is destroyed" in process.communicate()[1]
    assert (process.returncode, vast.rented, user.json("ps")) == (130, [], [])


def test_pip_installs_into_the_images_python(user, vast, server):
    server.add_wheel("tinypackage", "1.0")
    vast.python, vast.ports = "pip", [int(server.url.rpartition(":")[2])]
    vast.variables = {"PIP_INDEX_URL": f"{server.mirror}/simple"}
    text = "name: job\ngpus: 1\nconda: mine\nrun: python -c 'import tinypackage'\npip: [tinypackage]\n"
    user.completed(submit(user, vast, text))
    user.write({"exp.yaml": text.replace("[tinypackage]", "[absent]")})
    assert "pip could not install absent" in user.hpckit("submit", "-p", "vast", code=1).stderr
    assert (len(vast.made), vast.rented) == (2, [])


def test_torchrun_and_a_sweep_use_all_gpus(user, vast):
    vast.python = "torch"
    run = user.completed(submit(user, vast, "gpus: 2\nlauncher: torchrun\nrun: echo rank $RANK of $WORLD_SIZE\n"))
    assert all(f"rank {rank} of 2" in run["text"] for rank in (0, 1))

    vast.python = "plain"
    command = "echo gpu=$CUDA_VISIBLE_DEVICES >out; echo score=$x; until [ -e /workspace/.go ]; do sleep 0.1; done"
    text = f"name: s\ngpus: 0.5\nmetric: {{name: score, goal: max}}\nrun: {command}\n"
    sweep = submit(user, vast, text, "--sweep", "x=1..5", "--parallel", "4")
    until(lambda: user.show(sweep)["trial_states"] == {"RUNNING": 4, "PENDING": 1})
    seen = [user.hpckit("attach", f"s-1.{n}", "--", "printenv", "CUDA_VISIBLE_DEVICES").stdout for n in range(4)]
    assert sorted(seen) == ["0\n"] * 2 + ["1\n"] * 2
    assert user.json("cancel", "s-1.4")[0]["state"] == "CANCELLED"
    let_it_end(vast.only)
    user.completed(sweep)
    shown = user.show(sweep)
    assert shown["best"]["params"] == {"x": "4"}
    used = sorted(Path(trial["workdir"], "out").read_text() for trial in shown["trials"][:4])
    assert used == ["gpu=0\n"] * 2 + ["gpu=1\n"] * 2
    assert not vast.rented


def test_a_debug_session(user, vast):
    user.write({"code.py": "first"})
    session = user.json("debug", "-p", "vast", "--gpu", "1")
    assert session["partition"] == "vast"
    user.write({"code.py": "edited", "notes.txt": KEY})
    assert user.json("debug")["uuid"] == session["uuid"]
    ssh = ["ssh", "-F", user.home / ".ssh/hpckit/connect-yes", session["ssh_alias"]]
    assert user.call(*ssh, f"cd {session['workdir']}; cat code.py; echo precious >found.txt").stdout == "edited"
    (run,) = user.json("debug", "--stop")
    assert Path(run["dir"], "project/found.txt").read_text() == "precious\n"
    assert (len(vast.made), vast.rented) == (1, [])


def test_a_rerun_on_a_new_machine_has_the_same_data_and_settings(user, vast):
    files = {"data/in.txt": "first\n", "weights.bin": b"w" * 11_000_000, ".gitignore": "data/"}
    user.write(files | {".env": f"LR=0.5\nOTHER_TOKEN=undeclared-value\nANY={KEY}\nHOOK=undeclared-value-2\n"})
    user.write(
        {"exp.yaml": "name: job\nrun: cat data/in.txt data/made; tr a-z A-Z <.env; wc -c <weights.bin; echo $WIDTH"}
    )
    user.sh("echo '\nprepare: echo made >data/made' >>exp.yaml")
    said = user.hpckit("submit", "-p", "vast", "--wait", env={"WIDTH": "1"}).stderr
    assert ".env is sent without OTHER_TOKEN" in said
    assert "The program reads WIDTH from your shell" in said
    user.write({"data/in.txt": "later\n", "weights.bin": ""})
    for place in ("vast", "local"):
        text = user.completed(*user.json("rerun", "job-1", "-p", place))["text"]
        assert text.startswith("first\nmade\nLR=0.5\n")
        assert "11000000" in text
        assert ("UNDECLARED-VALUE" in text, KEY.upper() in text) == (place == "local",) * 2


def test_a_rerun_refuses_other_data_from_prepare(user, vast):
    edits = "cat c.yaml; echo c.yaml | xargs sed -i s/1/2/"  # Elsewhere, this could be the user's edit.
    user.write({"exp.yaml": f"run: cat made\nprepare: date +%s%N >made; {edits}", "c.yaml": "1"})
    user.finish("-p", "vast")
    assert "`prepare` has made other data" in user.hpckit("rerun", code=None).stderr
    assert [lease["state"] for lease in user.json("cloud", "cost")] == ["destroyed"] * 2
