"""Copies what a job needs to answer git as the project did at the submit: commits, tags, and which files were edited.

The copy is a folder under storage/git. `standalone/git_folders.py` makes a job's `.git` folders from it. Its index
marks each file that was not edited as unchanged, so git reads neither that file nor its blob.
"""

import hashlib
import json
import os
import re
import struct
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from subprocess import CalledProcessError

from hpckit.snapshot.git import COPY_SETTING, Repository, run_git
from hpckit.snapshot.listing import Listing
from hpckit.standalone.git_folders import DESCRIPTION_NAME
from hpckit.util.files import is_inside, keep_from_purge, read_json, remove_tree, short_hash, write_atomically
from hpckit.util.permissions import make_private_folder
from hpckit.util.progress import Progress

_TREE, _SUBMODULE = 0o040000, 0o160000  # git's modes
_ASSUME_UNCHANGED = 0x8000

Files = Mapping[str, bytes]  # of one copy, by their paths in its folder


class GitCopy:
    """The copy of a project's repository, with those of its submodules."""

    def __init__(self, listing: Listing) -> None:
        self.root = listing.root
        self.repositories = {
            prefix: found.repository for prefix, found in listing.checkouts.items() if found.repository
        }
        # The earlier content of a file that is not frozen may be large, or a secret.
        edited = (prefix + path for prefix, found in self.repositories.items() for path in found.changes)
        self._with_content = {path for path in edited if path in listing.files or not os.path.lexists(self.root / path)}
        self.id = listing.sent_git
        if self.repositories:
            self.id = short_hash(repr([str(self.root), self.repositories, sorted(self._with_content)]))

    def store(self, storage: Path, progress: Progress) -> str | None:
        """Returns the copy's id, or None if the job gets no repository."""
        if self.id and is_stored(storage, self.id):
            return self.id
        if self.id and (files := self.read(progress)):
            save(storage, self.id, files)
            return self.id
        return None

    def read(self, progress: Progress) -> Files:
        files: dict[str, bytes] = {}
        description = {}
        try:
            for number, prefix in enumerate(self.repositories):
                description[prefix] = self._read_repository(prefix, number, files)
        except CalledProcessError as error:
            said = error.stderr.decode(errors="replace").strip()
            progress.warn(f"git cannot read this repository, so git will not work in the job. It said: {said}")
            return {}
        return {**files, DESCRIPTION_NAME: json.dumps(description).encode()} if files else {}

    def _read_repository(self, prefix: str, number: int, files: dict[str, bytes]) -> dict[str, object]:
        """Adds the index and the pack to `files`, and returns the repository's description."""
        repository, folder = self.repositories[prefix], self.root / prefix
        asked = (f"{repository.commit}^{{tree}}", "--git-path", "objects", "--git-path", "shallow")
        tree, objects, shallow = os.fsdecode(run_git(folder, "rev-parse", *asked)).splitlines()
        wanted = [tree, *(line.split()[0] for line in repository.tags)]
        wanted += run_git(folder, "rev-list", repository.commit, "--tags", "--").decode().split()
        entries = {}
        for line in os.fsdecode(run_git(folder, "ls-tree", "-r", "-t", "-z", tree)).split("\0")[:-1]:
            facts, _, path = line.partition("\t")
            mode, _, object_id = facts.split()
            if int(mode, 8) == _TREE:
                wanted.append(object_id)
            else:
                entries[path] = (int(mode, 8), object_id)
        with_content = [path for path in repository.changes if prefix + path in self._with_content]
        blobs = []
        for path, change in repository.changes.items():
            if path in with_content:  # `git diff` needs these.
                versions = filter(None, [entries.get(path), change])
                blobs += [
                    object_id for mode, object_id in versions if mode not in (0, _SUBMODULE) and int(object_id, 16)
                ]
            if change and change.staged_mode:
                entries[path] = change
            elif change:  # A file that was added with `git add -N` has no entry in either place.
                entries.pop(path, None)
        try:
            pack = _pack(folder, [*wanted, *blobs])
        except CalledProcessError:  # A partial clone may lack a blob. Then `git diff` fails by hand too.
            pack = _pack(folder, wanted)
        files[f"objects/pack/{number}.pack"] = pack
        files[f"objects/pack/{number}.idx"] = _index_of_pack(pack, folder)
        files[f"{number}.index"] = _index_file(entries, repository)
        texts = _small_files(repository)
        with suppress(FileNotFoundError):
            texts["shallow"] = (folder / shallow).read_text()
        return {
            "texts": texts,
            "index": f"{number}.index",
            "objects": os.path.realpath(folder / objects),
            "with_content": with_content,
        }


def stored_folder(storage: Path, copy_id: str) -> Path:
    return storage / "git" / copy_id


def descriptions(storage: Path, copy_id: str) -> dict[str, dict[str, str]]:
    """Returns the description of each repository, by its folder. That is empty, or it ends with a slash."""
    return read_json(stored_folder(storage, copy_id) / DESCRIPTION_NAME) or {}


def is_stored(storage: Path, copy_id: str) -> bool:
    """A copy that is whole is also protected from the next purge."""
    names = _file_names(storage, copy_id)
    try:
        return bool([keep_from_purge(stored_folder(storage, copy_id) / name) for name in names])
    except FileNotFoundError:
        return False


def load(storage: Path, copy_id: str) -> Files:
    return {name: (stored_folder(storage, copy_id) / name).read_bytes() for name in _file_names(storage, copy_id)}


def edited_files(files: Files) -> list[str]:
    """Returns the paths whose earlier content is in the copy."""
    repositories = json.loads(files.get(DESCRIPTION_NAME, b"{}"))
    return [prefix + path for prefix, description in repositories.items() for path in description["with_content"]]


def save(storage: Path, copy_id: str, files: Files) -> None:
    """The description comes last, so a copy that was cut short does not count as stored."""
    folder = stored_folder(storage, copy_id)
    make_private_folder(folder.parent)
    (folder / "objects/pack").mkdir(parents=True, exist_ok=True)
    for name in sorted(files, key=lambda name: name == DESCRIPTION_NAME):
        if is_inside(folder, name):
            write_atomically(folder / name, files[name], mode=0o444)


def _file_names(storage: Path, copy_id: str) -> list[str]:
    count = len(descriptions(storage, copy_id))
    forms = ("{}.index", "objects/pack/{}.pack", "objects/pack/{}.idx")
    return [DESCRIPTION_NAME, *(form.format(number) for number in range(count) for form in forms)]


def _pack(repository_folder: Path, object_ids: list[str]) -> bytes:
    listed = "".join(f"{object_id}\n" for object_id in object_ids)
    return run_git(repository_folder, "pack-objects", "-q", "--stdout", given=listed.encode())


def _index_of_pack(pack: bytes, repository_folder: Path) -> bytes:
    import tempfile

    scratch = Path(tempfile.mkdtemp())
    try:
        (scratch / "copy.pack").write_bytes(pack)
        run_git(repository_folder, "index-pack", scratch / "copy.pack")
        return (scratch / "copy.idx").read_bytes()
    finally:
        remove_tree(scratch)


def _index_file(entries: Mapping[str, tuple[int, str]], repository: Repository) -> bytes:
    """Version 2 of the format in gitformat-index(5), which every git reads. The times and sizes are zero."""
    parts = [struct.pack(">4sII", b"DIRC", 2, len(entries))]
    for path in sorted(entries, key=os.fsencode):
        (mode, object_id), name = entries[path], os.fsencode(path)
        flags = min(len(name), 0xFFF) | (0 if path in repository.changes else _ASSUME_UNCHANGED)
        entry = struct.pack(">24xI12x", mode) + bytes.fromhex(object_id) + struct.pack(">H", flags) + name
        parts.append(entry + bytes(8 - len(entry) % 8))
    content = b"".join(parts)
    return content + hashlib.new(repository.settings.get("extensions.objectformat", "sha1"), content).digest()


def _small_files(repository: Repository) -> dict[str, str]:
    refs = [f"{repository.commit} refs/heads/{repository.branch}"] if repository.branch else []
    refs += [line for line in repository.tags if not line.endswith("^{}")]
    settings = {name: _without_login(value) for name, value in repository.settings.items()}
    # A remote may be the user's own repository, and the job must not change that.
    settings |= {name.removesuffix("url") + "pushurl": "/dev/null" for name in settings if name.endswith(".url")}
    settings["core.repositoryformatversion"] = "1" if "extensions.objectformat" in settings else "0"
    settings |= {"submodule.active": ".", "gc.auto": "0", COPY_SETTING: "true"}
    return {
        "HEAD": f"ref: refs/heads/{repository.branch}\n" if repository.branch else f"{repository.commit}\n",
        "packed-refs": "".join(f"{line}\n" for line in refs),
        "config": "".join(_config_line(name, value) for name, value in settings.items()),
    }


def _without_login(url: str) -> str:
    """A token may be the password, the user or a part of the query. Over SSH, the user is no secret."""
    if "://" not in url or re.match(r"(git\+)?ssh://", url):
        return re.sub(r"^((?:\S*://)?[^/:@]*):(?!//).*@", r"\1@", url)
    return re.sub(r"(?<=://)[^?]*@", "", url).partition("?")[0]


def _config_line(name: str, value: str) -> str:
    section, *middle, key = name.split(".")
    subsection = f" {_quoted('.'.join(middle))}" if middle else ""
    return f"[{section}{subsection}]\n\t{key} = {_quoted(value)}\n"


def _quoted(text: str) -> str:
    return '"' + re.sub(r'["\\]', r"\\\g<0>", text).replace("\n", " ") + '"'
