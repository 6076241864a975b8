"""Finds the first cause of a job's end, in the last part of its log."""

import re
from itertools import takewhile
from typing import NamedTuple

from hpckit.explain import signatures
from hpckit.explain.causes import Cause
from hpckit.explain.signatures import Fault, Match, Signature
from hpckit.explain.tracebacks import Traceback, find_tracebacks, split_rank
from hpckit.standalone.progress import shows_training
from hpckit.util.escapes import without_escapes

# The end of torchrun's output.
_ROOT_CAUSE = re.compile(
    r"Root Cause \(first observed failure\)(?:.{0,300}?host\s*: (?P<host>\S+))?.{0,1000}?rank\s*: (?P<rank>[0-9]+)"
    r"(?:.{0,100}?exitcode\s*: (?P<code>-?[0-9]+))?",
    re.DOTALL,
)
_FAILED_RANK = re.compile(r"hpckit: rank ([0-9]+) exited with code")
_FAILED_SETUP = re.compile(r"hpckit: line ([0-9]+) of `setup` failed")
# The launcher and the remaining ranks report these errors after another rank has died.
_SECONDARY_ERROR = re.compile(
    r"ChildFailedError|SignalException|CalledProcessError.*(torchrun|torch\.distributed|deepspeed|accelerate|python)"
    r"|DistBackendError|DistNetworkError|NCCL (error|communicator)|gloo.*(Connection (closed|reset)|Timed out)"
)
_NOT_AS_SUBMITTED = re.compile(
    r"hpckit: ((?:the job did not start|the program was stopped|the result cannot be trusted), .*)"
)
_LAUNCHER_LINE = re.compile(r"torch[./]distributed[./]elastic|Killing subprocess|^srun: ")
_LAUNCHER_REPORT = re.compile(r"failed \(exitcode|Killing subprocess|^srun: error: .*task 0|hpckit: rank ")
SLURM_LINE = r"slurmstepd|\[[^]]*[0-9]:[0-9]{2}[^]]*\] error: "  # Since 25.05, these begin with the time.
# These lines do not show that the program is still working.
_SHUTDOWN_LINE = re.compile(rf"\s|$|wandb:|{SLURM_LINE}|hpckit:|Traceback|Exception ignored|\S*(Warning|Error)\b")
_WARNING_OF_A_LIBRARY = re.compile(r"NCCL WARN|NVRM: Xid|^ERROR: |CUDA initialization")
_NO_CAUSE = re.compile(r"Warning: |\[c10d\]|DistNetworkError")  # The last two are about other ranks, not the internet.
_LINES_AFTER_A_FATAL_ERROR = 30  # These may be a long message, or the last output of other threads.
_LAST_LINES = 10
_LINES_OF_A_LAUNCHER = 400  # the most that follow the error of a rank
_MAX_LINE_LENGTH = 500


class Failure(NamedTuple):
    """What a log shows about the end of a job."""

    signature: Signature | None  # None if the error is not one that hpckit knows
    lines: list[str]  # the traceback's frames and error, or else the last lines of the log
    detail: str | None = None  # the name of what is missing, or what differs from the submitted files
    rank: str | None = None
    error: str | None = None  # the first line of the error
    has_gone_on: bool = False  # That rank has done more work after the error.
    signal: int | None = None  # that a launcher reports for the rank
    host: str | None = None  # of that rank
    setup_line: int | None = None  # the line of `setup` that has failed

    @property
    def cause(self) -> Cause | None:
        is_known = self.signature and self.signature.cause != Cause.EXCEPTION
        return self.signature.cause if self.signature and is_known else None

    @property
    def fault(self) -> Fault:
        return self.signature.fault if self.signature else Fault.UNCLEAR

    @property
    def is_fatal_error(self) -> bool:
        """For a job that went silent instead of ending: whether an error of its own was the last thing it said."""
        return bool(self.error) and self.cause != Cause.NCCL_TIMEOUT and not self.has_gone_on


NOT_AS_SUBMITTED = Signature(Cause.NOT_AS_SUBMITTED, Fault.PROGRAM, _NOT_AS_SUBMITTED.pattern, "{name}")


def find_failure(log: str, exit_code: int | None) -> Failure:
    log = re.sub(r"are unknown:\s+", "are unknown: ", log)  # Lmod wraps its message to the terminal's width.
    lines = [as_displayed(line) for line in log.split("\n")]
    for index in reversed(range(len(lines) - 1)):
        if match := _NOT_AS_SUBMITTED.search(lines[index]):
            return Failure(NOT_AS_SUBMITTED, lines[index : index + 2], match[1])  # The second line has the fix.
    if setup := _FAILED_SETUP.search(log):
        own_lines = [line for line in lines if not _FAILED_SETUP.match(line)]
        return _analyze(own_lines, exit_code)._replace(setup_line=int(setup[1]))
    failed_ranks = _FAILED_RANK.findall(log)
    if not failed_ranks:
        return _analyze(lines, exit_code)
    # hpckit's launcher has named the rank that failed first. Any later error is only a result of that failure.
    rank = failed_ranks[-1]
    if not any(line.startswith("[rank") for line in lines):
        end = next((index for index, line in enumerate(lines) if _LAUNCHER_REPORT.search(line)), None)
        return _analyze(lines[:end], exit_code)
    own = _analyze([line for line in lines if line.startswith(f"[rank{rank}]:")], exit_code)._replace(rank=rank)
    # A rank that has lost its peer may exit before that peer has.
    if own.cause == Cause.NCCL_TIMEOUT or any(map(_SECONDARY_ERROR.search, own.lines)):
        other = _analyze([line for line in lines if line.startswith("[rank")], 1)
        if other.error and other.rank and not _SECONDARY_ERROR.search(other.error):
            return other
    return own


def as_displayed(line: str) -> str:
    """Drop escape sequences, and the text that a progress bar has overwritten."""
    visible = line.rstrip("\r").rpartition("\r")[2]
    return without_escapes(visible[:2000])[:_MAX_LINE_LENGTH]


def _analyze(lines: list[str], exit_code: int | None) -> Failure:
    tracebacks = find_tracebacks(lines)[-500:]
    fatal = [traceback for traceback in tracebacks if not _was_handled(traceback, lines, exit_code)]
    footer = _ROOT_CAUSE.search("\n".join(lines))
    rank, host = (footer["rank"], footer["host"]) if footer else (None, None)
    traceback = _first_to_fail(fatal, rank)
    if traceback and not _is_secondary(traceback):
        return _from_traceback(traceback, lines)._replace(host=host)
    if traceback and (failure := _from_a_warning(lines) or _from_its_message(traceback)):
        return failure._replace(rank=failure.rank or rank, host=failure.host or host)
    for line in lines[-_LINES_OF_A_LAUNCHER:]:
        if re.search(signatures.NCCL_TIMEOUT.pattern, line):
            return Failure(signatures.NCCL_TIMEOUT, [line])
    if not footer:
        return _from_last_lines(lines)
    # What the ranks have said ends where the launcher's report begins.
    start = max(0, len(lines) - _LINES_OF_A_LAUNCHER)
    end = next((number for number in range(start, len(lines)) if _LAUNCHER_LINE.search(lines[number])), None)
    code = int(footer["code"] or 0)
    return _from_last_lines(lines[:end])._replace(rank=rank, host=host, signal=-code if code < 0 else None)


def _from_last_lines(lines: list[str]) -> Failure:
    last_lines = [line for line in lines if line.strip()][-_LAST_LINES:]
    since_the_last_step = takewhile(
        lambda line: signatures.match(line) or not shows_training(line), reversed(last_lines)
    )
    errors = (line for line in since_the_last_step if not _NO_CAUSE.search(line))
    found = next(filter(None, map(signatures.match, errors)), None)
    return Failure(found and found.signature, last_lines, found and found.name)


def _from_traceback(traceback: Traceback, lines: list[str]) -> Failure:
    error = traceback.errors[-1]
    found = _first_known_cause(traceback) or signatures.match(error.line)
    shown = list(traceback.lines)
    # A long message may name the cause in a later line. An error that is known by its first line needs no more.
    if not found or found.signature.cause == Cause.EXCEPTION:
        is_cut = not error.line.partition(":")[2].strip() or error.line.rstrip().endswith(":")
        is_short = len(error.rest) <= 8
        if is_cut or is_short or not found:
            rest = [line for line in error.rest if not re.match(rf"{SLURM_LINE}|srun: |wandb: ", line)]
            in_message = signatures.match("\n".join(["", *rest])) if is_cut or not found else None
            found = in_message or found
            shown += rest[:8] if is_cut or in_message or not found else []
    if not found and re.search("DataLoader worker|CUDA", error.line) and (warning := _from_a_warning(lines)):
        return warning._replace(rank=traceback.rank)
    has_gone_on = _has_gone_on(traceback, lines)
    return Failure(found and found.signature, shown, found and found.name, traceback.rank, error.line, has_gone_on)


def _has_gone_on(traceback: Traceback, lines: list[str]) -> bool:
    """The first lines after an error may be the rest of its message."""
    labelled = map(split_rank, lines[traceback.end + 1 :])
    later = [text for rank, text in labelled if rank == traceback.rank and not _SHUTDOWN_LINE.match(text)]
    return len(later) > _LAST_LINES or any(shows_training(text) for text in later if len(text) < 200)


def _first_known_cause(traceback: Traceback) -> Match | None:
    """An earlier error of a chain was handled, unless the next one only wraps it."""
    is_cause_of_the_last = [True] * len(traceback.errors)
    for index in reversed(range(len(traceback.errors) - 1)):
        is_cause_of_the_last[index] = traceback.errors[index].is_direct_cause and is_cause_of_the_last[index + 1]
    for error, is_cause in zip(traceback.errors[:-1], is_cause_of_the_last, strict=False):
        found = signatures.match(error.text if is_cause else error.line)
        if found and found.signature.cause != Cause.EXCEPTION and (is_cause or found.signature.is_wrapped):
            return found
    return None


def _from_a_warning(lines: list[str]) -> Failure | None:
    """NCCL and the driver print the cause, and the exception that follows says only that something has failed."""
    for line in lines[-_LINES_OF_A_LAUNCHER:]:
        rank, text = split_rank(line)
        found = signatures.match(text) if _WARNING_OF_A_LIBRARY.search(text) else None
        if found and found.signature.is_wrapped:
            named = re.match(r"([\w.-]+):[0-9]+:[0-9]+ ", text)
            return Failure(found.signature, [text], found.name, rank, host=named and named[1])
    return None


def _from_its_message(traceback: Traceback) -> Failure | None:
    """An error of torch.distributed has NCCL's own in its last lines."""
    for line in traceback.errors[-1].text.splitlines():
        if (found := signatures.match(line)) and found.signature.is_wrapped:
            return Failure(found.signature, [line], found.name, traceback.rank)
    return None


def _is_secondary(traceback: Traceback) -> bool:
    error = traceback.errors[-1]
    is_timeout = re.search(signatures.NCCL_TIMEOUT.pattern, error.text) and error.line.startswith("terminate")
    return bool(_SECONDARY_ERROR.search(error.line) or is_timeout)


def _was_handled(traceback: Traceback, lines: list[str], exit_code: int | None) -> bool:
    """Return whether the program continued after it printed this traceback."""
    # Python exits with 1 after a fatal traceback. Under a launcher, the exit code may be any.
    may_be_fatal = exit_code in (1, None) or traceback.rank or len(traceback.lines) == 1
    allowed_lines = _LINES_AFTER_A_FATAL_ERROR if may_be_fatal else 0
    later_lines = 0
    for line in lines[traceback.end + 1 : traceback.end + 200]:
        rank, text = split_rank(line)
        if _SECONDARY_ERROR.search(text) or _LAUNCHER_LINE.search(text):
            break
        if rank == traceback.rank and not _SHUTDOWN_LINE.match(text):
            later_lines += 1
        if later_lines > allowed_lines:
            return True
    return False


def _first_to_fail(tracebacks: list[Traceback], named_rank: str | None) -> Traceback | None:
    """Return the last traceback of the rank that failed first."""
    primary = [traceback for traceback in tracebacks if not _is_secondary(traceback)]
    # An abort while a process shuts down follows the exception that has ended it.
    with_frames = [traceback for traceback in primary if len(traceback.lines) > 1]
    last_by_rank = {traceback.rank: traceback for traceback in with_frames or primary or tracebacks}
    if named_rank in last_by_rank and named_rank:
        return last_by_rank[named_rank]
    return min(last_by_rank.values(), key=lambda traceback: traceback.start, default=None)
