"""Debug sessions, driven as a person would: real ssh, real tmux, and keys typed into a terminal."""

import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from support.console import Console
from support.site import CLUSTER, NETWORK, until

PROMPT = "researcher@"


def is_released(site, session):
    return site.job_field(session, "State") in ("COMPLETED", "CANCELLED", "FAILED")


def unfinished(site):
    return [run for run in site.json("ps") if not run["finished"]]


def test_a_session_survives_a_dropped_connection(lab):
    far = lab.far
    far.sh("python3 -m venv --without-pip ~/env")
    far.write({".bashrc": "echo chatter; PATH=/usr/bin:/bin; export CUDA_VISIBLE_DEVICES=9"}, far.home)
    exp = "run: python train.py\nvenv: ~/env\ngpus: 1\nvars: {lr: 3e-4}\nsecrets: [TOKEN]\nsetup: set -x"
    lab.write({"exp.yaml": exp, "train.py": "answer = 6 * 7\nprint(answer)\n", ".env": "TOKEN=from-the-laptop"})
    console = Console(lab)
    console.type("hpckit debug exp.yaml")
    console.sees(f"{PROMPT}gpu-00")
    (session,) = unfinished(lab)
    assert far.job_field(session, "BatchFlag") == "0"
    console.type("kept=$((40 + 2)); python -m pdb train.py")
    console.sees("(Pdb)")
    console.type("next")
    lab.drop_connections()
    console.sees("Attach again: hpckit debug")

    console = Console(lab)
    console.type("hpckit debug")
    console.sees("(Pdb)")
    console.type("p answer * 100")
    console.sees("4200")
    console.type("quit")
    console.type("echo state-$kept")
    console.sees("state-42")
    console.type("tmux new-window")
    until(lambda: "1:" in console.screen().splitlines()[-1])
    console.type('echo "$SLURM_JOB_ID,$lr,${#TOKEN},$(type -P python),$(ls *.py),$((CUDA_VISIBLE_DEVICES < 4))"')
    console.sees(f"{session['job_ids'][0]},3e-4,15,{far.home}/env/bin/python,train.py,1")
    assert far.slurm_jobs() == session["job_ids"]
    console.type("exit")
    until(lambda: "1:" not in console.screen().splitlines()[-1])
    console.type("exit")
    console.sees("its allocation is released")
    assert "srun: error" not in console.screen()
    until(lambda: is_released(far, session))
    assert lab.show(session)["state"] == "COMPLETED"
    assert far.call("grep", "-r", "from-the-laptop", far.storage, code=1)


@pytest.mark.parametrize(
    ("laptop", "site", "way"),
    [
        ({}, "{}", "proxyjump login"),
        ({}, "{debug: sbatch, debug_ssh: srun}", "proxycommand"),
        ({"sshd": "AllowTcpForwarding no"}, "{}", "proxycommand"),
    ],
    indirect=["laptop"],
    ids=["jump", "srun", "no-forwarding"],
)
def test_the_alias_leads_inside_the_job(lab, site, way, colleague):
    lab.far.write({".config/hpckit/config.yaml": f"site: {site}", ".bashrc": "printf chatter >&2"}, lab.far.home)
    lab.write(
        {"blob": os.urandom(300_000), "exp.yaml": "run: x\ninputs: [data/a]", "data/a": "", "data/b": b"0" * 11_000_000}
    )
    lab.write({"code": '#!/bin/sh\necho "$@" >~/opened'}, lab.bin)
    (lab.bin / "code").chmod(0o755)
    session = lab.json("debug", "--gpu", "1", "--detach")
    alias, (job,) = session["ssh_alias"], session["job_ids"]
    assert (alias, session["partition"]) == ("hpckit-lab-debug", "a800")
    assert lab.far.job_field(session, "BatchFlag") == str(int("sbatch" in site))
    assert os.listdir(f"{session['workdir']}/data") == ["a"]
    assert way in lab.call("ssh", "-G", alias).stdout
    inside = lab.call("ssh", alias, "echo $HOSTNAME $SLURM_JOB_ID $SLURM_GPUS_ON_NODE; cat /proc/self/cgroup").stdout
    assert inside.startswith(f"{session['node']} {job} 1\n")
    assert f"job_{job}" in inside or not os.path.isdir("/sys/fs/cgroup/freezer")
    lab.sh(f"scp blob {alias}:/tmp/blob-{job}; scp {alias}:/tmp/blob-{job} back; cmp blob back")
    port = lab.call("ssh", "-G", alias).stdout.partition("\nport ")[2].split()[0]
    assert lab.sh(f"ssh -W localhost:{port} {alias} <<<'' | head -c 7") == "SSH-2.0"
    # No key but the session's own opens it: not the user's usual one, and not another user's.
    without_key = f"ssh -F none -oStrictHostKeyChecking=no -oUserKnownHostsFile=/dev/null -oBatchMode=yes -p {port}"
    for user in (lab.far, colleague):
        refusal = user.call("bash", "-c", f"{without_key} researcher@{NETWORK}.0.1{session['node'][-1]} true", code=255)
        assert ("refused" if "srun" in site else "Permission denied") in refusal.stderr
    lab.hpckit("debug", "--code")
    assert (lab.home / "opened").read_text().split()[1:] == [
        "--remote",
        f"ssh-remote+{alias}",
        f"{session['workdir']}/",
    ]
    assert lab.logins() == 2
    assert "may still hold its allocation" in lab.refused("cluster", "remove", "lab")
    lab.hpckit("debug", "--stop")
    until(lambda: is_released(lab.far, session))
    assert alias not in (lab.home / ".ssh/hpckit/config").read_text()


@pytest.fixture
def no_sshd_on_the_cpu_node(shared_folder):
    """Other tests' sessions there work either way."""
    sshd = psutil.Process(int((CLUSTER / "run/sshd-cpu-001.pid").read_text()))
    slurmd = (CLUSTER / "run/slurmd-cpu-001.pid").read_text().strip()
    sshd.kill()
    yield
    options = ["-f", CLUSTER / "etc/sshd_config", f"-oPidFile={CLUSTER}/run/sshd-cpu-001.pid"]
    subprocess.run(["nsenter", "-t", slurmd, "--mount", "--net", "--uts", "/usr/sbin/sshd", *options], check=True)


def test_where_nodes_take_no_ssh_it_goes_through_srun(lab, no_sshd_on_the_cpu_node):
    console = Console(lab)
    console.type("hpckit debug")
    console.sees(f"{PROMPT}cpu-001")
    console.type("kept=$((40 + 2)); echo set-$kept")
    console.sees("set-42")
    console.close()
    session = lab.json("debug")
    assert "proxycommand" in lab.call("ssh", "-G", session["ssh_alias"]).stdout
    assert lab.call("ssh", session["ssh_alias"], "echo $SLURM_JOB_ID").stdout.split() == session["job_ids"]
    console = Console(lab)
    console.type("hpckit debug")
    console.sees("kept=")
    console.type("echo state-$kept")
    console.sees("state-42")
    console.type("exit")
    until(lambda: is_released(lab.far, session))


def test_it_shows_why_it_waits_and_ctrl_c_gives_up(lab):
    lab.write({"exp.yaml": "run: x\nsbatch: {begin: now+1hour}"})
    assert "over the limit of 4 hours" in lab.refused("debug", "-d", "--time", "9h")
    waiting = lab.start("hpckit", "debug", "exp.yaml", "--detach")
    assert "lab:debug-1" in next(line for line in waiting.stderr if line.startswith("queue"))
    os.killpg(waiting.pid, signal.SIGINT)
    assert waiting.wait() == 130
    assert [run["state"] for run in lab.json("ps")] == ["CANCELLED"]
    assert is_released(lab.far, lab.json("ps")[0])


def test_a_session_on_a_cluster_is_not_the_projects_newest_run(lab):
    run = lab.submit("-p", "local", "--", "true")
    lab.hpckit("debug", "--detach")
    assert lab.json("show")["id"] == run["id"]


def test_named_sessions_run_side_by_side(site):
    first, second = site.json("debug", "--cpus", "1"), site.json("debug", "-n", "other")
    assert site.json("debug", "--cpus", "2")["job_ids"] == first["job_ids"] != second["job_ids"]
    for session in (first, second):
        said = site.call("ssh", "-F", site.home / ".ssh/config", session["ssh_alias"], "echo $HPCKIT_RUN_ID").stdout
        assert said == f"{session['id']}\n"
    assert "no runs yet" in site.refused("logs")
    assert "is a debug session" in site.refused("rerun", "debug")
    site.hpckit("debug", "--stop")
    assert [run["id"] for run in unfinished(site)] == ["other-1"]
    assert "Name one with -n: other" in site.refused("debug", "--stop")
    assert "no terminal" in site.refused("debug")


@pytest.mark.parametrize("use", ["command", "background"])
def test_idle_time_releases_it_but_not_while_in_use(lab, use):
    hold = lab.far.home / "hold"
    hold.touch()
    work, console = f"tail -f {hold} --follow=name ---disable-inotify -s 0.1", Console(lab)
    console.type("hpckit debug --idle 10s")
    console.sees(PROMPT)
    console.type(f"env -i {work}" if use == "command" else f"(nohup {work} &)")
    time.sleep(14)  # that nothing happens cannot be waited for
    (session,) = unfinished(lab)
    hold.unlink()
    until(lambda: is_released(lab.far, session))
    assert "idle for 10 seconds" in Path(session["log"]).read_text()


def test_without_tmux_it_is_a_plain_shell(slurm):
    programs = slurm.root / "programs"
    programs.mkdir()
    for program in (path for path in Path("/usr/bin").iterdir() if path.name != "tmux"):
        (programs / program.name).symlink_to(program)
    console = Console(slurm)
    console.type(f"PATH={programs} MARK=kept {shutil.which('hpckit')} debug")
    console.sees(f"{PROMPT}cpu-001")
    assert "has no tmux" in console.screen()
    console.type("echo $MARK-$HPCKIT_RUN_ID-${PWD##*/}")
    console.sees("kept-debug-1-project")
    console.type("exit")
    console.sees("its allocation is released")
    until(lambda: not unfinished(slurm))


def test_attach_enters_a_running_job(site):
    gpus = ["-p", "a800", "--gpu", "1"] if site.on_slurm else ["--gpu", "1"]
    site.write({"exp.yaml": "run: echo gpu=$CUDA_VISIBLE_DEVICES; sleep 100\nvars: {lr: 0.1}"})
    run = site.submit(*gpus, "--hold", env={"CUDA_VISIBLE_DEVICES": "7"})
    assert "no job to enter" in site.refused("attach")
    site.hpckit("release")
    site.logged(run, "gpu=")
    console = Console(site)
    console.type("hpckit attach")
    console.sees("(project-1)")
    console.type("echo $PWD $lr gpu=$CUDA_VISIBLE_DEVICES")
    console.sees(f"{run['workdir']} 0.1 {Path(run['log']).read_text().strip()}")
    console.type("exit")
    assert site.show(run)["state"] == "RUNNING"


def test_an_env_that_fails_is_reported(slurm):
    slurm.write({"exp.yaml": "run: x\nsetup: echo no such module; false"})
    assert "| no such module" in slurm.hpckit("debug", "exp.yaml", "-d", code=1).stderr


def test_a_session_lasts_four_hours_unless_it_is_told_otherwise(slurm):
    slurm.write({"exp.yaml": "run: x\ntime: 3d"})
    for words, limit in (([], "4:00:00"), (["exp.yaml"], "4:00:00"), (["--time", "2d"], "2-00:00:00")):
        assert slurm.job_field(slurm.json("debug", "-p", "a800", *words), "TimeLimit") == limit
        slurm.hpckit("debug", "--stop")


def test_a_session_asks_for_no_more_time_than_the_partition_allows(slurm):
    slurm.wrap("scontrol", 'set -o pipefail; "$real" "$@" | sed s/MaxTime=04:00:00/MaxTime=00:30:00/')
    assert slurm.job_field(slurm.json("debug"), "TimeLimit") == "30:00"


def test_an_open_editor_keeps_it_four_times_as_long_and_no_longer(lab):
    console = Console(lab)
    keep_alive = "while true; do sleep 180; printf .; done"  # as VS Code runs it
    console.type(f"hpckit debug --idle 10s --detach && echo '{keep_alive}' | ssh -T hpckit-lab-debug bash")
    console.sees("Enter it:")
    session = lab.json("show", "debug")
    until(lambda: is_released(lab.far, session))
    assert "idle for 40 seconds" in Path(session["log"]).read_text()


def test_a_session_and_its_ssh_are_inside_the_container(lab, forge_tools):
    far = lab.far
    far.write({"modules/apptainer/1.lua": f'append_path("PATH", "{forge_tools}/bin")'}, far.home)
    far.write({".bashrc": "export MODULEPATH=~/modules", ".profile": ". ~/.bashrc"}, far.home)
    keys = f"container: {forge_tools}/image.sif\nmodules: [apptainer/1]\nvars: {{lr: 3}}"
    lab.write({"exp.yaml": f"run: python train.py\n{keys}\nsetup: echo chatter; export word=set", "train.py": ""})
    console = Console(lab)
    console.type("hpckit debug exp.yaml")
    console.sees("(container)")
    console.type("echo $(ls /etc/in-the-image *.py) $lr $word")
    console.sees("/etc/in-the-image train.py 3 set")
    session = lab.json("debug")
    assert (
        lab.call("ssh", session["ssh_alias"], "ls /etc/in-the-image; echo $word").stdout == "/etc/in-the-image\nset\n"
    )
    lab.call("scp", "train.py", f"{session['ssh_alias']}:{far.home}/copied.py")
    assert (far.home / "copied.py").exists()
    console.type("exit")
    until(lambda: is_released(far, session))
