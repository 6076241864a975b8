"""Nothing is lost, no job is doubled, and the message names the cause."""

import itertools
import json
import re
import socket
import subprocess
from pathlib import Path

import pytest
from support.site import SLURM_CONF, small_disk

# hpckit, killed just before the Nth thing that it changes or starts.
KILLED_AT = """
import os, sys
from hpckit.__main__ import main
left = int(sys.argv.pop(1))
def count(event, arguments):
    global left
    is_writing = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if is_writing or event in ("os.mkdir", "os.rename", "os.link", "os.symlink", "os.remove", "subprocess.Popen"):
        left -= 1
        if left < 0:
            os.kill(os.getpid(), 9)
sys.addaudithook(count)
main()
"""


def test_a_submit_that_is_killed_at_any_step(slurm):
    slurm.write({"exp.yaml": "run: cat a.txt", "a.txt": "whole"})
    slurm.hpckit("submit", "--dry-run")  # fills the caches in the home
    known = []
    for step in itertools.count():
        storage = slurm.env["HPCKIT_STORAGE"] = str(slurm.root / f"storage-{step}")
        killed = slurm.call("python", "-c", KILLED_AT, step, "submit", "--hold", code=None)
        assert killed.returncode in (0, -9), killed.stderr
        slurm.hpckit("submit", "--hold")
        listed = slurm.hpckit("ps", "--json")
        assert not listed.stderr
        known += [job for run in json.loads(listed.stdout) for job in run["job_ids"]]
        assert {file.read_text() for file in Path(storage).glob("code/[!.]*/a.txt")} == {"whole"}
        if not killed.returncode:
            break
    assert step > 15
    assert sorted(known) == sorted(slurm.slurm_jobs())


def test_fifty_submits_at_once(slurm):
    slurm.write({"exp.yaml": "run: 'true'", "train.py": "pass"})
    submits = [slurm.start("hpckit", "submit", "--hold") for _ in range(50)]
    assert {process.communicate()[0].split()[0] for process in submits} == {f"project-{n}" for n in range(1, 51)}
    assert sorted(job for run in slurm.json("ps") for job in run["job_ids"]) == sorted(slurm.slurm_jobs())
    assert len(slurm.slurm_jobs()) == 50
    assert len(list((slurm.storage / "code").iterdir())) == 1


@pytest.mark.parametrize(
    ("fault", "cause"), [("head -c 9M /dev/zero >filler", "No space left"), ("mount -o remount,ro .", "Read-only")]
)
def test_storage_that_is_full_or_read_only(slurm, fault, cause):
    with small_disk(slurm.storage, "4m"):
        slurm.write({"exp.yaml": "run: 'true'"})
        ended, held = slurm.finish("-p", "local", "--", "echo", "kept"), slurm.submit("--hold")
        subprocess.run(fault, shell=True, cwd=slurm.storage)
        said = slurm.hpckit("submit", code=1).stderr
        assert all(words in said for words in (str(slurm.storage), cause, "Nothing was submitted"))
        assert [run["state"] for run in slurm.json("ps")] == ["COMPLETED", "PENDING"]
        assert slurm.hpckit("logs", ended["id"]).stdout == "kept\n"
        assert slurm.json("why", held["id"])["cause"] == "held"
        assert slurm.json("cancel", held["id"])[0]["state"] == "CANCELLED"
        assert slurm.slurm_jobs() == held["job_ids"]


def test_a_run_outlives_a_restart_of_the_controller(mini):
    run = mini.submit("--", "echo begun; until [ -e ~/go ]; do sleep 0.1; done")
    mini.logged(run, "begun")
    mini.cluster.stop_controller()
    waiting = mini.start("hpckit", "wait")
    assert any("does not answer" in line for line in waiting.stderr)
    mini.cluster.start_controller()
    (mini.home / "go").touch()
    waiting.communicate()
    assert (waiting.returncode, mini.slurm_jobs()) == (0, run["job_ids"])


@pytest.mark.parametrize("is_slow", [False, True], ids=["down", "slow"])
def test_accounting_that_does_not_answer_ends_no_run(slurm, is_slow):
    run = slurm.submit("--hold", "--", "true")
    with socket.socket() as database:  # it refuses connections, or takes them and says nothing
        database.bind(("127.0.0.1", 0))
        if is_slow:
            database.listen()
        address = f"AccountingStorageHost=127.0.0.1\nAccountingStoragePort={database.getsockname()[1]}\n"
        settings = re.sub(r"(?m)^AccountingStorage(Host|Port)=.*\n", "", SLURM_CONF.read_text())
        slurm.write({"slurm.conf": settings + address}, slurm.home)
        slurm.wrap("sacct", 'SLURM_CONF=~/slurm.conf exec "$real" "$@"')
        slurm.wrap("squeue", "true")  # as if the controller had forgotten the job
        done = slurm.hpckit("ps", "--json")
    assert "may be out of date" in done.stderr
    assert not json.loads(done.stdout)[0]["finished"]
    for wrapper in slurm.bin.iterdir():
        wrapper.unlink()
    slurm.release(run)
