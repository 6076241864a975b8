"""The program of each job of a sweep: take trials from the journal, run them, and write down how they end."""

import math
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from hpckit.results.metrics import latest
from hpckit.runs.events import note
from hpckit.runs.run import Run
from hpckit.runs.status import FINISHED_STATES
from hpckit.runs.trials import CANCEL_NAME, Trial, Trials
from hpckit.spec.units import describe_number
from hpckit.sweeps import shares
from hpckit.sweeps.allocation import Allocation
from hpckit.sweeps.layout import per_gpu
from hpckit.sweeps.slot import AGAIN, KILL_WAIT, Slot, kill_session

if TYPE_CHECKING:
    from hpckit.sweeps.search import Search

REQUEUE, SOME_FAILED = 75, 3  # exit codes, which worker.sh.j2 knows too
INTERRUPTIONS = 5  # that a trial may suffer through no fault of its own
_TICK, _SLOW_TICK, _ROLL_CALL = 0.05, 1, 300  # seconds


class Worker:
    def __init__(self, sweep: Run, first: int) -> None:
        layout = sweep.record["layout"]
        assert layout
        self.layout, self.experiment, self.trials = layout, sweep.experiment, Trials(sweep)
        self.journal, self.is_shared = self.trials.journal, layout["is_shared"]
        self.job = Allocation(sweep, self.is_shared or not self.experiment.time, bool(self.experiment.warning))
        numbers = range(self.trials.spec.size) if layout["again"] is None else layout["again"]
        self.numbers = numbers if self.is_shared else numbers[first + self.job.task :][:1]
        # The first workers take what `parallel` leaves over.
        even, rest = divmod(layout["parallel"], layout["workers"])
        self.size = min(layout["slots"], max(1, even + (self.job.task < rest))) if self.is_shared else 1
        self.slots: list[Slot] = []
        self.search: Search | None = None
        if self.trials.spec.is_search:
            from hpckit.sweeps import search

            self.search = search.Search(self.trials)
        self.gpus = shares.GpuWatch() if per_gpu(self.experiment) > 1 else None
        self.is_terminated = self.has_failures = self.has_run = False
        self._slow_tick = self._roll_call = time.monotonic()

    def work(self) -> int:
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "is_terminated", True))
        self._take_back()
        self._fill()
        while self.slots or (self.is_shared and self._call_the_roll() and self._fill()):
            time.sleep(_TICK if time.monotonic() - max(slot.started for slot in self.slots) < 60 else 5 * _TICK)
            self._tend()
            if ended := [slot for slot in self.slots if slot.has_ended()]:
                for slot in ended:
                    self._finish(slot)
                self._fill()
        self.job.close()
        self.journal.read()
        if self._next() is not None and not self.is_terminated:
            return REQUEUE
        is_over = self.journal.halt or all(self.journal.state(number) in FINISHED_STATES for number in self.numbers)
        if (
            self.job.is_slurm
            and sum(self.journal.state(n) in FINISHED_STATES for n in self.journal.trials) == self.trials.spec.size
        ):
            note(self.trials.sweep.events_file, "end", "trials")  # so that `wait` asks Slurm at once
        if self.journal.halt or (is_over and self.is_shared):
            self.job.cancel_waiting_workers()
        return SOME_FAILED if self.has_failures else 0

    def _next(self) -> int | None:
        waiting = (number for number in self.numbers if self.journal.state(number) == "PENDING")
        return None if self.journal.halt else next(waiting, None)

    def _has_time(self) -> bool:
        """For one more trial. One of unknown length is taken to need as long as the longest so far."""
        if self.is_terminated or self.job.is_preempted or (self.has_run and not self.is_shared):
            return False
        spans = ((e.get("ended") or 0) - e.get("started", 0) for e in self.journal.trials.values())
        needed = self.experiment.time or max([self._notice, *spans]) + self._notice
        return not self.has_run or self.job.end - time.monotonic() >= needed

    @property
    def _notice(self) -> float:
        """How long before the job's end its trials are stopped."""
        wanted = self.experiment.warning.before if self.experiment.warning else 0
        return min(wanted + 2 * KILL_WAIT, (self.job.end - self.job.began) / 2)

    def _fill(self) -> bool:
        while len(self.slots) < self.size and self._has_time():
            with self.journal.locked():
                if (number := self._next()) is None:
                    break
                entry = self.trials.entry(number)
                counts = {} if entry.get("round") == self.journal.round else {"pauses": 0, "interruptions": 0}
                where = {
                    "worker": self.job.name,
                    "job": self.job.job,
                    "node": self.job.node,
                    "restarts": self.job.restarts,
                }
                self.journal.add(trial=number, state="RUNNING", started=int(time.time()), ended=None, **where, **counts)
            if self.search and self.trials.spec.method != "grid" and "params" not in entry:
                params, point = self.search.choose(number)
                self.journal.add(trial=number, params=params, point=point)
            index = min(set(range(self.size)) - {slot.index for slot in self.slots})
            self.slots.append(Slot(Trial(self.trials, number), index, self.layout["slots"]))
        return bool(self.slots)

    def _tend(self) -> None:
        now = time.monotonic()
        for slot in self.slots:
            self._judge(slot)
            self._keep_time(slot, now)
        if now - self._slow_tick >= _SLOW_TICK:
            self._slow_tick = now
            self._police()
        if self.is_shared and now - self._roll_call > _ROLL_CALL and self._call_the_roll():
            self._fill()

    def _keep_time(self, slot: Slot, now: float) -> None:
        """A trial has its own limit. One that has had the whole of a job has reached it too."""
        restarts, warning, limit = self.experiment.requeue, self.experiment.warning, self.experiment.time
        own_left = limit - (now - slot.started) if limit else math.inf
        job_left = self.job.end - now if not limit or own_left > self.job.end - now + 5 else math.inf
        is_its_own = own_left <= job_left or slot.started - self.job.began < 10
        # Slurm's clock started a little earlier, and a job that is to be requeued must end before its limit.
        margin = min(2 * KILL_WAIT, warning.before / 2) if warning and restarts else 5 if self.is_terminated else 0
        if own_left <= margin or job_left <= min(2 * KILL_WAIT, self._notice):
            slot.is_own_limit = is_its_own
            slot.end("TIMEOUT" if is_its_own and not restarts else AGAIN, is_job_ending=self.is_terminated)
        elif self.is_terminated:
            slot.end(AGAIN, is_job_ending=True)
        elif (
            warning
            and not slot.is_warned
            and (self.job.is_preempted or own_left <= warning.before or job_left <= self._notice)
        ):
            slot.is_own_limit = is_its_own and not self.job.is_preempted
            slot.warn()

    def _judge(self, slot: Slot, has_ended: bool = False) -> None:
        for rung, value in slot.new_rungs(has_ended) if self.search and not slot.ending else ():
            assert self.search
            if self.search.is_to_stop(slot.trial.number, rung, value) and not has_ended:
                slot.stopped_at = rung, value
                slot.end("PRUNED")
                return

    def _police(self) -> None:
        """Slurm limits only the job's memory, so a trial that takes its neighbours' is ended here."""
        limit = self.experiment.mem if self.layout["slots"] > 1 and self.job.is_slurm else None
        processes = shares.processes_of([slot.process.pid for slot in self.slots]) if limit else {}
        for slot in self.slots:
            if limit and shares.is_over(processes[slot.process.pid], limit):
                slot.end("OUT_OF_MEMORY", at_once=True)
            elif (slot.trial.dir / CANCEL_NAME).exists():
                slot.end("CANCELLED")

    def _finish(self, slot: Slot) -> None:
        self.slots.remove(slot)
        self.has_run, trial = True, slot.trial
        if not slot.ending and trial.events().exit_code in (None, 143):
            time.sleep(0 if self.is_terminated else 0.5)  # a TERM for the whole job may reach this process last
        if self.is_terminated:
            self._keep_time(slot, time.monotonic())
        self._judge(slot, has_ended=True)
        state, code = slot.outcome()
        if state == AGAIN and not (trial.dir / CANCEL_NAME).exists():
            self._release(trial.number, "pauses" if slot.is_own_limit else "interruptions")
            return
        state = "CANCELLED" if state == AGAIN else state
        stopped_at, value = slot.stopped_at if state == "PRUNED" and slot.stopped_at else (None, latest(trial, True))
        facts: dict[str, Any] = {
            "exit_code": code,
            "stopped_at": stopped_at,
            "value": None if value is None else repr(value),
        }
        if self.gpus:
            facts |= {"gpu_peak": self.gpus.peaks.pop(slot.process.pid, None), "gpu_size": self.gpus.size}
        self._end(trial.number, state, **facts)
        if self.trials.spec.is_search and not self.journal.halt and self.trials.lack_the_metric():
            self.journal.add(halt="metric")
            _say("No trial has reported the `metric`, so no more are started.")

    def _end(self, number: int, state: str, reason: str | None = None, **facts: Any) -> None:
        self.journal.add(trial=number, state=state, reason=reason, ended=int(time.time()), **facts)
        (self.trials.folder(number) / CANCEL_NAME).unlink(missing_ok=True)
        self.has_failures |= state not in ("COMPLETED", "PRUNED", "CANCELLED")
        value, metric = self.trials.value(number), self.experiment.metric
        score = f"  {metric.name} {describe_number(value)}" if metric and value is not None else ""
        params = " ".join(
            f"{name}={text!a}" if not text.isprintable() else f"{name}={text}"
            for name, text in self.trials.params(number).items()
        )
        _say(f"{self.trials.sweep.id}.{number}  {state}{score}  {params}")

    def _release(self, number: int, kind: str) -> None:
        count = self.trials.entry(number).get(kind, 0) + 1
        if count > (
            (self.experiment.requeue or 0) if kind == "pauses" else INTERRUPTIONS + (self.experiment.requeue or 0)
        ):
            self._end(number, "FAILED", "RequeueLimit", exit_code=None, value=None)
        else:
            self.journal.add(trial=number, state=AGAIN, **{kind: count})

    def _call_the_roll(self) -> bool:
        """Frees the trials of workers that have died without a word. True if there are trials to take now."""
        self._roll_call = time.monotonic()
        self.journal.read()
        # Read before Slurm is asked, so that a worker which starts in between is not taken for dead.
        claims = {(e["trial"], e["worker"], e["started"]) for e in self._running() if e["worker"] != self.job.name}
        if claims and not self.is_terminated and (alive := self.job.workers_alive()) is not None:
            with self.journal.locked():
                for entry in self._running():
                    if (entry["trial"], entry["worker"], entry["started"]) in claims and entry["worker"] not in alive:
                        self._release(entry["trial"], "interruptions")
        return self._next() is not None

    def _take_back(self) -> None:
        """The trials of this job's earlier worker, whose processes may have outlived it."""
        for entry in (entry for entry in self._running() if entry["worker"] == self.job.name):
            folder, is_same_job = str(self.trials.folder(entry["trial"])), entry["restarts"] == self.job.restarts
            for process in psutil.process_iter():
                with suppress(psutil.Error, OSError):
                    if process.environ().get("HPCKIT_RUN_DIR") == folder:
                        kill_session(os.getsid(process.pid))
            self._release(entry["trial"], "interruptions")
            self.has_run |= is_same_job

    def _running(self) -> list[dict[str, Any]]:
        return [entry for number, entry in self.journal.trials.items() if self.journal.state(number) == "RUNNING"]


def _say(line: str) -> None:
    with suppress(OSError):
        sys.stdout.write(f"{line}\n")
        sys.stdout.flush()


def main(folder: str, first: str) -> None:
    sys.exit(Worker(Run.load(Path(folder)), int(first)).work())
