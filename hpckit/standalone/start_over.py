"""Finds out whether an attempt has begun at the first step again, and would overwrite what earlier ones have saved.

Jobs import this file as _hpckit_start_over, in a Python that may be 3.6 and has no hpckit.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hpckit.standalone.progress import Counter, LogProgress


def has_started_over(earlier: "LogProgress", attempt: "LogProgress") -> "bool | None":
    """Returns whether an attempt counts from where the first one began. Returns None while that is not known."""
    if attempt.resume_lines - earlier.resume_lines:  # The first attempt may have loaded weights too.
        return False
    kind = earlier.training
    if kind is None:
        return False
    then, now = earlier.counters[kind], attempt.counters.get(kind)
    if not now or _start_of(now) is None:
        return None
    return _has_got_far(then) and not _starts_later(now, then) and not (then.is_bar and then.is_complete)


def _start_of(counter: "Counter") -> "list[int] | None":
    """A bar first shows 0, even if the program has resumed. So its start is known only once it has moved."""
    if counter.is_bar and not any(counter.first):
        return counter.second
    return counter.first


def _starts_later(counter: "Counter", earlier: "Counter") -> bool:
    start, first_start = _start_of(counter) or [], _start_of(earlier) or []
    if not counter.is_bar or start[:-1] != first_start[:-1]:
        return start > first_start
    return start[-1] > 2 * max(first_start[-1], 1)  # A bar is drawn by the clock, so its first count varies.


def _has_got_far(counter: "Counter") -> bool:
    """Before that, a program that resumes looks the same as one that does not."""
    start = _start_of(counter) or [0]
    if counter.is_bar:
        return counter.furthest > [*start[:-1], 4 * start[-1]]
    return counter.furthest > (counter.second or start)
