"""Runs one attempt of one trial, as a child process of a worker."""

import math
import os
import signal
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

from hpckit.metrics.score import Score
from hpckit.runs.run import ATTEMPT_PREFIX, DONE_NAME, OWN_NAMES, STOP_NAME
from hpckit.runs.trials import Trial
from hpckit.spec.arguments import shell_name
from hpckit.spec.project import TREE_NAME
from hpckit.spec.states import State
from hpckit.standalone.manifest import CHANGED_NAME, MISSED_NAME
from hpckit.standalone.taken import TAKEN_NAME
from hpckit.sweeps import shares
from hpckit.sweeps.rungs import RungReader
from hpckit.util import processes

RETRY = State.PENDING  # An attempt that ends in this state is followed by another.
KILL_WAIT = 8  # seconds from TERM to KILL, which is less than the 10 that a cancelled job gets


class Outcome(NamedTuple):
    state: str
    exit_code: int | None = None
    reason: str | None = None


class Slot:
    """A trial that is running in one of a worker's slots. Creating this object starts the trial."""

    def __init__(self, trial: Trial, index: int, slots: int) -> None:
        self.trial, self.index, self.experiment = trial, index, trial.experiment
        self.started, self._oom_kills_before = time.monotonic(), shares.oom_kills()
        self.ending: str | None = None  # If the worker has ended the trial, this is its new state.
        self.is_warned = False
        self.is_own_limit = False  # whether it stops for its own time limit, and not because its job is ending
        self.stopped_at: tuple[int, Score] | None = None  # the rung and the score, if it was pruned
        self._kill_at, self.cancel_checked_at = math.inf, self.started
        self.rungs: RungReader | None = None
        variables = shares.variables(self.experiment, index, slots)
        self.gpu = next((variables[name] for name in shares.GPU_VARIABLES if name in variables), None)
        self.process = self._start(variables, shares.cores(index, slots), slots)

    def _start(self, variables: Mapping[str, str], cores: list[int] | None, slots: int) -> "processes.Process[bytes]":
        trial = self.trial
        is_first = not trial.log.exists()
        trial.dir.mkdir(parents=True, exist_ok=True)
        starts_clean = not is_first and not self._keeps_its_files()
        moved_to = _move_outputs_away(trial) if starts_clean else None
        for name in (STOP_NAME, DONE_NAME):
            (trial.dir / name).unlink(missing_ok=True)
        own = {**variables, "HPCKIT_RUN_ID": trial.id, "HPCKIT_RUN_DIR": str(trial.dir)}
        if starts_clean:
            own["HPCKIT_RUN_ATTEMPT_OFFSET"] = str(-len(trial.events().restarted(is_waiting=True)))
        own |= {f"HPCKIT_RUN_VAR_{shell_name(name)}": self.experiment.vars[name] for name in trial.trials.spec.names}
        with open(trial.log, "a") as log:
            if not is_first:
                log.write(f"hpckit: resumed, on {trial.status.nodes}.\n")
            if starts_clean:
                earlier = f" The last attempt's files are in {moved_to}." if moved_to else ""
                log.write(f"hpckit: the trial starts in a clean folder.{earlier}\n")
            log.flush()
            if trial.trials.spec.asha:
                self.rungs = RungReader(trial, slots)
            process = processes.Process(
                ["bash", trial.script],
                cwd=trial.dir,
                env={**os.environ, **own},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        if cores:
            with suppress(OSError):
                os.sched_setaffinity(process.pid, cores)
        return process

    def _keeps_its_files(self) -> bool:
        """Only a program that resumes by itself is given the files of its last attempt."""
        trial = self.trial
        if self.experiment.requeue:
            return True
        layout = trial.sweep.record["layout"]
        is_first_since_resume = trial.sweep.resumes and not trial.trials.entry(trial.number).get("interruptions")
        if is_first_since_resume:
            return bool(layout and not layout.get("starts_clean"))
        return bool(self.experiment.recover or self.experiment.on_resume)

    def warn(self) -> None:
        if not self.is_warned and not self.ending and self.trial.events().get("start"):
            (self.trial.dir / STOP_NAME).touch()
            self.is_warned = True

    def end(self, state: str, at_once: bool = False, is_job_ending: bool = False) -> None:
        """Stop the trial and give it this state. With `at_once`, it is killed without a TERM first."""
        if self.ending:
            return
        events = self.trial.events()
        # If the program has ended already, its own result stands, unless Slurm's TERM to the job may have ended it.
        if events.has_ended and (events.exit_code == 0 or not is_job_ending):
            return
        self.ending, self._kill_at = state, time.monotonic() + (0 if at_once else KILL_WAIT)
        if not at_once:
            self.process.terminate()

    def has_ended(self) -> bool:
        """Return whether the trial is over. If it is, or its time to stop has run out, kill all of its processes."""
        if self.process.poll() is None and time.monotonic() < self._kill_at:
            return False
        kill_session(self.process.pid)
        self.process.wait()
        return True

    def outcome(self) -> Outcome:
        events = self.trial.events()
        code = events.exit_code
        if code is None and self.process.returncode < 0:  # The script itself got a signal.
            code = 128 - self.process.returncode
        is_done = (self.trial.dir / DONE_NAME).exists()
        if self.ending and not (self.ending == RETRY and is_done):
            return Outcome(self.ending)
        if events.is_paused:  # `recover` has found a fault of the node.
            return Outcome(RETRY)
        unfinished = events.get("unfinished")
        if unfinished and unfinished.words[0] in ("Hang", "StartedOver"):
            return Outcome(State.FAILED, reason=unfinished.words[0])
        if not self.is_warned and events.get("warned"):  # The user has made the stop file.
            self.is_warned = self.is_own_limit = True
        if self.is_warned and (self.experiment.requeue or not self.is_own_limit) and not is_done:
            return Outcome(RETRY)
        if code in (None, 137) and shares.oom_kills() > self._oom_kills_before:
            return Outcome(State.OUT_OF_MEMORY, code)
        if code == 0 or self.ending:  # With `ending`, the program has made its done file.
            return Outcome(State.COMPLETED, code)
        return Outcome(State.FAILED, code)


def _move_outputs_away(trial: Trial) -> Path | None:
    """Move the files of the last attempt into a new folder. Return that folder, or None if there were no files."""
    names = [name for name in os.listdir(trial.dir) if name == TREE_NAME or not OWN_NAMES.fullmatch(name)]
    if not names:
        return None
    folder = next(path for number in count(1) if not (path := trial.dir / f"{ATTEMPT_PREFIX}{number}").exists())
    folder.mkdir()
    for name in names:
        (trial.dir / name).rename(folder / name)
    for name in (CHANGED_NAME, MISSED_NAME, TAKEN_NAME):
        (trial.dir / name).unlink(missing_ok=True)
    return folder


def kill_session(session: int) -> None:
    for _ in range(3):  # A process may fork while the others are being killed.
        pids = shares.processes_of([session])[session]
        if not pids:
            return
        for pid in pids:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
