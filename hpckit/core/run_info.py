"""What is told about a run. Programs rely on the JSON keys, so they are only ever added to."""

import math
import shlex
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from hpckit.backends.table import reserved_partition
from hpckit.errors import HpckitError
from hpckit.runs.record import Assets, Code
from hpckit.runs.run import Run
from hpckit.runs.status import Status
from hpckit.slurm.request import read_request
from hpckit.spec.experiment import BEST_SUFFIX, Experiment
from hpckit.spec.states import State
from hpckit.spec.units import Gpus, describe_bytes, describe_duration, describe_number, plural

if TYPE_CHECKING:
    from hpckit.script.prepared import AssetPaths

MOST_OUTPUTS = 1000


class RunsRequest(NamedTuple):
    runs: Sequence[str]  # as the user has typed them
    with_json: bool = False


class RunInfo(NamedTuple):
    label: str
    status: Status
    json: dict[str, Any] | None  # It is costly, so it is there only if the request was `with_json`.


class MetricValue(NamedTuple):
    name: str
    value: float
    summary: str = "last"


def run_info(run: Run, status: Status, with_json: bool = False) -> RunInfo:
    return RunInfo(run.label, status, describe(run, status) if with_json else None)


def describe(run: Run, status: Status) -> dict[str, Any]:
    return {
        "id": run.label,
        "uuid": run.record["uuid"],
        "name": run.record["name"],
        "cluster": run.caller.host_name,
        "partition": partition(run, status),
        "job_ids": run.all_job_ids,
        "state": status.state,
        "reason": status.reason,
        "cause": cause(status),
        "finished": status.finished,
        "exit_code": status.exit_code,
        "stalled_since": timestamp(status.stalled_since),
        "submitted": timestamp(run.record["created"]),
        "attempts": [
            attempt._asdict()
            | {"started": timestamp(attempt.started), "ended": timestamp(attempt.ended)}
            | {"vars": experiment and experiment.get("vars", {})}
            for attempt, experiment in zip(run.attempts(status), run.attempt_settings(), strict=False)
        ],
        "dir": str(run.dir),
        "workdir": str(run.workdir),
        "log": None if run.is_pipeline else str(run.log),
        "script": None if run.is_pipeline else str(run.script),
        "project": run.record["project"],
        "commit": code["commit"] if (code := run.record["code"]) else None,
        "vars": run.record["experiment"].get("vars", {}),
        "rerun_of": run.record["rerun_of"],
        "continues": run.record.get("continues"),
        "after": [run.caller.label(name) for name in awaited_runs(run)],
        "pipeline": run.caller.label(run.pipeline_id) if run.pipeline_id else None,
        "step_states": status.steps,
        "metric": _described_metric(run, status),
        "push": push_state(run, status),
        "trial_states": status.trials,
        "rental": rental(run),
    }


def awaited_runs(run: Run) -> list[str]:
    """Once the best trial of a sweep is chosen, that trial is named."""
    names = []
    for name in run.record["experiment"].get("after", run.record["after"]):  # hpckit 0.4 had only the latter
        trial = run.choices[name]["trial"] if name in run.choices else None
        names.append(name if trial is None else f"{name.removesuffix(BEST_SUFFIX)}.{trial}")
    return names


def rental(run: Run) -> dict[str, Any] | None:
    """A trial's is its sweep's."""
    if not (known := run.record.get("rental")):
        return None
    from hpckit.backends.cloud.ledger import Ledger

    with suppress(HpckitError):
        if lease := Ledger(run.storage).of_run(run):
            prices = {"price_per_hour": lease.offer.price, "disk_price_per_day": lease.offer.disk_price}
            prices["cost"] = lease.cost + known["spent"]
            return (
                {"machine": lease.name, "gpu": known["gpu"], "is_billed": not lease.ended}
                | {key: round(dollars, 4) for key, dollars in prices.items()}
                | {"cost_is_at_most": lease.is_guessed}
            )
    return None


def metric_value(run: Run, status: Status) -> float | None:
    if status.finished or run.is_sweep or not status.started or "metric" not in run.record["experiment"]:
        return None if status.metric is None else float(status.metric)
    from hpckit.metrics.reader import score_of

    score = score_of(run, has_ended=False)
    return score.value if score else None


def current_metric(run: Run, status: Status) -> MetricValue | None:
    value, metric = metric_value(run, status), run.record["experiment"].get("metric", {})
    return None if value is None else MetricValue(metric["name"], value, metric.get("summary") or "last")


def _described_metric(run: Run, status: Status) -> dict[str, Any] | None:
    if not (metric := run.record["experiment"].get("metric")):
        return None
    value, summary = metric_value(run, status), metric.get("summary") or "last"
    return {"name": metric["name"], "summary": summary, "value": finite_or_none(value), "not_finite": not_finite(value)}


def finite_or_none(value: float | None) -> float | None:
    """JSON has no NaN and no infinity."""
    return value if value is not None and math.isfinite(value) else None


def not_finite(value: float | None) -> str | None:
    """Return what a null in the JSON stands for: `NaN`, `inf` or `-inf`."""
    return None if value is None or math.isfinite(value) else describe_number(value)


def push_state(run: Run, status: Status) -> str | None:
    """For a run with `results.push` that has ended: `pushed`, or `due`."""
    if not (run.record["experiment"].get("results") and status.finished and status.started):
        return None
    return "pushed" if run.events().get("pushed") else "due"


def describe_fully(run: Run, status: Status) -> dict[str, Any]:
    """With what is too costly to find for every run in a list."""
    from hpckit.snapshot.outputs import load_manifest, outputs
    from hpckit.standalone.packages import read_records

    code, inherited = run.code_dir, run.record.get("inherited")
    found = [str(path) for path in islice(outputs(run, load_manifest(run)), MOST_OUTPUTS)]
    packages = [
        {
            "attempt_started": timestamp(record["attempt_started"]),
            "env": record["prefix"],
            "versions": record["packages"],
        }
        for record in read_records(str(run.dir))
    ]
    return (
        describe(run, status)
        | {"code": str(code) if code else None, "outputs": found}
        | {"packages": packages, "inherited": inherited["values"] if inherited else {}}
        | describe_assets(run.storage, run.record.get("provisions"))
        | _efficiency(run, status)
        | _restarts(run, status)
        | {"wandb_sync": _wandb_sync(run)}
    )


def _restarts(run: Run, status: Status) -> dict[str, Any]:
    from hpckit.runs.notices import Notices
    from hpckit.runs.progress import read_progress

    attempts, progress = run.attempts(status), read_progress(run)
    ends = [attempt.ended for attempt in attempts]
    if ends and not status.finished:
        ends[-1] = ends[-1] or int(time.time())
    seconds = sum(end - attempt.started for attempt, end in zip(attempts, ends, strict=True) if end)
    has_every_attempt = progress and len(progress.attempts) >= len(attempts)
    productive = progress.productive_seconds() if progress and has_every_attempt and seconds else None
    return {
        "total_seconds": seconds,
        "productive_share": None if productive is None else round(min(productive / seconds, 1), 3),
        "avoided_nodes": (run.sweep or run).events().avoided_nodes,
        "undelivered_notices": Notices(run).undelivered,
    }


def _efficiency(run: Run, status: Status) -> dict[str, Any]:
    from hpckit.explain.efficiency import advise
    from hpckit.metrics.usage import sum_up

    usage = sum_up(run)
    return {"usage": usage and usage._asdict(), "advice": list(advise(run, status, usage)) if usage else []}


def _wandb_sync(run: Run) -> str | None:
    tops = [run.dir] if run.batch or run.is_session else [run.dir, run.workdir]
    found = [path for top in tops for inner in ("wandb", "*/wandb") for path in top.glob(f"{inner}/offline-run-*")]
    if found:
        from hpckit.snapshot.outputs import taken_by

        taken = taken_by(run)
        found = [path for path in found if not taken.is_unchanged(str(path.relative_to(run.dir)))]
    return shlex.join(["wandb", "sync", *map(str, sorted(set(found)))]) if found else None


def describe_assets(storage: Path, assets: Assets | None) -> dict[str, Any]:
    prefix = asset_paths(storage, assets).prefix if assets else None
    return {"env": str(prefix) if prefix else None, "hub": assets["hub"] if assets else []}


def asset_paths(storage: Path, assets: Assets) -> "AssetPaths":
    from hpckit.environments.cache import EnvCache
    from hpckit.script.prepared import AssetPaths

    return AssetPaths(EnvCache(storage).prefix(assets["env"]) if assets["env"] else None, assets["variables"])


def describe_code(code: Code) -> str:
    if not code["commit"]:
        return plural(code["files"], "file")
    changes = f" and {plural(code['uncommitted'], 'uncommitted file')}" if code["uncommitted"] else ""
    return code["commit"][:7] + changes


def describe_resources(experiment: Experiment, is_script: bool = False) -> str:
    """Return what was asked for, such as `1 GPU, 16 GB, 10 hours`."""
    request = read_request(experiment.sbatch)
    if not is_script:
        # The GPUs may come from an sbatch option, such as the one that SBATCH_GRES sets.
        return _describe_each_node(replace(experiment, gpus=experiment.gpus or _first_type(request.gpus)))
    evenly = {"node": request.nodes} | {key: n * request.nodes for key, n in request.per_node().items()}
    # With --ntasks alone, Slurm fills one node first, so the nodes may differ.
    is_uneven = request.nodes > 1 and "ntasks" in request.options and "ntasks-per-node" not in request.options
    if request.totals() == evenly and not (request.leaves_nodes_open or is_uneven):
        return _describe_each_node(experiment)
    # The script leaves it to Slurm how its tasks are spread, so only the totals are known.
    gpus, mem = _first_type(request.total_gpus), request.total_mem or None
    text = _describe_each_node(replace(experiment, nodes=None, time=None, gpus=gpus, cpus=request.total_cpus, mem=mem))
    text += " in all"
    if request.nodes > 1:
        text += f" on {request.nodes} nodes"
    if request.leaves_nodes_open:
        text = f"at least {text}"
    return text if experiment.time is None else f"{text}, {describe_duration(experiment.time)}"


def _first_type(gpus: Mapping[str, int]) -> Gpus | None:
    return next((Gpus(number, kind or None) for kind, number in gpus.items()), None)


def _describe_each_node(experiment: Experiment) -> str:
    gpus, parts = experiment.gpus, []
    if gpus and gpus.share and experiment.sweep:
        parts.append(f"{gpus.share:g} of a GPU")
    elif gpus and gpus.number:
        parts.append(plural(gpus.number, f"{gpus.type or ''} GPU".lstrip()))
    if experiment.cpus:
        parts.append(plural(experiment.cpus, "CPU"))
    if experiment.mem is not None:
        parts.append(describe_bytes(experiment.mem * 1024**2) if experiment.mem else "all memory")
    if (experiment.nodes or 1) > 1:
        parts = [_each_with(f"{experiment.nodes} nodes", parts)]
    if experiment.time is not None:
        parts.append(describe_duration(experiment.time))
    if experiment.sweep:
        return _each_with(plural(experiment.sweep.size, "trial"), parts)
    return ", ".join(parts)


def _each_with(things: str, parts: Sequence[str]) -> str:
    return f"{things}, each with {', '.join(parts)}" if parts else things


def command_for(verb: str, *labels: str) -> str:
    return f"hpckit {verb} {shlex.join(labels)}"


def cause(status: Status) -> str | None:
    """The short form of `why`, at no cost: it was stored with an end, or follows from the reason to wait."""
    if status.state != State.PENDING:
        return status.cause
    from hpckit.explain.reasons import family

    return family(status.reason)[0]


def partition(run: Run, status: Status) -> str | None:
    if reserved := reserved_partition(run.backend):
        return run.caller.host_name if run.caller.is_server else reserved
    asked: str | None = run.record["experiment"].get("partition")
    return status.partition or asked


def timestamp(seconds: float | None) -> str | None:
    return None if seconds is None else time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))
