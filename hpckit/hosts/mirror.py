"""On a host: the copy of another machine's project. Only what was sent, and is unchanged since, is ever replaced."""

import json
import os
import shutil
import stat
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpckit.files import file_digest, write_atomically
from hpckit.spec.project import SYNCED_NAME, Source
from hpckit.staging.listing import CHECKPOINTS, DEFAULT_INPUTS, LARGE_FILE_BYTES, Listing
from hpckit.staging.synced import read_synced

_IN_TRANSIT = "in transit"  # for a file's state here: whatever is found is the sender's


class Mirror:
    def __init__(self, storage: Path, key: str, name: str) -> None:
        self.root = Path(os.path.realpath(storage / "projects" / key / name))
        self.lock = self.root.with_name(".hpckit-lock")

    def compare(self, offer: Mapping[str, Any]) -> dict[str, Any]:
        """Clears away what the project no longer has, and says what is to be sent and what is in doubt."""
        self.root.mkdir(parents=True, exist_ok=True)
        self._state = read_synced(self.root)
        self._offer, self._offered = offer, {**offer["code"], **offer["data"]}
        self._usable: dict[str, bool] = {"": True}
        sent = self._state["files"]  # by path: its state there, its state here, and whether it is data
        absent = sent.keys() - self._offered.keys()
        # Data that is not offered may only have been skipped, and queued jobs read it.
        unoffered_data = sorted(path for path in absent if sent[path][2])
        self._remove(absent.difference(unoffered_data))
        self._remove_links_and_folders()
        to_send, doubtful, blocked = [], {}, set()
        for path, there in self._offered.items():
            known = sent.get(path)
            if not self._make_folder(os.path.dirname(path)):
                blocked.add(self._blocker(path))
            elif (here := self._state_of(path)) and not (known and known[1] in (here, _IN_TRANSIT)):
                doubtful[path] = self.describe(path) | {"is_changed_there": not known or known[0] != there}
            elif not here or known[0] != there:
                to_send.append(path)
        self._place_links_and_folders()
        plan = {"send": to_send, "doubtful": doubtful, "blocked": sorted(blocked), "unoffered": unoffered_data}
        return plan | {"folder": [str(self.root), shutil.which("rsync")]}

    def expect(self, paths: Iterable[str], deleted: Iterable[str]) -> None:
        """Before a transfer, so that one which breaks off leaves no file that looks like an edit."""
        self._remove(deleted)
        self._state["files"] |= {path: [None, _IN_TRANSIT, path in self._offer["data"]] for path in paths}
        self._save()

    def received(self, paths: Iterable[str]) -> None:
        for path in paths:
            self._state["files"][path] = [self._offered[path], self._state_of(path), path in self._offer["data"]]
        self._save()

    def disown(self, path: str) -> None:
        """A file that is sent home, so that the next sync may replace it."""
        self._state = read_synced(self.root)
        self._state["files"][path] = [None, self._state_of(path), False]
        self._save()

    def made_here(self) -> dict[str, Any]:
        """The code that was not sent."""
        inputs = {name for name in DEFAULT_INPUTS if (self.root / name).is_dir()}
        self._save()
        files = Listing(Source(self.root, self.root), inputs, self.root.parents[2]).files.keys()
        made = files - self._offered.keys() - self._state["files"].keys()
        return {path: self.describe(path) for path in made if not path.endswith(CHECKPOINTS)}

    def describe(self, path: str) -> dict[str, Any]:
        status = os.lstat(self.root / path)
        is_small = stat.S_ISREG(status.st_mode) and status.st_size <= LARGE_FILE_BYTES
        digest = file_digest(self.root / path) if is_small else None
        return {"size": status.st_size, "mtime": int(status.st_mtime), "digest": digest}

    def _state_of(self, path: str) -> list[int] | None:
        try:
            status = os.lstat(f"{self.root}/{path}")
        except OSError:
            return None
        return [status.st_size, status.st_mtime_ns]

    def _remove(self, paths: Iterable[str]) -> None:
        for path in paths:
            _, here, _ = self._state["files"].pop(path)
            file = self.root / path
            if here in (self._state_of(path), _IN_TRANSIT) and os.path.realpath(file.parent) == str(file.parent):
                with suppress(OSError):
                    file.unlink()

    def _remove_links_and_folders(self) -> None:
        for path, target in self._state["links"].items():
            with suppress(OSError):
                if self._offer["links"].get(path) != target and os.readlink(self.root / path) == target:
                    os.unlink(self.root / path)
        for path in sorted(set(self._state["folders"]).difference(self._offer["folders"]), reverse=True):
            if os.path.realpath(folder := self.root / path) == str(folder):
                shutil.rmtree(folder / "__pycache__", ignore_errors=True)
                with suppress(OSError):
                    folder.rmdir()

    def _place_links_and_folders(self) -> None:
        for path in self._offer["folders"]:
            self._make_folder(path)
        for path, target in self._offer["links"].items():
            if self._make_folder(os.path.dirname(path)) and not os.path.lexists(self.root / path):
                os.symlink(target, self.root / path)
        self._state |= {key: self._offer[key] for key in ("links", "folders", "checkout")}

    def _make_folder(self, path: str) -> bool:
        """False where the user has put a link instead, such as to the cluster's own copy of a data set."""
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

    def _save(self) -> None:
        write_atomically(self.root.with_name(SYNCED_NAME), json.dumps(self._state, separators=(",", ":")))
