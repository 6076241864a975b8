"""How slow work reports, since only the command line prints."""

from typing import Protocol


class Progress(Protocol):
    def step(self, label: str, text: str) -> None:
        """Something has been done."""

    def warn(self, text: str) -> None: ...

    def status(self, text: str) -> None:
        """What is going on now. Each replaces the one before."""

    def output(self, line: str) -> None:
        """A line that a user's own command has printed."""

    def confirm(self, question: str) -> bool:
        """False where nobody can be asked."""
