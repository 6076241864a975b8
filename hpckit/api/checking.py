"""The checks on a draft that `--no-check` skips: against the disk, and against the cluster."""

import os
from collections.abc import Callable
from pathlib import Path

from hpckit.advice import programs, storage
from hpckit.advice.check import Checker, way_out
from hpckit.advice.wording import Change
from hpckit.api.drafts import Draft
from hpckit.runs.batch import ANY, log_path
from hpckit.slurm.request import read_request
from hpckit.slurm.sbatch import Trial
from hpckit.slurm.site import makes_log_folders
from hpckit.spec import sbatch_options
from hpckit.spec.experiment import Experiment, resolve_path
from hpckit.spec.problems import BadValue, Problems
from hpckit.staging.listing import Listing


def check_files(draft: Draft, is_frozen: bool, problems: Problems) -> None:
    experiment = draft.experiment
    if draft.existing:
        if not os.path.isdir(folder := draft.existing.batch["workdir"]):
            problems.add(
                where(experiment, "chdir"), f"there is no folder {folder}, so Slurm would run the job in /tmp."
            )
        for option, pattern in zip(("output", "error"), draft.existing.batch["logs"], strict=False):
            if ANY in os.path.dirname(log_path(pattern, draft.existing.batch, None)) and not makes_log_folders():
                text = (
                    "this Slurm makes no folder for a log, and this one's name is not known yet. Move %j to the file."
                )
                problems.add(where(experiment, option), text)
        return
    if not is_frozen:
        with problems.at(experiment.where("run")):
            programs.check_script(experiment, draft.source)
    with problems.at(experiment.where("venv") or experiment.where("conda")):
        programs.check_environment(experiment, draft.source, bool(experiment.modules or draft.site.modules))


def check_frozen(draft: Draft, listing: Listing, problems: Problems) -> None:
    if found := programs.first_script(draft.experiment):
        path = os.path.relpath(draft.source.folder / found[0], draft.source.project)
        if not listing.has(path):
            fix = (
                "Use its full path"
                if path.startswith("../")
                else "Take it out of .gitignore, or list it under `inputs`"
            )
            problems.add(draft.experiment.where("run"), f"{found[0]} is left out of the frozen code. {fix}.")


def check_on_cluster(draft: Draft, checker: Checker, try_out: Callable[[], Trial], problems: Problems) -> None:
    experiment = draft.experiment
    if "clusters" in experiment.sbatch or os.environ.get("SLURM_CLUSTERS"):  # its facts are not this cluster's
        return
    for index, options in enumerate(draft.components()):
        verdict = checker.judge(read_request(options), try_out)
        for number, obstacle in enumerate(verdict.obstacles):
            place = (
                where(experiment, obstacle.key) if index == 0 else f"{experiment.where('file')}, component {index + 1}"
            )
            fix = way_out(obstacle, () if number or index else verdict.elsewhere, _speller(draft, place))
            text = obstacle.text if obstacle.kind == "refused" else f"{obstacle.text[:-1]}, so it would wait for ever."
            problems.add(place, f"{text} {fix}".rstrip())
        if verdict.obstacles and verdict.site_says:
            problems.add("", f"The site says:\n{verdict.site_says}")


def check_visible(draft: Draft, root: Path, problems: Problems) -> None:
    """What the job needs from the login node's disks, that a compute node has its own of."""
    experiment, source = draft.experiment, draft.source
    if local := storage.node_local_root(root):
        problems.add(
            "storage", f"compute nodes have a {local} of their own, so they cannot see {root}. {storage.storage_fix()}"
        )
    needed: dict[str, Path | None] = {}
    if batch := draft.existing and draft.existing.batch:
        log = Path(log_path(batch["logs"][0], batch, "0").replace(ANY, "")).parent
        needed = {"chdir": Path(batch["workdir"]), "output": None if log.is_relative_to(batch["workdir"]) else log}
    else:
        try:
            needed["venv" if experiment.venv else "conda"] = programs.environment_folder(experiment, source, True)
            inputs = [resolve_path(path, source.folder) for path in experiment.inputs or ()]
        except BadValue:  # reported with the other files
            return
        needed["inputs"] = next((path for path in inputs if storage.node_local_root(path)), None)
    for key, path in needed.items():
        if path and (local := storage.node_local_root(path)):
            problems.add(
                where(experiment, key),
                f"compute nodes have a {local} of their own, so they cannot see {path}. Move it.",
            )


def where(experiment: Experiment, key: str) -> str:
    """The line or the flag behind a key, whichever way it was spelled; else the file."""
    own = experiment.where(key) if getattr(experiment, key, None) is not None else ""
    options = (key, *sbatch_options.CLASHES.get(key, ()))
    spelled = (experiment.where(f"sbatch.{name}") for name in options)
    return own or next(filter(None, spelled), "") or experiment.where("file") or "the request"


def _speller(draft: Draft, place: str) -> Callable[[Change], str]:
    """A way out is written as the setting was: as a flag, or as a line of the file."""
    in_a_file = not draft.existing and place.rpartition(":")[2].isdecimal()

    def spell(change: Change) -> str:
        if change.has_flag and not in_a_file:
            return change.as_flag()
        return f"#SBATCH {change.as_sbatch_option()}" if draft.existing else change.as_key()

    return spell
