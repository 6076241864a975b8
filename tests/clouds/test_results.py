import json
import time
from pathlib import Path

import pytest
from support.renting import QUICK, WAITS, assert_all_is_well, let_it_end, on_its_disk, submit
from support.server import TOKEN
from support.site import until

PUSHES = "results: {push: ada/r}\n"


@pytest.fixture
def hub(user, vast, server):
    variables = {"HF_ENDPOINT": server.url, "HF_HUB_DISABLE_XET": "1"}
    user.env |= variables | {"HF_TOKEN": TOKEN}
    vast.variables, vast.ports = variables, [int(server.url.rpartition(":")[2])]
    user.configure(vast={"linger": "3s"})
    return server


def test_results_that_are_on_the_hub_need_no_machine(user, vast, hub):
    hub.push("models/org/tiny", {"config.json": "{}"})
    run = submit(user, vast, QUICK.replace(".txt", ".txt; ls $HF_HUB_CACHE") + PUSHES + "models: [org/tiny]")
    until(lambda: not vast.rented, "the machine to destroy itself")
    assert "Export HF_TOKEN" in user.hpckit("ps", env={"HF_TOKEN": None}).stderr
    run = user.completed(run)
    assert (run["push"], "models--org--tiny" in run["text"]) == ("pushed", True)
    assert "org/tiny" in (user.project / "hpckit.lock").read_text()
    assert not list(user.storage.glob("hub/models*"))
    assert_all_is_well(user, vast, run)


def test_a_file_that_the_hub_does_not_take_keeps_the_disk(user, vast, hub):
    run = submit(user, vast, QUICK.replace(".txt", ".txt; mkdir .cache; echo kept >.cache/x") + PUSHES)
    until(lambda: vast.only.state == "stopped", "the machine to stop itself")
    assert_all_is_well(user, vast, user.completed(run))
    assert Path(run["workdir"], ".cache/x").read_text() == "kept\n"


def test_a_push_that_is_all_that_is_left_says_what_it_lacks(user, vast, hub):
    run = submit(user, vast, QUICK.replace(".txt", ".txt; mkdir .cache; echo kept >.cache/x") + PUSHES)
    until(lambda: vast.only.state == "stopped", "the machine to stop itself")
    vast.destroy(vast.only)
    said = user.hpckit("wait", run["id"], code=None).stderr
    assert ".cache" in said.partition("lacks:")[2]
    assert Path(user.show(run)["workdir"], "result.txt").is_file()


def test_a_push_that_was_cut_off_does_not_hold_up_the_fetch(user, vast, hub):
    run = submit(user, vast, WAITS + PUSHES)
    root = on_its_disk(vast.only, "runs/*/work/result.txt").parents[3]
    vast.stop(vast.only)
    (root / "ended").write_text(json.dumps({"state": "COMPLETED"}))
    assert_all_is_well(user, vast, user.completed(run))


def test_a_venv_in_the_working_folder_hides_no_result(user, vast):
    command = "mkdir lib /workspace/out; touch pyvenv.cfg lib/big.so; ln -s /workspace/out linked; echo a >linked/a"
    run = user.completed(submit(user, vast, QUICK.replace("run: ", f"run: {command}; ")))
    assert_all_is_well(user, vast, run)
    assert sorted(path.name for path in Path(run["workdir"]).rglob("*")) == ["a", "linked", "result.txt"]


def test_files_that_cannot_be_gathered_keep_the_disk(user, vast):
    run = submit(user, vast, QUICK.replace("run: ", "run: touch $HPCKIT_RUN_DIR/workspace /workspace/a.pt; "))
    assert "outside its folder is still there" in user.hpckit("wait", code=1).stderr
    assert "cannot be gathered" in Path(run["log"]).read_text()
    assert vast.only.state == "stopped"


def test_a_network_volume_keeps_no_secret_and_nothing_that_was_fetched(user, runpod):
    user.env["MY_TOKEN"] = "the-jobs-secret"
    user.configure(runpod={"volume": "v1"})
    run = submit(user, runpod, WAITS + "secrets: [MY_TOKEN]\n")
    root = on_its_disk(runpod.only, "runs/*/work/result.txt").parents[3]
    assert not (root / "secrets.json").exists()
    let_it_end(runpod.only)
    assert_all_is_well(user, runpod, user.completed(run))
    assert not (root / "runs").exists()
    assert not (run["dir"] / "home").exists()

    user.configure(runpod={"volume": "v1", "linger": "1s"})
    submit(user, runpod)
    until(lambda: not runpod.rented, "the pod to destroy itself")
    assert user.json("why")["cause"] == "results_on_volume"


def test_files_in_odd_places_come_home(user, vast):
    files = "/workspace/.hidden/a /workspace/same $HPCKIT_RUN_DIR/workspace/same ../../above /workspace/.cache/big"
    files += " /workspace/.hidden/.cache/ckpt"
    command = f"for f in {files}; do mkdir -p ${{f%/*}}; echo ${{f:0:12}} >$f; done; ln -s same /workspace/last"
    run = user.completed(submit(user, vast, QUICK.replace("run: ", f"run: {command}; ")))
    home = Path(run["dir"], "workspace")
    assert sorted(path.name for path in home.iterdir()) == [".hidden", "above", "last", "same", "same.outside"]
    assert (home / ".hidden/.cache/ckpt").is_file()
    assert (home / "last").readlink() == Path("same")
    assert (home / "same.outside").read_text() == "/workspace/s\n"


def test_what_a_job_writes_outside_the_workspace_comes_back(user, runpod):
    files = "~/out/best.pt ~/.cache/chat/last.pt ~/.cache/pip/wheel ~/.triton/kernel ~/.netrc"
    files += " /scratch/ada/best.pt /opt/ml/model.pt /tmp/spill /etc/setting /dstack/profile /.launch/key"
    command = f"for f in {files}; do mkdir -p ${{f%/*}}; echo a >$f; done"
    run = user.completed(submit(user, runpod, QUICK.replace("run: ", f"run: {command}; ")))
    home = Path(run["dir"], "home")
    fetched = sorted(str(path.relative_to(home)) for path in home.rglob("*") if path.is_file())
    assert fetched == ["_cache/chat/last.pt", "out/best.pt"]
    elsewhere = Path(run["dir"], "elsewhere")
    fetched = sorted(str(path.relative_to(elsewhere)) for path in elsewhere.rglob("*") if not path.is_dir())
    assert fetched == ["opt/ml/model.pt", "scratch/ada/best.pt"]


def test_any_command_fetches_a_stopped_machine_before_it_expires(user, vast):
    run = submit(user, vast)
    on_its_disk(vast.only, "done")
    vast.stop(vast.only)
    assert "It expires on" in user.hpckit("ps").stderr
    assert vast.only.state == "stopped"

    vast.end_date = time.time() - 1
    copy = f"vastai copy C.{vast.only.id}:/workspace/{vast.only.label}/runs/job-1/ local:job-1"
    assert copy in user.hpckit("wait", code=1).stderr
    assert "has expired" in user.hpckit("why").stdout
    assert not vast.calls("PUT /api/v0/instances")

    vast.end_date = time.time() + 86400
    assert "COMPLETED" in user.hpckit("ps").stdout
    assert_all_is_well(user, vast, run)
