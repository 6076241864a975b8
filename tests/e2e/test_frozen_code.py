"""The code that was submitted is the code that runs."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support.site import until

from hpckit.snapshot.listing import LARGE_FILE_BYTES, MAX_ENTRIES


def sparse(path, size):
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        file.truncate(size)


def frozen(site, *args, **options):
    """The snapshot of a held run, and what `submit` said."""
    said = site.hpckit("submit", "--hold", *args, **options).stderr
    return Path(site.json("show", **options)["code"]), said


def paths_in(tree):
    return {str(path.relative_to(tree)) for path in tree.rglob("*") if path.is_symlink() or path.is_file()}


@pytest.mark.parametrize("git", [True, False], ids=["git", "no git"])
def test_later_edits_reach_neither_the_run_nor_its_rerun(site, git):
    site.write(
        {"exp.yaml": "run: ./go.sh $x\nvars: {x: 1}", "go.sh": "cat *.txt; echo $1", "a.txt": "a", "gone.txt": "!"}
    )
    site.sh("chmod +x go.sh")
    if git:
        site.commit()
    site.sh("rm gone.txt; printf edited, >a.txt; printf untracked, >b.txt")
    run = site.submit("--hold")
    site.sh("echo later | tee a.txt b.txt c.txt; echo 'run: exit 1' >exp.yaml")
    assert site.release(run)["text"] == "edited,untracked,1\n"
    (again,) = site.json("rerun", run["id"], "-s", "x=2")
    assert site.completed(again)["text"] == "edited,untracked,2\n"


def test_a_program_reads_data_and_writes_outputs_unchanged(site):
    site.write(
        {
            ".gitignore": "data/\nlogs/\n",
            "data/x": "live\n",
            "logs/x": "old\n",
            "out.pt": "from a trial by hand\n",
            "exp.yaml": "run: cat data/x | tee out.pt logs/x $HPCKIT_RUN_DIR/run.json",
        }
    )
    site.commit()
    run = site.show(site.finish())
    expected = [f"{run['workdir']}/logs/x", f"{run['workdir']}/out.pt", f"{run['dir']}/run.json"]
    assert run["outputs"] == expected
    assert [Path(path).read_text() for path in expected] == ["live\n"] * 3
    assert site.sh("cat logs/x out.pt; git status --short") == "old\nfrom a trial by hand\n"
    assert expected[1] in site.hpckit("show").stdout


def test_no_run_can_change_anothers_code(site):
    site.write({"a.py": "original\n"})
    ended = site.finish("--", "true")
    waiting = site.submit("--hold", "--", "cat", "a.py")
    vandal = site.finish("--", "chmod -R u+w .; echo changed >>a.py")
    assert site.release(waiting)["text"] == "original\n"
    assert Path(ended["workdir"], "a.py").read_text() == (site.project / "a.py").read_text() == "original\n"
    assert Path(vandal["workdir"], "a.py").read_text() == "original\nchanged\n"


@pytest.mark.skipif(sys.platform != "linux", reason="needs GNU cp")
def test_code_is_stored_once(site):
    site.write({"same.py": "x", "sub dir/é.py": "y", "edited.py": "1"})
    runs = [site.finish("--", "true")]
    site.write({"edited.py": "2"})
    runs += [site.finish("--", "true"), site.finish("--", "false || true")]
    for name, copies in {"same.py": 1, "é.py": 1, "edited.py": 2}.items():
        assert len({path.stat().st_ino for path in site.storage.rglob(name)}) == copies
    assert all(Path(run["workdir"], "same.py").exists() for run in runs)


def test_sharing_code_never_reaches_through_a_link(local):
    local.write({"conf/a.yaml": "x"})
    local.finish("--", f"rm -r conf; ln -s {local.project}/conf conf")
    assert (local.project / "conf/a.yaml").stat().st_nlink == 1


def test_an_edit_that_keeps_size_and_mtime_is_seen(local):
    local.write({"a.py": "1"})
    before = (local.project / "a.py").stat()
    until(lambda: time.time() > before.st_ctime + 2.1)  # a fresher file is read again in any case
    local.finish("--", "true")
    local.write({"a.py": "2"})
    os.utime(local.project / "a.py", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert local.finish("--", "cat", "a.py")["text"] == "2"


def test_a_damaged_snapshot_is_never_run(local):
    local.write({"a.py": "good", "b.py": "good"})
    tree = Path(local.show(local.finish("--", "cat", "a.py", "b.py"))["code"])
    waiting = local.json("rerun", "--hold")[0]
    (tree / "a.py").chmod(0o644)
    (tree / "a.py").write_text("evil")
    local.hpckit("release", waiting["id"])
    assert "was edited" in local.hpckit("logs", "-f", code=1).stdout
    assert "was changed or removed" in local.refused("rerun")
    assert local.finish("--", "cat", "a.py", "b.py")["text"] == "goodgood"
    (tree / "b.py").unlink()
    assert local.finish("--", "cat", "a.py", "b.py")["text"] == "goodgood"
    local.hpckit("rerun", "project-1", "--wait")


def test_submodules_and_inner_repositories(local):
    local.write({"lib.py": "1", ".gitignore": "junk"}, local.root / "lib")
    local.sh("git init -q . && git add -A && git commit -qm lib", cwd=local.root / "lib")
    local.sh("git init -q . && git -c protocol.file.allow=always submodule -q add ../lib && git commit -qm add")
    local.sh("echo 2 >lib/lib.py; touch lib/new.py lib/junk; git clone -q ../lib inner")
    tree, _ = frozen(local, "--", "true")
    assert paths_in(tree) == {".gitmodules", *(f"lib/{n}" for n in (".gitignore", "lib.py", "new.py"))} | {
        "inner/.gitignore",
        "inner/lib.py",
    }
    assert (tree / "lib/lib.py").read_text() == "2\n"


@pytest.mark.parametrize("git", [True, False], ids=["git", "no git"])
def test_what_is_frozen_linked_and_left_out(local, git):
    names = "datasets/loader.py datasets/cache/x.npy data/x ckpt/best.pt ckpt/old.pt pkg/__init__.py pkg/_C.so"
    names += " .env .env.local .env.example __pycache__/a.pyc .venv/pyvenv.cfg .venv/lib/a.py skipped.log"
    local.write(dict.fromkeys(names.split(), "x") | {".gitignore": "ckpt/\n*.so\n*.log\n"})
    local.write({"main.py": "from datasets.loader import load", "data/prepare.py": ""})
    local.write(
        {"exp.yaml": "run: find -L . -type f\ninputs: [ckpt/best.pt]", ".gitignore": "ckpt/\n*.so\n*.log\n*.npy"}
    )
    if git:
        local.sh("git init -q .")
    run = local.show(local.finish())
    code = {".gitignore", ".env.example", "exp.yaml", "main.py", "datasets/loader.py", "pkg/__init__.py", "pkg/_C.so"}
    assert paths_in(Path(run["code"])) == code | {"data/x", "data/prepare.py"}
    seen = {path.removeprefix("./") for path in Path(run["log"]).read_text().split()}
    others = {"datasets/cache/x.npy", "ckpt/best.pt", ".env", ".env.local", ".venv/pyvenv.cfg", ".venv/lib/a.py"}
    assert seen == paths_in(Path(run["code"])) | others
    links = {path for path in paths_in(Path(run["workdir"])) if Path(run["workdir"], path).is_symlink()}
    assert links == {"ckpt/best.pt", ".venv", ".env", ".env.local"}
    assert run["outputs"] == []


def test_a_large_output_from_a_trial_by_hand_is_not_shared(site):
    for name in ("out.pt", "weights.bin", "best.pt"):
        sparse(site.project / name, LARGE_FILE_BYTES + 1)
    site.write({"save.sh": "echo $1 | tee out.pt >weights.bin"})
    runs = [site.finish("--", "bash", "save.sh", word) for word in ("first", "second")]
    for name in ("out.pt", "weights.bin"):
        assert [Path(run["workdir"], name).read_text() for run in runs] == ["first\n", "second\n"]
        assert (site.project / name).stat().st_size == LARGE_FILE_BYTES + 1
    assert Path(runs[0]["workdir"], "best.pt").samefile(Path(runs[1]["workdir"], "best.pt"))


def test_ignored_folders_come_empty_but_without_those_of_earlier_runs(local):
    local.write({".gitignore": "[z-a]\nlogs/", "logs/train/x": "", "logs/checkpoint-500/x": ""})
    assert local.finish("--", "touch logs/train/new; find logs -type d")["text"] == "logs\nlogs/train\n"


def test_what_an_ignore_pattern_hides_by_accident(local):
    local.write(
        {".gitignore": "data/\nckpt", "pkg/__init__.py": "", "pkg/data/__init__.py": "", "data/x": "", "w/x": ""}
    )
    local.write({"exp.yaml": "run: 'true'\ninputs: w"})
    local.sh("ln -s ../home ckpt")
    run = local.show(local.finish())
    assert "pkg/data/__init__.py" in paths_in(Path(run["code"]))
    assert Path(run["workdir"], "data/x").exists()
    assert os.listdir(Path(run["workdir"], "ckpt")) == []


def test_a_file_whose_case_git_does_not_follow(local):
    local.write({"Model.py": "x"})
    local.commit()
    local.sh("git config core.ignorecase true; mv Model.py model.py")
    assert paths_in(frozen(local, "--", "true")[0]) == {"model.py"}


def test_uv_may_not_sync_the_live_venv(local):
    assert local.finish("--", "echo ${UV_NO_SYNC-unset}")["text"] == "unset\n"
    local.write({".venv/pyvenv.cfg": ""})
    assert local.finish("--", "echo ${UV_NO_SYNC-unset}")["text"] == "1\n"


def test_a_secrets_new_value_is_searched_for_in_unchanged_files(local):
    local.write({"exp.yaml": "run: 'true'\nsecrets: KEY", "a.py": "the-second-value"})
    until(lambda: time.time() > (local.project / "a.py").stat().st_ctime + 2.1)
    local.finish(env={"KEY": "the-first-value"})
    assert "a.py holds the value" in local.refused("submit", env={"KEY": "the-second-value"})


def test_links(local):
    local.write({"shared.py": "outside", "folder/x": ""}, local.root / "elsewhere")
    local.write({"real.py": "inside"})
    local.sh("ln -s $PWD/real.py absolute.py; ln -s ../elsewhere/{shared.py,folder} .; ln -s loop loop; mkfifo pipe")
    run = local.submit("--hold", "--", "cat absolute.py shared.py; ls folder/")
    local.sh("echo later | tee real.py shared.py")
    assert local.release(run)["text"] == "insideoutsidex\n"


def test_an_experiment_in_an_ignored_folder(local):
    local.write({".gitignore": "scratch/", "lib.py": "lib ", "scratch/other/x": ""})
    local.write({"scratch/try/exp.yaml": "run: cat ../../lib.py a.py; ls ../other", "scratch/try/a.py": "mine"})
    local.commit()
    assert local.finish("scratch/try/exp.yaml")["text"] == "lib mine"


def test_a_small_home_is_frozen_without_its_keys_or_storage(local):
    local.storage = local.home / "storage"
    local.env["HPCKIT_STORAGE"] = str(local.storage)
    local.write({".ssh/id_ed25519": "key", "a.py": ""}, local.home)
    frozen(local, "--", "true", cwd=local.home)
    assert paths_in(frozen(local, "--", "true", cwd=local.home)[0]) == {"a.py"}


def test_a_project_too_large_is_refused_with_the_way_out(local):
    (local.project / "images").mkdir()
    for number in range(MAX_ENTRIES + 1):
        (local.project / "images" / str(number)).touch()
    message = local.refused("submit", "--", "true")
    assert "most of them in images/" in message
    assert "`inputs`" in message
    assert not local.storage.exists()
    local.write({"exp.yaml": "run: ls images/7\ninputs: images"})
    local.finish()

    for number in range(51):
        sparse(local.project / "shards" / str(number), LARGE_FILE_BYTES)
    assert "500 MB of small files" in local.refused("submit")


@pytest.mark.parametrize("layout", ["src/pkg", "pkg"])
def test_an_editable_install_imports_the_frozen_code(local, layout):
    pyproject = '[build-system]\nrequires = ["setuptools>=69"]\n[project]\nname = "pkg"\nversion = "1.2"'
    program = "import importlib.metadata, pkg.part; print(pkg.part.WHEN, importlib.metadata.version('pkg'))"
    local.write({"pyproject.toml": pyproject, f"{layout}/__init__.py": "", f"{layout}/part.py": "WHEN = 'submitted'"})
    local.write({"scripts/go.py": program, "exp.yaml": "venv: .venv\nrun: python scripts/go.py\nenv: {PYTHONPATH: x}"})
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", local.project / ".venv"], check=True)
    pip = [sys.executable, "-m", "pip", "--python", local.project / ".venv/bin/python"]
    subprocess.run([*pip, "install", "-q", "-e", local.project], check=True, capture_output=True)
    run = local.submit("--hold")
    local.write({f"{layout}/part.py": "WHEN = 'edited later'"})
    assert local.release(run)["text"] == "submitted 1.2\n"

    other = shutil.copytree(local.project / "scripts", local.root / "other")
    local.write({"exp.yaml": f"venv: {local.project}/.venv\nrun: python go.py"}, other)
    assert "is not frozen" in frozen(local, cwd=other)[1]
    assert local.finish(cwd=other)["text"] == "edited later 1.2\n"
    held = local.submit("--hold", cwd=other)
    local.write({f"{layout}/part.py": "WHEN = 'edited again'"})
    local.sh(".venv/bin/python scripts/go.py")  # The job then finds bytecode that is up to date.
    next_second = int(time.time()) + 1  # An attempt's start is rounded down.
    until(lambda: time.time() > next_second)
    local.hpckit("release", held["id"])
    assert f"it imported {local.project}/{layout}/part.py, which is not frozen" in local.ended(held)["text"]


def test_an_input_inside_an_ignored_folder(local):
    files = {"models/tok/deep/a": "1", "models/other/b": "2", "data/x/c.csv": "3", "data/x/d.raw": "4"}
    local.write(files | {".gitignore": "models/\ndata/"})
    local.write({"exp.yaml": "run: find -L models data -type f | sort\ninputs: [models/tok, 'data/*/*.csv']"})
    assert "note" not in local.hpckit("submit", "--dry-run").stderr
    assert local.finish()["text"].split() == ["data/x/c.csv", "models/tok/deep/a"]


def test_other_runs_logs_and_results_are_not_frozen(local):
    local.write({"slurm-1.out": "a test's own input", "analysis/plot.py": ""})
    local.commit()
    local.finish("--", "touch", "made")
    local.hpckit("results", "pull")
    local.hpckit("results", "pull", "-o", "analysis")
    local.write({"slurm-2.out": "", "slurm-3_4.out": ""})
    frozen = local.finish("--", "find . -name .git -prune -o -type f -print")["text"].split()
    assert "./analysis/plot.py" in frozen
    assert [path for path in frozen if not path.startswith("./analysis")] == ["./slurm-1.out"]
