"""Setting up a project, and the user's storage."""

import json
import os
import re
import shlex
from pathlib import Path

from hpckit.checks.storage import propose_storage
from hpckit.errors import InputError
from hpckit.hub.cache import cache_root
from hpckit.runs.store import Store
from hpckit.spec.config import storage_path, user_file, valid_config
from hpckit.spec.problems import BadValue, Problems
from hpckit.spec.schema import experiment_schema
from hpckit.spec.settings import mapping
from hpckit.spec.text import read_text
from hpckit.spec.values import name_from
from hpckit.spec.yamltree import read_yaml
from hpckit.util.caller import LOCAL_CALLER
from hpckit.util.files import write_atomically

_PACKAGE_CACHES = ("CONDA_PKGS_DIRS", "PIP_CACHE_DIR", "UV_CACHE_DIR")
_SCHEMA_NAME = ".hpckit-schema.json"  # The first line of starter.yaml names it.
_USUAL_PROGRAMS = ("train.py", "main.py", "run.py")


def write_starter(file: Path) -> bool:
    """Returns False if the file exists already. It is then left as it is."""
    if os.path.lexists(file):
        return False
    program = next((name for name in _USUAL_PROGRAMS if (file.parent / name).is_file()), None)
    command = f"python3 {program}" if program else 'echo "Hello from $HOSTNAME"'
    file.parent.mkdir(parents=True, exist_ok=True)
    name = name_from(file.parent.resolve().name)
    name = name if re.fullmatch(r"\w[\w.-]*", name) else json.dumps(name, ensure_ascii=False)
    starter = Path(__file__).with_name("starter.yaml").read_text()
    write_atomically(file, starter.replace("run: COMMAND", f"run: {command}").replace("name: NAME", f"name: {name}"))
    write_atomically(file.with_name(_SCHEMA_NAME), json.dumps(experiment_schema()) + "\n")
    return True


def proposed_storage() -> Path | None:
    """Returns None if the user has chosen storage, or has runs in the default one, which a move would hide."""
    config = valid_config(LOCAL_CALLER)
    return None if config.storage_is_set or Store(config.storage, config.caller).ids() else propose_storage()


def storage_question(proposal: Path) -> str:
    return f"Home folders are usually small. Keep runs in {proposal} instead?"


def shell_lines() -> list[str]:
    """Return exports that move other caches out of the home folder too. HF_HOME stays, as it holds the token."""
    config = valid_config(LOCAL_CALLER)
    if config.storage.is_relative_to(Path.home().resolve()):
        return []
    cache = config.storage / "cache"
    places = {"HF_HUB_CACHE": cache_root(config), "HF_DATASETS_CACHE": config.storage / "datasets"}
    places["HF_XET_CACHE"] = cache / "xet"
    if "HF_HOME" in os.environ:
        places.clear()
    # Not the package caches of hpckit's own builds, whose files turn read-only with the envs that link them.
    places |= {name: cache / "shell" / name.partition("_")[0].lower() for name in _PACKAGE_CACHES}
    return [f"export {name}={shlex.quote(str(path))}" for name, path in places.items() if name not in os.environ]


def set_storage(typed: str) -> None:
    """Change one line of the user's config, so that their comments and other settings survive."""
    typed = typed if typed.startswith(("~", "$")) else os.path.abspath(typed)
    file = user_file().resolve()
    try:
        folder = storage_path(typed)
        entries = mapping(read_yaml(file, Problems()), "storage: /data/$USER/hpckit") if file.exists() else {}
    except BadValue as error:
        raise InputError(f"--storage: {error}") from None
    text = read_text(file) if file.exists() else ""
    line = f"storage: {json.dumps(typed, ensure_ascii=False)}"
    if "storage" in entries:
        text, changed = re.subn(r"(?m)^storage:[ \t]*[^\s|>#].*$", lambda _: line, text)
    else:
        changed = not entries or re.search(rf"(?m)^{re.escape(next(iter(entries)))}:", text) is not None
        text = f"{text.rstrip()}\n{line}\n".lstrip("\n")
    if not changed:
        raise InputError(f"{file} is laid out in a way that hpckit cannot edit safely. Set `{line}` there by hand.")
    Store(folder, LOCAL_CALLER).create()
    file.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(file, text)
