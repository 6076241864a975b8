"""What a job notes about itself, as lines of `EPOCH KIND WORDS...`.

The script notes `start JOB NODE`, `signal NAME` and `exit CODE`. The local scheduler adds `wait REASON` and
`end STATE [REASON]`, and `hpckit cancel` adds `cancel USER`. All tasks of an array write to the one file.
"""

import time
from pathlib import Path
from typing import NamedTuple

from hpckit.runs.status import Status


class Event(NamedTuple):
    time: int
    words: list[str]


class Events:
    """The last event of each kind. For an array: its first start, and an exit with a failure if there is one."""

    def __init__(self, path: Path, is_array: bool = False) -> None:
        try:
            text = path.read_text(errors="replace")
        except OSError:
            text = ""
        self._last: dict[str, Event] = {}
        running = 0
        for line in text.split("\n")[:-1]:  # a line without its end is still being written
            words = line.split()
            if len(words) < 3 or not words[0].isdecimal():
                continue
            kind, event = words[1], Event(int(words[0]), words[2:])
            running += (kind == "start") - (kind == "exit")
            if kind == "start" and not is_array:  # a requeue: how the attempt before it ended does not count
                self._last.pop("exit", None)
                self._last.pop("signal", None)
            if is_array and kind in self._last and (kind == "start" or event.words == ["0"]):
                event = self._last[kind] if kind == "start" else self._last[kind]._replace(time=event.time)
            self._last[kind] = event
        if is_array and running > 0 and self.exit_code == 0:
            del self._last["exit"]

    def get(self, kind: str) -> Event | None:
        return self._last.get(kind)

    @property
    def has_ended(self) -> bool:
        return "exit" in self._last or "end" in self._last

    @property
    def exit_code(self) -> int | None:
        """None if the scheduler ended the program, as the code is then not the program's own."""
        exit_ = self.get("exit")
        return int(exit_.words[0]) if exit_ and exit_.words[0].isdecimal() and not self.get("signal") else None

    def status(self, state: str | None = None, reason: str | None = None) -> Status:
        """The status by the job's own account. It cannot tell a job that was killed from one that still runs."""
        start, end = self.get("start"), self.get("end") or self.get("exit") or self.get("signal")
        if state is None and self.exit_code is not None:
            state = "FAILED" if self.exit_code else "COMPLETED"
        status = Status(state or ("RUNNING" if start else "PENDING"), reason)
        if start:
            status = status._replace(started=start.time, nodes=start.words[-1])
        if status.finished:
            status = status._replace(exit_code=self.exit_code, ended=end.time if end else None)
        return status


def note(path: Path, *words: str) -> None:
    with open(path, "a") as file:
        file.write(f"{int(time.time())} {' '.join(words)}\n")
