"""Mistakes in the use of `build` and `container` that show only after all layers are merged."""

from hpckit.spec import env_files
from hpckit.spec.experiment import Experiment
from hpckit.spec.problems import Problems
from hpckit.util.patterns import lazy_pattern

_CALLS_SLURM = lazy_pattern(r"(?m)(?:^|&&|;)\s*(?:\w+=\S*\s+)*(?:exec\s+)?(srun|apptainer exec|singularity exec)\s")


def check(experiment: Experiment, problems: Problems) -> None:
    if experiment.build and not _is_built(experiment):
        problems.add(
            experiment.where("build"),
            "`build` changes an environment that hpckit builds. Name its file under `conda` or `venv`. "
            "For any other environment, run the command once by hand.",
        )
    if experiment.container and (call := _CALLS_SLURM.search(experiment.command_text)):
        fix = (
            "Remove it, and add `launcher: srun`." if call[1] == "srun" else "Write only the program and its arguments."
        )
        problems.add(experiment.where("run"), f"the command runs in the container, which has no `{call[1]}`. {fix}")


def _is_built(experiment: Experiment) -> bool:
    if experiment.venv:
        return env_files.is_venv_file(experiment.venv.value)
    value = experiment.conda.value if experiment.conda else ""
    return value in env_files.SHIPPED or env_files.is_conda_file(value) or env_files.is_pixi_file(value)
