"""A sweep's trials. Each is a run inside the sweep's folder, and its record is derived from the sweep's journal."""

import math
import os
import uuid
from collections import Counter
from pathlib import Path

from hpckit.runs.journal import Entry, Journal
from hpckit.runs.kinds import TRIAL_SCRIPT_NAME, TRIALS_NAME
from hpckit.runs.record import Record
from hpckit.runs.run import CANCEL_NAME, Run
from hpckit.runs.status import Attempt, Status
from hpckit.spec.outcomes import NO_STEP
from hpckit.spec.states import FINISHED_STATES, State
from hpckit.spec.sweep import Sweep

FINE = (State.COMPLETED, State.PRUNED, State.CANCELLED)
_FEWEST_WITHOUT_A_METRIC, _FEWEST_CRASHES = 3, 8


class Trials:
    def __init__(self, sweep: Run, status: Status | None = None) -> None:
        """`status` is the sweep's, if it is known better than from its record."""
        self.spec, self.metric = Sweep.from_json(sweep.record["experiment"]["sweep"]), sweep.experiment.metric
        self.sweep, self.journal, self.status = sweep, Journal(sweep, self.spec), status or sweep.outcome

    def folder(self, number: int) -> Path:
        return self.sweep.dir / TRIALS_NAME / str(number)

    def entry(self, number: int) -> Entry:
        return self.journal.trials.get(number) or Entry()

    def params(self, number: int) -> dict[str, str]:
        """Return the trial's values. A search chooses them only when the trial starts."""
        return self.spec.grid_values(number) if self.spec.method == "grid" else self.entry(number).get("params", {})

    def state(self, number: int) -> str:
        state = self.journal.state(number)
        if state in FINISHED_STATES or not (self.status and self.status.finished):
            return state
        if state == State.RUNNING and self.status.state != State.CANCELLED:
            return State.NODE_FAIL
        return State.CANCELLED

    def value(self, number: int) -> float | None:
        text = self.entry(number).get("value") if self.journal.state(number) in FINISHED_STATES else None
        return None if text is None else float(text)

    def last_and_best(self, number: int) -> tuple[float | None, float | None]:
        """The journal keeps each of these only if it differs from the value."""
        entry, value = self.entry(number), self.value(number)
        if value is None:
            return None, None
        last, best = entry.get("last"), entry.get("best")
        if best is None and "best" in entry and self.journal.has_best_values:
            best = value
        return value if last is None else last, best

    def counts(self) -> dict[str, int]:
        counts = Counter(map(self.state, self.journal.trials))
        counts[self.state(-1)] += self.spec.size - len(self.journal.trials)
        return {state: count for state, count in counts.items() if count}

    def ranked(self) -> list[int]:
        """Return the started trials: the completed ones by value, then the others that have a value, then the rest."""
        sign = -1 if self.metric and self.metric.goal == "max" else 1

        def rank(number: int) -> tuple[int, float, int]:
            value = self.value(number)
            if value is None or not math.isfinite(value) or not (self.metric and self.metric.goal):
                return 2, 0, number
            return self.state(number) != State.COMPLETED, sign * value, number

        return sorted((number for number, entry in self.journal.trials.items() if "started" in entry), key=rank)

    def best(self) -> int | None:
        if not (self.metric and self.metric.goal):
            return None
        for number in self.ranked():
            value = self.value(number)
            if value is not None and math.isfinite(value) and self.state(number) in (State.COMPLETED, State.PRUNED):
                return number
        return None

    def best_completed(self) -> int | None:
        """Unlike `best`, this is never a trial that was stopped early."""
        number = self.best()
        return number if number is not None and self.state(number) == State.COMPLETED else None

    def journal_is_complete(self) -> bool:
        """Return whether every trial has recorded its end."""
        return sum(self.journal.state(number) in FINISHED_STATES for number in self.journal.trials) == self.spec.size

    def winners(self) -> tuple[int, int] | None:
        """Return the completed trials that have the best last value and the best value of all, if there are any."""
        sign = -1 if self.metric and self.metric.goal == "max" else 1
        by_last, by_best = (math.inf, -1), (math.inf, -1)
        for number in self.journal.trials:
            last, best = self.last_and_best(number) if self.state(number) == State.COMPLETED else (None, None)
            if last is not None and math.isfinite(last):
                by_last = min(by_last, (sign * last, number))
            if best is not None and math.isfinite(best):
                by_best = min(by_best, (sign * best, number))
        if by_last[1] < 0 or by_best[1] < 0:
            return None
        if self.last_and_best(by_last[1])[1] == sign * by_best[0]:  # It wins by both, although another is as good.
            return by_last[1], by_last[1]
        return by_last[1], by_best[1]

    def asha_warning(self) -> str | None:
        """Return a warning if the steps of the metric are not what `asha` expects."""
        asha, furthest = self.spec.asha, self.journal.furthest
        if not (asha and self.metric and furthest):
            return None
        name, is_counted = self.metric.name, furthest.axis == NO_STEP
        no_step = f"{name} is printed with no step, so hpckit numbers its values 1, 2, 3 and so on."
        print_it = f"Print the step beside the value, as in `step:100 {name}:0.5`"
        if self.journal.rungs:
            return f"{no_step} ASHA's `min_step` applies to those numbers." if is_counted else None
        if State.COMPLETED not in map(self.journal.state, self.journal.trials):
            return None
        nothing = f"ASHA has stopped no trial, because none has reached `min_step: {asha.min_step}`."
        if is_counted:
            return f"{nothing} {no_step} The highest is {furthest.step:,g}. {print_it}, or lower `min_step`."
        return f"{nothing} {name} is counted by {furthest.axis}, and ends at {furthest.step:,g}. Lower `min_step`."

    def damage(self) -> str | None:
        """For an ended sweep, return a message if the journal has lost trials that had ended or that have a folder."""
        then, now = (self.status and self.status.trials) or {}, self.counts()
        unknown = (name for name in _names_in(self.sweep.dir / TRIALS_NAME) if int(name) not in self.journal.trials)
        if any(now.get(state, 0) < then.get(state, 0) for state in (State.COMPLETED, State.PRUNED)) or any(unknown):
            return f"{self.journal.file} is damaged, and has lost how some trials ended. Their folders are untouched."
        return None

    def failures(self) -> list[int]:
        return [
            n for n in sorted(self.journal.trials) if self.state(n) in FINISHED_STATES and self.state(n) not in FINE
        ]

    def has_succeeded(self) -> bool:
        """For a sweep whose trials have all ended, return whether none has failed and not all were cancelled."""
        states = set(map(self.journal.state, self.journal.trials))
        return states <= set(FINE) and states != {State.CANCELLED}

    def lack_the_metric(self) -> bool:
        """Return whether enough trials have run to tell that the program never reports the metric."""
        entries = self.journal.trials.values()
        if not self.metric or self.journal.rungs or any(entry.get("value") is not None for entry in entries):
            return False
        whole = sum(self.journal.state(number) in (State.COMPLETED, State.TIMEOUT) for number in self.journal.trials)
        return whole >= min(_FEWEST_WITHOUT_A_METRIC, self.spec.size) or self.all_crash()

    def all_crash(self) -> bool:
        """Return whether a search's first trials have all failed.

        They are taken by number, because crashes end first. A grid's first trials are too alike to tell.
        """
        states = {self.journal.state(number) for number in range(_FEWEST_CRASHES)}
        return (
            self.spec.method != "grid"
            and self.spec.size > _FEWEST_CRASHES
            and states <= {State.FAILED, State.OUT_OF_MEMORY}
        )

    def sum_up(self, jobs: Status) -> Status:
        """Return the sweep's status, given that of its jobs.

        The jobs say little about the trials: one trial that runs out of memory marks its whole job.
        """
        states = Counter(map(self.journal.state, self.journal.trials))
        is_done = self.journal_is_complete()
        status = jobs._replace(exit_code=None, started=self.journal.began or jobs.started)
        if not jobs.finished:
            if jobs.state == State.COMPLETING and not is_done:
                status = status._replace(state=State.RUNNING)
        elif self.journal.halt:
            status = status._replace(state=State.FAILED, reason="MetricMissing")
        elif self.sweep.events().get("cancel") or (
            (jobs.state == State.CANCELLED or self.sweep.is_cancelled) and not is_done
        ):
            status = status._replace(state=State.CANCELLED)
        elif not is_done:
            status = status._replace(state=State.FAILED, reason="TrialsLeft" if self.journal.began else jobs.reason)
        elif states.keys() == {State.CANCELLED}:
            status = status._replace(state=State.CANCELLED)
        elif self.has_succeeded():
            status = status._replace(state=State.COMPLETED, reason=None)
        else:
            status = status._replace(state=State.FAILED, reason="TrialsFailed")
        if status.state in (State.COMPLETED, State.FAILED) and is_done:
            ends = (entry.get("ended") or 0 for entry in self.journal.trials.values())
            status = status._replace(exit_code=int(status.state == State.FAILED), ended=max(ends) or jobs.ended)
        if not jobs.finished and self.lack_the_metric():
            status = status._replace(reason="MetricMissing")
        self.status, best = status, self.best()
        return status._replace(trials=self.counts(), metric=None if best is None else repr(self.value(best)))


def trial_uuid(of_sweep: str, number: int) -> str:
    return str(uuid.uuid5(uuid.UUID(of_sweep), str(number)))


def _names_in(folder: Path) -> list[str]:
    return [name for name in os.listdir(folder) if name.isdecimal()] if folder.is_dir() else []


class Trial(Run):
    sweep: Run

    def __init__(self, trials: Trials, number: int) -> None:
        self.trials, self.number, self.sweep = trials, number, trials.sweep
        super().__init__(trials.folder(number), self._record(), self.sweep.caller)
        self.id = f"{self.sweep.id}.{number}"

    def _record(self) -> Record:
        record, entry = self.sweep.record.copy(), self.trials.entry(self.number)
        experiment = {key: value for key, value in record["experiment"].items() if key not in ("sweep", "results")}
        experiment["vars"] = experiment.get("vars", {}) | self.trials.params(self.number)
        record.update({"experiment": experiment, "layout": None, "earlier": None, "outcome": None, "after": []})
        record["uuid"] = trial_uuid(record["uuid"], self.number)
        record["job_ids"] = [entry["job"]] if "job" in entry else []
        return record

    def reload(self) -> None:
        self.record = self._record()

    def save(self) -> None:
        """A trial has no record of its own to save. The journal has everything."""

    @property
    def storage(self) -> Path:
        return self.sweep.storage

    @property
    def script(self) -> Path:
        return self.sweep.dir / TRIAL_SCRIPT_NAME

    @property
    def outcome(self) -> Status | None:
        status = self.status
        return status if status.finished else None

    @property
    def status(self) -> Status:
        state, entry, sweep = self.trials.state(self.number), self.trials.entry(self.number), self.trials.status
        status = Status(state, partition=sweep and sweep.partition)
        if self.trials.journal.state(self.number) == State.PENDING:
            return status._replace(reason=sweep.reason if sweep and sweep.state == state == State.PENDING else None)
        status = status._replace(started=entry.get("started"), nodes=entry.get("node"))
        if state != entry["state"] or not status.finished:
            return status
        return status._replace(
            ended=entry.get("ended"),
            exit_code=entry.get("exit_code"),
            reason=entry.get("reason"),
            metric=entry.get("value"),
        )

    def cancel(self) -> None:
        """A running trial is ended by its worker, and a pending one is skipped."""
        with self.trials.journal.locked():
            if (state := self.trials.journal.state(self.number)) == State.PENDING:
                self.trials.journal.add(trial=self.number, state=State.CANCELLED, value=None)
            elif state == State.RUNNING:
                self.dir.mkdir(parents=True, exist_ok=True)
                (self.dir / CANCEL_NAME).touch()

    def attempts(self, status: Status) -> list[Attempt]:
        return self.events().attempts(status, self.job_id)
