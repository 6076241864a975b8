"""Stored files that were cut short, and output that goes to odd places."""

import json
import shutil
from pathlib import Path

import pytest
from support.console import Console
from support.site import need, small_disk


@pytest.mark.parametrize(
    "damage", [lambda text: text[: len(text) // 2], lambda text: b"\0\xff" * 9], ids=["cut", "noise"]
)
def test_notes_indexes_and_caches_may_be_damaged(local, damage):
    local.write({"exp.yaml": "metric: loss\nrun: echo step=1 loss=2 | tee out$x"})
    run, sweep = local.finish("--", "echo step=1 loss=2 | tee out"), local.finish("--sweep", "x=1,2")
    files = [*local.storage.glob("runs/*/hpckit-events"), *local.storage.glob("runs/*/hpckit-usage-*")]
    files += [*local.storage.glob("index/**/*"), *local.storage.glob("counters/*"), *local.home.glob(".cache/**/*")]
    for file in filter(Path.is_file, files):
        file.write_bytes(damage(file.read_bytes()))
    assert [shown["state"] for shown in local.json("ps")] == ["COMPLETED"] * 2
    for command in (["show"], ["why"], ["logs"], ["results", "pull"]):
        for one in (run, sweep):
            local.hpckit(*command, one["id"])
    assert local.json("metrics", run["id"]) == {run["id"]: {"loss": [[1, 2]]}}
    assert local.finish("--", "true")["id"] == "project-3"


@pytest.mark.parametrize(
    "damage", ["truncate -s 250", "truncate -s 0", """sed -i 's/"trial":1/"trial":"1"/; s/"value":null/"value":"x"/'"""]
)
def test_a_damaged_journal_is_named_and_no_trial_runs_twice(local, damage):
    sweep = local.finish("--sweep", "x=1..3", "--", "echo $x >>out")
    local.sh(f"{damage} {sweep['dir']}/hpckit-trials")
    assert "hpckit-trials is damaged" in local.hpckit("show").stderr
    assert "is damaged" in local.hpckit("rerun", "--failed", code=1).stderr
    assert sorted(file.read_text() for file in Path(sweep["dir"]).glob("trials/*/work/out")) == ["1\n", "2\n", "3\n"]


def test_a_record_of_the_wrong_shape_hides_no_other_run(local):
    good, bad = (local.submit("--hold", "--", "true") for _ in range(2))
    text = (file := Path(bad["dir"], "hpckit-run.json")).read_text()
    changes = [{"job_ids": None}, {"created": "1"}, {"earlier": 3}, {"outcome": {"state": 5}}, {"scheduler": "x"}]
    for damaged in (*(json.dumps(json.loads(text) | change) for change in changes), text[:-99]):
        file.write_text(damaged)
        listed = local.hpckit("ps", "--json")
        assert [run["id"] for run in json.loads(listed.stdout)] == [good["id"]]
        assert bad["id"] in listed.stderr
    assert f"job {bad['job_ids'][0]}," in listed.stderr


@pytest.mark.parametrize("flags", [(), ("--sweep", "x=1..99", "--parallel", "1")])
def test_storage_that_fills_under_a_job_is_named(local, flags):
    with small_disk(local.storage, "2m"):
        local.hpckit("submit", "--wait", *flags, "--", "head -c 5M /dev/zero >big$x 2>&-", code=1)
        assert local.json("why")["cause"] == "disk_full"


def test_gc_keeps_the_code_of_a_run_whose_record_is_damaged(local):
    local.write({"a.txt": "needed"})
    Path(local.submit("--hold", "--", "cat", "a.txt")["dir"], "hpckit-run.json").write_text("{")
    local.hpckit("gc", "-y", "--older-than", "0", code=None)
    assert [file.read_text() for file in local.storage.glob("code/*/a.txt")] == ["needed"]


@pytest.mark.parametrize("way", [">&-", "2>&-", ">/dev/full", "2>/dev/full", "2>&1 | true"])
def test_output_that_nobody_takes_costs_no_job(local, way):
    said = local.call("bash", "-c", f"hpckit submit -- true {way}; hpckit ps --json {way}", code=None).stderr
    assert "Traceback" not in said
    assert "Exception" not in said
    assert local.json("wait")[0]["id"] == "project-1"


def test_a_log_cannot_steer_the_terminal(local):
    need(shutil.which("tmux"), "tmux")
    noise = b"\x1b]0;taken\x07\x1b[2J\x1b[6n\x1b[31mred\x1b[0m \xff\x00\x0e end\n"
    local.write({"noise": noise})
    local.ended(run := local.submit("--", "cat noise >>$HPCKIT_RUN_DIR/copy; exit 1"))
    Path(run["log"]).write_bytes(noise)
    assert local.hpckit("logs").stdout.encode(errors="surrogateescape") == noise
    assert "\x1b" not in "".join(local.json("why")["excerpt"]) + local.hpckit("why").stdout

    console = Console(local)
    console.type("echo before; hpckit logs; echo after$?")
    console.sees("after0")
    assert "before\nred \ufffd end\nafter0\nhere$ \n" in console.screen().replace("here$\n", "here$ \n")
    assert "taken" not in local.call(*console.tmux, "display", "-p", "#T").stdout
