"""The script to commit."""

import difflib
import os
from dataclasses import replace
from itertools import count
from pathlib import Path

from hpckit.backends.registry import missing_feature
from hpckit.backends.request import JobRequest
from hpckit.backends.table import Feature
from hpckit.checks.shell_text import check_text
from hpckit.errors import HpckitError, InputError
from hpckit.runs.store import Store
from hpckit.script.committed import RENDERED, UNPREPARED, render_standalone
from hpckit.script.runtime import above_runtime
from hpckit.spec.config import load_config, site_settings
from hpckit.spec.experiment import Experiment
from hpckit.spec.load import Overrides, load_file
from hpckit.spec.problems import Problems
from hpckit.spec.secrets import find_secrets
from hpckit.spec.units import listed
from hpckit.util.caller import LOCAL_CALLER
from hpckit.util.files import write_atomically
from hpckit.util.progress import Progress

_MOST_DIFF_LINES = 20


def render(file: Path, overrides: Overrides, progress: Progress) -> str:
    """Reads no personal config, so that colleagues get the same bytes."""
    problems = Problems()
    with problems.at():
        experiment, source = load_file(file, overrides, problems)
        if where := experiment.where("steps"):
            raise InputError(f"{where}: a pipeline has several jobs, so it cannot be one script. Use `hpckit submit`.")
        if experiment.after:
            problems.add(experiment.where("after"), "a committed script cannot wait for a run. Use `hpckit submit`.")
        check_text(experiment, problems, progress.warn)
        if experiment.results:
            problems.add(
                experiment.where("results"),
                "a committed script runs without hpckit, so it cannot push. Use `hpckit submit`.",
            )
        if experiment.recover:
            problems.add(
                experiment.where("recover"),
                "a committed script runs without hpckit, so nothing can watch it. Use `hpckit submit`, or `requeue`.",
            )
        if experiment.notify and len(experiment.notify.addresses) < len(experiment.notify.to):
            problems.add(
                experiment.where("notify"),
                "a committed script runs without hpckit, so it can notify only a mail address. Use `hpckit submit`.",
            )
        elif experiment.notify:
            mail = experiment.notify.slurm_options(experiment.notify.addresses, with_requeues=False)
            experiment = replace(experiment, sbatch={**mail, **experiment.sbatch})
        config = load_config(Problems(), progress.caller)
        if refusal := missing_feature(config, experiment.partition, Feature.COMMITTED_SCRIPT):
            problems.add(experiment.where("partition"), refusal)
        if experiment.sweep:
            _check_sweep(experiment, problems, progress)
        site = site_settings((), source.project, problems)
        find_secrets(experiment, source, problems, required=False, caller=progress.caller)
    problems.raise_if_any()
    if experiment.sweep:
        check_own_copy(JobRequest(experiment, source, site, overrides), progress)
    script = render_standalone(experiment, source, site)
    if UNPREPARED in script:
        progress.warn(f"Each clone needs `hpckit prepare {file}` once, before this script can run.")
    return script


def _check_sweep(experiment: Experiment, problems: Problems, progress: Progress) -> None:
    assert experiment.sweep
    if experiment.sweep.is_search or (experiment.gpus and experiment.gpus.share):
        problems.add(
            experiment.where("sweep"), "only a plain grid on whole GPUs runs without hpckit. Use `hpckit submit`."
        )
    elif experiment.sweep.size > 1001:
        progress.warn("Many sites take arrays of at most 1,001 tasks. The script says how to submit it in parts.")


def check_own_copy(request: JobRequest, progress: Progress, built: Path | None = None) -> None:
    """A job that works in a copy of the clone lacks what `submit` would leave out. `built` has what `build` made."""
    from hpckit.core.submit import freeze
    from hpckit.core.submit.prepare_command import read_stamp

    experiment, problems = request.experiment, Problems()
    store = Store(load_config(Problems(), LOCAL_CALLER).storage, LOCAL_CALLER)
    has_run_prepare = bool(experiment.prepare and read_stamp(request).settings)
    project = freeze.read_project(request, store, {}, problems if has_run_prepare else None, built)
    is_prepared = (has_run_prepare or not experiment.prepare) and (bool(built) or not experiment.build)
    freeze.check_project(project, problems, is_prepared, takes_outputs=False)
    problems.raise_if_any()
    if writable := [path for path in sorted(project.listing.live) if os.access(request.source.project / path, os.W_OK)]:
        progress.warn(
            f"The job cannot copy as much data as {listed(writable)}, so it may refuse to start. "
            "Make that data read-only, or list it under `inputs`."
        )


def write_script(script: str, out: Path, progress: Progress) -> None:
    if out.suffix in (".py", ".yaml", ".yml") or out.is_dir():
        raise InputError(f"{out} is no place for a bash script. Name a file such as job.sbatch.")
    if out.exists() and not out.is_file():  # such as /dev/stdout, which a rename would replace
        out.write_bytes(os.fsencode(script))
        return
    out.parent.mkdir(parents=True, exist_ok=True)
    if out.exists() and (own := out.read_bytes()).strip() and RENDERED.encode() not in own:
        spare = next(path for n in count() if not os.path.lexists(path := Path(f"{out}.orig{n or ''}")))
        write_atomically(spare, own)
        progress.warn(f"{out} was not made by `hpckit render`. What it held is now in {spare}.")
    write_atomically(out.resolve(), script, mode=out.stat().st_mode & 0o777 if out.exists() else 0o666)


def check_script(script: str, out: Path) -> None:
    """Raise if `out` is stale. Its runtime part is not compared, so that an upgrade of hpckit alone fails no check."""
    if not out.is_file():
        raise HpckitError(f"{out} does not exist. Write it with the same command, without --check.")
    committed, fresh = above_runtime(os.fsdecode(out.read_bytes())), above_runtime(script)
    if committed == fresh:
        return
    changes = list(difflib.unified_diff(committed.splitlines(), fresh.splitlines(), n=0, lineterm=""))[2:]
    lines = [line for line in changes if not line.startswith("@@")] or ["(only its line ends differ)"]
    flags = "If it was rendered with flags, such as --sweep, give those too."
    detail = "\n".join(lines[:_MOST_DIFF_LINES])
    raise HpckitError(f"{out} is stale:\n{detail}\nUpdate it with the same command, without --check. {flags}")
