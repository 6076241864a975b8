"""Checking the set-up, and a short job that reports what a compute node really has."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from hpckit.backends.registry import missing_feature
from hpckit.backends.request import SubmitOptions
from hpckit.backends.table import Feature
from hpckit.checks.doctor import Finding, examine, hub_address, read_probe
from hpckit.checks.storage import storage_fix
from hpckit.core import cancel, wait, why
from hpckit.core.status import open_store
from hpckit.core.submit import jobs
from hpckit.core.submit.planner import Planner
from hpckit.core.submit.requests import load_requests
from hpckit.errors import InputError
from hpckit.runs.logs import last_text
from hpckit.runs.run import Run
from hpckit.runs.store import Store
from hpckit.spec.config import load_config
from hpckit.spec.load import Overrides
from hpckit.spec.problems import Problems
from hpckit.spec.project import Source
from hpckit.spec.states import State
from hpckit.util import locks
from hpckit.util.files import data_folder
from hpckit.util.progress import Progress, WithoutSteps

_SECONDS = 180


class DoctorRequest(NamedTuple):
    with_job: bool
    file: Path | None
    overrides: Overrides


def diagnose(request: DoctorRequest, ui: Progress) -> Iterator[Finding]:
    has_fault = False
    for finding in examine(open_store(ui.caller).root):
        has_fault = has_fault or finding.status == "fault"
        yield finding
    if request.with_job and not has_fault:
        yield from _run_probe_job(request.file, request.overrides, ui)


def _run_probe_job(file: Path | None, overrides: Overrides, progress: Progress) -> Iterator[Finding]:
    """With a file, the job has that experiment's resources and environment."""
    problems = Problems()
    config = load_config(problems, progress.caller)
    requests = load_requests([file] if file else [], [] if file else ["true"], overrides, config, problems, progress)
    problems.raise_if_any()
    (request,), store, hub = requests, Store(config.storage, config.caller), hub_address()
    if request.existing:
        raise InputError(f"{file}: `doctor --job` takes an experiment file, not a script. Use -p and --gpu instead.")
    fix = "Choose another partition with -p."
    if refusal := missing_feature(config, request.experiment.partition, Feature.SHARED_STORAGE, fix):
        raise InputError(refusal)
    script = "".join((data_folder("sbatch_templates") / name).read_text() for name in ("probe_locks.sh", "probe.sh"))
    lock = locks.turn_file(store.root, f"doctor {os.uname().nodename} {os.getpid()}")
    host, _, port = hub.netloc.partition(":")
    address = {"PROBE_URL": hub.geturl(), "PROBE_HOST": host, "PROBE_PORT": port or hub.scheme}
    variables = {**request.experiment.vars, **address, "PROBE_LOCK": str(lock)}
    experiment = replace(request.experiment, name="doctor", run=script, args=None, vars=variables)
    experiment = replace(
        experiment.with_one_attempt(),
        launcher=None,
        procs=None,
        notify=None,
        prepare=None,
        models=(),
        datasets=(),
        results=None,
        sweep=None,
        after=(),
    )
    experiment = replace(experiment, nodes=None, time=experiment.time if "time" in overrides.keys else _SECONDS)
    source = request.source
    if not file:  # nothing is to be frozen, whichever folder the user is in
        store.create()
        empty = store.root / "index" / "empty"
        empty.mkdir(exist_ok=True)
        experiment, source = replace(experiment, inputs=(), venv=None, conda=None, setup=None), Source(empty, empty)
    plans = Planner(config, SubmitOptions(), problems, WithoutSteps(progress)).plan(
        [request._replace(experiment=experiment, source=source)]
    )

    runs: list[Run] = []
    try:
        with _holding(lock):
            jobs.submit(plans, runs.append, progress, is_newest=False)
            (run,) = runs
            progress.step("job", f"{run.job_id} is queued. Ctrl-C cancels it.")
            for known in wait.watch(store, runs, progress):
                status = known[run.id]
                if status.state == State.PENDING and status.reason:
                    progress.step("queue", f"waiting ({status.reason})")
    except KeyboardInterrupt:
        cancel.cancel(store, runs, progress)
        raise
    log = last_text(run.log)
    if "probe finished" in log:
        yield from read_probe(log, experiment.gpu_count, source.project if file else None)
        shutil.rmtree(run.dir, ignore_errors=True)
    elif not run.log.exists() and status.state == State.FAILED:
        yield Finding("node storage", "fault", f"the node could not write to {store.root}", storage_fix())
    else:
        explanation = why.explain_run(run, status)
        yield Finding("node", "fault", explanation.message, f"See its log: hpckit logs {run.id}")


@contextmanager
def _holding(lock: Path) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(lock.unlink, missing_ok=True)
        with suppress(locks.Unsupported):  # `doctor` has said so already, and the job still tells what the node has
            stack.enter_context(locks.exclusive(lock, lambda: None))
        yield
