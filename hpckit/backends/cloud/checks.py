"""The parts of an experiment that cannot run on a cloud, and what the user is told about the price."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hpckit.backends.base import Plan
from hpckit.backends.cloud.quote import Quote, describe_offer, machine_request, reserve
from hpckit.backends.cloud.vast import KEPT_DAYS
from hpckit.environments.registry import environment_for
from hpckit.errors import InputError
from hpckit.remote.credential_files import holds_credentials
from hpckit.remote.file_list import named_inputs
from hpckit.snapshot.project import Project
from hpckit.spec.clouds import Cloud
from hpckit.spec.env_files import DOCKER
from hpckit.spec.experiment import ENVIRONMENT_KEYS, SBATCH_KEYS, Experiment, is_rooted
from hpckit.spec.pins import Pins
from hpckit.spec.problems import Problems
from hpckit.spec.units import describe_dollars, describe_duration
from hpckit.util.progress import Progress

_SLURMS_OWN: dict[str, Any] = {**dict.fromkeys(SBATCH_KEYS), "sbatch": {}, "modules": ()}


def for_the_machine(experiment: Experiment) -> Experiment:
    """Remove the keys that do not apply there. The GPU's type has been chosen already, by renting the machine."""
    env: dict[str, Any] = dict.fromkeys(ENVIRONMENT_KEYS)
    if environment_for(experiment).can_build_on_a_rented_machine:
        env = {"pip": ()}
    gpus = experiment.gpus and experiment.gpus._replace(type=None)
    return replace(experiment, gpus=gpus, **_SLURMS_OWN, **env)


def with_machine_image(experiment: Experiment, pins: Pins) -> Experiment:
    """A rented machine is a container, so it gets the container's image, at the digest that the project has pinned."""
    address = experiment.container.value if experiment.container else ""
    if experiment.image or not address.startswith(DOCKER):
        return experiment
    digest = None if "@" in address else pins.get_digest(address)
    name = address.removeprefix(DOCKER)
    return replace(experiment, image=f"{name}@{digest}" if digest else name)


def refuse_what_cannot_run(experiment: Experiment, cloud: Cloud, problems: Problems) -> None:
    def refuse(key: str, message: str) -> None:
        problems.add(experiment.where(key) or experiment.where("file"), message)

    environment = environment_for(experiment)
    key, named = environment.key, environment.value
    if named and not environment.can_build_on_a_rented_machine:
        if not (experiment.pip or experiment.image or cloud.image or cloud.template):
            fix = "Name an env file, or list what the image's Python lacks under `pip`, or name an `image`."
            if experiment.container:
                fix = "Name a docker:// address."
            refuse(key, f"the env {named} exists only here, and a rented machine cannot build it. {fix}")
    elif named and is_rooted(named):
        refuse(key, f"{named} is not sent to a rented machine. Move it into the project.")
    if experiment.time == 0:
        refuse("time", "a rented machine must have a time limit. Set one, such as --time 2d.")
    if slurms := [name for name in experiment.sbatch if name.startswith(("gres", "gpus"))]:
        refuse(f"sbatch.{slurms[0]}", "a cloud ignores sbatch's options. Ask for the GPUs with the key `gpus`.")
    if cloud.volume:  # a full path may be on the volume
        return
    for path in filter(is_rooted, experiment.inputs or ()):
        refuse("inputs", f"{path} is not on a rented machine. Link it into the project, or download it in `prepare`.")


def refuse_unnamed_credentials(project: Project, problems: Problems) -> None:
    """Refuse a credentials file that the program names. Without it, the job would fail or use other settings."""
    experiment, source, listing = project.experiment, project.source, project.listing
    words, named = set(re.findall(r"[\w.-]+", project.program.text)), named_inputs(experiment, source)
    for path in sorted({*listing.files, *listing.stored, *listing.live} - named):
        if os.path.basename(path) in words and holds_credentials(source.project, path):
            typed = os.path.relpath(source.project / path, source.folder)
            problems.add(
                experiment.where("run"),
                f"the program names {typed}, which may hold credentials, and a rented machine's owner could read them. "
                f"To send it anyway, add `inputs: [{typed}]`. To run without it, list it under `outputs`.",
            )


def refuse_the_key(plan: Plan, keys: Sequence[str]) -> None:
    sent = json.dumps([plan.secrets, plan.request.experiment.to_json()])
    if any(json.dumps(key)[1:-1] in sent for key in keys):
        raise InputError("The job would get the account's key, which never goes onto a rented machine. Remove it.")


def warn_of_unused_settings(experiment: Experiment, cloud: Cloud, progress: Progress) -> None:
    there = for_the_machine(experiment)
    left = [key for key in (*_SLURMS_OWN, *ENVIRONMENT_KEYS, "pip") if getattr(experiment, key) != getattr(there, key)]
    left += [key for key in ("cpus", "mem") if cloud.provider == "runpod" and getattr(experiment, key)]
    if experiment.container and (experiment.image or "").startswith(experiment.container.value.removeprefix(DOCKER)):
        left.remove("container")
        left += ["its mounts"] if experiment.container.mounts else []
    if left:
        progress.warn(f"Not used on {cloud.name}: {', '.join(left)}.")
    if cloud.volume and not experiment.results:
        progress.warn(
            "Unless `hpckit wait` is running as the job ends, its results stay on the volume. Set `results.push`."
        )
    if not experiment.gpu_count and machine_request(experiment, cloud).gpus:
        progress.warn("The job asks for no GPU, so it gets the cheapest machine, and cannot use that one's GPU.")


def show_price(quote: Quote, experiment: Experiment, progress: Progress) -> None:
    first, last, nodes = quote.offers[0], quote.offers[-1], experiment.nodes or 1
    machine = f"{nodes} nodes of {describe_offer(first)}" if nodes > 1 else describe_offer(first)
    others = f" If that falls through, up to {describe_dollars(last.price)}." if last.price > first.price else ""
    progress.step("price", f"{describe_dollars(first.price)} an hour for {machine}: {first.details}.{others}")
    limit = quote.limit(first)
    disk = f" A kept disk costs {describe_dollars(first.disk_price)} a day." if first.disk_price else ""
    if quote.cloud.provider == "vast":
        disk += f" The machine lasts for at least {KEPT_DAYS} more days."
    progress.step("cost", f"{describe_dollars(quote.worst)} at worst, as it ends within {_rounded(limit)}.{disk}")
    if limit < quote.request.seconds and limit - reserve(quote.cloud) < (experiment.time or 0):
        progress.warn(f"`max_cost` ends the job before its time limit of {describe_duration(experiment.time or 0)}.")


def _rounded(seconds: int) -> str:
    return describe_duration(seconds + (-seconds % 60 if seconds > 600 else 0))
