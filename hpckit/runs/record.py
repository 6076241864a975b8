"""What a run's JSON record holds. Users keep these, so keys are only ever added."""

from typing import Any, TypedDict

from hpckit.runs.batch import Batch

FORMAT = 1


class _Code(TypedDict):
    snapshot: str  # its folder under storage/code
    commit: str | None
    uncommitted: int  # files that differed from the commit
    files: int


class Code(_Code, total=False):
    """A summary of the run's manifest."""

    git: str | None  # its folder under storage/git
    stored: int  # bytes of data
    prepared: str | None  # a hash of what `prepare` made
    large: dict[str, list[int]]  # only from hpckit 0.4, which linked these files: size and mtime in nanoseconds


class Inherited(TypedDict):
    """The variables of the submitting shell that the program depends on."""

    values: dict[str, str]
    sums: dict[str, str]  # a short checksum, in place of a value that could be a secret


class Pinned(TypedDict):
    kind: str  # `model` or `dataset`
    repo: str
    revision: str
    source: str
    commit: str


class _Assets(TypedDict):
    env: str | None  # its folder under storage/envs
    hub: list[Pinned]
    variables: dict[str, str]  # which tell the job where to find them
    folders: list[str]  # other folders that it needs, relative to storage


class Assets(_Assets, total=False):
    """The env, models and data sets that were stored for the job."""

    pins: list[str]  # for an env from a requirements.txt: what was installed, as lines of such a file


class _Earlier(TypedDict):
    job_ids: list[str]
    attempts: list[dict[str, Any]]  # each with the `experiment` that it ran
    resumes: int


class Earlier(_Earlier, total=False):
    """The jobs and attempts before the last resume. The rest of the record is about the job since then."""

    may_have_a_late_job: bool  # one of its submits got no job id, and that job may still appear


class Session(TypedDict):
    """The stored form of the kind DebugSession."""

    idle: int  # seconds after which it ends by itself; 0 for never


class _Layout(TypedDict):
    job: dict[str, Any]  # the experiment that each job asks the scheduler for. The record's own is one trial's
    workers: int  # jobs
    slots: int  # trials at once in a job
    parallel: int  # trials at once in all
    array_size: int
    is_shared: bool  # a job takes whichever trial is next. Else job N has trial N
    again: list[int] | None  # the trials that a resumed sweep runs


class Layout(_Layout, total=False):
    """The stored form of the kind Sweep: how its trials are spread over jobs."""

    starts_clean: bool  # under `rerun --failed`, those trials are repeated and not continued


class _Rental(TypedDict):
    """Links a run to the lease of its machine in the ledger."""

    label: str
    gpu: str
    spent: float  # dollars, on machines that did not work


class Rental(_Rental, total=False):
    order: dict[str, Any]  # a copy of the lease as it began


class Choice(TypedDict):
    """The values of a best trial that a run takes, from a sweep or from a run that has taken them itself."""

    is_made: bool  # If the earlier run had not ended at the submit, the job makes the choice.
    trial: int | None  # for a sweep's `.best`
    vars: dict[str, str]  # Until the choice is made, these have their defaults.


class Step(TypedDict):
    """One step of a pipeline."""

    id: str  # of its run. Under `submit --from`, that may be a step of an earlier pipeline.
    after: list[str]  # the steps that it waits for, as `STEP` or `STEP.best`


class Record(TypedDict):
    format: int
    uuid: str
    name: str
    created: float
    user: int
    host: str
    pid: int  # of the submit
    submitting: bool  # while that process may still queue a job. No other command writes the record then
    scheduler: str
    slurm_cluster: str | None  # the cluster of the machine that submitted
    sent_to: str | None  # another cluster, reached with -M
    job_ids: list[str]
    project: str
    folder: str
    file: str | None
    submitted_from: str
    experiment: dict[str, Any]
    code: Code | None
    batch: Batch | None  # set, instead of `code`, for an existing sbatch script
    flags: dict[str, str]  # as typed, by the experiment's key
    assignments: list[str]  # of -s
    options: dict[str, list[str]]  # the other flags that shaped the run, such as --after, each with its values
    rerun_of: str | None
    continues: str | None  # the completed run whose outputs this one started with
    inherited: Inherited | None
    after: list[str]  # the runs whose jobs the scheduler was told to wait for
    after_any: list[str]  # those of them that need not succeed, because the job checks their results itself
    choices: dict[str, Choice]  # by the name in the experiment's `after`
    pipeline: str | None  # the id of the pipeline that has this run as a step
    steps: dict[str, Step] | None  # the stored form of the kind Pipeline. Each step follows those that it waits for
    provisions: Assets | None  # the built env, the models and the data sets
    earlier: Earlier | None
    layout: Layout | None
    sweeps: list[str]  # of --sweep
    profiler: str | None  # `cpu`, `line` or `memory`
    session: Session | None
    request: str | None  # the call from another machine that submitted it
    rental: Rental | None
    outcome: dict[str, Any] | None  # the final Status


# These are listed here, because a key that a later release adds to Record will be missing from the records of this one.
_FIRST_KEYS: dict[str, Any] = {
    **dict.fromkeys(("uuid", "name", "host", "scheduler", "project", "folder", "submitted_from"), str),
    **dict.fromkeys(("slurm_cluster", "sent_to", "file", "rerun_of"), str | None),
    "created": float | int,
    "user": int,
    "pid": int,
    "job_ids": list,
    "after": list,
    "experiment": dict,
    **dict.fromkeys(("code", "outcome"), dict | None),
}
# What each of its parts must have, if it is there.
_PARTS: dict[str, dict[str, Any]] = {
    "experiment": {"name": str, "run": str | list},
    "outcome": {"state": str, "started": int | None, "ended": int | None},
    "code": {"snapshot": str},
    "earlier": {"job_ids": list, "attempts": list, "resumes": int},
    "layout": {"job": dict},
    "batch": {"workdir": str, "logs": list},
    "rental": {"label": str},
}


def is_valid(record: dict[str, Any]) -> bool:
    """Check the fields that every command relies on. A bad record may also raise KeyError or TypeError."""
    parts = ((record[name], kinds) for name, kinds in _PARTS.items() if record.get(name) is not None)
    return all(
        isinstance(part[key], kind) for part, kinds in ((record, _FIRST_KEYS), *parts) for key, kind in kinds.items()
    )
