"""From a plan to a run with exactly one job."""

import os
import re
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from hpckit.backends.base import Plan, Unconfirmed
from hpckit.backends.table import BACKENDS, Feature
from hpckit.core.run_info import asset_paths
from hpckit.core.submit.freeze import record_dependencies
from hpckit.errors import HpckitError
from hpckit.runs.dependency import DEPENDENCY_FAILED, Dependency
from hpckit.runs.kinds import LOG_NAME, Sweep
from hpckit.runs.record import FORMAT, Record
from hpckit.runs.run import Run, secrets_file, this_host
from hpckit.runs.status import Status
from hpckit.runs.store import Store
from hpckit.script import quoting
from hpckit.script.render import RunPaths
from hpckit.snapshot.runtime import program_archive, runtime_folder
from hpckit.spec.config import load_config
from hpckit.spec.problems import Problems
from hpckit.spec.project import TREE_NAME, find_project
from hpckit.spec.states import State
from hpckit.standalone.manifest import AFTER_NAME, MANIFEST_NAME
from hpckit.util.caller import LOCAL_CALLER, Caller
from hpckit.util.files import write_atomically
from hpckit.util.permissions import close_like
from hpckit.util.progress import Progress


def storage_in_use(caller: Caller) -> AbstractContextManager[None]:
    """Keep `gc` waiting during a submit. A mistake in the config is left for the planner to report."""
    return Store(load_config(Problems(), caller).storage, caller).in_use()


def preview(plan: Plan) -> tuple[str, str]:
    """Return the id and the scripts that a submit would have now."""
    request = plan.request
    name = request.pipeline.name if request.pipeline else request.experiment.name
    run_id = f"{name}-{plan.store.last_number(name) + 1}" + (f".{request.step}" if request.pipeline else "")
    folder = plan.resumed.dir if plan.resumed else plan.store.runs / run_id
    plan = plan._replace(request=plan.request._replace(experiment=plan.backend.experiment_to_run(plan)))
    return plan.store.caller.label(folder.name), "\n".join(_scripts(plan, folder, create=False).values())


def submit(
    plans: Sequence[Plan], on_submitted: Callable[[Run], None], progress: Progress, is_newest: bool = True
) -> None:
    """`on_submitted` is called for every job that is queued, even if Ctrl-C comes in between."""
    progress.caller.release_project()
    for plan in plans:
        if plan.request.dependencies:
            from hpckit.core.submit.awaited_jobs import with_awaited_jobs

            plan = with_awaited_jobs(plan, progress)
        identity = plan.identity or (str(uuid.uuid4()), time.time())
        with plan.backend.submitting(identity[0]) as interrupted:
            run = _submit(plan._replace(identity=identity), interrupted, progress)
            if is_newest and not run.pipeline_id:
                mark_newest(plan.store, run)
            if plan.recipients and not plan.pipeline_id:
                from hpckit.core.submit.notifier import start_notifier

                start_notifier(run, [plan])
            on_submitted(run)


def mark_newest(store: Store, run: Run) -> None:
    with suppress(OSError):  # it is only a shortcut, and the job is queued by now
        for project in {run.record["project"], run.record["submitted_from"], str(_live_project(run.source.project))}:
            store.mark_newest(project, run.id)


def _submit(plan: Plan, interrupted: threading.Event, progress: Progress) -> Run:
    with _opened(plan) as run:
        if plan.continued:
            from hpckit.snapshot.copy_outputs import copy_outputs

            copy_outputs(plan.continued, run.dir, progress, interrupted)
            run.record["created"] = time.time()  # a submit that began long ago counts as cut off
            progress.step("resume", f"{plan.continued.label} is kept, and this run starts with a copy of its outputs")
        plan.store.mark_recent(run.pipeline_id or run.id)
        for name, content in plan.attachments.items():
            write_atomically(run.dir / name, content)
        if plan.manifest:
            if not plan.resumed:
                plan.manifest.copy_time = int(time.time()) - 2  # No write of the job can have this time.
            record_dependencies(plan.manifest, plan.request.dependencies)
            write_atomically(run.dir / MANIFEST_NAME, plan.manifest.to_bytes())
        if Feature.SHARED_STORAGE in plan.backend.features:
            _queue(run, plan, interrupted)
        else:  # the job's own machine renders the scripts
            run.events_file.touch()
            run.save()
            plan.backend.submit(run, plan, interrupted)
    return run


def _queue(run: Run, plan: Plan, interrupted: threading.Event) -> None:
    for name, script in _scripts(plan, run.dir, create=True).items():
        write_atomically(run.dir / name, script)
    if existing := plan.request.existing:
        write_atomically(run.own_script, existing.text, mode=0o777)
    run.events_file.touch()
    if plan.is_blocked:
        ended = Status(State.CANCELLED, DEPENDENCY_FAILED, ended=int(time.time()), cause="dependency_failed")
        run.record["outcome"] = ended._asdict()
        run.save()
        return
    if plan.request.dependencies:
        _list_dependencies(run, plan)
    run.record["submitting"] = True
    run.save()  # before the job exists, so that no crash can leave a job that no command knows of
    if _secrets_need_a_file(plan):
        run.secrets_file.parent.mkdir(0o700, exist_ok=True)
        lines = [f"export {name}={quoting.word(value)}\n" for name, value in plan.secrets.items()]
        write_atomically(run.secrets_file, "".join(lines), mode=0o600)
    request_id = plan.store.caller.request_id
    if interrupted.is_set() or (request_id and plan.store.is_withdrawn(request_id)):
        raise KeyboardInterrupt
    try:
        plan.backend.submit(run, plan, interrupted)
    finally:
        run.record["submitting"] = False
        with suppress(OSError):  # the end of this process tells other commands the same
            run.save()


def _list_dependencies(run: Run, plan: Plan) -> None:
    """The job writes the list again. This one serves if all the runs have ended, or if a node cannot run hpckit."""
    from hpckit.after import write_after_file

    for dependency in plan.request.dependencies:
        assert dependency.run
        close_like(run.dir, (dependency.run.sweep or dependency.run).dir)  # The job gets copies of its files.
    if not any(other.is_sweep for other in plan.awaited) and not _open_choices(plan):
        write_after_file(run)


def _open_choices(plan: Plan) -> list[Dependency]:
    return [dependency for dependency in plan.request.dependencies if dependency.is_choice_open]


def _opened(plan: Plan) -> AbstractContextManager[Run]:
    if not plan.resumed:
        return _new_run(plan)
    from hpckit.core.submit.resume import reopened

    return reopened(plan.resumed, new_record(plan))


@contextmanager
def _new_run(plan: Plan) -> Iterator[Run]:
    """If no job comes of it, nothing of it is left."""
    if plan.pipeline_id:
        (folder := plan.store.runs / f"{plan.pipeline_id}.{plan.request.step}").mkdir()
    else:
        folder = plan.store.claim(plan.request.experiment.name)
    run = Run(folder, new_record(plan), plan.store.caller)
    try:
        if run.source.file:  # its record and script hold that file's text
            close_like(run.dir, run.source.file)
        if plan.rerun_of:
            close_like(run.dir, plan.store.runs / re.sub(r"\.[0-9]+$", "", plan.rerun_of))
        yield run
    except Unconfirmed:
        raise
    except (HpckitError, OSError, KeyboardInterrupt):
        shutil.rmtree(run.dir, ignore_errors=True)
        plan.store.unmark_recent(run.id)
        with suppress(OSError):
            run.secrets_file.unlink()
        raise


def new_record(plan: Plan) -> Record:
    assert plan.identity
    source, (identity, created) = plan.request.source, plan.identity
    record = Record(
        format=FORMAT,
        uuid=identity,
        name=plan.request.experiment.name,
        created=created,
        user=os.getuid(),
        host=this_host(),
        pid=os.getpid(),
        submitting=False,
        scheduler=BACKENDS[plan.backend.name].stored_as or plan.backend.name,
        slurm_cluster=plan.backend.cluster,
        sent_to=None,
        job_ids=[],
        project=str(source.project),
        folder=str(source.folder),
        file=str(source.file) if source.file else None,
        submitted_from=str(find_project(Path.cwd())),
        experiment=plan.request.experiment.to_json(),
        code=plan.code,
        batch=None,
        flags=dict(plan.request.overrides.keys),
        assignments=list(plan.request.overrides.assignments),
        options={flag: list(values) for flag, values in plan.request.overrides.options.items()},
        rerun_of=plan.rerun_of,
        continues=plan.continued.id if plan.continued else None,
        inherited=plan.inherited,
        after=[run.id for run in plan.awaited],
        after_any=sorted(plan.may_fail),
        choices={other.name: other.choice for other in plan.request.dependencies if other.choice},
        pipeline=plan.pipeline_id,
        steps=None,
        provisions=plan.assets,
        earlier=None,
        layout=None,
        sweeps=list(plan.request.overrides.sweeps),
        profiler=plan.options.profiler,
        session=None,
        request=plan.store.caller.request_id,
        rental=None,
        outcome=None,
    )
    plan.request.kind.store_in(record)
    return record


def _scripts(plan: Plan, folder: Path, create: bool) -> dict[str, str]:
    """By their names in the run's folder."""
    request, manifest = plan.request, plan.manifest
    experiment, source, site, kind = request.experiment, request.source, request.site, request.kind
    checks_dependencies = not all(dependency.is_settled for dependency in request.dependencies)
    needs_hpckit = experiment.results or experiment.recover or isinstance(kind, Sweep) or checks_dependencies
    paths = RunPaths(
        id=folder.name,
        dir=folder,
        log=folder / LOG_NAME,
        manifest=folder / MANIFEST_NAME,
        runtime=runtime_folder(plan.store.root, create),
        project=_live_project(source.project),
        restored=plan.restored,
        dotenv_folder=secrets_file(folder).parent if manifest and manifest.dotenv else None,
        has_shared_files=bool(manifest and (manifest.live or manifest.stored or request.dependencies)),
        drops_pythonpath=bool(manifest and manifest.drops_pythonpath),
        secrets=secrets_file(folder) if _secrets_need_a_file(plan) else None,
        resumes=plan.resumed.resumes + 1 if plan.resumed else 0,
        has_started=bool(plan.resumed and plan.resumed.has_started),
        earlier_attempts=_earlier_attempts(plan),
        guards_files_since=manifest.copy_time + 1 if manifest and plan.options.check else None,
        may_see_warning=not manifest or manifest.may_see_warning,
        profiler=plan.options.profiler,
        program=program_archive(plan.store.root, create) if needs_hpckit else None,
        asset_paths=asset_paths(plan.store.root, plan.assets) if plan.assets else None,
        after_file=folder / AFTER_NAME if request.dependencies else None,
        checks_dependencies=checks_dependencies,
        chosen_vars=list({name: None for dependency in _open_choices(plan) for name in dependency.vars}),
    )
    if experiment.container:
        from hpckit.snapshot.mounts import mounts_for

        paths = paths._replace(mounts=mounts_for(plan.store.root, manifest))
    return kind.scripts(experiment, source, site, paths)


def _earlier_attempts(plan: Plan) -> int:
    """A sweep's trials count their own."""
    run = plan.resumed or plan.continued
    if not (run and run.outcome and run.has_started) or run.is_sweep:
        return 0
    return max(1, len(run.attempts(run.outcome))) + bool(plan.resumed and run.record.get("continues"))


def _secrets_need_a_file(plan: Plan) -> bool:
    return bool(plan.secrets) and not plan.backend.passes_environment(plan.request)


def _live_project(project: Path) -> Path:
    """A job may submit from its own working tree, but editable installs still point at the first project."""
    with suppress(OSError, HpckitError):
        while project.name == TREE_NAME:
            project = Run.load(project.parent, LOCAL_CALLER).source.project
    return project
