"""Checking a sweep, and choosing the trials that a resume runs."""

from hpckit.backends import layout
from hpckit.errors import HpckitError, InputError
from hpckit.extras import need_package
from hpckit.runs.run import Run
from hpckit.runs.status import Status
from hpckit.runs.trials import Trials
from hpckit.spec.experiment import Experiment
from hpckit.spec.problems import Problems
from hpckit.spec.states import FINISHED_STATES
from hpckit.util.progress import Progress


def check_sweep(experiment: Experiment, runs_with_this_python: bool, problems: Problems, progress: Progress) -> None:
    assert experiment.sweep
    if runs_with_this_python and experiment.sweep.method != "grid":
        need_package("optuna", "optuna", "A search", progress)
    for name in experiment.sweep.names:
        if name in experiment.variables_in("prepare", "build"):
            problems.add(
                experiment.where("sweep"),
                f"`prepare` and `build` run only once, so they cannot use {name}. "
                "Make what every trial needs, and choose among that in `run`.",
            )
    if layout.per_gpu(experiment) > 1 and ((experiment.nodes or 1) > 1 or experiment.launcher == "srun"):
        problems.add(experiment.where("gpus"), "trials that share a GPU have one node, and no srun. Use whole GPUs.")


def to_repeat(sweep: Run, status: Status, failed: bool, size: int) -> list[int]:
    """Return the trials that have not run to their end, up to a new `size`. With `failed`, add the failed ones."""
    trials = Trials(sweep, status)
    if damage := trials.damage():
        raise HpckitError(
            f"{damage}\nThey would run again over their outputs. Rerun single trials, or the whole sweep."
        )
    if trials.journal.halt and trials.lack_the_metric() and not trials.all_crash():
        raise InputError(
            f"{sweep.label} would stop again, as no trial reports its `metric`. Correct that, and submit it again."
        )
    left = {number for number in range(size) if trials.journal.state(number) not in FINISHED_STATES}
    if not (numbers := sorted(left.union(trials.failures() if failed else ()))):
        hint = "" if failed or not trials.failures() else " To repeat its failures, use --failed."
        if not hint and not failed and trials.spec.method == "grid":
            hint = " To give it more values, add a --sweep."
        raise InputError(f"{sweep.label} has no {'failed' if failed else 'unfinished'} trials.{hint}")
    return numbers
