"""Projects that install their own packages: with pip, conda, uv, pixi and `build`. The build tools come from PyPI."""

import json
import sys
from pathlib import Path

import pytest
import yaml

SETUPTOOLS = '[build-system]\nrequires = ["setuptools"]\nbuild-backend = "setuptools.build_meta"\n'
HATCH = '[build-system]\nrequires = ["hatchling", "hatch-vcs"]\nbuild-backend = "hatchling.build"\n'
MAIN = "def main():\n    print({!r})\n"
EXTENSION = """
#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_C", "%s"};
PyMODINIT_FUNC PyInit__C(void) { return PyModule_Create(&module); }
"""
COMPILES = "from setuptools import Extension, setup\nsetup(name='knn', ext_modules=[Extension('knn._C', ['ext.c'])])"


def package(name, more="", backend=SETUPTOOLS):
    return f'{backend}[project]\nname = "{name}"\nversion = "1"\nscripts = {{{name} = "{name}:main"}}\n{more}'


def files_of(site):
    return site.sh("find . -name .git -prune -o -print | sort")


def test_a_uv_workspace_imports_the_frozen_code(slurm):
    slurm.go_online()
    top = package("top", backend=HATCH).replace('version = "1"', 'dynamic = ["version"]')
    top += """
dependencies = ["member", "outside"]
optional-dependencies = {train = ["six"], other = ["idna"]}
[dependency-groups]
plots = ["iniconfig"]
[tool.hatch]
version.source = "vcs"
build.hooks.vcs.version-file = "src/top/_version.py"
[tool.uv]
workspace.members = ["libs/*"]
sources = {member = {workspace = true}, outside = {path = "../outside", editable = true}}
"""
    slurm.write({"pyproject.toml": package("outside"), "outside.py": MAIN.format("outside")}, slurm.root / "outside")
    slurm.write({"pyproject.toml": top, "src/top/__init__.py": MAIN.format("one"), ".gitignore": "_version.py"})
    slurm.write({"libs/m/pyproject.toml": package("member"), "libs/m/member/__init__.py": MAIN.format("member")})
    check = "import six, iniconfig, top._version as v, importlib.util as u; print(v.version[:3], u.find_spec('idna'))"
    venv = "venv: {file: uv.lock, extras: [train], groups: [plots]}"
    slurm.write({"exp.yaml": f'{venv}\nrun: top; uv run --extra train member; outside; python -I -c "{check}"'})
    slurm.commit()
    slurm.sh(f"uv lock -q --python {sys.executable} && git add uv.lock && git commit -qm lock && git tag v2.5")
    slurm.sh("git clean -qfdx; rm -rf ../outside/*.egg-info")
    before, held = files_of(slurm), slurm.submit("--hold")
    assert files_of(slurm) == before

    slurm.write({"src/top/__init__.py": MAIN.format("two"), "libs/m/member/__init__.py": MAIN.format("edited")})
    slurm.write({"outside.py": MAIN.format("changed")}, slurm.root / "outside")
    assert slurm.release(held)["text"] == "one\nmember\noutside\n2.5 None\n"
    slurm.write({"outside.py": MAIN.format("outside")}, slurm.root / "outside")
    run = slurm.finish()
    assert run["text"] == "two\nedited\noutside\n2.5 None\n"
    assert slurm.show(run)["env"] == slurm.show(held)["env"]
    assert not slurm.show(run)["outputs"]

    slurm.hpckit("render", "-o", "job.sbatch")
    slurm.hpckit("prepare")
    assert slurm.sh("bash job.sbatch") == run["text"]
    slurm.write({"outside.py": MAIN.format("changed")}, slurm.root / "outside")
    assert slurm.hpckit("env", "shell", "--", "outside").stdout == "changed\n"
    for options, advice in [("-q --extra other", "extras: [other]"), ("--all-groups", "groups: [plots]")]:
        slurm.write({"exp.yaml": f"venv: uv.lock\nrun: uv run {options} top"})
        assert advice in slurm.refused("submit")
    slurm.write({"exp.yaml": "venv: {file: uv.lock, package: member}\nrun: uv sync; member"})
    assert "The job has `uv sync`" in slurm.hpckit("submit", "--dry-run").stderr
    assert slurm.hpckit("env", "shell", "--", "sh", "-c", "member; command -v outside || true").stdout == "edited\n"


def test_an_environment_file_as_conda_takes_it(local):
    """It has an editable project, a local extension, a variable, and a package that pip must replace."""
    local.go_online()
    local.write(
        {"pyproject.toml": package("top", 'dependencies = ["iniconfig"]\n[tool.setuptools]\npackages = ["top"]')}
    )
    local.write({"top/__init__.py": MAIN.format("one"), "sub/knn/setup.py": COMPILES, "sub/knn/ext.c": EXTENSION % "C"})
    check = "import iniconfig, knn._C, six, os; print(knn._C.__doc__, six.__version__, os.environ['A'])"
    local.write({"exp.yaml": f'conda: environment.yml\nrun: cd /; top; python -c "{check}"'})
    local.write(
        {
            "environment.yml": """
        description: conda ignores this
        variables: {A: b c}
        dependencies: [python=3.11, six, pip, {pip: [six==1.15.0, -e ., sub/knn]}]
        """
        }
    )
    before = files_of(local)
    run = local.finish()
    assert run["text"] == "one\nC 1.15.0 b c\n"
    assert files_of(local).replace("./environment.conda-lock.yml\n", "") == before
    lock = yaml.safe_load((local.project / "environment.conda-lock.yml").read_text())
    assert {entry["name"] for entry in lock["package"] if entry["manager"] == "pip"} == {"six", "iniconfig"}
    prefix = Path(local.show(run)["env"])
    modules = [prefix / "lib/python3.11" / name for name in ("json/tool.py", "site-packages/pip/__main__.py")]
    assert all((path.parent / f"__pycache__/{path.stem}.cpython-311.pyc").exists() for path in modules)
    local.write({"top/__init__.py": MAIN.format("two")})
    assert ", ready" in local.hpckit("submit", "--dry-run").stderr
    local.write({"sub/knn/ext.c": EXTENSION % "new"})
    assert ", to be built" in local.hpckit("submit", "--dry-run").stderr


def test_build_compiles_against_the_env_once(local, server):
    local.go_online()
    server.add_wheel("tiny", "1.0")
    local.write({"wheels/tiny-1.0-py3-none-any.whl": server.files["/mirror/wheels/tiny-1.0-py3-none-any.whl"]})
    local.write({"knn/setup.py": f"import tiny\n{COMPILES}", "knn/ext.c": EXTENSION % "one", "knn/knn/.keep": ""})
    local.write(
        {
            "requirements.txt": "setuptools>=70.1\nwheels/tiny-1.0-py3-none-any.whl\n\n-e knn\n",
            ".gitignore": "*.so\ntool",
        }
    )
    run = "run: ./tool; python -c 'import knn._C; print(knn._C.__doc__)'"
    local.write({"exp.yaml": f"venv: requirements.txt\n{run}".replace("./tool; ", "")})
    refusal = local.sh("hpckit submit 2>&1", code=1)  # It quotes the traceback of setup.py.
    assert "requirements.txt:4: pip cannot install" in refusal
    assert "imports tiny while it is built" in refusal
    assert "build: pip install --no-build-isolation -e ./knn" in refusal

    local.sh("sed -i '$d' requirements.txt")
    local.write({"knn/pyproject.toml": SETUPTOOLS})
    build = 'pip install --no-build-isolation -e knn; echo "echo $arch" >tool; chmod +x tool; echo . >>~/builds'
    local.write({"exp.yaml": f"venv: requirements.txt\nvars: {{arch: sm80, lr: 1}}\nbuild: '{build}'\n{run}"})
    before, first = files_of(local), local.finish()
    assert (first["text"], files_of(local)) == ("sm80\none\n", before)
    local.write({"knn/knn/_C.cpython-311-x86_64-linux-gnu.so": "built by hand for another env"})
    assert local.finish("-s", "lr=2")["text"] == "sm80\none\n"
    assert local.hpckit("env", "shell", "--", "python", "-c", "import knn._C").returncode == 0
    local.write({"tool": "echo made by hand", ".gitignore": "/tool\n/runs\n/job.sh"})
    assert local.sh("hpckit render -o job.sh; hpckit prepare >&2; shellcheck job.sh; bash job.sh") == "sm80\none\n"
    assert (local.home / "builds").read_text() == ".\n"
    assert ", to be built" in local.hpckit("submit", "--dry-run", "-s", "arch=sm90").stderr
    assert "`build` made the env with another arch" in local.refused("rerun", "-s", "arch=sm90")

    local.write({"knn/ext.c": EXTENSION % "two"})
    assert ", to be built" in local.hpckit("submit", "--dry-run").stderr
    prefix = local.show(first)["env"]
    local.sh(f"chmod -R u+w {prefix}; find {prefix} -name '_C.*.so' -delete")
    assert local.completed(*local.json("rerun", first["id"]))["text"] == "sm80\none\n"


def test_the_files_that_a_build_reads_decide_when_it_runs_again(local):
    local.go_online()
    setup = COMPILES.replace("setup(", "setup(version=open('V').read(), ")
    local.write({"libs/knn/setup.py": setup, "libs/knn/V": "1", "libs/knn/README.md": "", "libs/knn/knn/a.py": ""})
    local.write({"native/ext.c": EXTENSION % "one", "make.sh": "cat flags >tool", "flags": "-O2", "train.py": ""})
    local.write({"libs/knn/ext.c": '#include "../../native/ext.c"'})
    local.write({"wheels/.keep": "", "more/pins.txt": "--find-links ../wheels"})
    local.write({"requirements.txt": "-r more/pins.txt\n-e libs/knn"})
    local.write({"exp.yaml": "venv: requirements.txt\nbuild: sh make.sh\nrun: cat tool"})
    local.commit()
    local.write({"train.py": "edited before the build"})
    code = "import knn._C; print(knn._C.__doc__)"
    assert local.hpckit("env", "shell", "--", "python", "-c", code).stdout == "one\n"
    for name, rebuilds in [
        *((name, True) for name in ("native/ext.c", "libs/knn/V", "flags")),
        *((name, False) for name in ("libs/knn/README.md", "libs/knn/knn/a.py", "train.py")),
    ]:
        before = (local.project / name).read_bytes()
        local.write({name: before + b"\n"})
        assert (", to be built" in local.hpckit("submit", "--dry-run").stderr) == rebuilds, name
        local.write({name: before})


def test_a_project_that_is_not_editable_is_copied_and_force_builds_again(local):
    local.go_online()
    local.write({"pyproject.toml": package("top"), "src/top/__init__.py": MAIN.format("one"), "train.py": ""})
    local.write({"requirements.txt": ".", "exp.yaml": "venv: requirements.txt\nrun: top"})
    first = local.hpckit("env", "build")
    assert "put `-e` before the path" in first.stderr
    local.write({"train.py": "edited"})
    assert local.hpckit("env", "build").stdout == first.stdout
    forced = local.hpckit("env", "build", "--force").stdout
    assert local.hpckit("env", "build").stdout == forced != first.stdout
    local.write({"src/top/__init__.py": MAIN.format("two")})
    assert ", to be built" in local.hpckit("submit", "--dry-run").stderr


def test_a_failed_build_shows_its_output_and_leaves_no_env(local, server, conda_tools):
    server.add_conda_package("greet", "1", {"bin/greet": "#!/bin/sh\necho hello"})
    local.write({".config/hpckit/config.yaml": f"mirrors: {{conda: '{server.mirror}'}}"}, local.home)
    local.write(
        {
            "env.yml": "channels: [lab]\ndependencies: [greet]",
            "exp.yaml": "conda: env.yml\nrun: greet\nbuild: greet; exit 3",
        }
    )
    assert "exp.yaml:3: `build` exited with code 3:\n  | hello" in local.hpckit("submit", code=1).stderr
    assert local.json("env", "list") == local.json("ps") == []


@pytest.mark.parametrize(("module", "mode"), [("_C", "lenient"), ("knn._C", "compat")])
def test_an_editable_extension_without_a_package_is_frozen(local, module, mode):
    local.go_online()
    local.write({"sub/setup.py": COMPILES.replace("knn._C", module), "sub/ext.c": EXTENSION % "one"})
    local.write({".gitignore": "*.so\n*.egg-info\nvenv"})
    install = f"uv pip install -q --python venv --reinstall -C editable_mode={mode} -e sub"
    local.sh(f"mkdir sub/knn; uv venv -q --python {sys.executable} venv; {install}")
    local.write({"exp.yaml": f"venv: venv\nrun: cd /; python -c 'import {module}; print({module}.__doc__)'"})
    local.commit()
    held = local.submit("--hold")
    local.write({"sub/ext.c": EXTENSION % "two"})
    local.sh(install)
    assert local.release(held)["text"] == "one\n"


def test_a_pixi_project(slurm, forge_tools):
    slurm.go_online()
    slurm.env["PATH"] += f":{forge_tools}/bin"
    manifest = """
        [workspace]
        channels = ["conda-forge"]
        platforms = ["linux-64"]
        conda-pypi-map = {conda-forge = "names.json"}
        [dependencies]
        python = "3.11.*"
        [pypi-dependencies]
        top = {path = ".", editable = true}
        [activation]
        scripts = ["activate.sh"]
        env = {WORD = "$PIXI_PROJECT_ROOT/word", PYTHONPATH = "$PIXI_PROJECT_ROOT/lib"}
        [feature.gpu]
        dependencies = {six = "*"}
        system-requirements = {cuda = "12"}
        [environments]
        gpu = ["gpu"]
        [tasks]
        train = "python -c 'import hpckit.job, six, top; top.main()'"
        """
    slurm.write({"pixi.toml": manifest, "names.json": "{}", "activate.sh": "export FROM=one", "word": "one\n"})
    slurm.write({"pyproject.toml": package("top"), "src/top/__init__.py": MAIN.format("one")})
    slurm.write(
        {"exp.yaml": "conda: {file: pixi.toml, environment: gpu}\nrun: top; echo $FROM; cat $WORD; pixi run -q train"}
    )
    assert "Run `pixi lock`" in slurm.refused("submit")
    slurm.sh("pixi lock -q; rm -rf .pixi src/*.egg-info ~/.cache", env={"CONDA_OVERRIDE_CUDA": "12"})
    before, held = files_of(slurm), slurm.submit("--hold")
    assert files_of(slurm) == before
    assert sum(path.stat().st_size for path in slurm.home.rglob("*") if path.is_file()) < 1024**2

    slurm.write({"word": "two\n", "src/top/__init__.py": MAIN.format("two")})
    slurm.write({"pixi.toml": f'{manifest}other = "true"\n'})
    run = slurm.finish()
    slurm.write({"activate.sh": "export FROM=two"})
    assert (run["text"], slurm.release(held)["text"]) == ("two\none\ntwo\ntwo\n", "one\n" * 4)
    assert ", to be built" in slurm.hpckit("submit", "--dry-run").stderr  # pixi compiles with the script's variables.
    assert slurm.show(run)["env"] == slurm.show(held)["env"]
    assert not slurm.show(run)["outputs"]
    slurm.write({"pixi.toml": manifest.replace('six = "*"', 'six = "*", idna = "*"')})
    assert "does not match pixi.toml. Run `pixi lock`" in slurm.refused("submit")


def test_a_wheelhouse_and_a_channel_in_a_line(local, server):
    local.go_online()
    server.add_wheel("only_here", "1.0")
    wheel = "only_here-1.0-py3-none-any.whl"
    local.write({f"wheels/{wheel}": server.files[f"/mirror/wheels/{wheel}"]}, local.home)
    local.write({".config/pip/pip.conf": f"[global]\nno-index = true\nfind-links = {local.home}/wheels"}, local.home)
    local.write({"env.yml": "dependencies:\n- conda-forge::python=3.11\n- pip:\n  - only_here\n"})
    assert local.hpckit("env", "shell", "env.yml", "--", "python", "-c", "import only_here").returncode == 0


def test_a_channel_in_a_line_or_in_condarc_goes_through_the_mirror(local, server, conda_tools):
    server.add_conda_package("greet", "1", {"bin/greet": "#!/bin/sh\necho hello"})
    empty = json.dumps({"packages": {}}).encode()
    server.files |= {
        f"/mirror/other/{subdir}/repodata.json": empty for subdir in ("noarch", "linux-64", "linux-aarch64")
    }
    local.write({".config/hpckit/config.yaml": f"mirrors: {{conda: '{server.mirror}'}}"}, local.home)
    local.write(
        {"a.yml": "channels: [other]\ndependencies: [lab::greet]", "b.yml": "channels: [other]\ndependencies:\n- greet"}
    )
    assert local.hpckit("env", "shell", "a.yml", "--", "greet").stdout == "hello\n"
    assert "Check b.yml:3" in local.refused("env", "lock", "b.yml")
    local.write({".condarc": "channels: [lab]"}, local.home)
    assert local.hpckit("env", "shell", "b.yml", "--", "greet").stdout == "hello\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("numpy=1.26.4=py311h64a7726_0", "`conda list` wrote this file"),
        ("numpy=1.26", "Write it like `numpy==2.1`"),
        ("numpy @ file:///croot/numpy_17/work", "If `pip freeze` wrote this line"),
        ("-e empty", "git submodule update"),
        ("./nowhere", "there is no ./nowhere"),
        ("-r nothing.txt", "nothing.txt does not exist"),
    ],
)
def test_a_line_that_pip_cannot_install_is_named_before_the_build(local, line, message):
    local.write(
        {"requirements.txt": f"# ours\nsix \\\n  >=1\n{line}\n", "exp.yaml": "venv: requirements.txt\nrun: 'true'"}
    )
    (local.project / "empty").mkdir()
    refusal = local.refused("check")
    assert "requirements.txt:4: " in refusal
    assert message in refusal
