"""Runs one call that `hpckit.Executor` has pickled, in the job's own Python, which has submitit and no hpckit."""

import json
import os
import pickle
import signal
import sys
import traceback
import zipfile
from functools import partialmethod
from typing import Any

import cloudpickle
from submitit.helpers import TorchDistributedEnvironment
from submitit.slurm.slurm import SlurmJobEnvironment


def save(value: Any, path: str) -> None:
    with open(f"{path}.tmp", "wb") as file:
        cloudpickle.dump(value, file, pickle.HIGHEST_PROTOCOL)
    os.replace(f"{path}.tmp", path)


def load(folder: str, index: str | None) -> Any:
    """Returns the call from its last checkpoint, or as it was submitted if there is none."""
    archive = os.path.join(folder, "hpckit-calls.zip")
    if not os.path.exists(archive):  # A trial finds it in its sweep's folder.
        archive = os.path.join(folder, "..", "..", "hpckit-calls.zip")
    with zipfile.ZipFile(archive) as calls:
        sys.path[:1] = [os.path.normpath(os.path.join(folder, "work", path)) for path in json.loads(calls.read("path"))]
        checkpoint = os.path.join(folder, "hpckit-call.pkl")
        if os.path.exists(checkpoint):
            with open(checkpoint, "rb") as file:
                return pickle.load(file)
        return pickle.loads(calls.read(index or "0"))


def patch_job_environment() -> None:
    """Makes submitit's JobEnvironment describe this call and rank, and not the Slurm job, which calls may share."""
    run_id = os.environ["HPCKIT_RUN_ID"]
    os.environ.update(SUBMITIT_EXECUTOR="slurm", SUBMITIT_FOLDER=os.environ["HPCKIT_RUN_DIR"])
    variables = {"array_job_id": "HPCKIT_RUN_SWEEP", "array_task_id": "HPCKIT_RUN_CALL"}
    if "HPCKIT_RUN_CALL" in os.environ:
        os.environ["HPCKIT_RUN_SWEEP"] = run_id.rpartition(".")[0]
    if "HPCKIT_RANK_NODES" in os.environ:  # A launcher has started this process.
        variables |= {"global_rank": "RANK", "local_rank": "LOCAL_RANK", "num_tasks": "WORLD_SIZE"}
    SlurmJobEnvironment._env.update(variables)
    SlurmJobEnvironment.job_id = property(lambda _: run_id)  # type: ignore[assignment,method-assign]
    # hpckit's launcher has set RANK and its kin already, and submitit would refuse to set them again.
    TorchDistributedEnvironment.export = partialmethod(TorchDistributedEnvironment.export, overwrite=True)  # type: ignore[assignment,method-assign]


def main() -> None:
    folder, rank = os.environ["HPCKIT_RUN_DIR"], int(os.environ.get("RANK") or 0)
    result = os.path.join(folder, f"hpckit-result-{rank}.pkl")
    if os.path.exists(result):
        os.remove(result)
    try:
        call = load(folder, os.environ.get("HPCKIT_RUN_CALL"))

        def checkpoint(number: int, frame: Any) -> None:
            if rank == 0:
                next_call = call._checkpoint_function()
                if next_call is None:
                    raise RuntimeError("The job is about to end, and checkpoint() returned no call to continue with.")
                save(next_call, os.path.join(folder, "hpckit-call.pkl"))
            sys.exit(75)

        if hasattr(call.function, "checkpoint") or hasattr(call.function, "__submitit_checkpoint__"):
            signal.signal(signal.SIGUSR2, checkpoint)
        else:
            signal.signal(signal.SIGUSR2, lambda *_: None)
        outcome = ("success", call.result())
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        save(outcome, result)
    except Exception:
        save(("error", traceback.format_exc()), result)
        raise
    finally:
        if os.path.exists(result):
            open(os.environ["HPCKIT_DONE_FILE"], "w").close()


if __name__ in ("__main__", "__mp_main__"):  # The second is the name in a process that multiprocessing spawns.
    patch_job_environment()
if __name__ == "__main__":
    main()
