"""The kinds of run. Each knows its scripts, its folders and its logs."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from hpckit.runs.batch import Batch, find_logs
from hpckit.runs.events import EVENTS_NAME, Events
from hpckit.runs.record import Layout, Record, Session
from hpckit.spec.experiment import Experiment
from hpckit.spec.project import TREE_NAME, Source
from hpckit.spec.site import Site

if TYPE_CHECKING:  # only a submit renders scripts
    from hpckit.script.render import RunPaths


SCRIPT_NAME = "hpckit-job.sh"
TRIAL_SCRIPT_NAME = "hpckit-trial.sh"
OWN_SCRIPT_NAME = "hpckit-script"
LOG_NAME = "hpckit-job.log"
TRIALS_NAME = "trials"
STEPS_NAME = "steps"  # In the results of a pipeline, this folder has those of each step.


class Kind:
    """In each method, `folder` is the run's folder."""

    def scripts(self, experiment: Experiment, source: Source, site: Site, paths: "RunPaths") -> dict[str, str]:
        """Render the run's scripts, by their names in its folder."""
        raise NotImplementedError

    def start_dir(self, folder: Path) -> Path:
        """Return the folder in which the scheduler starts the job."""
        return folder

    def workdir(self, folder: Path, source: Source) -> Path:
        """Return the folder in which the program works."""
        return folder / TREE_NAME / source.subfolder

    def slurm_logs(self, folder: Path, job_id: str | None) -> list[Path]:
        """Return the logs that Slurm writes for the job."""
        return [folder / LOG_NAME]

    def store_in(self, record: Record) -> None:
        """Set the field of the record from which `kind_of` reads this kind."""


class Single(Kind):
    """One job, in its own copy of the frozen code. A sweep's trial has this kind too."""

    def scripts(self, experiment: Experiment, source: Source, site: Site, paths: "RunPaths") -> dict[str, str]:
        from hpckit.script.render import render_submitted

        return {SCRIPT_NAME: render_submitted(experiment, source, site, paths)}


class Sweep(Kind):
    """Jobs that work through trials."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def scripts(self, experiment: Experiment, source: Source, site: Site, paths: "RunPaths") -> dict[str, str]:
        from hpckit.script.render import render_trial, render_worker

        return {
            SCRIPT_NAME: render_worker(Experiment.from_json(self.layout["job"]), site, paths),
            TRIAL_SCRIPT_NAME: render_trial(experiment, source, site, paths, self.layout["slots"]),
        }

    def workdir(self, folder: Path, source: Source) -> Path:
        return folder / TRIALS_NAME

    def store_in(self, record: Record) -> None:
        record["layout"] = self.layout


class SbatchScript(Kind):
    """The user's own script, which runs in the live project. Only `batch` is stored: a submit reads the rest."""

    def __init__(
        self,
        batch: Batch,
        text: str = "",
        header: Sequence[str] = (),
        components: Sequence[Mapping[str, str | bool]] = (),
        command_line: Mapping[str, str | bool] | None = None,
    ) -> None:
        self.batch, self.text, self.header = batch, text, list(header)
        self.components = components  # its sbatch options, with the flags applied
        self.command_line = command_line or {}  # the options that the flags add

    def scripts(self, experiment: Experiment, source: Source, site: Site, paths: "RunPaths") -> dict[str, str]:
        from hpckit.script.render import render_wrapper

        # The kernel reads a `#!` line as a program and at most one argument.
        interpreter = self.text.partition("\n")[0][2:].strip().split(maxsplit=1)
        command = [*interpreter, str(paths.dir / OWN_SCRIPT_NAME), *self.batch["arguments"]]
        asks_for_its_path = re.search(r"(?i)scontrol.*\bcommand\b|squeue.*(%[-.0-9]*o|command)", self.text, re.DOTALL)
        own_path = source.file if asks_for_its_path else None
        return {SCRIPT_NAME: render_wrapper(self.batch, self.header, command, paths, own_path)}

    def start_dir(self, folder: Path) -> Path:
        return Path(self.batch["workdir"])

    def workdir(self, folder: Path, source: Source) -> Path:
        return self.start_dir(folder)

    def slurm_logs(self, folder: Path, job_id: str | None) -> list[Path]:
        """The script chooses its own logs, and may have several. Those of a failed task come first."""
        tasks = Events(folder / EVENTS_NAME, is_own_script=True).tasks if self.batch["is_array"] else []
        return [Path(path) for path in find_logs(self.batch, job_id, tasks)]

    def store_in(self, record: Record) -> None:
        record["batch"] = self.batch


class DebugSession(Kind):
    """A job that holds resources for a shell in the live project."""

    def __init__(self, idle: int) -> None:
        self.idle = idle  # seconds without use after which it ends, or 0 for never

    def scripts(self, experiment: Experiment, source: Source, site: Site, paths: "RunPaths") -> dict[str, str]:
        from hpckit.script.render import render_session

        return {SCRIPT_NAME: render_session(experiment, source, site, paths, self.idle)}

    def workdir(self, folder: Path, source: Source) -> Path:
        return source.folder

    def store_in(self, record: Record) -> None:
        record["session"] = Session(idle=self.idle)


class Pipeline(Kind):
    """Steps, each of which is a run with a folder of its own. The pipeline itself has no job."""

    def workdir(self, folder: Path, source: Source) -> Path:
        return folder


def kind_of(record: Record) -> Kind:
    """Records of early releases lack these fields."""
    if layout := record.get("layout"):
        return Sweep(layout)
    if batch := record.get("batch"):
        return SbatchScript(batch)
    if session := record.get("session"):
        return DebugSession(session["idle"])
    if record.get("steps"):
        return Pipeline()
    return Single()
