"""Looks at a job's processes on one node, or kills them. The monitor runs this on each node of a job that is silent.

`python _hpckit_stacks.py look|kill RUN_FOLDER` prints one line of JSON. It runs in a Python that may be 3.6.

No debugger is needed, because most clusters forbid ptrace. Each Python of the job has Python's own faulthandler
write its stacks to a file without a name, when it gets a signal. This program reads that file through /proc.
"""

import json
import os
import signal
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

SAMPLES, _PAUSE = 12, 0.25  # seconds between two samples
_FILE_NAME = "hpckit-stacks-{pid}-{rank}-"


def enable() -> None:
    """Each Python of a job calls this when it starts."""
    import faulthandler

    rank = os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or "0"
    path = "/tmp/" + _FILE_NAME.format(pid=os.getpid(), rank=rank) + os.urandom(4).hex()
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        os.unlink(path)
        faulthandler.register(_signal(), descriptor, all_threads=False)  # Reading a running thread may crash.
    except (OSError, AttributeError):  # /tmp may be full, and macOS has no such signal.
        return


def _signal() -> int:
    return signal.SIGRTMIN + 9


def processes_of(run_folder: str) -> "list[int]":
    """Returns the processes that the experiment has started on this node. Only those have HPCKIT_ATTEMPT."""
    marks, found = {os.fsencode(f"HPCKIT_RUN_DIR={run_folder}")}, []
    if "SLURMD_NODENAME" in os.environ:  # One machine may be several of Slurm's nodes.
        marks.add(os.fsencode(f"SLURMD_NODENAME={os.environ['SLURMD_NODENAME']}"))
    for name in os.listdir("/proc") if os.path.isdir("/proc") else ():
        variables = _read(name, "environ").split(b"\0") if name.isdecimal() else []
        if marks.issubset(variables) and any(variable.startswith(b"HPCKIT_ATTEMPT=") for variable in variables):
            found.append(int(name))
    return _with_descendants(found)


def _with_descendants(pids: "list[int]") -> "list[int]":
    """A program that sets its own title overwrites its variables."""
    found = list(pids)
    for pid in found:
        children = (int(word) for word in _read(pid, f"task/{pid}/children").split())
        found.extend(child for child in children if child not in found)
    return found


def usage(pids: "list[int]") -> "tuple[int, float]":
    """Returns the bytes that the processes have read and written, and their CPU seconds."""
    moved, ticks = 0, 0
    for pid in pids:
        moved += sum(int(line.split()[1]) for line in _read(pid, "io").splitlines()[:2])
        ticks += sum(map(int, _status(pid)[11:13]))
    return moved, ticks / os.sysconf("SC_CLK_TCK")


def look(run_folder: str) -> "dict[str, Any]":
    pids = processes_of(run_folder)
    files = {pid: found for pid, found in ((pid, _stack_file(pid)) for pid in pids) if found}
    samples: dict[int, list[str]] = {pid: [] for pid in files}
    began, before = time.monotonic(), usage(pids)
    for _ in range(SAMPLES):
        sizes = {pid: _ask_for_stacks(pid, path) for pid, (path, _) in files.items()}
        time.sleep(_PAUSE)
        for pid, (path, _) in files.items():
            samples[pid].append(_read_from(path, sizes[pid]))
    after, seconds = usage(pids), time.monotonic() - began
    written = sum(len(text) for texts in samples.values() for text in texts)
    return {
        "node": os.environ.get("SLURMD_NODENAME") or os.uname().nodename,
        "bytes_per_second": max(0, after[0] - before[0] - written) / seconds,
        "cpus": (after[1] - before[1]) / seconds,
        "pythons": [
            {"pid": pid, "rank": files[pid][1], "state": b"".join(_status(pid)[:1]).decode(), "samples": samples[pid]}
            for pid in files
        ],
    }


def kill(run_folder: str) -> "dict[str, Any]":
    """The answer says whether a process is left, as one that is stuck in a driver is. srun ends once its tasks have."""
    deadline = time.monotonic() + 10
    while True:
        pids = [pid for pid in processes_of(run_folder) if _status(pid)[:1] != [b"Z"]]
        if not pids or time.monotonic() > deadline:
            return {"node": os.environ.get("SLURMD_NODENAME") or os.uname().nodename, "is_stuck": bool(pids)}
        for pid in pids:
            if _read(pid, "comm") != b"srun\n" or time.monotonic() > deadline - 5:
                _send(pid, signal.SIGKILL)
        time.sleep(0.1)


def _stack_file(pid: int) -> "tuple[str, str] | None":
    """Returns the file and the rank. A forked process, such as a data loader, has only the file of its parent."""
    start = "/tmp/" + _FILE_NAME.format(pid=pid, rank="")[:-1]
    try:
        for name in os.listdir(f"/proc/{pid}/fd")[:200]:
            target = os.readlink(f"/proc/{pid}/fd/{name}")
            if target.startswith(start):
                return f"/proc/{pid}/fd/{name}", target[len(start) :].partition("-")[0]
    except OSError:
        return None
    return None


def _ask_for_stacks(pid: int, path: str) -> int:
    """Returns the file's size before. The signal would kill a program that has removed its handler."""
    try:
        size = os.stat(path).st_size
    except OSError:
        return 0
    caught = [line.split()[1] for line in _read(pid, "status").splitlines() if line.startswith(b"SigCgt")]
    if caught and int(caught[0], 16) >> (_signal() - 1) & 1 and _status(pid)[:1] not in ([b"T"], [b"t"], [b"D"]):
        _send(pid, _signal())
    return size


def _read_from(path: str, offset: int) -> str:
    try:
        with open(path, "rb") as file:
            file.seek(offset)
            return file.read(200_000).decode(errors="replace")
    except OSError:
        return ""


def _send(pid: int, number: int) -> None:
    try:
        os.kill(pid, number)
    except OSError:  # It has ended.
        return


def _status(pid: int) -> "list[bytes]":
    """Returns the fields of /proc/PID/stat from the state on."""
    return _read(pid, "stat").rpartition(b")")[2].split()


def _read(pid: "int | str", name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""


if __name__ == "__main__":
    sys.stdout.write(json.dumps({"look": look, "kill": kill}[sys.argv[1]](sys.argv[2])) + "\n")
