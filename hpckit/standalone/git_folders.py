"""Gives a job's copy of the project `.git` folders of its own, from what `submit` has put under storage/git.

Jobs import this file as _hpckit_git_folders, in a Python that may be 3.6 and has no hpckit.
"""

import json
import os

DESCRIPTION_NAME = "repositories.json"  # For each folder with a repository, it has the texts of the small files.


def make_git_folders(stored: str, tree: str, ignored: "list[str]") -> None:
    """`ignored` are the paths that the job has, although git does not know them."""
    with open(f"{stored}/{DESCRIPTION_NAME}") as file:
        repositories = json.load(file)
    for prefix, repository in repositories.items():
        folder = f"{tree}/{prefix}.git"
        if os.path.lexists(folder) or os.path.islink(f"{tree}/{prefix}".rstrip("/")):
            continue
        # The stored pack has only commits and tags. The user's repository adds the files, for as long as it exists.
        sources = [path for path in (f"{stored}/objects", repository["objects"]) if os.path.isdir(path)]
        texts = dict(repository["texts"])
        texts["objects/info/alternates"] = "".join(f"{path}\n" for path in sources)
        texts["info/exclude"] = "".join(
            ignore_pattern(path[len(prefix) :]) + "\n" for path in ignored if path.startswith(prefix)
        )
        draft = f"{folder}.tmp"
        for name in ("refs", "info", "objects/info"):
            os.makedirs(f"{draft}/{name}", exist_ok=True)
        for name, text in texts.items():
            with open(f"{draft}/{name}", "wb") as out:
                out.write(text.encode("utf-8", "surrogateescape"))
        with open(f"{stored}/{repository['index']}", "rb") as index, open(f"{draft}/index", "wb") as out:
            out.write(index.read())
        os.rename(draft, folder)


def hide_outer_repository(tree: str, runs: str) -> None:
    """Stops libraries that look for `.git` by themselves from finding the repository around the storage.

    Some stop at the empty folder, and the others at the file. git would fail at that file, but its ceiling is below it.
    """
    if not os.path.lexists(f"{tree}/.git"):
        os.mkdir(f"{tree}/.git")
        with open(f"{runs}/.git", "w") as file:
            file.write("gitdir: the project is not a git repository\n")


def has_own_objects(folder: str) -> bool:
    """Returns whether the job has added something to this `.git` folder, such as a commit or a tag."""
    if not os.path.isdir(f"{folder}/refs"):
        return False
    return bool(os.listdir(f"{folder}/refs")) or os.listdir(f"{folder}/objects") != ["info"]


def ignore_pattern(path: str) -> str:
    """Returns the pattern that matches only this path, from the top of a repository."""
    return "/" + "".join(f"\\{character}" if character in "*?[\\ " else character for character in path)
