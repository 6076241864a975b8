"""A submitit job that is one of hpckit's runs or trials."""

import re
import time
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import cloudpickle
import submitit
from submitit.core.utils import DelayedSubmission, JobPaths

from hpckit.core import cancel, wait
from hpckit.core.status import reconcile
from hpckit.runs.kinds import LOG_NAME, TRIALS_NAME
from hpckit.runs.run import CALLS_NAME, STOP_NAME, Run
from hpckit.runs.status import Status
from hpckit.runs.store import Store
from hpckit.runs.trials import Trial, Trials
from hpckit.util.caller import LOCAL_CALLER
from hpckit.util.progress import Lines

R = TypeVar("R")


class _Paths(JobPaths):
    @property
    def folder(self) -> Path:
        return self._folder

    @property
    def result_pickle(self) -> Path:
        return self.folder / f"hpckit-result-{self.task_id}.pkl"

    @property
    def stdout(self) -> Path:
        return self.folder / LOG_NAME

    stderr = stdout


class _Watched:
    """A run or a sweep, whose backend is asked less and less often, however many of its jobs are polled."""

    def __init__(self, folder: Path) -> None:
        self.run, self._since, self._asked = Run.load(folder, LOCAL_CALLER), time.monotonic(), float("-inf")
        self.store = Store(self.run.storage, LOCAL_CALLER)

    def look(self, number: int | None, force: bool) -> tuple[Run, Status]:
        now = time.monotonic()
        if force or now - self._asked > min(1 + (now - self._since) / 10, wait.LONGEST_POLL):
            self._status, self._asked = reconcile(self.store, [self.run], Lines())[self.run.id], now
            self._trials = Trials(self.run, self._status) if self.run.is_sweep else None
        if number is None or not self._trials:
            return self.run, self._status
        trial = Trial(self._trials, number)
        return trial, trial.status


_watched: dict[Path, _Watched] = {}


class Job(submitit.Job[R]):
    """Its `job_id` is the id of an hpckit run or trial."""

    _results_timeout_s = 5

    def __init__(self, folder: Path | str, job_id: str, tasks: Sequence[int] = (0,)) -> None:
        super().__init__(folder, job_id, tasks)
        self._paths = _Paths(folder, job_id, self.task_id)

    def _register_in_watcher(self) -> None:
        """Do nothing, because submitit's watcher would call sacct."""

    def _look(self, force: bool = False) -> tuple[Run, Status]:
        folder = self.paths.folder
        top, number = folder, None
        if folder.parent.name == TRIALS_NAME:
            top, number = folder.parent.parent, int(folder.name)
        if top not in _watched:
            _watched[top] = _Watched(top)
        return _watched[top].look(number, force)

    @property
    def state(self) -> str:
        return self._look()[1].state

    def get_info(self, mode: str = "force") -> dict[str, str]:
        run, status = self._look(force=mode == "force")
        return {"JobID": run.job_id or "", "State": status.state, "NodeList": status.nodes or ""}

    def done(self, force_check: bool = False) -> bool:
        has_results = all(job.paths.result_pickle.exists() for job in self._sub_jobs or [self])
        return has_results or self._look(force_check)[1].finished

    def submission(self) -> DelayedSubmission:
        run, _ = self._look()
        with zipfile.ZipFile((run.sweep or run).dir / CALLS_NAME) as calls:
            call: DelayedSubmission = cloudpickle.loads(calls.read(run.experiment.vars.get("HPCKIT_RUN_CALL", "0")))
        return call

    def _get_logs_string(self, name: str) -> str | None:
        """The tasks share one log, in which each line has its rank in front."""
        if not self.paths.stdout.exists():
            return None
        text = self.paths.stdout.read_text(errors="replace")
        if not re.search(r"(?m)^\[rank[0-9]+\]:", text) or not self._look()[0].experiment.launcher:
            return text
        return "".join(re.findall(rf"(?m)^\[rank{self.task_id}\]:(.*\n)", text))

    def _interrupt(self, timeout: bool = False) -> None:
        """Send the warning. submitit's examples call this to try a checkpoint."""
        (self.paths.folder / STOP_NAME).touch()

    def cancel(self, check: bool = True) -> None:
        run, _ = self._look()
        cancel.cancel(Store(run.storage, LOCAL_CALLER), [run], Lines())
        self._look(force=True)

    def __del__(self) -> None:
        if self._cancel_at_deletion and not self.done():
            self.cancel()
