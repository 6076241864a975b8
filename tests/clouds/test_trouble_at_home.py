"""A machine is neither lost nor left running when the files at home are damaged, gone or cannot be written."""

import shutil
import subprocess

import pytest
from support.providers import KEY
from support.renting import WAITS, assert_all_is_well, let_it_end, on_its_disk, submit
from support.site import small_disk


@pytest.mark.parametrize("damage", ["rm -r cloud", "truncate -s 20 cloud/open/*.json"])
def test_a_lost_lease_is_made_again(user, vast, damage):
    run = submit(user, vast, WAITS)
    user.sh(damage, cwd=user.storage)
    assert user.json("cloud", "reap", "--dry-run") == []
    assert "RUNNING" in user.hpckit("ps").stdout
    let_it_end(vast.only)
    assert_all_is_well(user, vast, user.completed(run))


def test_a_machine_whose_run_is_lost_is_named_and_can_be_ended(user, vast):
    run = submit(user, vast, WAITS)
    name, foreign = f"vast-{vast.only.id}", vast.add_foreign("my-notebook")
    (run["dir"] / "hpckit-run.json").write_text("{")
    assert f"{name} is still rented" in user.hpckit("ps").stderr
    shutil.rmtree(user.storage)
    assert "name the machine" in user.hpckit("cloud", "reap", "-y").stderr
    assert "leaves it alone" in user.refused("cloud", "reap", "-y", f"vast-{foreign.id}")
    user.hpckit("cloud", "reap", "-y", name)
    assert set(vast.machines) == {foreign.id}


def test_a_project_that_has_moved_still_has_its_key(user, vast):
    del user.env["VAST_API_KEY"]
    user.write({".env": f"VAST_API_KEY={KEY}\n"})
    run = submit(user, vast, WAITS)
    user.project = user.project.rename(user.root / "moved")
    let_it_end(vast.only)
    assert_all_is_well(user, vast, user.completed(run))


@pytest.mark.parametrize("fault", ["head -c 9M /dev/zero >filler", "mount -o remount,ro ."])
def test_storage_that_cannot_be_written_stops_the_bill_and_keeps_the_results(user, vast, fault):
    with small_disk(user.storage, "8m"):
        run = submit(user, vast, WAITS.replace("echo begun", "head -c 2M /dev/urandom >big"))
        on_its_disk(vast.only, "runs/*/work/result.txt")
        subprocess.run(fault, shell=True, cwd=user.storage)
        assert "RUNNING" in user.hpckit("ps").stdout
        said = user.hpckit("cancel", "job", code=1).stderr
        assert "could not be fetched" in said
        assert "keeps its disk" in said
        assert vast.only.state == "stopped"
        user.sh("mount -o remount,rw . && rm -f filler", cwd=user.storage)
        run = user.ended(run)
        assert run["state"] == "CANCELLED"
        assert_all_is_well(user, vast, run)
