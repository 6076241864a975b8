"""`rerun` is the same run, or says what differs."""

import shutil
import subprocess
import zipfile
from pathlib import Path

READS = "import os; print(*(os.environ.get(n, '-') for n in ('NUM_LAYERS', 'WIDTH', 'OMP_NUM_THREADS')))"


def make_wheel(folder, version):
    with zipfile.ZipFile(folder / f"tiny-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", f"print({version})")
        info = f"tiny-{version}.dist-info"
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: tiny\nVersion: {version}\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")


def test_inherited_variables_come_back(site):
    site.write({"exp.yaml": "run: python train.py", "train.py": READS})
    first = site.finish(env={"NUM_LAYERS": "12", "OMP_NUM_THREADS": "3", "UNREAD": "1"})
    assert site.show(first)["inherited"].keys() - {"PATH"} == {"NUM_LAYERS", "OMP_NUM_THREADS"}
    again = site.completed(*site.json("rerun", env={"WIDTH": "7"}))
    assert first["text"] == again["text"] == site.completed(*site.json("rerun"))["text"] == "12 - 3\n"
    assert site.completed(*site.json("rerun", "--no-check", env={"WIDTH": "7"}))["text"] == "12 7 3\n"


def test_a_value_that_may_be_a_secret_is_compared_and_not_recorded(local):
    given = {"MY_TOKEN": "tok-1234-abcd", "DB": "postgres://ada:Pw-77-x@db/x"}
    local.finish("--", 'test "$MY_TOKEN$DB"', env=given)
    assert subprocess.run(["zgrep", "-lE", "tok-1234|Pw-77", *local.storage.glob("runs/*/hpckit-*")]).returncode == 1
    said = local.refused("rerun", env={"DB": "another-long-value"})
    assert "DB has another value" in said
    assert "MY_TOKEN is not set" in said
    local.hpckit("rerun", "--wait", env=given | {"MY_TOKEN": "a-new-token"})


def test_it_finds_the_python_that_the_first_run_had(local):
    local.sh("python -m venv --without-pip ~/env")
    active = {"PATH": f"{local.home}/env/bin:{local.env['PATH']}"}
    first = local.finish("--", "python", "-c", "import sys; print(sys.prefix)", env=active)
    assert local.completed(*local.json("rerun"))["text"] == first["text"] == f"{local.home}/env\n"


def test_each_attempt_records_its_packages_and_a_rerun_refuses_others(local):
    local.write({"exp.yaml": "venv: .venv\nrun: python -c 'print(1)'"})
    local.sh("python -m venv --without-pip .venv")
    (packages,) = local.project.glob(".venv/lib/*/site-packages")
    (packages / "tiny-1.0.dist-info").mkdir()
    held = local.submit("--hold")
    (packages / "tiny-1.0.dist-info").rename(packages / "tiny-2.0.dist-info")
    (recorded,) = local.show(local.release(held))["packages"]
    assert (recorded["env"], recorded["versions"]["tiny"]) == (f"{local.project}/.venv", "2.0")

    (packages / "added-1.0.dist-info").mkdir()
    (waiting,) = local.json("rerun", "--hold")
    (packages / "tiny-2.0.dist-info").rename(packages / "tiny-3.0.dist-info")
    assert "the package tiny is 3.0 instead of 2.0" in local.refused("rerun", held["id"])
    local.hpckit("release", waiting["id"])
    assert local.ended(waiting)["cause"] == "not_as_submitted"
    assert "tiny is 3.0 instead of 2.0" in local.refused("rerun", waiting["id"])
    local.hpckit("rerun", held["id"], "--no-check", "--wait")


def test_an_env_is_built_again_with_the_recorded_versions(local):
    make_wheel(local.home, 1)
    local.write({"exp.yaml": "venv: requirements.txt\nrun: python -m tiny"})
    local.env |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(local.home)}
    local.write({"requirements.txt": "tiny"})
    first = local.finish()
    make_wheel(local.home, 2)
    local.hpckit("gc", "-y", "--older-than", "0")
    assert local.finish()["text"] == "2\n"
    again = local.completed(*local.json("rerun", first["id"]))
    local.hpckit("gc", "-y", "--older-than", "0")
    assert first["text"] == again["text"] == local.completed(*local.json("rerun", again["id"]))["text"] == "1\n"

    record = Path(first["dir"], "hpckit-run.json")  # hpckit 0.4 recorded no versions.
    record.write_text(record.read_text().replace('"pins"', '"unknown"'))
    assert "no record of its packages' versions" in local.refused("rerun", first["id"])


def test_an_env_is_not_built_again_from_files_that_have_changed(local, server, conda_tools):
    """The lock is outside the project, so the env can be built only from the live files."""
    server.add_conda_package("greet", "1", {"bin/greet": ""})
    local.write({".config/hpckit/config.yaml": f"mirrors: {{conda: '{server.mirror}'}}"}, local.home)
    local.write({"env.yml": "channels: [lab]\ndependencies: [greet]"}, local.home)
    local.env["CONDA_EXE"] = str(conda_tools["micromamba"])
    local.write({"exp.yaml": "conda: ../home/env.yml\nbuild: cp flags tool\nrun: cat tool", "flags": "one"})
    first = local.finish()
    local.hpckit("gc", "-y", "--older-than", "0")
    local.write({"flags": "two"})
    for _ in range(2):  # The second time, the new env has the name of the old one.
        assert "files that have changed since: flags" in local.refused("rerun")
    local.write({"flags": "one"})
    assert local.completed(*local.json("rerun"))["text"] == first["text"] == "one"


def test_a_lost_manifest_stops_the_job_and_the_rerun(local):
    local.write({"a": ""})
    held = local.submit("--hold", "--", "touch made")
    done = local.finish("--", "touch made")
    for run in (held, done):
        Path(run["dir"], "hpckit-manifest.json.gz").write_text("damaged")
        assert "is gone or damaged" in local.refused("rerun", run["id"])
    local.hpckit("release", held["id"])
    assert "its manifest" in local.ended(held)["text"]
    assert local.show(done)["outputs"] == [f"{done['workdir']}/made"]
    shutil.rmtree(local.storage / "code")
    assert f"{done['workdir']}/made" in local.show(done)["outputs"]


def test_it_refuses_when_the_python_of_the_first_run_is_gone(local):
    local.sh("python -m venv --without-pip ~/env; cd ~/env/lib/*/site-packages; mkdir tiny-1.0.dist-info")
    activated = local.finish("--", "python", "-c", "", env={"PATH": f"{local.home}/env/bin:{local.env['PATH']}"})
    local.write({"exp.yaml": "setup: PATH=~/env/bin:$PATH\nrun: python -c ''"})
    in_setup = local.finish()
    local.sh("mv ~/env ~/moved")
    assert f"the environment {local.home}/env is gone" in local.refused("rerun", activated["id"])
    assert "tiny is missing" in local.hpckit("rerun", in_setup["id"], "--wait", code=1).stderr


def test_it_refuses_other_data_from_the_run_that_it_waited_for(local):
    local.write({"data/x": "stale"})
    first = local.finish("--", "echo fresh >data/x")
    second = local.finish("--after", first["id"], "--", "cat data/x")
    assert local.completed(*local.json("rerun"))["text"] == second["text"] == "fresh\n"
    Path(first["workdir"], "data/x").unlink()
    assert f"{first['id']}/work/data/x is gone" in local.refused("rerun", second["id"])


def test_a_setting_may_be_named_like_a_key_and_a_password_may_be_short(local):
    local.finish("--", 'echo "$METRIC_KEY $EOS_TOKEN ${#DB_PW}"', env={"METRIC_KEY": "val_loss", "DB_PW": "hunter2"})
    assert subprocess.run(["zgrep", "-l", "hunter2", *local.storage.glob("runs/*/hpckit-*")]).returncode == 1
    assert "METRIC_KEY has another value" in local.refused("rerun", env={"METRIC_KEY": "acc", "DB_PW": "x"})
    again = local.json("rerun", env={"METRIC_KEY": "val_loss", "DB_PW": "x", "EOS_TOKEN": "</s>"})
    assert local.completed(*again)["text"] == "val_loss  1\n"


def test_it_refuses_when_a_token_is_gone_from_dotenv(local):
    local.write({".env": "MY_TOKEN=tok-1234-abcd"})
    local.finish("--", "source .env")
    (local.project / ".env").unlink()
    assert "in .env, MY_TOKEN is not set" in local.refused("rerun")


def test_a_site_that_may_drop_variables_compares_them(slurm):
    slurm.write({"exp.yaml": "run: python3 train.py", "train.py": READS})
    slurm.write({".config/hpckit/config.yaml": "site: {secrets: file}"}, slurm.home)
    slurm.finish(env={"NUM_LAYERS": "12"})
    assert "NUM_LAYERS is not set" in slurm.refused("rerun")
    assert slurm.completed(*slurm.json("rerun", "-p", "local", env={"NUM_LAYERS": "12"}))["text"] == "12 - -\n"


def test_it_refuses_files_that_were_added_to_an_input(local):
    local.write({"exp.yaml": "run: cat shards/*; test -e shards/cache || touch shards/cache\ninputs: [shards]"})
    local.write({"shards/a": "a"})
    local.finish()
    local.completed(*local.json("rerun"))
    local.write({"shards/b": "b"})
    assert "shards/b was added" in local.refused("rerun")
    assert local.completed(*local.json("rerun", "--no-check"))["text"] == "ab"


def test_a_run_that_went_on_from_another_is_repeated_from_the_same_outputs(local):
    first = local.finish("--", "echo step >>rows; wc -l <rows")
    second = local.completed(*local.json("rerun", "--resume"))
    assert local.completed(*local.json("rerun"))["text"] == second["text"] == "2\n"
    Path(first["workdir"], "rows").unlink()
    assert "work/rows is gone" in local.refused("rerun", second["id"])


def test_variables_that_are_expanded_or_found_by_a_prefix_come_back(local):
    program = "import os; print(os.path.expandvars('${SPLIT}'), [n for n in os.environ if n.startswith('CFG_')])"
    local.write({"a.py": program})
    first = local.finish("--", "python", "a.py", env={"SPLIT": "a", "CFG_A": "1"})
    assert local.completed(*local.json("rerun", env={"SPLIT": "b"}))["text"] == first["text"] == "a ['CFG_A']\n"
