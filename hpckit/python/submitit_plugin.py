"""`submitit.AutoExecutor(folder, cluster="hpckit")`.

submitit imports this module in every program that uses it, so the rest of hpckit is imported only on first use.
"""

import inspect
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import DelayedSubmission, JobPaths


class HpckitExecutor(submitit.Executor):
    """AutoExecutor calls this. It passes the calls on to `hpckit.Executor`."""

    def __init__(self, folder: str | Path, experiment: str | Path | None = None, **parameters: Any) -> None:
        from hpckit.python.executor import Executor

        super().__init__(folder)
        self._executor = Executor(experiment)
        self._executor.output_folders.append(JobPaths.get_first_id_independent_folder(self.folder))
        self._executor.has_task_on_each_node = True
        self.parameters = self._executor.parameters
        self._internal_update_parameters(**parameters)

    @classmethod
    def affinity(cls) -> int:
        """A program that names no cluster keeps the one that it had."""
        return -1

    @classmethod
    def _valid_parameters(cls) -> set[str]:
        """A name that Slurm's executor has too would change its meaning in every program, so there is none here."""
        return {"gpus"}

    def _internal_update_parameters(self, **parameters: Any) -> None:
        own = {name: parameters.pop(name) for name in self._valid_parameters() & parameters.keys()}
        self._executor.update_parameters(**{**parameters, **_parameters_for_slurm(), **own})

    def _internal_process_submissions(self, delayed_submissions: list[DelayedSubmission]) -> list[submitit.Job[Any]]:
        folder = self._executor.output_folders[0]
        folder.mkdir(parents=True, exist_ok=True)
        jobs = self._executor._internal_process_submissions(delayed_submissions)
        with open(folder / "hpckit-logs.txt", "a") as index:
            index.writelines(f"{job.job_id} {job.paths.stdout}\n" for job in jobs)
        return jobs


def _parameters_for_slurm() -> dict[str, Any]:
    """AutoExecutor passes `slurm_*` parameters to no other executor, so they are taken from its own call."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), submitit.AutoExecutor):
        frame = frame.f_back
    given = frame.f_locals["kwargs"] if frame else {}
    return {name: value for name, value in given.items() if name.startswith("slurm_")}
