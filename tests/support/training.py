"""A stand-in for a training program, and a way to preempt it."""

import fcntl
from contextlib import contextmanager

from support.site import CLUSTER, until

# Waits for the stop file in each attempt before the last, saves, and exits with the code that it is given.
PAUSES = """
    import os, pathlib, sys, time
    saves = pathlib.Path(f"saves{os.environ.get('RANK', '')}")
    count = int(saves.read_text()) if saves.exists() else 0
    print("working from", count)
    if count < int(sys.argv[1]):
        while not os.path.exists(os.environ["HPCKIT_STOP_FILE"]):
            time.sleep(0.1)
        saves.write_text(str(count + 1))
        print("saved")
        sys.exit(int(sys.argv[2]))
    print("finished")
"""
# So much of a node that a second such job must preempt the first, while other tests' jobs still fit beside it.
MOST_OF_A_NODE = "150G"


@contextmanager
def preemptible(site):
    """Gives a function that preempts a run on `scavenge` which has MOST_OF_A_NODE. One test at a time may have one."""

    def preempt(run):
        node = site.job_field(run, "BatchHost")
        rival = site.sbatch("-p", "a800", "-w", node, f"--mem={MOST_OF_A_NODE}", "-o", "/dev/null", "--wrap=true")
        until(lambda: site.job_field(rival, "State") == "COMPLETED", "the job that preempts")

    with open(CLUSTER / "run" / "preempt.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield preempt
