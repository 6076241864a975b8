"""The `#SBATCH` lines of a script. Only what the user asked for is emitted: some site refuses each option."""

from collections.abc import Mapping

from hpckit.script.quoting import directive_value
from hpckit.spec.experiment import LOCAL, SBATCH_KEYS, Experiment
from hpckit.spec.site import Site


def options_for(experiment: Experiment, site: Site) -> dict[str, str | bool]:
    """What the experiment asks of Slurm, by the long names of sbatch's options. True is a bare flag."""
    options: dict[str, str | bool] = {}
    for key, (option, value) in _asked(experiment, site).items():
        if key not in site.omit:
            options[option] = f"{options[option]},{value}" if option in options else value  # GPUs beside other gres
    return options


def omitted(experiment: Experiment, site: Site) -> list[str]:
    return [key for key in _asked(experiment, site) if key in site.omit and key != "no-requeue"]


def as_directives(options: Mapping[str, str | bool]) -> list[str]:
    return [
        f"--{name}" if value is True else f"--{name}={directive_value(str(value))}" for name, value in options.items()
    ]


def directive_lines(options: Mapping[str, str | bool]) -> list[str]:
    return [f"#SBATCH {directive}" for directive in as_directives(options)]


def literal_pattern(path: str) -> str:
    return path.replace("%", "%%")


def slurm_memory(megabytes: int) -> str:
    if not megabytes:
        return "0"
    return f"{megabytes}M" if megabytes % 1024 else f"{megabytes // 1024}G"


def slurm_time(seconds: int) -> str:
    days, rest = divmod(seconds, 86400)
    clock = f"{rest // 3600:02}:{rest // 60 % 60:02}:{rest % 60:02}"
    if days:
        return f"{days}-{clock}"
    return clock if seconds else "0"


def _asked(experiment: Experiment, site: Site) -> dict[str, tuple[str, str | bool]]:
    """An option and its value, by the name under which a site omits it."""
    warning = experiment.warning
    must_be_even = experiment.launcher and site.gpu_option == "gpus" and "gpus" not in site.omit
    asked = {
        "partition": ("partition", None if experiment.partition == LOCAL else experiment.partition),
        **{option: (option, getattr(experiment, key)) for key, option in SBATCH_KEYS.items()},
        # --gpus counts for the whole job, so the nodes must be pinned for it to mean "per node".
        "nodes": ("nodes", experiment.nodes or (1 if site.gpu_option == "gpus" and experiment.gpu_count else None)),
        "gpus": (site.gpu_option, _gpus(experiment, site.gpu_option)),
        # Slurm may spread --gpus unevenly, while a launcher starts as many ranks on each node.
        **({"even": ("gpus-per-node", _gpus(experiment, "gpus-per-node"))} if must_be_even else {}),
        "cpus": ("cpus-per-task", experiment.cpus),
        "mem": ("mem", None if experiment.mem is None else slurm_memory(experiment.mem)),
        "time": ("time", None if experiment.time is None else slurm_time(experiment.time)),
        **{("sbatch.gpus" if name == "gpus" else name): (name, value) for name, value in experiment.sbatch.items()},
        **_tasks(experiment, site),
        # Most sites restart a job after a node failure or preemption, from the top and over its own log.
        "no-requeue": ("no-requeue", None if experiment.may_restart else True),
        "requeue": ("requeue", True if experiment.may_restart else None),
        **({"open-mode": ("open-mode", "append")} if experiment.may_restart else {}),
        **({"signal": ("signal", f"B:USR1@{warning.before}")} if warning and warning.before else {}),
    }
    return {
        key: (name, True if value is True else str(value)) for key, (name, value) in asked.items() if value is not None
    }


def _tasks(experiment: Experiment, site: Site) -> dict[str, tuple[str, int | None]]:
    """Slurm's default is one CPU for each task, so without `cpus` a launcher asks for a task for each rank."""
    tasks = 1 if experiment.cpus and "cpus" not in site.omit else experiment.ranks_per_node
    # Some sites want `ntasks: 1` in every job. Under a launcher, that has to mean one on each node.
    if experiment.launcher and (tasks > 1 or "ntasks" in experiment.sbatch):
        return {"ntasks": ("ntasks", None), "ntasks-per-node": ("ntasks-per-node", tasks)}
    return {}


def _gpus(experiment: Experiment, option: str) -> str | None:
    gpus = experiment.gpus
    if not gpus or not gpus.number:
        return None
    number = gpus.number * ((experiment.nodes or 1) if option == "gpus" else 1)
    return ":".join(filter(None, ["gpu" if option == "gres" else None, gpus.type, str(number)]))
