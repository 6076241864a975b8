"""Exactly one job for each submit, with the resources that were asked for."""

import json
import os
import signal

import pytest
from support.site import until

TIMED_OUT = "echo 'sbatch: error: Batch job submission failed: Socket timed out on send/recv operation' >&2; exit 1"


def test_slurm_gets_what_the_file_says(slurm):
    spec = """
        run: x
        partition: a800
        nodes: 2
        gpu: a800:2
        cpus: 3
        mem: 2gb
        time: 10:00:00
        constraint: a800&ib
        sbatch: {comment: 'a "b" #c \\d', nice: 5}
    """
    slurm.write({"exp.yaml": spec})
    run = slurm.submit("--hold")
    fields = (
        "Partition",
        "NumNodes",
        "cpus-per-task",
        "MinMemory",
        "TimeLimit",
        "Feature",
        "Comment",
        "Nice",
        "Requeue",
    )
    expected = ["a800", "2", "3", "2G", "10:00:00", "a800&ib", 'a "b" #c \\d', "5", "0"]
    assert [slurm.job_field(run, field) for field in fields] == expected
    assert slurm.job_field(run, "tres-per-node").endswith("gpu:a800:2")
    assert slurm.show(run)["reason"] == "JobHeldUser"


def test_a_job_gets_its_gpus(slurm):
    run = slurm.finish("-p", "a800", "--gpu", "2", "--", "printenv", "CUDA_VISIBLE_DEVICES")
    assert len(run["text"].split(",")) == 2


def test_local_can_be_chosen_on_a_login_node(slurm):
    assert slurm.finish("-p", "local", "--", "true")["partition"] == "local"
    assert slurm.slurm_jobs() == []


def test_slurms_refusal_is_shown_and_leaves_nothing(slurm):
    slurm.write({"good.yaml": "run: x", "bad.yaml": "run: x\nsbatch: {reservation: nowhere}"})
    for files in (["bad.yaml"], ["good.yaml", "bad.yaml"]):
        assert "Requested reservation is invalid" in slurm.refused("submit", *files)
    assert slurm.slurm_jobs() == slurm.json("ps", "-a") == []


def test_a_refusal_of_which_slurm_keeps_a_record_is_still_a_refusal(slurm):
    assert "Requested node configuration is not available" in slurm.refused(
        "submit", "--no-check", "--gpu", "1", "--", "true"
    )
    assert slurm.json("ps", "-a") == []


@pytest.mark.parametrize(
    "wrapper",
    [
        'date; date >&2; echo "-- 3 checks passed --"; "$real" "$@"; echo Thanks',
        'echo 2026; "$real" "$@"; echo 7',
        '"$real" -M testcluster "$@"',
        'echo "$("$real" "$@");unknown"',
        'shift; "$real" "$@"',
        '"$real" "$@" >/dev/null',
        f'"$real" "$@" >/dev/null; {TIMED_OUT}',
        '"$real" "$@" >/dev/null; echo "hook failed" >&2; exit 1',
        f'(sleep 2; "$real" "$@") &>/dev/null & {TIMED_OUT}',
    ],
    ids=["banners", "numbers", "cluster", "odd cluster", "sentence", "silence", "timeout", "error", "late"],
)
def test_one_job_whatever_sbatch_prints(slurm, wrapper):
    slurm.wrap("sbatch", wrapper)
    run = slurm.submit("--hold", "--", "true")
    assert slurm.slurm_jobs() == run["job_ids"]
    slurm.release(run)


def test_a_closed_terminal_does_not_undo_a_queued_job(slurm):
    slurm.wrap("sbatch", 'until [[ -e ~/closed ]]; do sleep 0.1; done; echo banner; exec "$real" "$@"')
    slurm.sh("hpckit submit --hold -- true 2>&1 | { read -r; exec <&-; touch ~/closed; }")
    assert slurm.json("show")["job_ids"] == slurm.slurm_jobs()


def test_a_job_with_the_users_own_comment_is_found_too(slurm):
    slurm.write({"exp.yaml": "run: x\nsbatch: {comment: mine}"})
    slurm.wrap("sbatch", f'"$real" "$@" >/dev/null; {TIMED_OUT}')
    assert slurm.submit("--hold")["job_ids"] == slurm.slurm_jobs()


def test_a_timeout_that_queued_nothing(slurm):
    slurm.wrap("sbatch", f'cp "${{@: -1}}" ~/late.sh; {TIMED_OUT}')
    assert "safe to submit again" in slurm.hpckit("submit", "--", "touch", slurm.home / "ran", code=1).stderr
    assert [run["reason"] for run in slurm.json("ps", "-a")] == ["NeverSubmitted"]
    slurm.call("bash", slurm.home / "late.sh", code=1)
    assert not (slurm.home / "ran").exists()


def test_a_controller_that_hangs_for_real(mini):
    mini.cluster.freeze()
    assert "Do not submit it again yet" in mini.hpckit("submit", "--", "echo once", code=1).stderr
    mini.cluster.thaw()
    (run,) = mini.json("wait", "project-1", code=None)
    # Whether the controller still acts on the request is up to it. The run must say which.
    assert run["job_ids"] == mini.slurm_jobs()
    assert run["state"] == ("COMPLETED" if run["job_ids"] else "FAILED")


def test_a_slurm_that_is_down_is_an_error_and_not_a_local_job(mini):
    mini.cluster.stop()
    assert "does not answer" in mini.hpckit("submit", "--", "true", code=1).stderr
    assert mini.json("ps", "-a") == []


@pytest.mark.parametrize(
    "wrapper", ['touch ~/now; sleep 1; "$real" "$@"', '"$real" "$@" >/dev/null; touch ~/now; sleep 600']
)
def test_ctrl_c_during_sbatch_reports_the_job(slurm, wrapper):
    slurm.wrap("sbatch", wrapper)
    submit = slurm.start("hpckit", "submit", "--hold", "--json", "--", "true", start_new_session=True)
    until((slurm.home / "now").exists)
    os.killpg(submit.pid, signal.SIGINT)
    out, err = submit.communicate()
    assert (submit.returncode, err.splitlines()[-1]) == (130, "Interrupted. Already queued: project-1.")
    assert json.loads(out)[0]["job_ids"] == slurm.slurm_jobs() == slurm.json("show")["job_ids"]


@pytest.mark.parametrize("queued", [True, False])
def test_the_next_command_settles_a_submit_that_was_killed(slurm, queued):
    slurm.wrap("sbatch", ('"$real" "$@"; ' if queued else "") + "kill -KILL $PPID")
    slurm.hpckit("submit", "--", "true", code=-9)
    (run,) = slurm.json("wait", code=None)
    assert (run["state"], run["reason"]) == (("COMPLETED", None) if queued else ("FAILED", "NeverSubmitted"))
    assert run["job_ids"] == slurm.slurm_jobs()


def test_stray_variables_change_nothing_silently(slurm):
    slurm.env |= {"SBATCH_PARTITION": "a800", "SBATCH_TIMELIMIT": "1", "SBATCH_WAIT": "1", "SBATCH_ACCOUNT": "lab"}
    hiding = {"SQUEUE_PARTITION": "cpu", "SQUEUE_NAMES": "x", "SCANCEL_STATE": "RUNNING", "SLURM_TIME_FORMAT": "%d"}
    said = slurm.hpckit("submit", "--hold", "--time", "1h", "--", "true", env=hiding).stderr
    assert "Ignoring SBATCH_TIMELIMIT, SBATCH_WAIT" in said
    assert "The partition is a800, from SBATCH_PARTITION" in said
    assert "The account is lab, from SBATCH_ACCOUNT" in said
    run = slurm.json("show", env=hiding)
    assert (run["state"], run["partition"]) == ("PENDING", "a800")
    assert (slurm.job_field(run, "TimeLimit"), slurm.job_field(run, "Account")) == ("1:00:00", "lab")
    assert slurm.json("cancel", run["id"], env=hiding)[0]["state"] == "CANCELLED"


def test_submitting_from_a_debug_shell(slurm):
    slurm.write(
        {"exp.yaml": "cpus: 2\nmem: 300M\nrun: srun bash -c 'echo $SLURM_CPUS_PER_TASK ${CUDA_VISIBLE_DEVICES-none}'"}
    )
    shell = "srun -p a800 --gres=gpu:1 -c1 --mem-per-cpu=300 hpckit submit"
    slurm.sh(shell)
    assert slurm.completed({"id": "project-1"})["text"] == "2 none\n"
