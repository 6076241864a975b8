"""A sweep's journal: a line of JSON whenever something happens to a trial, appended under a lock."""

import fcntl
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from hpckit.runs.run import JOURNAL_NAME, Run

Entry = dict[str, Any]


class Journal:
    """`trials` has, by number, the latest of each key. `rungs` has ASHA's reports, in order."""

    def __init__(self, sweep: Run) -> None:
        self.file, self.round = Path(sweep.dir, JOURNAL_NAME), sweep.resumes
        layout = sweep.record["layout"]
        self._again = set(layout["again"] or ()) if layout else set()
        self.trials: dict[int, Entry] = {}
        self.rungs: list[Entry] = []
        self.halt: Entry | None = None
        self._offset = 0
        self._held: IO[bytes] | None = None
        self.read()

    def read(self) -> None:
        with suppress(FileNotFoundError), open(self.file, "rb") as file:
            self._take_in(file)

    def state(self, number: int) -> str:
        entry = self.trials.get(number)
        is_repeated = entry and entry["round"] < self.round and number in self._again
        return str(entry["state"]) if entry and not is_repeated else "PENDING"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """What was read is then up to date, on NFS too."""
        self.read()
        with open(self.file, "a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            self._take_in(file)
            self._held = file
            try:
                yield
            finally:
                self._held = None

    def add(self, **entry: Any) -> None:
        if not self._held:
            with self.locked():
                return self.add(**entry)
        is_torn = self._held.seek(0, 2) > self._offset  # by a node that died in the middle of a line
        self._held.write(
            b"\n" * is_torn + json.dumps({**entry, "round": self.round}, separators=(",", ":")).encode() + b"\n"
        )
        self._held.flush()
        return self._take_in(self._held)

    def _take_in(self, file: IO[bytes]) -> None:
        file.seek(self._offset)
        while (block := b"".join(file.readlines(1024**2))) and (whole := block[: block.rfind(b"\n") + 1]):
            self._offset += len(whole)
            for entry in _entries(whole):
                if "rung" in entry:
                    self.rungs.append(entry)
                elif "halt" in entry:
                    self.halt = entry if entry["round"] == self.round else None
                else:
                    self.trials.setdefault(entry["trial"], {}).update(entry)


def _entries(lines: bytes) -> list[Entry]:
    with suppress(ValueError):
        return list(json.loads(b"[" + lines[:-1].replace(b"\n", b",") + b"]"))
    found = []
    for line in lines.splitlines():
        with suppress(ValueError):
            found.append(json.loads(line))
    return found
