"""Finding the files that a program edits in place. The system does not tell which process has changed a file."""

import os
import re
from collections.abc import Collection
from contextlib import suppress

from hpckit.snapshot.ignored_files import matching
from hpckit.snapshot.program import Program

_MOST_BYTES = 2**20  # of each file that may be a diff
_EDITORS = ("sed", "gsed", "perl", "ruby", "yq")  # For most other programs, -i names the input.
_IN_PLACE = r"-[a-z0-9E]*i.*|--in-?place.*"


def patched_by(program: Program, files: Collection[str]) -> set[str]:
    """Return those files that a diff of the program changes, or that it gives to a command like `sed -i`."""
    if not files:
        return set()
    patterns = []
    for command, *words in program.commands:
        name = os.path.basename(command)
        if name == "patch" or (name in _EDITORS and any(re.fullmatch(_IN_PLACE, word) for word in words)):
            patterns += _in_each_folder(words, program)
    # A diff may be applied in any folder, and with any number of its leading folders removed.
    names = {os.path.basename(path) for path in _targets_of_diffs(program)}
    return matching(files, patterns) | {path for path in files if os.path.basename(path) in names}


def _in_each_folder(words: list[str], program: Program) -> list[str]:
    named = [word for word in words if re.search(r"\w", word)]  # An unknown word could mean any file.
    return [os.path.normpath(os.path.join(folder, word)) for folder in program.working_folders for word in named]


def _targets_of_diffs(program: Program) -> list[str]:
    texts = [program.text]  # It may have a diff in a here-document.
    words = [word for command in program.commands for word in command]
    for path in matching(program.files, _in_each_folder(words, program)):
        with suppress(OSError):
            if (program.root / path).is_file():
                with open(program.root / path, errors="replace") as file:
                    texts.append(file.read(_MOST_BYTES))
    return [target for text in texts for target in re.findall(r"(?m)^--- .*\n\+\+\+ ([^\t\n]+)", text)]
