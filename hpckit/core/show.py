"""Everything about one run, and the trials of a sweep."""

import os
import shlex
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from hpckit.core import run_info
from hpckit.core.run_info import MetricValue, RunInfo, finite_or_none, not_finite
from hpckit.core.status import open_store, reconcile, with_cause
from hpckit.remote.host import Host
from hpckit.runs.kinds import LOG_NAME
from hpckit.runs.lookup import find_run
from hpckit.runs.pipeline import all_steps
from hpckit.runs.run import Run
from hpckit.runs.status import UNKNOWN, Attempt, Status
from hpckit.runs.store import Store
from hpckit.runs.trials import Trial, Trials
from hpckit.spec.states import State
from hpckit.spec.training import Recover
from hpckit.spec.units import describe_number
from hpckit.util.progress import Progress

_LEADERBOARD_ROWS = 20


class ShowRequest(NamedTuple):
    run: str | None
    with_all_trials: bool  # in order, instead of a leaderboard


class TrialInfo(NamedTuple):
    """Programs rely on the names of these fields, which are the keys in the JSON."""

    id: str
    params: dict[str, Any]
    state: str
    value: float | None  # what `metric.summary` asks for
    last: float | None
    best: float | None
    not_finite: str | None  # what the last value is, if it is NaN or infinite
    dir: str
    workdir: str
    log: str


class SweepInfo(NamedTuple):
    size: int
    params: list[str]
    has_goal: bool
    best: TrialInfo | None
    summary: str
    notes: list[str]


class StepInfo(NamedTuple):
    name: str
    label: str
    status: Status
    after: list[str]  # the steps that it waits for
    is_own: bool  # Otherwise it ran in an earlier pipeline.
    metric: MetricValue | None
    facts: dict[str, Any] | None  # None if it was not queued


class RunDetails(NamedTuple):
    """The JSON of `show`, and what is shown to people beside it."""

    info: RunInfo
    facts: dict[str, Any]
    created: float
    job_ids: list[str]
    resources: str
    command: str
    vars: dict[str, str]  # without those that are swept
    code: str | None  # None if it is not frozen
    launcher: str | None
    ranks_per_node: int
    requeue: int | None
    recover: Recover | None
    attempts: list[Attempt]
    output_folders: list[str]  # those of the outputs that are folders
    is_sbatch_script: bool
    metric_name: str | None
    metric: MetricValue | None
    push_repo: str | None
    sweep: SweepInfo | None
    open_vars: list[str]  # They get their values from a best trial that is not known yet.
    steps: Sequence[StepInfo] = ()


def show(request: ShowRequest, ui: Progress) -> Iterator[RunDetails | TrialInfo]:
    """Yield the details, and then a sweep's trials one by one, because there may be too many to hold."""
    store = open_store(ui.caller)
    run = find_run(store, request.run)
    if run.is_pipeline:
        yield _describe_pipeline(store, run, ui)
        return
    status = reconcile(store, [run], ui)[run.id]
    if run.sweep:
        status = with_cause(run, status)
    if not run.is_sweep:
        yield _details(run, status, None)
        return
    trials = Trials(run, status)
    yield _details(run, status, _describe_sweep(trials))
    if request.with_all_trials:
        yield from _describe_trials(trials, range(trials.spec.size))
        return
    if run.outcome and (damage := trials.damage()):
        ui.warn(damage)
    # A search chooses a trial's values only when the trial starts.
    with_values = range(trials.spec.size if trials.spec.method == "grid" else 0)
    unstarted = (number for number in with_values if "started" not in trials.entry(number))
    yield from _describe_trials(trials, islice(chain(trials.ranked(), unstarted), _LEADERBOARD_ROWS))


def show_on(host: Host, request: ShowRequest, ui: Progress) -> tuple[RunDetails, Iterator[TrialInfo]]:
    items = host.stream(show, request, ui)
    details = next(items)
    assert isinstance(details, RunDetails)
    trials = (item for item in items if isinstance(item, TrialInfo))
    return details, trials if details.sweep else iter(list(trials))  # the call ends once its items are read


def as_json(details: RunDetails, trials: Iterator[TrialInfo]) -> dict[str, Any]:
    """A sweep's `trials` are an iterator."""
    if details.steps:
        steps = [
            (step.facts or {"id": step.label, "state": step.status.state}) | {"step": step.name}
            for step in details.steps
        ]
        return details.facts | {"steps": steps}
    if not details.sweep:
        return details.facts
    best = details.sweep.best
    listed = (trial._asdict() for trial in trials)
    return details.facts | {"trials": listed, "best": best and best._asdict(), "notes": details.sweep.notes}


def _details(run: Run, status: Status, sweep: SweepInfo | None) -> RunDetails:
    experiment, code = run.experiment, run.record["code"]
    facts = run_info.describe_fully(run, status)
    swept = experiment.sweep.names if experiment.sweep else []
    open_vars = list(
        {name: None for choice in run.choices.values() if not choice["is_made"] for name in choice["vars"]}
    )
    return RunDetails(
        info=run_info.run_info(run, status),
        facts=facts,
        created=run.record["created"],
        job_ids=run.record["job_ids"],
        resources=run_info.describe_resources(experiment, is_script=bool(run.batch)),
        command=experiment.run if isinstance(experiment.run, str) else shlex.join(experiment.run),
        vars={name: value for name, value in experiment.vars.items() if name not in (*swept, *open_vars)},
        code=run_info.describe_code(code) if code else None,
        launcher=experiment.launcher,
        ranks_per_node=experiment.ranks_per_node if experiment.launcher else 1,
        requeue=experiment.requeue,
        recover=experiment.recover,
        attempts=list(run.attempts(status)),
        output_folders=list(filter(os.path.isdir, facts["outputs"])),
        is_sbatch_script=bool(run.batch),
        metric_name=experiment.metric.name if experiment.metric else None,
        metric=run_info.current_metric(run, status),
        push_repo=experiment.results.push if experiment.results else None,
        sweep=sweep,
        open_vars=open_vars,
    )


def _describe_pipeline(store: Store, pipeline: Run, ui: Progress) -> RunDetails:
    runs = {step.id: step for step in all_steps(pipeline)}
    known = reconcile(store, [pipeline, *runs.values()], ui)
    status, steps = known[pipeline.id], []
    for name, step in (pipeline.record["steps"] or {}).items():
        label, is_own = store.caller.label(step["id"]), step["id"] in pipeline.step_ids
        if run := runs.get(step["id"]):
            own = known[run.id]
            metric, facts = run_info.current_metric(run, own), run_info.describe(run, own)
        else:
            own, metric, facts = Status((status.steps or {}).get(name, UNKNOWN)), None, None
        steps.append(StepInfo(name, label, own, step["after"], is_own, metric, facts))
    details = _details(pipeline, status, None)._replace(steps=steps)
    if code := next((runs[step_id].record["code"] for step_id in pipeline.step_ids if step_id in runs), None):
        details.facts["commit"] = code["commit"]
        details = details._replace(code=run_info.describe_code(code))
    return details


def _describe_sweep(trials: Trials) -> SweepInfo:
    best = trials.best()
    return SweepInfo(
        size=trials.spec.size,
        params=[name for name in trials.spec.names if not name.startswith("HPCKIT_")],
        has_goal=bool(trials.metric and trials.metric.goal),
        best=None if best is None else next(_describe_trials(trials, [best])),
        summary=(trials.metric and trials.metric.summary) or "last",
        notes=list(_notes(trials)),
    )


def _notes(trials: Trials) -> Iterator[str]:
    """Yield what a reader of the leaderboard must know in order to trust it."""
    metric, label = trials.metric, trials.sweep.label
    if not metric:
        return
    winners = trials.winners()
    if winners and winners[0] != winners[1]:
        last, best = trials.last_and_best(winners[0])[0], trials.last_and_best(winners[1])[1]
        assert last is not None
        assert best is not None
        other = "last" if metric.summary == "best" else "best"
        yield (
            f"The last values would choose {label}.{winners[0]} ({describe_number(last)}), and the best values "
            f"{label}.{winners[1]} ({describe_number(best)}). To rank a sweep by its {other} values, "
            f"add `summary: {other}` to `metric`."
        )
    if trials.journal.most_repeats > 1:
        yield (
            f"A trial has trained up to {trials.journal.most_repeats} times, as for folds. "
            "Its values are the means over those repeats."
        )
    if trials.journal.has_stages:
        yield (
            "A trial has trained in several stages, and its values are those of the last stage. "
            "To average them instead, print a line such as `fold 2` before each."
        )
    if warning := trials.asha_warning():
        yield warning


def _describe_trials(trials: Trials, numbers: Iterable[int]) -> Iterator[TrialInfo]:
    from hpckit.metrics.reader import score_of

    workdir = Path(Trial(trials, 0).workdir).relative_to(trials.folder(0))
    for number in numbers:
        state, value, folder = trials.state(number), trials.value(number), trials.folder(number)
        last, best = trials.last_and_best(number)
        if state == State.RUNNING and (score := score_of(Trial(trials, number), has_ended=False)):
            value, last, best = score.value, score.last, score.best
        yield TrialInfo(
            id=f"{trials.sweep.label}.{number}",
            params=trials.params(number),
            state=state,
            value=finite_or_none(value),
            last=finite_or_none(last),
            best=finite_or_none(best),
            not_finite=not_finite(last),
            dir=str(folder),
            workdir=f"{folder}/{workdir}",
            log=f"{folder}/{LOG_NAME}",
        )
