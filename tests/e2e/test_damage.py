"""Stored files that were cut short, and output that goes to odd places."""

import json
import shutil
from pathlib import Path

import pytest
from support.console import Console
from support.site import need


@pytest.mark.parametrize(
    "damage", [lambda text: text[: len(text) // 2], lambda text: b"\0\xff" * 9], ids=["cut", "noise"]
)
def test_all_but_the_record_may_be_damaged(local, damage):
    local.write({"exp.yaml": "metric: loss\nrun: echo step=1 loss=2 | tee out$x"})
    run, sweep = local.finish("--", "echo step=1 loss=2 | tee out"), local.finish("--sweep", "x=1,2")
    files = [*local.storage.glob("runs/*/hpckit-events"), *local.storage.glob("runs/*/hpckit-usage-*")]
    files += [*local.storage.glob("index/**/*"), *local.storage.glob("counters/*"), *local.home.glob(".cache/**/*")]
    for file in filter(Path.is_file, [*files, Path(sweep["dir"], "hpckit-trials")]):
        file.write_bytes(damage(file.read_bytes()))
    assert [shown["state"] for shown in local.json("ps")] == ["COMPLETED"] * 2
    for command in (["show"], ["why"], ["logs"], ["results", "pull"]):
        for one in (run, sweep):
            local.hpckit(*command, one["id"])
    assert local.json("metrics", run["id"]) == {run["id"]: {"loss": [[1, 2]]}}
    assert local.finish("--", "true")["id"] == "project-3"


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
    assert "\x1b" not in json.dumps(local.json("why"), ensure_ascii=False) + local.hpckit("why").stdout

    console = Console(local)
    console.type("echo before; hpckit logs; echo after$?")
    console.sees("after0")
    assert "before\nred \ufffd end\nafter0\nhere$ \n" in console.screen().replace("here$\n", "here$ \n")
    assert "taken" not in local.call(*console.tmux, "display", "-p", "#T").stdout
