"""Finds out which ignored files the program would read, and which are its own outputs from a run by hand.

This only reads the program's text, so it can be wrong. A Python job also notices when it looks for a left-out file.
"""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import lru_cache
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from hpckit.snapshot.listing import Listing
from hpckit.snapshot.program import UNKNOWN, Program
from hpckit.snapshot.walk import parents
from hpckit.spec.dotenv import DOTENV
from hpckit.spec.project import is_synced
from hpckit.standalone.manifest import is_under
from hpckit.util.patterns import lazy_pattern

if TYPE_CHECKING:
    from hpckit.snapshot.python_paths import Accesses

_READ_FLAG = lazy_pattern(r"(?i)-+(\w+[-_])?(config|cfg|data|dataset|input|init|load|pretrained|weights)([-_]\w+)?")
_CONFIG_LINE = lazy_pattern(r"""(?m)^[ \t-]*["']?([\w.-]+)["']?\s*[:=][ \t]*["']?([^\s"',#]+)""")
_WRITING_COMMANDS = ("tee", "touch", "rm", "truncate")
_COPYING_COMMANDS = ("cp", "mv", "ln", "rsync")
_PACKING_COMMANDS = ("tar", "zip")
_NON_READING_COMMANDS = ("echo", "printf", "cd", "pushd", "du", "ls", "find")
_WEIGHTS = lazy_pattern(r"\.(pt|pth|ckpt|pth\.tar)$")
_CHECKPOINT = lazy_pattern(r"ckpt|checkpoint|last|latest")
# A program does not read a folder for these.
_JUNK_FILE = lazy_pattern(r"(.*/)?\.[^/]*|.*(~|\.(pyc|bak|orig|swp|log))")
_MAX_PATTERN_PIECES = 41  # 20 wildcards, and the text around them


class IgnoredFileUse(NamedTuple):
    read: list[str]  # the ignored files and folders that the program would read and does not write
    outside: list[str]  # the files outside the project that it would reach through `..`
    checkpoints: list[str]  # the checkpoints that it would resume from, which are neither committed nor left out


def find_ignored_file_use(listing: Listing, program: Program) -> IgnoredFileUse:
    return IgnoredFileUse(
        _ignored_reads(listing, program), _reads_outside(listing, program), _uncommitted_checkpoints(listing, program)
    )


def _ignored_reads(listing: Listing, program: Program) -> list[str]:
    files = [path for path in listing.left_out if not path.endswith("/")]
    modules = [path for path in files if path.endswith(".py") and _module_path(path) in program.imported_names]
    if not program.may_name(listing.left_out):
        return modules
    accesses = program_accesses(program, frozenset(listing.left_out))
    reads = _relative(accesses.reads, program)
    writes = _relative(accesses.writes, program)
    made = _relative(accesses.made_folders, program)
    files += [path for path in reads if _is_unlisted(path, listing) and path not in files]
    maybe_written = matching(files, filter(is_specific, writes), with_contents=True)
    if any(not is_specific(pattern) for pattern in accesses.writes):  # It also saves to an unknown path.
        maybe_written |= matching(files, filter(is_specific, made), with_contents=True)
    read = set(modules)
    for pattern in filter(is_specific, reads):
        pattern = re.sub(r"^\*/", f"{program.folder}/" if program.folder else "", pattern)
        read |= matching(files, [pattern]) - maybe_written
        # The pattern may also name a folder that the program reads as a whole.
        is_written = any(is_under(other, [pattern]) for other in writes | made)
        contents = {path for path in files if path.startswith(f"{pattern}/") and not _JUNK_FILE.fullmatch(path)}
        if is_written or pattern == program.folder or contents <= maybe_written:
            continue
        if listing.has(pattern) and len(contents) <= 3:
            read |= contents - maybe_written
        else:
            read.add(pattern)
    return sorted(read)


def _reads_outside(listing: Listing, program: Program) -> list[str]:
    if not any("../" in text for text in program.python.values()):
        return []
    accesses = program_accesses(program, frozenset(listing.left_out))
    found = []
    for typed in sorted(accesses.reads - accesses.writes - accesses.made_folders):
        # After a `cd`, the path may stay inside the project.
        places = [os.path.normpath(os.path.join(folder, typed)) for folder in program.working_folders]
        if all(place.startswith("../") for place in places) and os.path.isfile(listing.root / places[0]):
            found.append(typed)
    return [typed for typed in found if not DOTENV.fullmatch(os.path.basename(typed))]


def _uncommitted_checkpoints(listing: Listing, program: Program) -> list[str]:
    """A harmless cache is also both read and written, so this recognizes a checkpoint by its name."""
    data_folders = list(listing.data_folders)
    candidates = []
    for path in filter(_WEIGHTS.search, (*listing.files, *listing.stored)):
        if is_under(path, data_folders):
            is_checkpoint = _CHECKPOINT.search(path) and (path in listing.stored or listing.is_uncommitted(path))
        else:
            is_checkpoint = listing.is_uncommitted(path)
        if is_checkpoint and not is_under(path, list(listing.roles.prepared)):
            candidates.append(path)
    if not candidates or not program.may_name(candidates):
        return []
    accesses = program_accesses(program, frozenset(listing.left_out))
    for patterns in (accesses.reads, accesses.writes):
        candidates = sorted(matching(candidates, filter(is_specific, _relative(patterns, program))))
    return candidates


def read_and_written(program: Program, files: Collection[str]) -> tuple[set[str], set[str]]:
    """Returns two subsets of the files: those that the program is known to read, and those that it writes."""
    accesses = program_accesses(program, frozenset(files))
    reads = filter(is_specific, _relative(accesses.reads, program))
    writes = filter(is_specific, _relative(accesses.writes | accesses.made_folders, program))
    return matching(files, reads), matching(files, writes, with_contents=True)


def _relative(patterns: Iterable[str], program: Program) -> set[str]:
    return {in_project(pattern, program) for pattern in patterns} - {""}


def _module_path(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__")


@lru_cache(maxsize=1)
def program_accesses(program: Program, files: frozenset[str]) -> "Accesses":
    """Returns what the Python code, the configs and the shell commands read and write."""
    from hpckit.snapshot.python_paths import WRITTEN_SETTING, find_accesses, setting_name

    settings: dict[str, set[str]] = defaultdict(set)
    named_values = []  # pairs of a flag or a config key, and its value
    for name, values in program.values.items():
        settings[setting_name(name)].update(values)
    for text in program.configs.values():
        named_values += [(key, re.sub(r"\$\{[^}]*\}", UNKNOWN, value)) for key, value in _CONFIG_LINE.findall(text)]
    for words in program.commands:
        for before, word in pairwise(words):
            if "=" in word:
                named_values.append((word.partition("=")[0], word.partition("=")[2]))
            elif before.startswith("-") and "=" not in before:
                named_values.append((before, word))
            else:
                settings["argv"].add(word)
    for name, value in named_values:
        settings[setting_name(name)].add(value)
    accesses = find_accesses(program, settings)
    accesses.writes.update(value for name, value in named_values if WRITTEN_SETTING.search(name))
    accesses.reads.update(value for name, value in named_values if _READ_FLAG.fullmatch(name))
    for path, text in program.configs.items():
        for group, option in re.findall(r"- optional ([\w/]+): *(\w+)", text):  # in Hydra's defaults list
            accesses.reads.add(str(program.root / os.path.dirname(path) / group / f"{option}.yaml"))
    for words in program.commands:
        _add_command(words, accesses, program, files)
    return accesses


def _add_command(words: list[str], accesses: "Accesses", program: Program, files: frozenset[str]) -> None:
    command, arguments = words[0], []
    for before, word in pairwise(["", *words]):
        if before.endswith(">"):
            accesses.writes.add(word)
        elif not word.endswith(">"):
            arguments.append(word.partition("=")[2] or word)
    if command in _WRITING_COMMANDS:
        accesses.writes.update(arguments[1:])
    elif command == "mkdir":
        accesses.made_folders.update(arguments[1:])
    elif command not in _NON_READING_COMMANDS:
        if command in _COPYING_COMMANDS:
            accesses.writes.add(arguments.pop())
        for word in arguments:
            # A folder may be where the program writes, so only a file or a shell pattern counts as read.
            if (
                UNKNOWN in word
                or command in (*_COPYING_COMMANDS, *_PACKING_COMMANDS)
                or in_project(word, program) in files
                or os.path.isfile(program.root / program.folder / word)
            ):
                accesses.reads.add(word)


def in_project(pattern: str, program: Program) -> str:
    """Makes a pattern relative to the project. Returns "" if it is outside the project, or is the project itself."""
    if pattern.startswith(f"{UNKNOWN}/"):
        return re.sub(r"^(\*/)+", "*/", os.path.normpath(pattern))
    path = os.path.normpath(os.path.join(program.root, program.folder, pattern))
    return path.removeprefix(f"{program.root}/") if path.startswith(f"{program.root}/") else ""


def is_specific(pattern: str) -> bool:
    """Returns False for a pattern such as `*/*.json`, which could mean almost any file."""
    return bool(re.search(r"\w", re.sub(r"(?<=\*)\.\w+$", "", pattern)))


def matching(files: Collection[str], patterns: Iterable[str], with_contents: bool = False) -> set[str]:
    """Returns the files that match a glob pattern. With `with_contents`, so do the files in a matching folder."""
    wildcards = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    expressions = []
    for pattern in patterns:
        start = "(.*/)?" if pattern.startswith(f"{UNKNOWN}/") else ""
        pieces = re.split(r"(\*\*/|\*\*|\*|\?)", pattern.removeprefix(f"{UNKNOWN}/"))[:_MAX_PATTERN_PIECES]
        expressions.append(start + "".join(wildcards.get(piece) or re.escape(piece) for piece in pieces))
    if not expressions:
        return set()
    contents = "(/.*)?" if with_contents else ""
    regex = re.compile(f"({'|'.join(expressions)}){contents}")
    return set(filter(regex.fullmatch, files))


def _is_unlisted(path: str, listing: Listing) -> bool:
    """Returns whether this is a file in an ignored folder that was too large to list."""
    if UNKNOWN in path or listing.has(path) or not any(f"{top}/" in listing.left_out for top in parents(path)):
        return False
    if not listing.roles.outputs.isdisjoint([path, *parents(path)]):
        return False
    if is_synced(listing.root):  # The folder is on the other machine, so only the suffix suggests a file.
        return bool(os.path.splitext(path)[1])
    return os.path.isfile(listing.root / path)
