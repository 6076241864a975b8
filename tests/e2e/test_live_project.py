"""No path into the live project, and no startup file, makes a job run other code unnoticed."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    "script",
    [
        "cd PROJECT",
        "ROOT=PROJECT\ncd $ROOT/src",
        'pushd "$HOME/../project"',
        "cd ~/link",
        "export PATH=PROJECT/src:$PATH",
        "PYTHONPATH=PROJECT python -m a",
        "python PROJECT/src/a.py",
    ],
)
@pytest.mark.parametrize("command", ["bash go.sh", None], ids=["in a script", "in run"])
def test_a_path_into_the_live_project_is_refused(local, script, command):
    script = script.replace("PROJECT", str(local.project))
    local.write({"src/a.py": "", "go.sh": script})
    (local.home / "link").symlink_to(local.project)
    assert "frozen" in local.refused("submit", "--", command or script)


@pytest.mark.parametrize(
    "command",
    [
        "sh -c 'cd $(cat where); python a.py'",
        'python "$(cat where)/a.py"',
        "python -c \"import sys; sys.path.insert(0, open('where').read()); import a\"",
        "python -c \"import os; os.chdir(open('where').read()); exec(open('a.py').read())\"",
    ],
)
def test_a_path_that_only_the_job_knows_stops_its_python(local, command):
    local.write({"a.py": "print('submitted')", "where": str(local.project)})
    held = local.submit("--hold", "--", command)
    local.write({"a.py": "print('edited')"})
    local.hpckit("release")
    run = local.ended(held)
    assert (run["state"], run["cause"]) == ("FAILED", "not_as_submitted")
    assert "edited" not in run["text"]


def test_a_file_that_is_named_by_its_full_path_must_not_change(local):
    local.write({"conf.txt": "a"})
    assert local.finish("--", "cat", local.project / "conf.txt")["text"] == "a"
    held = local.submit("--hold", "--", "cat", local.project / "conf.txt")
    local.write({"conf.txt": "b"})
    local.hpckit("release")
    assert "did not start, because conf.txt has changed" in local.ended(held)["text"]


def test_path_and_pythonpath_lead_to_the_frozen_code(site):
    site.write({"bin/tool": "#!/bin/sh\necho submitted", "lib/a.py": "print('submitted')"})
    site.sh("chmod +x bin/tool")
    env = {"PATH": f"{site.project}/bin:{site.env['PATH']}", "PYTHONPATH": f"{site.project}/lib"}
    held = site.submit("--hold", "--", "tool; python -c 'import a'", env=env)
    site.sh("sed -i s/submitted/edited/ bin/tool lib/a.py")
    assert site.release(held)["text"] == "submitted\nsubmitted\n"


def test_a_replaced_pythonpath_imports_the_frozen_copy_of_an_editable_install_or_is_refused(local):
    local.write({"src/pkg/__init__.py": "WHEN = 'submitted'", "exp.yaml": "venv: .venv\nrun: bash go.sh"})
    local.write({"go.sh": "export PYTHONPATH=.\npython -c 'import pkg; print(pkg.WHEN)'"})
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", local.project / ".venv"], check=True)
    (packages,) = local.project.glob(".venv/lib/*/site-packages")
    (packages / "pkg.pth").write_text(f"{local.project}/src\n")
    held = local.submit("--hold")
    local.write({"src/pkg/__init__.py": "WHEN = 'edited later'"})
    assert local.release(held)["text"] == "submitted\n"
    for script in ("PYTHONPATH=/opt python a.py", "PYTHONPATH=$(cat where) python a.py", "python -I a.py"):
        local.write({"go.sh": script})
        assert "would import live code" in local.refused("submit")


def test_a_replaced_pythonpath_keeps_the_checks_and_leaves_no_trace(local):
    script = """
        PYTHONPATH=/opt:lib:own python a.py
        PYTHONPATH="$(cd "$(dirname "$0")/.." && pwd)/lib" python a.py
        sh -c 'export PYTHONPATH=$PWD; exec python a.py'
        export PYTHONPATH=.
        python a.py
        python -c 'import os; os.chdir("lib"); os.system("python ../a.py")'
        python -c 'import os, subprocess as s; s.run(["python", "a.py"], env=dict(os.environ, PYTHONPATH="/opt"))'
        git status --porcelain
    """
    local.write({"scripts/go.sh": script, "a.py": "import sys; print('_hpckit_audit_hook' in sys.modules)"})
    local.write({"lib/b.py": "", "own/sitecustomize.py": """print("the project's own")""", ".gitignore": "__pycache__"})
    local.commit()
    run = local.finish("--", "bash scripts/go.sh")
    assert run["text"] == "the project's own\n" + "True\n" * 6
    assert local.show(run)["outputs"] == []
    assert [path.parent.name for path in Path(run["workdir"]).glob("**/sitecustomize.py")] == ["own"]


@pytest.mark.parametrize("launcher", ["launcher: srun\nprocs: 2", ""])
def test_bash_env_does_not_bring_another_python(site, launcher):
    site.write({"other/python": "#!/bin/sh\necho other", "rc": f"PATH={site.home}/other:$PATH"}, site.home)
    site.sh("chmod +x ~/other/python; /usr/bin/python3 -m venv --without-pip .venv")
    site.write({"exp.yaml": f"venv: .venv\nrun: bash -c 'python -c \"import sys; print(sys.prefix)\"'\n{launcher}"})
    text = site.finish(env={"BASH_ENV": str(site.home / "rc")})["text"]
    assert [line.split(":")[-1] for line in text.splitlines()] == [f"{site.project}/.venv"] * (2 if launcher else 1)


def test_a_mistyped_swept_name_is_refused(local):
    local.write({"exp.yaml": "run: python a.py\nvars: {SEED: 0}", "a.py": "import os; os.environ.get('DROPOUT')"})
    assert "nothing reads SEDE, so its trials would all be the same. Did you mean SEED?" in local.refused(
        "submit", "--sweep", "SEDE=1,2,3"
    )
    assert "Did you mean DROPOUT?" in local.refused("submit", "--sweep", "DROPUT=0,1")
    for name in ("SEED", "DROPOUT", "PYTHONHASHSEED"):
        local.hpckit("check", "--sweep", f"{name}=1,2")


@pytest.mark.parametrize("move", ['cd "$SLURM_SUBMIT_DIR"', 'cd ..; pushd "$(cat "$OLDPWD/where")" >/dev/null'])
def test_a_cd_that_only_the_job_knows_leads_to_its_own_copy(site, move):
    script = f'set -u; {move}; export PYTHONPATH=$PWD; python a.py; cat "$SLURM_SUBMIT_DIR/a.py"; touch made'
    site.write({"a.py": "print('submitted')", "where": str(site.project), "go.sh": script})
    held = site.submit("--hold", "--", "bash go.sh")
    site.write({"a.py": "print('edited')"})
    assert site.release(held)["text"] == "submitted\nprint('submitted')"
    assert not (site.project / "made").exists()


@pytest.mark.parametrize(
    "access",
    [
        "open(f'{top}/out/ckpt', 'w')",
        "open(f'{top}/out/ckpt').read()",
        "open(f'{top}/new', 'w')",
        "os.makedirs(f'{top}/out', exist_ok=True)",
        "os.remove(f'{top}/where')",
    ],
)
def test_a_full_path_reaches_nothing_but_what_was_submitted(local, access):
    local.write({"a.py": f"import os; top = open('where').read(); {access}", "where": str(local.project)})
    local.write({".gitignore": "out/", "out/ckpt": "by hand", "exp.yaml": "run: python a.py\noutputs: [out]"})
    assert local.ended(local.submit())["cause"] == "not_as_submitted"
    assert local.sh("cat out/ckpt; ls") == "by handa.py\nexp.yaml\nout\nwhere\n"


def test_a_full_path_to_an_ignored_folder_needs_inputs(local):
    command = f'python -c \'import sys; open(sys.argv[1] + "/new", "w")\' {local.project}/out'
    local.write({".gitignore": "out/", "out/ckpt": "", "exp.yaml": f"run: {command}"})
    assert "Write out to use the job's own folder, or list it under `inputs`" in local.refused("submit")
    local.write({"exp.yaml": f"run: {command}\ninputs: [out]"})
    local.finish()
    assert (local.project / "out/new").exists()
