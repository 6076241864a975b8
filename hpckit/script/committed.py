"""The script to commit. It depends on the project's files alone, and runs without hpckit."""

import os
import re
from collections.abc import Iterable

from hpckit.environments.registry import environment_for
from hpckit.script import command, container, environment, quoting
from hpckit.script.directives import directive_lines, options_for
from hpckit.script.layout import EXPORT_MARKER_FILES, STRICT_MODE, Script, paragraphs
from hpckit.script.prepared import assets_file_for, variables_of_assets
from hpckit.script.runtime import RUNTIME_LINE
from hpckit.spec.arguments import shell_name
from hpckit.spec.env_files import LOCK_ENDING, PINS_NAME
from hpckit.spec.experiment import DATA_FOLDERS, Experiment, is_rooted
from hpckit.spec.project import Source
from hpckit.spec.site import Site
from hpckit.spec.sweep import Param
from hpckit.util.escapes import printable

# These texts show that a script was rendered, that it stops in a clone that is not prepared, and that it needs secrets.
# Scripts from earlier releases have them too.
RENDERED = "# Made by `hpckit render` from "
UNPREPARED = "; else hpckit_unprepared; fi"
READS_SECRETS = "\n# A secret comes from the environment, else from the first .env that has it.\n"

_EXPORT_RUN_DIR = "export HPCKIT_RUN_DIR=$PWD/runs/$HPCKIT_RUN_ID HPCKIT_ATTEMPT=1"
_MAKE_RUN_DIR = 'mkdir -p "$HPCKIT_RUN_DIR"'


def render_standalone(experiment: Experiment, source: Source, site: Site) -> str:
    script = Script(head=_head(experiment, source, site), exports=[_export_run_id(experiment, source)])
    _add_activation(script, experiment, source)
    has_vars = bool(experiment.vars or experiment.args)
    has_settings = has_vars or experiment.secrets or site.modules_for(experiment) or script.activation
    # Without a runtime part, `render --check` would take such a line of the user's for the real one.
    has_runtime_line = any(RUNTIME_LINE in text for text in (experiment.command_text, *experiment.env.values()))
    if not (has_settings or experiment.launcher or experiment.warning or experiment.sweep or has_runtime_line):
        return _plain_text(script, experiment, source)
    script.main.append(STRICT_MODE)
    takes_arguments = bool(re.search(r"\$\{?[@*1-9]", experiment.command_text))
    if has_vars:
        _add_vars(script, experiment, source, takes_arguments)
    _add_folders_and_secrets(script, experiment, source)
    environment.add_environment(script, experiment, site, is_submitted=False)
    if experiment.sweep:
        _add_trial(script, experiment)
    script.experiment += environment.before_setup(experiment)
    own_copy = _own_copy(script, experiment, source) if experiment.sweep or experiment.build else []
    if not experiment.container:
        script.experiment += own_copy
    command.add_setup(script, experiment)
    command.add_run(script, experiment)
    if experiment.container:
        container.add_settings(script, experiment, source, shared=None)
        container.move_experiment_inside(script, 'hpckit_run_container "$@"', before=own_copy)
    if takes_arguments or not has_vars:  # `getopts` and sourced files read them without a `$1`.
        script.main.append('hpckit_arguments=("$@")')
        script.start.append('hpckit_experiment "${hpckit_arguments[@]}"')
    else:
        script.start.append("hpckit_experiment")
    _add_attempt(script, experiment)
    return script.text()


def _head(experiment: Experiment, source: Source, site: Site) -> list[str]:
    # No log is named: Slurm's own, slurm-JOBID.out, is the only relative one that survives a `%` in a folder's name.
    options: dict[str, str | bool] = {}
    if not _is_named_after_the_clone(experiment, source):
        options["job-name"] = experiment.name
    if sweep := experiment.sweep:
        options["array"] = f"0-{sweep.size - 1}" + (f"%{sweep.parallel}" if sweep.parallel else "")
    return [
        f"{RENDERED}{printable(_file_name(source))}: edit that file, then render again. Submit with plain sbatch.",
        *directive_lines(options | options_for(experiment, site)),
        *command.shellcheck_exceptions(experiment, has_name=bool(experiment.where("name"))),
    ]


def _export_run_id(experiment: Experiment, source: Source) -> str:
    name = "${PWD##*/}-" if _is_named_after_the_clone(experiment, source) else quoting.word(f"{experiment.name}-")
    return f"export HPCKIT_RUN_ID={name}${{SLURM_JOB_ID:-$$}}"


def _is_named_after_the_clone(experiment: Experiment, source: Source) -> bool:
    """Each user calls a clone what they like, so such a name is left for the script to find."""
    return not experiment.where("name") and source.subfolder == "." and bool(source.file and source.file.stem == "exp")


def _file_name(source: Source) -> str:
    return source.file.name if source.file else ""


def _plain_text(script: Script, experiment: Experiment, source: Source) -> str:
    """A job that needs no fixed function is written from top to bottom, with no runtime part."""
    folders = [*script.exports, _EXPORT_RUN_DIR, EXPORT_MARKER_FILES, _MAKE_RUN_DIR]
    if source.subfolder != ".":
        file, folder = quoting.word(f"{source.subfolder}/{_file_name(source)}"), quoting.word(f"./{source.subfolder}")
        folders.append("# Submitted from the top of the project? Paths are relative to the experiment's folder.")
        folders.append(f"if [[ -f {file} ]]; then cd {folder}; fi")
    return paragraphs(
        ["#!/bin/bash", *script.head, STRICT_MODE],
        folders,
        [*environment.default_exports(experiment, is_submitted=False), *environment.before_setup(experiment)],
        [experiment.setup or ""],
        [command.command_text(experiment)],
    )


def _add_activation(script: Script, experiment: Experiment, source: Source) -> None:
    if prepared := assets_file_for(experiment, source):
        script.set(prepared_file=prepared.file, prepare_command=prepared.command)
        if prepared.is_optional:
            _add_optional_assets(script, experiment, source)
        else:
            script.activation.append("hpckit_load_prepared")
    script.activation += environment.activation(experiment, None, None, is_committed=True)


def _add_optional_assets(script: Script, experiment: Experiment, source: Source) -> None:
    kind = environment_for(experiment)
    lock = f"{kind.value}{LOCK_ENDING}" if kind.can_build else ""
    script.activation.append(f"hpckit_load_prepared_if_locked {quoting.word(lock)}")
    if experiment.models:
        script.set(pins=os.path.relpath(source.project / PINS_NAME, source.folder))
        words = []
        for model in experiment.repos:
            words += [f"--include={pattern}" for pattern in model.include]
            words += [f"--exclude={pattern}" for pattern in model.exclude]
            words.append(f"{model.repo}@{model.branch}")
        script.activation += environment.cache_location(experiment)
        script.activation.append(f"hpckit_use_cached_models {' '.join(map(quoting.word, words))}")


def _add_vars(script: Script, experiment: Experiment, source: Source, takes_arguments: bool) -> None:
    """Export the vars, and let the arguments of `sbatch` change those that are not fixed by now."""
    swept = experiment.sweep.names if experiment.sweep else []
    used_by_assets = variables_of_assets(experiment, source)
    fixed = [name for name in experiment.vars if name in swept or name in used_by_assets]
    settable = [name for name in experiment.vars if name not in fixed]
    script.set(vars=settable + fixed, fixed_vars=fixed, takes_arguments=takes_arguments)
    script.main.append('hpckit_read_arguments "$@"')
    script.experiment += environment.var_exports(experiment, swept)
    if settable:
        script.experiment.append("hpckit_override_vars # sbatch THIS_FILE NAME=VALUE changes a var.")
    script.experiment += environment.on_resume_exports(experiment)


def _add_folders_and_secrets(script: Script, experiment: Experiment, source: Source) -> None:
    script.main.append(_EXPORT_RUN_DIR)
    if experiment.requeue or experiment.on_resume:
        script.main.append("hpckit_resume_folder")
    script.main += [EXPORT_MARKER_FILES, _MAKE_RUN_DIR]
    if source.subfolder != ".":
        script.set(subfolder=source.subfolder, file=_file_name(source))
        script.main.append("hpckit_enter_subfolder")
        if experiment.secrets or experiment.sweep or experiment.build:
            script.set(to_project=os.path.relpath(source.project, source.folder))
    if experiment.secrets:
        script.set(secrets=experiment.secrets)
        script.main.append("hpckit_read_secrets")


def _add_trial(script: Script, experiment: Experiment) -> None:
    """Give each task of the array its values. The last param changes fastest, as under `hpckit submit`."""
    sweep = experiment.sweep
    assert sweep
    script.set(trials=sweep.size)
    script.start.append("hpckit_choose_trial")
    lines: list[str] = []
    stride = 1  # how many trials in a row have the same value
    for name, param in reversed(list(sweep.params.items())):
        lines.insert(0, _export_param(name, param, stride))
        stride *= param.size
    for name in sweep.names:
        if name not in sweep.params:
            values = [combination.get(name, experiment.vars[name]) for combination in sweep.combinations]
            script.experiment.append(_export_param(name, Param("choice", values), stride))
    script.experiment += lines


def _export_param(name: str, param: Param, stride: int) -> str:
    name = shell_name(name)
    index = f"hpckit_trial / {stride} % {param.size}" if stride > 1 else f"hpckit_trial % {param.size}"
    if param.kind == "choice":
        return f"hpckit_values={quoting.array(param.choices)}; export {name}=${{hpckit_values[{index}]}}"
    offset = f"{index} * {param.step}" if param.step > 1 else index
    return f"printf -v {name} %0{param.width or ''}d $(({param.low} + {offset})); export {name}"


def _own_copy(script: Script, experiment: Experiment, source: Source) -> list[str]:
    """Let the job work in a copy of the clone, as each task of a grid does. The paths are relative to the project."""

    def in_project(paths: Iterable[str]) -> list[str]:
        found = (os.path.normpath(os.path.join(source.subfolder, path)) for path in paths if not is_rooted(path))
        return sorted(path for path in found if path.partition("/")[0] not in (".", ".."))

    inputs, outputs = in_project(experiment.inputs or ()), in_project(experiment.outputs)
    data_folders = []
    if experiment.inputs != ():  # An empty list keeps the data folders from the job.
        for folder in sorted({*DATA_FOLDERS, *in_project(DATA_FOLDERS)}):
            holds_other_paths = any(f"{path}/".startswith(f"{folder}/") for path in (*inputs, source.subfolder))
            if not holds_other_paths and folder not in outputs:
                data_folders.append(folder)
    script.set(inputs=inputs, outputs=outputs, data_folders=data_folders)
    if experiment.sweep:
        return ["hpckit_enter_own_copy"]
    return ["if [[ ${hpckit_built-} ]]; then hpckit_enter_own_copy; fi # Only a copy has the files that `build` made."]


def _add_attempt(script: Script, experiment: Experiment) -> None:
    if not experiment.warning:
        script.main.append("hpckit_start")
        return
    script.main.append("set +e")
    if experiment.requeue:
        script.main.append("hpckit_exit_if_restart_is_needless")
    script.main.append("hpckit_run_warned")
    script.unreached |= {"hpckit_start_monitor", "hpckit_count_attempt", "hpckit_announce_resume"}
    command.add_warning(script, experiment)
    if experiment.requeue:
        script.main.append("hpckit_exit_if_unfinished")
    script.main.append('exit "$hpckit_status"')
