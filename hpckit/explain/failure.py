"""Finds the error that ended a job, in the last part of its log."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from hpckit.explain.causes import Cause
from hpckit.util.escapes import without_escapes

# `srun --label` and torch put the rank in front of each line.
_RANK_PREFIX = re.compile(r"(?: *([0-9]+): )?(?:\[(?:rank|default)([0-9]+)\]: ?)*")
_ROOT_CAUSE = re.compile(r"Root Cause \(first observed failure\).{0,1000}?rank\s*: ([0-9]+)", re.DOTALL)
_FAILED_RANK = re.compile(r"hpckit: rank ([0-9]+) exited with code")
_NCCL_TIMEOUT = re.compile(r"Watchdog caught collective operation timeout|NCCL.*[Tt]ime(d )?out|[Tt]imeout.*NCCL")
# The launcher and the remaining ranks report these errors after another rank has died.
_SECONDARY_ERROR = re.compile(
    r"ChildFailedError|SignalException|CalledProcessError.*(torchrun|torch\.distributed|deepspeed|accelerate|python)"
    r"|DistBackendError|DistNetworkError|NCCL (error|communicator)|gloo.*(Connection (closed|reset)|Timed out)"
)
_NOT_AS_SUBMITTED = re.compile(
    r"hpckit: ((?:the job did not start|the program was stopped|the result cannot be trusted), .*)"
)
# A pattern may capture the name of the thing that is missing.
_SIGNATURES = (
    (
        Cause.CUDA_OUT_OF_MEMORY,
        r"(?:CUDA|HIP)(?: error:)? out of memory|CUBLAS_STATUS_ALLOC_FAILED|RESOURCE_EXHAUSTED: Out of mem",
    ),
    (Cause.OUT_OF_MEMORY, r"^(?:[\w.]*MemoryError)\b|DefaultCPUAllocator: can't allocate|Cannot allocate memory"),
    (Cause.DISK_FULL, r"No space left on device|Disk quota exceeded|PytorchStreamWriter failed writing"),
    (
        Cause.OFFLINE,
        r"name resolution|Name or service not known|Network is unreachable|Could not resolve host"
        r"|unable to resolve host|couldn't connect to '?https?:"
        r"|OfflineModeIsEnabled|LocalEntryNotFoundError|ConnectTimeout|urlopen error timed out",
    ),
    (Cause.LIBRARY_NOT_FOUND, r"(?<!\S)([^\s:]{1,200}): cannot open shared object file"),
    (Cause.MODULE_NOT_FOUND, r"No module named '?([\w.]+)"),
    (Cause.ENVIRONMENT_MODULE_NOT_FOUND, r'module\(s\) are unknown: "([^"]+)|locate a modulefile for \'([^\']+)'),
    (
        Cause.ENVIRONMENT_NOT_FOUND,
        r"Could not find conda environment: (\S+)"
        r"|There is no (?:conda env called|venv at) (.+)\. Make|No conda, mamba|the built environment is gone"
        r"|There is no image (.+), or this node|has no Apptainer, Singularity or Pyxis to run (.+) with"
        r"|Cannot activate, prefix does not exist at: '(.+)'",
    ),
    (
        Cause.COMMAND_NOT_FOUND,
        r"(?<!\S)([^\s:]{1,200}): command not found"
        r"|execve\(\): ([^\s:]{1,200}): No such file|: [0-9]+: ([^\s:]{1,200}): not found",
    ),
    (
        Cause.FILE_NOT_FOUND,
        r"can't open file '(.+)'|No such file or directory: '(.+)'"
        r"|(?<!\S)'?([^\s:']{1,200})'?(?: for reading)?: No such file or directory",
    ),
)
_LAUNCHER_LINE = re.compile(r"torch[./]distributed[./]elastic|Killing subprocess|^srun: ")
_LAUNCHER_REPORT = re.compile(r"failed \(exitcode|Killing subprocess|^srun: error: .*task 0|hpckit: rank ")
_SLURM_LINE = r"slurmstepd|\[[^]]*[0-9]:[0-9]{2}[^]]*\] error: "  # Since 25.05, these begin with the time.
# These lines do not show that the program is still working.
_SHUTDOWN_LINE = re.compile(rf"\s|$|wandb:|{_SLURM_LINE}|hpckit:|Traceback|Exception ignored|\S*(Warning|Error)\b")
# Libraries catch these errors and raise their own in their place.
_WRAPPED_CAUSES = (Cause.OFFLINE, Cause.DISK_FULL, Cause.CUDA_OUT_OF_MEMORY)
_LINES_AFTER_A_FATAL_ERROR = 30  # These may be a long message, or the last output of other threads.
_LAST_LINES = 10
_MAX_LINE_LENGTH = 500


class Failure(NamedTuple):
    """What a log shows about the end of a job."""

    cause: Cause | None  # None if the error is not one that hpckit knows
    lines: list[str]  # the traceback's frames and error, or else the last lines of the log
    detail: str | None = None  # the name of what is missing, or what differs from the submitted files
    rank: str | None = None
    error: str | None = None  # the traceback's last line


@dataclass
class _Traceback:
    start: int  # `start` and `end` are line numbers in the log.
    rank: str | None
    end: int = 0
    lines: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)  # one for each exception in the chain


def find_failure(log: str, exit_code: int | None) -> Failure:
    log = re.sub(r"are unknown:\s+", "are unknown: ", log)  # Lmod wraps its message to the terminal's width.
    lines = [_as_displayed(line) for line in log.split("\n")]
    for index in reversed(range(len(lines) - 1)):
        if match := _NOT_AS_SUBMITTED.search(lines[index]):
            return Failure(Cause.NOT_AS_SUBMITTED, lines[index : index + 2], match[1])  # The second line has the fix.
    failed_ranks = _FAILED_RANK.findall(log)
    if not failed_ranks:
        return _analyze(lines, exit_code)
    # hpckit's launcher has named the rank that failed first. Any later error is only a result of that failure.
    rank = failed_ranks[-1]
    if any(line.startswith("[rank") for line in lines):
        own_lines = [line for line in lines if line.startswith(f"[rank{rank}]:")]
        return _analyze(own_lines, exit_code)._replace(rank=rank)
    end = next((index for index, line in enumerate(lines) if _LAUNCHER_REPORT.search(line)), None)
    return _analyze(lines[:end], exit_code)


def _as_displayed(line: str) -> str:
    """Drop escape sequences, and the text that a progress bar has overwritten."""
    visible = line.rstrip("\r").rpartition("\r")[2]
    return without_escapes(visible[:2000])[:_MAX_LINE_LENGTH]


def _analyze(lines: list[str], exit_code: int | None) -> Failure:
    fatal = [traceback for traceback in _tracebacks(lines)[-500:] if not _was_handled(traceback, lines, exit_code)]
    traceback = _first_to_fail(fatal, "\n".join(lines))
    if traceback and not _SECONDARY_ERROR.search(traceback.errors[-1]):
        cause, detail = _classify(traceback.errors[-1:])
        cause = cause or _wrapped_cause(traceback)
        return Failure(cause, traceback.lines, detail, traceback.rank, traceback.errors[-1])
    for line in lines:
        if _NCCL_TIMEOUT.search(line):
            return Failure(Cause.NCCL_TIMEOUT, [line])
    last_lines = [line for line in lines if line.strip()][-_LAST_LINES:]
    cause, detail = _classify(last_lines)
    return Failure(cause, last_lines, detail)


def _wrapped_cause(traceback: _Traceback) -> Cause | None:
    """Look for an error that a library has wrapped. Any other earlier error of the chain was handled."""
    for error in traceback.errors:
        cause, _ = _classify([error])
        if cause in _WRAPPED_CAUSES:
            return cause
    return None


def _was_handled(traceback: _Traceback, lines: list[str], exit_code: int | None) -> bool:
    """Return whether the program continued after it printed this traceback."""
    # Python exits with 1 after a fatal traceback. Under a launcher, the exit code may be any.
    may_be_fatal = exit_code in (1, None) or traceback.rank
    allowed_lines = _LINES_AFTER_A_FATAL_ERROR if may_be_fatal else 0
    later_lines = 0
    for line in lines[traceback.end + 1 : traceback.end + 200]:
        rank, text = _split_rank(line)
        if _SECONDARY_ERROR.search(text) or _LAUNCHER_LINE.search(text):
            break
        if rank == traceback.rank and not _SHUTDOWN_LINE.match(text):
            later_lines += 1
        if later_lines > allowed_lines:
            return True
    return False


def _split_rank(line: str) -> tuple[str | None, str]:
    prefix = _RANK_PREFIX.match(line)
    if not prefix:
        return None, line
    return prefix[2] or prefix[1], line[prefix.end() :]


def _classify(lines: list[str]) -> tuple[Cause | None, str | None]:
    """Return the cause of the last known error in these lines, and the name of what is missing."""
    for line in reversed(lines):
        for cause, pattern in _SIGNATURES:
            if match := re.search(pattern, line):
                return cause, next(filter(None, match.groups()), None)
    return None, None


def _tracebacks(lines: list[str]) -> list[_Traceback]:
    """Collect the tracebacks. Ranks write to the log at the same time, so each rank is followed separately."""
    found: list[_Traceback] = []
    current: dict[str | None, _Traceback] = {}
    in_frames: set[str | None] = set()  # the ranks whose traceback has not reached its error yet
    in_chain: set[str | None] = set()  # the ranks whose next traceback belongs to the current one
    for position, line in enumerate(lines):
        rank, text = _split_rank(line)
        if text.endswith("Traceback (most recent call last):"):
            if rank not in in_chain:
                current[rank] = _Traceback(position, rank)
                is_ignored = position > 0 and "Exception ignored" in lines[position - 1]
                if not is_ignored:
                    found.append(current[rank])
            current[rank].lines.clear()
            in_chain.discard(rank)
            in_frames.add(rank)
        elif rank in in_frames:
            if text.startswith(" "):
                current[rank].lines.append(text)
            elif re.match(r"[A-Za-z_][\w.]*(:|$)", text):
                current[rank].lines.append(text)
                current[rank].errors.append(text)
                current[rank].end = position
                in_frames.remove(rank)
        elif rank in current and text.startswith(("During handling of the above", "The above exception was")):
            in_chain.add(rank)
    return [traceback for traceback in found if traceback.errors]


def _first_to_fail(tracebacks: list[_Traceback], log: str) -> _Traceback | None:
    """Return the last traceback of the rank that failed first."""
    primary = [traceback for traceback in tracebacks if not _SECONDARY_ERROR.search(traceback.errors[-1])]
    last_by_rank = {traceback.rank: traceback for traceback in primary or tracebacks}
    root_cause = _ROOT_CAUSE.search(log)
    if root_cause and root_cause[1] in last_by_rank:
        return last_by_rank[root_cause[1]]
    return min(last_by_rank.values(), key=lambda traceback: traceback.start, default=None)
