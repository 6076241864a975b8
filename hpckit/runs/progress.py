"""What the monitor beside a job has noted about its progress. `standalone/monitor.py` writes these notes."""

from collections.abc import Sequence
from typing import NamedTuple

from hpckit.runs.run import Run
from hpckit.runs.status import Status
from hpckit.spec.states import State
from hpckit.standalone.manifest import PROGRESS_NAME
from hpckit.util.files import read_json


class AttemptProgress(NamedTuple):
    started: float  # seconds since the epoch
    first_step: float | None  # when its counter first moved
    last_progress: float
    outputs: int  # how often its log showed progress
    first: list[int] | None  # the counts of its training, such as the epoch and the step
    last: list[int] | None
    end: int  # of the log at its last progress, in bytes
    line: int  # a checksum of the last line that showed progress

    def has_got_further_than(self, earlier: "AttemptProgress") -> bool:
        if self.last and earlier.last:
            return self.last > earlier.last
        if self.last or earlier.last:
            return bool(self.last)
        return bool(self.outputs) and self.line != earlier.line


class RunProgress(NamedTuple):
    attempt: int  # the number of the last one that was noted
    attempts: list[AttemptProgress]
    is_silent: bool  # The last attempt has shown no progress for some seconds.
    is_stalled: bool  # That has lasted too long, and the program does not seem to be working.
    longest_pause: float
    ranks: str  # a sentence about where they were at that time
    is_exiting: bool  # The main code of some rank had ended at that time.
    stuck_nodes: list[str]  # They have processes that could not be killed.

    def is_current(self, run: Run) -> bool:
        """After a restart, the notes are of an earlier attempt until the new monitor writes them."""
        start = run.events().get("start")
        return start is not None and self.attempts[-1].started >= start.time

    def productive_seconds(self) -> float | None:
        """The time of the steps that no later attempt has had to repeat. It is None if the log shows no steps."""
        trained = [attempt for attempt in self.attempts if attempt.first_step and attempt.first and attempt.last]
        if not trained:
            return None
        seconds = 0.0
        for attempt, later in zip(trained, [*trained[1:], None], strict=True):
            assert attempt.first_step
            seconds += (attempt.last_progress - attempt.first_step) * _kept_share(attempt, later)
        return seconds


def _kept_share(attempt: AttemptProgress, later: AttemptProgress | None) -> float:
    first, last, resumed = attempt.first or (), attempt.last or (), (later and later.first) or ()
    return _share_between(first, last, resumed)


def _share_between(first: Sequence[int], last: Sequence[int], position: Sequence[int]) -> float:
    """The outermost count that has moved decides, such as the epoch."""
    for start, end, count in zip(first, last, position, strict=False):
        if end > start:
            return min(max((count - start) / (end - start), 0), 1)
    return 1


def read_progress(run: Run) -> RunProgress | None:
    notes = read_json(run.dir / PROGRESS_NAME, "attempt", "attempts", "is_silent", "is_stalled", "longest_pause")
    if not notes:
        return None
    by_number = sorted(notes["attempts"].items(), key=lambda item: int(item[0]))
    attempts = [AttemptProgress(*(facts[name] for name in AttemptProgress._fields)) for _, facts in by_number]
    flags = (notes["is_silent"], notes["is_stalled"], notes["longest_pause"])
    return RunProgress(
        notes["attempt"],
        attempts,
        *flags,
        notes.get("ranks", ""),
        notes.get("is_exiting", False),
        notes.get("stuck_nodes", []),
    )


def stalled_since(run: Run, status: Status) -> int | None:
    """Return the time of a running job's last progress, if that was unusually long ago."""
    if status.state != State.RUNNING or run.is_sweep or run.is_pipeline:
        return None
    progress = read_progress(run)
    if not (progress and progress.is_stalled and progress.is_current(run)):
        return None
    return int(progress.attempts[-1].last_progress)


def end_of_progress(run: Run) -> int | None:
    """If the last attempt has fallen silent, return the size of its log at that time. Only heartbeats follow."""
    progress = read_progress(run)
    if progress and progress.is_silent and progress.is_current(run):
        return progress.attempts[-1].end
    return None
