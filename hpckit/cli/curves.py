"""Gathering runs' metrics from wherever they are, and printing them."""

import base64
import csv
import fnmatch
import json
import math
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click

from hpckit.api import tracking
from hpckit.cli import charts, output, places
from hpckit.cli.terminal import columns, printable
from hpckit.errors import HpckitError, InputError
from hpckit.results.metrics import Metrics
from hpckit.results.series import Series, as_json, as_number
from hpckit.results.usage import usage_series
from hpckit.spec.problems import did_you_mean, shown
from hpckit.spec.units import describe_number
from hpckit.staging.gaps import some

_POINTS_TO_DRAW, _MOST_TRIALS = 2000, 100
_MOST_CHARTS, _MOST_PANELS, _MOST_ROWS = 4, 12, 60


class Found(NamedTuple):
    series: dict[str, Series]
    counts: dict[str, int]  # before they were thinned for drawing
    metric: str | None


def gather(
    typed: Sequence[str],
    names: Sequence[str],
    usage: bool,
    in_full: bool,
    cluster: str | None,
    terminal: output.Terminal,
) -> dict[str, Found]:
    """By run."""
    found = {}
    for answer in places.ask_hosts_of(typed, cluster, read_here, names=names, usage=usage, in_full=in_full):
        for label, (packed, counts, metric) in answer.items():
            series = {name: Series(*map(base64.b64decode, parts)) for name, parts in packed.items()}
            found[label] = Found(series, counts, metric)
    known = list(dict.fromkeys(name for run in found.values() for name in run.counts))
    for pattern in names:
        if known and not _chosen(known, [pattern]):
            guess = did_you_mean(pattern, known)
            fix = f"Did you mean {guess}?" if guess else f"There are: {printable(', '.join(known[:20]))}."
            raise InputError(f"There is no metric {shown(pattern)}. {fix}")
    return found


def read_here(typed: Sequence[str], names: Sequence[str], usage: bool, in_full: bool) -> dict[str, Any]:
    store, terminal, answer = tracking.open_store(), output.Terminal(), {}
    runs = tracking.with_trials(store, tracking.find_runs(store, typed), None if in_full else _MOST_TRIALS, terminal)
    known = tracking.statuses(store, runs, terminal)
    for run in runs:
        status, metric = known[run.id], run.experiment.metric
        if not usage and run.log.exists() and run.log.stat().st_size > 20 * 1024**2:
            terminal.status(f"reading what is new in the log of {run.label}")
        found = usage_series(run) if usage else Metrics(run).update(status.finished).all()
        counts = {name: len(series) for name, series in found.items()}
        chosen = {name: found[name] for name in _chosen(list(found), names)}
        if in_full and (thinned := [name for name, series in chosen.items() if series.is_thinned]):
            terminal.warn(f"{run.label} has too many points to keep, so {printable(some(thinned))} is thinned evenly.")
        is_one_of_many = run.sweep and len(runs) > 1  # `why` tells of a sweep that reports nothing
        if not found and not is_one_of_many:
            how = (
                "A job is sampled after its first second"
                if usage
                else "Print lines like `step:1 loss:0.5`, or set `metric.pattern`"
            )
            terminal.warn(
                f"{run.label} has no {'usage' if usage else 'metrics'}{'' if status.finished else ' yet'}. {how}."
            )
        elif metric and metric.name not in found and not usage and not is_one_of_many:
            guess = did_you_mean(metric.name, found)
            terminal.warn(
                f"{run.label} has not reported its `metric`, {metric.name}." + f" Did you mean {guess}?" * bool(guess)
            )
        for series in () if in_full else chosen.values():
            series.thin(_POINTS_TO_DRAW)
        packed = {name: [base64.b64encode(part).decode() for part in (s.steps, s.values)] for name, s in chosen.items()}
        answer[run.label] = (packed, counts, metric and metric.name)
    if (not runs or (len(runs) > 1 and all(run.sweep for run in runs))) and not any(
        found[1] for found in answer.values()
    ):
        terminal.warn(f"No trial has {'usage' if usage else 'metrics'} so far. See: hpckit show")
    return answer


def _chosen(names: list[str], patterns: Sequence[str]) -> list[str]:
    def matches(name: str, pattern: str) -> bool:
        return name == pattern or name.startswith(f"{pattern}/") or fnmatch.fnmatchcase(name, pattern)

    return [name for name in names if not patterns or any(matches(name, pattern) for pattern in patterns)]


def print_as_json(found: dict[str, Found]) -> None:
    sys.stdout.write("{")
    for index, (label, run) in enumerate(found.items()):
        sys.stdout.write(f"{',' * bool(index)}\n {json.dumps(label)}: ")
        sys.stdout.writelines(as_json(run.series))
    sys.stdout.write("\n}\n")


def print_as_csv(found: dict[str, Found]) -> None:
    def as_text(word: str) -> str:
        """A spreadsheet would run it."""
        return "'" * bool(re.match(r"\s*[-=+@]", word)) + printable(word)

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["run", "name", "step", "value"])
    for label, run in found.items():
        for name, series in run.series.items():
            texts = (as_text(label), as_text(name))
            writer.writerows(
                (*texts, as_number(s), "NaN" if math.isnan(v) else as_number(v)) for s, v in series.points()
            )


def print_for_people(found: dict[str, Found], usage: bool, is_chosen: bool) -> None:
    panels = _panels(found, usage)
    drawn = [(name, curves) for name, curves in panels.items() if any(len(series) > 1 for series in curves.values())]
    for name, curves in drawn[: _MOST_PANELS if is_chosen else _MOST_CHARTS]:
        click.echo(charts.draw(printable(name), curves, columns(sys.stdout), sys.stdout.isatty()) + "\n")
    rows = []
    for name in _in_order(found):
        for label, run in found.items():
            if series := run.series.get(name):
                finite = list(filter(math.isfinite, series.values)) or [math.nan]
                numbers = (series.values[-1], min(finite), max(finite), series.steps[-1], run.counts[name])
                rows.append([printable(name), label, *map(describe_number, numbers)])
    if rows:
        output.print_table(
            [["METRIC", "RUN", "LAST", "MIN", "MAX", "SECONDS" if usage else "STEP", "POINTS"], *rows[:_MOST_ROWS]]
        )
    if len(rows) > _MOST_ROWS or len(drawn) > (_MOST_PANELS if is_chosen else _MOST_CHARTS):
        click.echo("To see others, name them with -m.", err=True)


def write_plot(found: dict[str, Found], file: Path, usage: bool, terminal: output.Terminal) -> None:
    panels = _panels(found, usage)
    panels = {name: c for name, c in panels.items() if any(len(series) > 1 for series in c.values())} or panels
    if not panels:
        raise HpckitError("There is nothing to draw.")
    charts.write_picture(file, dict(list(panels.items())[:_MOST_PANELS]), "seconds" if usage else "step")
    more = f", with {_MOST_PANELS} of {len(panels)} metrics. Choose with -m" if len(panels) > _MOST_PANELS else ""
    click.echo(f"Wrote {file}{more}.", err=True)


def _in_order(found: dict[str, Found]) -> list[str]:
    """The runs' `metric` first, then what is likely to matter."""
    main = {run.metric for run in found.values()}
    names = dict.fromkeys(name for run in found.values() for name in run.series)
    return sorted(names, key=lambda name: (name not in main, not re.search("(?i)loss|reward|acc", name)))


def _panels(found: dict[str, Found], usage: bool) -> dict[str, dict[str, Series]]:
    """All nodes and GPUs share a panel."""
    panels: dict[str, dict[str, Series]] = {}
    for name in _in_order(found):
        title, _, part = name.partition("/") if usage else (name, "", "")
        for label, run in found.items():
            if run.series.get(name):
                panels.setdefault(title, {})[f"{label} {part}".strip()] = run.series[name]
    return panels
