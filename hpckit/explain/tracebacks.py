"""Collects the errors that a log has, with their frames, their whole messages and their chains."""

import re
from dataclasses import dataclass, field

# `srun --label` and torch put the rank in front of each line. Ray puts the worker there.
_RANK_PREFIX = re.compile(r"(?: *([0-9]+): )?(?:\[(?:rank|default)([0-9]+)\]: ?)*(?:\(\w+ pid=[^)]*\) )?")
_HEADER = re.compile(r"(.*?)(?:Exception Group )?Traceback \(most recent call last\)(?::| ─)")
_ERROR = re.compile(r"[A-Za-z_][\w.]*(\(\w+\))?(:|$)")
_FRAME = re.compile(r"[ >│╭╰]|$")  # of Python, loguru and rich
_CHAIN = ("During handling of the above", "The above exception was")
# Other languages, and Python itself for a syntax error or a crash, have the error first or alone.
_ERROR_WITHOUT_HEADER = re.compile(
    r"(?:Syntax|Indentation|Tab)Error: |Fatal Python error: |terminate called after|ERROR: LoadError: |Error in .* :"
    r"|thread '.*' .*panicked at|panic: |Exception in thread \"main\" |error: [A-Z].*"
)
_MOST_MESSAGE_LINES = 25


@dataclass
class Error:
    line: str
    rest: list[str] = field(default_factory=list)  # the lines that follow, which may be the rest of its message
    is_direct_cause: bool = False  # of the next error of the chain, as with `raise ... from`

    @property
    def text(self) -> str:
        return "\n".join([self.line, *self.rest])


@dataclass
class Traceback:
    start: int  # `start` and `end` are line numbers in the log.
    rank: str | None
    end: int = 0
    lines: list[str] = field(default_factory=list)  # the frames and the first line of the last error
    errors: list[Error] = field(default_factory=list)  # the chain, from the first error on


class _Rank:
    """Where the lines of one rank have got to."""

    def __init__(self, traceback: Traceback) -> None:
        self.traceback = traceback
        self.margin = 0  # the width of what a logger has put in front of the header, and may put in front of each line
        self.is_in_frames = self.is_in_message = self.is_in_chain = False


def split_rank(line: str) -> tuple[str | None, str]:
    prefix = _RANK_PREFIX.match(line)
    assert prefix
    return prefix[2] or prefix[1], line[prefix.end() :]


def find_tracebacks(lines: list[str]) -> list[Traceback]:
    """Ranks write to the log at the same time, so each rank is followed separately."""
    found: list[Traceback] = []
    ranks: dict[str | None, _Rank] = {}
    for position, line in enumerate(lines):
        rank, text = split_rank(line)
        state = ranks.get(rank)
        text = re.sub(r"^ *[|+] ", "", text) if not state or state.margin == 0 else text  # in an ExceptionGroup
        if header := _HEADER.match(text):
            is_nested = text.startswith("Original Traceback") or (position and "+-+--" in lines[position - 1])
            if not (state and (state.is_in_chain or is_nested)):
                before = lines[position - 1] if position else ""
                state = ranks[rank] = _Rank(Traceback(position, rank))
                if "Exception ignored" not in before:
                    found.append(state.traceback)
            state.traceback.lines.clear()
            state.is_in_frames, state.is_in_message, state.is_in_chain = True, False, False
            state.margin = len(header[1]) if _starts_alike(header[1], lines[position + 1 : position + 2]) else 0
        elif state and state.is_in_frames:
            _read_frame(state, text[state.margin :], position)
        elif state and text[state.margin :].startswith(_CHAIN) and state.traceback.errors:
            state.is_in_chain, state.is_in_message = True, False
            state.traceback.errors[-1].is_direct_cause = "direct cause" in text
        elif _ERROR_WITHOUT_HEADER.match(text) and not (
            state and state.is_in_message and position < state.traceback.end + 4
        ):
            found.append(Traceback(position, rank, position, [text], [Error(text)]))
            state = ranks[rank] = _Rank(found[-1])
            state.is_in_message = True
        elif state and state.is_in_message:
            _read_message(state, text[state.margin :])
    return [traceback for traceback in found if traceback.errors]


def _starts_alike(margin: str, next_lines: list[str]) -> bool:
    """Whether the next line has the same margin, but for its digits."""
    shape = re.sub("[0-9]", "0", margin)
    return any(re.sub("[0-9]", "0", split_rank(line)[1]).startswith(shape) for line in next_lines) and len(margin) > 4


def _read_frame(state: _Rank, text: str, position: int) -> None:
    traceback = state.traceback
    if _FRAME.match(text):
        traceback.lines += [text] if text.strip() else []
    elif _ERROR.match(text):
        traceback.lines.append(text)
        traceback.errors.append(Error(text))
        traceback.end = position
        state.is_in_frames, state.is_in_message = False, True


def _read_message(state: _Rank, text: str) -> None:
    """Nothing marks the end of a message, so it ends with an empty line that follows some text."""
    error = state.traceback.errors[-1]
    has_text = error.rest or error.line.partition(":")[2].strip()
    if (not text.strip() and has_text) or len(error.rest) >= _MOST_MESSAGE_LINES or text.startswith("hpckit: "):
        state.is_in_message = False
    elif text.strip():
        error.rest.append(text)
