"""The `#SBATCH` lines of a script. Only what the user asked for is emitted: some site refuses each option."""

from hpckit.script.quoting import directive_value
from hpckit.spec.experiment import LOCAL, Experiment


def directives(
    experiment: Experiment, name: str | None, log: str | None = None, folder: str | None = None
) -> list[str]:
    """`log` is an sbatch file pattern: see `literal_pattern`."""
    extra = dict(experiment.sbatch)
    gres = [_gpu_gres(experiment), extra.pop("gres", None)]
    options = {
        "job-name": name,
        "partition": None if experiment.partition == LOCAL else experiment.partition,
        "account": experiment.account,
        "qos": experiment.qos,
        "constraint": experiment.constraint,
        "nodes": experiment.nodes,
        "gres": ",".join(str(part) for part in gres if part) or None,
        "cpus-per-task": experiment.cpus,
        "mem": None if experiment.mem is None else slurm_memory(experiment.mem),
        "time": None if experiment.time is None else slurm_time(experiment.time),
        **extra,
        "chdir": folder,
        "output": log,
        # Most sites restart a job after a node failure or preemption, from the top and over its own log.
        "no-requeue": True,
    }
    return [
        f"--{option}" if value is True else f"--{option}={directive_value(str(value))}"
        for option, value in options.items()
        if value is not None
    ]


def literal_pattern(path: str) -> str:
    return path.replace("%", "%%")


def slurm_memory(megabytes: int) -> str:
    if not megabytes:
        return "0"
    return f"{megabytes}M" if megabytes % 1024 else f"{megabytes // 1024}G"


def slurm_time(seconds: int) -> str:
    days, rest = divmod(seconds, 86400)
    clock = f"{rest // 3600:02}:{rest // 60 % 60:02}:{rest % 60:02}"
    return f"{days}-{clock}" if days else clock if seconds else "0"


def _gpu_gres(experiment: Experiment) -> str | None:
    gpus = experiment.gpus
    if not gpus or not gpus.number:
        return None
    return f"gpu:{gpus.type}:{gpus.number}" if gpus.type else f"gpu:{gpus.number}"
