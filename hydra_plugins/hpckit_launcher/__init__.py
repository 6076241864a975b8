"""`hydra/launcher=hpckit`, which makes a multirun one hpckit sweep.

Hydra imports this module in every program that uses it, so hpckit is imported only for a launch. The module is pickled
into the jobs, whose environment need not have hpckit.
"""

import json
import logging
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import field, make_dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, run_job, setup_globals
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf, open_dict

log = logging.getLogger(__name__)

# These are hpckit's own parameters, and then those of Hydra's launcher for submitit.
_PARAMETERS = """
    experiment name partition gpus cpus mem time nodes parallel account qos constraint
    timeout_min cpus_per_task gpus_per_node tasks_per_node mem_gb stderr_to_stdout submitit_folder comment exclude gres
    cpus_per_gpu gpus_per_task mem_per_gpu mem_per_cpu signal_delay_s max_num_timeout array_parallelism setup srun_args
    dependency exclusive mail_type mail_user nodelist python
"""
_FIELDS: list[Any] = [
    ("_target_", str, f"{__name__}.HpckitLauncher"),
    ("wait", bool, True),
    ("additional_parameters", dict[str, Any], field(default_factory=dict)),
    *((name, Any, None) for name in _PARAMETERS.split()),
]
ConfigStore.instance().store("hpckit", make_dataclass("HpckitConf", _FIELDS), group="hydra/launcher", provider="hpckit")


class HpckitLauncher(Launcher):
    def __init__(self, wait: bool = True, experiment: str | None = None, **parameters: Any) -> None:
        self.wait, self.experiment = wait, experiment
        plain: Any = OmegaConf.to_container(OmegaConf.create(parameters), resolve=True)
        self.parameters = {name: value for name, value in plain.items() if value is not None}
        self.parameters.pop("submitit_folder", None)  # The logs are in the run's folder.

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self.hydra_context, self.task_function, self.config = hydra_context, task_function, config

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        from hpckit import HpckitError

        if not self.wait and not self.config.hydra.sweeper._target_.endswith(".BasicSweeper"):
            sys.exit("This sweeper needs the results of its jobs. Remove hydra.launcher.wait=false.")
        try:
            jobs = self._submit(job_overrides, initial_job_idx)
        except HpckitError as error:
            sys.exit(str(error))
        run_id = jobs[0].job_id.rpartition(".")[0] if jobs[1:] else jobs[0].job_id
        log.info(f"The jobs are queued as {run_id}. To see their states and outputs, run: hpckit show {run_id}")
        if not self.wait:
            return [JobReturn(overrides=list(overrides), status=JobStatus.COMPLETED) for overrides in job_overrides]
        return [_result_of(job, overrides) for job, overrides in zip(jobs, job_overrides, strict=True)]

    def _submit(self, job_overrides: Sequence[Sequence[str]], first_number: int) -> list[Any]:
        import cloudpickle
        from submitit.helpers import DelayedSubmission

        from hpckit import Executor

        parameters = {"name": self.config.hydra.job.name, **self.parameters}
        if self.experiment and "name" not in self.parameters:
            del parameters["name"]
        executor = Executor(self.experiment, **parameters)
        folder = Path(self.config.hydra.sweep.dir)
        folder.mkdir(parents=True, exist_ok=True)  # Sweepers write their summary there.
        executor.output_folders.append(Path("multirun") if folder.parts[:1] == ("multirun",) else folder)
        executor.has_task_on_each_node = True
        installed = (package.name for package in metadata.distributions())
        executor.same_packages = sorted({name for name in installed if re.match("hydra[-_]|omegaconf$", name or "")})
        kind = _ResumableTask if self.parameters.get("max_num_timeout") else _Task
        task = kind(self.hydra_context, self.task_function, self.config, Singleton.get_state())
        calls, values = [], []
        for number, overrides in enumerate(job_overrides, first_number):
            own = dict(override.partition("=")[::2] for override in overrides if _is_var(override))
            calls.append(DelayedSubmission(task, number, [word for word in overrides if not _is_var(word)]))
            values.append(own)
        cloudpickle.register_pickle_by_value(sys.modules[__name__])
        return executor.submit_with_arguments(calls, values)


def _is_var(override: str) -> bool:
    """The user's own overrides become the vars of the trials."""
    return bool(re.match(r"(?![+~]*hydra[./])[+~]{0,2}[A-Za-z_][\w./@-]*(=|$)", override, re.ASCII))


def _result_of(job: Any, overrides: Sequence[str]) -> JobReturn:
    if error := job.exception():
        return JobReturn(overrides=list(overrides), status=JobStatus.FAILED, _return_value=error)
    result: JobReturn = job.results()[0]
    return result


def _keep_a_rerun_apart(config: DictConfig) -> None:
    """An output folder outside the run's own has the results of the first run, which a rerun must not overwrite."""
    run_dir, sweep = Path(os.environ["HPCKIT_RUN_DIR"]).resolve(), config.hydra.sweep
    record_file = run_dir / "hpckit-run.json"
    if not record_file.exists():  # A trial has the record of its sweep.
        record_file = run_dir.parents[1] / record_file.name
    record, shared = json.loads(record_file.read_bytes()), Path(str(sweep.dir), str(sweep.subdir)).resolve()
    if not record["rerun_of"] or shared.is_relative_to(run_dir):
        return
    own = run_dir / "multirun" / str(config.hydra.job.num)
    sweep.dir, sweep.subdir = str(own.parent), own.name
    if record.get("continues") and shared.is_dir() and not own.exists():
        own.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=run_dir) as draft:
            copy = shutil.copytree(shared, Path(draft, "copy"), symlinks=True)
            try:
                copy.rename(own)
            except OSError:
                if not own.exists():  # Otherwise another rank was faster.
                    raise


class _Task:
    """Runs in the job. The trial's vars are in `sys.argv`, so that `rerun -s` changes them."""

    def __init__(self, context: HydraContext, function: TaskFunction, config: DictConfig, state: Any) -> None:
        self.context, self.function, self.config, self.state = context, function, config, state

    def __call__(self, number: int, overrides: list[str]) -> JobReturn:
        Singleton.set_state(self.state)
        setup_globals()
        loader: Any = self.context.config_loader
        live, frozen = os.environ["HPCKIT_RUN_PROJECT"], os.environ["HPCKIT_RUN_CODE"]
        for entry in loader.get_search_path().get_path():
            path = Path(entry.path.removeprefix("file://"))
            if path.is_absolute() and path.resolve().is_relative_to(live):
                entry.path = f"file://{Path(frozen, path.resolve().relative_to(live))}"
        self.context.config_loader = loader = type(loader)(loader.get_search_path())
        config = loader.load_sweep_config(self.config, [*overrides, *sys.argv[1:]])
        with open_dict(config.hydra.job):
            config.hydra.job.id, config.hydra.job.num = os.environ["HPCKIT_RUN_ID"], number
        _keep_a_rerun_apart(config)
        result = run_job(self.function, config, "hydra.sweep.dir", "hydra.sweep.subdir", self.context)
        _ = result.return_value  # Hydra has caught the program's exception. This raises it, so that the job fails.
        return result


class _ResumableTask(_Task):
    def checkpoint(self, *arguments: Any) -> Any:
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, *arguments)
