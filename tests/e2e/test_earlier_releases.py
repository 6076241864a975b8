"""What releases have stored and printed. tests/fixtures/record_release.py adds one."""

import gzip
import hashlib
import json
from pathlib import Path

import pytest
from support.site import REPO

FIXTURES = REPO / "tests/fixtures"


def restore(site, file):
    stored = json.loads(file.read_text().replace("@ROOT@", str(site.root)))
    files = {name: text.encode() for name, text in stored["files"].items()}
    site.write({name: gzip.compress(data) if name.endswith(".gz") else data for name, data in files.items()}, site.root)
    return stored


def as_it_was(now, then):
    """Without the keys that were added since."""
    if isinstance(then, dict) and isinstance(now, dict):
        return {key: as_it_was(now[key], then[key]) for key in then if key in now}
    if isinstance(then, list) and isinstance(now, list) and len(now) == len(then):
        return list(map(as_it_was, now, then))
    return now


def test_a_run_of_0_1_shows_the_same_and_resumes(local):
    then, now = restore(local, FIXTURES / "release-0.1.json")["show"], local.json("show", "old-1")
    assert as_it_was(now, then) == then

    local.hpckit("rerun", "old-1", "--resume", "-s", "word=two", "-s", "code=0", "--wait")
    assert Path(now["workdir"], "notes").read_text() == "one\ntwo\n"
    assert local.ended(*local.json("rerun", "old-1"))["text"] == "two\n"


@pytest.mark.parametrize(
    "file", sorted({*FIXTURES.glob("release-*")} - {FIXTURES / "release-0.1.json"}), ids=lambda f: f.stem
)
def test_a_release_gives_the_same_answers_and_goes_on(local, file):
    for words, then in restore(local, file)["answers"]:
        assert as_it_was(local.json(*words), then) == then, words

    (local.home / "fixed").touch()
    local.hpckit("rerun", "grid-1", "--failed", "--wait")
    assert local.json("show", "grid")["trial_states"] == {"COMPLETED": 3}
    for name in {run["name"] for run in local.json("ps", "--cluster", "local")} - {"grid"}:
        (run,) = local.json("rerun", f"{name}-1", "-p", "local", "--gpu", "0", "-s", "code=0", "--wait")
        assert (run["id"], Path(run["workdir"], "notes").read_text()) == (f"{name}-2", "x-1\n")
    assert local.finish()["id"] == "project-1"


def test_a_run_of_0_4_with_linked_data_reruns_and_resumes_without_writing_into_the_project(local):
    """That release kept absolute links in the snapshot, which its name covers, and in the job's folder."""
    restore(local, FIXTURES / "release-0.4.json")
    folder, data = local.storage / "runs/slurm-1", local.project / "data"
    record = json.loads((folder / "hpckit-run.json").read_text())
    snapshot = local.storage / "code" / record["code"]["snapshot"]
    digests = {file.name: hashlib.sha256(file.read_bytes()).hexdigest()[:24] for file in snapshot.iterdir()}
    name = hashlib.sha256(json.dumps([digests, {"data": str(data)}, []], sort_keys=True).encode()).hexdigest()[:16]
    for link in (snapshot.rename(snapshot.with_name(name)) / "data", folder / "work/data"):
        link.symlink_to(data)
    record["code"]["snapshot"], record["experiment"]["run"] = name, "cat data/x; echo own >data/x"
    (folder / "hpckit-run.json").write_text(json.dumps(record))
    local.write({"data/x": "mine\n"})
    for flags in ([], ["--resume"]):
        assert "data/x has changed since slurm-1 ran" in local.refused("rerun", "slurm-1", "-p", "local", *flags)
        done = local.hpckit("rerun", "slurm-1", "-p", "local", "--follow", "--no-check", *flags)
        assert (done.stdout.splitlines()[-1], (data / "x").read_text()) == ("mine", "mine\n")
    assert f"{folder}/work/data/x" in local.json("show", "slurm-1")["outputs"]
