"""What a job notes about itself, as lines of `EPOCH KIND WORDS...`.

The script notes `start JOB NODES`, `signal NAME` and `exit CODE`. After a warning it adds `pause CAUSE`, or
`unfinished REASON` if it gets no further attempt. `recover` also adds `pause CAUSE`, and
`avoid NODES ALL_EXCLUDED_NODES` after a node's fault. A restarted job that completes adds `finished JOB`. The local
scheduler adds `wait REASON` and `end STATE [REASON]`, and `hpckit cancel` adds `cancel USER`. A push adds `pushing`,
and `pushed` or `pushed-in-part`. A trial adds `warned`, and a debug session `ready`, `left` and `idle`. A task of an
array ends its lines with `task=INDEX:ITS_OWN_JOB_ID`.
"""

import time
from pathlib import Path
from typing import NamedTuple

from hpckit.runs.status import Attempt, Status
from hpckit.spec.states import FINISHED_STATES, State

EVENTS_NAME = "hpckit-events"
RECOVERED_CAUSES = ("hang", "node_fault")
_KILLED_BY_TERM = 143


class Event(NamedTuple):
    time: int
    words: list[str]


class Task(NamedTuple):
    number: str
    job_id: str
    exit_code: int | None  # None while it runs, and if it died without noting its end


class Events:
    """The events of the last attempt. For a job array, they are those of the first entry in `tasks`."""

    def __init__(self, path: Path, is_own_script: bool = False, task_count: int = 0) -> None:
        try:
            text = path.read_text(errors="replace")
        except OSError:
            text = ""
        self._is_own_script, self.task_count = is_own_script, task_count
        self._earlier: list[dict[str, Event]] = []
        self._by_task: dict[str, dict[str, Event]] = {"": {}}
        for line in text.split("\n")[:-1]:  # a line without its end is still being written
            words = line.split()
            task = words.pop().removeprefix("task=") if words and words[-1].startswith("task=") else ""
            if len(words) < 3 or not words[0].isdecimal():
                continue
            if words[1] == "end" and words[2] not in (*FINISHED_STATES, "trials"):  # two lines got mixed
                continue
            events = self._by_task.setdefault(task, {})
            if words[1] == "start":  # after a requeue, the end of the previous attempt no longer applies
                if "start" in events and not task:
                    self._earlier.append(dict(events))
                for kind in ("exit", "signal", "pause", "unfinished", "wait", "warned", "finished"):
                    events.pop(kind, None)
            events[words[1]] = Event(int(words[0]), words[2:])
        self._last = self._by_task[""]
        if tasks := self.tasks:
            self._last = self._by_task[f"{tasks[0].number}:{tasks[0].job_id}"] | self._last

    @property
    def tasks(self) -> list[Task]:
        """The tasks that have started: first the failed ones, then those without an end, then the completed ones."""
        named = ((name.partition(":"), events) for name, events in self._by_task.items() if ":" in name)
        tasks = [Task(number, job_id, _code(events)) for (number, _, job_id), events in named]
        return sorted(tasks, key=lambda task: (not task.exit_code, task.exit_code == 0, len(task.number), task.number))

    @property
    def lacks_tasks(self) -> bool:
        """Whether the tasks that have started have all completed, but the array has more."""
        tasks = self.tasks
        return 0 < len({task.number for task in tasks}) < self.task_count and tasks[0].exit_code == 0

    def get(self, kind: str) -> Event | None:
        return self._last.get(kind)

    @property
    def has_ended(self) -> bool:
        return ("exit" in self._last and not (self.is_paused or self.lacks_tasks)) or "end" in self._last

    @property
    def is_paused(self) -> bool:
        """Whether the last attempt is over and the job has asked for another."""
        return "pause" in self._last and "unfinished" not in self._last

    def restarted(self, is_waiting: bool) -> list[Attempt]:
        """Return the attempts after which the job was requeued. With `is_waiting`, the last one is among them."""
        last = [self._last] if "start" in self._last and (is_waiting or self.is_paused) else []
        return [_requeued(events) for events in (*self._earlier, *last)]

    def attempts(self, status: Status, job_id: str | None) -> list[Attempt]:
        """Return all attempts of the job. The scheduler does not know of a restart inside the allocation."""
        restarted = self.restarted(is_waiting=not status.started)
        if self.is_paused:
            return restarted
        if restarted and status.started and restarted[-1].cause in RECOVERED_CAUSES:
            status = status._replace(started=max(status.started, self._last["start"].time))
        return restarted + status.attempts(job_id)

    @property
    def avoided_nodes(self) -> list[str]:
        return self._last["avoid"].words[0].split(",") if "avoid" in self._last else []

    @property
    def exit_code(self) -> int | None:
        """The program's exit code, or None if the scheduler ended the program.

        A user's own script may ask Slurm for TERM, and then exit with a code of its choice.
        """
        if self.get("pause") or self.get("unfinished") or self.lacks_tasks:
            return None
        code = _code(self._last)
        if self.get("signal") and (code == _KILLED_BY_TERM or not self._is_own_script):
            return None
        return code

    def status(self, state: str | None = None, reason: str | None = None) -> Status:
        """Return the status as the job has noted it. A job that was killed looks like one that still runs."""
        start, end = self.get("start"), self.get("end") or self.get("exit") or self.get("signal")
        if self.is_paused:
            return Status(state or State.PENDING, reason)
        if (unfinished := self.get("unfinished")) and state in (None, State.FAILED):
            state, reason = State.FAILED, unfinished.words[0]
        if state is None and self.exit_code is not None:
            state = State.FAILED if self.exit_code else State.COMPLETED
        status = Status(state or (State.RUNNING if start else State.PENDING), reason)
        if start:
            status = status._replace(started=start.time, nodes=start.words[-1])
        if status.finished:
            status = status._replace(exit_code=self.exit_code, ended=end.time if end else None)
        return status


def _requeued(events: dict[str, Event]) -> Attempt:
    (start_time, (job_id, *nodes)), pause = events["start"], events.get("pause")
    end = events.get("exit") or pause or events.get("signal")
    cause = None if end else "node_failure"
    if pause:
        cause = pause.words[0]
    code = None if "signal" in events else _code(events)
    return Attempt(job_id, State.REQUEUED, code, start_time, end and end.time, "".join(nodes) or None, cause)


def _code(events: dict[str, Event]) -> int | None:
    word = events["exit"].words[0] if "exit" in events else ""
    return int(word) if word.isdecimal() else None


def note(path: Path, *words: str) -> None:
    with open(path, "a") as file:
        file.write(f"{int(time.time())} {' '.join(words)}\n")
