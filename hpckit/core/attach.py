"""Opening a shell inside a running job."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from hpckit.backends.table import Feature
from hpckit.core import debug
from hpckit.core.run_info import asset_paths
from hpckit.core.status import open_store, reconcile
from hpckit.errors import InputError
from hpckit.remote.host import Host, Program
from hpckit.runs.lookup import find_run
from hpckit.runs.run import Run
from hpckit.script.prepared import AssetPaths
from hpckit.script.render import RunningJob, render_in_environment
from hpckit.snapshot.mounts import mounts_for
from hpckit.snapshot.outputs import load_manifest
from hpckit.spec.config import site_settings, valid_config
from hpckit.spec.problems import Problems
from hpckit.spec.project import TREE_NAME, Source
from hpckit.spec.states import State
from hpckit.util.progress import Progress


class AttachRequest(NamedTuple):
    run: str | None
    node: str | None
    command: Sequence[str]


def attach(host: Host, request: AttachRequest, ui: Progress) -> None:
    """Give the terminal to the job. The job of a rented machine is entered through that machine."""
    if not host.name:
        store = open_store(ui.caller)
        run = find_run(store, request.run)
        if not run.supports(Feature.SHARED_STORAGE):
            from hpckit.backends.cloud.machines import host_of_run

            reconcile(store, [run], ui)
            host, request = host_of_run(run.sweep or run), request._replace(run=run.id)
    host.hand_over(host.call(job_shell, request, ui))


def job_shell(request: AttachRequest, ui: Progress) -> Program:
    """Return a shell that has the job's folder, environment and GPUs."""
    _, node, command = request
    store = open_store(ui.caller)
    run = find_run(store, request.run)
    if not run.supports(Feature.SHARED_STORAGE):
        raise InputError(f"{run.label} runs on a machine that its host has rented. Log in to that host to attach.")
    if message := run.refusal(Feature.SHELL, f"Read its log: hpckit logs {run.label}"):
        raise InputError(message)
    if run.is_pipeline:
        raise InputError(f"A pipeline has several jobs. Name a step, such as {store.caller.label(run.step_ids[0])}.")
    if run.is_sweep:
        raise InputError(f"A sweep has many jobs. Name a trial, such as {run.label}.0.")
    status = reconcile(store, [run], ui)[run.id]
    if status.state != State.RUNNING or not run.workdir.is_dir():
        state = "only starting" if status.state == State.RUNNING else status.state
        raise InputError(f"{run.label} is {state}, so there is no job to enter. Try: hpckit why {run.label}")
    if run.is_session and not command and not node:
        return Program(debug.describe_session(run, debug.wait_until_ready(store, run, ui)).enter, os.getcwd())
    site = site_settings(valid_config(ui.caller).defaults, run.source.project, Problems())
    assets = run.record.get("provisions")
    job = {"HPCKIT_RUN_ID": run.id, "HPCKIT_RUN_DIR": str(run.dir)} | _local_variables(run)
    experiment = replace(run.experiment, vars={**run.experiment.vars, **job})
    ready = asset_paths(store.root, assets) if assets else AssetPaths(None, {})
    source = run.source if run.source.folder.is_dir() else Source(run.workdir, run.workdir)
    then = 'cd "$1"; shift; exec "$@"'
    mounts = mounts_for(store.root, load_manifest(run)) if experiment.container else []
    code = (run.dir / TREE_NAME).resolve() if run.code_dir else source.project
    script = render_in_environment(experiment, source, site, ready, then, RunningJob(code, mounts))
    # A .bashrc would activate its own env on top.
    shell = command or ["env", f"PS1=({run.id}) \\h:\\W\\$ ", "bash", "--norc"]
    terminal = ["--pty"] if ui.is_interactive else []
    inside = debug.step_inside(run, node, "--export=ALL", "--cpu-bind=none", f"--chdir={run.dir}", *terminal)
    return Program([*inside, "bash", "-c", script, "hpckit", str(run.workdir), *shell], os.getcwd())


def _local_variables(run: Run) -> dict[str, str]:
    """Under Slurm, srun sets these."""
    if run.supports(Feature.SLURM_COMMANDS):
        return {}
    from hpckit.backends.local.process_tree import variables_of_job

    return variables_of_job((run.sweep or run).record["uuid"], str(run.dir) if run.sweep else None)
