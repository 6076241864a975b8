"""What the run of an sbatch script records, and where its job writes its logs."""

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
    logs: list[str]  # sbatch's pattern for the output, and then the one for the errors if it is separate


def count_tasks(array: str) -> int:
    """Return the number of tasks that sbatch makes of its --array."""
    tasks: set[int] = set()
    for first, last, step in re.findall(r"([0-9]+)(?:-([0-9]+)(?::([0-9]+))?)?", array.partition("%")[0]):
        tasks.update(range(int(first), int(last or first) + 1, int(step or 1) or 1))
    return len(tasks)


def log_path(pattern: str, batch: Batch, job_id: str | None, task: Task | None = None) -> str:
    """Return the path that Slurm makes of a pattern, with ANY for each part that is not known."""
    import getpass

    known = {"%": "%", "x": batch["job_name"], "u": getpass.getuser(), "A": job_id, "t": "0", "n": "0", "s": "batch"}
    if task:
        known |= {"j": task.job_id, "J": task.job_id, "a": task.number}
    elif not batch["is_array"]:
        known |= {"j": job_id, "J": job_id, "a": "4294967294"}

    def replaced(match: re.Match[str]) -> str:
        value = known.get(match[2])
        if value is None:
            return ANY
        return value.zfill(int(match[1] or 0)) if value.isdecimal() else value

    if "\\" in pattern:  # a backslash turns all replacements off
        name = pattern.replace("\\", "")
    else:
        name = re.sub(r"%([0-9]{0,2})([%AabJjNnrstux])", replaced, pattern)
    return os.path.normpath(os.path.join(batch["workdir"], name))


def find_logs(batch: Batch, job_id: str | None, tasks: Sequence[Task | None]) -> list[str]:
    """Return the logs in the order of the tasks. A part of a name that is not known yet is shown as `*`."""
    import glob

    logs = []
    for path in (log_path(pattern, batch, job_id, task) for task in tasks or [None] for pattern in batch["logs"]):
        # A node's name can be searched for. A job's id cannot: other jobs' logs would match.
        searchable = ANY in path and job_id and (tasks or not batch["is_array"])
        found = glob.glob("*".join(map(glob.escape, path.split(ANY)))) if searchable else []
        logs.append(max(found, key=os.path.getmtime, default=path.replace(ANY, "*")))
    return list(dict.fromkeys(logs))


def make_log_folders(batch: Batch) -> None:
    """Before version 23.02, Slurm accepts a job whose log has no folder, and then fails it without a message."""
    for pattern in batch["logs"]:
        with suppress(OSError):  # it may exist on the nodes only
            os.makedirs(os.path.dirname(log_path(pattern, batch, None).partition(ANY)[0]), exist_ok=True)
