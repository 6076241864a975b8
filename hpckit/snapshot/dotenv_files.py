"""A project's `.env` files. Like a secret, their content travels in the job's environment and is never stored."""

import base64
import json
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from hpckit.errors import InputError
from hpckit.snapshot.variables import IS_SET, checksum, differences
from hpckit.spec.dotenv import DOTENV, parse_dotenv
from hpckit.standalone.manifest import DOTENV_VARIABLE
from hpckit.util.caller import Caller
from hpckit.util.files import for_display

ABOVE = "../.env"  # the nearest `.env` above the project, which load_dotenv() also finds
MAX_BYTES = 64 * 1024  # for all the files together, because Linux limits a variable to 128 KB

Contents = dict[str, str]  # The key is a path in the project. Each character of the value is one byte of the file.


def find_contents(project: Path, paths: Collection[str], caller: Caller) -> Contents:
    """On a host the files are the caller's, unless the user has put their own into the copy of the project."""
    given = {**os.environ, **caller.secrets}
    if contents := from_secrets(given):  # on a rented machine
        return contents
    if not paths:
        return {}
    sent = caller.read_dotenv_files(paths)
    if sent is None:
        return read_files(project, paths)
    return sent | read_files(project, set(paths) - {ABOVE})


def read_files(project: Path, paths: Iterable[str]) -> Contents:
    """The paths may come from another machine, so this reads only `.env` files that belong to this project."""
    contents = {}
    for path in paths:
        file = _find_above(project) if path == ABOVE else project / path
        is_own = path == ABOVE or not (os.path.isabs(path) or ".." in path.split("/"))
        if file and is_own and DOTENV.fullmatch(file.name) and os.path.isfile(file):
            with open(file, "rb") as opened:
                contents[path] = opened.read(MAX_BYTES + 1).decode("latin-1")
            if len(json.dumps(contents)) > MAX_BYTES:
                raise InputError(
                    f"With {for_display(file)}, the .env files are over the limit of 64 KB. "
                    "List it under `inputs` if the job reads it, or else under `outputs`."
                )
    return contents


def _find_above(project: Path) -> Path | None:
    files = (folder / ".env" for folder in project.parents)
    return next((file for file in files if os.path.isfile(file) and file.stat().st_uid == os.getuid()), None)


def as_secret(contents: Contents) -> dict[str, str]:
    return {DOTENV_VARIABLE: base64.b64encode(json.dumps(contents).encode()).decode()} if contents else {}


def from_secrets(secrets: Mapping[str, str]) -> Contents:
    return dict(json.loads(base64.b64decode(secrets[DOTENV_VARIABLE]))) if DOTENV_VARIABLE in secrets else {}


def checksums(contents: Contents, secrets: Collection[str]) -> dict[str, dict[str, str]]:
    """Returns the checksums for the manifest. Declared secrets are omitted, because the job always gets them."""
    return {
        path: {name: checksum(name, value) for name, value in _settings(text, secrets).items()}
        for path, text in contents.items()
    }


def changes(earlier: Mapping[str, Mapping[str, str]], contents: Contents, secrets: Collection[str]) -> list[str]:
    """Describes each setting that differs from the checksums of an earlier run."""
    found = []
    for path, sums in earlier.items():
        now = _settings(contents.get(path, ""), secrets)
        found += [f"in {path}, {clause}" for clause in differences(sums, now)]
        new = [name for name, value in now.items() if name not in sums and checksum(name, value) != IS_SET]
        found += [f"in {path}, {name} is new" for name in new]
    return found


def without(contents: Contents, names: Collection[str], values: Collection[str]) -> Contents:
    """Returns the files without their comments, and without the entries that have one of these names or values."""
    kept = {}
    for path, content in contents.items():
        text = ""
        for line in parse_dotenv(_decode(content)):
            if line.name and line.name not in names and not any(value in line.text for value in values):
                text += f"{line.text}\n"
        kept[path] = text.encode().decode("latin-1")
    return kept


def withholding(contents: Contents, names: Collection[str]) -> Contents:
    """Like `without`, but a file that has none of the names stays as it is."""
    with_names = {path: text for path, text in contents.items() if names and entries(text).keys() & names}
    return {**contents, **without(with_names, names, ())}


def entries(content: str) -> dict[str, str]:
    return {line.name: line.value or "" for line in parse_dotenv(_decode(content)) if line.name}


def _settings(text: str, secrets: Collection[str]) -> dict[str, str]:
    return {name: value for name, value in entries(text).items() if name not in secrets}


def _decode(text: str) -> str:
    data = text.encode("latin-1")
    return data.decode(json.detect_encoding(data), errors="replace")
