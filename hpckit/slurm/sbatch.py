"""Runs sbatch, and works out from its output whether a job was submitted."""

import os
import re
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hpckit.slurm.commands import SlurmError, without_slurm_variables
from hpckit.util import processes
from hpckit.util.patterns import lazy_pattern

TIMEOUT = 180  # seconds; sbatch retries a busy controller for about 120
_SECONDS_AFTER_CTRL_C = 3
_SHELL_FUNCTION = "BASH_FUNC_sbatch%%"

# Some sites' wrappers drop --parsable, so sbatch's usual sentence is accepted too.
_JOB_LINE = lazy_pattern(r"([0-9]+)(?:;(\S+))?|Submitted batch job ([0-9]+)(?: on cluster (\S+))?")
_NEVER_SENT = lazy_pattern(r"connect failure|configuration (source|file)")
_SLURMS_OWN_REFUSAL = lazy_pattern(
    r"allocation failure|invalid partition specified|error: ([A-Za-z]+|Memory specification can not be satisfied)$"
)
_NO_NODES = lazy_pattern(r"configuration is not available|Invalid node|Node count")
_REPLY_LOST = lazy_pattern(
    r"timed out|Zero Bytes|\((send|receive|shutdown) failure\)|Unexpected message|reset by peer", re.I
)


class SubmittedJob(NamedTuple):
    id: str
    cluster: str | None


class Reply(NamedTuple):
    """The result of one call of sbatch. If it has no job and is not `refused`, a job may or may not exist."""

    job: SubmittedJob | None  # set only if the output leaves no doubt
    messages: str  # everything else that was printed
    refused: bool
    unreachable: bool  # whether the request never reached the controller


class SubmitTest(NamedTuple):
    """The result of `sbatch --test-only`, which ignores a partition's time limit and most QOS limits."""

    accepted: bool = False
    refusal: str | None = None  # If Slurm gave no clear answer, neither this nor `accepted` is set.
    site_message: str = ""  # the lines of a refusal that come from the site, and not from Slurm
    partition: str | None = None
    start: int | None = None

    @property
    def found_no_nodes(self) -> bool:
        return "Requested node configuration is not available" in (self.refusal or "")


def sbatch_command(configured: Sequence[str]) -> list[str]:
    """Return the command that runs sbatch. `configured` is the site's own command from the config, if any."""
    if configured:
        return [os.path.expanduser(configured[0]), *configured[1:]]
    # Some sites wrap sbatch in an exported shell function, and the program alone behaves differently.
    return ["bash", "-c", 'sbatch "$@"', "sbatch"] if _SHELL_FUNCTION in os.environ else ["sbatch"]


def drops_variables(configured: Sequence[str]) -> bool:
    """Return whether the text of the site's sbatch wrapper shows that it passes --export=NONE."""
    text = " ".join([*configured, os.environ.get(_SHELL_FUNCTION, "")])
    with suppress(OSError), open(shutil.which(sbatch_command(configured)[0]) or "", "rb") as file:
        if file.read(2) == b"#!":
            text += file.read(100_000).decode(errors="replace")
    return re.search(r"""export[= ]+["']?(NONE|NIL)""", text, re.IGNORECASE) is not None


def read_test_reply(reply: Reply) -> SubmitTest:
    # Since 25.05, an extra word follows the time.
    if match := re.search(r"Job \d+ to start at (\d+)?.*?(?: in partition (\S+))?$", reply.messages, re.MULTILINE):
        is_timestamp = match[1] and len(match[1]) > 8  # A formatted date starts with only four digits.
        return SubmitTest(accepted=True, partition=match[2], start=int(match[1]) if is_timestamp else None)
    if re.search(r"Required node not available|Nodes required for job are|temporarily", reply.messages):
        return SubmitTest(accepted=True)  # A real job would be queued, and wait.
    if not reply.refused or reply.unreachable:
        return SubmitTest()
    site_message = "\n".join(line for line in reply.messages.splitlines() if not _SLURMS_OWN_REFUSAL.search(line))
    return SubmitTest(refusal=reply.messages, site_message=site_message)


def fits_other_nodes(script: Path, excluded: str) -> bool:
    """Return whether the script's job could run without the `excluded` nodes. Only a clear refusal counts as a no."""
    command = [*sbatch_command(()), "--test-only", f"--exclude={excluded}", str(script)]
    try:
        reply = sbatch(command, without_slurm_variables(os.environ), None, threading.Event())
    except SlurmError:
        return True
    return not _NO_NODES.search(reply.messages)


def sbatch(
    command: Sequence[str], environment: Mapping[str, str], folder: str | None, interrupted: threading.Event
) -> Reply:
    """Run `command`, which consists of `sbatch_command`, the options and the script."""
    try:
        # In its own session, sbatch cannot be killed by Ctrl-C between queueing the job and printing the id.
        process = processes.Process(
            command,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
    except OSError as error:
        raise SlurmError(f"{error.filename or command[0]} cannot be used: {error.strerror}.") from None
    deadline = time.monotonic() + TIMEOUT
    while True:
        try:
            out, err = process.communicate(timeout=0.2)
            return read_reply(process.returncode, out.decode(errors="replace"), err.decode(errors="replace"))
        except subprocess.TimeoutExpired:
            if interrupted.is_set():
                deadline = min(deadline, time.monotonic() + _SECONDS_AFTER_CTRL_C)
            if time.monotonic() > deadline:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                return Reply(None, "sbatch gave no answer.", refused=False, unreachable=False)


def read_reply(exit_code: int, out: str, err: str) -> Reply:
    jobs, others = set(), []
    for line in out.splitlines():
        if match := _JOB_LINE.fullmatch(line.strip()):
            jobs.add(SubmittedJob(match[1] or match[3], match[2] or match[4]))
        else:
            others.append(line)
    # A banner may hold a line that is only a number, so two ids, or one from a failed call, prove nothing.
    job = next(iter(jobs)) if len(jobs) == 1 and exit_code == 0 else None
    unreachable = exit_code > 0 and bool(_NEVER_SENT.search(err))
    was_killed = (
        exit_code < 0 or 124 <= exit_code < 192
    )  # A wrapper reports a kill with these codes. 255 is a bad option.
    refused = exit_code != 0 and not was_killed and not _REPLY_LOST.search(out + err)
    return Reply(job, "\n".join([*others, *err.splitlines()]).strip(), refused, unreachable)
