"""Reads a job's log for signs of progress: which lines show that the program has moved on, and how far it has come.

Jobs import this file as _hpckit_progress, in a Python that may be 3.6 and has no hpckit. It needs far less than the
reader of metrics does, because it looks only at counters, and never at the values that belong to them.
"""

import re

PROGRESS_NAME = "hpckit-progress"  # the monitor's notes on a run, as JSON
_MOST_KINDS = 2000  # of lines that are remembered
_LONGEST_LINE = 1000
_ESCAPE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08]")
_RANK = re.compile(r"(?: *([0-9]+): )?(?:\[(?:rank|default)([0-9]+)\]: ?)*")
_TIME_LIMIT = re.compile(r"\*\*\* (JOB|STEP) .{0,200} DUE TO TIME LIMIT|hpckit: the time limit is reached")
_NOT_THE_PROGRAMS = re.compile(r"hpckit: |slurmstepd|srun: |\[[^]]*\] error: \*\*\*")
_COUNTER = re.compile(
    r"(?<![a-z/_-])((?:global_|train[_/]|total_|num_|env_)?(?:(?:time)?steps?|iter(?:ation)?|itr?|updates?|frames?|ep"
    r"|epoch|batch(?:_idx?)?|episode|round|generation))[\s:=|\[(#\"']{1,9}([0-9][0-9,]*)(?![0-9,]*\.[0-9]|\w)"
    r"(?: ?(?:/|of) ?([0-9]+))?"
    r"|(?<![0-9/.:])([0-9]+)/([0-9]+)(?= \[| [\u2500-\u259f])|\[ *([0-9]+)/ *([0-9]+)\]"
)
_NUMBER = re.compile(r"[-+]?[0-9][0-9.,]*(?:e[-+]?[0-9]+)?")
_BAR = re.compile(r"[ \t#=>.|\u2500-\u259f-]+")
_TIME = re.compile(
    r"[0-9]+[-/][0-9]+[-/][0-9]+|[0-9]+:[0-9]+(?::[0-9.,]+)?|\b1[0-9]{9}(?:\.[0-9]+)?"
    r"|[0-9.]+ ?(?:m?s|secs?|seconds?|m|mins?|minutes?|h|hours?)\b"
)
_RESULT = re.compile(r"loss|acc|reward|return|ppl|perplexity")
_HEARTBEAT = re.compile(
    r"heart.?beat|alive|\bwait(ing|ed)\b|\bretry|\bstill\b|\bping\b|watchdog|uptime|telemetry"
    r"|\b(gpu|cpu)\S*.{0,20}(util|%|temp|power)|\butil"
)
_SAVED = re.compile(r"\bsav(ed|ing)\b.*(checkpoint|ckpt|model|state)|(checkpoint|ckpt).*\b(saved|written)")
_RESUMED = re.compile(r"(resum|restor|load)(ed|ing)\b.*(checkpoint|ckpt|\.pth?\b|(step|iter\w*|epoch)\W+[1-9])")
_NOT_RESUMED = re.compile(r"\bno\b|\bnot\b|scratch|\bnone\b|\bfalse\b|shards|pretrained")


class Counter:
    """The counts on one kind of line, such as the epoch and the step of `epoch 2 step 30 loss 0.5`."""

    def __init__(self, position: "list[int]", is_bar: bool) -> None:
        self.first = self.last = self.furthest = position
        self.second: list[int] | None = None  # A bar first shows 0, even if the program has resumed.
        self.totals: list[int | None] = []
        self.is_bar = is_bar
        self.has_results = False  # such as a loss
        self.has_gone_back = False
        self.changes = 0

    def move_to(self, position: "list[int]") -> None:
        if position == self.last:
            return
        self.has_gone_back = self.has_gone_back or position < self.last
        self.second = self.second or position
        self.last, self.furthest = position, max(self.furthest, position)
        self.changes += 1

    @property
    def is_complete(self) -> bool:
        """A program that counts from 0 ends one short of its total."""
        if len(self.totals) != len(self.last):
            return False
        slack = [int(first == 0 and not self.is_bar) for first in self.first]
        return all(total and count + short >= total for count, total, short in zip(self.last, self.totals, slack))  # noqa: B905


class _Repeated:
    """A kind of line that has no counter."""

    def __init__(self, text: str, now: float, steps: int) -> None:
        self.text, self.first_time, self.last_time, self.steps = text, now, now, steps
        self.count, self.longest_pause, self.has_come_between_steps = 1, 0.0, False

    def shows_progress(self, text: str, now: float, steps: int, precision: float) -> bool:
        """A heartbeat comes at its own even pace, also while steps are made. An evaluation's lines come in bursts."""
        self.count += 1
        self.longest_pause = max(self.longest_pause, now - self.last_time)
        self.has_come_between_steps = self.has_come_between_steps or steps != self.steps
        is_even = self.longest_pause <= precision + 2 * (now - self.first_time) / (self.count - 1)
        is_the_same, self.text, self.last_time, self.steps = text == self.text, text, now, steps
        return not is_the_same and not (is_even and self.has_come_between_steps)


class LogProgress:
    """What a part of a log shows. Give it the lines in order."""

    def __init__(self) -> None:
        self.counters: dict[str, Counter] = {}
        self.steps = 0  # how often a counter has changed
        self.last_line = ""  # that showed progress
        self.has_saved = self.has_resumed = False
        self.precision = 1.0  # seconds by which the time of a line may be off
        self._by_rank: dict[tuple[str, str], list[int]] = {}
        self._repeated: dict[str, _Repeated] = {}
        self._rest = ""

    def read(self, text: str, now: float) -> bool:
        """Returns whether this further text shows progress."""
        *lines, self._rest = re.split(r"[\r\n]", self._rest + text)
        self._rest = self._rest[-_LONGEST_LINE:]
        # The last line may be cut in a number. But a bar stays unfinished, and so does a growing row of dots.
        if text and (self._rest.rstrip().endswith("]") or not re.search("[0-9]", self._rest)):
            lines.append(self._rest)
        return any([self._read_line(line[:_LONGEST_LINE], now) for line in lines if line.strip()])  # noqa: C419

    def skip(self) -> None:
        """Call this if the next text does not continue the last."""
        self._rest = ""

    @property
    def main(self) -> "tuple[str, Counter] | None":
        """The counter of the training, with its kind of line."""
        moving = [item for item in self.counters.items() if item[1].changes]
        return max(moving, key=lambda item: (item[1].has_results, item[1].changes)) if moving else None

    @property
    def is_complete(self) -> bool:
        """Whether each counter has reached its total. One that has no total leaves that open."""
        moving = [counter for counter in self.counters.values() if counter.changes]
        return bool(moving) and all(counter.is_complete for counter in moving)

    def _read_line(self, line: str, now: float) -> bool:
        line = _ESCAPE.sub("", line)
        label = _RANK.match(line)
        assert label
        text = line[label.end() :].strip()
        lower = text.lower()
        has_results = bool(_RESULT.search(lower))
        if not text or _NOT_THE_PROGRAMS.match(text) or (not has_results and _HEARTBEAT.search(lower)):
            return False
        self.has_saved = self.has_saved or bool(_SAVED.search(lower))
        self.has_resumed = self.has_resumed or bool(_RESUMED.search(lower) and not _NOT_RESUMED.search(lower))
        counts = list(_COUNTER.finditer(lower))
        if counts:
            is_progress = self._read_counts(lower, counts, label[0], has_results)
        else:
            is_progress = self._read_text(label[0] + lower, now)
        if is_progress:
            self.last_line = text
        return is_progress

    def _read_counts(self, text: str, counts: "list[re.Match[str]]", rank: str, has_results: bool) -> bool:
        position = [int((count[2] or count[4] or count[6]).replace(",", "")) for count in counts]
        totals = [int(count[3] or count[5] or count[7] or 0) or None for count in counts]
        is_bar = bool(counts[-1][4])
        start = _BAR.sub(" ", _NUMBER.sub("0", _TIME.sub("", text[: counts[0].start()])))
        kind = " ".join([start[-40:], *(count[1] or "" for count in counts), str(totals[-1]) if is_bar else ""])
        if self._by_rank.get((rank, kind)) == position:
            return False
        if len(self._by_rank) < 10 * _MOST_KINDS or (rank, kind) in self._by_rank:
            self._by_rank[rank, kind] = position
        if kind not in self.counters and len(self.counters) < _MOST_KINDS:
            self.counters[kind] = Counter(position, is_bar)
        counter = self.counters.get(kind)
        if counter and (not rank or not re.search("[1-9]", rank) or position > counter.furthest):  # Ranks lag.
            self.steps += position != counter.last
            counter.move_to(position)
            counter.totals, counter.has_results = totals, counter.has_results or has_results
        return True

    def _read_text(self, text: str, now: float) -> bool:
        timeless = _TIME.sub("", text)
        kind = _NUMBER.sub("0", timeless)
        if kind not in self._repeated:
            if len(self._repeated) >= _MOST_KINDS:
                self._repeated.clear()
            self._repeated[kind] = _Repeated(timeless, now, self.steps)
            return True
        # In a program that shows no steps, any output may be a step.
        return self._repeated[kind].shows_progress(timeless, now, self.steps, self.precision) or not self.steps


def before_time_limit(text: str) -> str:
    """Returns the lines that were written before the scheduler's TERM. The later ones only answer that."""
    found = _TIME_LIMIT.search(text)
    return text[: text.rfind("\n", 0, found.start()) + 1] if found else text


def has_started_over(earlier: LogProgress, attempt: LogProgress) -> "bool | None":
    """Returns whether an attempt counts from where the first one began. Returns None while that is not known."""
    if attempt.has_resumed:
        return False
    answer = None
    for kind, now in attempt.counters.items():
        then = earlier.counters.get(kind)
        if not (then and then.second) or (then.is_bar and then.is_complete):  # Such a bar counts something else.
            continue
        if now.is_bar and now.first[-1] == 0 and now.first[:-1] <= then.first[:-1] and not now.second:
            continue
        start = now.second if now.is_bar and now.second and now.first[-1] == 0 else now.first
        first_start = then.second if now.is_bar and then.first[-1] == 0 else then.first
        if start > first_start and (not now.is_bar or start[:-1] > first_start[:-1] or start[-1] > 2 * first_start[-1]):
            return False
        # A count that begins again in each epoch or fold says nothing, and neither does one that has not got far.
        is_far = then.furthest > (then.second if not now.is_bar else [*first_start[:-1], 4 * first_start[-1]])
        if is_far and not then.has_gone_back and (then.has_results or then.is_bar or then is (earlier.main or "  ")[1]):
            answer = True
    return answer
