"""Finds out whether a job that prints nothing is still working, and describes its ranks if it is not.

Jobs import this file as _hpckit_silence, in a Python that may be 3.6 and has no hpckit.
"""

import json
import os
import re
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from hpckit.standalone import stacks
else:
    import _hpckit_stacks as stacks

_MOST_LISTED = 5000  # files of the run
_WORKING_BYTES_PER_SECOND = 200_000  # Loggers and system monitors read and write far less.
_WORKING_CALLS = 3  # A loop that only waits is found in fewer different chains of calls.
_LOG_FILE = re.compile(r"hpckit-.*|wandb|\.git|__pycache__")
_RECORD_FILE = re.compile(r".*\.(log|out|err|txt|csv|jsonl?|db|sqlite.*)|events\.out\.tfevents.*")
_CHECKPOINT = re.compile(
    r"(?i).*(\.(pt|pth|ckpt|safetensors|bin|pkl|pickle|npz|h5|keras|msgpack|distcp)|(checkpoint|ckpt)[^/]*(/.*)?)"
)
_LAUNCHER = re.compile(r"torch/distributed/(run|launch)\.py|deepspeed/launcher/|accelerate/commands/")
_AT_EXIT = re.compile(r'(threading|multiprocessing/util)\.py", line \S+ in (_shutdown|_exit_function)$')
_STATES = {"T": "is stopped", "t": "is stopped", "D": "is stuck in the kernel, as on a disk or a driver"}


class Activity:
    """What the job had written and read when it fell silent."""

    def __init__(self, run_folder: str) -> None:
        self.run_folder, self.time = run_folder, time.monotonic()
        self.files = files_of(run_folder)
        self.bytes = stacks.usage(stacks.processes_of(run_folder))[0]

    def has_gone_on(self, counts_records: bool) -> bool:
        """A save makes files grow. So do a logger's own lines, which count only if the log shows no progress at all."""
        later = Activity(self.run_folder)
        if (later.bytes - self.bytes) / (later.time - self.time) > _WORKING_BYTES_PER_SECOND:
            return True
        for path, status in later.files.items():
            before, name = self.files.get(path), os.path.basename(path)
            has_grown = not before or status.st_size > before.st_size
            if has_grown and (counts_records or not _RECORD_FILE.fullmatch(name)):
                return True
            if before and status.st_mtime != before.st_mtime and _CHECKPOINT.fullmatch(name):
                return True
        return False


def files_of(run_folder: str) -> "dict[str, os.stat_result]":
    """Returns the files in a run's folder. The folders that have changed last are listed first."""
    found: dict[str, os.stat_result] = {}
    waiting = [(0.0, run_folder)]
    while waiting and len(found) < _MOST_LISTED:
        waiting.sort()
        try:
            for entry in os.scandir(waiting.pop()[1]):
                if len(found) < _MOST_LISTED and not _LOG_FILE.fullmatch(entry.name) and not entry.is_symlink():
                    if entry.is_dir():
                        waiting.append((entry.stat().st_mtime, entry.path))
                    else:
                        found[entry.path] = entry.stat()
        except OSError:
            continue
    return found


def has_checkpoint(run_folder: str, since: float) -> bool:
    files = files_of(run_folder).items()
    written = (path[len(run_folder) :] for path, status in files if status.st_mtime >= since and status.st_size)
    return any(_CHECKPOINT.fullmatch(path) and not path.endswith((".py", ".sh", ".yaml")) for path in written)


def on_each_node(action: str, run_folder: str) -> "list[dict[str, Any]]":
    """Returns the answers of `stacks.py`. A node that does not answer is left out."""
    import subprocess

    command = [sys.executable, "-IS", stacks.__file__, action, run_folder]
    nodes = int(os.environ.get("SLURM_JOB_NUM_NODES", "1"))
    commands = [command]
    if nodes > 1:
        options = "--overlap --export=ALL --kill-on-bad-exit=0 --wait=0 --mpi=none --ntasks-per-node=1 --mem=0"
        places = [f"--nodes={nodes - 1}", f"--ntasks={nodes - 1}", f"--exclude={os.environ['SLURMD_NODENAME']}"]
        commands.append(["srun", "--job-name=hpckit-stacks", *options.split(), *places, *command])
    environment = {name: text for name, text in os.environ.items() if not re.match("SLURM_(NTASKS|NPROCS|GPUS)", name)}
    streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    lines: list[bytes] = []
    for process in [subprocess.Popen(argv, env=environment, **streams) for argv in commands]:
        try:
            lines += process.communicate(timeout=20)[0].splitlines()
        except subprocess.TimeoutExpired:
            process.terminate()
            lines += process.communicate()[0].splitlines()
    return [json.loads(line) for line in lines if line.startswith(b"{") and line.endswith(b"}")]


class Ranks:
    """What `look` has found on all nodes."""

    def __init__(self, nodes: "list[dict[str, Any]]") -> None:
        self.nodes = nodes
        pythons = [dict(python, node=node["node"]) for node in nodes for python in node["pythons"]]
        self.pythons = [python for python in pythons if not _LAUNCHER.search("".join(python["samples"][:1]))]
        self.pythons.sort(key=lambda python: (len(python["rank"]), python["rank"], python["pid"]))

    @property
    def move_data(self) -> bool:
        return any(node["bytes_per_second"] > _WORKING_BYTES_PER_SECOND for node in self.nodes)

    @property
    def use_cpus(self) -> bool:
        return any(node["cpus"] > 0.2 for node in self.nodes)

    @property
    def run_code(self) -> bool:
        """Whether some rank keeps calling other functions, as it does in an evaluation."""
        for python in self.pythons:
            calls = {re.sub(r", line [0-9]+", "", _calls(text)) for text in python["samples"] if text}
            if len(calls) >= _WORKING_CALLS:
                return True
        return False

    @property
    def exiting(self) -> "list[dict[str, Any]]":
        """The Pythons whose main code has ended, perhaps with an error, and that only wait for a thread or a child."""
        return [python for python in self.pythons if _AT_EXIT.search(_last_stack(python))]

    @property
    def count(self) -> int:
        return len({python["rank"] for python in self.pythons})

    def summary(self) -> str:
        """Returns a sentence about the ranks that differ from most, because the others are waiting for those."""
        for python in self.pythons:
            if python["state"] in _STATES:
                return f"Rank {python['rank']} on {python['node']} {_STATES[python['state']]}."
        for python in self.exiting:
            return (
                f"Rank {python['rank']} on {python['node']} has left its main code, but a thread keeps it from exiting."
            )
        by_stack: dict[str, list[dict[str, Any]]] = {}
        for python in {python["rank"]: python for python in reversed(self.pythons)}.values():
            by_stack.setdefault(_last_stack(python), []).insert(0, python)
        by_stack.pop("", None)
        if not by_stack:
            return ""
        if len(by_stack) == 1:
            subject = "Every rank is" if self.count > 1 else "It is"
            return f"{subject} in {_place(next(iter(by_stack)))}."
        # If no group is smaller, the one that is not inside torch.distributed is what the others wait for.
        stack, group = min(by_stack.items(), key=lambda item: (len(item[1]), "torch/distributed" in item[0]))
        others = max((other for other in by_stack if other != stack), key=lambda other: len(by_stack[other]))
        who = f"Rank {group[0]['rank']} on {group[0]['node']}"
        if group[1:]:
            who += f" differs, with {len(group) - 1} more"
        else:
            who += " differs"
        return f"{who}: it is in {_place(stack)}, and rank {by_stack[others][0]['rank']} is in {_place(others)}."

    def report(self) -> str:
        parts = [self.summary()]
        for python in self.pythons:
            stack = next(filter(None, reversed(python["samples"])), "It has not answered.\n")
            parts.append(f"==== Rank {python['rank']} on {python['node']}, process {python['pid']}\n{stack}")
        return "\n\n".join(parts)


def _calls(sample: str) -> str:
    """faulthandler writes a heading, and then the innermost call first."""
    return sample.strip().rpartition("(most recent call first):\n")[2]


def _last_stack(python: "dict[str, Any]") -> str:
    return _calls(next(filter(None, reversed(python["samples"])), ""))


def _place(stack: str) -> str:
    """Names the innermost call, and the user's own line that it comes from."""
    calls = re.findall(r'File "(.*)", line (\S+) in (.*)', stack)
    own = next((call for call in calls if not re.search(r"/lib/python|-packages/|^<frozen", call[0])), None)
    places = [
        f"{name} ({os.path.basename(file)}:{line})"
        for file, line, name in dict.fromkeys(filter(None, [*calls[:1], own]))
    ]
    return " from ".join(places) or "compiled code"
