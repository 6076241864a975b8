"""Telling the user, before the job is queued, where the frozen code differs from the live project."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from hpckit.files import for_display
from hpckit.spec.experiment import Experiment, is_path, resolve_path
from hpckit.spec.problems import BadValue
from hpckit.spec.project import Source
from hpckit.spec.units import describe_bytes, listed
from hpckit.staging.listing import DEFAULT_INPUTS, Listing


def describe_gaps(experiment: Experiment, source: Source, listing: Listing, private: list[str]) -> Iterator[str]:
    sized = {path: f"{path} ({describe_bytes(status.st_size)})" for path, status in sorted(listing.large.items())}
    if shared := [text for path, text in sized.items() if path not in private]:
        yield (
            f"Large files are linked, not frozen: {listed(shared)}. Jobs share them with your project, "
            "so add any that a job writes to .gitignore."
        )
    if private:
        yield (
            f"Large files are linked, not frozen: {listed([sized[path] for path in private])}. These look like "
            "outputs, so each job works on a copy. "
            "To spare that, add them to .gitignore, or to `inputs` if jobs only read them."
        )
    # The command seldom names these, yet the program is likely to read them.
    if hollow := [
        p for p in listing.emptied if os.path.basename(p) in DEFAULT_INPUTS or os.path.islink(source.project / p)
    ]:
        yield f"Ignored, so empty in the job: {listed(sorted(hollow))}. If the job reads one, list it under `inputs`."
    if listing.live_code:
        yield f"Code under `inputs` is read live, not frozen: {listed(listing.live_code)}."
    if re.search(r"\bpip3? install.* (-e|--editable)\b|\buv sync\b", experiment.command_text):
        yield "This installs the job's copy of the project into an env that outlives the job. Install it once, by hand."
    if listing.live_links:
        yield f"Links that leave the frozen code stay live, and jobs share them: {listed(sorted(listing.live_links))}."
    yield from _named_but_left_out(experiment, source, listing)
    yield from _live_installs(experiment, source, listing)


def named_words(experiment: Experiment) -> list[str]:
    """What in the command and its variables could be a path."""
    whole = [*experiment.vars.values(), *experiment.env.values()]
    whole += () if isinstance(experiment.run, str) else experiment.run
    words = re.findall(r"""[^\s"'=:,;|&<>()]+""", "\n".join([experiment.command_text, *whole]))
    return list(dict.fromkeys(words + whole))[:500]


def _named_but_left_out(experiment: Experiment, source: Source, listing: Listing) -> Iterator[str]:
    for word in named_words(experiment):
        live = os.path.normpath(os.path.join(source.folder, word))
        path = os.path.relpath(live, source.project)
        inside = path.split("/")[0] != ".."
        if word.startswith("/"):
            if inside and path in listing.files and os.path.splitext(path)[1] in (".py", ".sh"):
                yield f"{word} is the live file, not the frozen one. Write {os.path.relpath(live, source.folder)}."
        elif path == "." or listing.has(path) or not _has_content(live):
            continue
        elif not inside:
            yield f"{word} is outside the project, so the job will not find it. Use its full path."
        elif os.path.basename(path).startswith(".env"):
            yield f"{word} is never frozen, so the job will not find it. List its names under `secrets`."
        else:
            effect = "starts empty in the job" if path in listing.emptied else "is left out of the frozen code"
            yield f"{word} is ignored, so it {effect}. If the job reads it, list it under `inputs`."


def _has_content(path: str) -> bool:
    with suppress(OSError), os.scandir(path) as entries:
        return any(True for _ in entries)
    return os.path.isfile(path)


def _live_installs(experiment: Experiment, source: Source, listing: Listing) -> Iterator[str]:
    replaces_path = isinstance(experiment.run, str) and re.search(r"\bPYTHONPATH=(?!\S*PYTHONPATH)", experiment.run)
    live = set()
    for target in _editable_targets(experiment, source):
        path = os.path.relpath(os.path.realpath(target), source.project)
        if not (path == "." or listing.has(path) or listing.has(f"{path}.py")):
            live.add(for_display(Path(target)))
        elif replaces_path:
            yield "`run` replaces PYTHONPATH, so the editable install would import live code. Set it under `env`."
            return
    if live:
        yield f"Editable installs outside the frozen code stay live: {listed(sorted(live))}."


def _editable_targets(experiment: Experiment, source: Source) -> Iterator[str]:
    """The folders that the job's environment imports from in place, where it can be told without running it."""
    prefix = _environment(experiment, source)
    for packages in prefix.glob("lib/python3*/site-packages") if prefix else ():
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


def _environment(experiment: Experiment, source: Source) -> Path | None:
    if named := experiment.venv or experiment.conda:
        with suppress(BadValue):  # a module may set a variable in the path
            return resolve_path(named, source.folder) if experiment.venv or is_path(named) else None
        return None
    if re.search(r"\buv run\b|\.venv/", experiment.command_text):
        return source.project / ".venv"
    active = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")
    return Path(active) if active else None
