"""Results in a data set on the Hugging Face Hub.

Each run has a folder, runs/ID_TIME_UUID. An upload takes many commits, so its manifest is written last, and names
the commit that has all its files. A folder without one is incomplete.
"""

import json
import re
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub as hub
from huggingface_hub import errors

from hpckit.errors import HpckitError, InputError
from hpckit.files import file_digest
from hpckit.hub.cache import File
from hpckit.hub.huggingface import HuggingFace
from hpckit.progress import Progress
from hpckit.results.bundle import Item
from hpckit.spec.repos import Repo
from hpckit.spec.units import describe_bytes

FORMAT = 1
MANIFEST_NAME = "hpckit-results.json"
_FOLDER = re.compile(r"runs/(.+)_([0-9]{8}T[0-9]{6})_([0-9a-f]{8})")
_FILES_IN_A_COMMIT = 250
_BYTES_IN_A_COMMIT = 5 * 1024**3
_CARD = """---
tags: [hpckit]
viewer: false
---
# Results

Each folder under `runs/` holds one run. To fetch it: `hpckit results pull RUN --repo {repo}`
"""


class PushedRun(NamedTuple):
    path: str
    id: str
    time: str
    uuid: str  # its start


class Manifest(NamedTuple):
    uuid: str
    commit: str  # that has all the files
    state: str | None
    items: list[Item]


class Repository:
    def __init__(self, name: str, token: str | None) -> None:
        hub.utils.disable_progress_bars()  # type: ignore[attr-defined]
        self.name, self._remote = name, HuggingFace(Repo("dataset", name), None, token)
        self._api = self._remote.api

    def url(self, entry: PushedRun) -> str:
        from urllib.parse import quote

        return f"{self._api.endpoint}/datasets/{self.name}/tree/main/{quote(entry.path)}"

    @staticmethod
    def takes(path: str) -> bool:
        return ".cache" not in path.split("/") and not re.search("[\ud800-\udfff]", path)

    def exists(self) -> bool:
        with self._remote.explained():
            return bool(self._api.repo_exists(self.name, repo_type="dataset"))

    def entries(self) -> list[PushedRun]:
        """Oldest first."""
        commit = self._remote.newest_commit()
        with self._remote.explained():
            try:
                paths = [
                    item.path
                    for item in self._api.list_repo_tree(self.name, "runs", repo_type="dataset", revision=commit)
                ]
            except errors.EntryNotFoundError:
                return []
        found = [PushedRun(match[0], *match.groups()) for match in map(_FOLDER.fullmatch, paths) if match]
        return sorted(found, key=lambda entry: entry.time)

    def complete(self, entries: Sequence[PushedRun]) -> set[PushedRun]:
        by_manifest, found = {f"{entry.path}/{MANIFEST_NAME}": entry for entry in entries}, set()
        for start in range(0, len(by_manifest), 100):
            with self._remote.explained():
                listed = self._api.get_paths_info(
                    self.name, list(by_manifest)[start : start + 100], repo_type="dataset"
                )
            found |= {by_manifest[item.path] for item in listed}
        return found

    def manifest(self, entry: PushedRun) -> Manifest:
        try:
            stored = dict(json.loads(self._remote.read("main", f"{entry.path}/{MANIFEST_NAME}")))
            if stored["format"] > FORMAT:
                raise InputError(f"{entry.id} was pushed by a later hpckit. Upgrade to pull it.")
            items = [Item(str(f["path"]), "", int(f["size"]), str(f["sha256"]), f["link"]) for f in stored["files"]]
            return Manifest(stored["uuid"], stored["commit"], stored.get("state"), items)
        except (ValueError, KeyError, TypeError):
            raise HpckitError(f"The list of {entry.id}'s files on the Hub is damaged. Push it again.") from None

    def download(self, entry: PushedRun, commit: str, items: Sequence[Item], folder: Path, progress: Progress) -> None:
        done, total = 0, sum(item.size for item in items)
        for item in items:
            progress.status(f"fetching {describe_bytes(done)} of {describe_bytes(total)}")
            (target := folder / item.path).parent.mkdir(parents=True, exist_ok=True)
            if target.exists() and target.stat().st_size == item.size and file_digest(target) == item.stamp:
                continue
            (partial := folder / f".{re.sub('[^0-9a-f]', '', item.stamp)}.partial").touch()
            self._remote.download(
                commit, File(f"{entry.path}/{item.path}", item.size, item.stamp), partial, threading.Event()
            )
            if partial.stat().st_size < item.size:
                raise HpckitError(f"The download of {item.path} broke off. Run it again to go on.")
            if file_digest(partial) != item.stamp:
                partial.unlink()
                raise HpckitError(f"{item.path} arrived damaged. Run it again.")
            partial.replace(target)
            done += item.size

    def open_for_upload(self, private: bool) -> bool:
        """Makes it if need be. Gives whether it is private."""
        with self._remote.explained():
            try:
                return bool(self._api.repo_info(self.name, repo_type="dataset", timeout=10).private)
            except errors.RepositoryNotFoundError:
                pass
        with self._remote.explained(writes=True):
            self._api.create_repo(self.name, repo_type="dataset", private=private, exist_ok=True)
        self._commit({"README.md": _CARD.format(repo=self.name).encode()}, "Describe the repository")
        return private

    def upload(self, facts: Mapping[str, Any], items: Sequence[Item], card: str, progress: Progress) -> PushedRun:
        """The Hub does not take a file again that it has, so an upload that broke off goes on."""
        stamp, uuid = time.strftime("%Y%m%dT%H%M%S", time.gmtime(facts["created"])), facts["uuid"][:8]
        new = PushedRun(f"runs/{facts['id']}_{stamp}_{uuid}", facts["id"], stamp, uuid)
        entry = next((old for old in self.entries() if (old.id, old.uuid) == (new.id, new.uuid)), new)
        files, done = [item for item in items if item.link is None], 0
        total, batch, commit = sum(item.size for item in files), list[Item](), ""
        for item in files:
            batch.append(item)
            if item is files[-1] or len(batch) == _FILES_IN_A_COMMIT or sum(i.size for i in batch) > _BYTES_IN_A_COMMIT:
                progress.status(f"uploading {describe_bytes(done)} of {describe_bytes(total)}")
                commit = self._add(entry, batch)
                done, batch = done + sum(i.size for i in batch), []
        listed = [{"path": item.path, "size": item.size, "sha256": item.stamp, "link": item.link} for item in items]
        manifest = json.dumps({"format": FORMAT, **facts, "commit": commit, "files": listed}, indent=1)
        last = {MANIFEST_NAME: manifest} | (
            {} if any(item.path == "README.md" for item in items) else {"README.md": card}
        )
        self._commit(
            {f"{entry.path}/{name}": text.encode(errors="replace") for name, text in last.items()},
            f"Complete {entry.id}",
        )
        return entry

    def _add(self, entry: PushedRun, batch: Sequence[Item]) -> str:
        """What the Hub has afterwards is compared with what was screened."""
        by_path = {f"{entry.path}/{item.path}": item for item in batch}
        states = {item.source: _state(item.source) for item in batch}
        commit = self._commit({path: item.source for path, item in by_path.items()}, f"Add files of {entry.id}")
        with self._remote.explained():
            listed = self._api.get_paths_info(self.name, list(by_path), repo_type="dataset", revision=commit)
        sizes = {file.path: getattr(file, "size", None) for file in listed}
        for path, item in by_path.items():
            if path not in sizes:
                raise InputError(f"{self.name} did not take {item.path}. Check the repository's .gitignore.")
            if sizes[path] != item.size or _state(item.source) != states[item.source]:
                raise HpckitError(f"{item.path} changed during the upload. Push again once nothing writes to it.")
        return commit

    def _commit(self, files: Mapping[str, str | bytes], message: str) -> str:
        operations = [hub.CommitOperationAdd(path, content) for path, content in files.items()]
        pauses = [1, 3, 9]
        with self._remote.explained(writes=True):
            while True:
                try:
                    return self._api.create_commit(
                        self.name, operations, commit_message=message, repo_type="dataset"
                    ).oid
                except errors.HfHubHTTPError as error:
                    if error.response.status_code not in (409, 412) or not pauses:  # another job committed just then
                        raise
                    time.sleep(pauses.pop(0))
                    operations = [hub.CommitOperationAdd(path, content) for path, content in files.items()]


def _state(path: str) -> tuple[int, int]:
    status = Path(path).stat()
    return status.st_size, status.st_mtime_ns
