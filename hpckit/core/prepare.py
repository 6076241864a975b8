"""`hpckit prepare`: making a job's assets without submitting, so that a committed script runs in this clone."""

import hashlib
import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from hpckit.checks.shell_text import check_text
from hpckit.core.render import check_own_copy
from hpckit.core.run_info import asset_paths, describe_assets
from hpckit.core.status import open_store
from hpckit.core.submit.assets import AssetMaker
from hpckit.core.submit.prepare_command import own_folder
from hpckit.core.submit.requests import load_experiment
from hpckit.environments.project_use import read_use
from hpckit.environments.registry import environment_for
from hpckit.errors import HpckitError
from hpckit.runs.record import Assets
from hpckit.runs.store import Store
from hpckit.script.prepared import assets_file_for, built_files, scripts_of_prepare
from hpckit.script.quoting import word
from hpckit.script.render import render_prepared
from hpckit.snapshot.inputs import usual_data_folders
from hpckit.spec.load import Overrides
from hpckit.spec.pins import COMMIT
from hpckit.spec.problems import Problems
from hpckit.spec.secrets import find_secrets
from hpckit.standalone.manifest import is_under
from hpckit.util.files import read_json, short_hash, write_atomically
from hpckit.util.progress import Progress

_LONGEST_JOB = 30 * 86400  # seconds, with its restarts
_MOST_NAMED = 200
_SLACK = 600  # seconds by which the clocks of two filesystems may differ


class PrepareRequest(NamedTuple):
    file: Path
    overrides: Overrides
    force: bool


class PrepareResult(NamedTuple):
    was_needed: bool
    json: dict[str, Any]


def prepare(request: PrepareRequest, ui: Progress) -> PrepareResult:
    assets = _prepare_clone(request.file, request.overrides, request.force, ui)
    return PrepareResult(bool(assets), describe_assets(open_store(ui.caller).root, assets))


def _prepare_clone(file: Path, overrides: Overrides, force: bool, progress: Progress) -> Assets | None:
    """Return None if the experiment has no assets."""
    job, config = load_experiment(file, overrides, progress, as_rendered=True)
    experiment, source, problems = job.experiment, job.source, Problems()
    checked = experiment
    if experiment.container and not experiment.prepare:  # Only the job needs the mounts, and its node may have others.
        checked = replace(experiment, container=experiment.container._replace(mounts=()))
    with problems.at(experiment.environment_origin):
        environment_for(checked).check(source.folder, job.site.modules_for(experiment))
    problems.raise_if_any()
    if not (prepared := assets_file_for(experiment, source)):
        return None
    check_text(experiment, problems, progress.warn)
    maker = AssetMaker(
        job, config, find_secrets(experiment, source, problems, required=False, caller=config.caller), False, progress
    )
    with problems.at(experiment.environment_origin):
        maker.resolve()
    problems.raise_if_any()
    store = Store(config.storage, config.caller)
    store.create()
    with store.in_use():
        assets = maker.make(force)
        paths = asset_paths(store.root, assets)
        built = built_files(experiment, paths.prefix)
        if (built or experiment.sweep) and not experiment.after:  # `render` refuses `after`.
            check_own_copy(job, progress, built)
        sourced = own_folder(job).parent / prepared.file
        checks, made = list(_checks(maker, assets)), _made_outside_data(maker)
        write_atomically(sourced, render_prepared(experiment, source, paths, checks, made))
        # Jobs under plain sbatch are no runs, so this is how `gc` learns what they need.
        store.clones.mkdir(exist_ok=True)
        entry = json.dumps({"file": str(sourced), **assets})
        write_atomically(store.clones / short_hash(entry), entry)
    return assets


def prepared_clones(store: Store) -> Iterator[tuple[Path, Assets]]:
    """Those that still exist. What a clone had before counts for a while too, as a job may be running with it."""
    for entry in sorted(store.clones.glob("[!.]*")):
        content: Any = read_json(entry, "file", "env", "hub", "folders")
        if not content:
            raise HpckitError(
                f"{entry} is damaged, so nothing is removed. Delete it, and `hpckit prepare` your clones."
            )
        with suppress(OSError):
            prepared = os.stat(content["file"]).st_mtime
            if entry.stat().st_mtime > prepared - _SLACK or time.time() < prepared + _LONGEST_JOB:
                yield Path(content["file"]), content


def _made_outside_data(maker: AssetMaker) -> list[str]:
    """For the tasks of a grid, which copy the clone's data folders anyway. Many files are named by their top folder."""
    source = maker.source
    paths = [path for path in maker.prepared_paths() if not is_under(path, list(usual_data_folders(source)))]
    if len(paths) > _MOST_NAMED:
        paths = sorted({path.partition("/")[0] for path in paths})
    return paths


def _checks(maker: AssetMaker, assets: Assets) -> Iterator[str]:
    """Bash that fails once a `git pull` has changed what was prepared."""
    experiment, source, builder = maker.experiment, maker.source, maker.builder
    files = list(scripts_of_prepare(experiment, source))
    if builder:
        files += builder.input_files()
        if assets["env"] and (use := read_use(builder.env_cache.prefix(assets["env"]))):
            files += [source.project / name for name in use.inputs(builder.options.project)]
    if files := [file for file in files if file.is_relative_to(source.project) and file.is_file()]:
        digest = hashlib.sha256()
        for file in files:
            digest.update(file.read_bytes())
        paths = " ".join(word(os.path.relpath(file, source.folder)) for file in files)
        yield f'[[ $(cat -- {paths} | sha256sum) == "{digest.hexdigest()} "* ]]'
    lock = word(os.path.relpath(maker.pins.file, source.folder))
    if experiment.container and "@" not in experiment.container.value:
        yield from (f"grep -qs {digest_of_image} {lock}" for digest_of_image in assets.get("pins", ()))
    for wanted in maker.wanted:
        yield f"[[ -d {word(str(wanted.snapshot))} ]]"
        if not COMMIT.fullmatch(wanted.repo.branch):
            yield f"grep -qs {wanted.commit} {lock}"
