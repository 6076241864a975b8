import shlex
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import click

from hpckit.cli.options import cluster_option, json_option, run_argument

if TYPE_CHECKING:
    from hpckit.core.show import RunDetails, StepInfo, SweepInfo, TrialInfo
    from hpckit.runs.status import Attempt

_MOST_OUTPUTS = 10


@click.command()
@run_argument()
@json_option
@cluster_option
def show(typed: str | None, as_json: bool, cluster: str | None) -> None:
    """Show a run's state, settings and outputs.

    RUN is an id, a job id, or a name, which means the newest run of that name. Without RUN, it shows this project's
    newest run.

    \b
    Examples:
      hpckit show
      hpckit show dit-1 --json
    """
    from hpckit.cli import output
    from hpckit.cli.terminal import Terminal, print_json
    from hpckit.core import show as operation
    from hpckit.core.router import Router

    terminal = Terminal()
    host = Router(cluster, terminal).for_run(typed)
    run, trials = operation.show_on(host, operation.ShowRequest(typed, with_all_trials=as_json), terminal)
    if as_json:
        print_json(operation.as_json(run, trials))
        return
    click.echo(output.summary(run.info))
    for label, text in _pipeline_settings(run) if run.steps else (*_settings(run), *_results(run)):
        if text:
            click.echo(f"{label:<10} " + text.replace("\n", "\n" + " " * 11))
    if run.sweep:
        _print_leaderboard(run.sweep, list(trials), run.metric_name)
    if run.steps:
        _print_steps(run.steps)


def _pipeline_settings(run: "RunDetails") -> Iterator[tuple[str, str | None]]:
    yield "submitted", _local_time(run.created)
    yield "code", run.code and f"{run.code}, from {run.facts['project']}"
    yield "rerun of", run.facts["rerun_of"]


def _print_steps(steps: "Sequence[StepInfo]") -> None:
    """A step is drawn under the last one that it waits for."""
    from hpckit.cli import output
    from hpckit.core.run_info import command_for
    from hpckit.spec.experiment import BEST_SUFFIX

    order = {step.name: number for number, step in enumerate(steps)}
    children: dict[str | None, list[StepInfo]] = {}
    for step in steps:
        parents = {name.removesuffix(BEST_SUFFIX) for name in step.after} & order.keys()
        children.setdefault(max(parents, key=order.__getitem__, default=None), []).append(step)
    rows = [["STEP", "STATE", "TIME", "AFTER", "METRIC", "DETAIL"]]

    def add(step: "StepInfo", branch: str, indent: str) -> None:
        details = [output.detail(step.status), "" if step.is_own else f"from {step.label}"]
        cells = [output.state(step.status), output.elapsed(step.status), ", ".join(step.after)]
        rows.append([branch + step.name, *cells, output.metric(step.metric), ", ".join(filter(None, details))])
        below = children.get(step.name, [])
        for child in below:
            is_last = child is below[-1]
            add(child, indent + ("└─ " if is_last else "├─ "), indent + ("   " if is_last else "│  "))

    for step in children[None]:
        add(step, "", "")
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    click.echo()
    output.print_table(list(zip(*columns, strict=True)))
    click.echo(f"\nTo see one step: {command_for('show', steps[-1].label)}", err=True)


def _settings(run: "RunDetails") -> Iterator[tuple[str, str | None]]:
    from hpckit.cli import output
    from hpckit.snapshot.variables import SEARCH_PATHS
    from hpckit.spec.units import describe_dollars, describe_duration, plural

    facts = run.facts
    yield "job", ", ".join(filter(None, [*run.job_ids, facts["partition"], run.info.status.nodes]))
    yield "asked for", run.resources
    if rental := facts["rental"]:
        cost = output.cost(rental) + (" so far" if rental["is_billed"] else "")
        yield "rented", f"{rental['gpu']} at {describe_dollars(rental['price_per_hour'])} an hour: {cost}"
    yield "submitted", _local_time(run.created)
    yield "command", run.command
    yield "vars", _assignments(run.vars)
    taken = f", which will set {', '.join(run.open_vars)}" if run.open_vars else ""
    yield "after", ", ".join(facts["after"]) + taken
    yield "inherited", _assignments({key: text for key, text in facts["inherited"].items() if key not in SEARCH_PATHS})
    yield "code", f"{run.code}, from {facts['project']}" if run.code else "live, not frozen"
    yield "env", facts["env"]
    yield "hub", "\n".join(f"{pin['repo']} at {pin['commit'][:7]}" for pin in facts["hub"])
    if run.launcher:
        yield "launcher", f"{run.launcher}, {plural(run.ranks_per_node, 'rank')} a node"
    if run.requeue:
        yield "requeue", f"up to {plural(run.requeue, 'time')}"
    if run.recover:
        hang = f", with a hang after {describe_duration(run.recover.hang)}" if run.recover.hang else ""
        yield "recover", f"up to {plural(run.recover.retries, 'time')}{hang}"
    yield "avoids", ", ".join(facts["avoided_nodes"])
    if run.requeue or len(run.attempts) > 1:
        rows = [[str(number), *_attempt_cells(attempt)] for number, attempt in enumerate(run.attempts, 1)]
        yield "attempts", "\n".join(output.table_lines(rows))
    if len(run.attempts) > 1 and not run.sweep:
        share = (
            "" if facts["productive_share"] is None else f", of which {facts['productive_share']:.0%} was productive"
        )
        yield "time", f"{output.span(facts['total_seconds'])} in {len(run.attempts)} attempts{share}"
    if facts["undelivered_notices"]:
        yield "notify", f"{plural(len(facts['undelivered_notices']), 'notice')} could not be sent. Check the URL."
    yield "continues" if facts["continues"] else "rerun of", facts["rerun_of"]


def _results(run: "RunDetails") -> Iterator[tuple[str, str | None]]:
    from hpckit.cli import output
    from hpckit.core.run_info import command_for
    from hpckit.explain.efficiency import describe_usage
    from hpckit.metrics.usage import Usage

    facts = run.facts
    for key in ("script", "log", "workdir"):
        yield key, facts[key]
    if not run.sweep:
        yield "outputs", _outputs(run)
    if run.metric:
        yield "metric", output.metric(run.metric)
    elif run.metric_name and not run.sweep:
        yield "metric", f"{run.metric_name} not reported. See: {command_for('metrics', run.info.label)}"
    if run.push_repo:
        yield "results", f"{run.push_repo}, {'pushed' if facts['push'] == 'pushed' else 'not pushed yet'}"
    if facts["wandb_sync"]:
        yield "wandb", f"ran offline. On a machine that has its folder and the internet, run:\n{facts['wandb_sync']}"
    if facts["usage"]:
        yield "usage", "\n".join(describe_usage(Usage(**facts["usage"])))
    yield "advice", "\n".join(facts["advice"])


def _outputs(run: "RunDetails") -> str | None:
    from hpckit.util.escapes import printable

    paths = run.facts["outputs"]
    lines = [printable(path) + ("/" if path in run.output_folders else "") for path in paths[:_MOST_OUTPUTS]]
    if len(paths) > _MOST_OUTPUTS:
        lines.append("and more")
    if lines or run.is_sbatch_script:
        return "\n".join(lines)
    return "none" if run.info.status.finished else "none yet"


def _attempt_cells(attempt: "Attempt") -> list[str]:
    from hpckit.cli import output
    from hpckit.runs.events import RECOVERED_CAUSES

    state = "RESTARTED" if attempt.state == "REQUEUED" and attempt.cause in RECOVERED_CAUSES else str(attempt.state)
    if attempt.cause not in (None, "cancelled", "failed"):
        state += f" ({str(attempt.cause).replace('_', ' ')})"
    took = output.span(attempt.ended - attempt.started) if attempt.ended else ""
    return [f"job {attempt.job_id}", _local_time(attempt.started), took, attempt.nodes or "", state]


def _print_leaderboard(sweep: "SweepInfo", trials: "Sequence[TrialInfo]", metric: str | None) -> None:
    from hpckit.cli import output
    from hpckit.core.run_info import command_for
    from hpckit.runs.status import Status
    from hpckit.util.escapes import printable

    columns = _metric_columns(sweep) if metric else []
    headers = [f"{printable(metric or '')} ({column})" for column in columns[:1]] + [
        name.upper() for name in columns[1:]
    ]
    rows = [["TRIAL", "STATE", *headers, *sweep.params]]
    for trial, cells in zip(trials, output.var_cells([trial.params for trial in trials]), strict=True):
        values = [_metric_cell(trial, column) for column in columns]
        params = [cells.get(name, "-") for name in sweep.params]
        rows.append([trial.id, output.state(Status(trial.state)), *values, *params])
    if trials:
        click.echo()
        output.print_table(rows)
        if more := sweep.size - len(trials):
            click.echo(f"and {more:,} more, which --json lists")
    for note in sweep.notes:
        click.echo(f"\n{printable(note)}")
    if sweep.best:
        click.echo(f"\nTo run the best trial again by itself: {command_for('rerun', sweep.best.id)}")
    elif not sweep.has_goal:
        click.echo("\nTo rank them, set `metric: {name: val_loss, goal: min}`.", err=True)


def _metric_columns(sweep: "SweepInfo") -> list[str]:
    """The summary by which the trials are ranked comes first."""
    others = ["last", "best"] if sweep.has_goal else ["last"]
    return list(dict.fromkeys([sweep.summary, *others]))


def _metric_cell(trial: "TrialInfo", column: str) -> str:
    from hpckit.spec.units import describe_number

    value = {"last": trial.last, "best": trial.best, "mean": trial.value}[column]
    return (trial.not_finite or "-") if value is None else describe_number(value)


def _assignments(values: Mapping[str, str]) -> str:
    return " ".join(f"{name}={shlex.quote(value)}" for name, value in values.items())


def _local_time(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))
