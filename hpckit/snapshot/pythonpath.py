"""Finds the commands that take hpckit's sitecustomize.py off PYTHONPATH, and the folders that can hold a link to it."""

import os
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from hpckit.snapshot.listing import Listing
from hpckit.snapshot.program import UNKNOWN, Program, split_commands
from hpckit.spec.experiment import Experiment


class Replacement(NamedTuple):
    text: str  # the words of the command
    links: list[str]  # the paths in the project at which its Python would look for a sitecustomize.py
    is_certain: bool  # False if there are none, or if they are a guess at a value that only the job knows


def replaced_pythonpaths(experiment: Experiment, program: Program, listing: Listing) -> Iterator[Replacement]:
    # The script restores PYTHONPATH after `setup`, so those commands are skipped.
    in_setup = list(split_commands(experiment.setup or "", program.values))
    for words in program.commands[len(in_setup) :]:
        for before, word in pairwise(["", *words]):
            if word.startswith("PYTHONPATH=") and "$PYTHONPATH" not in word:
                yield _read_assignment(word, program, listing)
            is_isolated = os.path.basename(before).startswith("python") and re.fullmatch(r"-[a-zB]*[IE]\w*", word)
            if is_isolated or (before, word) in (("unset", "PYTHONPATH"), ("-u", "PYTHONPATH"), ("env", "-i")):
                yield Replacement(f"{before} {word}", [], is_certain=False)


def _read_assignment(word: str, program: Program, listing: Listing) -> Replacement:
    """Python uses the first sitecustomize.py that it finds, so one entry that leads into the project is enough."""
    links = []
    for entry in filter(None, word.removeprefix("PYTHONPATH=").split(":")):
        bases = program.working_folders
        is_computed = UNKNOWN in entry or "$" in entry
        if is_computed:  # Such a value nearly always comes from the working folder or the script's own folder.
            bases = ["", *bases, *map(os.path.dirname, program.shell)]
            entry = re.split(r"[*$)]", entry)[-1].lstrip("/")
        folders = {os.path.normpath(os.path.join(base, entry)) for base in bases}
        found = [os.path.normpath(f"{folder}/sitecustomize.py") for folder in folders & {".", *listing.folders}]
        if any(map(listing.has, found)):  # The project has a file of its own there.
            break
        links += found
        if found and not is_computed:
            return Replacement(word, links, is_certain=True)
    return Replacement(word, links, is_certain=False)
