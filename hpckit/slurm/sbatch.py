"""Calling sbatch, and reading what became of the call."""

import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from hpckit.slurm.commands import SlurmError

TIMEOUT = 180  # seconds; sbatch retries a busy controller for about 120
_PATIENCE_AFTER_CTRL_C = 3

# Some sites' wrappers drop --parsable, so the sentence counts too.
_JOB_LINE = re.compile(r"([0-9]+)(?:;(\S+))?|Submitted batch job ([0-9]+)(?: on cluster (\S+))?")
_NEVER_SENT = re.compile(r"connect failure|configuration (source|file)")
_REPLY_LOST = re.compile(
    r"timed out|Zero Bytes|\((send|receive|shutdown) failure\)|Unexpected message|reset by peer", re.I
)


class Reply(NamedTuple):
    job: tuple[str, str | None] | None  # its id and cluster, if the output leaves no doubt
    messages: str  # all else that was printed
    refused: bool  # sbatch said no, as opposed to leaving it open
    unreachable: bool


def sbatch(arguments: Sequence[str], environment: Mapping[str, str], interrupted: threading.Event) -> Reply:
    try:
        # In a session of its own, Ctrl-C cannot kill it between queueing the job and printing the id.
        process = subprocess.Popen(
            ["sbatch", "--parsable", *arguments],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
    except OSError as error:
        raise SlurmError(f"sbatch cannot be run: {error.strerror}.") from None
    deadline = time.monotonic() + TIMEOUT
    while True:
        try:
            out, err = process.communicate(timeout=0.2)
            return read_reply(process.returncode, out.decode(errors="replace"), err.decode(errors="replace"))
        except subprocess.TimeoutExpired:
            if interrupted.is_set():
                deadline = min(deadline, time.monotonic() + _PATIENCE_AFTER_CTRL_C)
            if time.monotonic() > deadline:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                return Reply(None, "sbatch gave no answer.", refused=False, unreachable=False)


def read_reply(exit_code: int, out: str, err: str) -> Reply:
    jobs, others = set(), []
    for line in out.splitlines():
        if match := _JOB_LINE.fullmatch(line.strip()):
            jobs.add((match[1] or match[3], match[2] or match[4]))
        else:
            others.append(line)
    # A banner may hold a line that is only a number, so two ids, or one from a failed call, prove nothing.
    job = next(iter(jobs)) if len(jobs) == 1 and exit_code == 0 else None
    unreachable = exit_code > 0 and bool(_NEVER_SENT.search(err))
    refused = 0 < exit_code < 124 and not _REPLY_LOST.search(out + err)  # from 124 up, a wrapper saw it killed
    return Reply(job, "\n".join([*others, *err.splitlines()]).strip(), refused, unreachable)
