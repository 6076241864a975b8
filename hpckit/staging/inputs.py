"""What an experiment's `inputs` name."""

import os
import re
from itertools import islice, takewhile
from pathlib import Path

from hpckit.files import for_display
from hpckit.spec.experiment import Experiment, is_rooted, resolve_path
from hpckit.spec.problems import BadValue, Problems
from hpckit.spec.project import Source
from hpckit.staging.listing import DEFAULT_INPUTS

_WILDCARD = re.compile(r"[*?\[]")
_MOST_LINKED = 1000  # matches of one pattern, each of which costs every job an inode


def input_paths(
    experiment: Experiment, source: Source, problems: Problems, most_matches: int = _MOST_LINKED
) -> set[str]:
    """The inputs that are inside the project, relative to it. A pattern with more matches stands for its folder."""
    if experiment.inputs is None:
        usual = [folder / name for folder in (source.project, source.folder) for name in DEFAULT_INPUTS]
        found = [path for path in usual if os.path.isdir(path) and not source.folder.is_relative_to(path)]
        return {os.path.relpath(path, source.project) for path in found}
    paths = set()
    for typed in experiment.inputs:
        with problems.at(experiment.where("inputs")):
            for path in find_input(typed, source.folder, most_matches):
                if source.folder.is_relative_to(path):
                    raise BadValue(f"the input {typed} holds the experiment itself. Name the data inside it.")
                if path.is_relative_to(source.project):
                    paths.add(os.path.relpath(path, source.project))
                elif not is_rooted(typed):
                    raise BadValue(f"the input {typed} is outside the project. Have the program use its full path.")
    return paths


def find_input(typed: str, folder: Path, most_matches: int = _MOST_LINKED) -> list[Path]:
    path = resolve_path(typed, folder)
    if os.path.exists(path):
        return [path]
    if (base := pattern_base(typed)) is None:
        raise BadValue(f"the input {for_display(path)} does not exist. Make it, or take it off the list.")
    import glob

    top = resolve_path(base, folder)
    matches = list(islice(glob.iglob(os.path.relpath(path, top), root_dir=top, recursive=True), most_matches + 1))
    if not matches:
        raise BadValue(f"nothing matches the input {typed}. Correct it, or take it off the list.")
    return [top] if len(matches) > most_matches else [top / match for match in matches]


def pattern_base(typed: str) -> str | None:
    """The folder above the first wildcard. None if there is none."""
    plain = list(takewhile(lambda part: not _WILDCARD.search(part), typed.split("/")))
    return "/".join(plain) or "." if _WILDCARD.search(typed) else None
