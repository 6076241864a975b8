"""Finds the ways in which a job would use the live project instead of its frozen copy."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from hpckit.environments.registry import environment_for
from hpckit.snapshot.listing import Listing
from hpckit.snapshot.live_paths import live_paths
from hpckit.snapshot.program import UNKNOWN, Program
from hpckit.snapshot.pythonpath import replaced_pythonpaths
from hpckit.snapshot.walk import is_environment, parents
from hpckit.spec.experiment import Experiment
from hpckit.spec.problems import BadValue
from hpckit.spec.project import Source
from hpckit.spec.units import listed
from hpckit.util.files import for_display

_CHANGES_FOLDER = ("cd", "pushd", "-C", "--chdir", "--directory")


def refusals(experiment: Experiment, source: Source, listing: Listing, program: Program) -> Iterator[str]:
    """Yield a message for each use of the live project that keeps the job from being submitted."""
    for preceding_word, typed, path in live_paths(listing, program):
        relative = os.path.relpath(source.project / path, source.folder)
        has_code = path == "." or any(file.startswith(f"{path}/") for file in listing.files)
        if preceding_word in _CHANGES_FOLDER and has_code:
            fix = (
                "Remove it, because the job starts in its own copy" if relative == "." else f"Write {relative} instead"
            )
            yield f"`{preceding_word} {typed}` would move the job to the live project, which is not frozen. {fix}."
        elif preceding_word in ("PATH", "PYTHONPATH") and has_code:
            in_copy = "$PWD" if relative == "." else f"$PWD/{relative}"
            yield (
                f"{preceding_word} would lead to {typed} in the live project, which is not frozen. "
                f"Write {in_copy} instead."
            )
        elif _is_script(path, listing):
            yield f"{typed} is the live file, not the frozen one. Write {relative} instead."
        elif not (has_code or listing.has(path) or _is_unrelated(path, listing)):
            yield (
                f"{typed} is in the live project, and is not a part of this run. "
                f"Write {relative} to use the job's own folder, or list it under `inputs` to share it."
            )
    for command in replaced_pythonpaths(experiment, program, listing):
        frozen = [] if command.is_certain else _editable_installs(experiment, source, listing)[0]
        if frozen:
            harm = f"the editable install of {frozen[0]} would import live code"
        elif listing.live and not command.links:
            harm = f"nothing would keep the program from overwriting your {min(listing.live)}"
        else:
            continue
        fix = "Add :$PYTHONPATH to the end of that value" if "=" in command.text else "Start Python without that"
        yield f"`{command.text}` takes hpckit off PYTHONPATH, so {harm}. {fix}."


def _is_script(path: str, listing: Listing) -> bool:
    if path not in listing.files:
        return False
    return path.endswith((".py", ".sh")) or bool(listing.files[path].st_mode & stat.S_IXUSR)


def _is_unrelated(path: str, listing: Listing) -> bool:
    """Return whether a path is inside the project only by chance, as hpckit's storage or a hidden folder may be."""
    is_hidden = any(name.startswith(".") for name in path.split("/"))
    is_in_an_env = any(is_environment(str(listing.root / folder)) for folder in (*parents(path), path))
    is_on_storage = Path(os.path.realpath(listing.root / path)).is_relative_to(listing.storage)
    return is_hidden or is_in_an_env or is_on_storage or UNKNOWN in path or listing.root == Path.home().resolve()


def notes(experiment: Experiment, source: Source, listing: Listing, program: Program) -> Iterator[str]:
    """Yield a warning for each use of live files that may be intended."""
    own_env = re.search(r"(?m)(?:^|[;&|]) *(uv sync\b|(?:source|\.) +\S*venv/bin/activate\b)", program.text)
    if own_env and environment_for(experiment).must_build and not experiment.container:
        yield (
            f"The job has `{own_env[1]}`, but hpckit builds and activates its environment, which is read-only. "
            "Remove that command, or the job may fail or use other packages."
        )
    tool = re.search(r"\b(uv|pixi) run\b", "" if experiment.environment_key else experiment.command_text)
    if tool and (tool[1] == "pixi" or not os.path.isdir(source.project / ".venv")):
        key = "conda: pixi.toml" if tool[1] == "pixi" else "venv: uv.lock"
        yield f"`{tool[0]}` installs all packages into each run, and needs internet. To build them once, add `{key}`."
    if tool := re.search(r"\b(apptainer|singularity) (exec|run)\b", experiment.command_text):
        yield f"`{tool[0]}` does not see the job's data or its folder. Name the image under `container` instead."
    _, live = _editable_installs(experiment, source, listing)
    if live:
        yield (
            f"The editable install of {listed(live)} is not frozen. "
            "If you edit that code while the job waits, the job fails when it imports the edited file."
        )
    for word in dict.fromkeys(word for words in program.commands for word in words if word.startswith("../")):
        path = Path(os.path.normpath(source.folder / word))
        if word in program.command and not path.is_relative_to(source.project) and os.path.exists(path):
            yield f"{word} is outside the project, so the job will not find it. Use its full path."


def _editable_installs(experiment: Experiment, source: Source, listing: Listing) -> tuple[list[str], list[str]]:
    """Return the editable installs whose code is frozen, and those whose code stays live."""
    frozen, live = set[str](), set[str]()
    for prefix in _environments(experiment, source):
        for target in _editable_targets(prefix):
            path = os.path.relpath(os.path.realpath(target), source.project)
            if path == "." or listing.has(path) or listing.has(f"{path}.py"):
                frozen.add(for_display(Path(target)))
            else:
                live.add(for_display(Path(target)))
    return sorted(frozen), sorted(live)


def _editable_targets(prefix: Path) -> Iterator[str]:
    """Yield the outside paths that an environment imports from, as far as its files show without running it."""
    for packages in prefix.glob("lib/python3*/site-packages"):
        with suppress(OSError):
            for name in os.listdir(packages):
                if name.endswith(".pth"):
                    pattern = r"(?m)^(/.*\S)"
                elif name.startswith("__editable__") and name.endswith(".py"):
                    pattern = r"': '(/[^']*)'"
                else:
                    continue
                paths = re.findall(pattern, (packages / name).read_text(errors="replace"))
                yield from (path for path in paths if not path.startswith(str(prefix)))


def _environments(experiment: Experiment, source: Source) -> list[Path]:
    """Return the folders of the environments that the job may use."""
    with suppress(BadValue):  # The path may hold a variable that only a module sets.
        return environment_for(experiment).existing_prefixes(source)
    return []
