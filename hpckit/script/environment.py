"""The lines that give a job its modules, its Python environment and its variables."""

import re
from collections.abc import Container, Mapping
from pathlib import Path

from hpckit.environments.registry import environment_for
from hpckit.script import quoting
from hpckit.script.layout import Script
from hpckit.script.prepared import CACHE_VARIABLES, AssetPaths
from hpckit.spec.arguments import shell_name, with_shell_names
from hpckit.spec.experiment import VARIABLE, Experiment, is_rooted, resolve_path
from hpckit.spec.site import Site


def activation(
    experiment: Experiment, prefix: Path | None, live_folder: Path | None, is_committed: bool = False
) -> list[str]:
    """The call that activates the experiment's environment, if the script has to make one.

    `prefix` is the env that hpckit has built. `live_folder` is where a relative path starts. Without it, that is the
    folder in which the script runs.
    """
    call = environment_for(experiment).activation(prefix, is_committed)
    if not call:
        return []
    argument = _path_word(call.argument, live_folder) if call.is_typed_path else quoting.word(call.argument)
    return [f"{call.function} {argument}"]


def asset_lines(experiment: Experiment, paths: AssetPaths | None, live_folder: Path | None) -> list[str]:
    """Activate the environment, and point the job at the models and data sets on storage."""
    if not paths:
        return activation(experiment, None, live_folder)
    if paths.prefix:
        return [*activation(experiment, paths.prefix, live_folder), *cache_exports(paths)]
    return [*cache_exports(paths), *activation(experiment, None, live_folder)]


def cache_exports(paths: AssetPaths) -> list[str]:
    if not paths.variables:
        return []
    # These would overrule HF_HUB_CACHE.
    unset = "unset TRANSFORMERS_CACHE PYTORCH_TRANSFORMERS_CACHE SENTENCE_TRANSFORMERS_HOME"
    return [unset, *(f"export {name}={quoting.word(value)}" for name, value in paths.variables.items())]


def add_environment(script: Script, experiment: Experiment, site: Site, is_submitted: bool) -> None:
    """Add the steps that come before the experiment's own variables. `script.activation` must be complete."""
    if experiment.environment_key:
        if not experiment.container:  # Its runtime may be in the shell's conda env.
            script.start.append("hpckit_isolate conda" if needs_conda(script) else "hpckit_isolate all")
        if not is_submitted:  # A submitted job has hpckit's own BASH_ENV.
            script.start.append("unset BASH_ENV")
        if not experiment.keeps_pythonpath:
            script.start.append("unset PYTHONPATH")
    if modules := site.modules_for(experiment):
        script.set(modules=modules)
        script.start.append("hpckit_load_modules")
    if script.activation:
        script.start.append("hpckit_activate")
    if experiment.launcher:
        script.start.append("hpckit_plan_ranks")
    script.start += default_exports(experiment, is_submitted)


def needs_conda(script: Script) -> bool:
    """Whether the script's activation calls the conda program."""
    return any(line.startswith(("hpckit_use_conda ", "hpckit_use_shipped_conda ")) for line in script.activation)


def default_exports(experiment: Experiment, is_submitted: bool) -> list[str]:
    """These lines may be below the runtime line, where `render --check` misses a change. Put no key's value here."""
    lines = ["export PYTHONUNBUFFERED=1"]
    uses_srun = "srun" in experiment.command_text
    if is_submitted or uses_srun:
        lines.append("export SLURM_EXPORT_ENV=ALL # Where sbatch passes no variables, srun would pass none either.")
    if experiment.cpus and uses_srun:
        why = "In Slurm 22.05 and 23.02, srun does not inherit it."
        lines.append(f"export SRUN_CPUS_PER_TASK=${{SLURM_CPUS_PER_TASK:-1}} # {why}")
    return lines


def var_exports(experiment: Experiment, swept: Container[str] = ()) -> list[str]:
    words = [
        f"{shell_name(name)}={quoting.word(value)}" for name, value in experiment.vars.items() if name not in swept
    ]
    return [f"export {line}" for line in quoting.fill_lines(words)]


def on_resume_exports(experiment: Experiment) -> list[str]:
    words = [f"{shell_name(name)}={quoting.word(value)}" for name, value in experiment.on_resume.items()]
    return [f"if ((HPCKIT_ATTEMPT > 1)); then export {' '.join(words)}; fi"] if words else []


def before_setup(experiment: Experiment) -> list[str]:
    """The experiment's own lines that every kind of script runs before `setup`. They are above the runtime line."""
    swept = [f"{model.repo}@{model.revision}" if model.revision else model.repo for model in experiment.swept_revisions]
    chosen = [f"hpckit_choose_revisions {' '.join(map(quoting.expanding, swept))}"] if swept else []
    return [*chosen, *env_exports(experiment)]


def env_exports(experiment: Experiment) -> list[str]:
    return [_export(name, experiment) for name in _in_order_of_use(experiment.env)]


def cache_location(experiment: Experiment) -> list[str]:
    """The entries of `env` that say where the models are, for a script that looks for them before it has set `env`."""
    names = [name for name in ("HF_HOME", "HF_HUB_CACHE") if name in experiment.env]
    for name in names:  # The list grows, by the entries that these use.
        used = (match[1] or match[2] for match in VARIABLE.finditer(experiment.env[name]))
        names += [other for other in used if other in experiment.env and other not in names]
    in_order = (name for name in _in_order_of_use(experiment.env) if name in names)
    return [f"export {name}={_value(name, experiment)}" for name in in_order]


def _export(name: str, experiment: Experiment) -> str:
    if name in CACHE_VARIABLES and experiment.repos:  # The job's view of that cache has the pinned commits.
        return f"export {name}=${{HPCKIT_RUN_{name}:-{_value(name, experiment)}}}"
    return f"export {name}={_value(name, experiment)}"


def _value(name: str, experiment: Experiment) -> str:
    value = with_shell_names(experiment.env[name], experiment.vars)
    if name in ("HF_HOME", *CACHE_VARIABLES):  # Hugging Face's libraries expand `~` too.
        value = re.sub("^~/", "${HOME}/", value)
    return quoting.expanding(value)


def _path_word(path: str, live_folder: Path | None) -> str:
    if is_rooted(path):
        return quoting.expanding(re.sub("^~", "$HOME", path))
    if live_folder:  # An environment is never frozen, so a submitted job uses the live project's.
        return quoting.word(resolve_path(path, live_folder))
    return '"$PWD"/' + quoting.word(path.removeprefix("./"))


def _in_order_of_use(env: Mapping[str, str]) -> list[str]:
    """Put each variable after those that it uses, whichever layer set them."""
    uses = {name: [match[1] or match[2] for match in VARIABLE.finditer(value)] for name, value in env.items()}
    ordered: list[str] = []
    waiting = list(env)
    while waiting:
        # One that extends itself, such as PATH, has a value before its own line too, so nothing waits for it.
        ready = (name for name in waiting if not any(u in waiting and u not in uses[u] for u in uses[name]))
        ordered.append(next(ready, waiting[0]))
        waiting.remove(ordered[-1])
    return ordered
