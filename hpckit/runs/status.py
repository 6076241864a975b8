"""A run's state, with its reason, its times and its attempts."""

from typing import NamedTuple

from hpckit.spec.states import FINISHED_STATES, State


class Status(NamedTuple):
    state: str
    reason: str | None = None
    exit_code: int | None = None  # the program's own
    started: int | None = None  # seconds since the epoch
    ended: int | None = None
    nodes: str | None = None
    partition: str | None = None
    cause: str | None = None  # of an end other than COMPLETED, as `why` names it
    error: str | None = None  # the class of the exception, if that was the cause
    metric: str | None = None  # its summary, as text because JSON has no NaN
    trials: dict[str, int] | None = None  # a sweep's, by state
    steps: dict[str, str] | None = None  # the state of each of a pipeline's own steps, by name
    earlier_seconds: int | None = None  # that its attempts before `started` have taken
    stalled_since: int | None = None  # the time of its last progress, if that was unusually long ago

    @property
    def finished(self) -> bool:
        return self.state in FINISHED_STATES

    def attempts(self, job_id: str | None) -> list["Attempt"]:
        """Return the attempt that this status describes, or nothing if the job has not started."""
        if not self.started:
            return []
        return [Attempt(job_id, self.state, self.exit_code, self.started, self.ended, self.nodes, self.cause)]


class Attempt(NamedTuple):
    """One start of a run's program."""

    job_id: str | None
    state: str
    exit_code: int | None
    started: int
    ended: int | None
    nodes: str | None
    cause: str | None  # of its end, as `why` names it


# An end with one of these reasons was concluded from an absence, so later evidence may correct it.
INFERRED_REASONS = ("EndNotRecorded", "NeverStarted", "NeverSubmitted", "SupervisorLost", "TrialsLeft")
STEPS_MISSING = "StepsMissing"  # the reason of a pipeline whose submit was interrupted
UNKNOWN = "UNKNOWN"
UNCONFIRMED = Status(State.PENDING, "SubmissionUnconfirmed")
NOT_SUBMITTED = Status(State.FAILED, "NeverSubmitted")
