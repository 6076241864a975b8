"""Guesses about a path, from what the project's code says of it."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from hpckit.patterns import lazy_pattern

SOURCE_SUFFIXES = (".py", ".sh", ".yaml", ".yml")
# A file that only its name marks as an output is not worth copying beyond this size.
_LARGEST_GUESSED_OUTPUT = 2 * 1024**3
_OUTPUT_NAME = lazy_pattern(
    r"(^|[/_.-])(out(put)?s?|results?|logs?|ckpts?|checkpoints?|last|latest|best|final|epoch|step)([/_.0-9-]|$)"
    r"|(^|/)model\.(pt|pth)$"
)
_WRITING = lazy_pattern(r"""save|dump|write|to_\w+\(|\bout|\btee\b|\bof=|>|['"][wa]b?['"]""", re.IGNORECASE)


def source_text(root: Path, paths: Iterable[str]) -> str:
    texts = []
    for path in paths:
        if path.endswith(SOURCE_SUFFIXES):
            with suppress(OSError):
                texts.append((root / path).read_text(errors="replace"))
    return "\n".join(texts)


def is_imported(name: str, text: str) -> bool:
    return re.search(rf"(?m)^\s*(from|import)\s+[\w.]*\b{re.escape(name)}\b", text) is not None


def may_be_written(path: str, size: int, text: str) -> bool:
    if size <= _LARGEST_GUESSED_OUTPUT and _OUTPUT_NAME.search(path.lower()):
        return True
    name = os.path.basename(path)
    return any(_WRITING.search(line.replace(name, "")) for line in text.split("\n") if name in line)
