"""How a sweep's trials are spread over jobs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from hpckit.runs.record import Layout
from hpckit.spec.experiment import Experiment

_SEARCHERS = 4  # trials at once, unless `parallel` says: a search learns only from those that have got somewhere
_SLACK = 60  # seconds for each trial of a worker, around its own limit


class SiteLimits(NamedTuple):
    """What the site allows."""

    array_size: int = 1001
    jobs: int = 5000  # that may be queued now
    time: int | None = None  # seconds


def per_gpu(experiment: Experiment) -> int:
    share = experiment.gpus and experiment.gpus.share
    return max(1, int(1 / share + 0.1)) if share else 1  # 0.334 is meant as a third


def on_slurm(experiment: Experiment, again: Sequence[int] | None, limits: SiteLimits) -> Layout:
    sweep = experiment.sweep
    assert sweep
    count = sweep.size if again is None else len(again)
    is_adaptive = sweep.method == "tpe" or bool(sweep.asha)
    parallel = min(count, sweep.parallel or (max(_SEARCHERS, per_gpu(experiment)) if is_adaptive else count))
    if per_gpu(experiment) == 1 and not is_adaptive and count <= limits.jobs:
        return _layout(experiment, again, count, 1, parallel, limits.array_size, is_shared=False)
    workers = max(1, min(math.ceil(parallel / per_gpu(experiment)), limits.jobs, limits.array_size))
    slots = min(per_gpu(experiment), math.ceil(parallel / workers))
    parallel = min(parallel, workers * slots)
    job = _for_slots(experiment, slots, experiment.gpu_count)
    if experiment.time:  # with less, a worker continues in a new job
        wanted = (experiment.time + _SLACK) * math.ceil(count / parallel)
        job = replace(job, time=max(experiment.time, min(wanted, limits.time or 86400)))
    return _layout(job, again, workers, slots, parallel, limits.array_size, is_shared=True)


def on_one_machine(experiment: Experiment, again: Sequence[int] | None, gpus: int, cpus: int) -> Layout:
    """One job runs as many trials at once as fit on these GPUs, or else on these CPUs."""
    sweep = experiment.sweep
    assert sweep
    count, each = sweep.size if again is None else len(again), experiment.gpu_count
    if each:
        fitting = gpus // each * per_gpu(experiment)
        at_once = min(sweep.parallel or fitting, fitting)
    else:
        at_once = sweep.parallel or cpus // (experiment.cpus or 1)
    slots = max(1, min(count, at_once))
    job = replace(_for_slots(experiment, slots, math.ceil(slots / per_gpu(experiment)) * each), time=None)
    return _layout(job, again, 1, slots, slots, 1, is_shared=True)


def _for_slots(experiment: Experiment, slots: int, gpus: int) -> Experiment:
    if slots == 1:
        return experiment
    cpus = (experiment.cpus or experiment.ranks_per_node) * slots
    shared = experiment.gpus and experiment.gpus._replace(number=gpus)
    return replace(experiment, cpus=cpus, mem=experiment.mem and experiment.mem * slots, gpus=shared)


def _layout(
    job: Experiment,
    again: Sequence[int] | None,
    workers: int,
    slots: int,
    parallel: int,
    array_size: int,
    is_shared: bool,
) -> Layout:
    """The worker warns and restarts its trials itself, so its job asks the scheduler for neither."""
    return Layout(
        job=replace(job.with_one_attempt(), sweep=None).to_json(),
        workers=workers,
        slots=slots,
        parallel=parallel,
        array_size=array_size,
        is_shared=is_shared,
        again=None if again is None else list(again),
    )
