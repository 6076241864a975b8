"""What hpckit can do, free of any command line. Nothing here prints: slow work reports through a `Progress`."""

from typing import Protocol


class Progress(Protocol):
    def step(self, label: str, text: str) -> None:
        """Something has been done."""

    def warn(self, text: str) -> None: ...
