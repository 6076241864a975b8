"""Reading an environment.yml."""

import json
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

from hpckit.environments.requirements import Requirements, parse_requirements
from hpckit.spec import values
from hpckit.spec.problems import BadValue, Problems, did_you_mean
from hpckit.spec.settings import mapping, unknown_key
from hpckit.spec.text import read_text
from hpckit.spec.yamltree import Node, read_yaml
from hpckit.util.files import short_hash
from hpckit.util.patterns import lazy_pattern
from hpckit.util.verbose import without_passwords

PYPI_LAYOUT = lazy_pattern(r"/packages/[0-9a-f]{2}/[0-9a-f]{2}/[0-9a-f]{60}/")  # in the URL of a file on PyPI
_KEYS = (
    "name",
    "prefix",
    "channels",
    "dependencies",
    "variables",
    "platforms",
    "pip-repositories",
    "allow-pypi-requests",
)


class CondaSource(NamedTuple):
    channels: list[str]
    conda: list[str]
    pip: Requirements
    variables: dict[str, str]
    names_channels: bool  # Otherwise it gets conda-forge.
    allows_own_channels: bool  # those of the user's .condarc
    origins: dict[str, str]  # the FILE:LINE of each conda package

    @property
    def digest(self) -> str:
        """A hash of what the file asks for. Comments, line ends and passwords do not change it."""
        asked = [self.channels, sorted(self.conda), self.pip.lines, self.pip.constraints]
        return short_hash(without_passwords(json.dumps(asked, indent=0)))


def this_platform() -> str:
    machine = os.uname().machine
    system = "osx" if sys.platform == "darwin" else "linux"
    return f"{system}-64" if machine == "x86_64" else f"{system}-{machine}"


def read_conda_source(file: Path) -> CondaSource:
    problems = Problems()
    root, raw = read_yaml(file, problems), read_text(file).split("\n")
    entries: dict[str, Node] = {}
    with problems.at(root.where):
        entries = mapping(root, "dependencies: [python=3.12]")
    for key in entries.keys() - _KEYS:
        if did_you_mean(key, _KEYS):  # conda ignores any other key.
            problems.add(entries[key].where, unknown_key(key, _KEYS))

    def listed(node: Node | None) -> list[Node]:
        if not node or node.is_null:
            return []
        return [item for item in values.items(node) if _is_for_here(item, raw)]

    channels, conda, pip, variables = [], {}, [], {}
    uses_pypi = "allow-pypi-requests" not in entries or entries["allow-pypi-requests"].value != "false"
    with problems.at(root.where):
        channels = [values.line(item) for item in listed(entries.get("channels"))]
        for number, item in enumerate(listed(entries.get("pip-repositories"))):
            option = "--index-url" if number == 0 and not uses_pypi else "--extra-index-url"
            pip.append((f"{option} {values.line(item)}", item.where))
        for item in listed(entries.get("dependencies")):
            with problems.at(item.where):
                if isinstance(item.value, dict) and list(item.value) == ["pip"]:
                    pip += [(_pip_line(line, problems), line.where) for line in listed(item.value["pip"])]
                elif isinstance(item.value, dict):
                    raise BadValue("write a package like `python=3.12`, with no colon.")
                else:
                    conda[values.line(item)] = item.where
        for name, item in mapping(entries["variables"], "NAME: value").items() if "variables" in entries else ():
            with problems.at(item.where):
                variables[values.env_name(name)] = values.text(item)
        if not conda and not pip:
            raise BadValue("it names no packages. List them under `dependencies`.")
        if any(re.search(r"/t/[^$/][^/]*/", channel) for channel in channels):
            raise BadValue("a channel holds a token, which would end up in the lock. Write /t/$TOKEN/, and export it.")
    problems.raise_if_any()
    named = [channel for channel in channels if channel != "nodefaults"]
    requirements = parse_requirements(pip, file, [file.parent.resolve()])
    return CondaSource(
        named or ["conda-forge"], list(conda), requirements, variables, bool(named), "nodefaults" not in channels, conda
    )


def _pip_line(item: Node, problems: Problems) -> str:
    line = values.line(item)
    if option := re.search(r"--no-(deps|cache-dir|build-isolation)|--(upgrade|user|force-reinstall)\b|^-U\b", line):
        problems.add(
            item.where,
            f"pip does not take {option[0]} in a list of packages. Remove it, or install the package under `build` in "
            "the experiment file.",
        )
    return line


def _is_for_here(item: Node, raw: list[str]) -> bool:
    """conda-lock's selectors are comments, such as `# [linux]`."""
    number = item.where.rpartition(":")[2]
    selector = re.search(r"#\s*\[(not )?(\w+)\]\s*$", raw[int(number) - 1]) if number.isdecimal() else None
    if not selector or not re.match("linux|osx|win|unix|aarch64|arm64|ppc64le|x86", selector[2]):
        return True
    system, _, processor = this_platform().partition("-")
    processors = ["x86", "x86_64"] if processor == "64" else [processor]
    mine = {"unix", system, system + processor, *processors}
    return (selector[2] in mine) != bool(selector[1])
