"""`container`, with real Apptainer and a real registry. Pyxis and Enroot are stand-ins that call Apptainer."""

import json
import os
import sys
from contextlib import suppress

import psutil
import pytest
from support import images, pyxis

INSIDE = "[[ -e /etc/in-the-image ]]"
SAVES_ON_SIGNAL = """
import signal, sys, time

def save(number, _):
    time.sleep(1)
    import decimal, mailbox  # These have not been read from the image yet.
    print("saved after", signal.Signals(number).name)
    sys.exit()

signal.signal(signal.SIGTERM, save)
signal.signal(signal.SIGUSR2, save)
print("ready")
time.sleep(300)
"""


@pytest.fixture
def boxed(slurm, forge_tools):
    """A user of a cluster that has Apptainer, whose project runs in the test image."""
    slurm.env["PATH"] += f":{forge_tools}/bin"
    slurm.write({"hpckit.yaml": f"defaults: {{container: {forge_tools}/image.sif}}"})
    return slurm


@pytest.fixture(params=["apptainer", "pyxis"])
def either(request, boxed, forge_tools):
    if request.param == "pyxis":
        pyxis.install(boxed, forge_tools)
        boxed.write({"hpckit.yaml": f"defaults: {{container: {forge_tools}/image.sqsh}}"})
    return boxed


def test_a_job_sees_its_files_and_variables_but_not_the_home(either, server):
    server.push("models/a/tiny", {"config.json": "the model\n"})
    either.env |= {"HF_ENDPOINT": server.url, "TOKEN": 'a $(b) "c"', "HPCKIT_STORAGE": f"{either.home}/my storage"}
    either.write(
        {"private": "", "sets/x": "outside\n", ".local/lib/python3.11/site-packages/stray.py": ""}, either.home
    )
    either.write({"data/x": "data\n", "live/x": "live\n", "lib.py": "print('frozen')", ".env": "A=dotenv\n"})
    either.write(
        {
            "exp.yaml": f"""
        vars: {{lr: "it's $1"}}
        env: {{PATH: "/first:$PATH"}}
        secrets: [TOKEN]
        inputs: [live, ~/sets]
        models: [a/tiny]
        gpus: 1
        partition: a800
        setup: greet() {{ echo "$lr" "$TOKEN"; }}
        run: |
          {INSIDE}; greet; echo "${{PATH%%:*}} $CUDA_VISIBLE_DEVICES"
          cat data/x live/x ~/sets/x .env "$HF_HUB_CACHE"/models--a--tiny/snapshots/*/config.json
          python -c 'import hpckit.job, lib, importlib.util as u; print(u.find_spec("stray"))'
          git log -1 --format=%s
          [[ ! -e ~/private ]]
          touch out.txt live/new; echo kept >~/result.txt; mkdir ~/.cache; echo . >~/.cache/x
          exit 7
        """
        }
    )
    either.commit()
    held = either.submit("--hold")
    either.write({"lib.py": "print('live')"})
    either.hpckit("release", held["id"])
    run = either.ended(held)
    first, second, rest = run["text"].partition("srun: error")[0].split("\n", 2)
    assert (first, rest) == ('it\'s $1 a $(b) "c"', "data\nlive\noutside\nA=dotenv\nthe model\nfrozen\nNone\nwork\n")
    assert second in ("/first 0", "/first 1", "/first 2", "/first 3")
    assert run["exit_code"] == 7
    assert sorted(os.path.relpath(path, run["dir"]) for path in either.show(run)["outputs"]) == ["home", "work/out.txt"]
    assert os.listdir(f"{run['dir']}/home") == ["result.txt"]
    assert (either.project / "live/new").exists()
    assert either.call("grep", "-rlF", "$(b)", run["dir"], "--exclude=*.log", code=1).stdout == ""


def test_links_in_inputs_commas_and_attach(boxed):
    boxed.env |= {"HPCKIT_STORAGE": f"{boxed.home}/storage", "APPTAINER_CLEANENV": "1", "WORD": "inherited"}
    boxed.write({"real/x": "linked\n", "a,b/x": "comma\n", "sets/.keep": ""}, boxed.home)
    boxed.sh("mkdir ~/sets/train; ln -s ~/real ~/sets/train/cats")
    command = "cat ~/sets/train/cats/x ~/a,b/x lib.py; echo $WORD"
    boxed.write({"lib.py": "frozen\n", "exp.yaml": f"inputs: [~/sets, '~/a,b']\nrun: {command}; sleep 300"})
    run = boxed.submit()
    boxed.logged(run, "linked\ncomma\nfrozen\ninherited\n")
    boxed.write({"lib.py": "live\n"})
    assert boxed.hpckit("attach", run["id"], "--", "bash", "-c", f"{INSIDE} && {command}").stdout.startswith(
        "linked\ncomma\nfrozen\n"
    )


@pytest.mark.parametrize("launcher", ["srun", "torchrun"])
def test_ranks_start_on_two_nodes_after_one_setup(boxed, forge_tools, launcher):
    if launcher == "srun":
        pyxis.install(boxed, forge_tools)
    rank = "import torch.distributed as d; d.init_process_group('gloo'); d.barrier()" if launcher == "torchrun" else ""
    boxed.write(
        {
            "exp.yaml": f"""
        container: {{image: {forge_tools}/image.{"sqsh" if launcher == "srun" else "sif"}, mounts: ["{sys.prefix}:ro"]}}
        launcher: {launcher}
        nodes: 2
        gpus: 1
        partition: a800
        vars: {{lr: 3}}
        env: {{GLOO_SOCKET_IFNAME: eth0}}
        setup: echo once; word=shared; export PATH={sys.prefix}/bin:$PATH; mkdir sub; cd sub
        run: |
          {INSIDE}; python -c "{rank}"
          echo $RANK $SLURMD_NODENAME $lr $word ${{PWD##*/}}; exit $((RANK * 5))
        """
        }
    )
    run = boxed.ended(boxed.submit())
    lines = [line for line in run["text"].splitlines() if "once" in line or "shared" in line]
    assert sorted(lines) == ["[rank0]:0 gpu-001 3 shared sub", "[rank1]:1 gpu-002 3 shared sub", "once"], run["text"]
    assert run["exit_code"] == 5


def test_the_warning_reaches_the_program(either):
    either.write(
        {"train.py": SAVES_ON_SIGNAL, "exp.yaml": "warn: {signal: USR2}\nrun: python train.py; touch $HPCKIT_DONE_FILE"}
    )
    run = either.submit()
    either.logged(run, "ready")
    either.warn(run)
    assert "saved after SIGUSR2" in either.completed(run)["text"]


def test_a_cancelled_program_can_still_read_its_image_and_save(boxed):
    boxed.write({"train.py": SAVES_ON_SIGNAL, "exp.yaml": "run: python train.py"})
    run = boxed.submit()
    boxed.logged(run, "ready")
    boxed.hpckit("cancel", run["id"])
    boxed.logged(run, "saved after SIGTERM")


def test_the_image_outlasts_a_term_for_every_process(boxed, forge_tools):
    """This Apptainer has its own squashfuse_ll, as the one from an RPM package has."""
    boxed.sh(
        f"mkdir -p ~/rpm/bin; cd ~/rpm; from={forge_tools}/env; cp $from/bin/apptainer bin; cp -r $from/libexec .; "
        "ln -s $from/etc $from/var $from/lib .; ln -s $from/bin/squashfuse_ll libexec/apptainer/bin"
    )
    boxed.env["PATH"] = f"{boxed.home}/rpm/bin:{boxed.env['PATH']}"
    boxed.write({"train.py": SAVES_ON_SIGNAL, "exp.yaml": "run: python train.py"})
    run = boxed.submit("-p", "local")
    boxed.logged(run, "ready")
    scripts = [
        p for p in psutil.process_iter(["cmdline"]) if f"{run['dir']}/hpckit-job.sh" in (p.info["cmdline"] or ())
    ]
    job = {*scripts, *(child for script in scripts for child in script.children(recursive=True))}
    assert any(process.name() == "squashfuse_ll" for process in job if process.is_running())
    for process in job:
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    assert "saved after SIGTERM" in boxed.ended(run)["text"]


def test_a_local_sweep_and_prepare_run_inside(boxed):
    boxed.write(
        {
            "exp.yaml": f"""
        partition: local
        prepare: '{INSIDE}; echo made >made.txt'
        sweep: {{params: {{seed: [1, 2]}}}}
        run: '{INSIDE}; echo $seed $(cat made.txt)'
        """
        }
    )
    (sweep,) = boxed.json("wait", boxed.submit()["id"])
    assert [boxed.hpckit("logs", f"{sweep['id']}.{n}").stdout for n in (0, 1)] == ["1 made\n", "2 made\n"]
    assert boxed.hpckit("env", "shell", "--", "ls", "/etc/in-the-image", "made.txt").stdout.count("\n") == 2


def test_a_job_starts_with_the_home_that_prepare_left(boxed):
    prepare = "mkdir ~/.cache; seq $n >~/.cache/large; echo $n >~/small; echo old >~/own"
    run = "tail -n 1 ~/.cache/large; cat ~/small ~/own; echo new >~/own; ! (: >>~/.cache/large) 2>/dev/null"
    boxed.write({"exp.yaml": f"partition: local\nvars: {{n: 300000}}\nprepare: {prepare}\nrun: '{run}'"})
    held = boxed.submit("--hold")
    boxed.hpckit("prepare", "-s", "n=1")
    boxed.hpckit("gc", "-y", "--older-than", "0")
    first = boxed.release(held)
    assert first["text"] == boxed.completed(*boxed.json("rerun"))["text"] == "300000\n300000\nold\n"
    assert os.listdir(f"{first['dir']}/home") == ["own"]
    boxed.sh(f"rm {boxed.storage}/homes/*/small")
    assert "gone or damaged" in boxed.refused("rerun")


def test_a_committed_script_runs_inside(boxed, colleague, forge_tools):
    boxed.write({"sets/x": "linked\n"}, boxed.home)
    boxed.write({"exp.yaml": f"vars: {{lr: 1}}\nrun: '{INSIDE}; echo $lr; cat data/x; touch out'"})
    boxed.sh("ln -s ~/sets data")
    boxed.hpckit("render", "-o", "job.sbatch")
    boxed.call("shellcheck", "job.sbatch")
    boxed.call("sbatch", "--wait", "-o", "log", "job.sbatch", "lr=2", env={"PATH": f"/usr/bin:{forge_tools}/bin"})
    assert (boxed.project / "log").read_text() == "2\nlinked\n"
    assert (boxed.project / "out").exists()


def test_an_image_is_pinned_pulled_once_and_kept_while_in_use(boxed, registry):
    files, address = images.layer(with_python=False), f"docker://{registry.host}/lab/tiny:v1"
    own = {"PATH": "/usr/bin", "lr": "the image's", "TOKEN": "the image's"}
    digest = registry.push("lab/tiny", "v1", files, own | {"VERSION": "one"})
    boxed.write({"exp.yaml": f"container: {address}\nvars: {{lr: 3}}\nsecrets: [TOKEN]\nrun: echo $VERSION $lr $TOKEN"})
    boxed.env["TOKEN"] = "mine"
    assert "apptainer registry login" in boxed.refused("submit")
    boxed.env |= dict(zip(("APPTAINER_DOCKER_USERNAME", "APPTAINER_DOCKER_PASSWORD"), images.LOGIN, strict=True))
    held = boxed.submit("--hold")
    assert json.loads((boxed.project / "hpckit.lock").read_text())["images"] == {address: digest}
    assert sum(path.stat().st_size for path in boxed.home.rglob("*") if path.is_file()) < 10_000

    registry.push("lab/tiny", "v1", files, own | {"VERSION": "two"})
    assert ", ready in" in boxed.hpckit("env", "build").stderr
    boxed.hpckit("env", "lock")
    assert boxed.finish()["text"] == "two 3 mine\n"
    boxed.hpckit("gc", "-y", "--older-than", "0s", "--only", "env")
    (kept,) = boxed.json("env", "list")
    assert (kept["source"], kept["prefix"]) == (address, boxed.show(held)["env"])
    assert boxed.release(held)["text"] == "one 3 mine\n"

    boxed.sh(f"chmod u+w {kept['prefix']}; rm {kept['prefix']}/image.sif")
    assert boxed.completed(*boxed.json("rerun", held["id"]))["text"] == "one 3 mine\n"
    assert "has no image lab/tiny:v2" in boxed.refused(
        "env", "build", boxed.sh("sed s/v1/v2/ exp.yaml >b.yaml; printf b.yaml")
    )


def test_a_site_with_pyxis_pulls_with_enroot(slurm, forge_tools, registry):
    pyxis.install(slurm, forge_tools)
    digest = registry.push("tiny", "latest", b"", {})
    slurm.write(
        {".config/enroot/.credentials": "machine 127.0.0.1 login {} password {}".format(*images.LOGIN)}, slurm.home
    )
    slurm.write({"exp.yaml": f"container: docker://{registry.host}#tiny\nprepare: '{INSIDE}'\nrun: '{INSIDE}'"})
    slurm.finish()
    assert (slurm.home / "imported").read_text() == f"docker://{registry.host}#tiny:{digest}"


def test_why_names_a_folder_that_is_not_mounted(boxed, forge_tools):
    boxed.write({"x": "", "sets/y": "mounted"}, boxed.home)
    container = f"{{image: {forge_tools}/image.sif, mounts: ['$HOME/sets:/sets']}}"
    boxed.write({"exp.yaml": f"container: {container}\nrun: cat /sets/y ~/x"})
    assert boxed.ended(boxed.submit())["text"].startswith("mounted")
    assert "`mounts`" in boxed.json("why")["advice"]


def test_an_image_file_that_changes_stops_a_waiting_job(local, forge_tools):
    local.env["PATH"] += f":{forge_tools}/bin"
    local.write({"exp.yaml": "container: my.sif\nrun: 'true'", "my.sif": "one"})
    held = local.submit("--hold")
    local.write({"my.sif": "another"})
    local.hpckit("release", held["id"])
    assert "my.sif has changed" in local.ended(held)["text"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("container: docker://ubuntu", "no Apptainer or Singularity"),
        ("container: exp.yaml.sif", "there is no image"),
        ("container: /etc", "not an unpacked image"),
        ("container: ubuntu:22.04", "Write docker://ubuntu:22.04"),
        ("container: docker://ada:s3cret@example.org/a", "with no login"),
        ("container: {image: a.sif, mounts: [data]}", "Write full paths"),
        ("container: {image: docker://ubuntu, mounts: ['/no/such:/data']}", "there is no /no/such to mount"),
        ("container: {image: docker://ubuntu, mounts: [$SLURM_TMPDIR/a, $UNSET/b]}", "needs $UNSET"),
        ("container: a.sif\nconda: ml", "cannot be used together"),
        ("container: a.sif\nsetup: srun hostname", "launcher: srun"),
        ("container: a.sif\nbuild: make", "run the command once by hand"),
    ],
)
def test_what_cannot_work_is_refused(local, keys, message):
    local.write({"exp.yaml": f"run: 'true'\n{keys}"})
    refusal = local.refused("submit")
    assert message in refusal
    assert "s3cret" not in refusal


def test_an_image_for_the_cloud_is_not_ignored_in_silence(local):
    local.write({"exp.yaml": "run: 'true'\nimage: pytorch/pytorch"})
    assert "container: docker://pytorch/pytorch" in local.hpckit("submit", "--dry-run").stderr
