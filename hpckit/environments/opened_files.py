"""Notices which files of a folder are opened, with Linux's inotify.

Access times would be simpler, but shared storage often keeps none. inotify sees the processes of this machine only.
"""

import os
import select
import struct
import sys
import threading
from collections.abc import Iterable
from pathlib import Path

_OPENED, _QUEUE_OVERFLOW, _IS_FOLDER = 0x20, 0x4000, 0x40000000  # from inotify(7)
_EVENT = struct.Struct("iIII")


class OpenedFiles:
    """Watches the folders that are under `root` now, or only the given ones, until `stop` is called."""

    def __init__(self, root: Path, folders: Iterable[Path] | None = None) -> None:
        import ctypes

        self._folders: dict[int, str] = {}
        self._opened: set[str] = set()
        self._stopped = threading.Event()
        self._reader = threading.Thread(target=self._read, daemon=True)
        libc = ctypes.CDLL(None)
        self._descriptor = libc.inotify_init1(os.O_CLOEXEC) if sys.platform == "linux" else -1
        self._is_complete = self._descriptor >= 0
        if not self._is_complete:
            return
        if folders is None:
            folders = (Path(folder) for folder, _, _ in os.walk(root))
        for folder in folders:
            watch = libc.inotify_add_watch(self._descriptor, os.fsencode(folder), _OPENED)
            self._folders[watch] = os.path.relpath(folder, root)
            self._is_complete &= watch >= 0
        self._reader.start()

    def stop(self) -> set[str] | None:
        """Return the paths, relative to the root, or None if the system could not report them all."""
        self._stopped.set()
        if self._reader.is_alive():
            self._reader.join()
        return self._opened if self._is_complete else None

    def _read(self) -> None:
        with open(self._descriptor, "rb", buffering=0) as events:
            while True:
                is_last = self._stopped.is_set()
                while select.select([events], [], [], 0 if is_last else 0.1)[0]:
                    self._add(events.read(2**16))
                if is_last:
                    return

    def _add(self, events: bytes) -> None:
        start = 0
        while start < len(events):
            watch, kind, _, length = _EVENT.unpack_from(events, start)
            start += _EVENT.size + length
            if kind & _QUEUE_OVERFLOW:
                self._is_complete = False
            elif kind & _OPENED and not kind & _IS_FOLDER:
                name = os.fsdecode(events[start - length : start].rstrip(b"\0"))
                self._opened.add(os.path.normpath(f"{self._folders[watch]}/{name}"))
