"""hpckit.lock: the commit of each branch, and the digest of each image, from when the project first used it."""

import json
import re
from pathlib import Path

from hpckit.errors import InputError
from hpckit.spec.env_files import PINS_NAME
from hpckit.spec.repos import Repo
from hpckit.spec.text import read_text
from hpckit.util import locks
from hpckit.util.caller import Caller
from hpckit.util.files import for_display, write_atomically

FORMAT = 1
COMMIT = re.compile(r"[0-9a-f]{40}")
DIGEST = re.compile(r"sha256:[0-9a-f]{64}")


class Pins:
    def __init__(self, project: Path, storage: Path, caller: Caller) -> None:
        self._caller = caller
        self.file, self._turn = project / PINS_NAME, locks.turn_file(storage, str(project))

    def get(self, repo: Repo) -> str | None:
        return repo.branch if COMMIT.fullmatch(repo.branch) else self._read().get("pins", {}).get(_key(repo))

    def set(self, repo: Repo, commit: str) -> bool:
        """Pin the repository at the commit. Return whether the file changed."""
        if self.get(repo) == commit:
            return False
        self._write("pins", _key(repo), commit)
        return True

    def get_digest(self, image: str) -> str | None:
        return image.partition("@")[2] or self._read().get("images", {}).get(image)

    def set_digest(self, image: str, digest: str) -> None:
        self._write("images", image, digest)

    def _write(self, section: str, key: str, value: str) -> None:
        with locks.exclusive(self._turn, lambda: None):
            sections = {"pins": {}, **self._read()}
            sections.setdefault(section, {})[key] = value
            write_atomically(self.file, json.dumps({"format": FORMAT, **sections}, indent=2, sort_keys=True) + "\n")
        self._caller.return_file(self.file)

    def _read(self) -> dict[str, dict[str, str]]:
        if not self.file.exists():
            return {}
        try:
            content = json.loads(read_text(self.file))
            if content.pop("format") > FORMAT:
                raise InputError(f"{for_display(self.file)} was written by a later hpckit. Upgrade to use it.")
            commits, digests = content["pins"].values(), content.get("images", {}).values()
            if all(map(COMMIT.fullmatch, commits)) and all(map(DIGEST.fullmatch, digests)):
                return dict(content)
        except (ValueError, KeyError, TypeError, AttributeError):
            pass
        raise InputError(
            f"{for_display(self.file)} is damaged, perhaps by a merge. Repair it, or remove it to pin today's commits."
        )


def _key(repo: Repo) -> str:
    return f"{repo.source}:{repo.kind}s/{repo.repo}@{repo.branch}"
