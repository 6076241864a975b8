"""Readying an ended run's tree for another job."""

import os
import shutil
from contextlib import suppress
from pathlib import Path


def make_writable(tree: Path, code: Path) -> None:
    """Undo what the job's script did at its end: each link to the frozen code becomes a copy again."""
    with suppress(OSError):
        tree.rmdir()  # only if it is empty, and then the script fills it
    for folder, _, names in os.walk(code):
        for frozen in (Path(folder, name) for name in names):
            own = tree / frozen.relative_to(code)
            with suppress(FileNotFoundError, NotADirectoryError):
                if os.path.samestat(own.lstat(), status := frozen.lstat()) and not own.is_symlink():
                    draft = tree.with_name("hpckit-thawed")
                    shutil.copyfile(frozen, draft)
                    draft.chmod(status.st_mode & 0o777 | 0o200)
                    draft.replace(own)
