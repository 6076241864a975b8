"""`steps`: a whole study in one file."""

import json
import shlex
import signal
from pathlib import Path

import pytest
from support.site import until
from support.training import PAUSES

STUDY = """
    vars: {lr: 0, words: few}
    steps:
      prep:
        run: mkdir -p data; echo $words >data/words; echo prepared
      search:
        after: prep
        vars: {only_here: 1}
        run: test $lr != bad; echo $(cat data/words) $lr >model; echo step:1 loss:$lr
        metric: {name: loss, goal: min}
        sweep: {params: {lr: [3, bad, 2]}}
      eval:
        after: [search.best]
        run: bash eval.sh
"""
FILES = {"study.yaml": STUDY, "eval.sh": "echo evaluated $(cat model) with $lr; echo step:1 acc:0.5; echo x >report"}


def chain(*commands, **keys):
    """Steps a, b, c and so on, each after the one before."""
    names = "abcdefghij"
    steps = {names[n]: {"run": run, "after": list(names[max(n - 1, 0) : n])} for n, run in enumerate(commands)}
    for name, own in keys.items():
        steps[name] |= own
    return {"study.yaml": json.dumps({"steps": steps}, indent=1)}


def ended(site, name="study"):
    (run,) = site.json("wait", name, code=None)
    return run["state"], run["step_states"]


def log(site, name):
    return site.hpckit("logs", name).stdout


def test_a_study_runs_from_one_submit_and_every_command_takes_it_or_a_step(site):
    site.write(FILES)
    study = site.submit("study.yaml", "--hold", "-s", "words=many")
    assert (study["id"], study["state"]) == ("study-1", "PENDING")
    site.write({"eval.sh": "echo edited"})
    site.hpckit("release", "study")
    followed = site.hpckit("logs", "-f").stdout
    assert "==> study-1.eval <==" in followed
    assert "evaluated many 2 with 2\n" in followed
    states = {"prep": "COMPLETED", "search": "FAILED", "eval": "COMPLETED"}
    assert [(run["id"], run["state"], run["step_states"]) for run in site.json("ps")] == [
        ("study-1", "COMPLETED", states)
    ]
    assert [run["id"] for run in site.json("ps", "-a")] == [run["id"] for run in site.json("ps", "--since", "1d")]

    steps = site.json("show")["steps"]
    assert [(step["step"], step["id"], step["pipeline"]) for step in steps] == [
        (name, f"study-1.{name}", "study-1") for name in states
    ]
    assert len({site.json("show", step["id"])["code"] for step in steps}) == 1
    drawn = [line.split("  ")[0:2] for line in site.hpckit("show").stdout.splitlines()]
    assert [cells[0] for cells in drawn[-3:-1]] == ["prep", "└─ search"]
    assert site.json("show", "study.search.best")["id"] == "study-1.search.2"
    assert site.json("show", steps[0]["job_ids"][0])["id"] == "study-1.prep"
    assert log(site, "study.prep") == "prepared\n"
    assert log(site, "study").startswith("==> study-1.prep <==\nprepared\n\n==> study-1.search <==\n")
    assert "only the best one was needed" in site.json("why")["message"]
    metrics = site.hpckit("metrics", "study").stdout
    assert "study-1.eval" in metrics
    assert "study-1.search.2" in metrics
    assert metrics.partition("POINTS")[2].partition("\n")[0].split() == ["lr"]

    site.hpckit("results", "pull", "study")
    pulled = site.project / "results/study-1/steps"
    assert (pulled / "search/trials/2/work/model").read_text() == "many 2\n"
    assert [path.name for path in (pulled / "eval/work").iterdir()] == ["report"]
    assert "acc" in site.hpckit("metrics", "results/study-1").stdout

    assert "only its whole pipeline" in site.refused("rm", "-y", "study-1.eval")
    site.hpckit("gc", "-y", "--older-than", "0")
    site.hpckit("rm", "-y", "study-1")
    assert not list((site.storage / "runs").iterdir())


def test_each_step_has_its_own_resources_and_gets_only_its_own_flags(slurm):
    show = "echo $SLURM_JOB_PARTITION $SLURM_CPUS_PER_TASK ${size:-none} $SLURM_JOB_NAME"
    slurm.write(chain(show, show, a={"cpus": 1}, b={"cpus": 2, "partition": "a800", "vars": {"size": 1}}))
    slurm.hpckit("submit", "study.yaml", "-s", "size=9", "-n", "mine", "--wait")
    assert log(slurm, "mine.a").split()[1:] == ["1", "none", "mine-a"]
    assert log(slurm, "mine.b").split() == ["a800", "2", "9", "mine-b"]


def test_every_step_is_checked_before_any_is_queued(slurm):
    slurm.write(chain("true", "python3 missing.py", "true", c={"partition": "nowhere"}))
    said = slurm.refused("submit", "study.yaml")
    assert "missing.py" in said
    assert "nowhere" in said
    assert (slurm.slurm_jobs(), slurm.json("ps")) == ([], [])


def test_a_failed_step_leaves_nothing_pending_and_why_names_it(site):
    site.write(chain("python3 -c 'import torhc'", "echo loss:$x", "true", b={"sweep": {"params": {"x": [1, 2]}}}))
    site.hpckit("submit", "study.yaml", "--wait", code=1)
    assert ended(site) == ("FAILED", {"a": "FAILED", "b": "CANCELLED", "c": "CANCELLED"})
    why = site.json("why")
    assert (why["cause"], why["message"].startswith("study-1.a failed")) == ("module_not_found", True)
    assert "never started: b, c." in why["message"]
    why = site.json("why", "study.c")
    assert (why["cause"], why["advice"]) == ("dependency_failed", "hpckit why study-1.a")
    assert "torhc" in why["message"]


def test_a_step_that_fails_before_the_next_is_queued(slurm):
    slurm.write(chain("false", "true", "true"))
    ends = f"until grep -qs exit {slurm.storage}/runs/study-1.a/hpckit-events; do sleep 0.1; done"
    gone = "while squeue -h -j $id -t R,CG | grep -q .; do sleep 0.1; done"
    slurm.wrap("sbatch", f'[[ $* == *study-1.a* ]] || exec "$real" "$@"; id=$("$real" "$@"); {ends}; {gone}; echo $id')
    assert "study-1.c  is cancelled" in slurm.hpckit("submit", "study.yaml").stdout
    assert ended(slurm) == ("FAILED", {"a": "FAILED", "b": "CANCELLED", "c": "CANCELLED"})
    assert len(slurm.slurm_jobs()) == 1


def test_a_requeued_step_keeps_the_next_one_waiting(site):
    site.write(chain("python3 t.py 1 0", "cat saves", a={"requeue": 1}) | {"t.py": PAUSES})
    site.submit("study.yaml")
    step = site.json("show", "study.a")
    site.logged(step, "working from 0")
    site.warn(step)
    assert ended(site)[0] == "COMPLETED"
    assert (len(site.show(step)["attempts"]), log(site, "study.b")) == (2, "1")


@pytest.mark.parametrize("name", ["study", "study.b"])
def test_a_resumed_step_is_followed_by_the_later_ones(site, name):
    site.write(
        chain(f"echo >>{site.home}/ran; echo a >a", "echo b >>b; test $ok = 1", "cat a b", b={"vars": {"ok": 0}})
    )
    site.submit("study.yaml")
    assert ended(site)[0] == "FAILED"
    assert site.json("ps")[0]["state"] == "FAILED"
    site.hpckit("rerun", name, "--resume", "-s", "ok=1", "--hold")
    assert [(run["id"], run["state"]) for run in site.json("ps")] == [("study-1", "PENDING")]
    site.hpckit("release", "study")
    assert ended(site) == ("COMPLETED", dict.fromkeys("abc", "COMPLETED"))
    assert (log(site, "study.c").split()[-3:], (site.home / "ran").read_text()) == (["a", "b", "b"], "\n")


def test_a_step_that_still_waits_gets_the_best_of_a_resumed_sweep(site):
    site.write(
        FILES
        | {"study.yaml": STUDY.replace("test $lr != bad", f"test $lr != 1 -o -e {site.home}/ok").replace("bad", "1")}
    )
    site.submit("study.yaml", "--hold")
    site.hpckit("release", "study.prep", "study.search")
    assert site.json("wait", "study.search", code=1)[0]["state"] == "FAILED"
    (site.home / "ok").touch()
    site.hpckit("rerun", "study.search", "--failed")
    assert ended(site) == ("COMPLETED", dict.fromkeys(["prep", "search", "eval"], "COMPLETED"))
    assert "evaluated few 1 with 1" in log(site, "study.eval")


def test_cancel_ends_all_steps_or_one_with_those_after_it(site):
    site.write(chain("sleep 1h", "true", "true"))
    for _ in range(2):
        site.submit("study.yaml")
    site.hpckit("cancel", "study-1")
    assert ended(site, "study-1") == ("CANCELLED", dict.fromkeys("abc", "CANCELLED"))
    site.hpckit("cancel", "study-2.b")
    assert site.json("wait", "study-2.c", code=1)[0]["cause"] == "dependency_failed"
    assert site.json("show", "study-2.a")["finished"] is False
    site.submit("study.yaml", "--from", "b")
    assert site.json("cancel", "study-3")[0]["state"] == "CANCELLED"
    assert site.json("show", "study-2.a")["finished"] is False


def test_from_runs_the_later_steps_with_todays_code_on_the_earlier_outputs(local):
    local.write(FILES)
    assert "no pipeline named study has run the step search" in local.refused("submit", "study.yaml", "--from", "eval")
    local.hpckit("submit", "study.yaml", "--wait")
    local.write({"eval.sh": "echo anew $(cat model data/words) $lr"})
    for number in (2, 3):
        said = local.hpckit("submit", "study.yaml", "--from", "eval", "--wait").stderr
        assert "the outputs of study-1.search" in said
        assert log(local, f"study-{number}.eval") == "anew few 2 few 2\n"
    assert [step["id"] for step in local.json("show")["steps"]] == ["study-1.prep", "study-1.search", "study-3.eval"]
    said = local.hpckit("submit", "study.yaml", "--from", "eval", "-s", "words=new", "--dry-run").stderr
    assert "study-1.prep ran with words=few, but this submit has words=new." in said
    assert "from study-1.search" in local.hpckit("show").stdout
    local.hpckit("submit", "study.yaml", "--from", "study-1.search", "--sweep", "lr=7,8", "--wait")
    assert log(local, "study-4.eval").endswith("anew few 7 few 7\n")
    assert "study-2, study-3, study-4 depend on study-1" in local.refused("rm", "-y", "study-1")


def test_from_keeps_the_vars_of_the_earlier_submit(local):
    local.write({"study.yaml": "args: hydra\nrun: echo\nvars: {n: 0}\nsteps: {a: {}, b: {after: a}}"})
    local.hpckit("submit", "study.yaml", "-s", "+x=1", "-s", "n=1", "--wait")
    assert "+x=1, as for study-1" in local.hpckit("submit", "study.yaml", "--from", "b", "-s", "n=2", "--wait").stderr
    local.hpckit("submit", "study.yaml", "--from", "b", "--wait")
    assert log(local, "study-2.b") == log(local, "study-3.b") == "n=2 +x=1\n"
    said = local.hpckit("submit", "study.yaml", "--from", "b", "--dry-run").stderr
    assert "study-1.a ran with n=1, but this submit has n=2." in said
    assert "n=2, as for study-3" in local.hpckit("submit", "study.yaml", "--from", "a", "--wait").stderr
    assert log(local, "study-4.a") == "n=2 +x=1\n"


def test_from_keeps_a_var_that_the_first_step_of_the_earlier_pipeline_does_not_have(local):
    local.write(chain("echo a", "echo $k", b={"vars": {"k": 1}}))
    local.submit("study.yaml", "--hold")
    local.hpckit("rerun", "study-1", "-s", "k=2", "--hold")
    for earlier in ("study-2", "study-3"):
        assert f"k=2, as for {earlier}" in local.hpckit("submit", "study.yaml", "--from", "a", "--hold").stderr


def test_the_command_that_why_suggests_keeps_the_inputs_of_the_failed_step(local):
    local.write(chain("echo $(cat raw) $n >model", "bash eval.sh", a={"vars": {"n": 1}}) | {"model": "stale"})
    local.write({"eval.sh": "python3 -c 'import torhc'"})
    local.finish("-n", "data", "--", "echo raw >raw")
    for number in (1, 2):
        local.hpckit("submit", "study.yaml", "--after", "data", "-s", f"n={number}", "--wait", code=1)
    local.write({"eval.sh": "cat model"})
    local.hpckit(*shlex.split(local.json("why", "study-1")["advice"].partition("then: hpckit ")[2]), "--wait")
    assert log(local, "study-3.b") == "raw 1\n"


def test_a_resume_without_checks_keeps_the_order(local):
    local.write(chain("test $ok = 1; echo fresh >model", "cat model", a={"vars": {"ok": 0}}) | {"model": "stale"})
    local.hpckit("submit", "study.yaml", "--wait", code=1)
    local.hpckit("rerun", "study", "--resume", "--no-check", "-s", "ok=1", "--wait")
    assert log(local, "study.b") == "fresh\n"


@pytest.mark.parametrize(("keys", "state"), [({}, "FAILED"), ({"inputs": ["out"]}, "COMPLETED")])
def test_a_step_never_reads_the_old_copy_of_what_an_earlier_one_wrote_into_the_project(local, keys, state):
    steps = chain("echo fresh >out/model", "cat out/model", a={"inputs": ["out"]}, b=keys)
    local.write(steps | {"out/model": "stale\n"})
    local.submit("study.yaml")
    assert ended(local)[0] == state
    assert ("fresh" if keys else "out/model has changed") in log(local, "study.b")


def test_a_rerun_of_a_pipeline_has_its_frozen_code_and_new_outputs(local):
    local.write(FILES)
    local.hpckit("submit", "study.yaml", "--wait")
    local.write({"eval.sh": "echo edited"})
    (again,) = local.json("rerun", "study", "-s", "words=other", "--wait")
    assert (again["id"], again["rerun_of"]) == ("study-2", "study-1")
    assert "evaluated other 2 with 2" in log(local, "study-2.eval")
    (alone,) = local.json("rerun", "study-1.eval", "--wait")
    assert (alone["id"], alone["pipeline"]) == ("study-eval-1", None)
    assert "evaluated few 2 with 2" in log(local, alone["id"])


@pytest.mark.parametrize("name", ["KILL", "INT"])
@pytest.mark.parametrize("reaches_slurm", [False, True])
def test_a_submit_that_is_killed_between_steps_says_what_is_missing(slurm, name, reaches_slurm):
    slurm.write(chain("echo a >a", "echo b >b", "cat a b"))
    first = '"$real" "$@"; ' if reaches_slurm else ""
    slurm.wrap("sbatch", f'[[ $* == *study-1.b* ]] || exec "$real" "$@"; {first}kill -{name} $PPID')
    assert slurm.hpckit("submit", "study.yaml", code=None).returncode in (130, -signal.SIGINT, -signal.SIGKILL, 1)
    missing = "not queued: c." if reaches_slurm else "not queued: b, c."
    said = until(lambda: missing in (text := slurm.hpckit("ps").stderr) and text)
    slurm.hpckit(*shlex.split(said.partition("To go on: hpckit ")[2]), "--wait")
    assert log(slurm, "study-2.c") == "a\nb\n"
    assert "not queued" not in slurm.hpckit("ps").stderr


def test_the_python_api_takes_a_pipeline(local):
    program = """
        import hpckit
        study = hpckit.submit("study.yaml")
        assert study.wait() == "COMPLETED"
        steps = study.steps()
        print(list(steps), steps["eval"].metrics(), len(steps["search"].trials()), study.metrics())
        again = hpckit.submit("study.yaml", from_step="eval")
        print(again.wait(), again.steps()["search"].id)
    """
    local.write(FILES | {"main.py": program})
    assert local.call("python", "main.py").stdout.splitlines() == [
        "['prep', 'search', 'eval'] {'acc': [(1, 0.5)]} 3 {'eval/acc': [(1, 0.5)]}",
        "COMPLETED study-1.search",
    ]


def test_a_dry_run_prints_every_script_and_stores_nothing(local):
    local.write(FILES)
    previews = local.json("submit", "study.yaml", "--dry-run")
    assert [preview["id"] for preview in previews] == ["study-1.prep", "study-1.search", "study-1.eval"]
    assert local.hpckit("check", "study.yaml").stdout.count("can run") == 3
    assert not local.storage.exists()


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("render study.yaml", "study.yaml:2: a pipeline has several jobs"),
        ("submit study.yaml plain.yaml", "Submit it by itself"),
        ("submit plain.yaml --from eval", "has no `steps`"),
        ("submit study.yaml --from evl", "Did you mean eval?"),
        ("submit study.yaml -s lr=1", "Give the value with --sweep."),
        ("submit study.yaml -s wrds=1", "Did you mean words?"),
    ],
)
def test_what_cannot_be_done_with_a_pipeline_is_refused_in_one_line(local, command, said):
    local.write(FILES | {"plain.yaml": "run: echo"})
    lines = local.refused(*command.split()).replace("\nNothing was submitted.", "").splitlines()
    assert (len(lines), said in lines[0]) == (1, True), lines


@pytest.mark.parametrize(
    "command", ["attach study", "profile study", "diff study study", "submit --after study -- true"]
)
def test_a_command_for_one_job_asks_for_a_step(local, command):
    local.write(FILES)
    local.submit("study.yaml", "--hold")
    assert "such as study-1." in local.refused(*command.split())
    assert Path(local.json("show", "study")["dir"]).is_dir()
