"""The user's own `prepare` command, and whatever else runs in the job's environment before it is queued."""

import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from hpckit import locks
from hpckit.api.drafts import Draft
from hpckit.errors import HpckitError, InputError
from hpckit.files import short_hash, write_atomically
from hpckit.processes import Finished, run_tool
from hpckit.progress import Progress
from hpckit.schedulers.environment import job_environment
from hpckit.script.prepared import FOLDER, Staged, scripts_of_prepare, variables_of_prepare
from hpckit.script.render import render_in_environment
from hpckit.spec.problems import BadValue
from hpckit.spec.secrets import searchable
from hpckit.staging.inputs import find_input


def own_folder(draft: Draft) -> Path:
    """For what holds in this clone alone."""
    folder = draft.source.folder / FOLDER
    if not (folder / ".gitignore").exists():
        folder.mkdir(exist_ok=True)
        write_atomically(folder / ".gitignore", "*\n")
    return folder


def run_in_environment(
    draft: Draft,
    staged: Staged,
    command: str | tuple[str, ...],
    secrets: Mapping[str, str],
    on_line: Callable[[str], None],
) -> Finished:
    """In the live project."""

    def masked(line: str) -> None:
        for name, value in searchable(secrets).items():
            line = line.replace(value, f"${name}")
        on_line(line)

    script = render_in_environment(draft.experiment, draft.source, draft.site, staged, command)
    return run_tool(["bash", "-c", script, "prepare"], job_environment(secrets), masked, draft.source.folder)


def run_prepare(
    draft: Draft,
    staged: Callable[[], Staged],
    commits: list[str],
    secrets: Mapping[str, str],
    force: bool,
    progress: Progress,
) -> None:
    experiment, source = draft.experiment, draft.source
    command = str(experiment.prepare)
    scripts = [short_hash(os.fsdecode(path.read_bytes())) for path in scripts_of_prepare(experiment, source)]
    settings = short_hash(json.dumps([scripts, commits, variables_of_prepare(experiment, source)], sort_keys=True))
    # One stamp for each command, not for each setting: a run with other vars may have overwritten this one's files.
    stamp = own_folder(draft) / f"prepare-{short_hash(command)}"
    with locks.exclusive(stamp.with_suffix(".lock"), lambda: progress.status("waiting for another `prepare`")):
        has_inputs = all(_exists(path, source.folder) for path in experiment.inputs or ())
        if not force and has_inputs and stamp.exists() and stamp.read_text() == settings:
            progress.step("data", "`prepare` has run before")
            return
        stamp.unlink(missing_ok=True)
        progress.step("data", f"running `prepare`: {command.splitlines()[0]}")
        if code := run_in_environment(draft, staged(), command, secrets, progress.output).code:
            where, text = experiment.where("prepare"), f"`prepare` exited with code {code}. Its output is above."
            raise HpckitError(f"{where}: {text}" if where else text)
        write_atomically(stamp, settings)


def check_profiler(draft: Draft, staged: Staged | None, profiler: str, progress: Progress) -> None:
    module, text = {"line": "line_profiler", "memory": "memray"}.get(profiler), draft.experiment.command_text
    if not module or draft.existing or (staged and staged.prefix and not staged.prefix.exists()):
        return
    named = re.search(r"(?<!\S)[\w./-]*python[0-9.]*(?!\S)", text)
    command = (named[0] if named else "python3", "-c", f"import {module}")
    if run_in_environment(draft, staged or Staged(None, {}), command, {}, lambda line: None).code:
        lack = f"--profiler {profiler} needs {module}, which the job's {command[0]} does not have. Add it to the env."
        if not re.search(r"activate|\buv run|pip3? install|PATH=|\bmodule\b", text):  # the job may choose another
            raise InputError(lack)
        progress.warn(f"Unless the job's own lines bring it: {lack}")


def _exists(typed: str, folder: Path) -> bool:
    try:
        return bool(find_input(typed, folder, most_matches=1))
    except BadValue:
        return False
