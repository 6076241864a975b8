"""The note beside a project that another machine has sent. It has the facts that git would otherwise give."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from hpckit.spec.project import SYNCED_NAME
from hpckit.util.files import read_json, write_atomically


class FileManifest(TypedDict):
    """What the sender says about its project. A file is known by its size and its two times."""

    code: dict[str, list[int]]
    data: dict[str, list[int]]
    links: dict[str, str]
    folders: list[str]
    inputs: list[str]
    checkout: list[Any] | None
    git: str | None
    skips_data: bool
    data_folders: list[str]
    left_out: list[str]
    dotenv: list[str]
    variables: list[str]


class SentFile(NamedTuple):
    original: list[int] | None  # the size and the times of the file on the sender
    copy: list[int] | None  # the size and time of the copy
    is_data: bool
    arriving: list[int] | None = None  # the size and the time in seconds of a version that is being sent
    is_hosts_own: bool = False  # The file was here before, and only looked the same as the sender's.


@dataclass
class SyncNote:
    files: dict[str, SentFile] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
    folders: list[str] = field(default_factory=list)
    checkout: list[Any] | None = None  # the commit, and the files that differ from it
    git: str | None = None  # the id of the copy of its history, under storage/git
    deleted: list[str] = field(default_factory=list)  # data that is kept here, although the sender has deleted it
    data_folders: list[str] = field(default_factory=list)  # These three fields are copied from the sender's Listing.
    left_out: list[str] = field(default_factory=list)
    dotenv: list[str] = field(default_factory=list)
    variables: list[str] = field(default_factory=list)  # the names that are set in the sender's shell

    @classmethod
    def read(cls, project: Path) -> "SyncNote":
        stored = read_json(project.with_name(SYNCED_NAME), "files", "links", "folders", "checkout")
        if not stored:
            return cls()
        note = cls(**{name: stored[name] for name in vars(cls()) if name in stored})
        note.files = {path: SentFile(*entry[: len(SentFile._fields)]) for path, entry in stored["files"].items()}
        return note

    def take_facts(self, manifest: FileManifest) -> None:
        """Copies what the sender says about its project, apart from the files themselves."""
        for name in ("links", "folders", "checkout", "git", "data_folders", "left_out", "dotenv", "variables"):
            setattr(self, name, manifest[name])

    def save(self, project: Path) -> None:
        write_atomically(project.with_name(SYNCED_NAME), json.dumps(vars(self), separators=(",", ":")))
