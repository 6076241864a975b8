"""Explains a job that has stopped making progress, or whose program has started over."""

import shlex
import time

from hpckit.explain.causes import Cause
from hpckit.explain.explanation import Explanation, Subject
from hpckit.runs.logs import last_text
from hpckit.runs.progress import RunProgress, read_progress
from hpckit.runs.run import Run
from hpckit.spec.units import describe_duration
from hpckit.standalone.manifest import STACKS_NAME
from hpckit.standalone.progress import LogProgress
from hpckit.util.files import for_display

_LONG_SILENCE = 5  # times the run's longest earlier pause


def explain_stall(subject: Subject, run: Run, since: int, log: str) -> Explanation:
    """Explain a job that is still running."""
    silence = _rounded(int(time.time()) - since)
    message = f"{subject.label} is running, but it has made no progress for {silence}, so it may have hung."
    return _with_evidence(message, run, read_progress(run), log, f"if it has hung: {subject.command('cancel')}")


def explain_hang(subject: Subject, run: Run, log: str) -> Explanation:
    """Explain a job that `recover` has ended, and has not restarted."""
    progress, reason = read_progress(run), reason_not_restarted(subject)
    message = f"{subject.label} hung" + (f", and it was not restarted, {reason}" if reason else ".")
    return _with_evidence(message, run, progress, log, subject.resume_command())


def reason_not_restarted(subject: Subject) -> str:
    """Return the end of the line in which `recover` has given up, or nothing."""
    if not (subject.run and subject.run.experiment.recover):
        return ""
    return last_text(subject.run.log).partition("hpckit: the program is not restarted, ")[2].partition("\n")[0]


def explain_silence(subject: Subject, limit: int, log: str) -> Explanation | None:
    """Explain a job that has reached its time limit, if it had fallen silent long before."""
    run = subject.run
    progress = read_progress(run) if run else None
    if not (run and progress and progress.is_silent and progress.is_current(run)):
        return None
    attempt = progress.attempts[-1]
    if not attempt.outputs:
        return None
    seconds = int(min(attempt.started + (subject.job.elapsed or limit), time.time()) - attempt.last_progress)
    if not progress.is_stalled and seconds < max(limit / 2, _LONG_SILENCE * progress.longest_pause):
        return None
    message = (
        f"{subject.label} seems to have hung: it made no progress for {_rounded(seconds)}, until it reached its time "
        f"limit of {describe_duration(limit)}."
    )
    advice = "add `recover: true` to see where it hangs, or raise --time if it is meant to be silent, then: "
    return _with_evidence(message, run, progress, log, advice + subject.submit_command())


def explain_start_over(subject: Subject, log: str) -> Explanation:
    message = (
        f"{subject.label} started again from its first step instead of resuming, so hpckit ended it before it could "
        "overwrite the earlier work. If the program needs a flag to resume, set that var under `on_resume`, as in "
        "`on_resume: {init_from: resume}`."
    )
    restarted = subject.run.events().restarted(is_waiting=False) if subject.run else []
    if restarted and restarted[-1].exit_code == 0:
        message += " If it had finished already, make it create HPCKIT_DONE_FILE, or set `warn: false`."
    advice = f"{subject.resume_command()} -s VAR=VALUE, or add --no-check to let it start over"
    return Explanation(Cause.STARTED_OVER, message, advice, _last_progress(log))


def _with_evidence(message: str, run: Run, progress: RunProgress | None, log: str, advice: str) -> Explanation:
    if progress and progress.ranks:
        message += f" {progress.ranks}"
    if progress and (stacks := run.dir / STACKS_NAME.format(attempt=progress.attempt)).exists():
        message += f" The stacks of all ranks are in {shlex.quote(for_display(stacks))}."
    last_line = _last_progress(log)
    return Explanation(Cause.HANG, f"{message} This is its last line:" if last_line else message, advice, last_line)


def _last_progress(log: str) -> list[str]:
    lines = LogProgress()
    lines.read(f"{log[-65536:]}\n", 0)
    return [lines.last_line[:500]] if lines.last_line else []


def _rounded(seconds: int) -> str:
    return describe_duration(seconds - seconds % 60 if seconds > 120 else max(seconds, 1))
