"""The contract of a backend, and the plan that it is given."""

import threading
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from hpckit.backends import layout
from hpckit.backends.request import JobRequest, SubmitOptions
from hpckit.backends.table import BACKENDS, Feature, refusal
from hpckit.errors import HpckitError, InputError
from hpckit.runs.record import Assets, Code, Inherited, Layout
from hpckit.runs.run import Run
from hpckit.runs.status import Status
from hpckit.runs.store import Store
from hpckit.spec.experiment import Experiment
from hpckit.spec.problems import Problems
from hpckit.spec.project import Source
from hpckit.util import interrupts

if TYPE_CHECKING:  # `ps` does not need these
    from hpckit.runs.trials import Trial
    from hpckit.snapshot.project import Project
    from hpckit.standalone.manifest import Manifest


class Unconfirmed(HpckitError):
    """There may or may not be a job. The run is kept, and a later command finds out."""


class Need(Enum):
    """What a command needs from `reconcile`."""

    STATE = auto()
    RESULTS = auto()  # it waits for them, so a stopped machine is started again
    FILES_SO_FAR = auto()  # it also needs all that a running job has written


class Price(Protocol):
    @property
    def hourly(self) -> float:
        """The most that an hour can cost, in dollars."""

    @property
    def worst(self) -> float:
        """The most that the whole run can cost, in dollars."""


class Plan(NamedTuple):
    """A request that has been checked, with all that its submit needs."""

    store: Store
    request: JobRequest
    options: SubmitOptions
    backend: "Backend"
    secrets: Mapping[str, str]
    recipients: Sequence[str] = ()  # the URLs and mail addresses that the notifier sends to
    awaited: Sequence[Run] = ()  # unfinished runs of the same backend, whose jobs must succeed before this one starts
    may_fail: Collection[str] = ()  # the ids of those of them whose jobs only have to end
    is_blocked: bool = False  # An earlier step has failed already, so this one gets no job.
    pipeline_id: str | None = None
    code: Code | None = None  # the code of an sbatch script is not frozen
    manifest: "Manifest | None" = None
    inherited: Inherited | None = None
    restored: Mapping[str, str | None] = {}  # the variables that a rerun's script sets, or with None unsets
    assets: Assets | None = None
    rerun_of: str | None = None
    resumed: Run | None = None  # the ended run in whose folder the job continues
    continued: Run | None = None  # the completed run whose outputs the job starts with
    attachments: Mapping[str, bytes] = {}  # files for the run's folder
    price: Price | None = None
    identity: tuple[str, float] | None = None  # the run's uuid and time of creation, if they are chosen already

    @property
    def urls(self) -> list[str]:
        """The recipients that are secrets."""
        return [recipient for recipient in self.recipients if "://" in recipient]


class Backend(Protocol):
    """Queues jobs and follows them.

    A backend is a subclass that has a line in `table.BACKENDS`, and is built from a Store and a Progress. It must
    define `submit`, `status` and `cancel`. The other methods have defaults, which suit a job on this machine.
    The methods that plan a submit come first, in the order in which they are called.
    """

    name: str  # its key in the table
    cluster: str | None = None  # the Slurm cluster that a new run's record names

    @property
    def features(self) -> frozenset[Feature]:
        """The planner refuses a request that needs any other feature, so the backend does not have to."""
        return BACKENDS[self.name].features

    def check(self, request: JobRequest, problems: Problems) -> JobRequest:
        """Add a problem for each setting that cannot run here. Return the request as it will be submitted."""
        return request

    def lay_out(self, plan: Plan, again: Sequence[int] | None, problems: Problems) -> Layout:
        """Spread a sweep's trials over jobs. For a resumed sweep, `again` has the trials that are to run."""
        experiment = plan.request.experiment
        return layout.on_one_machine(experiment, again, experiment.gpu_count, cpus=1)

    def check_plan(self, plan: Plan, problems: Problems) -> Plan:
        """Compare the plan with the resources that exist. The plan that is returned may have more secrets."""
        return plan

    def experiment_to_run(self, plan: Plan) -> Experiment:
        """Return the experiment as the job will run it, without the keys that have no effect there."""
        return plan.request.experiment

    def check_project(self, project: "Project", problems: Problems) -> None:
        """Add a problem for each file of the project that the job needs and would not get."""
        return

    def preflight(self, plan: Plan, is_alone: bool, problems: Problems) -> Plan:
        """Ask whether the job would be accepted, and set its price if it has one. This must not create a job.

        It is called once all other checks have passed. `is_alone` is false if other jobs are submitted with it.
        """
        return plan

    def private_keys(self, source: Source) -> Mapping[str, str]:
        """Return the credentials, by name, that must not be in the frozen code, besides the job's own secrets."""
        return {}

    def can_read(self, path: Path) -> bool:
        """Return False if the job will not see this path, although it shares this machine's storage."""
        return True

    def passes_environment(self, request: JobRequest) -> bool:
        """Return whether the job gets the variables of the process that submits it. If not, secrets go in a file."""
        return True

    def prepare(self, plan: Plan) -> Plan:
        """Finish the plan, now that the code is frozen. This may ask the user, but must not spend anything."""
        return plan

    def submitting(self, uuid: str) -> AbstractContextManager[threading.Event]:
        """Return the context in which the run is created and submitted. Its event is set by a deferred Ctrl-C."""
        return interrupts.deferred()

    @abstractmethod
    def submit(self, run: Run, plan: Plan, interrupted: threading.Event) -> None:
        """Start exactly one job, add its id to the record's `job_ids`, and save the run.

        With SHARED_STORAGE, the job runs `bash run.script` in `run.start_dir`, with `job_environment(plan.secrets)`,
        and writes its output to `run.log`. A backend with SHELL or REQUEUE also sets SLURM_JOB_ID to the job's id.
        The script does not reserve GPUs, CPUs or memory. If the backend cannot give the job its GPUs, refuse them in
        `check`.

        Any error other than Unconfirmed promises that no job will run.
        """

    @abstractmethod
    def status(self, runs: Sequence[Run]) -> dict[str, Status]:
        """Return the status of each run by its id, with a fixed number of queries.

        This never starts, stops or destroys a job or a machine, though it may note what it learns in a run's folder.
        A state counts as finished only if it is known to be the last one. A run that has an outcome keeps it, unless
        there is evidence against it.

        With SHARED_STORAGE, start from `run.events().status()`, which is what the script has noted. That alone is
        not enough: a job that was cancelled or killed stays RUNNING there. So first ask whether the job still exists.
        If it is gone and that status is not finished, pass the state that you conclude, as in
        `run.events().status(State.CANCELLED if run.is_cancelled else State.FAILED)`.

        A run without a job id is UNCONFIRMED while `run.is_being_submitted()`. If its submit has ended and there is
        no job, it is NOT_SUBMITTED. Both are in `hpckit.runs.status`.
        """

    def reconcile(self, runs: Sequence[Run], need: Need) -> dict[str, Status]:
        """Take the steps that are due, such as fetching results or destroying a machine, and return the statuses.

        There is no daemon, so every command that shows or waits for a run calls this.
        """
        return self.status(runs)

    @abstractmethod
    def cancel(self, runs: Sequence[Run]) -> None:
        """Ask the jobs to end, without waiting. `reconcile` has just found these runs unfinished.

        Call `run.mark_cancelled()` first, so that `status` can tell a cancel from a crash by `run.is_cancelled`.
        TERM to the job's script lets the program save its work.
        """

    def cancel_trial(self, trial: "Trial") -> None:
        """Ask one trial of a sweep to end, and leave the others running."""
        trial.cancel()

    def release(self, runs: Sequence[Run]) -> None:
        """Let held runs start. A backend with HOLD must define this."""
        raise InputError(refusal(self.name, Feature.HOLD, self.name, "There is nothing to release."))

    def is_here(self, run: Run) -> bool:
        """Return whether the job is this user's, on this cluster or machine. Others may share the storage."""
        return True

    def live_jobs(self, run: Run) -> list[str]:
        """Return the ids of jobs that could still use the folder of an ended run, whatever its record says.

        Raise InputError if that cannot be known from here. A resume calls this first.
        """
        return []
