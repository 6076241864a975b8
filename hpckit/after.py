"""What a job with `after` does before it starts. It checks the earlier runs, and chooses the best trial of a sweep.

The scheduler knows only that their jobs have ended. This module reads only files, and never asks the scheduler.
"""

import json
import math
import shlex
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hpckit.errors import HpckitError
from hpckit.runs.dependency import DEPENDENCY_FAILED, NO_BEST_TRIAL, describe_conflict, make_choice
from hpckit.runs.events import note
from hpckit.runs.lookup import run_with_id
from hpckit.runs.run import CHOSEN_NAME, Run
from hpckit.runs.store import Store
from hpckit.runs.trials import Trial, Trials
from hpckit.spec.arguments import shell_name
from hpckit.spec.experiment import BEST_SUFFIX
from hpckit.spec.states import FINISHED_STATES, State
from hpckit.standalone.manifest import AFTER_NAME
from hpckit.util.caller import LOCAL_CALLER
from hpckit.util.files import write_atomically

_STORAGE_DELAY = 60  # seconds


class NeverStarts(Exception):
    def __init__(self, reason: str, cause: str) -> None:
        super().__init__(f"hpckit: the job did not start, because {cause}.")
        self.reason = reason


def check_dependencies(run: Run) -> dict[str, str]:
    """Return the variables that carry the best trials' values to the job's script. Raises NeverStarts.

    The first call decides, so that every trial and every later attempt starts from the same runs.
    """
    if not (run.dir / CHOSEN_NAME).exists():
        try:
            _decide(run)
        except NeverStarts as error:
            note(run.events_file, "unfinished", error.reason)
            raise
    run.read_choices()
    return {
        f"HPCKIT_RUN_VAR_{shell_name(name)}": value
        for choice in run.choices.values()
        for name, value in choice["vars"].items()
    }


def _decide(run: Run) -> None:
    for name, earlier in _dependencies(run):
        if name == earlier.id:
            _require_success(earlier)
        if name in run.choices and not run.choices[name]["is_made"]:
            source = earlier if name == earlier.id else _choose_best(earlier, run)
            run.apply_choice(name, make_choice(source, run.choices[name]["vars"], is_best=source is not earlier))
    if conflict := describe_conflict(run.choices):
        raise NeverStarts(DEPENDENCY_FAILED, conflict)
    write_after_file(run)
    write_atomically(run.dir / CHOSEN_NAME, json.dumps(run.choices))


def _dependencies(run: Run) -> Iterator[tuple[str, Run]]:
    """Yield each name in `after`, with its run. For `SWEEP.best`, that is the sweep."""
    store = Store(run.storage, LOCAL_CALLER)
    for name in run.experiment.after:
        run_id = name.removesuffix(BEST_SUFFIX)
        try:
            earlier = run_with_id(store, run_id)
        except HpckitError:
            earlier = None
        if not earlier:
            raise NeverStarts(DEPENDENCY_FAILED, f"the record of {run_id} is gone or damaged")
        yield name, earlier


def _require_success(run: Run) -> None:
    """Slurm 22.05 takes a job that it has forgotten for completed, and cannot wait for the success of every sweep."""
    if outcome := run.outcome:
        has_completed = outcome.state == State.COMPLETED
    elif run.is_sweep:
        trials = _current_trials(run)
        has_completed = trials.journal_is_complete() and trials.has_succeeded() and not run.is_cancelled
    else:
        has_completed = not run.sweep and _has_noted_success(run)
    if not has_completed:
        raise NeverStarts(DEPENDENCY_FAILED, f"{run.id} did not complete")


def _has_noted_success(run: Run) -> bool:
    """Shared storage may show the job's last lines late."""
    deadline = time.monotonic() + _STORAGE_DELAY
    while not (events := run.events()).has_ended and time.monotonic() < deadline:
        time.sleep(1)
    return bool(events.get("finished") or events.exit_code == 0)


def _current_trials(sweep: Run) -> Trials:
    trials = Trials(sweep)
    if not (sweep.outcome or trials.journal_is_complete()):
        with trials.journal.locked():  # This makes NFS show all that other nodes have written.
            pass
    return trials


def _choose_best(sweep: Run, dependant: Run) -> Trial:
    trials = _current_trials(sweep)
    if not trials.journal_is_complete() and not trials.journal.halt:
        # A trial that still counts as running has lost its node, unless the sweep was resumed in the meantime.
        was_resumed = sweep.record["created"] > dependant.record["created"]
        if sweep.is_cancelled or was_resumed or State.PENDING in map(trials.journal.state, range(trials.spec.size)):
            raise NeverStarts(DEPENDENCY_FAILED, f"not all trials of {sweep.id} have run")
    number = trials.best_completed()
    if number is None:
        raise NeverStarts(NO_BEST_TRIAL, f"no trial of {sweep.id} has completed with a number for its metric")
    sys.stderr.write(f"hpckit: the best trial of {sweep.id} is {sweep.id}.{number}.\n")
    return Trial(trials, number)


def write_after_file(run: Run) -> None:
    """Write HPCKIT_AFTER_FILE. Programs rely on its keys, and the job fills its working folder from it."""
    entries: dict[str, dict[str, Any]] = {}
    for name, earlier in _dependencies(run):
        if not earlier.is_sweep:
            described = [_describe(earlier, "all" if earlier.code_dir else "none")]
        elif name != earlier.id:
            described = list(_describe_trials(earlier, run.choices[name]["trial"]))
        else:
            described = list(_describe_trials(earlier, None))
        for entry in described:
            known = entries.setdefault(entry["id"], entry)  # A trial may be named alone, and with its sweep too.
            if entry["outputs"] == "all" or known["outputs"] == "none":
                known["outputs"] = entry["outputs"]
    write_atomically(run.dir / AFTER_NAME, json.dumps(list(entries.values()), indent=1) + "\n")


def _describe_trials(sweep: Run, chosen: int | None) -> Iterator[dict[str, Any]]:
    """The job gets the outputs of the chosen trial. With none, it gets those in which the completed trials agree."""
    trials = Trials(sweep)
    best = trials.best_completed() if chosen is None else chosen
    for number in range(trials.spec.size):
        outputs = "all" if number == chosen else "none"
        if chosen is None and trials.state(number) == State.COMPLETED:
            outputs = "unique"
        yield _describe(Trial(trials, number), outputs) | {"is_best": number == best}


def _describe(run: Run, outputs: str) -> dict[str, Any]:
    state: str = State.COMPLETED  # Otherwise, the job does not start.
    params: Mapping[str, str] = {}
    if isinstance(run, Trial):
        state, params = run.trials.state(run.number), run.trials.params(run.number)
        if state not in FINISHED_STATES:
            state = State.NODE_FAIL
    value = _value_of(run)
    return {
        "id": run.id,
        "sweep": run.sweep.id if run.sweep else None,
        "state": state,
        "is_best": False,
        "params": params,
        "vars": run.record["experiment"].get("vars", {}),
        "value": value if value is not None and math.isfinite(value) else None,
        "dir": str(run.dir),
        "workdir": str(run.workdir),
        "log": str(run.log),
        "outputs": outputs,
    }


def _value_of(run: Run) -> float | None:
    if outcome := run.outcome:
        return None if outcome.metric is None else float(outcome.metric)
    if run.sweep or "metric" not in run.record["experiment"]:
        return None
    from hpckit.metrics.reader import score_of

    score = score_of(run, has_ended=True)
    return score.value if score else None


def main(folder: str) -> None:
    """Print the variables as bash."""
    try:
        variables = check_dependencies(Run.load(Path(folder), LOCAL_CALLER))
    except (NeverStarts, HpckitError, OSError) as error:
        sys.exit(str(error))
    for name, value in variables.items():
        sys.stdout.write(f"export {name}={shlex.quote(value)}\n")
