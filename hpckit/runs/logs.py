"""Reading a log that may be huge, binary or still growing."""

import codecs
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from hpckit.util.patterns import lazy_pattern

SEARCHED_BYTES = 512 * 1024  # at the end of a log, for the cause of a failure
_BLOCK, _LONGEST_HELD = 64 * 1024, 1024**2
_NEW_ATTEMPT = lazy_pattern(r"(?s).*hpckit: (?:attempt [0-9]+ of at most [0-9]+|resumed), on \S*\n")


class LogReader:
    """Returns each byte once. It opens the file again for every read, which makes NFS show new data.

    With `last_lines`, the first read returns those lines as a terminal shows them, so a progress bar appears only in
    its last state.
    """

    def __init__(self, path: Path, last_lines: int | None = None, offset: int = 0) -> None:
        self.path = path
        self.offset = offset if last_lines is None else _start_of_last_lines(path, last_lines)
        self._last_lines, self._to_cursor = last_lines, b""

    @property
    def given(self) -> int:
        """The offset at which another reader would continue."""
        return self.offset

    def new_bytes(self) -> Iterator[bytes]:
        if self._last_lines is None:
            for block in self._blocks():
                block, self._to_cursor = self._to_cursor + block, b""
                yield block
        else:
            lines, self._last_lines, screen = self._last_lines, None, _Screen()
            yield from self._last(screen.show(self._blocks()), lines)
            self._to_cursor = screen.to_cursor()

    def _last(self, blocks: Iterator[bytes], lines: int) -> Iterator[bytes]:
        """The offset already points at the first of these lines."""
        return blocks

    def _blocks(self) -> Iterator[bytes]:
        try:
            with open(self.path, "rb") as file:
                size = file.seek(0, os.SEEK_END)
                self.offset = file.seek(self.offset if self.offset <= size else 0)
                while self.offset < size and (block := file.read(_BLOCK)):
                    self.offset += len(block)
                    yield block
        except FileNotFoundError:
            return


class RankReader(LogReader):
    """Returns only the lines that carry one rank's label, with the label removed."""

    def __init__(self, path: Path, rank: int, last_lines: int | None = None) -> None:
        super().__init__(path)
        self._label = b"[rank%d]:" % rank
        self._line = re.compile(rb"(?m)^%s(.*\n)" % re.escape(self._label))
        self._last_lines, self._unfinished = last_lines, b""

    @property
    def given(self) -> int:
        return self.offset - len(self._unfinished)

    def _last(self, blocks: Iterator[bytes], lines: int) -> Iterator[bytes]:
        last: deque[bytes] = deque(maxlen=lines)
        for block in blocks:
            last.extend(block.splitlines(keepends=True))
        yield b"".join(last)

    def _blocks(self) -> Iterator[bytes]:
        for block in super()._blocks():
            whole, end, rest = block.rpartition(b"\n")
            own = self._line.findall(self._unfinished + whole + end) if end else []
            self._unfinished = rest if end else self._unfinished + rest
            yield b"".join(own)
            if len(self._unfinished) > _LONGEST_HELD:  # a log may have no line ends
                is_own = self._unfinished.startswith(self._label)
                yield self._unfinished.removeprefix(self._label) if is_own else b""
                self._unfinished = self._label if is_own else b"-"


class _Screen:
    """Applies carriage returns as a terminal does: what follows one is written over the start of the line."""

    def __init__(self) -> None:
        self._below = ""  # what the line showed at the last carriage return
        self._written = ""  # since then

    def show(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
        for text in codecs.iterdecode(blocks, "utf-8", "surrogateescape"):
            if shown := self._write(text):
                yield _encoded(shown)
        if line := self._line():
            yield _encoded(line)

    def to_cursor(self) -> bytes:
        """Return the bytes that move the cursor from the end of the last line to where the log left it."""
        return b"" if self._line() == self._written else _encoded(f"\r{self._written}")

    def _write(self, text: str) -> str:
        """Return the lines that the text has finished."""
        shown = []
        for index, part in enumerate(text.split("\r")):
            if index:
                self._below, self._written = self._line(), ""
            first, line_end, rest = part.partition("\n")
            self._written += first
            if line_end:
                whole, last_end, unfinished = rest.rpartition("\n")
                shown += [self._line(), line_end, whole, last_end]
                self._below, self._written = "", unfinished
        if len(self._written) > _LONGEST_HELD:  # a log may have no line ends
            shown.append(self._written)
            self._below = self._written = ""
        return "".join(shown)

    def _line(self) -> str:
        # With escapes or backspaces, a character's place in the text is not its column. Such bars redraw whole lines.
        both = self._below + self._written
        if self._written and ("\x1b" in both or "\b" in both):
            return self._written
        return self._written + self._below[len(self._written) :]


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def last_text(path: Path, size: int = _BLOCK, end: int | None = None) -> str:
    """Return the end of what the last attempt wrote to a log, for searching."""
    try:
        with open(path, "rb") as file:
            end = end or file.seek(0, os.SEEK_END)
            text = file.read(end - file.seek(max(0, end - size))).decode(errors="replace")
    except OSError:
        return ""
    return text[earlier.end() :] if (earlier := _NEW_ATTEMPT.match(text)) else text


def _start_of_last_lines(path: Path, lines: int) -> int:
    try:
        with open(path, "rb") as file:
            size = file.seek(0, os.SEEK_END)
            if lines == 0:
                return size
            end = size - 1  # a line end in the last byte starts no new line
            while end > 0:
                start = file.seek(max(0, end - _BLOCK))
                block = file.read(end - start)
                if (count := block.count(b"\n")) >= lines:
                    return start + len(block.rsplit(b"\n", lines)[0]) + 1
                lines, end = lines - count, start
    except FileNotFoundError:
        pass
    return 0
