"""Finds the shell commands that would write to live data through the job's link to it.

Only Python can be stopped while it runs, so `submit` reads the commands instead.
"""

import os
from collections.abc import Collection, Iterator
from itertools import pairwise
from typing import NamedTuple

from hpckit.snapshot.ignored_files import matching
from hpckit.snapshot.program import UNKNOWN, Program
from hpckit.snapshot.walk import parents

_WRITES_ITS_ARGUMENTS = ("tee", "touch", "truncate", "rm", "mkdir")
_COPIES = ("cp", "scp", "install", "rsync", "mv", "ln")
_REPLACES_A_LINK = ("rm", "mkdir", "install", "rsync", "mv", "ln")  # These do harm only inside a linked folder.
_OUTPUT_OPTIONS = {"dd": ("of",), "wget": ("-O", "--output-document"), "curl": ("-o", "--output"), "sort": ("-o",)}


class _Write(NamedTuple):
    pattern: str
    follows_a_link: bool = True
    with_contents: bool = False


def written_by_commands(program: Program, live: Collection[str]) -> list[str]:
    """Returns the files and folders among `live` that a command writes to."""
    if not live:
        return []
    start = current = os.path.normpath(program.root / program.folder)
    written: set[str] = set()
    for words in program.commands:
        if words[0] in ("cd", "pushd") and words[1:]:
            # A computed folder is taken to be the first one, as in `cd "$(dirname "$0")"`.
            current = start if UNKNOWN in words[1] else os.path.normpath(os.path.join(current, words[1]))
        # The `cd` may have been in a subshell or in another script, unless it has left the project.
        folders = {start, current} if f"{current}/".startswith(f"{program.root}/") else {current}
        for write in _writes(words):
            if write.pattern.startswith(UNKNOWN):  # It is usually outside the project, as in $TMPDIR/x.
                continue
            for folder in folders:
                path = os.path.relpath(os.path.join(folder, write.pattern), program.root)
                linked = (parent for parent in parents(path) if parent in live)
                written.update(parent for parent in linked if os.path.isdir(program.root / parent))
                if write.follows_a_link:
                    written |= matching(live, [path], write.with_contents)
    return sorted(written)


def _writes(words: list[str]) -> Iterator[_Write]:
    command = os.path.basename(words[0])
    options: dict[str, str] = {}  # each word with the one after it, and the two halves of NAME=VALUE
    arguments: list[str] = []
    for before, word in pairwise(words):
        name, _, value = word.partition("=")
        options |= {before: word, name: value}
        if before.endswith(">"):
            yield _Write(word)
        elif word.endswith(">") and before.isdecimal():  # as in 2>/dev/null
            arguments.pop()
        elif not word.startswith("-") and not word.endswith(">"):
            arguments.append(word)
    follows_a_link = command not in _REPLACES_A_LINK
    yield from (_Write(options[name]) for name in _OUTPUT_OPTIONS.get(command, ()) if options.get(name))
    if command in _WRITES_ITS_ARGUMENTS:
        yield from (_Write(path, follows_a_link) for path in arguments)
    elif command in _COPIES and arguments:
        named = options.get("--target-directory") or (command != "rsync" and options.get("-t"))
        target = named or arguments[-1]
        yield _Write(target, follows_a_link)
        for source in set(arguments) - {target, UNKNOWN}:
            yield _Write(f"{target}/{os.path.basename(source.rstrip('/'))}", follows_a_link, with_contents=True)
