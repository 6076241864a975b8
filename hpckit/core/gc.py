"""What storage holds beside runs, and removing what nothing needs. No run's folder is ever touched."""

import json
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

from hpckit.backends.table import Feature
from hpckit.core.prepare import prepared_clones
from hpckit.core.status import runs_and_steps
from hpckit.environments.cache import EnvCache
from hpckit.environments.registry import environment_for
from hpckit.errors import HpckitError
from hpckit.hub import cache
from hpckit.runs.kinds import SCRIPT_NAME
from hpckit.runs.record import Assets
from hpckit.runs.run import Run
from hpckit.runs.store import Store, split_id
from hpckit.snapshot.git_copy import stored_folder
from hpckit.snapshot.outputs import load_manifest
from hpckit.spec.config import valid_config
from hpckit.spec.experiment import resolve_path
from hpckit.spec.problems import BadValue
from hpckit.spec.project import RECORD_NAME
from hpckit.spec.states import State
from hpckit.standalone.manifest import sorted_entries
from hpckit.util import locks
from hpckit.util.files import disk_usage, remove_tree
from hpckit.util.progress import Progress

_SMALL = 1024**2  # bytes


class Stored(NamedTuple):
    kind: str  # code, data, env, model, dataset, tables, view or cache
    name: str
    path: Path
    size: int
    last_used: float
    kept_for: str | None  # why it stays; None if it can go


class GcRequest(NamedTuple):
    older_than: int  # seconds
    kinds: Sequence[str] = ()  # with none, every kind
    remove: bool = False
    only: set[Path] | None = None  # what the user has agreed to remove


def collect(request: GcRequest, progress: Progress) -> list[Stored]:
    """Return everything that is stored. With `remove`, the items that have no `kept_for` are deleted."""
    older_than, kinds, remove, only = request
    config = valid_config(progress.caller)
    store = Store(config.storage, config.caller)
    if not store.root.is_dir():
        return []
    wait = "waiting for commands that are using storage"
    with locks.exclusive(store.use_lock, lambda: progress.status(wait)) if remove else nullcontext():
        items = list(_Survey(store, cache.cache_root(config), time.time() - older_than, progress).items())
        for index, item in enumerate(items):
            is_asked_for = (not kinds or item.kind in kinds) and (only is None or item.path in only)
            if not item.kept_for and not is_asked_for:
                items[index] = item._replace(kept_for="not asked for")
            elif not item.kept_for and not kinds and item.kind == "code" and split_id(item.name) and item.size < _SMALL:
                items[index] = item._replace(kept_for="for rerun, as it frees next to nothing")
            elif remove and not item.kept_for:
                progress.status(f"removing the {item.kind} of {item.name}")
                _remove(item, store)
        if remove:
            _remove_orphaned_secrets(store)
    return items


def _remove_orphaned_secrets(store: Store) -> None:
    """Delete the secrets of runs whose folders were deleted. The others are deleted when their run ends."""
    runs = set(store.ids())
    for entry in sorted_entries(str(store.root / "secrets")):
        if runs.isdisjoint([entry.name, re.sub(r"(\.[0-9]+)?\.env\.[0-9]+$", "", entry.name)]):
            Path(entry.path).unlink(missing_ok=True)


class _Survey:
    def __init__(self, store: Store, hub: Path, cutoff: float, progress: Progress) -> None:
        self.store, self.hub, self.cutoff = store, hub, cutoff
        self.needed: dict[Path, str] = {}
        self.code_used: dict[Path, tuple[float, str]] = {}
        self.data_used: dict[str, tuple[bool, float, str, str | None]] = {}  # by key, for the run that counts most
        self.scripts: dict[str, str] = {}  # of runs with no record, whose jobs may be queued all the same
        unseen = set(store.ids())
        for file, assets in prepared_clones(store):
            self._need(assets, f"prepared in {file.parent.parent}")
        for run, status in runs_and_steps(store, progress):
            unseen.discard(run.id)
            code = _code_folders(run)
            for folder in code:
                use = (status.ended or run.record["created"], run.id)
                self.code_used[folder] = max(use, self.code_used.get(folder, use))
            reason = f"needed to resume {run.id}" if status.finished else f"needed by {run.id}"
            is_needed = not status.finished or (
                status.state != State.COMPLETED and code and run.supports(Feature.SHARED_STORAGE)
            )
            if is_needed:
                self.needed |= dict.fromkeys(code, reason)
                self._need(run.record.get("provisions"), reason)
                self._need_named_envs(run, reason)
            if run.record["code"] and (is_needed or run.record["code"].get("stored")):  # empty files have no size
                self._note_data(run, status.ended or run.record["created"], reason if is_needed else None)
        for folder in (store.runs / run_id for run_id in sorted(unseen)):
            if (folder / RECORD_NAME).exists():
                raise HpckitError(
                    f"hpckit cannot tell what {folder.name} needs, so nothing is removed. "
                    f"Once it has ended, move {folder} away."
                )
            with suppress(OSError):
                self.scripts[folder.name] = (folder / SCRIPT_NAME).read_text(errors="replace")

    def _need_named_envs(self, run: Run, reason: str) -> None:
        """A built env may be named by its path: under `venv` or `conda`, in a command or a script, or on PATH."""
        text = json.dumps(run.record)
        if run.batch:
            with suppress(OSError):
                text += run.own_script.read_text(errors="replace")
        if run.experiment.environment_key:
            with suppress(BadValue):  # The path may be a link, or have a variable.
                text += os.path.realpath(resolve_path(environment_for(run.experiment).value, run.source.folder))
        for key in re.findall(r"\benvs/([0-9a-f]{16})\b", text):
            self.needed[EnvCache(self.store.root).prefix(key)] = reason

    def _note_data(self, run: Run, used: float, reason: str | None) -> None:
        manifest = load_manifest(run)
        if not manifest:
            return
        for key, _, _ in manifest.stored.values():
            use = (reason is not None, used, run.id, reason)
            self.data_used[key] = max(use, self.data_used.get(key, use))

    def _data(self) -> Iterator[Stored]:
        """One item for each file under storage/data. One that a run's folder links to would free nothing."""
        for entry in sorted_entries(str(self.store.data)):
            status = entry.stat(follow_symlinks=False)
            _, used, name, reason = self.data_used.get(entry.name, (False, status.st_mtime, entry.name, None))
            size = disk_usage(Path(entry.path)) if entry.is_dir() else status.st_size
            item = self._item("data", name, Path(entry.path), size, used)
            if not reason and not entry.is_dir() and status.st_nlink > 1:
                reason = "in a run's folder too"
            yield item._replace(kept_for=reason or item.kept_for)

    def _need(self, assets: Assets | None, reason: str) -> None:
        if not assets:
            return
        paths = [self.store.root / folder for folder in assets["folders"]]
        paths += [EnvCache(self.store.root).prefix(assets["env"])] if assets["env"] else []
        for hub in (self.hub, self.store.root / "hub"):
            paths += [hub / cache.folder_name(p["kind"], p["repo"]) / "snapshots" / p["commit"] for p in assets["hub"]]
        self.needed |= dict.fromkeys(paths, reason)

    def items(self) -> Iterator[Stored]:
        root, env_cache = self.store.root, EnvCache(self.store.root)
        for folder in (*sorted(root.glob("code/*")), *sorted(root.glob("git/*"))):
            used, name = self.code_used.get(folder, (folder.stat().st_mtime, folder.name))
            yield self._item("code", name, folder, _unshared_size(folder), used)
        yield from self._data()
        yield from (self._folder("data", "the home of `prepare`", folder) for folder in sorted(root.glob("homes/*")))
        for key in env_cache.keys():  # noqa: SIM118
            if env := env_cache.describe(key):
                yield self._item("env", env.source, env.prefix, env.size, env.last_used)
            else:
                yield self._folder("env", "unfinished build", env_cache.prefix(key))
        for hub in dict.fromkeys((self.hub, root / "hub")):
            yield from self._models(hub)
        for folder in sorted(path for path in root.glob("tables/*") if path.is_dir()):
            yield self._folder("tables", ", ".join(path.name for path in folder.glob("source/*")), folder)
        yield from (self._folder("view", "links to pinned models", folder) for folder in sorted(root.glob("views/*")))
        for name in ("conda", "mamba", "pip", "uv", "rattler", "pixi", "tmp"):
            if (folder := root / "cache" / name).is_dir() and any(folder.iterdir()):
                used = max(path.lstat().st_mtime for path in (folder, *folder.iterdir()))
                yield self._item("cache", name, folder, _unshared_size(folder), used)

    def _models(self, hub: Path) -> Iterator[Stored]:
        # Others' jobs cannot be seen from here, so nothing is removed from a cache that they may use.
        is_own = hub == self.store.root / "hub" and not (hub.is_symlink() or (hub.is_dir() and _is_shared(hub)))
        for found in cache.snapshots(hub):
            size = sum(cache.blobs_of(found.folder).values())
            item = self._item(found.kind, f"{found.repo} at {found.commit[:7]}", found.folder, size, found.last_used)
            if not is_own:
                yield item._replace(kept_for="not hpckit's own cache")
            else:
                yield item if found.was_fetched else item._replace(kept_for="not fetched by hpckit")
        if not is_own:
            return
        for partial in sorted(hub.glob("*/blobs/*.hpckit-partial")):
            status = partial.stat()
            name = partial.parent.parent.name.partition("--")[2].replace("--", "/")
            yield self._item("cache", f"an unfinished download of {name}", partial, status.st_size, status.st_mtime)

    def _folder(self, kind: str, name: str, folder: Path) -> Stored:
        return self._item(kind, name, folder, disk_usage(folder), folder.stat().st_mtime)

    def _item(self, kind: str, name: str, path: Path, size: int, used: float) -> Stored:
        named = (f"needed by {id_}" for id_, text in self.scripts.items() if f"{path.parent.name}/{path.name}" in text)
        kept_for = self.needed.get(path) or next(named, None) or ("used lately" if used > self.cutoff else None)
        return Stored(kind, name, path, size, used, kept_for)


def _code_folders(run: Run) -> list[Path]:
    """The run's frozen code, and the copy of its git history."""
    git = run.record["code"] and run.record["code"].get("git")
    return list(filter(None, [run.code_dir, stored_folder(run.storage, git) if git else None]))


def _is_shared(hub: Path) -> bool:
    """Whether another user has put something in it."""
    return any(path.lstat().st_uid != os.getuid() for path in (hub, *hub.glob("*"), *hub.glob("*/hpckit/*")))


def _unshared_size(folder: Path) -> int:
    """Return what removing it frees. A file that is also linked from a run or an env stays."""
    statuses = (os.lstat(f"{parent}/{name}") for parent, _, names in os.walk(folder) for name in names)
    return sum(status.st_size for status in statuses if status.st_nlink == 1)


def _remove(item: Stored, store: Store) -> None:
    if item.kind == "env":
        EnvCache(store.root).remove(item.path.name)
    elif item.kind in ("model", "dataset"):
        _remove_snapshot(item.path)
    else:  # renamed first, so that a removal which is cut short leaves nothing that looks whole
        remove_tree(item.path.rename(item.path.with_name(f".{os.urandom(6).hex()}.old")))
    if item.kind in ("env", "tables"):
        item.path.with_suffix(".lock").unlink(missing_ok=True)


def _remove_snapshot(snapshot: Path) -> None:
    repo, own = snapshot.parent.parent, cache.blobs_of(snapshot).keys()
    for ref in (path for path in repo.glob("refs/**/*") if path.is_file() and path.read_text() == snapshot.name):
        ref.unlink()
    remove_tree(snapshot)
    for note in (repo / "hpckit").glob(f"{snapshot.name}.*"):
        note.unlink()
    for blob in own - cache.blobs_of(snapshot.parent).keys():
        if blob.parent == (repo / "blobs").resolve():
            blob.unlink()
    with suppress(OSError):
        snapshot.parent.rmdir()
        remove_tree(repo)
