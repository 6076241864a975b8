"""The operation behind `wait`, `logs -f` and `submit --wait`, and reconnecting to its host."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from hpckit.core.logs import open_newest_log
from hpckit.core.run_info import RunInfo, command_for, run_info
from hpckit.core.status import Statuses, find_runs, open_log, open_store
from hpckit.core.wait import watch
from hpckit.errors import HpckitError, Unreachable
from hpckit.explain.explanation import Explanation
from hpckit.explain.reasons import family
from hpckit.remote.host import Host
from hpckit.runs.logs import LogReader
from hpckit.runs.lookup import NoSuchRun, exact_name
from hpckit.runs.pipeline import as_steps
from hpckit.runs.run import Run
from hpckit.runs.status import Status
from hpckit.runs.store import Store
from hpckit.spec.experiment import BEST_SUFFIX
from hpckit.spec.states import State
from hpckit.util.progress import Progress

_MOST_EXPLAINED = 5
_LONGEST_PAUSE = 60  # seconds between two attempts to reconnect


class EndUnknown(HpckitError):
    """It has its own exit code, so that a script can tell it from a run that failed."""

    exit_code = 3


class FollowRequest(NamedTuple):
    runs: Sequence[str]
    with_json: bool = False
    with_logs: bool = False
    tail: int | None = None
    rank: int | None = None
    offsets: Sequence[int] = ()  # where to continue in each log
    was_just_submitted: bool = False
    timeout: float | None = None  # seconds


class Position(NamedTuple):
    """What a new call needs to continue this one."""

    runs: list[str]
    offsets: list[int]


class LogBlock(NamedTuple):
    number: int  # of the log in `Position.offsets`
    label: str | None  # None if there is only one log
    content: bytes
    offset: int  # after this block
    running: list[str]  # the labels of the runs that have not ended


class Ended(NamedTuple):
    runs: list[RunInfo]
    failures: list[Explanation]  # of the first few runs that did not complete


def follow(request: FollowRequest, ui: Progress) -> Iterator[Position | LogBlock | Ended]:
    """Wait for runs to end. `Ended` comes last, unless the timeout is reached first."""
    deadline = _deadline(request)
    store = open_store(ui.caller)
    if not _wait_for_sweeps(store, request.runs, deadline, ui):
        return
    runs = find_runs(store, request.runs)
    parts = as_steps(runs)
    logs = _open_logs(store, parts, request, ui)
    unfinished = [run for run in runs if request.was_just_submitted or not run.outcome]
    try:
        yield Position([exact_name(run) for run in runs], [log.given for log in logs])
        for known in watch(store, runs, ui):
            for run in runs:
                _explain_wait(run, known[run.id], ui)
            yield from _new_blocks(parts, logs, runs)
            if time.monotonic() > deadline and not all(run.outcome for run in runs):
                return
    except KeyboardInterrupt:
        raise stopped_watching(_running(runs)) from None
    if any("results" in run.record["experiment"] for run in parts):
        from hpckit.core.push import push_what_is_due

        push_what_is_due(as_steps(runs), known, ui)
    reports = [run_info(run, known[run.id], request.with_json) for run in runs]
    yield Ended(reports, _explain_failures(runs, known, unfinished))


def _wait_for_sweeps(store: Store, typed: Sequence[str], deadline: float, ui: Progress) -> bool:
    """`SWEEP.best` is known only once the sweep has ended. Return False if the deadline comes first."""
    names = [name.removesuffix(BEST_SUFFIX) for name in typed if name.endswith(BEST_SUFFIX)]
    sweeps = []
    for name in names:
        with suppress(NoSuchRun):  # A run's own name may end like that.
            sweeps += [run for run in find_runs(store, [name]) if run.is_sweep and not run.outcome]
    try:
        for _ in watch(store, sweeps, ui) if sweeps else ():
            if time.monotonic() > deadline and _running(sweeps):
                return False
    except KeyboardInterrupt:
        raise stopped_watching(_running(sweeps)) from None
    return True


def follow_on(host: Host, request: FollowRequest, ui: Progress) -> Iterator[LogBlock | Ended]:
    """Call `follow` on a host, and call it again from the same position whenever the connection is lost."""
    deadline = _deadline(request)
    is_retry = False
    while True:
        has_answered, ended = False, None
        try:
            for event in host.stream(follow, request, ui):
                has_answered = True
                request = _continued(request, event)
                if isinstance(event, LogBlock):
                    yield event
                elif isinstance(event, Ended):
                    ended = event
            if ended:
                yield ended
            return
        except Unreachable as error:
            if not host.connection:
                raise
            has_begun = is_retry or request.was_just_submitted
            # A login that is refused is not tried again, because a site may lock the account.
            if not has_answered and not (has_begun and host.connection.is_down()):
                raise EndUnknown(
                    f"{error}\nIt is not known whether or how the job has ended. Try `hpckit wait` later."
                ) from None
        ui.warn(f"The connection to {host.name} was lost. Its jobs keep running, and hpckit reconnects.")
        if not _await_host(host, deadline, ui):
            return
        if request.timeout is not None:
            request = request._replace(timeout=deadline - time.monotonic())
        is_retry = True


def stopped_watching(running: Sequence[str]) -> KeyboardInterrupt:
    """Return the exception for a Ctrl-C. It says how to cancel the runs that continue."""
    if not running:
        return KeyboardInterrupt()
    return KeyboardInterrupt(f"\nStopped watching. To end the job too: {command_for('cancel', *running)}")


def _running(runs: Sequence[Run]) -> list[str]:
    return [run.label for run in runs if not run.outcome]


def _deadline(request: FollowRequest) -> float:
    return math.inf if request.timeout is None else time.monotonic() + request.timeout


def _continued(request: FollowRequest, event: Position | LogBlock | Ended) -> FollowRequest:
    if isinstance(event, Position):
        return request._replace(runs=event.runs, offsets=event.offsets)
    if isinstance(event, LogBlock):
        offsets = list(request.offsets)
        offsets[event.number] = event.offset
        return request._replace(offsets=offsets)
    return request


def _await_host(host: Host, deadline: float, ui: Progress) -> bool:
    """Returns False if the deadline comes first."""
    assert host.connection
    pause = 1
    while (remaining := deadline - time.monotonic()) > 0:
        ui.status(f"waiting for {host.name} to answer")
        time.sleep(min(pause, remaining))
        if not host.connection.is_down():
            return True
        pause = min(pause * 2, _LONGEST_PAUSE)
    return False


def _open_logs(store: Store, runs: Sequence[Run], request: FollowRequest, ui: Progress) -> list[LogReader]:
    if not request.with_logs:
        return []
    if not request.offsets:
        return [open_newest_log(store, run, request.tail, request.rank, ui, waits=True) for run in runs]
    logs = [open_log(run, None, request.rank) for run in runs]
    for log, offset in zip(logs, request.offsets, strict=False):  # A pipeline may have got more steps since.
        log.offset = offset
    return logs


def _new_blocks(parts: Sequence[Run], logs: Sequence[LogReader], runs: Sequence[Run]) -> Iterator[LogBlock]:
    for number, (run, log) in enumerate(zip(parts, logs, strict=False)):
        if not log.offset:  # the name of an sbatch script's log may depend on what is known only now
            log.path = run.log
        for block in log.new_bytes():
            yield LogBlock(number, run.label if parts[1:] else None, block, log.given, _running(runs))


def _explain_wait(run: Run, status: Status, ui: Progress) -> None:
    if status.state != State.PENDING or not status.reason:
        return
    if status.reason == "BeginTime" and run.experiment.may_restart:  # the log explains the delay of a requeue
        return
    fix = command_for("release" if status.reason == "JobHeldUser" else "why", run.label)
    ui.step("queue", f"{run.label} {family(status.reason)[1]} ({status.reason}). Try: {fix}")


def _explain_failures(runs: Sequence[Run], known: Statuses, just_ended: Sequence[Run]) -> list[Explanation]:
    """Slurm is asked for details only about the runs that have just ended."""
    failed = [run for run in runs if known[run.id].state != State.COMPLETED]
    if not failed:
        return []
    from hpckit.core.why import explain_run

    return [explain_run(run, known[run.id], ask_slurm=run in just_ended) for run in failed[:_MOST_EXPLAINED]]
