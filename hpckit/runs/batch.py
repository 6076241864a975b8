"""What a run of an existing sbatch script records, and where such a job's logs are."""

import getpass
import os
import re
from typing import TypedDict

ANY = "\1"  # stands for a part of a log's name that differs between tasks or nodes


class Batch(TypedDict):
    file_name: str
    arguments: list[str]
    flags: dict[str, str]  # hpckit's, as typed
    submit_dir: str
    workdir: str
    job_name: str
    is_array: bool
    logs: list[str]  # sbatch's patterns: the output's, then the errors' if that is apart


def log_path(pattern: str, batch: Batch, job_id: str | None) -> str:
    """The path that Slurm makes of a pattern, as far as it is known."""
    known = {"%": "%", "x": batch["job_name"], "u": getpass.getuser(), "A": job_id, "t": "0", "n": "0", "s": "batch"}
    if not batch["is_array"]:
        known |= {"j": job_id, "J": job_id, "a": "4294967294"}

    def replaced(match: re.Match[str]) -> str:
        value = known.get(match[2])
        return ANY if value is None else value.zfill(int(match[1] or 0) if value.isdecimal() else 0)

    name = (
        pattern.replace("\\", "") if "\\" in pattern else re.sub(r"%([0-9]{0,2})([%AabJjNnrstux])", replaced, pattern)
    )
    return os.path.normpath(os.path.join(batch["workdir"], name))


def find_logs(batch: Batch, job_id: str | None) -> list[str]:
    """Those that exist, in order. A pattern that matches nothing yet is given with a `*`."""
    import glob

    logs = []
    for path in (log_path(pattern, batch, job_id) for pattern in batch["logs"]):
        found = glob.glob("*".join(map(glob.escape, path.split(ANY)))) if ANY in path else []
        logs += sorted(found, key=lambda name: (len(name), name)) or [path.replace(ANY, "*")]
    return list(dict.fromkeys(logs))


def make_log_folders(batch: Batch) -> None:
    """Before 23.02, Slurm takes a job whose log has no folder, and fails it without a word."""
    for pattern in batch["logs"]:
        os.makedirs(os.path.dirname(log_path(pattern, batch, None).partition(ANY)[0]), exist_ok=True)
