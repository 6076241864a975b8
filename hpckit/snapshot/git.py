"""What git knows about a project."""

import os
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from hpckit.standalone.git_folders import ignore_pattern
from hpckit.util import processes

# This is far more than can be frozen. It only stops git from listing a whole disk.
_MAX_LISTING_BYTES = 16 * 1024 * 1024
# Inside a git hook, these would point at some other repository.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY")
COPY_SETTING = "hpckit.copy"  # marks a job's repository
# No other setting is copied, because many can hold a credential or start a program.
_COPIED_SETTINGS = r"^(remote\..*\.url|core\.(filemode|autocrlf)|extensions\.objectformat|hpckit\.copy)$"


class TooManyFiles(Exception):
    pass


class Change(NamedTuple):
    """A tracked path that differs from the commit."""

    staged_mode: int  # 0 if it is removed from the index
    staged_id: str


class Repository(NamedTuple):
    """What a job's git is to say about a checkout."""

    commit: str
    branch: str | None
    tags: list[str]  # lines from `git show-ref --dereference`
    settings: dict[str, str]
    changes: dict[str, Change | None]  # None for a path with a conflict


class Checkout(NamedTuple):
    paths: set[str]  # the files that git does not ignore. A submodule or an inner repository is one path.
    commit: str | None
    uncommitted: set[str]
    repository: Repository | None = None


def read_checkout(root: Path, skipped: Iterable[str] = ()) -> Checkout | None:
    """Returns None if git is missing or refuses the repository. git does not search the `skipped` folders."""
    patterns = ["--exclude=" + ignore_pattern(path) for path in skipped]
    try:
        with (
            _start(
                root, "status", "-z", "--porcelain=v2", "--branch", "--untracked-files=no", "--no-renames"
            ) as status,
            _start(root, "ls-files", "-z", "-t", "--cached", "--others", "--exclude-standard", *patterns) as listing,
            _start(root, "show-ref", "--tags", "--dereference") as refs,
            _start(root, "config", "-z", "--get-regexp", _COPIED_SETTINGS) as config,
        ):
            tagged, changed = _read_lines(listing), _read_lines(status)
            tags, settings = _read_lines(refs, "\n"), dict(line.partition("\n")[::2] for line in _read_lines(config))
    except FileNotFoundError:
        return None
    if listing.returncode or COPY_SETTING in settings:  # A job's own repository does not show the job's edits.
        return None
    paths, untracked = set(), set()
    for line in tagged:  # A line has a one-letter tag, a space and a path.
        path = line[2:].rstrip("/")
        paths.add(path)
        if line.startswith("?"):
            untracked.add(path)
    headers = {line.split()[1]: line.split()[2] for line in changed if line.startswith("# branch.")}
    changes = dict(_read_change(line) for line in changed if line.startswith(("1", "u")))
    commit, branch = headers.get("branch.oid", "(initial)"), headers.get("branch.head")
    if commit == "(initial)":
        return Checkout(paths, None, {*untracked, *changes})
    repository = Repository(commit, None if branch == "(detached)" else branch, tags, settings, changes)
    return Checkout(paths, commit, {*untracked, *changes}, repository)


def run_git(root: Path, *arguments: str | Path, given: bytes = b"") -> bytes:
    """Returns the output, or raises CalledProcessError."""
    argv = ["git", "--no-optional-locks", "--no-replace-objects", *map(str, arguments)]
    return processes.run(argv, cwd=root, env=_environment(root), input=given, capture_output=True, check=True).stdout


def _read_change(line: str) -> tuple[str, Change | None]:
    if line.startswith("u"):
        return line.split(" ", 10)[-1], None
    words = line.split(" ", 8)
    return words[8], Change(int(words[4], 8), words[7])


def _environment(root: Path) -> dict[str, str]:
    own = {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}
    return own | {"GIT_CEILING_DIRECTORIES": str(root.parent)}


def _start(root: Path, *arguments: str) -> "processes.Process[bytes]":
    return processes.Process(
        ["git", "--no-optional-locks", *arguments],
        cwd=root,
        env=_environment(root),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )


def _read_lines(process: "processes.Process[bytes]", end: str = "\0") -> list[str]:
    output = process.stdout.read(_MAX_LISTING_BYTES) if process.stdout else b""
    if len(output) == _MAX_LISTING_BYTES:
        process.kill()
        raise TooManyFiles
    return os.fsdecode(output).split(end)[:-1]
