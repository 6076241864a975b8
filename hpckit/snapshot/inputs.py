"""Finds the paths that an experiment's `inputs` and `outputs` name, and the folders that hold its data."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice, takewhile
from pathlib import Path

from hpckit.spec.env_files import DOCKER
from hpckit.spec.experiment import DATA_FOLDERS, Experiment, is_rooted, resolve_path
from hpckit.spec.problems import BadValue, Problems
from hpckit.spec.project import Source
from hpckit.standalone.manifest import is_under
from hpckit.util.files import for_display

_WILDCARD = re.compile(r"[*?\[]")
_MAX_LINKED_MATCHES = 1000  # for one pattern, because each link costs every job an inode


@dataclass(repr=False, eq=False)
class Roles:
    """The paths that are not treated as code. They are relative to the project."""

    inputs: set[str] = field(default_factory=set)
    outside_inputs: set[str] = field(default_factory=set)  # full paths
    outputs: set[str] = field(default_factory=set)
    data_folders: set[str] = field(default_factory=set)  # These do not have to exist.
    prepared: set[str] = field(default_factory=set)  # files and folders that `prepare` made


def find_roles(
    experiment: Experiment, source: Source, problems: Problems, most_matches: int = _MAX_LINKED_MATCHES
) -> Roles:
    """If a pattern under `inputs` has more than `most_matches` matches, its folder is used instead."""
    roles = Roles()
    for typed in experiment.inputs or ():
        with problems.at(experiment.where("inputs")):
            for path in find_input(typed, source.folder, most_matches):
                if source.folder.is_relative_to(path):
                    raise BadValue(f"the input {typed} holds the experiment itself. Name the data inside it.")
                if path.is_relative_to(source.project):
                    roles.inputs.add(os.path.relpath(path, source.project))
                elif is_rooted(typed):
                    roles.outside_inputs.add(str(path))
                else:
                    raise BadValue(f"the input {typed} is outside the project. Use its full path in the program.")
    _add_image_file(roles, experiment, source)
    for typed in experiment.outputs:
        with problems.at(experiment.where("outputs")):
            roles.outputs |= _find_output(typed, source, roles.inputs)
    if experiment.inputs != ():
        roles.data_folders = _data_folders(experiment, source) - roles.outputs
    return roles


def _add_image_file(roles: Roles, experiment: Experiment, source: Source) -> None:
    """A container's image is too large to store, so it is watched like an input."""
    if not experiment.container or experiment.container.value.startswith(DOCKER):
        return
    with suppress(BadValue):  # Its path may have a variable that a module sets.
        path = resolve_path(experiment.container.value, source.folder)
        if path.is_relative_to(source.project) and path.exists():
            roles.inputs.add(os.path.relpath(path, source.project))
        elif path.is_file():
            roles.outside_inputs.add(str(path))


def usual_data_folders(source: Source) -> set[str]:
    paths = {folder / name for folder in (source.project, source.folder) for name in DATA_FOLDERS}
    return {os.path.relpath(path, source.project) for path in paths if not source.folder.is_relative_to(path)}


def _data_folders(experiment: Experiment, source: Source) -> set[str]:
    """A usual data folder is skipped if an input is inside it, as the user has then chosen what the job gets."""
    bases = [pattern_base(typed) or typed for typed in experiment.inputs or () if not is_rooted(typed)]
    named = [os.path.relpath(source.folder / base, source.project) for base in bases]
    return {folder for folder in usual_data_folders(source) if not any(is_under(path, [folder]) for path in named)}


def _find_output(typed: str, source: Source, inputs: set[str]) -> set[str]:
    path = resolve_path(typed, source.folder)
    if not path.is_relative_to(source.project):
        raise BadValue(f"the output {typed} is outside the project. Write a path that is relative to this file.")
    if source.folder.is_relative_to(path):
        raise BadValue(f"the output {typed} holds the experiment itself. Name the files or folders inside it.")
    paths = [path]
    if pattern_base(typed) is not None and not os.path.lexists(path):
        paths = _matches(typed, source.folder, None)
    found = {os.path.relpath(match, source.project) for match in paths}
    for output in found:
        if is_under(output, list(inputs)):
            raise BadValue(f"{output} is under `inputs` too, where the job uses your own files. Keep it in one list.")
    return found


def find_input(typed: str, folder: Path, most_matches: int = _MAX_LINKED_MATCHES) -> list[Path]:
    path = resolve_path(typed, folder)
    if os.path.exists(path):
        return [path]
    base = pattern_base(typed)
    if base is None:
        raise BadValue(f"the input {for_display(path)} does not exist. Create it, or remove it from `inputs`.")
    matches = _matches(typed, folder, most_matches + 1)
    if not matches:
        raise BadValue(f"nothing matches the input {typed}. Correct it, or remove it from `inputs`.")
    return [resolve_path(base, folder)] if len(matches) > most_matches else matches


def _matches(pattern: str, folder: Path, limit: int | None) -> list[Path]:
    import glob

    base = resolve_path(pattern_base(pattern) or ".", folder)
    inside = os.path.relpath(resolve_path(pattern, folder), base)
    return [base / match for match in islice(glob.iglob(inside, root_dir=base, recursive=True), limit)]


def pattern_base(typed: str) -> str | None:
    """Returns the folder above the first wildcard, or None if the path has no wildcard."""
    if not _WILDCARD.search(typed):
        return None
    plain_parts = takewhile(lambda part: not _WILDCARD.search(part), typed.split("/"))
    return "/".join(plain_parts) or "."
