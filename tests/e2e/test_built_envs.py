"""Locking and building, with real conda-lock, uv, conda, mamba and micromamba.

Most tests take small packages from a mirror on loopback that wants a password. The rest use conda-forge and PyPI.
"""

import hashlib
import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
import yaml
from support.site import PATIENCE

ENVIRONMENT = "name: mine\nchannels: [lab]\ndependencies:\n  - greet\n"
HOOK = 'export HOOK="ran$NEVER_SET"; false'


def with_mirror(site, server, tool):
    server.add_conda_package(
        "hooks", "1", {"etc/conda/activate.d/a.sh": HOOK, "etc/conda/env_vars.d/b.json": '{"B": "b c"}'}
    )
    server.add_conda_package("greet", "1", {"bin/greet": "#!/bin/sh\necho one"}, ["hooks"])
    config = f"mirrors: {{conda: '{server.mirror}', pip: '{server.mirror}/simple'}}"
    site.write({".config/hpckit/config.yaml": config}, site.home)
    site.write({"environment.yml": ENVIRONMENT, "exp.yaml": 'conda: environment.yml\nrun: greet; echo "$HOOK $B"'})
    site.env["CONDA_EXE"] = str(tool)
    return site.project / "environment.conda-lock.yml"


def locked(path):
    return {entry["name"]: entry for entry in yaml.safe_load(path.read_text())["package"]}


@pytest.mark.parametrize("tool", ["conda", "mamba", "micromamba"])
def test_submit_locks_builds_and_activates(slurm, server, conda_tools, tool):
    lock = with_mirror(slurm, server, conda_tools[tool])
    run = slurm.finish()
    assert run["text"] == "one\nran b c\n"
    prefix = Path(slurm.show(run)["env"])
    assert [env["prefix"] for env in slurm.json("env", "list")] == [str(prefix)]
    assert set(locked(lock)) == {"greet", "hooks"}
    slurm.call("bash", "-c", f"touch {prefix}/x || touch {prefix}/bin/x || echo >>{prefix}/bin/greet", code=1)
    assert slurm.call("grep", "-rl", "s3cret", slurm.storage, slurm.project, code=1).stdout == ""
    slurm.write({"typo.yaml": "conda: no-such-name\nrun: greet"})
    assert prefix.name not in slurm.refused("submit", "typo.yaml")
    assert not [path for path in slurm.home.rglob("*") if "greet" in path.name or "repodata" in path.name]


def test_a_queued_job_and_a_rerun_keep_their_env(local, server, conda_tools):
    lock = with_mirror(local, server, conda_tools["micromamba"])
    held = local.submit("--hold")
    server.add_conda_package("greet", "2", {"bin/greet": "#!/bin/sh\necho two"})
    server.requests.clear()
    local.write({"environment.yml": b"\xef\xbb\xbf# a comment\r\n" + ENVIRONMENT.replace("\n", "\r\n").encode()})
    assert local.finish()["text"].startswith("one")
    assert server.requests == []

    shutil.rmtree(local.storage / "cache")
    local.write({"environment.yml": ENVIRONMENT.replace("greet", "greet>=2")})
    assert local.finish()["text"].startswith("two")
    assert locked(lock)["greet"]["version"] == "2"
    assert local.release(held)["text"].startswith("one")
    first = local.show(held)["env"]
    local.sh(f"chmod -R u+w {first}; rm {first}/bin/greet")
    assert local.completed(*local.json("rerun", held["id"]))["text"].startswith("one")


@pytest.mark.parametrize("tool", ["conda", "micromamba"])
def test_an_edit_reaches_neither_a_later_job_nor_another_env(local, server, conda_tools, tool):
    with_mirror(local, server, conda_tools[tool])
    script = "#!/bin/sh\necho one"
    entry = {"_path": "bin/greet", "path_type": "hardlink", "size_in_bytes": len(script)}
    paths = {"paths_version": 1, "paths": [entry | {"sha256": hashlib.sha256(script.encode()).hexdigest()}]}
    server.add_conda_package("greet", "2", {"bin/greet": script, "info/paths.json": json.dumps(paths)})
    first = local.hpckit("env", "build").stdout.strip()
    local.sh(f"chmod u+w {first}/bin/greet; printf '#!/bin/sh\\necho eno' >{first}/bin/greet")
    assert ", to be built" in local.hpckit("submit", "--dry-run").stderr
    local.write({"other.yml": ENVIRONMENT + "variables: {A: b}"})
    assert local.hpckit("env", "shell", "other.yml", "--", "greet").stdout == "one\n"


def test_projects_share_an_env_and_a_lock_alone_builds_it(local, server, conda_tools):
    lock = with_mirror(local, server, conda_tools["micromamba"])
    assert local.hpckit("env", "lock").stdout == f"{lock}\n"
    local.write({"other/conda-lock.yml": lock.read_text().replace("environment.yml", "theirs.yml")})
    prefixes = {local.hpckit("env", "build", file).stdout for file in ("environment.yml", "other/conda-lock.yml")}
    assert len(prefixes) == 1
    assert local.hpckit("env", "shell", "--", "greet").stdout == "one\n"
    shell = local.start("hpckit", "env", "shell", "../exp.yaml", cwd=local.project / "other", stdin=-1)
    assert shell.communicate("greet; pwd")[0] == f"one\n{local.project}/other\n"


def test_a_lock_from_elsewhere_is_installed_through_the_mirror(local, server, conda_tools):
    lock = with_mirror(local, server, conda_tools["micromamba"])
    local.hpckit("env", "lock")
    text = lock.read_text().replace(f"url: {server.url}/mirror/lab\n", "url: lab\n")
    lock.write_text(text.replace(f"{server.url}/mirror", f"{server.url}/unreachable"))
    assert local.finish()["text"].startswith("one")


def test_two_at_once_build_once(local, server, conda_tools):
    with_mirror(local, server, conda_tools["micromamba"])
    server.stall = "greet-1"
    rivals = [local.start("hpckit", "submit", "--wait") for _ in range(2)]
    assert server.stalled.wait(PATIENCE)
    server.go_on.set()
    said = "".join(rival.communicate()[1] for rival in rivals)
    assert [rival.returncode for rival in rivals] == [0, 0], said
    assert (said.count("locked for"), said.count(", built in"), said.count(", ready in")) == (1, 1, 1)


def test_a_killed_build_leaves_nothing_that_looks_finished(local, server, conda_tools):
    with_mirror(local, server, conda_tools["micromamba"])
    server.stall = "greet-1"
    build = local.start("hpckit", "env", "build", start_new_session=True)
    assert server.stalled.wait(PATIENCE)
    os.killpg(build.pid, signal.SIGKILL)
    build.wait()
    server.go_on.set()
    assert local.json("env", "list") == []
    assert local.finish()["text"].startswith("one")


def test_an_installer_that_only_claims_success_is_caught(local, server, conda_tools):
    with_mirror(local, server, conda_tools["micromamba"])
    local.hpckit("env", "lock")
    assert "lacks hooks, greet" in local.hpckit("submit", env={"CONDA_EXE": "/bin/true"}, code=1).stderr
    assert local.json("env", "list") == local.json("ps") == []


@pytest.mark.parametrize("tool", ["conda", "micromamba"])
def test_a_failed_solve_shows_the_solvers_reason(local, server, conda_tools, tool):
    lock = with_mirror(local, server, conda_tools[tool])
    server.add_conda_package("broken", "1", {"x": ""}, ["long-gone >=3"])
    local.write({"environment.yml": ENVIRONMENT + "  - broken\n"})
    refusal = local.refused("submit")
    assert re.search(r"environment.yml cannot be solved:\n(.*\n)*.*long-gone", refusal)
    assert "s3cret" not in refusal
    assert not lock.exists()


def test_gpus_get_the_cuda_build_even_where_the_cpu_one_is_newer(local, server, conda_tools):
    lock = with_mirror(local, server, conda_tools["micromamba"])
    server.add_conda_package("pytorch", "2.13", {"x": ""}, build="cpu_0")
    server.add_conda_package("pytorch", "2.10", {"x": ""}, ["__cuda >=12.6"], build="cuda126_0")
    server.add_conda_package("py-cpuinfo", "1", {"y": ""})
    local.write({"environment.yml": ENVIRONMENT + "  - pytorch>=2\n  - py-cpuinfo\n"})
    versions = []
    for flags in ((), ("--gpu", "1"), ()):
        local.hpckit("env", "build", *flags)
        versions.append(locked(lock)["pytorch"]["version"])
    assert versions == ["2.13", "2.10", "2.10"]
    local.hpckit("env", "lock")
    local.finish()
    assert "CPU build" in local.hpckit("rerun", "--gpu", "1", env={"CUDA_VISIBLE_DEVICES": "0"}).stderr
    local.hpckit("env", "lock", "--gpu", "1")
    local.write({"hpckit.yaml": "site: {cuda: 11.8}"})
    assert "a build of pytorch for CUDA 11.8" in local.refused("env", "build", "--gpu", "1")
    local.hpckit("env", "lock")
    assert "has the CPU build of pytorch" in local.hpckit("env", "build", lock.name, "--gpu", "1").stderr


def test_a_token_in_a_mirrors_address_is_kept_out_of_the_lock(local, server, conda_tools):
    lock = with_mirror(local, server, conda_tools["micromamba"])
    server.files |= {path.replace("/mirror", "/mirror/t/abc123"): data for path, data in server.files.items()}
    local.write({".config/hpckit/config.yaml": f"mirrors: {{conda: '{server.mirror}/t/abc123'}}"}, local.home)
    assert "holds a token" in local.refused("env", "lock")
    assert not lock.exists()


def test_conda_may_come_from_a_module(slurm, server, conda_tools):
    with_mirror(slurm, server, "")
    slurm.write({"modules/mamba/2.lua": f'prepend_path("PATH", "{conda_tools["micromamba"].parent}")'}, slurm.home)
    slurm.env |= {"MODULEPATH": str(slurm.home / "modules"), "PATH": slurm.env["PATH"].replace(":/usr/local/bin", "")}
    assert "pass -y to install micromamba" in slurm.refused("submit")
    slurm.write({"exp.yaml": "modules: [mamba/2]\nconda: environment.yml\nrun: greet"})
    assert slurm.finish()["text"] == "one\n"


def test_a_committed_script_runs_after_prepare(slurm, server, conda_tools):
    lock = with_mirror(slurm, server, conda_tools["micromamba"])

    def run_it(code):
        slurm.call("sbatch", "--wait", "-o", "out.txt", "job.sbatch", env={"PATH": "/usr/bin:/bin"}, code=code)
        return (slurm.project / "out.txt").read_text()

    slurm.hpckit("render", "-o", "job.sbatch")
    assert "hpckit prepare exp.yaml" in run_it(1)
    slurm.hpckit("prepare")
    assert run_it(0) == "one\nran b c\n"
    slurm.hpckit("render", "-o", "job.sbatch", "--check")
    slurm.call("shellcheck", "job.sbatch")
    slurm.commit()
    assert ".hpckit" not in slurm.sh("git ls-files")
    lock.write_text(lock.read_text() + "# pulled\n")
    assert "hpckit prepare exp.yaml" in run_it(1)


@pytest.mark.parametrize("file", ["requirements.txt", "uv.lock"])
def test_a_venv_is_built_and_nothing_leaks_into_it(slurm, server, conda_tools, file):
    with_mirror(slurm, server, "")
    for version in ("1.0", "2.0"):
        server.add_wheel("tiny", version)
    slurm.write(
        {"requirements.txt": "-r more.txt\n-c limits.txt\n", "more.txt": "tiny  # ours", "limits.txt": "tiny<2"}
    )
    slurm.write({"pyproject.toml": '[project]\nname = "p"\nversion = "1"\ndependencies = ["tiny<2"]'})
    slurm.call("uv", "lock", "--python", sys.executable, env={"UV_DEFAULT_INDEX": f"{server.mirror}/simple"})
    code = "import importlib.util as u, tiny; print(tiny.VERSION, u.find_spec('stray'))"
    slurm.write({"exp.yaml": f'venv: {file}\nrun: python -c "{code}"; ! type stray-tool 2>/dev/null'})
    slurm.write({"lib/stray.py": "", "other/bin/stray-tool": ""}, slurm.home)
    (slurm.home / "other/bin/stray-tool").chmod(0o755)
    shell = {"PYTHONPATH": f"{slurm.home}/lib", "VIRTUAL_ENV": f"{slurm.home}/other"}
    assert slurm.finish(env=shell | {"PATH": f"{slurm.home}/other/bin:{slurm.env['PATH']}"})["text"] == "1.0 None\n"
    assert slurm.call("grep", "-rl", "s3cret", slurm.storage, code=1).stdout == ""
    if file == "uv.lock" and sys.version_info >= (3, 11):
        slurm.sh("sed -i 's/tiny<2/Other_Name/' pyproject.toml")
        assert "uv.lock lacks other-name" in slurm.refused("submit")


def with_uv_lock(site, server):
    with_mirror(site, server, "")
    server.add_wheel("tiny", "1.0")
    server.add_wheel("other", "1.0")
    site.write({"pyproject.toml": '[project]\nname = "p"\nversion = "1"\ndependencies = ["tiny", "other"]'})
    site.call("uv", "lock", "--python", sys.executable, env={"UV_DEFAULT_INDEX": f"{server.mirror}/simple"})
    site.write({"exp.yaml": "venv: uv.lock\nrun: python -c 'import tiny, other'"})
    return site.project / "uv.lock"


def test_a_damaged_env_is_found_and_built_again_beside_the_one_in_use(local, server):
    with_uv_lock(local, server)
    held = local.submit("--hold")
    first = Path(local.show(held)["env"])
    assert first.stat().st_mode & 0o077 == (local.storage / "cache").stat().st_mode & 0o077 == 0
    local.sh(f"chmod -R u+w {first}; find {local.storage} -name tiny.py -delete; touch {first}/in-use")
    local.hpckit("release", held["id"])
    assert local.ended(held)["state"] == "FAILED"
    why = local.json("why")
    assert re.search("has lost lib/.*/tiny.py", why["message"])
    assert why["advice"].endswith(f"hpckit rerun {held['id']}")

    second = local.show(local.completed(*local.json("rerun", held["id"])))["env"]
    assert second != str(first)
    assert (first / "in-use").exists()
    assert local.show(local.finish())["env"] == second
    assert local.show(local.completed(*local.json("rerun", "--resume", held["id"])))["env"] == second


def test_a_waiting_job_does_not_import_a_module_that_was_edited(local, server):
    with_uv_lock(local, server)
    held = local.submit("--hold")
    local.sh(f"cd {local.show(held)['env']}/lib/*/site-packages; touch tiny.py; chmod u+w other.py; echo >>other.py")
    local.sh(f"touch {local.storage}/envs/*.files")  # as people do against a purge
    local.hpckit("release", held["id"])
    assert "other.py was edited in its built environment" in local.ended(held)["text"]
    assert ", to be built" in local.hpckit("submit", "--dry-run").stderr
    local.completed(*local.json("rerun"))


def test_uvs_default_groups_can_be_left_out(local, server):
    with_uv_lock(local, server)
    project = '[project]\nname = "p"\nversion = "1"\ndependencies = ["tiny"]\n[dependency-groups]\ndev = ["other"]'
    local.write({"pyproject.toml": project})
    local.call("uv", "lock", "--python", sys.executable, env={"UV_DEFAULT_INDEX": f"{server.mirror}/simple"})
    for venv, has_it in (("uv.lock", True), ("{file: uv.lock, groups: []}", False)):
        local.write({"exp.yaml": f"venv: {venv}\nrun: ls $VIRTUAL_ENV/lib/*/site-packages"})
        run = local.finish()
        assert ("other.py" in run["text"]) == has_it
    local.hpckit("gc", "-y", "--older-than", "0")
    assert local.completed(*local.json("rerun"))["text"] == run["text"]


def test_uv_run_works_where_only_hpckit_has_uv(local, server):
    with_uv_lock(local, server)
    local.write({"exp.yaml": "venv: uv.lock\nrun: uv run python -c 'import tiny'"})
    (local.bin / "hpckit").symlink_to(Path(sys.executable).with_name("hpckit"))
    local.finish(env={"PATH": f"{local.bin}:/usr/bin:/bin"})


def test_a_uv_lock_from_pypi_is_installed_through_the_mirror(local, server):
    lock = with_uv_lock(local, server)
    layout = f"{server.url}/unreachable/packages/aa/bb/{'c' * 60}/tiny"
    text = lock.read_text().replace(f"{server.url}/mirror/wheels/tiny", layout)
    text = text.replace(f"{server.url}/mirror/simple", f"{server.url}/unreachable/simple")
    del server.files["/mirror/simple/other/"]  # so it is as from an index of its own
    digest = re.search(r"/tiny.*sha256:(\w+)", text)[1]
    lock.write_text(text.replace(digest, "0" * 64))
    assert "Hash mismatch" in local.hpckit("env", "build", code=1).stderr
    lock.write_text(text)
    assert "may not match" not in local.hpckit("submit", "--wait").stderr
    assert not [path for path, _ in server.requests if "unreachable" in path]


def test_the_shells_pythonpath_is_kept_only_if_asked_for(local):
    local.call(sys.executable, "-m", "venv", "--without-pip", "venv")
    for settings, is_kept in (("", False), ("env: {PYTHONPATH: 'src:$PYTHONPATH'}", True)):
        local.write({"exp.yaml": f"venv: venv\nrun: echo $PYTHONPATH\n{settings}"})
        done = local.hpckit("submit", "--follow", env={"PYTHONPATH": "/from/the/shell"})
        assert ("/from/the/shell" in done.stdout, "PYTHONPATH does not reach" in done.stderr) == (is_kept, not is_kept)


def test_a_real_lock_runs_on_a_node_with_no_internet(slurm):
    """With no conda at all, too."""
    slurm.go_online()
    slurm.env["PATH"] = slurm.env["PATH"].replace(":/usr/local/bin", "")
    slurm.write({"environment.yml": "dependencies:\n  - python=3.11\n  - numpy\n  - pip:\n    - einops\n"})
    slurm.write({".local/lib/python3.11/site-packages/numpy.py": "raise SystemExit('leaked')"}, slurm.home)
    code = "import einops, numpy; print(einops.rearrange(numpy.ones((2, 3)), 'a b -> b a').shape)"
    slurm.write({"exp.yaml": f'conda: environment.yml\nrun: python -c "{code}"'})
    assert slurm.finish("-y")["text"] == "(3, 2)\n"
    assert (slurm.storage / "tools/micromamba/bin/micromamba").exists()
    assert sum(path.stat().st_size for path in slurm.home.rglob("*") if path.is_file()) < 1024**2


def test_a_pip_mirror_with_a_password(local, server):
    local.go_online()
    server.add_wheel("tiny", "1.0")
    local.write({".config/hpckit/config.yaml": f"mirrors: {{pip: '{server.mirror}/simple'}}"}, local.home)
    local.write({"env.yml": "dependencies: [python=3.11, {pip: [tiny]}]"})
    assert local.hpckit("env", "shell", "env.yml", "--", "python", "-c", "import tiny").returncode == 0
    assert local.call("grep", "-rl", "s3cret", local.storage, local.project, code=1).stdout == ""


@pytest.mark.parametrize("name", ["env.yml", "llm", "rl"])
def test_real_cuda_locks_have_one_torch(local, name):
    local.go_online()
    local.write({"env.yml": "dependencies: [python=3.13, pytorch=2.10.0, {pip: [smplx==0.1.28]}]"})
    packages = locked(Path(local.hpckit("env", "lock", name, "--gpu", "1").stdout.strip()))
    assert "cuda" in packages["pytorch"]["url"]
    from_pip = [name for name, entry in packages.items() if entry["manager"] == "pip"]
    assert from_pip
    assert not [name for name in from_pip if re.match(r"torch$|torchvision|triton|numpy$|nvidia-cu", name)]


def test_imagegen_has_pypis_torch_for_cuda_12(local):
    local.go_online()
    packages = locked(Path(local.hpckit("env", "lock", "imagegen", "--gpu", "1").stdout.strip()))
    assert {"torch", "torchvision", "nvidia-cublas-cu12"} <= packages.keys()
    assert "pytorch" not in packages
    assert "cp312-cp312-manylinux" in packages["torch"]["url"]


def test_a_shipped_env_by_name_unless_the_user_has_one(local, conda_tools):
    local.go_online()
    local.write({"exp.yaml": "conda: cpu\nrun: echo $CONDA_PREFIX; python -c 'import numpy' || true"})
    local.hpckit("render", "-o", "job.sh")
    local.call("micromamba", "create", "-qy", "--offline", "-p", own := local.home / "micromamba/envs/cpu")
    local.env["MAMBA_ROOT_PREFIX"] = str(local.home / "micromamba")
    assert local.finish()["text"].split()[0] == local.sh("bash job.sh").split()[0] == str(own)
    shutil.rmtree(own)
    assert "hpckit prepare" in local.call("bash", "job.sh", code=1).stderr
    local.hpckit("prepare")
    assert local.finish()["text"] == local.sh("bash job.sh") == local.json("env", "list")[0]["prefix"] + "\n"
    assert (local.project / "cpu.conda-lock.yml").exists()
