"""On a host: the copy of another machine's project. Only what was sent, and is unchanged since, is ever replaced."""

import os
import shutil
import stat
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from hpckit.remote.messages import RemoteFile, SyncPlan
from hpckit.snapshot.inputs import Roles
from hpckit.snapshot.listing import LARGE_FILE_BYTES, Listing
from hpckit.snapshot.sync_note import FileManifest, SentFile, SyncNote
from hpckit.snapshot.walk import parents
from hpckit.spec.experiment import DATA_FOLDERS
from hpckit.spec.project import Source
from hpckit.standalone.manifest import file_sha256

_CHECKPOINTS = (".pt", ".pth", ".ckpt", ".safetensors", ".gguf", ".h5", ".onnx", ".msgpack", ".distcp")  # not code


class ProjectCopy:
    def __init__(self, storage: Path, key: str, name: str) -> None:
        self.root = Path(os.path.realpath(storage / "projects" / key / name))
        self.lock = self.root.with_name(".hpckit-lock")

    def compare(self, manifest: FileManifest) -> SyncPlan:
        """Delete the code that the project no longer has. Return what must be sent, and what has changed here."""
        self.root.mkdir(parents=True, exist_ok=True)
        self._synced, self._manifest, self._signatures = (
            SyncNote.read(self.root),
            manifest,
            {**manifest["code"], **manifest["data"]},
        )
        self._usable: dict[str, bool] = {"": True}
        files, inputs = self._synced.files, tuple(f"{top}/" for top in manifest["inputs"])
        for path, sent in files.items():
            if path in self._signatures:
                files[path] = sent._replace(is_data=path in manifest["data"])
            elif f"{path}/".startswith(inputs) and not (
                path.endswith(".py") and os.path.dirname(path) in manifest["folders"]
            ):
                files[path] = sent._replace(is_data=True)
        # Data is never deleted unasked: queued jobs read it, and this may be its only copy by now.
        absent = sorted(files.keys() - self._signatures.keys())
        self._remove([path for path in absent if not files[path].is_data])
        self._remove_links_and_folders()
        to_send, doubtful, blocked = [], {}, set()
        for path, original in self._signatures.items():
            known = files.get(path)
            if not self._make_folder(os.path.dirname(path)):
                blocked.add(self._blocker(path))
            elif not (copy := self._state_of(path)):
                to_send.append(path)
            elif known and (known.original, known.copy) == (original, copy):
                continue
            elif known and _is_as_sent(known, copy):
                to_send.append(path)
            else:
                if path in manifest["data"]:  # The host's own data stands in for whatever the caller has.
                    changed = bool(known and not known.is_hosts_own and known.original != original)
                else:
                    changed = not known or known.original != original
                doubtful[path] = self._describe(path, changed)
        self._place_links_and_folders()
        left_over = [p for p in absent if p in files and f"{p}/".startswith(inputs) and not files[p].is_hosts_own]
        if not manifest["skips_data"]:
            # Where a whole input is missing on the other machine, this copy is all that there is, and jobs use it.
            held = {*manifest["folders"], *(folder for path in manifest["data"] for folder in parents(path))}
            present = tuple(f"{top}/" for top in manifest["inputs"] if top in held)
            self._synced.deleted = [path for path in left_over if path.startswith(present)]
        return SyncPlan(str(self.root), shutil.which("rsync"), to_send, doubtful, sorted(blocked), left_over)

    def expect(self, paths: Iterable[str], pruned: Iterable[str]) -> None:
        """Call this before a transfer, so that one which breaks off leaves no file that looks like an edit."""
        self._remove(pruned)
        for path in paths:
            size, changed, _ = self._signatures[path]
            self._synced.files[path] = SentFile(
                None, self._state_of(path), path in self._manifest["data"], [size, changed // 10**9]
            )
        self._synced.save(self.root)

    def received(self, paths: Iterable[str], alike: Mapping[str, list[int]]) -> None:
        """`alike` were not sent, as they are the same at both ends. It has the sender's state of each."""
        for path in paths:
            self._synced.files[path] = SentFile(
                self._signatures[path], self._state_of(path), path in self._manifest["data"]
            )
        for path, original in alike.items():
            is_data = path in self._manifest["data"]
            known = self._synced.files.get(path)
            is_own = is_data and (not known or known.is_hosts_own)
            self._synced.files[path] = SentFile(original, self._state_of(path), is_data, is_hosts_own=is_own)
        self._synced.save(self.root)

    def mark_returned(self, path: str) -> None:
        """Note that a file was sent back to the caller, so that the next sync may replace it."""
        synced = SyncNote.read(self.root)
        synced.files[path] = SentFile(None, self._state_of(path), False)
        synced.save(self.root)

    def made_here(self) -> dict[str, RemoteFile]:
        """Return the code that was created here, and not sent."""
        self._synced.save(self.root)
        inputs = {name for name in DATA_FOLDERS if (self.root / name).is_dir()}
        files = Listing(Source(self.root, self.root), Roles(inputs), self.root.parents[2]).files.keys()
        made = files - self._signatures.keys() - self._synced.files.keys()
        return {path: self._describe(path) for path in made if not path.endswith(_CHECKPOINTS)}

    def _describe(self, path: str, original_changed: bool = True) -> RemoteFile:
        status = os.lstat(self.root / path)
        is_code = status.st_size <= LARGE_FILE_BYTES and path not in self._manifest["data"]
        may_be_alike = path in self._signatures and self._signatures[path][0] == status.st_size
        is_hashed = stat.S_ISREG(status.st_mode) and (is_code or may_be_alike)
        return RemoteFile(status.st_size, file_sha256(self.root / path) if is_hashed else None, original_changed)

    def _state_of(self, path: str) -> list[int] | None:
        try:
            status = os.lstat(f"{self.root}/{path}")
        except OSError:
            return None
        return [status.st_size, status.st_mtime_ns]

    def _remove(self, paths: Iterable[str]) -> None:
        for path in paths:
            sent, copy, file = self._synced.files.pop(path), self._state_of(path), self.root / path
            if copy and _is_as_sent(sent, copy) and os.path.realpath(file.parent) == str(file.parent):
                with suppress(OSError):
                    file.unlink()

    def _remove_links_and_folders(self) -> None:
        for path, target in self._synced.links.items():
            with suppress(OSError):
                if self._manifest["links"].get(path) != target and os.readlink(self.root / path) == target:
                    os.unlink(self.root / path)
        for path in sorted(set(self._synced.folders).difference(self._manifest["folders"]), reverse=True):
            if os.path.realpath(folder := self.root / path) == str(folder):
                shutil.rmtree(folder / "__pycache__", ignore_errors=True)
                with suppress(OSError):
                    folder.rmdir()

    def _place_links_and_folders(self) -> None:
        for path in self._manifest["folders"]:
            self._make_folder(path)
        for path, target in self._manifest["links"].items():
            if self._make_folder(os.path.dirname(path)) and not os.path.lexists(self.root / path):
                os.symlink(target, self.root / path)
        self._synced.take_facts(self._manifest)

    def _make_folder(self, path: str) -> bool:
        """Returns False where the user has put a link instead, such as to the cluster's own copy of a data set."""
        if path not in self._usable:
            self._usable[path] = self._make_folder(os.path.dirname(path))
            if self._usable[path]:
                try:
                    self._usable[path] = stat.S_ISDIR(os.lstat(self.root / path).st_mode)
                except FileNotFoundError:
                    os.mkdir(self.root / path)
        return self._usable[path]

    def _blocker(self, path: str) -> str:
        while not self._usable[os.path.dirname(path)]:
            path = os.path.dirname(path)
        return path


def _is_as_sent(sent: SentFile, copy: list[int]) -> bool:
    """rsync renames whole files into place, and keeps their times."""
    return not sent.is_hosts_own and (copy == sent.copy or [copy[0], copy[1] // 10**9] == sent.arriving)
