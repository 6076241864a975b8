"""Real jobs, waiting and ended, and what is said about them."""

import signal
from pathlib import Path

import pytest
from support.site import until

WAITS = "echo started; until [[ -e ~/go ]]; do sleep 0.2; done"


def why(site, typed, cause):
    """Slurm takes a moment to name its reason."""
    return until(lambda: (found := site.json("why", typed))["cause"] == cause and found, f"the cause {cause}")


@pytest.mark.parametrize(
    ("command", "cause", "words"),
    [
        ("pyhton train.py", "command_not_found", "pyhton was not found"),
        ("python3 -c 'import torhc'", "module_not_found", "no module torhc"),
        ('python3 -c \'open("ckpt" "/a.pt")\'', "file_left_out", "ckpt/a.pt is in your project"),
        ("python3 -c 'import local_settings'", "file_left_out", "local_settings.py is in your project"),
        ("cat nowhere.txt", "file_not_found", "no file nowhere.txt"),
        ('python3 -c \'print(1, file=open("/dev/full", "w"), flush=True)\'', "disk_full", "is full"),
        ("python3 -c 'int(\"x\")'", "exception", "ValueError: invalid literal"),
        ("bash -c 'kill -SEGV $$'", "killed", "SIGSEGV"),
        ("exit 3", "failed", "exited with code 3"),
    ],
    ids=lambda value: value[:16],
)
def test_a_failure_is_explained_by_why_wait_and_ps(site, command, cause, words):
    site.write({".gitignore": "ckpt/\nlocal_settings.py", "ckpt/a.pt": "", "local_settings.py": ""})
    unchecked = ["--no-check"] if cause == "file_left_out" else []  # else it is refused
    said = site.hpckit("submit", "--wait", *unchecked, "--", command, code=1).stderr
    found = site.json("why")
    assert (found["cause"], site.json("ps")[0]["cause"]) == (cause, cause)
    assert words in found["message"]
    assert f"Try: {found['advice']}" in said


def test_a_download_on_an_offline_node(slurm):
    # The node's network has no route out, so the name is never even looked up.
    slurm.hpckit(
        "submit", "--wait", "--", "python3 -c 'import urllib.request as r; r.urlopen(\"http://hub.invalid\")'", code=1
    )
    assert slurm.json("why")["cause"] == "offline"


def test_uv_sync_on_an_offline_node(slurm):
    slurm.write({"pyproject.toml": '[project]\nname = "p"\nversion = "1"\ndependencies = ["tiny"]'})
    command = "UV_HTTP_RETRIES=0 uv sync --default-index http://hub.invalid/simple"
    slurm.hpckit("submit", "--wait", "--", command, code=1)
    assert "write `venv: uv.lock`" in slurm.json("why")["advice"]


def test_the_command_to_submit_again_keeps_the_flags(local):
    local.write({"exp.yaml": "run: python3 -c '1/0'\nvars: {lr: 1}"})
    local.hpckit("submit", "--wait", "-s", "lr=a b", "--time", "5m", code=1)
    local.hpckit("rerun", "--wait", "-n", "again", code=1)
    assert local.json("why")["advice"].endswith("hpckit submit exp.yaml --time 5m --name again -s 'lr=a b'")


def test_the_first_rank_that_failed(slurm):
    program = """
        import os, time
        rank = int(os.environ["SLURM_PROCID"])
        while rank == 0 and "ValueError: 1" not in open("../hpckit-job.log").read(): time.sleep(0.1)
        raise (ValueError if rank else KeyError)(rank)
    """
    slurm.write({"t.py": program, "exp.yaml": "run: srun --label python3 t.py\nsbatch: {ntasks: 2}"})
    slurm.hpckit("submit", "--wait", code=1)
    assert "failed in rank 1" in slurm.json("why")["message"]
    assert "ValueError" in slurm.hpckit("ps").stdout


def test_a_secret_in_an_error_is_neither_shown_nor_stored(local):
    local.write(
        {
            "exp.yaml": "secrets: KEY\nrun: python3 -c 'import os; {}[os.environ[\"KEY\"]]'",
            ".env": "KEY=" + "hunter2-" * 80,
        }
    )
    said = local.hpckit("submit", "--wait", code=1).stderr + local.hpckit("why").stdout
    assert "'$KEY'" in said
    assert "hunter2" not in said + Path(local.json("show")["dir"], "hpckit-run.json").read_text()


def test_jobs_that_hpckit_did_not_submit(slurm, colleague):
    def sbatch(*options):
        return slurm.call("sbatch", "--parsable", *options).stdout.strip()

    without_folder = sbatch("-o", "logs/x", "--wrap", "true")
    if slurm.slurm_version() >= (23, 2):  # it makes the folder itself
        why(slurm, without_folder, "completed")
    else:
        assert f"mkdir -p {slurm.project}/logs" in why(slurm, without_folder, "missing_log_folder")["advice"]
    failed = sbatch("--wrap", "python3 -c 'import torhc'")
    why(slurm, failed, "module_not_found")
    why(slurm, sbatch("--begin", "now+1hour", "-t", "5:00:00", "--time-min", "10", "--wrap", "true"), "begin_time")
    why(slurm, sbatch("-d", f"afterok:{failed}", "--wrap", "true"), "dependency_failed")
    held = colleague.sh("sbatch --parsable --hold --wrap true").strip()
    assert why(slurm, held, "held")["advice"] == f"scontrol release {held}"
    assert held in why(slurm, sbatch("-d", f"afterok:{held}", "--wrap", "true"), "dependency")["message"]
    array = sbatch("--array", "0-1%1", "--wrap", "sleep 600")
    why(slurm, f"{array}_1", "array_limit")
    why(slurm, f"{array}_0", "running")
    assert "Slurm knows no such job" in slurm.refused("why", "60000000")

    until(lambda: "/" in slurm.sh(f"sacct -nPX -o workdir -j {failed}"))
    slurm.wrap("scontrol", "echo 'Invalid job id specified' >&2; exit 1")
    why(slurm, failed, "module_not_found")


@pytest.mark.parametrize("mini", [{"accounting": True}], indirect=True)
def test_limits_in_use_and_who_cancelled(mini):
    mini.cluster.admin(
        "sacctmgr -i modify qos NAME set MaxTRESPerUser=gres/gpu=2\n"
        "sacctmgr -i modify user researcher cluster=NAME set MaxJobs=2"
    )
    until(lambda: "MaxJobs=2" in mini.cluster.admin("scontrol show assoc_mgr users=researcher flags=assoc"))
    mini.write({"exp.yaml": f"run: {WAITS}\nqos: {mini.cluster.name}\ntime: 10m"})
    first = mini.submit("--gpu", "2")
    mini.logged(first, "started")
    assert "allows 2 GPUs for each user" in why(mini, mini.submit("--gpu", "1")["id"], "usage_limit")["message"]
    mini.logged(mini.submit(), "started")
    assert "account lab allows 2 jobs at a time" in why(mini, mini.submit()["id"], "usage_limit")["message"]
    mini.cluster.admin(f"scancel {first['job_ids'][0]}")
    until(lambda: "by root (an administrator)" in mini.json("why", first["id"])["message"])
    mini.hpckit("cancel", "project-3")
    assert "by researcher (you)" in why(mini, "project-3", "cancelled")["message"]
    mini.sh("scancel --me")


def test_a_full_cluster_and_what_avail_says_of_it(mini):
    def supply():
        row = mini.json("avail")[0]
        return row["gpu_type"], row["gpus_total"], row["gpus_free"], row["jobs_waiting"]

    assert supply() == ("t4", 4, 4, 0)
    mini.logged(mini.submit("--gpu", "1", "--time", "1h", "--", WAITS), "started")
    assert supply() == ("t4", 4, 3, 0)  # this cluster has no GPUs in its TRES
    assert [(row["partition"], row["wait_seconds"]) for row in mini.json("avail", "--gpu", "3", "--time", "2h")] == [
        ("all", 0),
        ("short", None),
    ]
    assert 3000 < mini.json("avail", "--gpu", "4", "--time", "2h")[0]["wait_seconds"] < 3700
    assert all(row["problem"] for row in mini.json("avail", "--gpu", "5", code=1))

    mini.logged(mini.submit("--cpus", "7", "--time", "1h", "--", WAITS), "started")
    first, second = (mini.submit("--cpus", "2", "--time", "1h", "--", "true") for _ in range(2))
    why(mini, first["id"], "resources")
    why(mini, second["id"], "priority")
    until(lambda: "expects it to start by" in mini.json("why", first["id"])["message"])
    assert supply() == ("t4", 4, 0, 2)
    assert mini.json("avail", "--by-node")[0]["cpus_free"] == 0
    mini.sh("scancel --me")


def test_drained_reserved_and_down(mini):
    mini.cluster.admin("scontrol update NodeName=mini State=DRAIN Reason='bad State=IDLE fan'")
    assert (mini.json("avail")[0]["gpus_free"], mini.json("avail")[0]["gpus_out_of_service"]) == (0, 4)
    assert "down, drained or reserved" in mini.hpckit("submit", "--time", "5m", "--", "true").stderr
    why(mini, "project-1", "nodes_unavailable")
    assert [(row["problem"], row["start"]) for row in mini.json("avail", "--gpu", "1")] == [(None, None)] * 2
    mini.write({"exp.yaml": "run: 'true'"})
    mini.hpckit("check")
    mini.cluster.admin("scontrol update PartitionName=all State=DOWN; scontrol update NodeName=mini State=RESUME")
    why(mini, "project-1", "partition_down")
    assert [row["gpus_free"] for row in mini.json("avail")] == [0, 4]
    mini.cluster.admin("scontrol hold 1")
    why(mini, "project-1", "held_by_admin")
    mini.cluster.admin("scontrol create reservation=other start=now duration=60 nodes=ALL users=root")
    until(lambda: mini.json("avail")[1]["gpus_free"] == 0)


def test_preemption_and_node_failure(mini):
    victim = mini.submit("-p", "short", "--cpus", "8", "--", WAITS)
    mini.logged(victim, "started")
    urgent = mini.submit("--", "echo started; sleep 600")
    assert why(mini, victim["id"], "preempted")["advice"] == "hpckit rerun project-1 -p all"
    mini.logged(urgent, "started")
    mini.cluster.admin("scontrol update NodeName=mini State=DOWN Reason=test")
    assert "lost its node mini" in why(mini, urgent["id"], "node_failure")["message"]


def test_ps_stays_live(site):
    run = site.submit("--hold", "--", "exit 3")
    watching = site.start("hpckit", "ps", "--watch")
    try:
        until(lambda: "held" in watching.stdout.readline())
        site.hpckit("release", run["id"])
        until(lambda: "exit code 3" in watching.stdout.readline())
    finally:
        watching.send_signal(signal.SIGINT)
    assert watching.communicate()[1] == ""


def test_avail_with_no_slurm(local):
    local.env["CUDA_VISIBLE_DEVICES"] = "0,1"
    local.logged(local.submit("--gpu", "1", "--", WAITS), "started")
    (row,) = local.json("avail")
    assert (row["partition"], row["gpus_total"], row["gpus_free"]) == ("local", 2, 1)
    assert local.json("avail", "--gpu", "1")[0]["wait_seconds"] == 0
    why(local, local.submit("--gpu", "2", "--", "true")["id"], "resources")


def test_advice_names_the_run_that_is_awaited_and_the_file_that_lacks_a_package(slurm):
    slurm.write({"exp.yaml": "run: python -c 'import timm'\nvenv: requirements.txt", "requirements.txt": ""})
    first = slurm.submit("--hold")
    second = slurm.submit("--after", first["id"])
    until(lambda: slurm.show(second)["reason"] == "Dependency")
    assert slurm.json("why")["advice"] == "hpckit why project-1"
    slurm.hpckit("release", first["id"])
    slurm.ended(first)
    assert slurm.json("why", first["id"])["advice"].startswith("add its package to requirements.txt")
