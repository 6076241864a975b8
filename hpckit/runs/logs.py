"""Reading a log that may be huge, binary or still growing."""

import os
import re
from collections import deque
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from hpckit.patterns import lazy_pattern

_BLOCK, _LONGEST_HELD = 64 * 1024, 1024**2
_NEW_ATTEMPT = lazy_pattern(r"(?s).*hpckit: (?:attempt [0-9]+ of at most [0-9]+|resumed), on \S*\n")


class LogReader:
    """Gives each byte once. It reopens the file for every read, which is what makes NFS show new data."""

    def __init__(self, path: Path, last_lines: int | None = None, offset: int = 0) -> None:
        self.path = path
        self.offset = offset if last_lines is None else _start_of_last_lines(path, last_lines)

    def new_bytes(self) -> Iterator[bytes]:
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
    """Gives only the lines that carry one rank's label, without it."""

    def __init__(self, path: Path, rank: int, last_lines: int | None = None) -> None:
        super().__init__(path)
        self._label = b"[rank%d]:" % rank
        self._line = re.compile(rb"(?m)^%s(.*\n)" % re.escape(self._label))
        self._last_lines, self._unfinished = last_lines, b""

    def new_bytes(self) -> Iterator[bytes]:
        if self._last_lines is None:
            yield from map(b"".join, self._new_lines())
        else:
            last, self._last_lines = self._last_lines, None
            yield b"".join(deque(chain.from_iterable(self._new_lines()), maxlen=last))

    def _new_lines(self) -> Iterator[list[bytes]]:
        for block in super().new_bytes():
            whole, end, rest = block.rpartition(b"\n")
            if end:
                yield self._line.findall(self._unfinished + whole + end)
            self._unfinished = rest if end else self._unfinished + rest
            if len(self._unfinished) > _LONGEST_HELD:  # a log may have no line ends
                is_own = self._unfinished.startswith(self._label)
                yield [self._unfinished.removeprefix(self._label)] if is_own else []
                self._unfinished = self._label if is_own else b"-"


def last_text(path: Path, size: int = _BLOCK) -> str:
    """The end of what the last attempt wrote to a log, for searching."""
    try:
        with open(path, "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - size))
            text = file.read().decode(errors="replace")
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
