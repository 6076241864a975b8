"""Which notices of a run have been sent, as lines of `EPOCH NOTICE sent|failed RECIPIENT`.

A recipient is a number, because a URL is a secret. `EPOCH - begin` starts the lines of a new notifier, and
`EPOCH - over` follows the last notice. The notifier also touches the file, to show that it is alive.
"""

from contextlib import suppress

from hpckit.runs import events
from hpckit.runs.run import NOTICES_NAME, Run

RECIPIENTS_VARIABLE = "HPCKIT_RUN_RECIPIENTS"  # as JSON, each with the events that it wants
SECRETS_VARIABLE = "HPCKIT_RUN_MASKED"  # as a JSON list, or null if the values are not known
MOST_TRIES = 10


class Notices:
    def __init__(self, run: Run) -> None:
        self.file = run.dir / NOTICES_NAME
        self.heartbeat: float | None = None
        self._lines: list[list[str]] = []
        with suppress(OSError):
            self._lines = [line.split()[1:] for line in self.file.read_text(errors="replace").splitlines()]
            self.heartbeat = self.file.stat().st_mtime

    @property
    def are_over(self) -> bool:
        return self._lines[-1:] == [["-", "over"]]

    @property
    def undelivered(self) -> list[str]:
        """The notices that some recipient has not got, although that was tried."""
        failed = (line for line in self._lines if line[1:2] == ["failed"])
        return list({line[0]: None for line in failed if [line[0], "sent", *line[2:]] not in self._lines})

    def is_due(self, notice: str, recipient: int) -> bool:
        tries = self._lines.count([notice, "failed", str(recipient)])
        return [notice, "sent", str(recipient)] not in self._lines and tries < MOST_TRIES

    def note(self, notice: str, recipient: int, is_sent: bool) -> None:
        self._add(notice, "sent" if is_sent else "failed", str(recipient))

    def begin(self) -> None:
        self._add("-", "begin")

    def end(self) -> None:
        self._add("-", "over")

    def _add(self, *words: str) -> None:
        self._lines.append(list(words))
        events.note(self.file, *words)
