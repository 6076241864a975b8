"""Describes an error that was found in a log, and says how to fix it."""

import os
import re
import shlex
import signal
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hpckit.backends.table import Feature
from hpckit.checks.storage import is_full
from hpckit.checks.suggestions import Change
from hpckit.environments.cache import EnvCache
from hpckit.environments.registry import environment_for
from hpckit.explain.causes import Cause
from hpckit.explain.explanation import Subject
from hpckit.explain.failure import Failure
from hpckit.explain.nodes import node_of_failure
from hpckit.explain.signatures import Fault
from hpckit.runs.run import Run
from hpckit.spec.sbatch_options import CLASHES
from hpckit.util.files import for_display

# A damaged environment cannot be the reason for these.
_UNRELATED_TO_THE_ENV = (
    Cause.CUDA_OUT_OF_MEMORY,
    Cause.DISK_FULL,
    Cause.OFFLINE,
    Cause.NCCL_TIMEOUT,
    Cause.ENVIRONMENT_MODULE_NOT_FOUND,
    Cause.NODE_FAULT,
    Cause.NO_GPU,
)
_UV_DOWNLOAD = r"Failed to (fetch: |download `)|python-build-standalone"
_PACKAGE_DOWNLOAD = rf"{_UV_DOWNLOAD}|/simple/|\.whl\b|repodata\.json"


class Remedy(NamedTuple):
    cause: Cause
    problem: str  # the rest of a sentence that starts with "The job failed:"
    advice: str


def remedy(subject: Subject, failure: Failure) -> Remedy:
    """Return the most specific remedy that fits the failure."""
    return (
        _file_left_out(subject, failure)
        or _not_mounted(subject, failure)
        or _file_read_only(subject, failure)
        or _damaged_env(subject, failure)
        or _no_gpu(subject, failure)
        or _no_module(subject, failure)
        or _packages_offline(subject, failure)
        or _known_error(subject, failure)
        or _unknown_error(subject, failure)
    )


def _file_left_out(subject: Subject, failure: Failure) -> Remedy | None:
    run, missing = subject.run, failure.detail
    if not run or run.batch or not missing:
        return None
    if failure.cause == Cause.FILE_NOT_FOUND:
        names = [missing]
    elif failure.cause == Cause.MODULE_NOT_FOUND:
        module = missing.replace(".", "/")
        names = [f"{module}.py", f"{module}/__init__.py"]
    else:
        return None
    for name in names:
        if remedy := _removed_earlier(subject, run, name):
            return remedy
        if path := _only_in_the_project(run, name):
            return Remedy(
                Cause.FILE_LEFT_OUT,
                f"{path} is in your project, but was left out of the frozen code.",
                f"if it is ignored and the job only reads it, add `inputs: [{path}]`, then: {subject.submit_command()}",
            )
    return None


def _not_mounted(subject: Subject, failure: Failure) -> Remedy | None:
    run = subject.run
    if not (run and run.experiment.container and run.supports(Feature.SHARED_STORAGE)):
        return None
    path = failure.detail if failure.cause == Cause.FILE_NOT_FOUND else None
    if path and os.path.isabs(path) and os.path.exists(path):
        cause, problem = Cause.FILE_NOT_FOUND, f"{path} exists here, but its container does not have that folder."
    elif any("Read-only file system" in line for line in failure.lines):
        cause, problem = Cause.FILE_READ_ONLY, "it tried to write to a folder that is read-only in its container."
    else:
        return None
    advice = "list the folder under `mounts`, as in `container: {image: IMAGE, mounts: [FOLDER]}`"
    return Remedy(cause, problem, f"{advice}, then: {subject.submit_command()}")


def _removed_earlier(subject: Subject, run: Run, name: str) -> Remedy | None:
    from hpckit.snapshot.outputs import taken_by
    from hpckit.standalone.taken import REMOVED

    taken = taken_by(run)
    entry = taken.entries.get(os.path.relpath(run.workdir / name, run.dir))
    if not entry or entry.kind != REMOVED or entry.author not in taken.authors:
        return None
    if taken.authors[entry.author]["folder"]:
        return Remedy(Cause.FILE_NOT_FOUND, f"{entry.author} has removed {name}.", subject.command("logs"))
    problem = f"it did not get {name}, because the trials of {entry.author} have different files there."
    return Remedy(Cause.FILE_NOT_FOUND, problem, f"wait for {entry.author}.best instead, or read HPCKIT_AFTER_FILE")


def _only_in_the_project(run: Run, name: str) -> str | None:
    """If the live project has this file and the job's copy does not, return its path from the experiment's folder."""
    in_job = Path(os.path.normpath(run.workdir / name))
    for tree in (run.tree, run.tree.resolve()):
        if in_job.is_relative_to(tree) and not os.path.exists(in_job):
            live = run.source.project / in_job.relative_to(tree)
            return os.path.relpath(live, run.source.folder) if os.path.exists(live) else None
    return None


def _file_read_only(subject: Subject, failure: Failure) -> Remedy | None:
    run = subject.run
    errors = [line for line in failure.lines if re.search("Permission denied|cannot be opened|under `inputs`", line)]
    if not run or not errors:
        return None
    denied = _denied_file(run, errors)
    if not denied:
        return _taken_file_read_only(subject, run, errors)
    path = os.path.relpath(run.source.project / denied, run.source.folder)
    return Remedy(
        Cause.FILE_READ_ONLY,
        f"it tried to write to {path}. That file is read-only, because it is too large to copy for each job.",
        f"if the job does not need to read the file first, add `outputs: [{path}]`. "
        f"Otherwise, make it write to another path. Then: {subject.submit_command()}",
    )


def _taken_file_read_only(subject: Subject, run: Run, errors: list[str]) -> Remedy | None:
    from hpckit.snapshot.outputs import taken_by
    from hpckit.standalone.manifest import is_same_file

    taken = taken_by(run)
    for path, entry in taken.entries.items():
        name = os.path.basename(path)
        is_named = any(re.search(rf"(?<![\w.-]){re.escape(name)}(?![\w-])", line) for line in errors if name in line)
        if is_named and is_same_file(str(run.dir / path), taken.original(path)):
            return Remedy(
                Cause.FILE_READ_ONLY,
                f"it tried to write to {os.path.relpath(run.dir / path, run.workdir)}, which {entry.author} wrote. "
                "That file is read-only, because the earlier outputs are too large or too many to copy.",
                f"make it remove the file first, or write to another path. Then: {subject.submit_command()}",
            )
    return None


def _denied_file(run: Run, errors: list[str]) -> str | None:
    """Return the read-only file of the run that these errors are about."""
    from hpckit.snapshot.listing import LARGE_FILE_BYTES
    from hpckit.snapshot.outputs import load_manifest
    from hpckit.standalone.manifest import is_same_file

    manifest = load_manifest(run)
    if not manifest:
        return None
    for path in (*manifest.stored, *manifest.live_links):
        if any(os.path.basename(path) in line for line in errors):
            return path
    # The error of torch.save does not name the file, so the file is known only if there is one candidate.
    if not any("open file failed" in line for line in errors):
        return None
    shared = [path for path in manifest.stored if is_same_file(str(run.tree / path), manifest.source(path))]
    large = [path for path in shared if manifest.stored[path][1] > LARGE_FILE_BYTES]
    return large[0] if len(large) == 1 else None


def _damaged_env(subject: Subject, failure: Failure) -> Remedy | None:
    """A lost or edited file in a built environment can cause almost any error, such as a failed import."""
    run = subject.run
    if not run or not run.supports(Feature.SHARED_STORAGE) or failure.cause in _UNRELATED_TO_THE_ENV:
        return None
    assets = run.record.get("provisions")
    if not assets or not assets["env"]:
        return None
    cache = EnvCache(run.storage)
    if not cache.prefix(assets["env"]).exists():
        return None  # `gc` may have removed it after the job failed.
    damage = cache.damage(assets["env"])
    if not damage:
        return None
    problem = f"its built environment {damage}."
    if failure.error:
        problem += f" The error was {failure.error}"
    return Remedy(Cause.ENVIRONMENT_NOT_FOUND, problem, f"build it again with: {subject.rerun_command()}")


def _no_gpu(subject: Subject, failure: Failure) -> Remedy | None:
    if failure.cause != Cause.NO_GPU:
        return None
    run, options = (
        subject.run,
        {**(subject.job.options or {}), **(subject.run.experiment.sbatch if subject.run else {})},
    )
    asks_sbatch = any(
        name.startswith("gpus") or "gpu" in str(options[name]) for name in CLASHES["gpus"] if name in options
    )
    if asks_sbatch or (run and run.experiment.gpus and (run.experiment.gpus.number or run.experiment.gpus.share)):
        problem = "it found no GPU, although it had asked for one. Either the node or CUDA_VISIBLE_DEVICES is at fault."
        return Remedy(Cause.NO_GPU, problem, "")
    return Remedy(Cause.NO_GPU, "it needs a GPU, but it did not ask for one.", subject.rerun_command(Change("gpus", 1)))


def _no_module(subject: Subject, failure: Failure) -> Remedy | None:
    run, name = subject.run, failure.detail or ""
    if failure.cause == Cause.COMMAND_NOT_FOUND and name in ("module", "source") and _is_run_by_sh(subject):
        problem = f"its script starts with #!/bin/sh, and that shell has no command `{name}`."
        return Remedy(failure.cause, problem, f"start the script with #!/bin/bash, then: {subject.submit_command()}")
    if failure.cause != Cause.ENVIRONMENT_MODULE_NOT_FOUND:
        return None
    folders = [folder for folder in os.environ.get("MODULEPATH", "").split(":") if folder]
    folder = next((top for top in folders if any(os.path.exists(f"{top}/{name}{end}") for end in ("", ".lua"))), None)
    if folder and run and not run.batch:
        problem = f"the module {name} is in {folder}, but your MODULEPATH did not reach the job."
        lines = f"module use {shlex.quote(folder)}; module load {shlex.quote(name)}"
        return Remedy(
            failure.cause, problem, f"move it from `modules` to `setup: {lines}`, then: {subject.submit_command()}"
        )
    advice = f"module spider {shlex.quote(name.partition('/')[0])}"
    return Remedy(failure.cause, f"there is no environment module {name}.", advice)


def _packages_offline(subject: Subject, failure: Failure) -> Remedy | None:
    run, log = subject.run, "\n".join(failure.lines)
    if failure.cause != Cause.OFFLINE or not re.search(_PACKAGE_DOWNLOAD, log):
        return None
    if not run or run.batch:
        fix = "install them on this machine first, and set UV_NO_SYNC=1 for `uv run`"
    elif not run.supports(Feature.SHARED_STORAGE):
        return None
    elif place := environment_for(run.experiment).where_to_add_packages:
        fix = f"remove the command that installs them, and add them to {place}"
    elif re.search(_UV_DOWNLOAD, log) and (run.source.folder / "pyproject.toml").exists():
        fix = "run `uv lock`, write `venv: uv.lock` so that the env is built before the job, and remove any `uv sync`"
    else:
        fix = "remove the command that installs them, and name their file under `conda` or `venv`"
    problem = "it tried to install packages, but the node could not reach the internet."
    return Remedy(Cause.OFFLINE, problem, f"{fix}, then: {subject.submit_command()}")


def _is_run_by_sh(subject: Subject) -> bool:
    run = subject.run
    script = run.own_script if run and run.batch else subject.job.command
    with suppress(OSError), open(script or "", "rb") as file:
        return bool(re.match(rb"#!.*\b(da)?sh\b", file.readline(200)))
    return False


def _known_error(subject: Subject, failure: Failure) -> Remedy | None:
    signature, run = failure.signature, subject.run
    if not signature or (signature.cause == Cause.EXCEPTION and not failure.error):
        return None
    node = (
        node_of_failure(failure, subject.job.nodes, run.experiment if run else None)
        if signature.fault == Fault.NODE
        else None
    )
    name = failure.detail or ("(conda)" if signature.cause == Cause.ENVIRONMENT_NOT_FOUND else "")
    words = {
        "name": name,
        "error": failure.error,
        "node": f"the node {node}" if node else f"one of its nodes ({subject.job.nodes})",
        "avoid": _how_to_avoid(subject, node),
        "submit": subject.submit_command(),
        "rerun": subject.rerun_command(),
        "resume": subject.resume_command(),
        "workdir": for_display(run.workdir) if run else "its folder",
        "install": _how_to_install(run),
        "choose": _how_to_choose_env(run),
        "download": _how_to_download(run),
    }
    problem = signature.problem if name else signature.problem.replace(" {name}", "")
    return Remedy(signature.cause, problem.format(**words), signature.advice.format(**words))


def _how_to_avoid(subject: Subject, node: str | None) -> str:
    run, nodes = subject.run, node or subject.job.nodes
    if not nodes or (run and not run.supports(Feature.SLURM_COMMANDS)):
        return subject.rerun_command()
    earlier = [str(run.experiment.sbatch.get("exclude", "")), *(run.sweep or run).events().avoided_nodes] if run else []
    return subject.rerun_command(Change("sbatch.exclude", ",".join(filter(None, dict.fromkeys([*earlier, nodes])))))


def _how_to_choose_env(run: Run | None) -> str:
    if run and not run.supports(Feature.SHARED_STORAGE):
        return "list it under `pip`"
    if run and run.experiment.container:
        return "choose an image that has it"
    if run and not run.batch:
        return "choose the right environment with `conda`, `venv` or `modules`"
    return "activate the right environment"


def _how_to_install(run: Run | None) -> str:
    place = environment_for(run.experiment).where_to_add_packages if run else None
    if place:
        return f"add its package to {place}"
    return f"install it, or {_how_to_choose_env(run)}"


def _how_to_download(run: Run | None) -> str:
    if run and not run.batch:
        return "list it under `models` or `datasets` and check that `include` covers it, or download it in `prepare`"
    return "download it on this machine first, and set HF_HUB_OFFLINE=1 for Hugging Face"


def _unknown_error(subject: Subject, failure: Failure) -> Remedy:
    job, run = subject.job, subject.run
    if failure.error:
        return Remedy(Cause.EXCEPTION, failure.error, "")
    if run and is_full(run.dir):  # The job could not write the error to its log.
        return Remedy(Cause.DISK_FULL, f"{run.storage} is full.", f"free some space, then: {subject.rerun_command()}")
    if name := _signal_name(failure.signal or job.signal, job.exit_code):
        problem = f"it was killed by {name}."
        if name == "SIGKILL":
            problem += " The system often sends this signal when it runs out of memory."
        return Remedy(Cause.KILLED, problem, subject.command("logs"))
    if job.exit_code is None:
        return Remedy(Cause.FAILED, "it did not record how it ended.", subject.command("logs"))
    return Remedy(Cause.FAILED, f"it exited with code {job.exit_code}.", subject.command("logs"))


def _signal_name(number: int | None, exit_code: int | None) -> str | None:
    """A shell exits with 128 plus the number of the signal that killed its command."""
    try:
        return signal.Signals(number or (exit_code or 0) - 128).name
    except ValueError:
        return None
