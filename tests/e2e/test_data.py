"""A job reads the data that it was submitted with, and writes only into its own folder."""

import json
import os
import signal
from pathlib import Path

import pytest
from support.site import small_disk, until

from hpckit.snapshot.listing import LARGE_FILE_BYTES, MAX_STORED_BYTES
from hpckit.snapshot.walk import MAX_DATA_ENTRIES
from hpckit.standalone.manifest import MANIFEST_NAME, Manifest


def sparse(site, name, size):
    site.write({name: "original"})
    os.truncate(site.project / name, size)


def start_of(path):
    with open(path, "rb") as file:
        return file.read(8).decode()


def trial_folders(site, sweep):
    return [Path(trial["workdir"]) for trial in sorted(site.show(sweep)["trials"], key=lambda trial: trial["id"])]


@pytest.mark.parametrize("ignored", ["", "data/"], ids=["tracked", "ignored"])
def test_data_that_is_made_again_reaches_neither_a_waiting_run_nor_a_rerun(local, ignored):
    local.write({"exp.yaml": "run: cat data/split.txt; head -c8 data/big.bin", "data/split.txt": "first "})
    local.write({".gitignore": ignored})
    sparse(local, "data/big.bin", LARGE_FILE_BYTES + 1)
    local.commit()
    held = local.submit("--hold")
    local.sh("printf other >data/split.txt; printf replaced | dd of=data/big.bin conv=notrunc 2>&1")
    assert local.finish()["text"] == "otherreplaced"
    assert local.release(held)["text"] == "first original"
    assert local.completed(*local.json("rerun", held["id"]))["text"] == "first original"


def test_data_behind_a_link_is_stored_too(local):
    local.write({"x": "first"}, local.root / "scratch")
    local.sh("ln -s ../scratch data; ln -s ../scratch ckpt; ln -s . ../scratch/loop")
    held = local.submit("--hold", "--", "cat data/x ckpt/x; echo own | tee data/x >ckpt/new")
    local.sh("printf later >data/x")
    assert local.release(held)["text"] == "firstfirst"
    assert local.sh("cat data/x; ls data") == "laterloop\nx\n"


def test_what_trials_write_in_data_and_over_large_files_is_their_own(site):
    script = "echo $lr | tee data/train.txt data/$(echo stamp) >$(echo ft)/model.safetensors"
    site.write({"exp.yaml": f"run: {script}", "data/train.txt": "mine", ".gitignore": "data/"})
    sparse(site, "ft/model.safetensors", LARGE_FILE_BYTES + 1)
    sweep = site.finish("--sweep", "lr=1,2")
    written = ["data/stamp", "data/train.txt", "ft/model.safetensors"]
    for value, folder in enumerate(trial_folders(site, sweep), 1):
        assert [(folder / path).read_text() for path in written] == [f"{value}\n"] * 3
        assert site.json("show", f"{sweep['id']}.{value - 1}")["outputs"] == [str(folder / path) for path in written]
    assert site.sh("cat data/*; head -c8 ft/*") == "mineoriginal"


def test_a_file_too_large_to_copy_is_replaced_by_python_and_refused_to_others(slurm):
    sparse(slurm, "weights.bin", 256 * 1024**2 + 1)  # more than a job copies
    own = slurm.finish("--", "python3", "-c", "open('weights.bin', 'w').write('python')")
    assert Path(own["workdir"], "weights.bin").read_text() == "python"
    denied = slurm.ended(slurm.submit("--", "echo shell >weights.bin"))
    assert (denied["state"], denied["cause"]) == ("FAILED", "file_read_only")
    assert "outputs: [weights.bin]" in slurm.json("why")["advice"]
    forced = slurm.ended(slurm.submit("--", "chmod u+w weights.bin; echo forced >weights.bin"))
    assert (forced["state"], forced["cause"]) == ("FAILED", "not_as_submitted")
    assert slurm.finish("--", "head -c8 weights.bin")["text"] == start_of(slurm.project / "weights.bin") == "original"


def test_data_beyond_the_budget_is_read_live_and_watched(site):
    sparse(site, "data/huge.bin", MAX_STORED_BYTES + 1)
    site.write({"data/small.txt": "small", ".gitignore": "data/"})
    run = site.finish("--", "head -c8 data/huge.bin; echo own >data/new")
    assert (run["text"], site.show(run)["outputs"]) == ("original", [f"{run['workdir']}/data/new"])
    replaced = site.finish("--", "python3", "-c", "open('data/huge.bin', 'w').write('own')")
    assert Path(replaced["workdir"], "data/huge.bin").read_text() == "own"
    assert "under `inputs`" in site.ended(site.submit("--", "python3", "-c", "open('data/huge.bin', 'a')"))["text"]
    assert "a command writes to data/huge.bin" in site.refused("submit", "--", "printf x >>data/huge.bin")
    assert "overwriting your data/huge.bin" in site.refused("submit", "--", "python3 -I -c pass")
    assert (site.sh("ls data"), start_of(site.project / "data/huge.bin")) == ("huge.bin\nsmall.txt\n", "original")

    held = site.submit("--hold", "--", "echo ran")
    during = site.ended(site.submit("--", "printf x >>$(echo data/huge.bin)"))
    assert (during["state"], during["cause"]) == ("FAILED", "not_as_submitted")
    assert "data/huge.bin has changed while the job ran" in site.json("why", during["id"])["message"]
    site.hpckit("release", held["id"])
    assert site.ended(held)["text"].startswith("hpckit: the job did not start, because data/huge.bin has changed")
    assert "data/huge.bin has changed" in site.refused("rerun", held["id"])
    assert site.completed(*site.json("rerun", held["id"], "--no-check"))["text"] == "ran\n"


def test_compiled_code_that_saves_over_live_data_gets_a_file_of_its_own(local):
    program = """
        import numpy, pyarrow.feather, pyarrow.parquet, safetensors.numpy, torch

        torch.save([1], "data/0")
        safetensors.numpy.save_file({"a": numpy.zeros(1)}, filename="data/1")
        pyarrow.parquet.write_table(pyarrow.table({"a": [1]}), "data/2")
        pyarrow.feather.write_feather(pyarrow.table({"a": [1]}), "data/3")
    """
    local.write({"a.py": program})
    for name in "0123":
        sparse(local, f"data/{name}", MAX_STORED_BYTES)
    run = local.finish("--", "python a.py")
    assert local.show(run)["outputs"] == [f"{run['workdir']}/data/{name}" for name in "0123"]
    assert [start_of(local.project / "data" / name) for name in "0123"] == ["original"] * 4


def test_a_huge_file_outside_data_must_be_named(slurm):
    sparse(slurm, "ft/model.safetensors", MAX_STORED_BYTES + 1)
    assert "ft/model.safetensors (4 GB) does not fit" in slurm.refused("submit", "--", "true")
    slurm.write({"exp.yaml": "run: echo own >ft/model.safetensors\noutputs: [ft]"})
    slurm.finish()
    assert start_of(slurm.project / "ft/model.safetensors") == "original"


def test_a_folder_with_too_many_files_is_linked_inside_a_real_one(local):
    local.write({"data/split.txt": "first", "data/small/a": "a", "data/images/0": "image"})
    for number in range(1, MAX_DATA_ENTRIES + 1):
        (local.project / f"data/images/{number}").touch()
    held = local.submit("--hold", "--", "cat data/split.txt data/small/a data/images/0; echo >data/new")
    local.sh("echo later | tee data/split.txt data/small/a data/images/added")
    assert local.release(held)["text"] == "firstaimage"
    assert not (local.project / "data/new").exists()
    for code in ("open('data/images/x', 'w')", "os.remove('data/images/0')", "list(os.walk('data'))"):
        assert "under `inputs`" in local.ended(local.submit("--", "python", "-c", f"import os; {code}"))["text"]
    assert len(os.listdir(local.project / "data/images")) == MAX_DATA_ENTRIES + 2
    assert "a command writes to data/images" in local.refused("submit", "--", "touch data/images/new")

    # The manifest lists only a part of these files.
    local.write({"read.py": "import glob\nfor path in glob.glob('data/images/*'): open(path).close()"})
    local.write({"linked.yaml": "run: python read.py", "named.yaml": "run: python read.py\ninputs: [data]"})
    held = local.json("submit", "--hold", "linked.yaml", "named.yaml")
    listed = {path for run in held for path in Manifest.load(f"{run['dir']}/{MANIFEST_NAME}").live}
    unlisted = min({f"data/images/{number}" for number in range(MAX_DATA_ENTRIES)} - listed)
    (local.project / unlisted).write_text("edited")
    for run in held:
        local.hpckit("release", run["id"])
        assert f"it read {unlisted}, which was written after" in local.ended(run)["text"]
    held = local.submit("--hold", "named.yaml")
    (local.project / "data/images/another").touch()
    local.release(held)


def test_inputs_are_shared_and_must_not_change_before_the_start(site):
    site.write({"exp.yaml": "run: cat pool/a; echo job >pool/new\ninputs: [pool]", "pool/a": "a", "pool/b": "b"})
    held = site.submit("--hold")
    site.sh("touch pool/a pool/added")
    assert site.release(held)["text"] == "a"
    assert (site.project / "pool/new").read_text() == "job\n"
    held = site.submit("--hold")
    site.sh("printf A >pool/a; rm pool/b")
    site.hpckit("release")
    assert site.ended(held)["cause"] == "not_as_submitted"
    assert "pool/a has changed, pool/b is gone" in site.json("why")["message"]


def test_a_run_may_change_the_inputs_of_its_dependant_and_of_its_next_attempt(site):
    site.write({"first.yaml": "run: echo new >data/x\ninputs: [data]", "data/x": "old\n"})
    site.write({"named.yaml": "run: cat data/x\ninputs: [data]", "unnamed.yaml": "run: cat data/x"})
    first = site.submit("first.yaml", "--hold")
    waiting = site.json("submit", "named.yaml", "unnamed.yaml", "--after", first["id"])
    site.release(first)
    assert [site.completed(run)["text"] for run in waiting] == ["new\n"] * 2

    site.write({"exp.yaml": "run: echo more >>data/x; test $(wc -l <data/x) = 3\ninputs: [data]"})
    assert site.ended(site.submit())["state"] == "FAILED"
    assert "data/x has changed" in site.refused("rerun")
    site.hpckit("rerun", "--resume", "--wait")


def test_a_dependant_gets_what_the_earlier_run_wrote_in_data(site):
    site.write({"data/x": "old\n", "data/same": "same\n", ".gitignore": "data/"})
    first = site.submit("--hold", "--", "mkdir data/more; echo new | tee data/x >data/more/y")
    second = site.submit("--after", first["id"], "--", "cat data/x data/more/y data/same; echo own >data/x")
    site.release(first)
    assert site.completed(second)["text"] == "new\nnew\nsame\n"
    assert Path(first["workdir"], "data/x").read_text() == "new\n"
    assert site.finish("--after", first["id"], "--", "cat data/x")["text"] == "new\n"


def test_a_moved_project_runs_or_is_named(site):
    site.write({"data/x": "stored", "pool/a": "", ".gitignore": "data/", "exp.yaml": "run: echo\ninputs: [pool]"})
    stored, live = site.submit("--hold", "--", "cat data/x"), site.submit("--hold")
    site.project = site.project.rename(site.root / "moved")
    assert site.release(stored)["text"] == "stored"
    site.hpckit("release", live["id"])
    assert f"the project {site.root}/project was moved" in site.ended(live)["text"]
    assert f"{site.root}/project, which was moved" in site.refused("show")


def test_purges_and_touches(site):
    site.write({"conf": "lr=1 ", "data/x": "data", "a.py": "1", ".gitignore": "data/"})
    command = ("--", "cat conf data/x 2>/dev/null || true")
    first = site.finish(*command)
    age = f"find {site.storage} -type f -exec touch -d '60 days ago' {{}} +"
    purge = f"find {site.storage} -type f -mtime +30 -delete"
    site.sh(f"{age}; echo 2 >a.py")
    held = [site.submit("--hold", *command), *site.json("rerun", first["id"], "--hold")]
    site.sh(f"{purge}; find {site.storage} -type f -exec touch {{}} +")
    assert [site.release(run)["text"] for run in held] == ["lr=1 data"] * 2

    for name, files in (("conf", "code/*/conf"), ("data/x", "data/*")):
        thinned = site.submit("--hold", *command)
        site.sh(f"rm {site.storage}/{files}")
        site.hpckit("release")
        assert f"did not start, because the copy of {name} is gone" in site.ended(thinned)["text"]
        assert name in site.refused("rerun")
    assert site.finish(*command)["text"] == "lr=1 data"


def test_storing_checks_for_room_and_leaves_nothing_behind(local):
    sparse(local, "data/big.bin", 40 * 1024**2)
    with small_disk(local.storage, "30m"):
        assert "no room to store data/big.bin" in local.refused("submit", "--", "true")
        assert os.listdir(local.storage / "data") == []
    sparse(local, "data/big.bin", 1024**3)
    for number in (signal.SIGTERM, signal.SIGKILL):
        submit = local.start("hpckit", "submit", "--hold", "--", "true")
        assert "storing 1 GB" in next(line for line in submit.stderr if line.startswith("data"))
        submit.send_signal(number)
        submit.communicate()
        assert len(os.listdir(local.storage / "data")) == (number == signal.SIGKILL)
    sparse(local, "data/big.bin", LARGE_FILE_BYTES + 1)
    local.finish("--", "true")
    assert len(os.listdir(local.storage / "data")) == 1


def test_data_is_stored_once_and_stays_private(slurm):
    slurm.write({"data/a": "same", "data/b": "same", "data/private": "p", ".gitignore": "data/"})
    slurm.sh("chmod 600 data/private")
    runs = [slurm.finish("--", "true") for _ in range(2)]
    assert sorted(path.stat().st_mode & 0o777 for path in (slurm.storage / "data").iterdir()) == [0o400, 0o444]
    assert len({Path(run["workdir"], "data", name).stat().st_ino for run in runs for name in "ab"}) == 1


def test_slow_tidying_changes_no_state(slurm):
    """A pipe in the place of the file that tidying writes first makes it hang."""
    run = slurm.submit("--hold", "--time", "1m", "--", "sleep 31; mkfifo $HPCKIT_RUN_DIR/hpckit-copy.tmp")
    dependant = slurm.submit("--after", run["id"], "--", "true")
    slurm.release(run)
    assert slurm.job_field(run, "State") == "COMPLETED"
    slurm.completed(dependant)


def test_a_job_that_is_cancelled_while_it_tidies_has_completed(slurm):
    run = slurm.submit("--time", "10m", "--", "mkfifo $HPCKIT_RUN_DIR/hpckit-copy.tmp")
    events = Path(run["dir"], "hpckit-events")
    until(lambda: " exit 0" in events.read_text())
    until(lambda: int(slurm.sh("date +%s")) > int(events.read_text().split()[-3]))
    slurm.call("scancel", run["job_ids"][0])
    until(lambda: slurm.job_field(run, "State") == "CANCELLED")
    assert json.loads(slurm.hpckit("show", "--json").stdout)["state"] == "COMPLETED"


def test_a_copy_is_no_more_readable_than_its_original(slurm):
    names = ["open/a", "open/own", "closed/a", "data/closed/big"]
    slurm.write(dict.fromkeys(names, "x") | {".gitignore": "data/"})
    slurm.sh("chmod 755 ..; mkdir -m 755 ../storage; chmod 600 open/own; chmod 700 closed data/closed")
    assert slurm.finish("--", "stat", "-c", "%a", *names)["text"].split() == ["644", "600", "600", "600"]
    slurm.sh("chmod 700 .")
    assert slurm.finish("--", "stat", "-c", "%a", names[0])["text"] == "600\n"
