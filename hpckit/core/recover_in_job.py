"""What a job with `recover` runs after its program has failed, to decide whether it gets another attempt.

It prints `restart CAUSE` for an attempt in the same allocation, `requeue CAUSE` for one on other nodes, or
nothing. Its reasons go to the job's log.
"""

import os
import sys
from pathlib import Path

from hpckit.backends.table import Feature
from hpckit.explain.causes import Cause
from hpckit.explain.failure import Failure, find_failure
from hpckit.explain.nodes import node_of_failure
from hpckit.explain.signatures import Fault
from hpckit.runs.events import RECOVERED_CAUSES, note
from hpckit.runs.logs import SEARCHED_BYTES, last_text
from hpckit.runs.progress import RunProgress, read_progress
from hpckit.runs.run import Run
from hpckit.runs.trials import Trial, Trials
from hpckit.slurm.sbatch import fits_other_nodes
from hpckit.spec.project import RECORD_NAME
from hpckit.spec.units import plural
from hpckit.util.caller import LOCAL_CALLER


def main(folder: str, verdict: str, exit_code: str) -> None:
    run = _load(Path(folder))
    if run.is_cancelled or run.events().get("signal"):
        return
    progress = read_progress(run)
    failure = _read_failure(run, verdict, int(exit_code), progress)
    cause = _cause_to_recover_from(verdict, failure, progress)
    if not cause:
        return
    if refusal := _reason_to_give_up(run, progress):
        _log(f"the program is not restarted, because {refusal}.")
        return
    faulty = []
    if cause == Cause.NODE_FAULT and run.supports(Feature.SLURM_COMMANDS):
        own = node_of_failure(failure, os.environ["SLURM_JOB_NODELIST"], run.experiment)
        faulty = progress.stuck_nodes if verdict and progress and progress.stuck_nodes else list(filter(None, [own]))
    top = run.sweep or run
    avoided = sorted({*top.events().avoided_nodes, *faulty})
    excluded = ",".join(filter(None, [str(run.experiment.sbatch.get("exclude", "")), *avoided]))
    if faulty and fits_other_nodes(top.script, excluded):  # A job that fits none would wait for ever.
        note(top.events_file, "avoid", ",".join(avoided), excluded)
        _log(f"{', '.join(faulty)} is faulty, so the job is requeued to run on other nodes.")
        sys.stdout.write(f"requeue {cause}\n")
    else:
        _log("the program is restarted here" + (", because no other nodes fit the job." if faulty else "."))
        sys.stdout.write(f"restart {cause}\n")


def _load(folder: Path) -> Run:
    if (folder / RECORD_NAME).exists():
        return Run.load(folder, LOCAL_CALLER)
    sweep = next(parent for parent in folder.parents if (parent / RECORD_NAME).exists())
    return Trial(Trials(Run.load(sweep, LOCAL_CALLER)), int(os.environ["HPCKIT_RUN_ID"].rpartition(".")[2]))


def _read_failure(run: Run, verdict: str, exit_code: int, progress: RunProgress | None) -> Failure:
    if not verdict:
        return find_failure(last_text(run.log, SEARCHED_BYTES), exit_code)
    end = None
    if progress and progress.is_silent and progress.is_current(run):  # Only heartbeats follow the last progress.
        end = progress.attempts[-1].end
    return find_failure(last_text(run.log, SEARCHED_BYTES, end), None)  # The exit code is that of the monitor's kill.


def _cause_to_recover_from(verdict: str, failure: Failure, progress: RunProgress | None) -> Cause | None:
    """Return None for a bug, and for an error that may be one."""
    is_last_word = not (verdict and failure.has_gone_on)
    if (failure.fault == Fault.NODE and is_last_word) or (verdict and progress and progress.stuck_nodes):
        return Cause.NODE_FAULT
    if verdict:  # One rank's bug leaves the others waiting, and that is no hang to try again.
        return None if failure.is_fatal_error or (progress and progress.is_exiting) else Cause.HANG
    return Cause.HANG if failure.cause == Cause.NCCL_TIMEOUT else None


def _reason_to_give_up(run: Run, progress: RunProgress | None) -> str | None:
    recover = run.experiment.recover
    assert recover
    earlier = run.events().restarted(is_waiting=False)
    if sum(attempt.cause in RECOVERED_CAUSES for attempt in earlier) >= recover.retries:
        return f"it has used the {plural(recover.retries, 'restart')} that `recover` allows"
    was_recovered = earlier and earlier[-1].cause in RECOVERED_CAUSES
    if was_recovered and progress and len(progress.attempts) > 1:
        *_, before, last = progress.attempts
        if not last.has_got_further_than(before):
            return "it has made no progress since the last attempt"
    return None


def _log(text: str) -> None:
    sys.stderr.write(f"hpckit: {text}\n")
