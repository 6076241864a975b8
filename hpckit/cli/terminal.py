"""The terminal: progress on stderr, raw output, and handing it to another program."""

import json
import os
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any, TextIO

import click

from hpckit import caller

_QUIET_SECONDS = 15  # between status lines, where they cannot replace each other


class Terminal:
    """A `Progress` that says each thing once, however often it is polled for."""

    def __init__(self, agrees: bool = False) -> None:
        self.agrees = agrees
        self._said: set[str] = set()
        self._has_status, self._last_status = False, float("-inf")

    def step(self, label: str, text: str) -> None:
        line = f"{label:<6} {text}"
        if line not in self._said:
            self._said.add(line)
            self.clear()
            click.echo(line, err=True)
            self._last_status = float("-inf")

    def warn(self, text: str) -> None:
        self.step(click.style("note  ", fg="yellow"), text.replace("\n", "\n       "))

    def status(self, text: str) -> None:
        line = "".join(character for character in f"...    {text}" if character.isprintable())
        if sys.stderr.isatty():
            width = columns(sys.stderr)
            if not self._has_status:  # so that an error does not land on the same line
                click.get_current_context().call_on_close(self.clear)
            click.echo(f"\r{line[: width - 1]}\x1b[K", nl=False, err=True)
            self._has_status = True
        elif time.monotonic() - self._last_status > _QUIET_SECONDS:
            click.echo(line[:160], err=True)
            self._last_status = time.monotonic()

    def clear(self) -> None:
        if self._has_status:
            click.echo("\r\x1b[K", nl=False, err=True)
            self._has_status = False

    def output(self, line: str) -> None:
        self.clear()
        click.echo(f"     | {line}", err=True)

    def relay(self, block: bytes, err: bool) -> None:
        self.clear()
        write_bytes(block, err)

    def confirm(self, question: str) -> bool:
        self.clear()
        if caller.current and not self.agrees:
            return bool(caller.current.ask("question", question))
        return self.agrees or (sys.stdin.isatty() and click.confirm(question, err=True))


class Warnings(Terminal):
    """A `Progress` that keeps the warnings for later."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []

    def step(self, label: str, text: str) -> None:
        """Steps are of interest only as they happen."""

    def warn(self, text: str) -> None:
        if text not in self.lines:
            self.lines.append(text)


def columns(stream: TextIO) -> int:
    if caller.current:
        return caller.current.columns
    return (stream.isatty() and os.get_terminal_size(stream.fileno()).columns) or 80


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2))


def write_bytes(block: bytes, err: bool = False) -> None:
    stream = (sys.stderr if err else sys.stdout).buffer
    stream.write(block)
    stream.flush()


def hand_over(argv: Sequence[str], variables: Mapping[str, str]) -> None:
    """End with another program on the user's terminal, wherever that is."""
    if caller.current:
        caller.current.tell("shell", [argv, os.getcwd()])
    else:
        os.execvpe(argv[0], list(argv), variables)


def printable(text: str) -> str:
    """For text that a program or another machine has chosen."""
    return "".join(character if character.isprintable() else "?" for character in text)
