"""Reads a job's log for signs of progress: which lines show that the program has moved on, and how far it has come.

Jobs import this file as _hpckit_progress, in a Python that may be 3.6 and has no hpckit. It needs far less than the
reader of metrics does, because it looks only at counters, and never at the values that belong to them.
"""

import re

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
    r"|(?<![0-9/.:])([0-9]+)/([0-9]+)(?= \[| [\u2500-\u259f])"
    r"|(?<![0-9/.:])([0-9]+)/ *([0-9]+)(?=\]| \([0-9]+%| (?:batches|steps|iter))"
)
_NUMBER = re.compile(r"[-+]?[0-9][0-9.,]*(?:e[-+]?[0-9]+)?")
_BAR = re.compile(r"[ \t#=>.|\u2500-\u259f-]+")
_TIME = re.compile(
    r"(?<![0-9])(?:[0-9]{1,4}[-/][0-9]{1,2}[-/][0-9]{1,4}|[0-9]{1,4}:[0-9]{1,2}(?::[0-9.,]+)?|1[0-9]{9}(?:\.[0-9]+)?)"
    r"|(?<![0-9.])[0-9.]+ ?(?:m?s|secs?|seconds?|m|mins?|minutes?|h|hours?)\b"
)
_PART_OF_AN_EPOCH = re.compile(r"""(["']epoch["']: ?["']?)([0-9]{1,6}(?:\.[0-9]+)?)""")  # as Transformers logs it
_RESULT = re.compile(r"(?:loss|acc|reward|return|ppl|perplexity|nll|mse|bpb)\w{0,20}\W{0,5}([0-9.e-]*)")
_OTHER_WORK = re.compile(
    r"(?<![a-z])(eval|val\b|valid|test|sanity|warm.?up|calib|tokeniz|(down)?loading|map\b|prepar|index|cach|writing|sav)"
)
_HEARTBEAT = re.compile(
    r"heart.?beat|keep.?alive|\bwait(ing|ed)\b|\bretry|\bping\b|\bpoll|watchdog|uptime|telemetry|sysmon|monitor"
)
_STATUS_REPORT = re.compile(
    r"alive|\bstill\b|\b(gpu|cpu).{0,30}(%|temp|power)|util(i[sz]ation)?\b|\b(rss|mem|memory)\b"
)
_NEW_ATTEMPT = re.compile(r"hpckit: (resumed|attempt)")
_SAVED = re.compile(r"\bsav(ed|ing)\b.{0,200}(checkpoint|ckpt|model|state)|(checkpoint|ckpt).{0,200}\b(saved|written)")
_RESUMED = re.compile(r"(resum|restor|load)(e|ed|ing)\b.{0,200}(checkpoint|ckpt|\.pth?\b|(step|iter\w*|epoch)\W+[1-9])")
_NOT_RESUMED = re.compile(r"\bno\b|\bnot\b|scratch|\bnone\b|\bfalse\b|shards|pretrained")


class Counter:
    """The counts on one kind of line, such as the epoch and the step of `epoch 2 step 30 loss 0.5`."""

    def __init__(self, position: "list[int]", is_bar: bool, steps: int) -> None:
        self.began = self.ended = steps  # the changes of all counters, before this one appeared and when it last moved
        self.first = self.last = self.furthest = position
        self.second: list[int] | None = None  # A bar first shows 0, even if the program has resumed.
        self.totals: list[int | None] = []
        self.is_bar = is_bar
        self.has_results = False  # such as a loss
        self.has_gone_back = False  # The outermost count has, within one attempt.
        self.is_in_a_new_attempt = False
        self.changes = 0

    def move_to(self, position: "list[int]") -> None:
        if position == self.last or (self.is_in_a_new_attempt and self.is_bar and not any(position)):
            return
        if position[0] < self.last[0] and not self.is_in_a_new_attempt:
            self.has_gone_back = True
        self.is_in_a_new_attempt = False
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
        self.has_saved = False
        self.resume_lines: set[str] = set()  # such as `loading ckpt.pt`, before the first step
        self.precision = 1.0  # seconds by which the time of a line may be off
        self._by_rank: dict[tuple[str, str], tuple[list[int], str]] = {}  # the last position and text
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
    def training(self) -> "str | None":
        """The kind of line that counts the training, if the log shows which one that is."""
        moving = {kind: own for kind, own in self.counters.items() if own.changes and not _OTHER_WORK.search(kind)}
        # A count that begins again in each epoch or fold does not show how far the training is.
        steady = [kind for kind, own in moving.items() if not own.has_gone_back]
        last = [kind for kind in steady if not any(_has_replaced(other, moving[kind]) for other in moving.values())]
        return max(last, key=lambda kind: (moving[kind].has_results, moving[kind].changes), default=None)

    @property
    def is_complete(self) -> bool:
        kind = self.training
        return kind is not None and self.counters[kind].is_complete

    def _read_line(self, line: str, now: float) -> bool:
        line = _ESCAPE.sub("", line)
        label = _RANK.match(line)
        assert label
        text = line[label.end() :].strip()
        lower = _PART_OF_AN_EPOCH.sub(lambda found: f"{found[1]}{round(float(found[2]) * 10_000)}", text.lower())
        if _NEW_ATTEMPT.match(text) and self.steps:
            self._begin_attempt()
        if not text or _NOT_THE_PROGRAMS.match(text):
            return False
        has_results, counts = bool(_RESULT.search(lower)), list(_COUNTER.finditer(lower))
        if not has_results and _is_heartbeat(lower, counts):
            return False
        if self.steps and _SAVED.search(lower):  # Before the first step, such a line only tells of a setting.
            self.has_saved = True
        if not self.steps and _RESUMED.search(lower) and not _NOT_RESUMED.search(lower):
            self.resume_lines.add(_TIME.sub("", lower))
        if counts:
            is_progress = self._read_counts(lower, counts, label[0], has_results)
        else:
            is_progress = self._read_text(label[0] + lower, now, has_results)
        if is_progress:
            self.last_line = text
        return is_progress

    def _begin_attempt(self) -> None:
        self._by_rank.clear()
        for counter in self.counters.values():
            counter.is_in_a_new_attempt = True

    def _read_counts(self, text: str, counts: "list[re.Match[str]]", rank: str, has_results: bool) -> bool:
        position = [int((count[2] or count[4] or count[6]).replace(",", "")) for count in counts]
        totals = [int(count[3] or count[5] or count[7] or 0) or None for count in counts]
        is_bar = bool(counts[-1][4])
        start = _BAR.sub(" ", _NUMBER.sub("0", _TIME.sub("", text[: counts[0].start()])))
        kind = " ".join([start[-40:], *(count[1] or "" for count in counts), str(totals[-1]) if is_bar else ""])
        before = self._by_rank.get((rank, kind))
        if len(self._by_rank) < 10 * _MOST_KINDS or before:
            self._by_rank[rank, kind] = position, text
        if before and before[0] == position:
            return not is_bar and _has_new_values(before[1], text)
        if kind not in self.counters and len(self.counters) < _MOST_KINDS:
            self.counters[kind] = Counter(position, is_bar, self.steps)
        counter = self.counters.get(kind)
        if counter and (not rank or not re.search("[1-9]", rank) or position > counter.furthest):  # Ranks lag.
            self.steps += position != counter.last
            counter.move_to(position)
            counter.ended = self.steps
            counter.totals, counter.has_results = totals, counter.has_results or has_results
        return True

    def _read_text(self, text: str, now: float, has_results: bool) -> bool:
        timeless = _TIME.sub("", text)
        kind = _NUMBER.sub("0", timeless)
        if kind not in self._repeated:
            if len(self._repeated) >= _MOST_KINDS:
                self._repeated.clear()
            self._repeated[kind] = _Repeated(timeless, now, self.steps)
            return True
        if has_results and _has_new_values(self._repeated[kind].text, timeless):
            self._repeated[kind].text = timeless
            return True
        # In a program that shows no steps, any output may be a step.
        return self._repeated[kind].shows_progress(timeless, now, self.steps, self.precision) or not self.steps


def _has_replaced(later: Counter, counter: Counter) -> bool:
    """Returns whether `counter` has only counted a preparation for the work that `later` counts."""
    return later.began >= counter.ended and (later.has_results or later.changes >= counter.changes)


def _has_new_values(before: str, text: str) -> bool:
    """A program may print many lines for one epoch. A report of its memory may repeat its last step and loss."""
    if _STATUS_REPORT.search(text):
        return _RESULT.findall(before) != _RESULT.findall(text)
    return _TIME.sub("", before) != _TIME.sub("", text)


def _is_heartbeat(text: str, counts: "list[re.Match[str]]") -> bool:
    """The line of a step may report the use of GPUs too. A heartbeat that counts itself says so before its count."""
    if counts:
        return bool(_HEARTBEAT.search(text[: counts[0].start()]))
    return bool(_HEARTBEAT.search(text) or _STATUS_REPORT.search(text))


def shows_training(line: str) -> bool:
    """Returns whether the line has a count of steps, or a result such as a loss."""
    return bool(_COUNTER.search(line.lower()) or _RESULT.search(line.lower()))


def before_time_limit(text: str) -> str:
    """Returns the lines that were written before the scheduler's TERM. The later ones only answer that."""
    found = _TIME_LIMIT.search(text)
    return text[: text.rfind("\n", 0, found.start()) + 1] if found else text
