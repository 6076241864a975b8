"""The `env` commands: the steps that `submit` takes for an environment, one at a time."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hpckit.backends.request import JobRequest
from hpckit.core.submit.build_options import build_options
from hpckit.core.submit.requests import load_experiment
from hpckit.environments.builder import Builder
from hpckit.environments.cache import BuiltEnv, EnvCache
from hpckit.environments.registry import environment_for
from hpckit.errors import InputError
from hpckit.remote.host import Program
from hpckit.runs.store import Store
from hpckit.script.prepared import AssetPaths
from hpckit.script.render import render_in_environment
from hpckit.spec.config import Config, site_settings, valid_config
from hpckit.spec.env_files import SHIPPED, EnvSpec, is_pixi_file, is_venv_file
from hpckit.spec.experiment import Experiment
from hpckit.spec.load import Overrides, apply
from hpckit.spec.problems import Problems
from hpckit.spec.project import locate
from hpckit.util.progress import Progress


class EnvRequest(NamedTuple):
    typed: str  # an experiment file, an environment's own file, or the name of a shipped environment
    overrides: Overrides
    command: Sequence[str] = ()  # for `shell`
    force: bool = False  # for `build`


def lock(request: EnvRequest, progress: Progress) -> Path:
    typed = request.typed
    _, _, builder = _open(request, progress, must_build=True)
    path = builder.relock() if builder else None
    if not path:
        raise InputError(f"{typed}: hpckit locks only an environment.yml or an image. Use `uv lock` or `pixi lock`.")
    return path


def build(request: EnvRequest, progress: Progress) -> BuiltEnv:
    _, config, builder = _open(request, progress, must_build=True)
    assert builder
    with Store(config.storage, config.caller).in_use():
        env = builder.env_cache.describe(builder.build())
    assert env
    return env


def shell(request: EnvRequest, progress: Progress) -> Program:
    """Build the environment if that is needed, and return a program that runs the command in it."""
    job, config, builder = _open(request, progress, must_build=False)
    with Store(config.storage, config.caller).in_use():
        paths = AssetPaths(builder.env_cache.prefix(builder.build()) if builder else None, {})
    then = 'cd "$1"; shift; exec "$@"'
    script = render_in_environment(job.experiment, job.source, job.site, paths, then)
    # A .bashrc would activate its own env on top.
    argv = request.command or ["env", f"PS1=({job.experiment.name}) \\w\\$ ", "bash", "--norc"]
    return Program(["bash", "-c", script, "hpckit", str(Path.cwd()), *argv], str(Path.cwd()))


def list_built(request: None, progress: Progress) -> list[BuiltEnv]:
    env_cache = EnvCache(valid_config(progress.caller).storage)
    return sorted(filter(None, map(env_cache.describe, env_cache.keys())), key=lambda env: env.last_used)


def _open(request: EnvRequest, progress: Progress, must_build: bool) -> tuple[JobRequest, Config, Builder | None]:
    typed, overrides = request.typed, request.overrides
    problems, builder = Problems(), None
    if _is_environment(typed):
        job, config = _job_for_environment(typed, overrides, progress)
    else:
        job, config = load_experiment(Path(typed), overrides, progress)
    experiment = job.experiment
    options = build_options(job, config, progress)._replace(
        prefers_shipped=typed in SHIPPED, builds_again=request.force
    )
    with problems.at(experiment.environment_origin):
        builder = environment_for(experiment).builder(job.source.folder, options)
    problems.raise_if_any()
    if not builder and (must_build or not experiment.environment_key):
        raise InputError(
            f"{typed} has no environment for hpckit to build. "
            f"Set `conda` to a file or to one of {', '.join(SHIPPED)}, or `venv` to a uv.lock or a requirements.txt."
        )
    Store(config.storage, config.caller).create()
    return job, config, builder


def _is_environment(typed: str) -> bool:
    if typed in SHIPPED or is_venv_file(typed) or is_pixi_file(typed):
        return True
    if not Path(typed).is_file():
        return False
    with open(typed, "rb") as file:
        start = file.read(2**16).replace(b"\0", b"")
    return (
        re.search(rb"(?m)(^|\r)\W*(dependencies|metadata|channels)\W?\s*:", start) is not None
        and b"\nrun:" not in start
    )


def _job_for_environment(typed: str, overrides: Overrides, progress: Progress) -> tuple[JobRequest, Config]:
    config, problems, source = valid_config(progress.caller), Problems(), locate(Path.cwd())
    value = typed if typed in SHIPPED else str(Path(typed).absolute())
    if is_venv_file(typed):
        experiment = Experiment(Path(typed).stem, "", venv=EnvSpec(value))
    else:
        experiment = Experiment(Path(typed).stem, "", conda=EnvSpec(value))
    job = JobRequest(
        apply(experiment, overrides, problems),
        source,
        site_settings(config.defaults, source.project, problems),
        overrides,
    )
    problems.raise_if_any()
    return job, config
