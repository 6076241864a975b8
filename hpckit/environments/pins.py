"""The versions that a build chose where no lock did, so that an env can be built again with the same ones."""

import json
import os
import re
from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hpckit.environments.requirements import Requirements, plain_name
from hpckit.util.verbose import without_passwords

_RECORD_NAME = "hpckit-pins.txt"


def read_pins(prefix: Path) -> list[str]:
    """An env of hpckit 0.4 has no record, so its packages are listed."""
    try:
        return (prefix / _RECORD_NAME).read_text().splitlines()
    except FileNotFoundError:
        return installed_versions(prefix)


def record_pins(prefix: Path, pins: Sequence[str]) -> None:
    (prefix / _RECORD_NAME).write_text("".join(f"{pin}\n" for pin in pins))


def installed_versions(prefix: Path, skipped: Container[str] = ()) -> list[str]:
    """Return a requirements line for each package. `skipped` has the names of metadata folders."""
    pins = set()
    for folder in prefix.glob("lib/python3*/site-packages"):
        for name in (name for name in os.listdir(folder) if name.endswith(".dist-info") and name not in skipped):
            package, _, version = name.removesuffix(".dist-info").partition("-")
            commit = _commit_address(folder / name)
            pins.add(f"{plain_name(package)} @ {commit}" if commit else f"{plain_name(package)}=={version}")
    return sorted(pins)


def _commit_address(metadata: Path) -> str | None:
    with suppress(OSError, ValueError, KeyError):
        origin = json.loads((metadata / "direct_url.json").read_bytes())
        subfolder = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
        return f"git+{without_passwords(origin['url'])}@{origin['vcs_info']['commit_id']}{subfolder}"
    return None


def from_freeze(line: str) -> str:
    """Turn pip's line for an editable clone into the form `NAME @ URL`. Other lines have that form already."""
    clone = re.fullmatch(r"-e (git\+\S+)#egg=([\w.-]+)(?:&(\S+))?", line)
    if not clone:
        return line
    return f"{plain_name(clone[2])} @ {clone[1]}" + (f"#{clone[3]}" if clone[3] else "")


def has_pins(prefix: Path, pins: Sequence[str]) -> bool:
    return not pins or set(pins) <= set(read_pins(prefix))


def versions_in(pins: Sequence[str]) -> list[str]:
    """The pins that can serve as constraints."""
    return [pin for pin in pins if "==" in pin]


def pinned(asked: Requirements, pins: Sequence[str]) -> Requirements:
    """Hold the requirements to these versions. Requirements with hashes are pinned already, and take no constraints."""
    if any("--hash" in line for line in asked.lines):
        return asked
    clones = [line for line in asked.lines if re.search(r"\bgit\+", line)]
    commits = [pin for pin in pins if "git+" in pin] if clones else []
    lines = [line for line in asked.lines if not (commits and line in clones)]
    return replace(asked, lines=[*lines, *commits], constraints=[*asked.constraints, *versions_in(pins)])
