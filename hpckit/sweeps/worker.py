"""The program that each job of a sweep runs. It takes trials from the journal, runs them and records their ends."""

import math
import os
import select
import signal
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpckit.backends.layout import per_gpu
from hpckit.errors import explain_os_error
from hpckit.metrics.reader import score_of
from hpckit.metrics.score import Score
from hpckit.runs.events import note
from hpckit.runs.run import CANCEL_NAME, Run
from hpckit.runs.trials import Trial, Trials
from hpckit.spec.states import State
from hpckit.sweeps import shares
from hpckit.sweeps.allocation import Allocation
from hpckit.sweeps.asha import Pruner
from hpckit.sweeps.recorder import Recorder, log
from hpckit.sweeps.rungs import DataFileFinder
from hpckit.sweeps.slot import KILL_WAIT, RETRY, Slot
from hpckit.util import locks
from hpckit.util.caller import LOCAL_CALLER

if TYPE_CHECKING:
    from hpckit.sweeps.search import Search

REQUEUE, SOME_FAILED = 75, 3  # exit codes, which runtime/worker.sh knows too
_TICK, _SLOW_TICK, _RECOVERY_INTERVAL = 0.5, 1, 300  # seconds
_CANCEL_CHECKS = 4  # how many trials are checked for a cancel file in each slow tick


class Worker:
    """Runs trials in one job.

    In a shared layout, a worker takes any waiting trial until none is left or its job is nearly over. Otherwise, it
    runs only the trial at the position `first` plus its task number in the array.
    """

    def __init__(self, sweep: Run, first: int) -> None:
        layout = sweep.record["layout"]
        assert layout
        self.layout, self.experiment, self.trials = layout, sweep.experiment, Trials(sweep)
        self.journal, self.is_shared = self.trials.journal, layout["is_shared"]
        needs_end_time = self.is_shared or not self.experiment.time
        self.job = Allocation(sweep, needs_end_time, watches_preemption=bool(self.experiment.warning))
        numbers = range(self.trials.spec.size) if layout["again"] is None else layout["again"]
        self.numbers = numbers if self.is_shared else numbers[first + self.job.task :][:1]
        self.max_slots = 1
        if self.is_shared:
            share, remainder = divmod(layout["parallel"], layout["workers"])
            if self.job.task < remainder:  # The first workers each run one more trial.
                share += 1
            self.max_slots = min(layout["slots"], max(1, share))
        self.slots: list[Slot] = []
        self.search: Search | None = None
        if self.trials.spec.method != "grid":
            from hpckit.sweeps import search

            self.search = search.Search(self.trials)
        self.pruner = Pruner(self.trials) if self.trials.spec.asha else None
        self._finder = DataFileFinder()
        self.gpus = shares.GpuWatch() if per_gpu(self.experiment) > 1 else None
        self.recorder = Recorder(self.trials, self.job)
        self.is_terminated = self.has_run = self.has_faulty_node = False
        self._position = self._retries_seen = 0
        self._slow_tick_at = self._recovered_at = time.monotonic()

    def work(self) -> int:
        """Run trials until there is nothing more to do in this job, and return the job's exit code."""
        if self.trials.sweep.is_cancelled:  # `cancel` ran before it could see this job.
            return SOME_FAILED
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "is_terminated", True))
        signals = _signal_pipe()
        self.has_run = self.recorder.recover_own_trials()
        self._fill_slots()
        while self.slots or (self.is_shared and self._recover_lost_trials() and self._fill_slots()):
            pause = min([_TICK, *(slot.rungs.pause for slot in self.slots if slot.rungs)])
            is_signalled = _sleep(pause, signals)
            self._supervise()
            if ended := [slot for slot in self.slots if (is_signalled or slot.ending) and slot.has_ended()]:
                for slot in ended:
                    self._finish_trial(slot)
                self._fill_slots()
        self.job.close()
        return self._finish_job()

    def _finish_job(self) -> int:
        self.journal.read()
        if not self.is_terminated and (self._next_trial() is not None or self._is_now_shared()):
            return REQUEUE
        is_over = self.trials.journal_is_complete()
        if is_over:
            self.trials.sweep.secrets_file.unlink(missing_ok=True)
            if self.job.is_slurm:
                note(self.trials.sweep.events_file, "end", "trials")  # This makes `wait` ask Slurm at once.
        if self.journal.halt or (is_over and self.is_shared):
            self.job.cancel_waiting_workers()
        # A dependent job waits only for this one, so the exit code also covers failures from before a resume.
        has_failed = self.recorder.has_failures or self.journal.halt or (is_over and not self.trials.has_succeeded())
        return SOME_FAILED if has_failed else 0

    def _is_now_shared(self) -> bool:
        """The layout becomes shared if Slurm refuses the sweep's later jobs, perhaps after this one has started."""
        if self.is_shared:
            return False
        layout = Run.load(self.trials.sweep.dir, LOCAL_CALLER).record["layout"]
        return bool(layout and layout["is_shared"])

    def _next_trial(self) -> int | None:
        """Return the first waiting trial. The search continues from the last one, unless a trial was retried since."""
        if self._retries_seen != self.journal.retries:
            self._retries_seen, self._position = self.journal.retries, 0
        while self._position < len(self.numbers) and self.journal.state(self.numbers[self._position]) != State.PENDING:
            self._position += 1
        if self.journal.halt or self._position == len(self.numbers):
            return None
        return self.numbers[self._position]

    def _has_time_for_a_trial(self) -> bool:
        """A trial with no time limit is assumed to need as long as the longest one so far."""
        if self.is_terminated or self.has_faulty_node or self.job.is_preempted or (self.has_run and not self.is_shared):
            return False
        needed = self.experiment.time or max(self._warning_seconds, self.journal.longest) + self._warning_seconds
        return not self.has_run or self.job.end - time.monotonic() >= needed

    @property
    def _warning_seconds(self) -> float:
        """How long before the job's end its trials are stopped."""
        wanted = self.experiment.warning.before if self.experiment.warning else 0
        return min(wanted + 2 * KILL_WAIT, (self.job.end - self.job.began) / 2)

    def _fill_slots(self) -> bool:
        """Start trials in the free slots, and return whether any trial is running."""
        while len(self.slots) < self.max_slots and self._has_time_for_a_trial():
            number = self._claim_trial()
            if number is None:
                break
            index = min(set(range(self.max_slots)) - {slot.index for slot in self.slots})
            self.slots.append(Slot(Trial(self.trials, number), index, self.layout["slots"]))
        return bool(self.slots)

    def _claim_trial(self) -> int | None:
        """Record in the journal that this worker runs the next waiting trial, and return its number."""
        with self.journal.locked():
            number = self._next_trial()
            if number is None:
                return None
            entry = self.trials.entry(number)
            is_new_round = entry.get("round") != self.journal.round
            counters = {"pauses": 0, "interruptions": 0} if is_new_round else {}
            self.journal.add(
                trial=number,
                state=State.RUNNING,
                started=int(time.time()),
                ended=None,
                worker=self.job.name,
                job=self.job.job,
                node=self.job.node,
                restarts=self.job.restarts,
                **counters,
            )
            # The values are chosen under the lock, so that the next choice takes this one into account.
            if self.search and "params" not in entry:
                choice = self.search.choose(number)
                self.journal.add(trial=number, params=choice.params, point=choice.point)
        return number

    def _supervise(self) -> None:
        now, is_preempted = time.monotonic(), self.job.is_preempted
        self._finder.search([slot.rungs for slot in self.slots if slot.rungs])
        for slot in self.slots:
            self._check_rungs(slot)
            self._enforce_time_limit(slot, now, is_preempted)
        if now - self._slow_tick_at >= _SLOW_TICK:
            self._slow_tick_at = now
            self._enforce_memory()
            self._check_for_cancels()
        if self.is_shared and now - self._recovered_at > _RECOVERY_INTERVAL and self._recover_lost_trials():
            self._fill_slots()

    def _enforce_time_limit(self, slot: Slot, now: float, is_preempted: bool) -> None:
        """Warn or end a trial when its own time limit is near, or the end of the job."""
        warning, limit = self.experiment.warning, self.experiment.time
        trial_left = limit - (now - slot.started) if limit else math.inf
        job_left = self.job.end - now
        if limit and trial_left <= job_left + 5:
            job_left = math.inf  # The trial's own limit comes first, or at about the same time.
        # A trial that has had the whole job cannot get more time in another one.
        is_own_limit = trial_left <= job_left or slot.started - self.job.began < 10
        needs_warning = (
            warning
            and warning.before
            and (is_preempted or trial_left <= warning.before or job_left <= self._warning_seconds)
        )
        if trial_left <= self._time_limit_margin() or job_left <= min(2 * KILL_WAIT, self._warning_seconds):
            slot.is_own_limit = is_own_limit
            is_final = is_own_limit and not self.experiment.requeue
            slot.end(State.TIMEOUT if is_final else RETRY, is_job_ending=self.is_terminated)
        elif self.is_terminated:
            slot.end(RETRY, is_job_ending=True)
        elif needs_warning and not slot.is_warned:
            slot.is_own_limit = is_own_limit and not is_preempted
            slot.warn()

    def _time_limit_margin(self) -> float:
        """Return how many seconds early a trial is considered to have reached its own time limit."""
        warning = self.experiment.warning
        if warning and self.experiment.requeue:
            return min(2 * KILL_WAIT, warning.before / 2)  # A job that will be requeued must end before its limit.
        if not self.is_terminated:
            return 0
        # Slurm's clock started a little before the trial's, so its TERM comes early.
        return 5 if self.is_shared else min(60, (self.experiment.time or 0) / 4)

    def _check_rungs(self, slot: Slot, has_ended: bool = False) -> None:
        if not (self.pruner and slot.rungs) or slot.ending:
            return
        for rung, score in slot.rungs.new_rungs(has_ended):
            has_diverged = not math.isfinite(score.last)
            value = math.nan if has_diverged else score.value
            if self.pruner.should_prune(slot.trial.number, rung, value) and not has_ended:
                slot.stopped_at = rung, score
                slot.end(State.PRUNED)
                return

    def _enforce_memory(self) -> None:
        """Slurm limits only the memory of the whole job, so the worker ends a trial that uses more than its share."""
        limit = self.experiment.mem
        if not limit or self.layout["slots"] <= 1 or not self.job.is_slurm:
            return
        processes = shares.processes_of([slot.process.pid for slot in self.slots])
        for slot in self.slots:
            if shares.exceeds_memory(processes[slot.process.pid], limit):
                slot.end(State.OUT_OF_MEMORY, at_once=True)

    def _check_for_cancels(self) -> None:
        """The trials take turns, so that the number of calls to the storage does not grow with the slots."""
        for slot in sorted(self.slots, key=lambda slot: slot.cancel_checked_at)[:_CANCEL_CHECKS]:
            slot.cancel_checked_at = time.monotonic()
            if (slot.trial.dir / CANCEL_NAME).exists():
                slot.end(State.CANCELLED)

    def _finish_trial(self, slot: Slot) -> None:
        self.slots.remove(slot)
        self.has_run, trial = True, slot.trial
        if not slot.ending and trial.events().exit_code in (None, 143) and not self.is_terminated:
            time.sleep(0.5)  # A TERM for the whole job may reach the trial before it reaches this process.
        if self.is_terminated:
            self._enforce_time_limit(slot, time.monotonic(), self.job.is_preempted)
        self._check_rungs(slot, has_ended=True)
        state, exit_code, reason = slot.outcome()
        self.has_faulty_node |= trial.events().is_paused
        self.journal.read()
        if self.trials.entry(trial.number)["worker"] != self.job.name:
            return  # Another worker thought that this one was dead, and has taken the trial.
        if state == RETRY:
            if not (trial.dir / CANCEL_NAME).exists():
                self.recorder.retry(trial.number, "pauses" if slot.is_own_limit else "interruptions")
                return
            state = State.CANCELLED
        score: Score | None
        if state == State.PRUNED and slot.stopped_at:
            stopped_at, score = slot.stopped_at
        else:
            stopped_at, score = None, score_of(trial, has_ended=True)
        facts: dict[str, Any] = {"exit_code": exit_code, "stopped_at": stopped_at}
        if self.gpus:
            peak = self.gpus.peaks.pop(slot.process.pid, None)
            facts |= {"gpu": slot.gpu, "gpu_peak": peak, "gpu_size": self.gpus.size}
        self.recorder.end(trial.number, state, score, reason, **facts)

    def _recover_lost_trials(self) -> bool:
        """Recover the trials of dead workers, and return whether any trial is waiting now."""
        self._recovered_at = time.monotonic()
        if not self.is_terminated:
            self.recorder.recover_lost_trials()
        return self._next_trial() is not None


def _signal_pipe() -> int:
    """Return a pipe that gets a byte for each TERM and each child that ends, so that the worker need not poll."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    return reading


def _sleep(seconds: float, signals: int) -> bool:
    """Sleep until the time is over or a signal arrives. Return whether one has arrived since the last call."""
    is_signalled = bool(select.select([signals], [], [], seconds)[0])
    if is_signalled:
        os.read(signals, 4096)
    return is_signalled


def _check_dependencies(sweep: Run) -> None:
    from hpckit.after import NeverStarts, check_dependencies

    try:
        with Trials(sweep).journal.locked():  # so that all workers get the same best trial
            os.environ.update(check_dependencies(sweep))
    except NeverStarts as error:
        log(str(error))
        sys.exit(SOME_FAILED)


def main(folder: str, first: str) -> None:
    try:
        sweep = Run.load(Path(folder), LOCAL_CALLER)
        if sweep.experiment.after:
            _check_dependencies(sweep)
        sys.exit(Worker(sweep, int(first)).work())
    except locks.Unsupported as error:  # `submit` could test the locks only on its own machine.
        log(f"hpckit: on {os.uname().nodename}, {explain_os_error(error)}")
        sys.exit(SOME_FAILED)
