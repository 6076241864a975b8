"""From a plan to a run with exactly one job."""

import os
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from hpckit import interrupts
from hpckit.api.planning import Plan
from hpckit.errors import HpckitError
from hpckit.files import write_atomically
from hpckit.runs.run import EVENTS_NAME, FORMAT, LOG_NAME, Record, Run, this_host
from hpckit.schedulers.base import Unconfirmed
from hpckit.script.render import RunPaths, render_submitted
from hpckit.slurm.site import cluster_name
from hpckit.spec.project import TREE_NAME, find_project
from hpckit.staging.runtime import runtime_folder


def preview(plan: Plan) -> tuple[str, str]:
    """The id and the script that a submit would have now."""
    name = plan.experiment.name
    folder = plan.store.runs / f"{name}-{plan.store.last_number(name) + 1}"
    return folder.name, _script(plan, folder, runtime_folder(plan.store.root, create=False))


def submit(plans: Sequence[Plan], on_submitted: Callable[[Run], None]) -> None:
    """`on_submitted` hears of every job that is queued, even if Ctrl-C comes in between."""
    if len(plans) > 1:  # with one plan, the submit is its own test
        for plan in plans:
            plan.scheduler.rehearse(preview(plan)[1])
    for plan in plans:
        with interrupts.deferred() as interrupted:
            on_submitted(_submit(plan, interrupted))


def _submit(plan: Plan, interrupted: threading.Event) -> Run:
    store = plan.store
    run = Run(store.claim(plan.experiment.name), _record(plan))
    try:
        store.mark_recent(run.id)
        write_atomically(run.script, _script(plan, run.dir, runtime_folder(store.root, create=True)))
        run.events_file.touch()
        run.save()  # before the job exists, so that no crash can leave a job that no command knows of
        if interrupted.is_set():
            raise KeyboardInterrupt
        plan.scheduler.submit(run, plan.launch, interrupted)
    except Unconfirmed:
        raise
    except (HpckitError, OSError, KeyboardInterrupt):
        shutil.rmtree(run.dir, ignore_errors=True)
        store.unmark_recent(run.id)
        raise
    with suppress(OSError):  # only a shortcut, and the job is queued by now
        for project in {run.record["project"], run.record["submitted_from"], str(_live_project(plan.source.project))}:
            store.mark_newest(project, run.id)
    return run


def _record(plan: Plan) -> Record:
    source = plan.source
    return Record(
        format=FORMAT,
        uuid=str(uuid.uuid4()),
        name=plan.experiment.name,
        created=time.time(),
        user=os.getuid(),
        host=this_host(),
        pid=os.getpid(),
        scheduler=plan.scheduler.name,
        slurm_cluster=cluster_name() if plan.scheduler.name == "slurm" else None,
        sent_to=None,
        job_ids=[],
        project=str(source.project),
        folder=str(source.folder),
        file=str(source.file) if source.file else None,
        submitted_from=str(find_project(Path.cwd())),
        experiment=plan.experiment.to_json(),
        code=plan.code,
        rerun_of=plan.rerun_of,
        after=[run.id for run in plan.launch.after],
        outcome=None,
    )


def _script(plan: Plan, folder: Path, runtime: Path) -> str:
    code = plan.store.code(plan.code["snapshot"])
    project, private = _live_project(plan.source.project), plan.code["private"]
    paths = RunPaths(folder.name, folder, folder / LOG_NAME, EVENTS_NAME, code, runtime, project, private)
    return render_submitted(plan.experiment, plan.source, paths)


def _live_project(project: Path) -> Path:
    """A job may submit from its own working tree, but editable installs still point at the first project."""
    with suppress(OSError, HpckitError):
        while project.name == TREE_NAME:
            project = Run.load(project.parent).source.project
    return project
