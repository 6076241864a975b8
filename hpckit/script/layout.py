"""The parts of a script, and the order in which they are written."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hpckit.script import quoting
from hpckit.script.runtime import RUNTIME_LINE, functions_for

STRICT_MODE = "set -eo pipefail"
EXPORT_MARKER_FILES = "export HPCKIT_STOP_FILE=$HPCKIT_RUN_DIR/hpckit-stop HPCKIT_DONE_FILE=$HPCKIT_RUN_DIR/hpckit-done"
# Other functions call these only in a job that has a container.
CONTAINER_FUNCTIONS = frozenset({"hpckit_ask_host_for_ranks", "hpckit_choose_container_shell"})


@dataclass(repr=False, eq=False)
class Script:
    """A bash script that is being put together. Each part is a list of lines.

    Every value from the experiment belongs in the first five parts. They come above the runtime line, where
    `render --check` sees them.
    """

    head: list[str] = field(default_factory=list)  # comments and directives
    exports: list[str] = field(default_factory=list)  # the variables that name the run
    settings: list[str] = field(default_factory=list)  # assignments for the fixed functions to read
    activation: list[str] = field(default_factory=list)  # the body of hpckit_activate
    experiment: list[str] = field(default_factory=list)  # the body of hpckit_experiment
    start: list[str] = field(default_factory=list)  # the body of hpckit_start, which leads up to the experiment
    main: list[str] = field(default_factory=list)  # the commands that end the script
    # The fixed functions that the settings rule out.
    unreached: set[str] = field(default_factory=lambda: set(CONTAINER_FUNCTIONS))

    def export(self, **values: str | Path) -> None:
        self.exports += [f"export {name}={quoting.word(value)}" for name, value in values.items()]

    def set(self, **values: str | Path | int | Sequence[str] | None) -> None:
        """Add settings, each as a variable `hpckit_NAME`. True becomes 1. None, False and empty lists are left out."""
        for name, value in values.items():
            if isinstance(value, str | Path):
                self.settings.append(f"hpckit_{name}={quoting.word(value)}")
            elif isinstance(value, int) and value is not False:
                self.settings.append(f"hpckit_{name}={int(value)}")
            elif value:
                self.settings.append(f"hpckit_{name}={quoting.array(value)}")

    def text(self) -> str:
        """The script as a file. The user's lines are not indented, because that would break a here-document."""
        start = []
        if self.start:
            start = _function("hpckit_start", [STRICT_MODE, *self.start])
        own_code = "\n".join([*self.activation, *self.experiment, *self.start, *self.main])
        return paragraphs(
            ["#!/bin/bash", *self.head],
            self._settings(),
            self._experiment(),
            [RUNTIME_LINE],
            *([text] for text in functions_for(own_code, self.unreached)),
            start,
            self.main,
        )

    def inline_text(self) -> str:
        """The script for `bash -c`. The experiment's lines come last, outside any function, and get its arguments."""
        functions = functions_for("\n".join([*self.activation, *self.start, *self.experiment]), self.unreached)
        return paragraphs(self._settings(), functions, self.main, self.start, self.experiment)

    def _settings(self) -> list[str]:
        return [*self.exports, *quoting.fill_lines(self.settings), *_function("hpckit_activate", self.activation)]

    def _experiment(self) -> list[str]:
        if not self.experiment:
            return []
        lines = ["hpckit_experiment() {", *self.experiment, "}"]
        if any("extglob" in line for line in self.experiment):
            lines.insert(0, "shopt -s extglob # Bash reads a function whole, before the experiment can set this.")
        return lines


def paragraphs(*groups: Iterable[str]) -> str:
    """Join groups of lines, with a blank line between those that are not empty."""
    texts = ["\n".join(group) for group in groups]
    return "\n\n".join(text for text in texts if text) + "\n"


def _function(name: str, lines: Sequence[str]) -> list[str]:
    if not lines:
        return []
    if len(lines) == 1:
        return [f"{name}() {{ {lines[0]}; }}"]
    return [f"{name}() {{", *(f"  {line}" for line in lines), "}"]
