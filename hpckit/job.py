"""Optional helpers for a program inside a job. They wrap the `HPCKIT_*` variables, and work outside a job too.

    from hpckit import job

    for step in range(first_step, steps):
        job.report(step, loss=train_one_step())
        if job.should_stop():
            save(job.run_dir() / "checkpoint.pt")
            break
    else:
        job.done()

Under `hpckit submit` this module can be imported even if the job's environment has no hpckit.
"""

# This runs in the user's Python, which may be 3.6, and uses nothing but the standard library.
import json
import os
import sys
from pathlib import Path
from typing import Any

__all__ = ["done", "report", "run_dir", "should_stop"]


def run_dir() -> Path:
    """The folder for outputs and checkpoints, which is the same after a restart. Outside a job, the current one."""
    return Path(os.environ.get("HPCKIT_RUN_DIR") or os.getcwd())


def should_stop() -> bool:
    """Whether to save and exit now.

    Once torch.distributed is initialised, all ranks get the same answer, so all must ask at the same point.
    """
    stop = os.path.exists(os.environ.get("HPCKIT_STOP_FILE", ""))
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        return stop
    # Such as `cpu:gloo,cuda:nccl`. get_backend() says `undefined` where torch chose, and is all that torch 1 has.
    backend = str(getattr(distributed, "get_backend_config", distributed.get_backend)())
    device = "cpu" if "cpu:" in backend else "cuda" if "nccl" in backend else "xpu" if "xccl" in backend else "cpu"
    votes = sys.modules["torch"].tensor([int(stop)], device=device)
    distributed.all_reduce(votes)
    return bool(votes.item())


def done() -> None:
    """Say that the work is finished, so that the job is not restarted even if it has been warned."""
    if os.environ.get("HPCKIT_DONE_FILE"):
        Path(os.environ["HPCKIT_DONE_FILE"]).touch()


def report(step: int, **metrics: Any) -> None:
    """Print numbers, or tensors that hold one, to the log as a line of JSON."""
    values = {name: value if type(value) is int else float(_detached(value)) for name, value in metrics.items()}
    sys.stdout.write(json.dumps({"step": int(step), **values}) + "\n")
    sys.stdout.flush()


def _detached(value: Any) -> Any:
    return value.detach() if hasattr(value, "detach") else value
