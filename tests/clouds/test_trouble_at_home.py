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


@pytest.mark.parametrize("damage", ["truncate -s 0", """sed -i 's/"format": 1/"format": 2/'"""])
def test_reap_spares_a_machine_that_it_cannot_judge(user, vast, damage):
    submit(user, vast, WAITS)
    user.sh(f"{damage} cloud/open/*.json runs/*/hpckit-run.json", cwd=user.storage)
    user.hpckit("ps")
    assert "may hold results" in user.hpckit("cloud", "reap", "-y").stderr
    user.hpckit("cloud", "reap", "-y", f"vast-{vast.only.id}")
    assert not vast.rented


def test_a_lease_that_could_not_be_closed_is_not_billed_for_ever(user, vast):
    submit(user, vast, WAITS)
    (user.storage / "cloud/closed").touch()
    kept = next(user.storage.glob("cloud/open/*.json"))
    text = kept.read_text()
    vast.destroy(vast.only)
    user.hpckit("wait", code=1)
    (user.storage / "cloud/closed").unlink()
    kept.write_text(text)
    assert "Nothing is being billed" in user.hpckit("cloud", "cost").stdout


def test_a_ledger_that_cannot_be_written_keeps_no_fetched_machine(user, vast):
    user.storage.mkdir()
    with small_disk(user.storage / "cloud", "1m"):
        run = submit(user, vast, WAITS)
        user.sh("mount -o remount,ro cloud", cwd=user.storage)
        let_it_end(vast.only)
        run = user.completed(run)
        assert not vast.rented
        user.sh("mount -o remount,rw cloud", cwd=user.storage)
        user.hpckit("ps")
        assert_all_is_well(user, vast, run)
