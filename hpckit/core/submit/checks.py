"""Checking that the files which a request names exist. `--no-check` skips this."""

import os
import re
from pathlib import Path

from hpckit.backends.request import JobRequest
from hpckit.checks import programs, storage
from hpckit.core.submit.freeze import READS_DOTENV
from hpckit.environments.registry import environment_for
from hpckit.runs.batch import ANY, Batch, log_path
from hpckit.slurm.site import makes_log_folders
from hpckit.snapshot.program import Program
from hpckit.snapshot.sync_note import SyncNote
from hpckit.spec.experiment import Experiment
from hpckit.spec.problems import BadValue, Problems
from hpckit.spec.project import Source


def check_files(request: JobRequest, is_frozen: bool, problems: Problems) -> None:
    experiment = request.experiment
    if request.existing:
        _check_existing(request, request.existing.batch, request.existing.text, problems)
        return
    if not (
        is_frozen or experiment.prepare or experiment.build or is_script_made_earlier(request)
    ):  # These may make it.
        with problems.at(experiment.where("run")):
            programs.check_script(experiment, request.source)
    with problems.at(experiment.environment_origin):
        environment_for(experiment).check(request.source.folder, request.site.modules_for(experiment))


def is_script_made_earlier(request: JobRequest) -> bool:
    """Return whether the project lacks the job's script, and a run that the job waits for has it or names it."""
    script = programs.first_script(request.experiment) if request.dependencies else None
    if not script or os.path.exists(request.source.folder / script.name):
        return False
    return any(
        os.path.basename(script.name) in other.experiment.command_text
        or (other.run and os.path.exists(other.run.workdir / script.name))
        for other in request.dependencies
    )


def _check_existing(request: JobRequest, batch: Batch, text: str, problems: Problems) -> None:
    experiment, folder = request.experiment, Path(batch["workdir"])
    if not os.path.isdir(folder):
        problems.add(request.where("chdir"), f"there is no folder {folder}, so Slurm would run the job in /tmp.")
        return
    for option, pattern in zip(("output", "error"), batch["logs"], strict=False):
        log = Path(log_path(pattern, batch, None))
        with problems.at(request.where(option)):
            if ANY in str(log.parent) and not makes_log_folders():
                raise BadValue(
                    "this Slurm makes no folder for a log, and this one's is not known yet. Move %j to the file."
                )
            if os.path.isdir(log):
                raise BadValue(f"{log} is a folder. Name a file in it, such as {pattern.rstrip('/')}/%j.out.")
            if not os.access(log, os.W_OK) and not os.access(parent := storage.nearest_folder(log.parent), os.W_OK):
                cause = f"you cannot write to {parent}"
                if parent != log.parent:
                    cause = (
                        f"there is no folder {parent / log.relative_to(parent).parts[0]} here, and you cannot make it"
                    )
                raise BadValue(f"the job would die without a log, as {cause}. Choose another folder.")
    if re.search(r"(?m)^(source|\.) +(\./)?\.env\s*$", text) and not (folder / ".env").exists():
        problems.add(
            experiment.where("file"),
            f"it reads .env, which is not in {folder}. For an sbatch script, put that file there yourself.",
        )
    elif unsent := _unsent_dotenv(request.source, text):
        problems.add(
            experiment.where("file"),
            f"its program reads .env, which is not sent for an sbatch script. Put that file at {unsent} yourself.",
        )
    if re.match(r"#!.*\b(ba|z|k)?sh\b", text):
        with problems.at(experiment.where("file")):
            programs.check_script(Experiment("", text), Source(folder, folder))


def _unsent_dotenv(source: Source, script: str) -> Path | None:
    """Return the .env that only the laptop has, if the program would silently run without its settings."""
    note = SyncNote.read(source.project)
    files = [source.project / path for path in note.dotenv if os.path.basename(path) == ".env"]
    missing = [file for file in files if not file.exists()]
    if missing and re.search(READS_DOTENV, Program(source, note.files, script, {}).text):
        return missing[0]
    return None
