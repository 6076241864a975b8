"""The variables that a job inherits from the shell that submits it."""

import os
from collections.abc import Mapping

from hpckit.slurm.commands import without_slurm_variables
from hpckit.util.patterns import lazy_pattern

# These describe the submitting shell's own job, terminal, repository or GPUs, and would be wrong in the new job.
_ALWAYS_STALE = lazy_pattern(
    r"HPCKIT_(RUN|STOP|DONE|RANK|LOCAL|AFTER)_\w+|HPCKIT_(RESUME|ATTEMPT)|TMUX(_PANE)?"
    r"|(CUDA|ROCR|HIP)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|GIT_(DIR|WORK_TREE|INDEX_FILE|COMMON_DIR|OBJECT_DIRECTORY)"
)
_STALE_INSIDE_A_JOB = lazy_pattern(
    r"TMPDIR|(LOCAL_|GROUP_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|(PMIX?|OMPI_COMM|TORCHELASTIC)_\w+"
)
_RUNTIME = lazy_pattern(r".*/runtime/[0-9a-f]{16}")


def job_environment(secrets: Mapping[str, str]) -> dict[str, str]:
    inside_a_job = "SLURM_JOB_ID" in os.environ
    environment = {
        name: value
        for name, value in without_slurm_variables(os.environ).items()
        if not _ALWAYS_STALE.fullmatch(name) and not (inside_a_job and _STALE_INSIDE_A_JOB.fullmatch(name))
    }
    if "PYTHONPATH" in environment:
        entries = environment["PYTHONPATH"].split(os.pathsep)
        environment["PYTHONPATH"] = os.pathsep.join(entry for entry in entries if not _RUNTIME.fullmatch(entry))
    if environment.get("HOME"):  # a link on the way to it may exist only on the login node
        environment["HOME"] = os.path.realpath(environment["HOME"])
    return environment | dict(secrets)
