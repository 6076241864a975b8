"""What a run of an existing sbatch script records, and where such a job's logs are."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import TypedDict

from hpckit.runs.events import Task

ANY = "\1"  # stands for a part of a log's name that differs between tasks or nodes


class Batch(TypedDict):
    file_name: str
    arguments: list[str]
    submit_dir: str
    workdir: str
    job_name: str
    is_array: bool
    logs: list[str]  # sbatch's patterns: the output's, then the errors' if that is apart


def log_path(pattern: str, batch: Batch, job_id: str | None, task: Task | None = None) -> str:
    """The path that Slurm makes of a pattern, as far as it is known."""
    import getpass

    known = {"%": "%", "x": batch["job_name"], "u": getpass.getuser(), "A": job_id, "t": "0", "n": "0", "s": "batch"}
    if task:
        known |= {"j": task.job_id, "J": task.job_id, "a": task.number}
    elif not batch["is_array"]:
        known |= {"j": job_id, "J": job_id, "a": "4294967294"}

    def replaced(match: re.Match[str]) -> str:
        value = known.get(match[2])
        return ANY if value is None else value.zfill(int(match[1] or 0) if value.isdecimal() else 0)

    name = (
        pattern.replace("\\", "") if "\\" in pattern else re.sub(r"%([0-9]{0,2})([%AabJjNnrstux])", replaced, pattern)
    )
    return os.path.normpath(os.path.join(batch["workdir"], name))


def find_logs(batch: Batch, job_id: str | None, tasks: Sequence[Task | None]) -> list[str]:
    """In the order of the tasks. What is not known yet is given as `*`."""
    import glob

    logs = []
    for path in (log_path(pattern, batch, job_id, task) for task in tasks or [None] for pattern in batch["logs"]):
        # A node's name can be searched for. A job's id cannot: other jobs' logs would match.
        searchable = ANY in path and job_id and (tasks or not batch["is_array"])
        found = glob.glob("*".join(map(glob.escape, path.split(ANY)))) if searchable else []
        logs.append(max(found, key=os.path.getmtime, default=path.replace(ANY, "*")))
    return list(dict.fromkeys(logs))


def make_log_folders(batch: Batch) -> None:
    """Before 23.02, Slurm takes a job whose log has no folder, and fails it without a word."""
    for pattern in batch["logs"]:
        with suppress(OSError):  # it may exist on the nodes only
            os.makedirs(os.path.dirname(log_path(pattern, batch, None).partition(ANY)[0]), exist_ok=True)
