"""Sends the notices that are due for one run. `notifier.sh` runs this whenever something may have happened."""

import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hpckit.core.run_info import current_metric, finite_or_none
from hpckit.core.status import reconcile
from hpckit.core.why import explain_run, stalled_parts
from hpckit.errors import HpckitError
from hpckit.explain.causes import Cause
from hpckit.explain.explanation import Explanation
from hpckit.runs.notices import RECIPIENTS_VARIABLE, SECRETS_VARIABLE, Notices
from hpckit.runs.pipeline import own_steps
from hpckit.runs.run import NOTICES_NAME, Run
from hpckit.runs.status import UNKNOWN, Attempt, Status
from hpckit.runs.store import Store
from hpckit.runs.trials import Trials
from hpckit.spec.secret_rules import MIN_SEARCHED_LENGTH
from hpckit.spec.states import State
from hpckit.spec.units import describe_number, plural
from hpckit.standalone.manifest import STACKS_NAME
from hpckit.util import locks, processes
from hpckit.util.caller import LOCAL_CALLER
from hpckit.util.progress import CollectedWarnings, Lines

COME_AGAIN, NO_ANSWER = 75, 1  # exit codes, which notifier.sh knows too
_LONGEST_TEXT = 1900  # characters. Discord refuses more than 2,000.
_RECOVERIES = {
    Cause.HANG: "hung",
    Cause.NODE_FAULT: "had a faulty node",
    Cause.NODE_FAILURE: "lost a node",
}


class Notice(NamedTuple):
    name: str  # It is sent only once.
    events: Sequence[str]  # It goes to those who want one of these.
    title: str
    text: str


def main(folder: str) -> int:
    recipients: Mapping[str, Sequence[str]] = json.loads(os.environ[RECIPIENTS_VARIABLE])
    run = Run.load(Path(folder), LOCAL_CALLER)
    file = run.dir / NOTICES_NAME
    file.touch()
    try:
        status = reconcile(Store(run.storage, run.caller), [run], CollectedWarnings(Lines()))[run.id]
    except HpckitError:
        return NO_ANSWER
    if status.state == UNKNOWN:
        return NO_ANSWER
    with open(file, "a") as lock:  # `ps` may have started a second notifier.
        with suppress(locks.Unsupported):
            locks.take(lock.fileno(), file)
        notices, is_left = Notices(run), False
        for notice in _notices(run, status):
            for number, (recipient, events) in enumerate(recipients.items()):
                if set(events).intersection(notice.events) and notices.is_due(notice.name, number):
                    notices.note(notice.name, number, _send(_masked(notice, [*recipients]), recipient))
                    is_left |= notices.is_due(notice.name, number)
        if is_left or not status.finished or run.was_resumed_since():
            return COME_AGAIN
        notices.end()
    return 0


def _notices(run: Run, status: Status) -> Iterator[Notice]:
    """A sweep or a pipeline has one notice for its end, and one for the first hang that nothing ends."""
    is_single = not (run.is_sweep or run.is_pipeline)
    resumes = sum(part.resumes for part in own_steps(run)) if run.is_pipeline else run.resumes
    attempts = run.attempts(status) if is_single else []
    earlier = len(run.record["earlier"]["attempts"]) if run.record.get("earlier") and run.record["earlier"] else 0
    for number, attempt in enumerate(attempts[earlier:], earlier + 1):
        if attempt.state == State.REQUEUED and attempt.cause in _RECOVERIES:
            yield _recovery(run, number, attempt)
    for part, own in stalled_parts(run, status)[:1]:
        if not part.experiment.recover:
            text = _as_text(explain_run(part, own, ask_slurm=False), part, own)
            yield Notice(f"hang-{resumes}-{len(attempts)}", ["hang"], f"{part.label} may have hung", text)
    if status.finished:
        explanation = explain_run(run, status)
        events = ["end"] if status.state == State.COMPLETED or run.is_cancelled else ["end", "fail"]
        events += ["hang"] if explanation.cause == Cause.HANG else []
        yield Notice(f"end-{resumes}", events, f"{run.label}: {status.state}", _as_text(explanation, run, status))


def _recovery(run: Run, number: int, attempt: Attempt) -> Notice:
    text = f"{run.label} {_RECOVERIES[Cause(attempt.cause)]} in attempt {number}, on {attempt.nodes}, and is restarted."
    with suppress(OSError), open(run.dir / STACKS_NAME.format(attempt=number), errors="replace") as stacks:
        text += f" {stacks.readline().strip()}" if attempt.cause == Cause.HANG else ""
    if attempt.cause == Cause.NODE_FAULT and (avoided := run.events().avoided_nodes):
        text += f" It avoids {', '.join(avoided)}."
    events = ["recover", "hang"] if attempt.cause == Cause.HANG else ["recover"]
    lines = [text, *_metric_lines(run, Status(State.RUNNING, started=attempt.started))]
    return Notice(f"recover-{number}", events, f"{run.label} is recovering", "\n".join(lines))


def _as_text(explanation: Explanation, run: Run, status: Status) -> str:
    if _secrets() is None:  # An explanation quotes the log, which could not be masked.
        return "\n".join(
            [f"{run.label} is {status.state}.", *_metric_lines(run, status), f"Try: hpckit why {run.label}"]
        )
    lines = [explanation.message, *_metric_lines(run, status), *(f"| {line}" for line in explanation.excerpt[-4:])]
    return "\n".join([*lines, f"Try: {explanation.advice}"] if explanation.advice else lines)


def _metric_lines(run: Run, status: Status) -> Iterator[str]:
    for part in own_steps(run) if run.is_pipeline else [run]:
        own, where = part.outcome or status, f" in {part.step_name}" if run.is_pipeline else ""
        if part.is_sweep:
            yield from _metric_lines_of_sweep(Trials(part, own))
        elif own.started and (metric := current_metric(part, own)):
            yield f"{metric.name} is {describe_number(metric.value)}{where}."


def _metric_lines_of_sweep(trials: Trials) -> Iterator[str]:
    values = [value for number in trials.journal.trials if (value := finite_or_none(trials.value(number))) is not None]
    if not (trials.metric and values):
        return
    name, best = trials.metric.name, trials.best()
    if best is None:
        low, high = map(describe_number, (min(values), max(values)))
        yield f"{name} is between {low} and {high} in {plural(len(values), 'trial')}."
        return
    params = " ".join(f"{var}={text}" for var, text in trials.params(best).items() if not var.startswith("HPCKIT_"))
    text = describe_number(trials.value(best) or 0)
    yield f"{name} is {text} in the best trial, {trials.sweep.label}.{best}, with {params}."


def _secrets() -> list[str] | None:
    """Return None in a notifier that was started again, because only the submit knew the values."""
    values: list[str] | None = json.loads(os.environ[SECRETS_VARIABLE])
    return values


def _masked(notice: Notice, recipients: Sequence[str]) -> Notice:
    text = notice.text
    for secret in (*(_secrets() or ()), *(entry for entry in recipients if "://" in entry)):
        if len(secret) >= MIN_SEARCHED_LENGTH:
            text = text.replace(secret, "***")
    return notice._replace(text=text[:_LONGEST_TEXT])


def _send(notice: Notice, recipient: str) -> bool:
    if "://" in recipient:
        import apprise

        return bool(apprise.Apprise(recipient).notify(notice.text, notice.title, body_format=apprise.NotifyFormat.TEXT))
    from email.message import EmailMessage
    from subprocess import TimeoutExpired

    mail = EmailMessage()
    mail["To"], mail["Subject"] = recipient, notice.title
    mail.set_content(notice.text)
    try:
        return not processes.run(["sendmail", "-i", "-t"], input=bytes(mail), timeout=60).returncode
    except (OSError, TimeoutExpired):
        return False


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
