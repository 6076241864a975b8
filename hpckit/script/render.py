"""The scripts of submitted runs, and the bash that runs in a job's environment before the job is queued."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from hpckit.environments.conda_paths import find_conda
from hpckit.script import command, container, environment, quoting
from hpckit.script.directives import directive_lines, literal_pattern, options_for
from hpckit.script.layout import EXPORT_MARKER_FILES, STRICT_MODE, Script, paragraphs
from hpckit.script.prepared import AssetPaths, built_files
from hpckit.script.runtime import functions_for
from hpckit.spec.arguments import shell_name, with_shell_names
from hpckit.spec.experiment import Experiment
from hpckit.spec.project import Source
from hpckit.spec.site import Site
from hpckit.spec.training import NO_WARNING
from hpckit.util.escapes import printable
from hpckit.util.files import data_folder

_PREAMBLE = (EXPORT_MARKER_FILES, "hpckit_events=$HPCKIT_RUN_DIR/hpckit-events")
_EXIT = 'exit "$hpckit_status"'


class RunPaths(NamedTuple):
    """Where a submitted run keeps its files."""

    id: str
    dir: Path
    log: Path
    manifest: Path  # a debug session has none there
    runtime: Path
    project: Path  # the live one
    restored: Mapping[str, str | None]  # the earlier run's variables that a rerun sets, or with None unsets
    dotenv_folder: Path | None  # where the job keeps its .env files while it runs
    has_shared_files: bool  # live or stored ones, which are checked again once the program has ended
    drops_pythonpath: bool
    secrets: Path | None  # the file that holds them, if the environment cannot
    resumes: int  # how many earlier jobs of the run have ended
    asset_paths: AssetPaths | None
    profiler: str | None
    program: Path | None  # hpckit itself, if the job needs it
    has_started: bool = False  # in one of those earlier jobs
    earlier_attempts: int = 0  # of those jobs, or of the run that this one continues
    guards_files_since: int | None = None  # An attempt that starts over must not overwrite files that are newer.
    may_see_warning: bool = True
    after_file: Path | None = None  # It lists the runs that the job waits for.
    checks_dependencies: bool = False  # Some had not ended at the submit, so the job has to find out how they did.
    chosen_vars: Sequence[str] = ()  # They get their values from a best trial that is not known yet.
    mounts: Sequence[str] = ()  # what a container must see, each as PATH or PATH:ro


def render_submitted(experiment: Experiment, source: Source, site: Site, run: RunPaths) -> str:
    options = _options(experiment, site, run)
    if run.resumes:
        options["open-mode"] = "append"
    title = f"# Run {printable(run.id)}, made by hpckit. To repeat it, use `hpckit rerun`."
    script = Script(head=[title, *directive_lines(options)], main=[*_PREAMBLE, "hpckit_open_run"])
    script.export(HPCKIT_RUN_ID=run.id, HPCKIT_RUN_DIR=run.dir)
    script.set(resumes=run.resumes)
    script.main.append("hpckit_exit_unless_first")
    if experiment.may_restart:
        script.main.append("hpckit_exit_if_restart_is_needless")
    elif run.has_started:
        script.main.append("hpckit_announce_resume")
    _add_check_of_dependencies(script, run)
    _add_experiment(script, experiment, source, site, run, swept=())
    _add_monitor(script, experiment, run)
    _add_attempt(script, experiment, run, _may_have_attempts(experiment, run))
    return script.text()


def render_trial(experiment: Experiment, source: Source, site: Site, run: RunPaths, slots: int) -> str:
    """The script of every trial of a sweep. The worker gives it its id, folder and values, warns it and restarts it."""
    warning = experiment.warning
    if warning == NO_WARNING:  # The worker ends such a trial by itself.
        warning = None
    trial = replace(experiment, requeue=None, warn=warning, results=None)
    how = "A worker starts it, with the trial's id, folder and values."
    script = Script(head=[f"# Each trial of {printable(run.id)}, made by hpckit. {how}"])
    script.main += [*_PREAMBLE, "hpckit_open_run"]
    script.unreached.add("hpckit_start_sentinel")
    script.set(is_trial=True, shares_job=slots > 1, shares_gpu=bool(slots > 1 and trial.gpus and trial.gpus.share))
    _add_experiment(script, trial, source, site, run, swept=trial.sweep.names if trial.sweep else ())
    _add_monitor(script, experiment, run)
    _add_attempt(script, trial, run, _may_have_attempts(experiment, run))
    return script.text()


def render_worker(job: Experiment, site: Site, run: RunPaths) -> str:
    options = _options(job, site, run)
    options.update({"requeue": True, "open-mode": "append"})
    options.pop("no-requeue", None)
    if "no-requeue" in site.omit:
        del options["requeue"]
    title = f"# Sweep {printable(run.id)}, made by hpckit. A worker runs its trials, each with hpckit-trial.sh."
    script = Script(head=[title, *directive_lines(options)])
    script.set(sweep=run.dir, python=sys.executable, archive=run.program)
    script.main += [
        "hpckit_events=$hpckit_sweep/hpckit-events",
        'hpckit_exit_if_withdrawn "the sweep"',
        'hpckit_run_worker "$@"',
    ]
    return script.text()


def render_session(experiment: Experiment, source: Source, site: Site, run: RunPaths, idle: int) -> str:
    """The script of a debug session, which ends after `idle` seconds without use, or never if that is 0."""
    title = f"# Debug session {printable(run.id)}, made by hpckit."
    script = Script(head=[title, *directive_lines(_options(experiment, site, run))])
    script.export(HPCKIT_RUN_ID=run.id, HPCKIT_RUN_DIR=run.dir, HPCKIT_RUN_CODE=source.project)
    kept = ["CUDA_VISIBLE_DEVICES", *map(shell_name, experiment.vars), *experiment.env]
    if experiment.environment_key or site.modules_for(experiment):
        kept += ["PATH", "CONDA_PREFIX", "CONDA_DEFAULT_ENV", "VIRTUAL_ENV"]
    if run.asset_paths:
        kept += run.asset_paths.variables
    sshd_lines = (data_folder("ssh_config") / "sshd.conf").read_text().splitlines()
    script.set(
        folder=source.folder,
        runtime=run.runtime,
        secrets_file=run.secrets,
        session_name=experiment.name,
        idle_limit=idle,
        idle_interval=min(max(idle // 10, 1), 30),
        kept_variables=kept,
        ssh_route=site.debug_ssh,
        sshd_settings=[line for line in sshd_lines if not line.startswith("#")],
    )
    script.start.append("hpckit_load_secrets_file")
    _add_environment(script, experiment, source, site, run)
    script.start.append("hpckit_experiment")
    script.experiment += [*environment.var_exports(experiment), *environment.before_setup(experiment)]
    script.experiment.append("hpckit_extend_pythonpath")
    if experiment.setup:
        script.experiment.append(command.users_lines(with_shell_names(experiment.setup, experiment.vars)))
    if experiment.container:
        # What `setup` prints would be mixed into the data of an SSH connection.
        script.experiment = ["exec 9>&1 >&2", *script.experiment, 'hpckit_start_container_shell "$1"']
        container.add_settings(script, experiment, source, shared=None)
        script.set(shared=run.mounts)
        container.move_experiment_inside(script, "hpckit_run_session")
    else:
        script.experiment.append("hpckit_run_session")  # From here, it sees the variables that `setup` declares.
    script.main += [*_PREAMBLE, 'hpckit_exit_if_withdrawn "$HPCKIT_RUN_ID"', "hpckit_open_session", "hpckit_start"]
    return script.text()


def render_wrapper(
    batch: Mapping[str, Any], header: Sequence[str], argv: Sequence[str], run: RunPaths, own_path: Path | None
) -> str:
    """The script that starts an existing one. `header` is repeated untouched, so that Slurm reads the directives."""
    what = f"hpckit starts {printable(batch['file_name'])} as it is, passes signals on, and notes how it ends."
    script = Script(head=[*header, "", f"# Run {printable(run.id)}: {what}"])
    script.export(HPCKIT_RUN_ID=run.id, HPCKIT_RUN_DIR=run.dir)
    if run.after_file:
        script.export(HPCKIT_AFTER_FILE=run.after_file)
    script.set(command=argv, runtime=run.runtime, python=sys.executable)
    script.main += [*_PREAMBLE, "hpckit_open_existing"]
    _add_check_of_dependencies(script, run)
    if not batch["is_array"]:
        script.main.append("hpckit_start_samplers")
    if run.profiler:
        script.main += [f"export HPCKIT_RUN_PROFILER={run.profiler}", "hpckit_extend_pythonpath"]
    if own_path:
        script.export(HPCKIT_RUN_OWN_PATH=own_path)
        script.main.append("hpckit_report_own_path")
    script.main.append("hpckit_run_existing")
    if not batch["is_array"]:
        script.main.append("hpckit_end_samplers")
    script.main.append(_EXIT)
    return script.text()


class RunningJob(NamedTuple):
    code: Path
    mounts: Sequence[str]


def render_in_environment(
    experiment: Experiment,
    source: Source,
    site: Site,
    paths: AssetPaths,
    run: str | tuple[str, ...],
    job: RunningJob | None = None,
) -> str:
    """Bash that runs a command in the experiment's live folder, with its environment and variables.

    Inside a `job`, the command also gets that job's code, mounts and GPUs.
    """
    alone = replace(experiment, run=run, args=None, setup=None, launcher=None)
    script = Script(main=[STRICT_MODE, f"cd {quoting.word(source.folder)}"])
    script.export(HPCKIT_RUN_CODE=job.code if job else source.project)
    script.activation += environment.asset_lines(alone, paths, None)
    environment.add_environment(script, alone, site, is_submitted=False)
    script.experiment += [
        *environment.var_exports(alone),
        *environment.env_exports(alone),
        command.command_text(alone),
    ]
    if experiment.container:
        asked = alone if job else replace(alone, gpus=None, sbatch={})
        container.add_settings(script, asked, source, job.mounts if job else None, is_live=True)
        container.move_experiment_inside(script, 'hpckit_in_container hpckit_run_strictly "$@"')
    return script.inline_text()


def render_prepared(
    experiment: Experiment, source: Source, paths: AssetPaths, checks: Sequence[str], made: Sequence[str]
) -> str:
    """The file in a clone that a committed script sources.

    A script from any release may source it. So it brings its own functions, except `hpckit_unprepared`.
    """
    lines = [f"{check} || hpckit_unprepared" for check in checks]
    if made:
        lines.append(f"hpckit_made={quoting.array(made)}")
    if built := built_files(experiment, paths.prefix):
        lines.append(f"hpckit_built={quoting.word(built)}")
    activation = []
    if paths.prefix:
        to_project = quoting.word(os.path.relpath(source.project, source.folder))
        activation.append(f"HPCKIT_RUN_CODE=$(cd -P {to_project} && pwd) && export HPCKIT_RUN_CODE")
        activation += environment.activation(experiment, paths.prefix, None)
    return paragraphs(
        ["# Made by `hpckit prepare` for this clone and this user.", *lines],
        functions_for("\n".join(activation)),
        [*activation, *environment.cache_exports(paths)],
    )


def _options(experiment: Experiment, site: Site, run: RunPaths) -> dict[str, str | bool]:
    # sbatch joins a relative log to the folder before it replaces %j, so the path is given whole.
    places = {"chdir": str(run.dir), "output": literal_pattern(str(run.log))}
    return {"job-name": experiment.name, **options_for(experiment, site), **places}


def _add_check_of_dependencies(script: Script, run: RunPaths) -> None:
    if run.checks_dependencies:
        script.set(archive=run.program)
        script.main.append("hpckit_check_dependencies")


def _add_environment(script: Script, experiment: Experiment, source: Source, site: Site, run: RunPaths) -> None:
    script.activation += environment.asset_lines(experiment, run.asset_paths, source.folder)
    if environment.needs_conda(script):
        script.set(conda_program=find_conda())  # The job may not find it by itself.
    environment.add_environment(script, experiment, site, is_submitted=True)


def _add_experiment(
    script: Script, experiment: Experiment, source: Source, site: Site, run: RunPaths, swept: Sequence[str]
) -> None:
    """Add what the experiment's own process does: enter the frozen code, activate, and run `setup` and `run`."""
    script.head += command.shellcheck_exceptions(experiment, has_name=True)
    script.export(HPCKIT_RUN_PROJECT=run.project, HPCKIT_RUN_MANIFEST=run.manifest)
    if run.after_file:
        script.export(HPCKIT_AFTER_FILE=run.after_file)
    script.set(python=sys.executable, runtime=run.runtime, secrets_file=run.secrets)
    if source.subfolder != ".":
        script.set(subfolder=source.subfolder)
    if not experiment.warning:
        script.start.append("hpckit_wait_on_term")
    script.start.append("hpckit_enter_frozen_code")
    if experiment.withheld_variables:
        script.start.append(f"unset {' '.join(experiment.withheld_variables)}")
    if run.restored:
        script.set(restored=[name if value is None else f"{name}={value}" for name, value in run.restored.items()])
        script.start.append("hpckit_restore_variables")
    if experiment.secrets:
        script.set(secrets=experiment.secrets)
        script.start.append("hpckit_require_secrets")
    _add_environment(script, experiment, source, site, run)
    script.start.append("hpckit_experiment")

    set_later = [*swept, *run.chosen_vars]
    script.experiment += environment.var_exports(experiment, set_later)
    script.experiment += [f"export {name}=${{HPCKIT_RUN_VAR_{name}?}}" for name in map(shell_name, set_later)]
    script.experiment += [*environment.on_resume_exports(experiment), *environment.before_setup(experiment)]
    script.experiment += ["hpckit_extend_pythonpath", "PATH=$(hpckit_frozen_path)"]
    if experiment.setup:
        command.add_setup(script, experiment, names_failing_line=True)
        if "PYTHONPATH" in experiment.setup:
            script.experiment.append("hpckit_extend_pythonpath")
        script.experiment.append("PATH=$(hpckit_frozen_path)")
    if experiment.environment_key or run.drops_pythonpath:
        script.experiment.append("hpckit_record_packages")
    script.experiment.append("hpckit_set_wandb_mode")
    if run.profiler:
        script.experiment.append(f"export HPCKIT_RUN_PROFILER={run.profiler}")
    command.add_run(script, experiment)
    if experiment.container:
        container.add_settings(script, experiment, source, run.mounts)
        container.move_experiment_inside(script, "hpckit_run_container")


def _add_monitor(script: Script, experiment: Experiment, run: RunPaths) -> None:
    """Add the settings of `standalone/monitor.py`."""
    recover, settings = experiment.recover, []
    if _may_have_attempts(experiment, run):
        settings.append("restarts")
        if run.guards_files_since:
            settings.append(f"guards={run.guards_files_since}")
    if recover:
        settings += ["recovers", f"hang={recover.hang or 0}"]
        script.set(retries=recover.retries, archive=run.program)
        script.export(HPCKIT_RUN_STACKS="1")
    has_signal = experiment.warning and experiment.warning.signal
    ignores_warning = bool(experiment.warning and not has_signal and not run.may_see_warning)
    script.set(
        monitor_settings=settings, earlier_attempts=run.earlier_attempts or None, ignores_warning=ignores_warning
    )


def _may_have_attempts(experiment: Experiment, run: RunPaths) -> bool:
    return bool(experiment.warning or experiment.recover or experiment.on_resume or run.resumes)


def _add_attempt(script: Script, experiment: Experiment, run: RunPaths, has_verdict: bool) -> None:
    """Add what the batch shell does: start the experiment, wait for it, record how it ended, and tidy up."""
    script.set(dotenv_folder=run.dotenv_folder, has_shared_files=run.has_shared_files)
    attempt = ["hpckit_run_warned" if experiment.warning else "hpckit_run_unwarned"]
    if has_verdict:  # Any other job need not wait for its monitor.
        attempt.append("hpckit_end_monitor")
    script.main += ["hpckit_start_samplers", *attempt]
    if experiment.recover:
        script.main.append(f"while hpckit_recover; do {'; '.join(attempt)}; done")
    if experiment.warning:
        command.add_warning(script, experiment)
    if has_verdict:
        script.main.append("hpckit_fail_on_verdict")
    script.main.append("hpckit_end_attempt")
    if experiment.may_restart:
        script.main.append("hpckit_exit_if_unfinished")
    if experiment.results:
        script.set(push=experiment.results.push, archive=run.program)
        script.main.append("hpckit_push_results")
    script.main += ["hpckit_close_run", _EXIT]
