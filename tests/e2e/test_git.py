"""What git answers inside a job."""

import shutil
from pathlib import Path

import pytest

ASK = """
git rev-parse HEAD
git describe --tags --dirty
git rev-parse --abbrev-ref HEAD
git rev-list --count HEAD
git log -1 --format='%s %an'
git diff-index --quiet HEAD && echo clean || echo edited
git status --porcelain -uall | sed 's/^...//'
git diff HEAD
git ls-files
git submodule status
"""


def with_history(site):
    site.write(
        {"ask.sh": ASK, "exp.yaml": "run: bash ask.sh", "a.py": "one\n", "b.py": "", ".gitignore": "venv/\n.env\n"}
    )
    site.sh("ln -s a.py link.py")
    site.commit()
    site.sh("git tag -am first v1.0 && echo two >a.py && git commit -qam second && git tag light HEAD~")
    site.write({"venv/pyvenv.cfg": "", ".env": "A=1", "data/ignored.txt": "", ".git/info/exclude": "data\n"})


def test_a_job_gets_the_answers_of_the_submit(site):
    with_history(site)
    clean, held = site.sh("bash ask.sh"), site.submit("--hold")
    site.sh("echo three >a.py; git rm -q b.py; echo x >staged.py; git add staged.py; echo y >'new file.py'")
    edited = site.sh("bash ask.sh")
    run = site.finish()
    assert run["text"] == edited != clean
    assert not site.show(run)["outputs"]
    assert not Path(run["dir"], "work/.git").exists()

    site.sh("git commit -qam third; git tag v2.0; git checkout -qb other")
    assert site.release(held)["text"] == clean
    shutil.rmtree(site.project / ".git")
    assert site.completed(*site.json("rerun", run["id"]))["text"] == edited


def test_a_job_changes_nothing_of_the_repository_and_gets_no_credential(local):
    with_history(local)
    local.sh("git remote add origin https://ada:tok3n@example.org/a.git?key=tok3n; git remote add own $PWD")
    local.sh(
        "git remote add ssh git+ssh://ada:tok3n@example.org/a; git remote add odd 'https://ada:x/tok3n@example.org/a'"
    )
    local.sh("git config http.extraHeader 'Authorization: tok3n'; git config credential.helper '!echo tok3n'")
    before = local.sh("find .git -type f -exec sha1sum {} + | sort")
    command = """
        [[ $(git rev-parse --show-toplevel) == $(pwd -P) ]]
        git remote get-url origin
        git show HEAD~:a.py
        echo mine >new.py; git add new.py; git commit -qm mine; git tag -d v1.0 >/dev/null
        git gc -q --prune=now || true
        if git push -q own HEAD:refs/heads/pushed 2>/dev/null; then echo pushed; fi
        """
    run = local.finish("--", command, env={"GIT_DIR": str(local.project / ".git")})
    assert run["text"] == "https://example.org/a.git\none\n"
    assert local.sh("find .git -type f -exec sha1sum {} + | sort") == before
    assert local.sh("git log -1 --format=%s", cwd=Path(run["dir"], "work")) == "mine\n"
    assert local.call("grep", "-rl", "tok3n", local.storage, code=1).stdout == ""


def test_a_repository_around_the_storage_is_never_found(local):
    local.sh("git init -q . && git commit -q --allow-empty -m dotfiles", cwd=local.home)
    local.env["HPCKIT_STORAGE"] = str(local.home / "storage")
    first_dot_git = "until [[ -e .git ]]; do cd ..; done; basename $PWD"  # as libraries look for it
    asks = "git rev-parse HEAD 2>/dev/null || echo none; git -C .. log 2>/dev/null || echo none"
    run = local.finish("--", f"git config --global a.b c; {asks}; {first_dot_git}")
    assert run["text"] == "none\nnone\nwork\n"
    assert not local.show(run)["outputs"]


@pytest.mark.parametrize(
    "clone", ["git worktree add -q --detach ../other", "git clone -q --depth=1 file://$PWD ../other"]
)
def test_worktrees_shallow_clones_and_submodules(local, clone):
    with_history(local)
    library, other = local.root / "library", local.root / "other"
    local.write({"lib.py": ""}, library)
    local.sh("git init -q . && git add . && git commit -qm library && git tag -am . v9", cwd=library)
    local.sh("git config --global protocol.file.allow always")
    local.sh(f"echo 'git -C lib describe --dirty --always' >>ask.sh; git submodule -q add {library} lib")
    local.sh(f"git commit -qam submodule; git tag v3; {clone}")
    said = local.hpckit("submit", "--dry-run", cwd=other).stderr
    assert "The submodule lib is empty" in said
    assert "git submodule update --init" in said
    local.sh("git submodule -q update --init; echo edit >lib/lib.py", cwd=other)
    assert local.finish(cwd=other)["text"] == local.sh("bash ask.sh", cwd=other)


def test_lfs_files_are_real_or_submit_says_what_to_run(local):
    local.write({"exp.yaml": "run: cat weights.bin; git status --porcelain", "weights.bin": "weights\n"})
    local.sh("git init -q . && git lfs install && git lfs track '*.bin'")
    local.commit()
    assert local.finish()["text"] == "weights\n"
    local.sh("GIT_LFS_SKIP_SMUDGE=1 git clone -q . ../other")
    said = local.hpckit("submit", "--dry-run", cwd=local.root / "other").stderr
    assert "has not fetched weights.bin" in said
    assert "git lfs pull" in said


def test_the_history_goes_along_from_a_laptop(lab):
    with_history(lab)
    lab.sh("echo three >a.py")
    run = lab.submit()
    lab.hpckit("wait", run["id"])
    assert lab.hpckit("logs", run["id"]).stdout == lab.sh("bash ask.sh")


def test_gc_keeps_the_history_of_a_waiting_job(local):
    with_history(local)
    held = local.submit("--hold")
    local.hpckit("gc", "-y", "--older-than", "0s", "--only", "code")
    assert "v1.0-1-g" in local.release(held)["text"]
    shutil.rmtree(local.storage / "git")
    assert "its git history is gone" in local.refused("rerun")
