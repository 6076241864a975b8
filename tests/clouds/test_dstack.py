import json
import os
import shutil
from pathlib import Path

import pytest
from support.console import Console
from support.dstack import COMMAND, Dstack
from support.renting import QUICK, WAITS, is_at_home, submit
from support.server import TOKEN
from support.site import until

from hpckit.agent.dstack_task import TaskMonitor
from hpckit.backends.table import Feature
from hpckit.core.push import Pushed
from hpckit.runs.run import Run
from hpckit.runs.status import Status
from hpckit.runs.store import Store
from hpckit.util.caller import LOCAL_CALLER

PUSHES = "results: {push: ada/r}\n"


@pytest.fixture
def dstack(user, server):
    stand_in, hub = Dstack(user.root / "dstack"), {"HF_ENDPOINT": server.url, "HF_HUB_DISABLE_XET": "1"}
    user.write({"dstack": COMMAND.format(url=stand_in.url)}, user.bin)
    (user.bin / "dstack").chmod(0o755)
    user.env |= stand_in.env | hub | {"HF_TOKEN": TOKEN}
    stand_in.variables, stand_in.ports = hub, [int(server.url.rpartition(":")[2])]
    yield stand_in
    stand_in.close()


def test_a_task_ends_and_pushes_well_before_dstack_would_kill_it(user, dstack):
    run = submit(user, dstack, WAITS + PUSHES, "--max-cost", "0.1245")
    assert (dstack.task["max_duration"], TOKEN in json.dumps(dstack.task)) == ("640s", False)
    assert dstack.task["resources"]["shm_size"] == "16384MB"
    assert user.ended(run)["cause"] == "rental_limit"
    assert is_at_home(run)
    assert "Nothing is being billed" in user.hpckit("cloud", "cost").stdout


def test_a_cancel_that_may_lose_results_needs_a_yes(user, dstack):
    submit(user, dstack, WAITS + PUSHES)
    until(lambda: "begun" in user.hpckit("logs").stdout)
    assert "cannot log in" in user.refused("attach")
    run = Run.load(user.storage / "runs" / "job-1", LOCAL_CALLER)
    assert run.record["scheduler"] == "cloud"
    assert (run.supports(Feature.SHELL), run.supports(Feature.MULTI_NODE)) == (False, True)
    elsewhere = user.hpckit("ps", env={"DSTACK_PROJECT": "another"})
    assert ("RUNNING" in elsewhere.stdout, "another key or project" in elsewhere.stderr) == (True, True)
    said = user.hpckit("cancel", "job", code=1).stderr
    assert all(words in said for words in ("10 seconds to push", "hpckit cloud reap -y job-1"))
    assert (user.json("show")["state"], dstack.stopped) == ("RUNNING", set())
    console = Console(user)
    console.type("hpckit cancel job")
    console.sees("Cancel it?")
    console.type("y")
    console.sees("only the log is left")
    console.sees("CANCELLED")


def test_a_task_that_the_list_leaves_out_can_be_ended(user, dstack):
    submit(user, dstack, WAITS + PUSHES)
    assert "lists only its newest 100 runs" in user.hpckit("cloud", "reap", code=1).stderr
    shutil.rmtree(user.storage)
    user.hpckit("cloud", "reap", "-y", f"dstack-{dstack.task['name']}")
    assert dstack.stopped == {dstack.task["name"]}


def test_what_a_task_writes_to_its_home_or_to_a_cache_is_pushed(user, dstack):
    command = "mkdir -p ~/.cache/chat .cache; echo a >~/a.pt; echo b >~/.cache/chat/b.pt; echo c >.cache/c.pt"
    command += "; touch $HPCKIT_RUN_DIR/elsewhere /a.pt"  # This cannot be gathered, and the rest is still pushed.
    run = user.completed(submit(user, dstack, f"gpus: 1\nrun: {command}\n{PUSHES}"))
    paths = ("home/a.pt", "home/_cache/chat/b.pt", "work/_cache/c.pt")
    assert [Path(run["dir"], path).read_text() for path in paths] == ["a\n", "b\n", "c\n"]


def test_a_push_outlasts_minutes_without_the_hub(local, monkeypatch):
    local.write({"exp.yaml": "run: echo a >a.pt"})
    run = Run.load(Path(local.finish()["dir"]), LOCAL_CALLER)
    run.record["experiment"]["results"] = {"push": "ada/r", "private": True}
    (local.storage / "job.json").write_text("{}")
    slept = []

    def push_run(*_):
        if sum(slept) < 300:
            raise OSError("The Hub is down.")
        return Pushed("", "", "", 1, 1, {})

    monkeypatch.setattr("time.sleep", slept.append)
    monkeypatch.setattr("hpckit.core.push.push_run", push_run)
    assert TaskMonitor(Store(local.storage, LOCAL_CALLER), run)._push(Status("COMPLETED"))


def test_torchrun_spans_its_nodes(user, dstack):
    dstack.python = "torch"
    script = "import torch, torch.distributed as d\nd.init_process_group('gloo')\nd.all_reduce(t := torch.ones(1))\n"
    script += "for name in (f'shard{d.get_rank()}', 'same'): print(d.get_rank(), file=open(name, 'w'), end='')\n"
    user.write({"sum.py": script + "print('sum', t.item())\nd.destroy_process_group()\n"})
    run = submit(user, dstack, "nodes: 2\ngpus: 1\nlauncher: torchrun\nrun: python sum.py\n" + PUSHES, "-y")
    user.hpckit("wait")
    assert "[rank0]:sum 2.0" in Path(run["log"]).read_text()
    assert user.show(run)["rental"]["price_per_hour"] == 1.4
    paths = ("work/shard0", "work/shard1", "work/same", "nodes/1/work/same")
    assert [Path(run["dir"], path).read_text() for path in paths] == ["0", "1", "0", "1"]


@pytest.mark.parametrize("commits", [0, 99])
def test_a_failure_on_another_node_fails_the_run(user, dstack, server, commits):
    server.commits_left = commits
    dstack.python = "torch"
    command = "run: test $RANK = 0 && sleep 999\n"
    run = submit(user, dstack, f"nodes: 2\ngpus: 1\nlauncher: torchrun\n{command}{PUSHES}", "-y")
    assert user.json("wait", code=1)[0]["state"] == "FAILED"
    assert (user.show(run)["state"], user.show(run)["reason"]) == ("FAILED", "AnotherNodeFailed")
    assert f"dstack logs {dstack.task['name']} --job 1" in user.hpckit("why").stdout


@pytest.mark.parametrize(
    ("own", "of_run", "of_first_node", "state"),
    [
        ("COMPLETED", "job_failed", "done_by_runner", "FAILED"),
        ("COMPLETED", "job_failed", "max_duration_exceeded", "COMPLETED"),
        ("CANCELLED", "job_failed", "max_duration_exceeded", "TIMEOUT"),
        ("CANCELLED", "stopped_by_user", "terminated_by_user", "CANCELLED"),
    ],
)
def test_dstack_knows_better_why_it_ended_a_task(user, dstack, own, of_run, of_first_node, state):
    job = {"termination_reason": of_first_node}
    dstack.ending = {"status": "failed", "termination_reason": of_run, "latest_job_submission": job}
    submit(user, dstack, (QUICK if own == "COMPLETED" else WAITS) + PUSHES)
    if own == "CANCELLED":
        until(lambda: "begun" in user.hpckit("logs").stdout)
        (dstack.tasks[dstack.task["name"]][0].workspace / "interrupt").touch()
    assert user.json("wait", code=int(state != "COMPLETED"))[0]["state"] == state


def test_what_dstack_cannot_do_is_said_first(user, dstack):
    user.write({"exp.yaml": QUICK})
    assert "the outputs would be lost" in user.refused("submit", "-p", "dstack", "-y")
    user.write({"exp.yaml": QUICK + PUSHES})
    assert "need `launcher: torchrun`" in user.refused("submit", "-p", "dstack", "-y", "--nodes", "2")
    assert "cannot log in" in user.refused("debug", "-d", "-p", "dstack")
    user.write({"data/noise.bin": os.urandom(3 * 10**6)})
    assert "most of all in data/noise.bin" in user.refused("submit", "-p", "dstack", "-y")
    assert not dstack.tasks
