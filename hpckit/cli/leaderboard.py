"""A sweep's trials, the best first."""

import shlex
from collections.abc import Mapping
from typing import Any

import click

from hpckit.cli import output
from hpckit.cli.terminal import printable
from hpckit.runs.run import Run
from hpckit.runs.status import Status
from hpckit.spec.units import describe_number

_MOST_ROWS = 20


def print_leaderboard(sweep: Run, facts: Mapping[str, Any]) -> None:
    metric, spec = sweep.experiment.metric, sweep.experiment.sweep
    assert spec
    sign = 0 if not (metric and metric.goal) else -1 if metric.goal == "max" else 1

    def rank(trial: Mapping[str, Any]) -> tuple[bool, bool, bool, float]:
        is_unranked, is_unfinished = bool(sign) and trial["value"] is None, bool(sign) and trial["state"] != "COMPLETED"
        return trial["state"] == "PENDING", is_unranked, is_unfinished, sign * (trial["value"] or 0)

    names = [name for name in spec.names if not name.startswith("HPCKIT_")]
    rows = [["TRIAL", "STATE", *([printable(metric.name)] if metric else []), *names]]
    chosen = [trial for trial in facts["trials"] if trial["params"]]  # a search chooses values as a trial starts
    for trial in sorted(chosen, key=rank)[:_MOST_ROWS]:
        value = ["-" if trial["value"] is None else describe_number(trial["value"])] if metric else []
        params = (printable(trial["params"].get(name, "-"))[:40] for name in names)
        rows.append([trial["id"], output.state(Status(trial["state"])), *value, *params])
    if chosen:
        click.echo()
        output.print_table(rows)
    if chosen and (more := len(facts["trials"]) - len(rows[1:])):
        click.echo(f"and {more:,} more, which --json lists")
    if facts["best"]:
        click.echo(f"\nTo train the best on its own: hpckit rerun {shlex.quote(facts['best']['id'])}")
    elif not sign:
        click.echo("\nTo rank them, set `metric: {name: val_loss, goal: min}`.", err=True)
