"""The warning, and when a job comes back after it. Most of this runs both locally and on Slurm."""

import os
from pathlib import Path

import pytest
from support.site import until
from support.training import PAUSES

HANDLES = """
    import multiprocessing, os, pathlib, signal, sys, time
    if pathlib.Path("saved" + os.environ.get("RANK", "")).exists():
        sys.exit(0)
    loader = multiprocessing.Process(target=time.sleep, args=(3600,), daemon=True)
    loader.start()
    warned = []
    signal.signal(getattr(signal, "SIG" + sys.argv[1]), lambda *_: warned.append(1))
    print("ready")
    while not warned:
        time.sleep(0.1)
    time.sleep(2)
    pathlib.Path("saved" + os.environ.get("RANK", "")).write_text(f"signals={len(warned)} loader={loader.is_alive()}")
"""


def states(run):
    return [(attempt["state"], attempt["cause"]) for attempt in run["attempts"]]


@pytest.mark.parametrize("code", [0, 85])
def test_any_exit_after_the_warning_is_a_pause(site, code):
    site.write({"t.py": PAUSES, "exp.yaml": f"run: python t.py 1 {code}\nrequeue: 2\nsecrets: [KEY]"})
    site.write({".config/hpckit/config.yaml": "site: {secrets: file}"}, site.home)
    run = site.submit(env={"KEY": "a-secret-value"})
    site.logged(run, "working from 0")
    site.warn(run)
    run = site.completed(run)
    assert states(run) == [("REQUEUED", "time_limit"), ("COMPLETED", None)]
    assert [attempt["exit_code"] for attempt in run["attempts"]] == [code, 0]
    own_lines = [line for line in run["text"].splitlines() if not line.startswith(("hpckit:", "slurmstepd"))]
    assert own_lines == ["working from 0", "saved", "working from 1", "finished"]
    assert "REQUEUED (time limit)" in site.hpckit("show").stdout
    assert sorted(name for name in os.listdir(run["dir"]) if not name.startswith("hpckit-usage-")) == [
        "hpckit-changed",
        "hpckit-events",
        "hpckit-job.log",
        "hpckit-job.sh",
        "hpckit-manifest.json.gz",
        "hpckit-packages",
        "hpckit-progress",
        "hpckit-run.json",
        "work",
    ]
    assert not list(site.storage.glob("secrets/*"))


@pytest.mark.parametrize(("code", "state"), [(0, "COMPLETED"), (3, "FAILED")])
def test_the_done_file_makes_it_the_end(site, code, state):
    site.write({"t.py": PAUSES, "exp.yaml": f'run: touch "$HPCKIT_DONE_FILE"; python t.py 1 {code}\nrequeue: 2'})
    run = site.submit()
    site.logged(run, "working")
    site.warn(run)
    run = site.ended(run)
    assert (run["state"], run["exit_code"], len(run["attempts"])) == (state, code, 1)


def test_a_crash_is_not_retried(site):
    site.write({"exp.yaml": "run: exit 75\nrequeue: 2"})
    run = site.ended(site.submit())
    assert (run["state"], run["exit_code"], len(run["attempts"])) == ("FAILED", 75, 1)


def test_a_warning_alone_restarts_nothing(site):
    site.write({"t.py": PAUSES, "exp.yaml": "run: python t.py 1 0\nwarn: {before: 1m}"})
    run = site.submit()
    site.logged(run, "working")
    site.warn(run)
    ended = site.ended(run)
    assert (ended["cause"], len(ended["attempts"])) == ("stopped_early", 1)


def test_the_cap_holds_and_resume_goes_on(site):
    site.write({"t.py": PAUSES, "exp.yaml": "run: python t.py 2 0\nrequeue: 1"})
    run = site.submit()
    for attempt in range(2):
        site.logged(run, f"working from {attempt}")
        site.warn(run)
    capped = site.ended(run)
    assert (capped["state"], capped["exit_code"], capped["cause"]) == ("FAILED", None, "requeue_limit")
    assert site.json("why")["advice"] == f"hpckit rerun {run['id']} --resume"

    (again,) = site.json("rerun", "--resume")
    again = site.completed(again)
    assert (again["id"], again["dir"], len(again["job_ids"])) == (run["id"], run["dir"], 2)
    assert states(again) == [("REQUEUED", "time_limit"), ("FAILED", "requeue_limit"), ("COMPLETED", None)]
    assert again["text"].startswith(capped["text"])
    assert "working from 2" in again["text"]
    assert site.json("show", run["job_ids"][0])["id"] == run["id"]


def test_a_program_that_ignores_the_warning_is_requeued(site):
    script = "trap '' USR1; [[ -e saved ]] && exit; touch saved; echo working; sleep 3600"
    site.write({"exp.yaml": f'run: "{script}"\nrequeue: 1\nwarn: {{before: 2s, signal: USR1}}'})
    run = site.submit()
    site.logged(run, "working")
    site.warn(run)
    assert states(site.completed(run)) == [("REQUEUED", "time_limit"), ("COMPLETED", None)]


def test_the_local_scheduler_warns_before_its_limit(local):
    local.write({"t.py": PAUSES, "exp.yaml": "run: python t.py 2 0\nrequeue: 5\ntime: 20s\nwarn: {before: 17s}"})
    assert len(local.finish()["attempts"]) == 3


def test_a_waiting_local_job_gets_the_gpu_at_a_pause(local):
    local.write({"t.py": PAUSES, "exp.yaml": "run: python t.py 1 0\nrequeue: 1\ngpus: 1"})
    one_gpu = {"CUDA_VISIBLE_DEVICES": "0"}
    paused = local.submit(env=one_gpu)
    other = local.submit("-n", "other", "--gpu", "1", "--", "echo has it; sleep 3600", env=one_gpu)
    local.logged(paused, "working")
    local.warn(paused)
    local.logged(other, "has it")
    waiting = until(lambda: (shown := local.show(paused))["reason"] == "Resources" and shown)
    assert (waiting["state"], states(waiting)) == ("PENDING", [("REQUEUED", "time_limit")])
    local.hpckit("cancel", paused["id"])
    assert (local.show(paused)["state"], states(local.show(paused))) == ("CANCELLED", [("REQUEUED", "time_limit")])


@pytest.mark.parametrize("is_warned", [False, True])
def test_a_cancel_never_comes_back(site, is_warned):
    site.write({"exp.yaml": "run: echo working; sleep 3600\nrequeue: 3"})
    run = site.submit()
    site.logged(run, "working")
    if is_warned:
        site.warn(run)
        site.logged(run, "asked to stop")
    site.call(*(["scancel", run["job_ids"][0]] if site.on_slurm else ["hpckit", "cancel", run["id"]]))
    run = site.ended(run)
    assert states(run) == [("CANCELLED", "cancelled")]
    assert "requeued" not in run["text"]


@pytest.mark.parametrize(
    ("signal", "settings"),
    [
        ("USR1", "run: python t.py USR1"),
        ("USR2", "run: bash wrapper.sh USR2 | tee copy"),
        ("TERM", "run: bash wrapper.sh TERM"),
        ("INT", "run: bash wrapper.sh INT\nlauncher: srun\nprocs: 2"),
        ("USR1", "run: bash wrapper.sh USR1\nlauncher: torchrun\nprocs: 2"),
        ("TERM", "run: torchrun --standalone --nproc_per_node=2 t.py TERM"),
    ],
)
def test_the_signal_reaches_the_program_and_spares_its_loaders(local, signal, settings):
    wrapper = "trap 'echo tidied' EXIT\nsh -c \"python t.py $1; echo after\""
    local.write({"t.py": HANDLES, "wrapper.sh": wrapper})
    local.write({"exp.yaml": f"{settings}\nrequeue: 1\nwarn: {{signal: sig{signal.lower()}}}"})
    ranks = 2 if "procs" in settings or "nproc" in settings else 1
    run = local.submit()
    local.logged(run, "ready", times=ranks)
    local.warn(run)
    run = local.completed(run)
    assert [file.read_text() for file in Path(run["workdir"]).glob("saved*")] == ["signals=1 loader=True"] * ranks
    assert run["attempts"][0]["exit_code"] == 0


def test_the_signal_reaches_every_node(slurm):
    settings = "run: python t.py USR1\nlauncher: torchrun\npartition: a800\nnodes: 2\nrequeue: 1\nwarn: {signal: USR1}"
    slurm.write({"t.py": HANDLES, "exp.yaml": settings})
    run = slurm.submit()
    slurm.logged(run, "ready", times=2)
    slurm.warn(run)
    saved = Path(slurm.completed(run)["workdir"]).glob("saved*")
    assert [file.read_text() for file in saved] == ["signals=1 loader=True"] * 2


@pytest.mark.parametrize(
    "script",
    [
        "trap 'touch saved; exit' USR1; echo ready; sleep 3600 & wait",
        "trap 'touch saved; exit' USR1; trap 'echo tidied' EXIT; echo ready; sleep 3600 & wait",
        "touch saved; echo ready; sleep 3600",
    ],
)
def test_a_shell_program_and_one_with_no_handler_get_the_signal_too(local, script):
    settings = f'run: "[[ -e saved ]] && exit; {script}"\nrequeue: 1\nwarn: {{before: 1h, signal: USR1}}'
    local.write({"exp.yaml": settings})
    run = local.submit()
    local.logged(run, "ready")
    local.warn(run)
    assert len(local.completed(run)["attempts"]) == 2


def test_ranks_agree_on_stopping_with_no_hpckit_in_their_python(local):
    program = """
        import os, sys, time, torch, torch.distributed as dist
        sys.path[:] = [path for path in sys.path if "site-packages" not in path]
        sys.meta_path[:] = [finder for finder in sys.meta_path if "Editable" not in repr(finder)]
        from hpckit import job
        assert job.__file__.endswith("_hpckit_job.py") and not job.should_stop()
        dist.init_process_group("gloo")
        if dist.get_rank():
            os.environ["HPCKIT_STOP_FILE"] += ".not-seen-yet"
        print("ready")
        step = 0
        while not job.should_stop():
            step += 1
        job.report(step, loss=torch.tensor(0.5, requires_grad=True), tokens=3)
        (job.run_dir() / "model").touch()
        job.done()
        dist.destroy_process_group()
    """
    local.write({"t.py": program, "exp.yaml": "run: python t.py\nlauncher: srun\nprocs: 2\nrequeue: 1"})
    run = local.submit()
    local.logged(run, "ready", times=2)
    local.warn(run)
    run = local.completed(run)
    first, second = (local.hpckit("logs", "--rank", rank, "--tail", "1").stdout for rank in "01")
    assert first == second
    assert first.endswith(', "loss": 0.5, "tokens": 3}\n')
    assert local.show(run)["outputs"] == [f"{run['dir']}/model"]


def test_the_job_module_works_outside_a_job(local):
    code = "from hpckit import job; job.done(); print(job.should_stop(), job.run_dir())"
    assert local.call("python", "-c", code).stdout == f"False {local.project}\n"


def test_a_plain_job_has_the_variables_too(site):
    run = site.finish("--", 'test ! -e "${HPCKIT_STOP_FILE:?}" && touch "$HPCKIT_DONE_FILE"')
    assert site.show(run)["outputs"] == []


def test_a_rank_that_dies_after_the_warning_ends_the_others_later(local):
    script = "echo up; until [[ -e $HPCKIT_STOP_FILE ]]; do sleep 0.1; done; "
    script += "((RANK)) && exit 7; sleep 4; touch saved; sleep 1h"
    local.write({"exp.yaml": f"run: |\n  {script}\nlauncher: srun\nprocs: 2\nwarn: {{before: 8s}}"})
    run = local.submit()
    local.logged(run, "up", times=2)
    local.warn(run)
    assert local.ended(run)["exit_code"] == 7
    assert Path(run["workdir"], "saved").exists()


def test_a_warning_as_long_as_the_partitions_time_is_refused(slurm):
    slurm.write({"exp.yaml": "run: srun true\nrequeue: 1\nwarn: {before: 5h}"})
    refusal = slurm.refused("submit")
    assert "exp.yaml:3: the warning comes 5 hours before the limit, but partition cpu gives 4 hours" in refusal
    assert "your own srun" in refusal
