"""Finds where a command names the live project by its full path."""

import os
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from hpckit.snapshot.listing import Listing
from hpckit.snapshot.program import Program
from hpckit.standalone.manifest import is_under


class LivePath(NamedTuple):
    before: str  # the word before the path, or the name that it is assigned to
    typed: str
    in_project: str


def live_paths(listing: Listing, program: Program) -> Iterator[LivePath]:
    """Yields each full path in a command that points into the project."""
    for words in program.commands:
        for before, word in pairwise(["", *words]):
            candidates = [word]
            if "=" in word:
                before, _, value = word.partition("=")
                candidates = value.split(":")
            for typed in candidates:
                path = _path_in_project(typed, listing.root)
                if path and not is_under(path, list(listing.links.keys() - listing.live)):
                    yield LivePath(before, typed, path)


def _path_in_project(typed: str, project: Path) -> str | None:
    """Only a link above the project is resolved, because one inside it may point to an environment or to data."""
    if not typed.startswith("/") or "\0" in typed:
        return None
    for folder in (Path(typed), *Path(typed).parents):
        if Path(os.path.realpath(folder)) == project:
            return os.path.relpath(typed, folder)
    return None
