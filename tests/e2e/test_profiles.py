"""`submit --profile`, and `profile`."""

import pstats
from pathlib import Path

import pytest

PROGRAM = """
    import os, signal, sys, time

    def hot():
        end = time.process_time() + 0.3
        while time.process_time() < end:
            sum(range(10_000))

    hot()
    held = bytearray(50 * 2**20)
    print("ready", flush=True)
    exec(sys.argv[1])
"""


def calls_of_hot(run):
    files = sorted(Path(run["dir"], "hpckit-profile").glob("*.prof"))
    return {f.name: sum(n[0] for key, n in pstats.Stats(str(f)).stats.items() if key[2] == "hot") for f in files}


@pytest.mark.parametrize(
    ("end", "code"),
    [("pass", 0), ("sys.exit(7)", 7), ("1 / 0", 1), ("os._exit(5)", 5), ("os.kill(os.getpid(), signal.SIGINT)", 130)],
)
def test_the_profile_is_saved_and_the_exit_code_kept(local, end, code):
    local.write({"train.py": PROGRAM})
    run = local.ended(local.submit("--profile", "--", "python", "train.py", end))
    assert (run["exit_code"], calls_of_hot(run)) == (code, {"rank0.prof": 1})


@pytest.mark.parametrize("handler", ["", "signal.signal(15, lambda *_: sys.exit(3)); "], ids=["default", "own"])
def test_after_a_cancel(site, handler):
    site.write({"train.py": PROGRAM})
    run = site.submit("--profile", "--", "python", "train.py", f"{handler}hot(); print('set'); time.sleep(100)")
    site.logged(run, "set")
    assert site.json("cancel", run["id"])[0]["state"] == "CANCELLED"
    assert calls_of_hot(run) == {"rank0.prof": 2}


def test_at_the_time_limit_and_after_a_kill(local):
    local.write({"train.py": PROGRAM})
    deaf = "signal.signal(15, signal.SIG_IGN); time.sleep(100)"
    runs = [
        local.submit("--profile", "--time", "5s", "--", "python", "train.py", end) for end in ("time.sleep(100)", deaf)
    ]
    for run in map(local.ended, runs):
        assert (run["state"], calls_of_hot(run)) == ("TIMEOUT", {"rank0.prof": 1})


@pytest.mark.parametrize("launcher", ["srun", "torchrun", "deepspeed"])
def test_one_file_for_each_rank(slurm, launcher):
    exp = f"run: python train.py pass\nlauncher: {launcher}\nprocs: 2\nsetup: python train.py pass"
    slurm.write({"train.py": PROGRAM, "exp.yaml": exp})
    run = slurm.finish("--profile")
    assert calls_of_hot(run) == {"rank0.prof": 1, "rank1.prof": 1}
    everything = slurm.json("profile", "--top", "999")["spots"]
    assert not any("torch" in spot["where"] for spot in everything)  # the launcher is left out
    assert [spot["count"] for spot in everything if spot["what"] == "hot"] == [2]


def test_hot_spots_with_hints(local):
    program = """
        import time, torch
        class Slow(torch.utils.data.Dataset):
            __len__ = lambda self: 8
            def __getitem__(self, index):
                time.sleep(seconds / 8)
                return index
        seconds = time.time() - float(__import__("sys").argv[1])
        list(torch.utils.data.DataLoader(Slow(), num_workers=1))
    """
    local.write({"train.py": program, "exp.yaml": "run: python train.py $(date +%s.%N)"})
    local.finish("--profile")
    assert "of the time goes to data loading" in local.hpckit("profile").stdout
    local.finish("--", "true")
    assert "was not profiled" in local.refused("profile")


def test_lines_and_memory(local):
    local.write({"train.py": PROGRAM})
    for profiler, place in (("line", "train.py:6"), ("memory", "train.py:9")):
        run = local.ended(local.submit("--profiler", profiler, "--", "python", "train.py", "sys.exit(7)"))
        assert run["exit_code"] == 7
        assert place in [spot["where"] for spot in local.json("profile")["spots"][:2]]
    assert "held = bytearray(50 * 2**20)" in local.hpckit("profile").stdout
    local.sh("python3 -m venv --without-pip ~/bare")
    local.write({"exp.yaml": "run: python train.py pass\nvenv: ~/bare"})
    assert "needs memray, which the job's python does not have" in local.refused("submit", "--profiler", "memory")


def test_programs_side_by_side_keep_their_profiles(local):
    local.write({"train.py": PROGRAM})
    run = local.finish("--profile", "--", "python train.py pass | python -c 'input()'; python train.py pass")
    assert sum(calls_of_hot(run).values()) == 2


def test_time_in_a_library_is_traced_to_the_projects_function(local):
    local.write({"dqn.py": "import time\ndef act():\n    time.sleep(0.5)\nact()"})
    local.finish("--profile", "--", "python3", "dqn.py")
    assert "dqn.py:2  act" in local.hpckit("profile").stdout.partition("Your own functions")[2]
