"""Reading a log that may be huge, binary or still growing."""

import os
from collections.abc import Iterator
from pathlib import Path

_BLOCK = 64 * 1024


class LogReader:
    """Gives each byte once. It reopens the file for every read, which is what makes NFS show new data."""

    def __init__(self, path: Path, last_lines: int | None = None) -> None:
        self.path = path
        self.offset = 0 if last_lines is None else _start_of_last_lines(path, last_lines)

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


def last_text(path: Path, size: int = _BLOCK) -> str:
    """The end of a log, for searching."""
    try:
        with open(path, "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - size))
            return file.read().decode(errors="replace")
    except OSError:
        return ""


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
