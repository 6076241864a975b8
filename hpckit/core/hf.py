"""The `hf` commands."""

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from hpckit.core.submit.build_options import cache_variables
from hpckit.core.submit.requests import load_experiment
from hpckit.errors import InputError
from hpckit.hub import cache
from hpckit.hub.fetch import Fetcher, WantedRepo
from hpckit.runs.store import Store
from hpckit.spec.config import valid_config
from hpckit.spec.load import Overrides
from hpckit.spec.pins import Pins
from hpckit.spec.problems import BadValue
from hpckit.spec.project import Source, locate
from hpckit.spec.repos import Repo, source_name
from hpckit.spec.secrets import HUB_TOKENS, optional_secrets
from hpckit.spec.units import describe_bytes
from hpckit.util.files import for_display
from hpckit.util.permissions import copy_file
from hpckit.util.progress import Progress


class FetchRequest(NamedTuple):
    names: Sequence[str]  # repositories and experiment files
    flags: Repo  # what the flags say about each repository
    overrides: Overrides
    update: bool
    dry_run: bool
    local_dir: Path | None


class Fetched(NamedTuple):
    wanted: WantedRepo
    folder: Path  # a full path


class CacheContent(NamedTuple):
    root: Path
    snapshots: list[tuple[cache.Snapshot, int]]  # each with its size


class ConvertRequest(NamedTuple):
    name: str  # a file, a folder, or a model in the cache
    out: Path | None


class Conversion(NamedTuple):
    files: list[Path]
    cwd: Path  # where relative paths start
    tensors: int
    tied: dict[str, str]


class _NamedRepo(NamedTuple):
    repo: Repo
    source: Source
    is_listed: bool  # in an experiment, and so always pinned
    variables: Mapping[str, str] = {}  # by which that experiment names its cache


def fetch(request: FetchRequest, ui: Progress) -> list[Fetched]:
    repos = _named_repos(request.names, request.flags, request.overrides, ui)
    if request.local_dir and len(repos) > 1:
        raise InputError("--local-dir holds one repository. Fetch them one at a time.")
    fetched = _fetch(repos, request.update, request.dry_run, ui)
    if not request.local_dir:
        return [Fetched(wanted, wanted.snapshot) for wanted in fetched]
    if not request.dry_run:
        _copy_out(fetched[0], request.local_dir)
    return [Fetched(fetched[0], request.local_dir.absolute())]


def _named_repos(typed: Sequence[str], flags: Repo, overrides: Overrides, progress: Progress) -> list[_NamedRepo]:
    found = []
    for text in typed:
        if text.endswith((".yaml", ".yml")):
            job, _ = load_experiment(Path(text), overrides, progress)
            if flags != Repo("model", ""):
                raise InputError(f"{text}: flags such as --include go with a repository's name. Set them in the file.")
            if not job.experiment.repos:
                raise InputError(f"{text} has no `models` or `datasets`. Add them, or name a repository.")
            found += [
                _NamedRepo(repo, job.source, True, cache_variables(job.experiment)) for repo in job.experiment.repos
            ]
            continue
        try:
            repo = flags._replace(repo=text, source=source_name(flags.source)).with_vars({})
        except BadValue as error:
            repeat = " Repeat --include or --exclude for each pattern." if "*" in text else ""
            raise InputError(f"{error}{repeat}") from None
        found.append(_NamedRepo(repo, locate(Path.cwd()), False))
    return found


def _fetch(asked: Sequence[_NamedRepo], update: bool, dry_run: bool, progress: Progress) -> list[WantedRepo]:
    config = valid_config(progress.caller)
    store, planned = Store(config.storage, config.caller), []
    for repo, source, is_listed, variables in asked:
        fetcher, pins = (
            Fetcher(config, optional_secrets(HUB_TOKENS, source, config.caller), progress, variables),
            Pins(source.project, store.root, config.caller),
        )
        commit = None if update else pins.get(repo)
        planned.append((fetcher, fetcher.resolve(repo, commit, may_be_old=not update), pins, is_listed))
    if not dry_run:
        store.create()
        with store.in_use():
            for fetcher, wanted, pins, is_listed in planned:
                fetcher.fetch(wanted, moves_branch=update or not pins.get(wanted.repo))
                if (is_listed or pins.get(wanted.repo)) and pins.set(wanted.repo, wanted.commit):
                    progress.step(
                        "pin", f"{wanted.repo.repo} is now at {wanted.commit[:7]} in {for_display(pins.file)}"
                    )
    return [wanted for _, wanted, _, _ in planned]


def _copy_out(wanted: WantedRepo, folder: Path) -> None:
    """Make real copies, not links, so that the user may change them or move them elsewhere."""
    todo = [file for file in wanted.files if not _is_copy(folder / file.path, wanted.snapshot / file.path)]
    if taken := [folder / file.path for file in todo if os.path.lexists(folder / file.path)]:
        raise InputError(f"{for_display(taken[0])} exists, and differs. Remove it, or choose another --local-dir.")
    folder.mkdir(parents=True, exist_ok=True)
    needed, free = sum(file.size for file in todo), shutil.disk_usage(folder).free
    if needed > free:
        raise InputError(f"The copy needs {describe_bytes(needed)}, and {folder} has {describe_bytes(free)} free.")
    for file in todo:
        target = folder / file.path
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{target.name}.tmp")
        copy_file(wanted.snapshot / file.path, partial)
        partial.replace(target)


def list_cache(request: None, ui: Progress) -> CacheContent:
    root = cache.cache_root(valid_config(ui.caller))
    return CacheContent(root, [(found, sum(cache.blobs_of(found.folder).values())) for found in cache.snapshots(root)])


def convert(request: ConvertRequest, progress: Progress) -> Conversion:
    typed, out = request
    source = Path(typed)
    if not source.exists():
        config, repo = valid_config(progress.caller), Repo("model", typed)
        entry = cache.CachedRepo(cache.cache_root(config), repo)
        commit = Pins(locate(Path.cwd()).project, config.storage, progress.caller).get(repo) or entry.ref("main")
        if not commit or not entry.snapshot(commit).is_dir():
            raise InputError(f"There is no file {typed}, and no such model in the cache. `hpckit hf list` shows those.")
        if not out:
            raise InputError(f"{typed} is in the cache, whose files must not change. Add --out DIR.")
        source = entry.snapshot(commit)
    import hpckit.hub.convert

    files, tensors, tied = hpckit.hub.convert.convert(source, out, progress)
    return Conversion(files, Path.cwd(), tensors, tied)


def _is_copy(path: Path, original: Path) -> bool:
    import filecmp

    return path.is_file() and filecmp.cmp(path, original, shallow=False)
