"""Which of a project's files go to a host."""

import os
import stat
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from hpckit.errors import InputError
from hpckit.runs.record import Code
from hpckit.spec.experiment import Experiment, is_rooted
from hpckit.spec.problems import Problems
from hpckit.spec.project import Source
from hpckit.spec.units import describe_bytes, listed
from hpckit.staging.gaps import named_words
from hpckit.staging.inputs import input_paths, pattern_base
from hpckit.staging.listing import CHECKPOINTS, DEFAULT_INPUTS, NEVER, Listing

MAX_DATA_FILES = 200_000
_LARGEST_SEARCHED = 1024**2  # bytes
_INPUT = "inputs"  # why data is skipped


class FileOffer:
    """Paths are relative to the project. A file is known by its size and its two times."""

    def __init__(self, project: Path) -> None:
        self.project = project
        self.code: dict[str, list[int]] = {}
        self.data: dict[str, list[int]] = {}
        self.links: dict[str, str] = {}
        self.folders: set[str] = set()
        self.inputs: set[str] = set()  # where the data is, whether or not it is offered
        self.skips_data = False
        self.skipped: dict[str, str] = {}  # with the reason
        self.checkout: list[Any] | None = None
        self._named: set[str] = set()

    def add(self, experiment: Experiment, source: Source, storage: Path, skip_data: bool) -> None:
        # A full path names what the host has, and an input that is missing here may be there.
        typed = experiment.inputs and tuple(path for path in experiment.inputs if not is_rooted(path))
        chosen = input_paths(replace(experiment, inputs=typed), source, Problems(), most_matches=MAX_DATA_FILES)
        unchosen = {top for pattern in typed or () for top in _data_folder_of(pattern, source)} - chosen
        listing = Listing(source, chosen | unchosen, storage)
        self._add_code(listing)
        self.add_files(self.project / path for path in listing.live_code)
        for path in sorted(listing.inputs - chosen - unchosen):  # a package that is ignored by accident
            self._add_data(path, frozenset())
        for path in sorted(chosen):
            if skip_data:
                self.skipped[path] = _INPUT
            else:
                self._add_data(path, frozenset())
        tops = DEFAULT_INPUTS if typed is None else [pattern_base(path) or path for path in typed]
        self.inputs |= {os.path.relpath(source.folder / top, self.project) for top in tops}
        self.inputs, self.skips_data = self.inputs | (chosen if typed is None else set()), skip_data
        self.skipped |= dict.fromkeys((f"the rest of {path}" for path in unchosen), "not under `inputs`")
        self.note_names(experiment, source)

    def note_names(self, experiment: Experiment, source: Source) -> None:
        self._named |= {os.path.relpath(source.folder / word, source.project) for word in named_words(experiment)}

    def add_frozen(self, code: Code, inputs: Collection[str]) -> None:
        """For a `project` that is a snapshot, in which the inputs and what was too large to freeze are links."""
        self.inputs = set(inputs)
        self.checkout = [code["commit"], []] if code["commit"] else None
        for parent, folders, files in os.walk(self.project):
            for entry in (Path(parent, name) for name in folders + files):
                path = str(entry.relative_to(self.project))
                if not entry.is_symlink():
                    self.add_files([entry])
                    self.folders |= {path} if entry.is_dir() else set()
                elif not os.path.isabs(target := os.readlink(entry)):
                    self.links[path] = target
                elif any(f"{path}/".startswith(f"{top}/") or top.startswith(f"{path}/") for top in inputs):
                    self._add_data(path, frozenset())
                elif not NEVER.fullmatch(entry.name):
                    self.skipped[path] = "large" if path in code["large"] else "behind a link"

    def add_files(self, files: Iterable[Path]) -> None:
        """Those that hpckit itself reads go whether or not they are ignored."""
        for file in files:
            if file.is_relative_to(self.project) and file.is_file():
                self.code[str(file.relative_to(self.project))] = signature(file.stat())

    def withhold(self, secrets: Collection[str]) -> None:
        """Small files that hold one of these values."""
        for files in (self.code, self.data):
            for path in [path for path, state in files.items() if state[0] <= _LARGEST_SEARCHED]:
                with suppress(OSError):
                    content = (self.project / path).read_bytes()
                    if any(os.fsencode(value) in content for value in secrets):
                        del files[path]
                        self.skipped[path] = "holds the provider's key"

    def _add_code(self, listing: Listing) -> None:
        if checkout := listing.checkout:
            self.checkout = [checkout.commit, sorted(checkout.uncommitted - listing.links.keys() - {".env"})]
        self.folders |= listing.folders
        self.skipped |= dict.fromkeys(listing.ignored, "ignored")
        for path, status in listing.files.items():
            if path.endswith(CHECKPOINTS):
                self.skipped[path] = "checkpoints"
            else:
                self.code[path] = signature(status)
        for path, target in listing.links.items():
            if path in listing.large:
                self.skipped[path] = "checkpoints" if path.endswith(CHECKPOINTS) else "large"
            elif not os.path.isabs(target):
                self.links[path] = target
            elif any(f"{path}/".startswith(f"{top}/") for top in listing.inputs):
                continue
            elif os.path.islink(target):  # what it leads to may exist on the host
                self.links[path] = os.readlink(target)
                self.skipped |= {path: "behind a link"} if os.path.exists(target) else {}
            else:
                self.skipped[path] = "environments"

    def _add_data(self, path: str, above: frozenset[tuple[int, int]]) -> None:
        """Links are followed, as what they lead to is not on the host."""
        try:
            status = os.stat(self.project / path)
        except OSError:
            with suppress(OSError):
                self.links[path] = os.readlink(self.project / path)
            return
        self.links.pop(path, None)
        if stat.S_ISREG(status.st_mode) and path not in self.code:
            self.data[path] = signature(status)
            if len(self.data) > MAX_DATA_FILES:
                raise InputError(
                    f"The inputs have more than {MAX_DATA_FILES:,} files, too many to compare at each submit. "
                    "Copy them to the host once, and name their full path under `inputs`, or pass --skip-data."
                )
        elif stat.S_ISDIR(status.st_mode) and (identity := (status.st_dev, status.st_ino)) not in above:
            self.folders.add(path)
            for name in os.listdir(self.project / path):
                if not NEVER.fullmatch(name):
                    self._add_data(f"{path}/{name}", above | {identity})

    def to_json(self) -> dict[str, Any]:
        links = {path: target for path, target in self.links.items() if path not in self.folders}
        return {"code": self.code, "data": self.data, "links": links, "folders": sorted(self.folders)} | {
            "inputs": sorted(self.inputs),
            "checkout": self.checkout,
        }

    def describe_skipped(self) -> str:
        by_reason: dict[str, list[str]] = {}
        for path, reason in self._left_out().items():
            size = (
                f" ({describe_bytes(os.path.getsize(self.project / path))})"
                if reason in ("large", "checkpoints")
                else ""
            )
            slash = "/" if os.path.isdir(self.project / path) else ""
            by_reason.setdefault(reason, []).append(path + slash + size)
        return "; ".join(f"{reason}: {listed(paths)}" for reason, paths in sorted(by_reason.items()))

    def named_but_skipped(self) -> list[str]:
        tops = tuple(f"{path}/" for path, reason in self._left_out().items() if reason != _INPUT)
        named = (path for path in self._named - self.code.keys() - self.data.keys() if f"{path}/".startswith(tops))
        return sorted(path for path in named if os.path.isfile(self.project / path) or _has_files(self.project / path))

    def _left_out(self) -> dict[str, str]:
        return {p: reason for p, reason in sorted(self.skipped.items()) if p not in self.code and p not in self.data}


def signature(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _has_files(folder: Path) -> bool:
    return os.path.isdir(folder) and any(folder.iterdir())


def _data_folder_of(pattern: str, source: Source) -> Iterator[str]:
    """`data/*.csv` chooses among the files of data/, so the others must not go along as code."""
    if (base := pattern_base(pattern)) is not None:
        folder = Path(os.path.normpath(source.folder / base))
        for top in (folder, *folder.parents):
            if top.name in DEFAULT_INPUTS and top.parent in (source.folder, source.project) and top.is_dir():
                yield os.path.relpath(top, source.project)
