"""Runs, states and tables, as lines for people."""

import functools
import re
import time
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

from hpckit.cli.terminal import Terminal, print_json
from hpckit.core.router import Router
from hpckit.core.run_info import MetricValue, RunInfo, cause
from hpckit.errors import HpckitError, in_words
from hpckit.remote.host import Host
from hpckit.runs.status import STEPS_MISSING, Status
from hpckit.spec.states import State
from hpckit.spec.units import describe_dollars, describe_number, listed, plural
from hpckit.util.escapes import printable
from hpckit.util.progress import Progress

if TYPE_CHECKING:
    from hpckit.explain.explanation import Explanation

_LONGEST_VAR = 40
_COLOURS: dict[str, str | None] = {
    State.COMPLETED: "green",
    State.RUNNING: "cyan",
    State.PENDING: "yellow",
    State.COMPLETING: "cyan",
    State.CANCELLED: None,
}
# The counts of a sweep's trials already show the reasons that have no text here.
_SWEEP_REASONS = {"TrialsFailed": "", "JobArrayTaskLimit": "", "MetricMissing": "no metric", "TrialsLeft": "jobs ended"}


def report_from_each_host(
    typed: Sequence[str],
    cluster: str | None,
    as_json: bool,
    act: "Callable[[Host, list[str], Progress], tuple[list[RunInfo], list[Explanation]]]",
) -> None:
    """Act on runs wherever they are, and print their states. `act` also returns why any of them failed.

    An error on one host must not keep the runs of another from being cancelled.
    """
    terminal = Terminal()
    groups = Router(cluster, terminal).for_runs(typed)
    described, failures, exit_code = [], [], 0
    for host, names in groups:
        try:
            runs, explanations = act(host, names, terminal)
        except (HpckitError, OSError) as error:
            if len(groups) == 1:
                raise
            terminal.clear()
            click.echo(in_words(error), err=True)
            exit_code = max(exit_code, error.exit_code if isinstance(error, HpckitError) else 1)
            continue
        failures += explanations
        described += [run.json for run in runs]
        if not as_json:
            print_summaries(runs)
    if as_json:
        print_json(described)
    exit_if_failed(failures, exit_code)


def exit_if_failed(failures: "Sequence[Explanation]", exit_code: int = 0) -> None:
    for failure in failures:
        print_explanation(failure, err=True)
    if failures or exit_code:
        click.get_current_context().exit(exit_code or 1)


def print_explanation(explanation: "Explanation", err: bool = False) -> None:
    lines = [explanation.message, *(f"  | {line}" for line in explanation.excerpt)]
    if explanation.advice:
        lines.append(f"Try: {explanation.advice}")
    click.echo("\n".join(lines), err=err)


def print_runs(runs: Sequence[RunInfo], as_json: bool) -> None:
    if as_json:
        print_json([run.json for run in runs])
    else:
        print_summaries(runs)


def print_summaries(runs: Sequence[RunInfo], err: bool = False) -> None:
    click.echo("\n".join(map(summary, runs)), err=err)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    click.echo("\n".join(table_lines(rows)))


def table_lines(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    padded = ([cell + " " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)] for row in rows)
    return ["  ".join(cells).rstrip() for cells in padded]


@functools.lru_cache(maxsize=10_000)
def _width(text: str) -> int:
    text = click.unstyle(text)
    if text.isascii():
        return len(text)
    visible = (character for character in text if not unicodedata.combining(character))
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in visible)


def offer_table(offers: Sequence[Mapping[str, Any]]) -> list[Sequence[str]]:
    rows: list[Sequence[str]] = [("PARTITION", "GPU", "MEMORY", "AN HOUR", "NOTES")]
    for offer in offers:
        gpus, memory = f"{offer['gpus']} × {offer['gpu']}", f"{offer['gpu_memory_gb']} GB"
        rows.append((offer["partition"], gpus, memory, describe_dollars(offer["price_per_hour"]), offer["details"]))
    return rows


def state(status: Status) -> str:
    return click.style(status.state, fg=_COLOURS.get(status.state, "red" if status.finished else None))


def detail(status: Status) -> str:
    """Return the short form of what `why` says."""
    if status.trials:
        return _trial_counts(status)
    if status.steps:
        return _step_counts(status)
    if status.stalled_since:
        return f"no progress for {span(time.time() - status.stalled_since)}"
    words = status.error or (cause(status) or "").replace("_", " ")
    if words in ("failed", "waiting", "starting", status.state.lower().replace("_", " ")):
        words = ""
    code = f"exit code {status.exit_code}" if status.exit_code else ""
    reason = "" if (status.reason or "").lower() == words.replace(" ", "") else status.reason
    return ", ".join(filter(None, [words, reason or code]))


def _trial_counts(status: Status) -> str:
    counts = dict(status.trials or {})
    total, completed = sum(counts.values()), counts.pop(State.COMPLETED, 0)
    waiting = counts.pop(State.PENDING, 0)
    first = f"{completed:,} of {plural(total, 'trial')}" if waiting else plural(completed, "trial")
    others = sorted(f"{count:,} {state.lower().replace('_', ' ')}" for state, count in counts.items())
    reason = _SWEEP_REASONS.get(status.reason or "", status.reason)
    return ", ".join(filter(None, [f"{first} completed", *others, reason]))


def _step_counts(status: Status) -> str:
    """Name the steps that run or have gone wrong, as in `1 of 3 steps completed; train running`."""
    steps = status.steps or {}
    by_state: dict[str, list[str]] = {}
    for name, state in steps.items():
        by_state.setdefault(state, []).append(name)
    if status.state == State.COMPLETED:
        return plural(len(steps), "step")
    parts = [f"{len(by_state.pop(State.COMPLETED, []))} of {plural(len(steps), 'step')} completed"]
    waiting = by_state.pop(State.PENDING, [])
    parts += [f"{listed(names, 3)} {state.lower().replace('_', ' ')}" for state, names in by_state.items()]
    if status.state == State.PENDING and waiting:
        parts.append(
            f"{waiting[0]} pending" + (f" ({status.reason})" if status.reason not in (None, STEPS_MISSING) else "")
        )
    return "; ".join(parts)


def metric(current: MetricValue | None) -> str:
    return f"{current.name} {describe_number(current.value)} ({current.summary})" if current else ""


def var_cells(all_vars: Sequence[Mapping[str, str]]) -> list[dict[str, str]]:
    """Return the vars of each run as they are shown. A long value is cut, but not where it differs from the others."""
    names = {name for own in all_vars for name in own}
    cells = {name: _shortened({own[name] for own in all_vars if name in own}) for name in names}
    return [{name: cells[name][value] for name, value in own.items()} for own in all_vars]


def _shortened(values: Collection[str]) -> dict[str, str]:
    ordered, cells = sorted(values), {}
    for index, value in enumerate(ordered):
        # In this order, the most similar values are neighbours.
        neighbours = [other for other in ordered[max(index - 1, 0) : index + 2] if other != value]
        cells[value] = printable(_cut(value, [first_difference(value, other) for other in neighbours])) or "''"
    counts = Counter(cells.values())
    return {value: cell if counts[cell] == 1 else printable(value) for value, cell in cells.items()}


def first_difference(a: str, b: str) -> int:
    return next(
        (index for index, pair in enumerate(zip(a, b, strict=False)) if pair[0] != pair[1]), min(len(a), len(b))
    )


def _cut(value: str, differences: Sequence[int]) -> str:
    if len(value) <= _LONGEST_VAR:
        return value
    ends = 8 if differences else 18
    spans = [(0, ends), *((max(at - 10, 0), at + 12) for at in differences), (len(value) - ends, len(value))]
    text, done = "", 0
    for start, end in sorted(spans):
        text += f"...{value[start:end]}" if start > done + 3 else value[done:end]
        done = max(done, end)
    return text


def summary(run: RunInfo) -> str:
    """Return a line such as `dit-1  FAILED after 14m 02s (exit code 1)`."""
    line = f"{run.label}  {state(run.status)}"
    if took := elapsed(run.status):
        line += f" after {took}" if run.status.finished else f" for {took}"
    if details := detail(run.status):
        line += f" ({details})"
    return line


def ago(moment: float) -> str:
    seconds = time.time() - moment
    for noun, size in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if seconds >= size:
            return f"{plural(int(seconds // size), noun)} ago"
    return "just now"


def elapsed(status: Status) -> str:
    end = status.ended if status.finished else time.time()
    return span(end - status.started + (status.earlier_seconds or 0)) if status.started and end else ""


def span(seconds: float) -> str:
    minutes, seconds = divmod(max(0, int(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 24:
        return f"{hours // 24}d {hours % 24:02}h"
    if hours:
        return f"{hours}h {minutes:02}m"
    return f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"


def cost(rental: Mapping[str, Any]) -> str:
    return ("up to " if rental["cost_is_at_most"] else "") + describe_dollars(rental["cost"])


def project_path(path: str, host: Host) -> str:
    """A file in a host's copy of a project is shown by its path in the project."""
    return re.sub(r".*/projects/[^/]+/", "", path) if host.name else path
