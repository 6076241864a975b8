"""The lines that run an experiment's own part in its container. All else in the script stays on the host."""

import os
import re
from collections.abc import Sequence

from hpckit.script import quoting
from hpckit.script.layout import CONTAINER_FUNCTIONS, Script
from hpckit.spec.experiment import VARIABLE, Experiment, is_rooted
from hpckit.spec.project import Source


def add_settings(
    script: Script, experiment: Experiment, source: Source, shared: Sequence[str] | None, is_live: bool = False
) -> None:
    """`shared` are the mounts for a job's frozen code. Without them, or if `is_live`, the project is mounted."""
    assert experiment.container
    script.head.append("# shellcheck disable=SC2034,SC2154,SC2317,SC2329 # The container's shell uses these too.")
    script.unreached -= CONTAINER_FUNCTIONS
    if not experiment.launcher:
        script.unreached |= {"hpckit_serve_ranks", "hpckit_needs_srun"}
    script.set(has_container=True, has_gpus=bool(experiment.gpu_count) or _asks_sbatch_for_gpus(experiment))
    script.set(kept=experiment.secrets)
    script.set(shared=shared)
    if shared is None or is_live:
        script.set(project=os.path.relpath(source.project, source.folder))
    else:
        script.unreached.add("hpckit_mount_live_project")
    inputs = [re.sub(r"/[^/]*[*?\[].*", "", path) for path in experiment.inputs or () if is_rooted(path)]
    caches = [value for name, value in experiment.env.items() if re.fullmatch(r"(HF|TORCH)_(HOME|\w+_CACHE)", name)]
    # Without its variable, $SCRATCH/var would be /var.
    for name in sorted(
        {match[1] or match[2] for path in experiment.container.mounts for match in VARIABLE.finditer(path)}
    ):
        script.settings.append(f': "${{{name}:?is not set, but mounts uses it}}";')
    _set_paths(script, "mounts", experiment.container.mounts)
    _set_paths(script, "mounts_if_present", [*inputs, *filter(is_rooted, caches)])


def move_experiment_inside(script: Script, then: str, before: Sequence[str] = ()) -> None:
    """Replace the experiment's lines with a call that saves them for the container, and the command `then`."""
    end = quoting.delimiter("\n".join(script.experiment))
    script.experiment = [*before, f"hpckit_write_container_script <<'{end}'", *script.experiment, end, then]


def _set_paths(script: Script, name: str, paths: Sequence[str]) -> None:
    if paths:
        words = (quoting.expanding(re.sub(r"(^|:)~", r"\1${HOME}", path)) for path in paths)
        script.settings.append(f"hpckit_{name}=({' '.join(words)})")


def _asks_sbatch_for_gpus(experiment: Experiment) -> bool:
    return any(
        name.startswith("gpus") or (name == "gres" and "gpu" in str(value)) for name, value in experiment.sbatch.items()
    )
