"""Mistakes in the use of the keys for long and distributed training that show only after all layers are merged."""

import re

from hpckit.spec import units
from hpckit.spec.experiment import Experiment
from hpckit.spec.problems import Problems, did_you_mean
from hpckit.spec.sbatch_options import CLASHES, clashes
from hpckit.util.patterns import lazy_pattern

_STARTS_RANKS = lazy_pattern(
    r"(?m)(?:^|&&|;)\s*(?:\w+=\S*\s+)*(?:(?:exec|uv run|poetry run|pixi run)\s+)?"
    r"(torchrun|deepspeed|srun|mpirun|accelerate launch|python3? -m torch\.distributed\.(?:run|launch))\s"
)


def check(experiment: Experiment, problems: Problems) -> None:
    if experiment.launcher:
        _check_launcher(experiment, problems)
    elif experiment.procs and "launcher" not in experiment.origins:
        problems.add(
            experiment.where("procs"), "`procs` needs a launcher to start the processes. Add `launcher: torchrun`."
        )
    if "signal" in experiment.sbatch and (experiment.launcher or experiment.warning):
        problems.add(
            experiment.where("sbatch.signal"),
            "this signal would not reach the program. Write it like `warn: {before: 5m, signal: USR1}` instead.",
        )
    _check_on_resume(experiment, problems)
    if experiment.may_restart and str(experiment.sbatch.get("open-mode", "append")) != "append":
        problems.add(experiment.where("sbatch.open-mode"), "a restart would erase the log. Remove `open-mode`.")
    if experiment.time and experiment.warning and experiment.warning.before >= experiment.time:
        before, time = map(units.describe_duration, (experiment.warning.before, experiment.time))
        problems.add(
            experiment.where("warn") or experiment.where("requeue") or experiment.where("time"),
            f"the warning comes {before} before the limit, but the job has only {time}, so it would stop at once. "
            f"Ask for more time, or set `warn: {{before: {max(1, experiment.time // 4)}s}}`.",
        )


def _check_on_resume(experiment: Experiment, problems: Problems) -> None:
    used_earlier = experiment.variables_in("prepare", "build").union(
        *(repo.var_names for repo in (*experiment.models, *experiment.datasets))
    )
    for name in experiment.on_resume:
        where = experiment.where(f"on_resume.{name}")
        if name not in experiment.vars:
            guess = did_you_mean(name, experiment.vars)
            fix = (
                f"Did you mean {guess}?" if guess else "Declare it under `vars`, with its value for the first attempt."
            )
            problems.add(where, f"there is no var called {name}. {fix}")
        elif experiment.sweep and name in experiment.sweep.names:
            problems.add(where, f"{name} is swept, so a trial must keep its value. Use another var for resuming.")
        elif name in used_earlier:
            problems.add(where, f"{name} chooses what is prepared before the job. Use another var for resuming.")


def _check_launcher(experiment: Experiment, problems: Problems) -> None:
    command = experiment.run if isinstance(experiment.run, str) else " ".join(experiment.run)
    where = experiment.where("run")
    if nested := _STARTS_RANKS.search(command.replace("\\\n", " ") + " "):
        problems.add(
            where,
            f"the launcher runs this command once for each rank, so each would start {nested[1]} again. "
            "Write the program alone, as in `run: python train.py`, or remove `launcher`.",
        )
    elif script := re.match(r"\s*([\w.-]+\.py)(\s|$)", command):
        problems.add(where, f"`run` must be a whole command, even with a launcher. Write `python {script[1]}`.")
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        if name in experiment.vars or name in experiment.env:
            place = experiment.where(f"vars.{name}") or experiment.where(f"env.{name}")
            problems.add(place, f"the launcher sets {name} for each rank. Remove it, or choose another name.")
    for name, text in experiment.env.items():
        if used := re.search(r"\$\{?((?:LOCAL_)?RANK|SLURM_(?:PROC|LOCAL|NODE)ID)\b", text):
            problems.add(
                experiment.where(f"env.{name}"),
                f"`env` is set once, before there are ranks, so ${used[1]} would be wrong. Export {name} in `run`.",
            )
    for name, value in experiment.sbatch.items():
        if (name.startswith("ntasks") and clashes(name, value)) or name == "cpus-per-task":
            fix = "Use `cpus`, which is per node." if name == "cpus-per-task" else "Use `gpus` or `procs`."
        elif name in CLASHES["gpus"] and clashes(name, value):
            fix = "Use `gpus`, which is per node."
        else:
            continue
        problems.add(
            experiment.where(f"sbatch.{name}"), f"the launcher sets this option, because it places the ranks. {fix}"
        )
