"""`recover` and `on_resume`. The CUDA errors are model-written."""

import re
from pathlib import Path

import pytest
from support.site import until

# Trains to step 30 and saves every 5 steps. Each argument, as ATTEMPT:STEP:FAULT, makes something go wrong.
TRAIN = """
    import os, pathlib, sys, threading, time
    attempt, rank = os.environ["HPCKIT_ATTEMPT"], os.environ.get("RANK", "0")
    saved = pathlib.Path(f"ckpt{rank}.pt")
    start = int(saved.read_text()) if saved.exists() and os.environ.get("init", "resume") == "resume" else 0

    def beat():
        while True:
            print(f"memory {time.time() % 100:.0f} MB\\n", end="")
            time.sleep(0.3)

    def hang():
        while True:
            pass

    def ecc():
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")

    def bug():
        raise KeyError("lr")

    def bug_then_hang():
        threading.Thread(target=time.sleep, args=[600]).start()
        raise RuntimeError("CUDA out of memory")

    def exit_then_hang():
        threading.Thread(target=time.sleep, args=[600]).start()
        sys.exit("the config is wrong")

    def save_slowly():
        for _ in range(20):
            with open("big.bin", "ab") as file:
                file.write(b"x")
            time.sleep(0.5)

    def wait_for_warning():
        while not os.path.exists("../hpckit" + "-stop"):
            time.sleep(0.1)

    def wait_for_a_signal():
        time.sleep(600)

    if "beat" in sys.argv:
        threading.Thread(target=beat, daemon=True).start()
    for step in range(start + 1, 31):
        print(f"step {step}/30 loss {1 / step:.3f}\\n", end="")
        time.sleep(1 if f"{attempt}:slow" in sys.argv else 0.1)
        if step % 5 == 0:
            saved.write_text(str(step))
        for word in sys.argv:
            if word.startswith((f"{attempt}:{step}:", f"*:{step}:")):
                globals()[word.rpartition(":")[2]]()
"""


def train(site, faults, settings="recover: {hang: 3s}"):
    site.write({"train.py": TRAIN, "exp.yaml": f"run: python train.py {faults}\n{settings}"})
    return site.submit()


def causes(run):
    return [attempt["cause"] for attempt in run["attempts"]]


def test_a_hang_behind_a_heartbeat_is_restarted_in_place(site, inbox):
    settings = f"recover: {{hang: 3s}}\nnotify: {inbox.url}\nmetric: loss"
    run = site.completed(train(site, "beat 1:17:hang", settings))
    assert causes(run) == ["hang", None]
    assert re.findall(r"step (\d+)/", run["text"]) == [*map(str, range(1, 18)), *map(str, range(16, 31))]
    assert "in hang" in Path(run["dir"], "hpckit-stacks-1.txt").read_text()
    shown = site.show(run)
    assert 0 < shown["productive_share"] < 0.6
    assert [Path(path).name for path in shown["outputs"]] == ["ckpt0.pt"]
    assert re.search(r"time +\d+s in 2 attempts, of which \d+% was productive", site.hpckit("show").stdout)
    recovered, ended = inbox.all_of(run)
    assert "hung in attempt 1" in recovered
    assert "It is in hang (train.py" in recovered
    assert "loss is 0.033" in ended


def test_a_slow_save_is_no_hang(local):
    assert causes(local.completed(train(local, "1:17:save_slowly"))) == [None]


@pytest.mark.parametrize(
    ("fault", "cause", "attempts", "words"),
    [
        ("*:17:bug", "exception", 1, "KeyError: 'lr'"),
        ("beat *:17:bug_then_hang", "cuda_out_of_memory", 1, "did not exit after that error"),
        ("*:17:exit_then_hang", "hang", 1, "has left its main code"),
        ("*:17:hang", "hang", 2, "no progress since the last attempt"),
        ("1:7:ecc 2:17:ecc 3:27:ecc", "node_fault", 3, "used the 2 restarts"),
    ],
)
def test_what_is_not_tried_again(local, fault, cause, attempts, words):
    run = local.ended(train(local, fault, "recover: {hang: 3s, retries: 2}"))
    assert (run["state"], run["cause"], len(run["attempts"])) == ("FAILED", cause, attempts), run["text"]
    assert words in local.json("why")["message"]


def test_the_job_leaves_a_faulty_node(slurm):
    run = slurm.completed(train(slurm, "1:17:ecc", "recover: true\npartition: a800"))
    first, second = (attempt["nodes"] for attempt in run["attempts"])
    assert causes(run) == ["node_fault", None]
    assert slurm.show(run)["avoided_nodes"] == [first] != [second]
    assert f"ExcNodeList={first}\n" in slurm.sh(f"scontrol show job {run['job_ids'][0]}")


def test_without_recover_why_gives_a_rerun_that_avoids_the_node(slurm):
    run = slurm.ended(train(slurm, "1:2:ecc", "partition: a800"))
    node, answer = run["attempts"][0]["nodes"], slurm.json("why")
    assert (answer["cause"], answer["advice"]) == ("node_fault", f"hpckit rerun {run['id']} --sbatch exclude={node}")
    assert f"the node {node} is faulty" in answer["message"]
    (again,) = slurm.json("rerun", *answer["advice"].split()[2:], "--hold")
    assert f"ExcNodeList={node}\n" in slurm.sh(f"scontrol show job {again['job_ids'][0]}")


def test_trials_recover_by_themselves(slurm):
    settings = "recover: {hang: 3s}\npartition: a800\nsweep: {params: {fault: [hang, ecc, bug]}}"
    sweep = slurm.ended(train(slurm, "1:17:$fault", settings))
    trials = [slurm.json("show", f"{sweep['id']}.{number}") for number in range(3)]
    assert [(trial["state"], causes(trial)[:-1]) for trial in trials] == [
        ("COMPLETED", ["hang"]),
        ("COMPLETED", ["node_fault"]),
        ("FAILED", []),
    ]
    assert trials[1]["attempts"][0]["nodes"] != trials[1]["attempts"][1]["nodes"]


def test_on_resume_sets_vars_for_later_attempts(site):
    settings = "recover: true\nvars: {init: scratch}\non_resume: {init: resume}\nsbatch: {nodelist: cpu-001}"
    run = site.completed(train(site, "1:17:ecc", settings if site.on_slurm else settings.rpartition("\n")[0]))
    assert run["text"].count("step 1/") == 1
    assert run["vars"] == {"init": "scratch"}


def test_an_attempt_that_starts_over_is_ended_before_it_saves(local):
    run = train(local, "1:17:wait_for_a_signal 2:slow", "requeue: 3\nvars: {init: scratch}\nwarn: {signal: TERM}")
    local.logged(run, "step 17/")
    local.warn(run)
    run = local.ended(run)
    assert (run["state"], causes(run)) == ("FAILED", ["time_limit", "started_over"]), run["text"]
    assert Path(run["workdir"], "ckpt0.pt").read_text() == "15"
    assert "`on_resume`" in local.json("why")["message"]


def test_a_program_that_finishes_just_after_the_warning_is_not_restarted(site):
    run = train(site, "1:29:wait_for_warning", "requeue: 3")
    site.logged(run, "step 29/")
    site.warn(run)
    assert causes(site.completed(run)) == [None]


def test_without_a_warning_the_program_is_restarted_at_the_limit(local):
    local.write({"exp.yaml": "run: '((HPCKIT_ATTEMPT > 1)) || sleep 60'\nrequeue: 1\nwarn: false\ntime: 2s"})
    assert causes(local.finish()) == ["time_limit", None]


def test_a_committed_script_has_on_resume_but_not_recover(slurm):
    command = 'echo "$HPCKIT_ATTEMPT $init"; ((HPCKIT_ATTEMPT > 1)) || touch "$HPCKIT_STOP_FILE"'
    settings = f"run: {command}\nrequeue: 1\nvars: {{init: a}}\non_resume: {{init: b $c}}\nnotify: ada@example.org"
    slurm.write({"exp.yaml": settings, "no.yaml": "extends: exp.yaml\nrecover: true\nnotify: $URL"})
    slurm.hpckit("render", "-o", "job.sbatch")
    slurm.call("shellcheck", "job.sbatch")
    assert "--mail-user=ada@example.org" in (slurm.project / "job.sbatch").read_text()
    run = slurm.sbatch("job.sbatch")
    slurm.logged(run, "2 b $c\n")
    assert "\n1 a\n" in run["log"].read_text()
    refusal = slurm.refused("render", "no.yaml")
    assert "no.yaml:2: " in refusal
    assert "no.yaml:3: " in refusal


def test_why_and_ps_show_a_running_job_that_has_stalled(local, inbox):
    """The monitor's own limit is minutes long, so the test lowers it in the copy that the job runs."""
    local.write({"train.py": TRAIN, "exp.yaml": f"run: python train.py 1:29:hang\nnotify: {inbox.url}"})
    run = local.submit("--hold")
    edits = "s/^SHORTEST_HANG = 300/SHORTEST_HANG = 2/; s/^_RHYTHM_EVENTS = 10/_RHYTHM_EVENTS = 1/"
    local.sh(f"sed -i '{edits}' {local.storage}/runtime/*/_hpckit_monitor.py")
    local.hpckit("release", run["id"])
    until(lambda: inbox.notices, "the notice")
    assert "no progress for" in local.hpckit("ps").stdout
    answer = local.json("why")
    assert (answer["state"], answer["cause"], answer["excerpt"]) == ("RUNNING", "hang", ["step 29/30 loss 0.034"])
    assert "may have hung" in inbox.notices[0]


def test_an_error_before_the_time_limit_is_the_cause(local):
    run = local.ended(train(local, "1:2:bug_then_hang", "time: 5s"))
    assert (run["state"], run["cause"]) == ("TIMEOUT", "cuda_out_of_memory")


def test_a_long_silence_before_the_time_limit_is_a_hang(local):
    local.write({"exp.yaml": "run: echo initializing ddp; sleep 600\ntime: 50s"})
    local.ended(local.submit())
    answer = local.json("why")
    assert (answer["cause"], answer["excerpt"]) == ("hang", ["initializing ddp"])


def test_a_failing_line_of_setup_is_named(local):
    local.write(
        {"rc": "[[ -e nothing ]] && echo found", "exp.yaml": "setup: |\n  false || true\n  source ./rc\nrun: 'true'"}
    )
    local.ended(local.submit())
    answer = local.json("why")
    assert answer["cause"] == "setup_failed"
    assert "line 2 of `setup` exited with code 1, so `set -e` ended the job: source ./rc" in answer["message"]


@pytest.mark.parametrize(
    ("error", "advice"), [("No CUDA GPUs are available", "hpckit rerun project-1 --gpu 1"), ("odd", "")]
)
def test_advice_is_given_only_for_a_known_error(local, error, advice):
    local.ended(local.submit("--", "python", "-c", f"raise RuntimeError('{error}')"))
    assert local.json("why")["advice"] == advice


def test_the_advice_for_a_rerun_of_a_trial_keeps_its_vars(local):
    local.write({"exp.yaml": "run: python -c '{}[$seed]'\nsweep: {params: {seed: [4, 5]}}"})
    sweep = local.ended(local.submit())
    local.ended(*local.json("rerun", f"{sweep['id']}.1"))
    assert local.json("why")["advice"].endswith("hpckit submit exp.yaml -s seed=5")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("recover: {hang: 30}", "seconds or minutes"),
        ("recover: {retry: 3}", "Did you mean `retries`?"),
        ("recover: 3", "`recover: true`"),
        ("on_resume: {ini: b}\nvars: {init: a}", "Did you mean init?"),
        ("on_resume: {a: b}\nsweep: {params: {a: [1, 2]}}", "a is swept"),
    ],
)
def test_mistakes(local, keys, message):
    local.write({"exp.yaml": f"run: 'true'\n{keys}"})
    assert message in local.refused("check")
