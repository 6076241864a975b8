"""`--after`: a job starts with the outputs of the runs that it has waited for."""

import json
import os
from pathlib import Path

import pytest

# The loss is the distance of lr from 2. A negative lr crashes, and 9 diverges.
TRAIN = """
    import os, pathlib
    lr, out = float(os.environ["lr"]), pathlib.Path("out")
    assert lr >= 0
    done = int((out / "iters").read_text()) if (out / "iters").exists() else 0
    out.mkdir(exist_ok=True)
    (out / "model.txt").write_text(f"trained with {lr:g}\\n")
    (out / "iters").write_text(os.environ["iters"])
    (out / "vocab.txt").write_text("the same for all\\n")
    print(f"from {done}")
    print(f"step:{os.environ['iters']} loss:{'nan' if lr == 9 else abs(lr - 2)}")
"""
SEARCH = "run: python3 train.py\nvars: {lr: 1, iters: 10}\nmetric: {name: loss, goal: min}\n"
EVAL = "run: cat out/model.txt; echo lr=$lr iters=$iters\nvars: {lr: none, iters: 77}\n"
BIG = 300 * 1024**2  # more than a job copies


@pytest.fixture
def files():
    return {"train.py": TRAIN, "search.yaml": SEARCH, "eval.yaml": EVAL}


def read(run, path):
    return Path(run["workdir"], path).read_text()


def after_file(run):
    return json.loads(Path(run["dir"], "hpckit-after.json").read_text())


def last_lines(run, count=2):
    return run["text"].splitlines()[-count:]


def outputs(site, run):
    return [os.path.relpath(path, run["dir"]) for path in site.show(run)["outputs"]]


@pytest.mark.parametrize("is_ignored", [False, True])
@pytest.mark.parametrize("has_ended", [False, True])
def test_a_job_reads_what_the_earlier_run_wrote_and_not_the_projects_old_file(local, is_ignored, has_ended):
    local.write({"out/model.txt": "stale\n", ".gitignore": "out/\n" if is_ignored else ""})
    local.write({"eval.py": "print(open('out/model.txt').read())", "eval.yaml": "run: python3 eval.py\nafter: train"})
    local.commit()
    train = local.submit("--hold", "-n", "train", "--", "mkdir -p out; echo fresh >out/model.txt")
    if has_ended:
        local.release(train)
    evaluation = local.submit("eval.yaml")
    if not has_ended:
        local.release(train)
    evaluation = local.completed(evaluation)
    assert evaluation["text"].split() == ["fresh"]
    assert (evaluation["after"], outputs(local, evaluation)) == (["train-1"], [])
    assert (local.project / "out/model.txt").read_text() == "stale\n"


def test_an_ignored_file_that_no_earlier_run_wrote_keeps_the_job_from_starting(local):
    local.write({"out/model.txt": "stale\n", ".gitignore": "out/\n", "eval.py": "print(open('out/model.txt').read())"})
    local.commit()
    local.finish("-n", "train", "--", "touch other")
    run = local.ended(local.submit("--after", "train", "--", "python3", "eval.py"))
    assert run["state"] == "FAILED"
    assert "reads out/model.txt, which is ignored by git, and no run that it waited for wrote it" in run["text"]


def test_runs_follow_each_other_as_in_one_folder(site):
    site.write({"code.txt": "old code\n", "config.txt": "default\n", "gone.txt": "x"})
    make = "echo tuned >config.txt; rm gone.txt; echo 1 >log; echo 1 >kept; ln -s $PWD/kept last"
    make += "; echo 1 >$HPCKIT_RUN_DIR/own"
    first = site.finish("-n", "a", "--", make)
    site.write({"code.txt": "new code\n"})
    second = site.finish("-n", "b", "--after", "a", "--", "echo 2 >>log; echo 2 >>last; echo 2 >>$HPCKIT_RUN_DIR/own")
    show = "cat code.txt config.txt log kept $HPCKIT_RUN_DIR/own; test ! -e gone.txt"
    expected = ["new", "code", "tuned", *["1", "2"] * 3]
    assert site.finish("--after", "b", "--", show)["text"].split() == expected
    assert site.finish("--after", "a", "--after", "b", "--", show)["text"].split() == expected
    assert [read(first, path) for path in ("log", "kept", "../own")] == ["1\n"] * 3
    assert outputs(site, second) == ["work/kept", "work/log", "own"]


@pytest.mark.parametrize("by_hand", ["other", None])
def test_a_file_that_was_written_with_the_bytes_that_it_had_is_passed_on_and_touched_code_is_not(local, by_hand):
    local.write({"data/train.bin": "made\n", "code.py": "old\n"})
    assert outputs(local, local.finish("-n", "prep", "--", "echo made >data/train.bin; touch code.py")) == [
        "work/data/train.bin"
    ]
    (local.project / "data/train.bin").unlink()
    local.write({"code.py": "new\n"} | ({"data/train.bin": by_hand} if by_hand else {}))
    assert local.finish("--after", "prep", "--", "cat data/train.bin code.py")["text"] == "made\nnew\n"


def test_a_run_that_restores_the_projects_content_wins_over_the_run_before_it(local):
    local.write({"status.py": "0\n", "gone.py": "old\n"})
    local.finish("-n", "a", "--", "echo 1 >status.py; rm gone.py")
    local.finish("-n", "b", "--after", "a", "--", "echo 0 >status.py; echo old >gone.py")
    assert local.finish("--after", "a", "--after", "b", "--", "cat status.py gone.py")["text"] == "0\nold\n"


def test_an_edit_of_code_is_not_lost_to_an_earlier_runs_change(local):
    local.write({"eval.py": "print(1)\n"})
    local.finish("-n", "a", "--", "echo '# stamped' >>eval.py; echo 'print(3)' >made.py")
    assert local.finish("--after", "a", "--", "python3 made.py")["text"] == "3\n"
    local.write({"eval.py": "print(2)\n"})
    run = local.ended(local.submit("--after", "a", "--", "python3 eval.py"))
    assert (run["state"], "a-1 changed eval.py, and that file was also edited" in run["text"]) == ("FAILED", True)


@pytest.mark.parametrize("is_taken", [False, True])
def test_what_the_program_removed_before_a_requeue_stays_removed(site, is_taken):
    work = "for f in todo/*; do echo $f >>log; rm $f; [[ -e once ]] || { touch once $HPCKIT_STOP_FILE; exit; }; done"
    site.write({"exp.yaml": json.dumps({"run": work, "requeue": 1})})
    if is_taken:
        site.finish("-n", "a", "--", "mkdir todo; touch todo/1 todo/2")
    else:
        site.write({"todo/1": "", "todo/2": ""})
    run = site.finish(*["--after", "a"] * is_taken)
    assert (len(run["attempts"]), read(run, "log")) == (2, "todo/1\ntodo/2\n")


def test_two_runs_that_wrote_different_files_at_one_path_are_named(local):
    for name, text in (("a", "one"), ("b", "two"), ("c", "one")):
        local.finish("-n", name, "--", f"mkdir out; echo {text} >out/model; touch out/{name}")
    assert local.finish("--after", "a", "--after", "c", "--", "ls out")["text"].split() == ["a", "c", "model"]
    run = local.ended(local.submit("--after", "a", "--after", "b", "--", "echo has started"))
    assert (run["state"], "has started" in run["text"]) == ("FAILED", False)
    assert "a-1 and b-1 wrote different files at out/model" in local.json("why")["message"]


@pytest.mark.parametrize(
    ("write", "state"),
    [
        ("""python3 -c 'open("big", "ab").write(b"x")'""", "COMPLETED"),
        ("""python3 -c 'open("big", "wb").write(b"x")'""", "COMPLETED"),
        ("echo x >new; mv -f new big", "COMPLETED"),
        ("rm -f big", "COMPLETED"),
        ("echo x >>big", "FAILED"),
    ],
)
def test_a_large_checkpoint_is_not_copied_and_cannot_be_changed(slurm, write, state):
    train = slurm.finish("-n", "train", "--", "truncate", "-s", str(BIG), "big")
    original = Path(train["workdir"], "big")
    run = slurm.ended(slurm.submit("--after", "train", "--", f"stat -L -c %i big; {write}"))
    assert (run["state"], run["text"].split()[0]) == (state, str(original.stat().st_ino)), run["text"]
    assert original.stat().st_size == BIG
    if state == "FAILED":
        why = slurm.json("why")
        assert (why["cause"], "train-1" in why["message"]) == ("file_read_only", True)


@pytest.mark.parametrize("write", ["open('PATH/model', 'w')", "os.remove('PATH/model')", "os.mkdir('PATH/new')"])
def test_python_cannot_write_into_the_earlier_run_by_its_full_path(local, write):
    train = local.finish("-n", "train", "--", "echo good >model")
    program = "import os; " + write.replace("PATH", train["workdir"])
    run = local.ended(local.submit("--after", "train", "--", "python3", "-c", program))
    assert (run["state"], "may not change the folder of an earlier run" in run["text"]) == ("FAILED", True)
    assert (os.listdir(train["workdir"]), read(train, "model")) == (["model"], "good\n")


@pytest.mark.parametrize("write", ["echo x >>PATH/small", "chmod -R u+w .; echo x >>big", "echo x >>PATH/small; false"])
def test_nothing_starts_from_a_run_whose_output_a_later_job_has_changed(slurm, write):
    train = slurm.finish("-n", "train", "--", f"touch small; truncate -s {BIG} big")
    assert (
        slurm.ended(slurm.submit("--after", "train", "--", write.replace("PATH", train["workdir"])))["state"]
        == "FAILED"
    )
    run = slurm.ended(slurm.submit("--after", "train", "--", "true"))
    assert (run["state"], "was changed while project-1 ran" in run["text"]) == ("FAILED", True)


def test_touching_a_shared_file_changes_nothing(slurm):
    slurm.finish("-n", "train", "--", "truncate", "-s", str(BIG), "big")
    first = slurm.finish("--after", "train", "--", "true")
    slurm.finish("--after", "train", "--", "touch big")
    slurm.completed(slurm.json("rerun", first["id"])[0])


@pytest.mark.parametrize("size", [2 * 1024**2, BIG])
def test_a_file_that_replaces_one_of_the_same_size_and_time_is_an_output(slurm, size):
    slurm.finish("-n", "a", "--", f"echo a >x; echo b >y; truncate -s {size} x y; touch -r x y")
    second = slurm.finish("-n", "b", "--after", "a", "--", "mv -f y x")
    assert outputs(slurm, second) == ["work/x"]
    assert slurm.finish("--after", "b", "--", "head -c 2 x; ls")["text"] == "b\nx\n"


def test_unchanged_copies_are_stored_once_and_come_back_as_copies_for_a_resume(slurm):
    first = slurm.finish("-n", "a", "--", "for n in 1 2 3; do head -c 900K /dev/zero >shard$n; done")
    run = slurm.ended(slurm.submit("--after", "a", "--", "test -e tried && echo x >>shard1 || { touch tried; false; }"))
    assert all(Path(run["workdir"], f"shard{n}").is_symlink() for n in (1, 2, 3))
    run = slurm.completed(slurm.json("rerun", "--resume")[0])
    assert outputs(slurm, run) == ["work/shard1", "work/tried"]
    original = Path(first["workdir"], "shard1").stat()
    assert (original.st_size, bool(original.st_mode & 0o200)) == (900 * 1024, True)
    assert "cannot take those of another run" in slurm.refused("rerun", "--resume", "--after", "a")


def test_a_file_that_only_one_trial_has_rewritten_is_not_passed_on(local):
    local.finish("-n", "prep", "--", "echo old >model")
    local.finish("-n", "all", "--after", "prep", "--sweep", "n=0..2", "--", "[[ $n != 1 ]] || echo new >model")
    local.finish("--after", "all", "--", "test ! -e model")


def test_torch_can_save_over_a_large_checkpoint_of_the_earlier_run(slurm):
    train = slurm.finish("-n", "train", "--", "truncate", "-s", str(BIG), "last.pt")
    slurm.finish("--after", "train", "--", """python -c 'import torch; torch.save([1], "last.pt")'""")
    assert Path(train["workdir"], "last.pt").stat().st_size == BIG


SWEEPS = {
    "grid": "sweep: {params: {lr: [-1, 9, 5, 2, 3]}}",
    "shared jobs": "sweep: {params: {lr: [-1, 9, 5, 2, 3]}, asha: {min_step: 1000}, parallel: 2}",
    "search": "sweep: {params: {lr: [-1, 9, 2]}, method: random, trials: 12, parallel: 3}",
}


@pytest.mark.parametrize("kind", SWEEPS)
def test_a_job_after_the_best_trial_gets_its_outputs_and_values_although_others_failed(site, files, kind):
    site.write(files | {"search.yaml": SEARCH + SWEEPS[kind]})
    search = site.submit("search.yaml", "--hold")
    evaluation = site.submit("eval.yaml", "--after", "search.best")
    assert evaluation["after"] == ["search-1.best"]
    site.hpckit("release", "search")
    evaluation = site.completed(evaluation)
    search = site.show(search)
    assert search["state"] == "FAILED"
    assert last_lines(evaluation) == ["trained with 2", "lr=2 iters=77"]
    assert (evaluation["vars"], evaluation["after"]) == ({"lr": "2", "iters": "77"}, [search["best"]["id"]])
    keys = ("id", "state", "params", "value", "dir", "workdir", "log")
    listed = after_file(evaluation)
    assert [[entry[key] for key in keys] for entry in listed] == [[t[key] for key in keys] for t in search["trials"]]
    assert [entry["id"] for entry in listed if entry["is_best"]] == [search["best"]["id"]]


def test_a_sweep_after_the_best_trial_and_a_job_after_that(site, files):
    site.write(files | {"seeds.yaml": SEARCH.replace("lr: 1", "lr: 7") + "sweep: {params: {iters: [20, 30]}}"})
    site.submit("search.yaml", "--hold", "--sweep", "lr=1,2")
    seeds = site.submit("seeds.yaml", "--after", "search.best")
    last = site.submit("--after", "seeds.best", "--", "echo $lr $iters")
    site.hpckit("release", "search")
    assert last_lines(site.completed(last), 1) == ["2 20"]
    assert [Path(trial["log"]).read_text().split()[:2] for trial in site.show(seeds)["trials"]] == [["from", "10"]] * 2


@pytest.mark.parametrize("has_ended", [False, True])
def test_the_best_trials_values_travel_on_through_an_ordinary_run(local, files, has_ended):
    local.write(files)
    search = local.submit("search.yaml", "--hold", "--sweep", "lr=3,2")
    longer = local.submit("search.yaml", "-n", "longer", "-s", "iters=50", "--after", "search.best")
    if has_ended:
        local.release(search)
        local.completed(longer)
    run = local.submit("eval.yaml", "--after", "longer", "--after", "search.best")
    if not has_ended:
        local.release(search)
    assert last_lines(local.completed(run)) == ["trained with 2", "lr=2 iters=77"]
    assert last_lines(local.finish("eval.yaml", "--after", "longer"), 1) == ["lr=2 iters=77"]
    assert last_lines(local.completed(local.json("rerun", "-s", "lr=5")[0]), 1) == ["lr=5 iters=77"]


def test_a_job_that_still_waits_follows_a_sweep_that_gets_more_trials(site, files):
    site.write(files)
    search = site.submit("search.yaml", "--hold", "--sweep", "lr=4,3")
    run = site.submit("eval.yaml", "--hold", "--after", "search.best")
    last = site.submit("-n", "last", "--after", "eval", "--", "echo $lr")
    site.release(search)
    site.hpckit("rerun", "search", "--resume", "--sweep", "lr=2")
    assert site.show(run)["reason"] == "JobHeldUser"
    assert last_lines(site.release(run)) == ["trained with 2", "lr=2 iters=77"]
    assert last_lines(site.completed(last), 1) == ["2"]


def test_why_says_that_a_missing_file_differs_between_the_trials(local, files):
    local.write(files | {"out/model.txt": "stale"})
    local.finish("search.yaml", "--sweep", "lr=1,2")
    local.ended(local.submit("--after", "search", "--", "python3", "-c", "open('out/model.txt')"))
    assert "search-1.best" in local.json("why")["advice"]


def test_a_var_that_is_set_or_not_swept_is_not_taken_from_the_best_trial(local, files):
    local.write(files)
    local.ended(local.submit("search.yaml", "--sweep", "lr=1,2,-1"))
    run = local.submit("eval.yaml", "--hold", "--after", "search.best")
    assert (run["vars"]["lr"], run["after"]) == ("2", ["search-1.1"])
    run = local.finish("eval.yaml", "--after", "search.best", "-s", "lr=mine")
    assert last_lines(run) == ["trained with 2", "lr=mine iters=77"]
    assert "add: -s iters=10" in local.hpckit("submit", "eval.yaml", "--dry-run", "--after", "search.best").stderr


def test_a_value_from_the_best_trial_stays_text(site):
    text = 'a b\'c $(touch hacked) \\ "ü"'
    sweep = json.dumps({"params": {"TEXT": [text]}})
    site.write({"s.yaml": f"run: echo loss:1\nmetric: {{name: loss, goal: min}}\nsweep: {sweep}"})
    site.submit("s.yaml", "--hold")
    run = site.submit("--after", "s.best", "--", "echo", "${TEXT}")
    site.hpckit("release", "s")
    assert last_lines(site.completed(run), 1) == [text]


@pytest.mark.parametrize("flags", [(), ("--sweep", "iters=1,2")])
def test_with_no_completed_trial_the_job_is_cancelled_with_that_reason(site, files, flags):
    site.write(files)
    site.submit("search.yaml", "--hold", "--sweep", "lr=-1,9")
    run = site.submit("eval.yaml", "--after", "search.best", *flags)
    site.hpckit("release", "search")
    run = site.ended(run)
    assert (run["state"], run["cause"], run["attempts"]) == ("CANCELLED", "no_best_trial", [])
    assert "no trial of search-1 completed with a number" in site.json("why", "eval")["message"]
    assert "no trial of search-1 has completed" in site.refused("submit", "eval.yaml", "--after", "search.best")


def test_a_job_does_not_start_behind_a_sweep_that_was_cancelled_half_way(site, files):
    site.write(files | {"search.yaml": SEARCH.replace("train.py", "train.py; [[ $lr == 1 ]] || sleep 1h")})
    search = site.submit("search.yaml", "--sweep", "lr=1,2,3", "--parallel", "1")
    run = site.submit("eval.yaml", "--after", "search.best")
    site.logged(site.show(search)["trials"][1], "loss")
    site.hpckit("cancel", "search")
    (run,) = site.json("wait", run["id"], code=1)
    assert (run["state"], run["cause"]) == ("CANCELLED", "dependency_failed")
    assert last_lines(site.finish("eval.yaml", "--after", "search.best"))[0] == "trained with 1"


@pytest.mark.parametrize("kind", ["grid", "shared jobs"])
@pytest.mark.parametrize("fails", [False, True])
def test_a_job_after_a_whole_sweep_needs_all_trials_and_gets_only_what_they_agree_on(site, files, kind, fails):
    sweep = SWEEPS[kind].replace("-1, 9, 5, ", "-1, " if fails else "")
    site.write(files | {"search.yaml": SEARCH + sweep, "out/model.txt": "stale"})
    site.submit("search.yaml", "--hold")
    run = site.submit("--after", "search", "--", "ls", "out")
    site.hpckit("release", "search")
    (run,) = site.json("wait", run["id"], code=int(fails))
    if fails:
        assert (run["state"], run["cause"]) == ("CANCELLED", "dependency_failed")
    else:
        assert last_lines(site.ended(run)) == ["iters", "vocab.txt"]
        assert [(entry["params"], entry["value"]) for entry in after_file(run)] == [({"lr": "2"}, 0), ({"lr": "3"}, 1)]


def test_a_job_can_wait_for_one_trial(site, files):
    site.write(files)
    site.submit("search.yaml", "--hold", "--sweep", "lr=3,-1")
    good, bad = (site.submit("eval.yaml", "--after", f"search-1.{number}") for number in (0, 1))
    site.hpckit("release", "search")
    assert last_lines(site.completed(good)) == ["trained with 3", "lr=none iters=77"]
    assert site.ended(bad)["state"] == "CANCELLED"


def test_an_sbatch_script_gets_the_list_of_trials(slurm, files):
    slurm.write(files | {"sum.sh": '#!/bin/bash\ngrep -c COMPLETED "$HPCKIT_AFTER_FILE"\n'})
    slurm.submit("search.yaml", "--hold", "--sweep", "lr=1,2,-1")
    run = slurm.submit("sum.sh", "--after", "search.best")
    slurm.hpckit("release", "search")
    assert last_lines(slurm.completed(run), 1) == ["2"]


def test_a_job_does_not_read_the_old_copy_of_what_an_sbatch_script_rewrites(slurm):
    slurm.write({"model.txt": "stale\n", "train.sh": "#!/bin/bash\necho fresh >model.txt\n"})
    train = slurm.submit("train.sh", "--hold")
    run = slurm.submit("--after", "train", "--", "cat", "model.txt")
    slurm.release(train)
    run = slurm.ended(run)
    assert (run["state"], "model.txt has changed" in run["text"]) == ("FAILED", True)


def test_a_rerun_starts_from_the_same_trial_although_another_is_better_by_now(local, files):
    local.write(files)
    local.submit("search.yaml", "--hold", "--sweep", "lr=4,3")
    first = local.submit("eval.yaml", "--after", "search.best")
    local.hpckit("release", "search")
    assert last_lines(local.completed(first)) == ["trained with 3", "lr=3 iters=77"]
    local.hpckit("rerun", "search", "--resume", "--sweep", "lr=2", "--wait")
    (again,) = local.json("rerun", "eval-1")
    assert last_lines(local.completed(again)) == ["trained with 3", "lr=3 iters=77"]
    assert last_lines(local.finish("eval.yaml", "--after", "search.best")) == ["trained with 2", "lr=2 iters=77"]
    Path(local.json("show", "search-1.1")["workdir"], "out/model.txt").write_text("edited")
    assert "out/model.txt has changed" in local.refused("rerun", "eval-1")
    assert "eval-1, eval-2, eval-3 depend on search-1" in local.refused("rm", "-y", "search-1")


def test_the_metrics_of_the_earlier_run_are_not_the_jobs_own(local):
    local.finish("-n", "train", "--", "mkdir logs; printf 'step,loss\\n1,5\\n2,4\\n' >logs/metrics.csv")
    local.finish("-n", "eval", "--after", "train", "--", "echo step:1 acc:0.5")
    assert "loss" in local.hpckit("metrics", "train").stdout
    assert "loss" not in local.hpckit("metrics", "eval").stdout


def test_the_best_trial_is_trained_longer_as_a_new_run(local, files):
    local.write(files)
    local.ended(local.submit("search.yaml", "--sweep", "lr=1,2,-1"))
    (longer,) = local.json("rerun", "search.best", "--resume", "-s", "iters=500")
    longer = local.completed(longer)
    assert (longer["id"], longer["continues"], longer["vars"]) == (
        "search-2",
        "search-1.1",
        {"lr": "2", "iters": "500"},
    )
    assert last_lines(longer) == ["from 10", "step:500 loss:0.0"]
    assert read(local.json("show", "search-1.best"), "out/iters") == "10"
    assert last_lines(local.completed(local.json("rerun", "search-2")[0])) == last_lines(longer)
    assert "--failed" in local.refused("rerun", "search-1.2", "--resume")


def test_a_finished_grid_runs_only_the_trials_of_its_new_values(local, files):
    local.write(files | {"search.yaml": SEARCH.replace("train.py", f"train.py; echo $lr $iters >>{local.home}/ran")})
    before = local.show(local.finish("search.yaml", "--sweep", "lr=3,1"))["trials"]
    local.hpckit("rerun", "search", "--resume", "--sweep", "iters=10,20", "--wait")
    local.hpckit("rerun", "search", "--resume", "--sweep", "lr=2", "--wait")
    sweep = local.json("show", "search-1")
    ran = (local.home / "ran").read_text().splitlines()
    assert sorted(ran) == [f"{lr} {iters}" for lr in (1, 2, 3) for iters in (10, 20)]
    assert [trial["value"] for trial in sweep["trials"][:2]] == [trial["value"] for trial in before]
    for trial in sweep["trials"]:
        seen = read(trial, "out/model.txt").split()[-1], read(trial, "out/iters")
        assert seen == (trial["params"]["lr"], trial["params"]["iters"])
    assert (sweep["state"], sweep["best"]["params"]["lr"]) == ("COMPLETED", "2")
    assert "no unfinished trials" in local.refused("rerun", "search", "--resume", "--sweep", "lr=1,2")
    assert "no value for seed" in local.refused("rerun", "search", "--resume", "--sweep", "seed=1,2")


def test_waiting_for_the_best_trial_waits_for_its_sweep(local, files):
    local.write(files)
    local.submit("search.yaml", "--sweep", "lr=5,4,2", "--parallel", "1")
    assert local.json("wait", "search.best")[0]["id"] == "search-1.2"


@pytest.mark.parametrize(
    ("after", "said"),
    [
        (["plain.best"], "plain-1 is not a sweep"),
        (["aimless.best"], "has no `goal`"),
        (["search-1.best", "search-2.best"], "both search-1 and search-2 would set lr"),
    ],
)
def test_a_best_trial_that_cannot_be_known_is_refused(local, files, after, said):
    local.write(files)
    local.submit("--hold", "-n", "plain", "--", "true")
    local.submit("--hold", "-n", "aimless", "--sweep", "lr=1,2", "--", "echo $lr")
    for _ in range(2):
        local.submit("search.yaml", "--hold", "--sweep", "lr=1,2")
    assert said in local.refused("submit", "eval.yaml", *(word for name in after for word in ("--after", name)))
