"""The operations on debug sessions. They run on the session's host, and `debug_client` calls them."""

import os
import pwd
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from hpckit.backends import registry
from hpckit.backends.request import JobRequest, SubmitOptions
from hpckit.backends.table import Feature, supports
from hpckit.checks.slurm_request import candidates
from hpckit.core import cancel, wait, why
from hpckit.core.run_info import RunInfo, describe, describe_resources, run_info
from hpckit.core.status import open_store, reconcile
from hpckit.core.submit import jobs
from hpckit.core.submit.jobs import storage_in_use
from hpckit.core.submit.planner import Planner
from hpckit.core.submit.requests import load_requests
from hpckit.errors import HpckitError, InputError
from hpckit.remote.aliases import SessionSshd
from hpckit.runs.kinds import DebugSession
from hpckit.runs.logs import last_text
from hpckit.runs.lookup import find_run
from hpckit.runs.run import KEYS_NAME, Run
from hpckit.runs.status import Status
from hpckit.runs.store import Store
from hpckit.slurm.cluster import load_cluster
from hpckit.slurm.commands import SlurmDown
from hpckit.slurm.interactive import srun_inside
from hpckit.slurm.request import read_request
from hpckit.spec.config import load_config
from hpckit.spec.load import Overrides
from hpckit.spec.problems import Problems
from hpckit.spec.project import find_project
from hpckit.spec.states import State
from hpckit.spec.units import describe_duration
from hpckit.util import locks
from hpckit.util.files import write_atomically
from hpckit.util.progress import Progress

_USUAL_TIME = 4 * 3600  # seconds; a session that is forgotten must not hold GPUs for days
_NOTICES_WITHIN = 10  # seconds in which a session that is ending has said so


class SessionRequest(NamedTuple):
    name: str
    file: Path | None
    overrides: Overrides
    idle: int  # seconds, or 0 for no limit
    options: SubmitOptions
    public_key: str = ""


class StopRequest(NamedTuple):
    name: str
    with_json: bool


class EndRequest(NamedTuple):
    run: str
    was_cut_off: bool  # the terminal ended with an error


class FoundSession(NamedTuple):
    label: str
    is_this_project: bool


class SessionInfo(NamedTuple):
    label: str
    run: dict[str, Any]  # the run's JSON
    enter: list[str]  # the program that attaches a terminal
    sshd: SessionSshd
    has_tmux: bool
    time: int | None
    idle: int


def find_session(name: str, ui: Progress) -> FoundSession | None:
    run = _open_sessions(open_store(ui.caller), ui).get(name)
    return FoundSession(run.label, run.source.project == find_project(Path.cwd())) if run else None


def open_session(request: SessionRequest, ui: Progress) -> SessionInfo:
    """Start the session unless it is open already, and wait until it is ready."""
    store, runs, found = open_store(ui.caller), list[Run](), None
    if ui.caller.host_name and os.getcwd() == "/":  # no project was sent
        os.chdir(Path.home())
    try:
        with only_one_starts(store, request.name, ui):
            if found := _open_sessions(store, ui).get(request.name):
                runs.append(found)
            else:
                start(request, runs, ui)
                ui.step("job", f"{runs[0].job_id}: {describe_resources(runs[0].experiment) or 'the defaults'}")
        (run,) = runs
        ui.caller.release_project()
        ui.caller.note_runs({run.id: run.record["created"]})
        _authorize(run, request.public_key)
        return describe_session(run, wait_until_ready(store, run, ui))
    except KeyboardInterrupt:
        # A user whose connection was lost may come back, and then keeps their place in the queue.
        if not runs or ui.caller.is_gone or (found and found.events().get("ready")):
            raise
        cancel.cancel(store, runs, ui)
        raise KeyboardInterrupt(f"\n{runs[0].label} is cancelled.") from None


def stop_session(request: StopRequest, ui: Progress) -> RunInfo:
    store = open_store(ui.caller)
    sessions = _open_sessions(store, ui)
    if request.name not in sessions:
        others = f" Name one with -n: {', '.join(sessions)}." if sessions else ""
        raise InputError(f"There is no debug session called {request.name}.{others}")
    run = sessions[request.name]
    return run_info(run, cancel.cancel(store, [run], ui)[run.id], request.with_json)


def _open_sessions(store: Store, progress: Progress) -> dict[str, Run]:
    """Return them by name."""
    runs = [run for run in store.load(store.recent_ids(), progress.warn) if run.is_session and not run.outcome]
    runs = [run for run in runs if registry.backend_of(run, store, progress).is_here(run)]
    known = reconcile(store, runs, progress)
    return {run.record["name"]: run for run in runs if not known[run.id].finished and not run.events().has_ended}


@contextmanager
def only_one_starts(store: Store, name: str, progress: Progress) -> Iterator[None]:
    store.create()
    lock = locks.turn_file(store.root, f"session {name}")
    with locks.exclusive(lock, lambda: progress.status("waiting for another `hpckit debug`")):
        yield


def start(request: SessionRequest, runs: list[Run], progress: Progress) -> None:
    """The run is added to `runs` even if Ctrl-C comes in between."""
    _, file, overrides, idle, options, _ = request
    if not os.path.isdir("/proc/self"):
        raise InputError("A debug session needs Linux. Add a cluster or a server with `hpckit cluster add`.")
    problems = Problems()
    config = load_config(problems, progress.caller)
    loaded = load_requests([file] if file else [], [] if file else ["true"], overrides, config, problems, progress)
    problems.raise_if_any()
    (job,) = loaded
    if job.existing:
        raise InputError(f"{file}: `debug` takes an experiment file, not a script. Use -p and --gpu instead.")
    experiment = job.experiment
    cpus = experiment.cpus or (experiment.ranks_per_node if experiment.launcher else None)
    experiment = replace(
        experiment.with_one_attempt(), cpus=cpus, launcher=None, procs=None, notify=None, results=None, sweep=None
    )
    is_on_slurm = supports(registry.name_for(config, experiment.partition), Feature.SLURM_COMMANDS)
    has_own_time = "time" in overrides.keys
    if not has_own_time and experiment.time is not None:  # the time in a file is meant for training
        experiment = replace(experiment, time=min(experiment.time or _USUAL_TIME, _USUAL_TIME))
    job = job._replace(experiment=experiment, kind=DebugSession(idle))
    if is_on_slurm:
        job = _with_a_gpu_partition(job, progress)
    if experiment.time is None:
        limit = min([_USUAL_TIME, *(_time_limits(job) if is_on_slurm else ())])
        job = job._replace(experiment=replace(job.experiment, time=limit))
    with storage_in_use(progress.caller):
        plan = Planner(config, options, problems, progress).plan_session(job)
        jobs.submit([plan], runs.append, progress, is_newest=False)


def _time_limits(job: JobRequest) -> list[int]:
    """Return the default and the maximum time of each partition in which the session may start."""
    try:
        cluster = load_cluster()
    except SlurmDown:  # the checks say so
        return []
    request = read_request(job.components()[0])
    times: list[int | None] = []
    for partition in candidates(request, cluster):
        limits = cluster.limits(request.account, request.qos, partition)
        times += [partition.default_time, partition.max_time]
        times += [limit.amount for limit in limits if limit.column == "MaxWall"]
    return [seconds for seconds in times if seconds]


def _with_a_gpu_partition(job: JobRequest, progress: Progress) -> JobRequest:
    """If the default partition has no GPUs, choose one that has. A session is never repeated, so any will do."""
    experiment = job.experiment
    if not experiment.gpus or not experiment.gpus.number or experiment.partition:
        return job
    from hpckit.core.avail import Survey

    survey = Survey(None, progress.caller)
    defaults = [row for row in survey.by_partition() if row["is_default"]]
    if "partition" in job.site.omit or not defaults or any(row["gpus_total"] for row in defaults):
        return job
    gpus = ":".join(filter(None, [experiment.gpus.type, str(experiment.gpus.number)]))
    asked = {"gpus": gpus, "cpus": experiment.cpus, "nodes": experiment.nodes}
    asked |= {"mem": experiment.mem and f"{experiment.mem}M", "time": experiment.time and f"{experiment.time}s"}
    rows = survey.for_request({key: str(value) for key, value in asked.items() if value}, progress)
    # If none fits, the check of one with GPUs gives the reason.
    fitting = [row for row in rows if not row["problem"]] or [row for row in rows if row["gpus_total"]]
    if not fitting:
        return job
    partition = min(fitting, key=lambda row: row["preemptible"])["partition"]
    progress.step("where", f"partition {partition}, as the default one has no GPUs")
    return job._replace(experiment=replace(experiment, partition=partition))


def wait_until_ready(store: Store, run: Run, progress: Progress) -> Status:
    explained = None
    for known in wait.watch(store, [run], progress):
        status = known[run.id]
        if status.finished:
            break
        events = run.events()
        if events.get("ready"):
            return status if status.state == State.RUNNING else events.status()._replace(partition=status.partition)
        if status.state == State.PENDING and status.reason and status.reason != explained and not events.get("start"):
            explained = status.reason
            progress.step("queue", f"{why.explain_run(run, status).message} Ctrl-C cancels it.")
    lines = [line for line in last_text(run.log).splitlines() if not line.startswith("salloc: ")][-5:]
    raise HpckitError(
        "\n".join([f"{run.label} ended as {status.state} before its shell was ready.", *(f"  | {s}" for s in lines)])
    )


def how_it_ended(request: EndRequest, progress: Progress) -> str | None:
    """Call this just after the user has left the session's terminal. Returns None if the session is still open."""
    store = open_store(progress.caller)
    run = find_run(store, request.run)
    if not (request.was_cut_off or run.events().get("left")):
        return None
    deadline = time.monotonic() + _NOTICES_WITHIN
    while not run.events().has_ended and time.monotonic() < deadline:
        time.sleep(0.1)
    status, events = reconcile(store, [run], progress)[run.id], run.events()
    if not (status.finished or events.has_ended):
        return None
    if idle := events.get("idle"):
        return f"was idle for {describe_duration(int(idle.words[0]))}"
    if status.state == State.TIMEOUT:
        return "has reached its time limit"
    if status.state == State.CANCELLED:
        return "was cancelled"
    return "has ended"


def _authorize(run: Run, public_key: str) -> None:
    file = run.dir / KEYS_NAME
    run.dir.chmod(0o700)  # on storage that a lab shares, nobody else may add a key
    known = file.read_text().splitlines() if file.exists() else []
    if public_key not in known:
        write_atomically(file, "".join(f"{key}\n" for key in (*known, public_key)), 0o600)


def describe_session(run: Run, status: Status) -> SessionInfo:
    ready = run.events().get("ready")
    assert ready
    node, private, tmux, port, address, *host_key = ready.words
    inside = step_inside(run, node, "--mem=0", "--gres=none", "--chdir=/")
    enter, relay = ["bash", f"{private}/enter"], ["bash", f"{private}/relay"]
    if inside:
        enter, relay = [*inside, "--pty", *enter], [*inside, "--unbuffered", *relay]
    reachable_at: str | None = node
    if address == "127.0.0.1":
        reachable_at = None if inside else address
    user = pwd.getpwuid(os.getuid()).pw_name
    session = run.record["session"]
    return SessionInfo(
        label=run.label,
        run=describe(run, status) | {"node": node},
        enter=enter,
        sshd=SessionSshd(node, reachable_at, int(port), user, " ".join(host_key), relay),
        has_tmux=tmux == "with-tmux",
        time=run.experiment.time,
        idle=session["idle"] if session else 0,
    )


def step_inside(run: Run, node: str | None, *options: str) -> list[str]:
    """Return the srun command that starts a step in the run's job. Without Slurm, none is needed."""
    if not run.supports(Feature.SLURM_COMMANDS):
        return []
    running = [task.job_id for task in run.events().tasks if task.exit_code is None]
    argv = srun_inside(running[0] if running else str(run.job_id), run.record["sent_to"], node, *options)
    return argv if run.caller.host_name else [shutil.which(argv[0]) or argv[0], *argv[1:]]
