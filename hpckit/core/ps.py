"""Listing runs, on one host and on all hosts at once."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from hpckit.core import status, wait
from hpckit.core.router import Router, named_host
from hpckit.core.run_info import MetricValue, RunInfo, current_metric, partition, push_state, rental, run_info
from hpckit.errors import HpckitError, Unreachable, in_words
from hpckit.remote.host import Host, LocalHost
from hpckit.runs.filters import RunFilter
from hpckit.runs.run import Run
from hpckit.runs.status import Status
from hpckit.util.progress import Progress

_METRIC_SECONDS = 10  # how often a list that is being watched reads the metrics again


class ListRequest(NamedTuple):
    everything: bool
    with_json: bool = False
    run_filter: RunFilter | None = None


class Row(NamedTuple):
    id: str
    uuid: str
    created: float
    session_name: str | None
    info: RunInfo
    # These are left out if `info` has the JSON, which holds them too.
    partition: str | None = None
    job_id: str | None = None
    metric: MetricValue | None = None
    rental: dict[str, Any] | None = None
    is_push_due: bool = False
    vars: Mapping[str, str] = {}


class RunList(NamedTuple):
    rows: list[Row]
    has_older_runs: bool
    is_complete: bool  # every host has answered


def list_rows(request: ListRequest, ui: Progress) -> list[Row]:
    listed = status.list_runs(status.open_store(ui.caller), request.everything, ui, request.run_filter)
    return _rows(_with_notifiers(listed, ui), request.with_json, ui)


def _with_notifiers(listed: Iterable[tuple[Run, Status]], ui: Progress) -> Iterator[tuple[Run, Status]]:
    """Pass the runs on, and start again each notifier that has died."""
    for run, run_status in listed:
        if "notify" in run.record["experiment"]:
            from hpckit.core.submit.notifier import restart_if_dead

            restart_if_dead(run, ui)
        yield run, run_status


def watch_rows(request: ListRequest, ui: Progress) -> Iterator[list[Row]]:
    """Yield the rows once a second, for ever."""
    rows: list[Row] = []
    known, read_at = None, 0.0
    for listed in wait.watch_list(status.open_store(ui.caller), request.everything, request.run_filter, ui):
        states = [(run.id, run_status) for run, run_status in listed]
        if states != known or time.monotonic() - read_at > _METRIC_SECONDS:
            rows, known, read_at = _rows(listed, request.with_json, ui), states, time.monotonic()
        yield rows


def list_everywhere(request: ListRequest, router: Router, ui: Progress) -> RunList:
    hosts, includes_local = _hosts(router)
    answers: list[list[Row]] = []
    failures: list[str] = []

    def ask(host: Host) -> None:
        try:
            rows = host.call(list_rows, request, ui)
            answers.append(rows)
            _remember(host, rows, router)
        except (HpckitError, OSError) as error:
            failures.append(_describe_failure(host, error))

    threads = _start_threads(ask, hosts)
    local = LocalHost().call(list_rows, request, ui) if includes_local else []
    for thread in threads:
        thread.join()
    if router.cluster and failures:
        raise HpckitError(failures[0])
    for failure in failures:
        ui.warn(f"{failure} Its runs are not listed.")
    answers.append(local)
    most_ended = max(sum(row.info.status.finished for row in rows) for rows in answers)
    has_older_runs = not (request.everything or request.run_filter) and most_ended >= status.RECENTLY_ENDED
    return RunList(_merged(answers), has_older_runs, not failures)


def watch_everywhere(request: ListRequest, router: Router, ui: Progress) -> Iterator[list[Row]]:
    hosts, includes_local = _hosts(router)
    latest: dict[str | None, list[Row]] = {host.name: [] for host in hosts}

    def follow(host: Host) -> None:
        try:
            for rows in host.stream(watch_rows, request, ui):
                latest[host.name] = rows
        except (HpckitError, OSError) as error:  # it is not tried again, because a site may ban the user for that
            ui.warn(f"{_describe_failure(host, error)} Its rows are no longer updated.")

    _start_threads(follow, hosts)
    for local in LocalHost().stream(watch_rows, request, ui):
        yield _merged([*latest.values(), local if includes_local else []])


def _rows(listed: Iterable[tuple[Run, Status]], with_json: bool, ui: Progress) -> list[Row]:
    rows = [_row(run, run_status, with_json) for run, run_status in listed]
    if not ui.caller.host_name:
        return rows
    return [row for row in rows if _can_be_sent(row, ui)]


def _can_be_sent(row: Row, ui: Progress) -> bool:
    """The caller refuses a whole reply if one value in it has the wrong type."""
    from hpckit.remote.messages import Value

    try:
        Value.of(row).decode(Row)
    except ValueError as error:
        ui.warn(f"The record of {row.info.label} is damaged, so that run is not listed: {error}")
        return False
    return True


def _row(run: Run, run_status: Status, with_json: bool) -> Row:
    session_name = run.record["name"] if run.is_session else None
    row = Row(run.id, run.record["uuid"], run.record["created"], session_name, run_info(run, run_status, with_json))
    if with_json:
        return row
    return row._replace(
        partition=partition(run, run_status),
        job_id=next(iter(run.record["job_ids"]), None),
        metric=current_metric(run, run_status),
        rental=rental(run),
        is_push_due=push_state(run, run_status) == "due",
        vars=_vars(run),
    )


def _vars(run: Run) -> dict[str, str]:
    experiment = run.record["experiment"]
    sweep = run.experiment.sweep if "sweep" in experiment else None
    return {**experiment.get("vars", {}), **dict.fromkeys(sweep.names if sweep else (), "(swept)")}


def _hosts(router: Router) -> tuple[list[Host], bool]:
    """Return the remote hosts to ask, and whether this machine's runs are wanted."""
    if not router.cluster:
        return [router.open(entry) for entry in router.config.hosts.values()], True
    if entry := named_host(router.config, router.cluster):
        return [router.open(entry)], False
    return [], True


def _remember(host: Host, rows: Sequence[Row], router: Router) -> None:
    """Note the host's runs, and remove the SSH aliases of its debug sessions that have ended."""
    from hpckit.remote.aliases import remove_alias
    from hpckit.remote.known_runs import KnownRuns

    assert host.name
    KnownRuns(router.config.storage, host.name).note({row.id: row.created for row in rows})
    by_age = sorted(rows, key=lambda row: row.created)
    newest_sessions = {row.session_name: row for row in by_age if row.session_name}
    for name, row in newest_sessions.items():
        if row.info.status.finished:
            remove_alias(host.connection, name)


def _merged(answers: Sequence[list[Row]]) -> list[Row]:
    """Hosts that share a home have the same runs, which are listed once."""
    unique = {(row.uuid, row.id): row for rows in answers for row in rows}
    return sorted(unique.values(), key=lambda row: row.created)


def _start_threads(work: Callable[[Host], None], hosts: Sequence[Host]) -> list[threading.Thread]:
    threads = [threading.Thread(target=work, args=[host], daemon=True) for host in hosts]
    for thread in threads:
        thread.start()
    return threads


def _describe_failure(host: Host, error: Exception) -> str:
    return str(error) if isinstance(error, Unreachable) else f"{host.name}: {in_words(error)}"
