"""Finds a command that would point one of the user's own environments at the job's copy of the project."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise

from hpckit.environments.registry import environment_for
from hpckit.snapshot.program import UNKNOWN, Program, split_commands
from hpckit.spec.experiment import Experiment
from hpckit.spec.problems import BadValue
from hpckit.util.patterns import lazy_pattern

_MAKES_AN_ENVIRONMENT = lazy_pattern(r"-m venv|\buv venv|\bvirtualenv |(conda|mamba|env) create|UV_PROJECT_ENVIRONMENT")
_PIP_INSTALL = lazy_pattern(r"(^|[ /])pip[\d.]* (-\S+ )*install ")
_INSTALLS_ELSEWHERE = lazy_pattern(r" (-t|--target|--prefix)[ =]")
_EDITABLE = lazy_pattern(r"(?m)(?:^| )(?:-[qvU]*e|--editable)[ =]+(\S+)")


def refuse_lasting_install(experiment: Experiment, program: Program) -> None:
    if experiment.container or environment_for(experiment).must_build:
        return
    # A Makefile nearly always has a target that installs, which the job does not make.
    scripts = [text for path, text in program.shell.items() if path in program.entry_points and "Makefile" not in path]
    text = "\n".join([program.command, *scripts])
    if not re.search(r"install|develop|sync", text):
        return
    commands = [words for words in split_commands(text, program.values) if words[0] not in ("echo", "printf")]
    for words in commands:
        line = " ".join(words)
        if _MAKES_AN_ENVIRONMENT.search(line):
            return
        if _installs_the_copy(line, words, program):
            raise BadValue(
                f"`{line.replace(UNKNOWN, '...')}` would point your environment at this job's copy of the project, so "
                "you and your other jobs would import that copy from then on. "
                "Run it once by hand, and remove it from the job."
            )


def _installs_the_copy(line: str, words: list[str], program: Program) -> bool:
    if words[:2] == ["uv", "sync"]:
        return os.path.isdir(program.root / ".venv") and not re.search("--no-install-(project|workspace)", line)
    if _INSTALLS_ELSEWHERE.search(line):
        return False
    if not _PIP_INSTALL.search(line):
        return "setup.py develop" in line
    values = _EDITABLE.findall("\n".join([line, *_requirement_files(words, program)]))
    return any(_is_in_the_copy(value.partition("[")[0], program) for value in values)


def _requirement_files(words: list[str], program: Program) -> Iterator[str]:
    for before, word in pairwise(words):
        if before in ("-r", "--requirement"):
            with suppress(OSError):
                text = (program.root / program.folder / word).read_text("utf-8-sig", errors="replace")
                yield re.sub(r"#.*", "", text)


def _is_in_the_copy(value: str, program: Program) -> bool:
    if value.startswith(UNKNOWN):  # as in $PWD/lib
        return os.path.isdir(program.root / program.folder / value.lstrip(f"{UNKNOWN}/"))
    return not os.path.isabs(value) and not re.match(r"\w+\+|\w+://", value)
