"""Reading pip's requirements, from a requirements.txt or from the `pip` section of an environment.yml."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from hpckit.errors import InputError
from hpckit.spec.text import read_text
from hpckit.util.files import for_display
from hpckit.util.patterns import lazy_pattern
from hpckit.util.verbose import without_passwords

_MOST_INCLUDES = 20
_INCLUDE = lazy_pattern(r"(-r|-c|--requirement|--constraint)[\s=]*(?:file:)?(?![\w+]+://)(\S.*)")
_EDITABLE = lazy_pattern(r"(-e|--editable)[\s=]*")
_LOCAL = lazy_pattern(
    r"(?:[\w.-]+\s*(?P<first_extras>\[.*\])?\s*@\s*(?=file:|[./]))?(?P<scheme>file:(?://(?:localhost)?)?)?"
    r"(?P<path>[^-\[#;][^\[#;]*?)(?P<extras>\[[^\]]*\])?(?:#[^\[\s]*(?P<last_extras>\[.*\])?)?\s*(?P<marker>;.*)?"
)
_FIND_LINKS = lazy_pattern(r"""(?:-f|--find-links)[\s=]*["']?(?:file:(?://)?)?(?![\w+]+://)([^"']+)["']?""")
_CONDA_LINE = lazy_pattern(r"@EXPLICIT|\w[\w.-]*(::\S+|\s*=\s*[\w*][^=\s]*(=\S+)?)")
_ARCHIVES = (".whl", ".tar.gz", ".tgz", ".tar.bz2", ".zip")


class LocalPackage(NamedTuple):
    path: Path  # a folder or an archive
    extras: str  # with the brackets
    marker: str  # with the semicolon
    options: str  # such as --config-settings
    is_editable: bool
    where: str

    def line_for(self, path: Path) -> str:
        """The requirement for pip or uv, if the package is at this path."""
        words = ("-e" if self.is_editable else "", path.as_uri() + self.extras, self.marker, self.options)
        return " ".join(filter(None, words))


@dataclass
class Requirements:
    lines: list[str] = field(default_factory=list)  # for pip, with the lines of included files
    constraints: list[str] = field(default_factory=list)
    local: list[LocalPackage] = field(default_factory=list)  # These are not among the lines.
    included: list[Path] = field(default_factory=list)
    editable_clones: list[str] = field(default_factory=list)  # the lines that were `-e git+...`
    origins: dict[str, str] = field(default_factory=dict)  # the FILE:LINE of each line

    @property
    def options(self) -> list[str]:
        """The lines that say where packages come from."""
        return [line for line in self.lines if line.startswith("-") and not line.startswith("--require-hashes")]


def plain_name(name: str) -> str:
    """A pip package's name, in the spelling by which names are compared."""
    return re.sub(r"[-_.]+", "-", name).lower()


def read_requirements(file: Path, folders: Sequence[Path]) -> Requirements:
    """A relative path starts where pip is called. That is the first of the `folders` that has such a package."""
    return parse_requirements(_numbered_lines(file), file, folders)


def parse_requirements(
    lines: Iterable[tuple[str, str]], file: Path, folders: Sequence[Path], included_by: tuple[Path, ...] = ()
) -> Requirements:
    """Each line comes with its FILE:LINE."""
    found = Requirements()
    for text, where in lines:
        line = re.sub(r"(^|\s)#.*", "", text).strip()
        if include := _INCLUDE.fullmatch(line):
            other = Path(os.path.normpath(file.parent / include[2].strip("\"'")))
            if not other.is_file() or len(included_by) >= _MOST_INCLUDES:
                why = "leads back to itself" if other.is_file() else "does not exist"
                raise InputError(f"{where}: {include[2]} {why}. Check the line `{line}`.")
            inner = parse_requirements(_numbered_lines(other), other, folders, (*included_by, file))
            (found.lines if "-r" in include[1] else found.constraints).extend(inner.lines)
            found.constraints += inner.constraints
            found.local += inner.local
            found.included += [other, *inner.included]
            found.editable_clones += inner.editable_clones
            found.origins |= inner.origins
        elif _CONDA_LINE.fullmatch(line):
            raise InputError(f"{where}: {_conda_line_advice(line, file)}")
        elif links := _FIND_LINKS.fullmatch(line):
            found.lines.append(_from_the_first_file(line, links[1], [file.parent, *folders], (*included_by, file)[0]))
        elif package := _local_package(line, where, folders):
            found.local.append(package)
        elif line:
            found.lines.append(_EDITABLE.sub("", line, 1) if _EDITABLE.match(line) else line)
            found.origins[found.lines[-1]] = where
            if _EDITABLE.match(line):
                found.editable_clones.append(found.lines[-1])
    return found


def wheel_folder_states(asked: Requirements, folder: Path) -> Iterator[str]:
    """The path and time of each file in a folder that `--find-links` names. It may change but keep its name."""
    for line in asked.options:
        option = _FIND_LINKS.fullmatch(line)
        for parent, _, names in os.walk(os.path.join(folder, option[1])) if option else ():
            yield from (f"{parent}/{name} {os.lstat(f'{parent}/{name}').st_mtime_ns}" for name in sorted(names))


def _from_the_first_file(line: str, path: str, folders: Sequence[Path], first: Path) -> str:
    """pip gets all lines as one file, and runs in the folder of the first. So a relative path must start there."""
    folder = next((folder for folder in folders if (folder / path).exists()), first.parent)
    if folder == first.parent or os.path.isabs(path):
        return line
    return f"--find-links {shlex.quote(os.path.relpath(folder / path, first.parent))}"


def _numbered_lines(file: Path) -> Iterator[tuple[str, str]]:
    """A line that ends with a backslash continues on the next."""
    number = 1
    for line in re.split(r"(?<!\\)\n", read_text(file)):
        yield line.replace("\\\n", " "), f"{for_display(file)}:{number}"
        number += line.count("\n") + 1


def _conda_line_advice(line: str, file: Path) -> str:
    if line.count("=") == 1 or file.suffix != ".txt":
        return f"pip cannot read `{without_passwords(line)}`, which is conda's form. Write it like `numpy==2.1`."
    return (
        f"pip cannot read `{line}`, because `conda list` wrote this file. "
        "Run `conda env export >environment.yml` in that environment, and write `conda: environment.yml`."
    )


def _local_package(line: str, where: str, folders: Sequence[Path]) -> LocalPackage | None:
    editable = _EDITABLE.match(line)
    text = os.path.expandvars(line[editable.end() :] if editable else line)
    text, *options = re.split(r"\s+(?=--?\w)", text, maxsplit=1)
    parts = _LOCAL.fullmatch(re.sub(r"""^(["'])(.*)\1""", r"\2", text))
    if not parts or re.search(r"://|\bgit\+", parts["path"]):
        return None
    typed = unquote(parts["path"]) if parts["scheme"] else parts["path"]
    if not (editable or parts["scheme"] or typed.startswith(".") or "/" in typed or typed.endswith(_ARCHIVES)):
        return None
    choices = [Path(os.path.normpath(folder / os.path.expanduser(typed))) for folder in folders]
    path = next(filter(_is_package, choices), None)
    if not path and parts["marker"]:  # It may be for another platform.
        return None
    if not path:
        raise InputError(f"{where}: {_why_no_package(typed, choices)}")
    extras = parts["first_extras"] or parts["extras"] or parts["last_extras"] or ""
    return LocalPackage(
        path.resolve(), extras.replace(" ", ""), parts["marker"] or "", "".join(options), bool(editable), where
    )


def _is_package(path: Path) -> bool:
    return any(map(os.path.isfile, [path, path / "pyproject.toml", path / "setup.py"]))


def _why_no_package(typed: str, choices: Sequence[Path]) -> str:
    folder = next(filter(os.path.isdir, choices), None)
    if folder and not os.listdir(folder):
        return f"{typed} is empty. If it is a submodule, run `git submodule update --init --recursive`."
    if folder:
        return f"{typed} has no pyproject.toml or setup.py, so pip cannot install it. Correct the path, or remove it."
    if os.path.isabs(typed):
        return f"there is no {typed}. If `pip freeze` wrote this line, replace it with the package's name and version."
    return f"there is no {typed}. Correct the path, or remove the line."
