"""Making the Arrow tables of a data set, with the job's own version of `datasets`.

Offline, `load_dataset` looks for these tables, and not for the files from the Hub.
"""

import json
from pathlib import Path

from hpckit.backends.request import JobRequest
from hpckit.core.submit.job_shell import run_in_environment
from hpckit.errors import HpckitError
from hpckit.hub.fetch import WantedRepo
from hpckit.script.prepared import AssetPaths
from hpckit.spec.experiment import ENVIRONMENT_KEYS
from hpckit.standalone import make_tables
from hpckit.util import locks
from hpckit.util.files import mark_used, remove_tree, short_hash
from hpckit.util.progress import Progress


def tables_folder(storage: Path, wanted: WantedRepo, request: JobRequest, prefix: Path | None) -> Path:
    experiment = request.experiment
    # An env that hpckit has not built is known only by the settings that choose it.
    settings = [
        *(experiment.to_json().get(key) for key in ENVIRONMENT_KEYS),
        experiment.modules,
        str(request.source.folder),
    ]
    maker = str(prefix) if prefix else settings
    asked = [str(wanted.snapshot), wanted.repo.config, [file.path for file in wanted.files], maker]
    return storage / "tables" / short_hash(json.dumps(asked))


def provide_tables(
    folder: Path, wanted: WantedRepo, request: JobRequest, prefix: Path | None, progress: Progress
) -> None:
    if not (folder / "complete").exists():
        with locks.exclusive(folder.with_suffix(".lock"), lambda: progress.status(f"waiting for {wanted.repo.repo}")):
            if not (folder / "complete").exists():
                _make(folder, wanted, request, prefix, progress)
    mark_used(folder)


def configurations(folder: Path) -> dict[str, Path]:
    """The folder of each configuration, by its path in a cache of `datasets`."""
    if not (folder / "complete").exists():
        return {}
    return {f"{path.parent.name}/{path.name}": path for path in folder.glob("tables/*/*/") if path.is_dir()}


def _make(folder: Path, wanted: WantedRepo, request: JobRequest, prefix: Path | None, progress: Progress) -> None:
    repo = wanted.repo
    remove_tree(folder)
    # Link only the chosen files, because the snapshot also has what others have fetched.
    # The tables are named after this folder.
    source = folder / "source" / repo.repo.rpartition("/")[2]
    for file in wanted.files:
        (source / file.path).parent.mkdir(parents=True, exist_ok=True)
        (source / file.path).symlink_to(wanted.snapshot / file.path)
    argv = ("python3", make_tables.__file__, str(source), str(folder), repo.repo, wanted.commit, *repo.config)
    paths = AssetPaths(prefix, {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "scratch")})
    if request.experiment.container:  # It mounts these.
        needed = (folder, wanted.snapshot.parent.parent, Path(make_tables.__file__))
        paths = paths._replace(variables={**paths.variables, "HPCKIT_RUN_CACHES": ":".join(map(str, needed))})
    doing = f"making the tables of {repo.repo}"
    progress.status(doing)
    done = run_in_environment(request, paths, argv, {}, lambda line: progress.status(f"{doing}: {line}"))
    if not done.code:
        (folder / "complete").touch()
        return
    remove_tree(folder)
    if done.code == make_tables.NO_LIBRARY:
        progress.warn(f"The job's Python has no `datasets`, so {repo.repo} is there only as files.")
    elif not repo.config and any("DataFilesNotFoundError" in line for line in done.lines):
        progress.warn(f"{repo.repo} has no files that `load_dataset` reads, so it is there only as files.")
    else:
        raise HpckitError(f"`load_dataset` cannot read {repo.repo}. Check `config` and `include`:\n{done.tail(3)}")
