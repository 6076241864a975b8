"""Watches one attempt of a job for a hang, and for a program that starts over. The job's script runs this beside it.

`python _hpckit_monitor.py RUN_FOLDER PROCESS_GROUP LOG_OFFSET ATTEMPT [SETTING...]` ends when the experiment has, or
at USR2. Its exit code says what it has found. It runs in a Python that may be 3.6 and has no hpckit.
"""

import json
import os
import signal
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from hpckit.standalone import silence
    from hpckit.standalone.manifest import PROGRESS_NAME, STACKS_NAME
    from hpckit.standalone.progress import LogProgress, before_time_limit
    from hpckit.standalone.start_over import has_started_over
else:
    import _hpckit_silence as silence
    from _hpckit_manifest import PROGRESS_NAME, STACKS_NAME
    from _hpckit_progress import LogProgress, before_time_limit
    from _hpckit_start_over import has_started_over

HAS_HUNG, STARTED_OVER, HAS_FINISHED = 10, 11, 12  # exit codes, which runtime/monitor.sh knows too
RHYTHM_FACTOR = 5  # A silence is too long if it is this many times the run's longest so far.
SHORTEST_HANG = 300  # seconds
SILENT_START = 1800  # seconds that a program may be silent before it has shown a rhythm
_RHYTHM_EVENTS = 10
_MOST_FACTOR = 10  # A program that runs code but shows nothing has hung after this many times the usual limit.
_NOTED_SILENCE = 20  # seconds
_READ_WHOLE, _READ_AT_ONCE = 2 * 1024**2, 16 * 1024  # bytes. Past the start of a log, a flood of lines is sampled.


class Rhythm:
    """Knows how long the run may be silent."""

    def __init__(self, now: float, hang: float, longest_pause: float = 0, longest_start: float = 0) -> None:
        self.hang, self.longest_pause, self.longest_start = hang, longest_pause, longest_start
        self.began = self.last_progress = now
        self.events = 0

    def note_progress(self, now: float, is_under_way: bool) -> None:
        """The pauses before the first steps, in which a program loads and compiles, are not a part of its rhythm."""
        pause, self.last_progress = now - self.last_progress, now
        if self.events:
            self.longest_pause = max(self.longest_pause, pause)
        else:
            self.longest_start = max(self.longest_start, pause)
        self.events += is_under_way

    @property
    def is_known(self) -> bool:
        return bool(self.hang) or self.events >= _RHYTHM_EVENTS

    @property
    def limit(self) -> float:
        if self.hang:
            return self.hang
        if self.events >= _RHYTHM_EVENTS:
            return max(SHORTEST_HANG, RHYTHM_FACTOR * self.longest_pause)
        return max(SILENT_START, RHYTHM_FACTOR * max(self.longest_pause, self.longest_start))


class Monitor:
    def __init__(self, run_folder: str, group: int, offset: int, attempt: int, settings: "dict[str, str]") -> None:
        self.run_folder, self.group, self.attempt = run_folder, group, attempt
        self.may_restart, self.recovers = "restarts" in settings, "recovers" in settings
        self.start = self.offset = self.end_of_progress = offset
        self.notes = self._load_notes() if attempt > 1 else {}
        hang = float(settings.get("hang", 0))
        self.rhythm = Rhythm(time.time(), hang, self.notes.get("longest_pause", 0), self.notes.get("longest_start", 0))
        self.progress = LogProgress()
        self.earlier: LogProgress | None = None
        if attempt > 1 and "guards" in settings:
            self.earlier = self._read_earlier_attempts(float(settings["guards"]))
        self.outputs = 0  # how often the log has shown progress
        self.first_step_time: float | None = None
        self.activity: silence.Activity | None = None
        self.next_look = 0.0
        self.slept = 0.0  # This is the clock for the lines, so that a look at the ranks is no pause between them.
        self.is_stalled = self.is_silence_noted = self.must_end = self.is_at_time_limit = False
        self.saved_at = time.time()

    def watch(self) -> int:
        signal.signal(signal.SIGUSR2, lambda *_: setattr(self, "must_end", True))
        while True:
            is_last = self.must_end or not _is_alive(self.group)
            self._read_log()
            if self._has_started_over():
                self._kill("the program has started again from its first step, so it is ended before it saves.")
                return STARTED_OVER
            if is_last or self.is_at_time_limit:
                break
            if self._has_hung() and self.recovers:
                self._kill(f"the program has made no progress for {self._silence():.0f} seconds. {self.notes['ranks']}")
                self._save()
                return HAS_HUNG
            self._sleep()
        if self.may_restart or self.notes:
            self._save()
        return HAS_FINISHED if self.progress.is_complete else 0

    def _sleep(self) -> None:
        """While a resumed program starts, each moment counts. Later, the log is read less and less often."""
        age = time.time() - self.rhythm.began
        seconds = 0.1 if self.earlier and age < SILENT_START else min(1 + age / 600, 5, self.rhythm.limit / 8)
        self.slept += seconds
        self.progress.precision = max(self.progress.precision, 2 * seconds)
        deadline = time.monotonic() + seconds
        while not self.must_end and time.monotonic() < deadline and _is_alive(self.group):
            time.sleep(0.1 if self.may_restart else 0.5)

    def _silence(self) -> float:
        return time.time() - self.rhythm.last_progress

    def _read_log(self) -> None:
        now = time.time()
        with open(f"{self.run_folder}/hpckit-job.log", "rb") as log:
            size = log.seek(0, os.SEEK_END)
            most = max(_READ_AT_ONCE, self.start + _READ_WHOLE - self.offset)
            blocks = [_read_part(log, self.offset, min(most, size - self.offset))]
            if size > self.offset + most:
                blocks.append(_read_part(log, size - _READ_AT_ONCE, _READ_AT_ONCE).partition("\n")[2])
        if any(block != before_time_limit(block) for block in blocks):
            blocks, self.is_at_time_limit = [before_time_limit(blocks[0])], True
        self.offset, is_progress = size, self.progress.read(blocks[0], self.slept)
        for block in blocks[1:]:
            self.progress.skip()
            is_progress = self.progress.read(block, self.slept) or is_progress
        if not is_progress:
            return
        self.outputs, self.end_of_progress = self.outputs + 1, size
        self.rhythm.note_progress(now, bool(self.progress.steps) or self.outputs > _RHYTHM_EVENTS)
        if self.progress.steps and not self.first_step_time:
            self.first_step_time = now
        must_save = self.is_silence_noted or (self.may_restart and now - self.saved_at > 30)
        self.activity, self.next_look, self.is_stalled, self.is_silence_noted = None, 0, False, False
        if must_save:
            self._save()

    def _read_earlier_attempts(self, since: float) -> "LogProgress | None":
        """Returns None if they have saved nothing that this attempt could overwrite."""
        earlier = LogProgress()
        with open(f"{self.run_folder}/hpckit-job.log", "rb") as log:
            earlier.read(_read_part(log, 0, min(self.start, _READ_WHOLE // 4)), 0)
            if self.start > _READ_WHOLE // 4:
                tail = max(_READ_WHOLE // 4, self.start - _READ_WHOLE // 8)
                earlier.skip()
                earlier.read(_read_part(log, tail, self.start - tail).partition("\n")[2], 0)
        earlier.read("\n", 0)
        has_saved = earlier.steps and (earlier.has_saved or silence.has_checkpoint(self.run_folder, since))
        return earlier if has_saved else None

    def _has_started_over(self) -> bool:
        answer = has_started_over(self.earlier, self.progress) if self.earlier else False
        if answer is False or time.time() - self.rhythm.began > 4 * SILENT_START:
            self.earlier = None
        return bool(answer)

    def _has_hung(self) -> bool:
        seconds, limit = self._silence(), self.rhythm.limit
        if seconds > _NOTED_SILENCE and not self.is_silence_noted:
            self.is_silence_noted = True
            self._save()
        if self.is_stalled or seconds < limit / 2:
            return False
        if not self.activity:
            self.activity, self.next_look = silence.Activity(self.run_folder), time.time() + limit / 2
        if time.time() < self.next_look:
            return False
        self.is_stalled = not self._is_working(self.activity, seconds)
        self._read_log()  # The look has taken some seconds, and progress in that time clears `is_stalled`.
        if self.is_stalled:
            self.is_silence_noted = True
            self._save()
        else:
            self.activity = None
        return self.is_stalled

    def _is_working(self, activity: "silence.Activity", seconds: float) -> bool:
        """Busy CPUs and GPUs prove nothing, because ranks that wait for each other keep them busy."""
        if activity.has_gone_on(counts_records=self.outputs < _RHYTHM_EVENTS and not self.progress.steps):
            return True
        ranks = silence.Ranks(silence.on_each_node("look", self.run_folder) if self.recovers else [])
        may_evaluate = seconds < _MOST_FACTOR * self.rhythm.limit or not self.rhythm.is_known
        if ranks.move_data or (ranks.run_code and may_evaluate):
            return True
        # One process that computes and has never said much may be meant to be silent.
        if not self.rhythm.is_known and ranks.use_cpus and ranks.count <= 1:
            return True
        self.notes.update(ranks=ranks.summary(), is_exiting=bool(ranks.exiting))
        if ranks.pythons:
            with open(f"{self.run_folder}/{STACKS_NAME.format(attempt=self.attempt)}", "w", encoding="utf-8") as file:
                file.write(ranks.report())
        return False

    def _kill(self, reason: str) -> None:
        """There is no TERM first, because a program might answer that with a save."""
        _send(self.group, signal.SIGSTOP)  # so that the script does not go on to its next command
        if int(os.environ.get("SLURM_JOB_NUM_NODES", "1")) == 1:
            _send(self.group, signal.SIGKILL)
        answers = silence.on_each_node("kill", self.run_folder)
        _send(self.group, signal.SIGKILL)
        self.notes["stuck_nodes"] = [answer["node"] for answer in answers if answer["is_stuck"]]
        sys.stdout.buffer.write(f"\nhpckit: {reason}".rstrip().encode(errors="replace") + b"\n")

    def _load_notes(self) -> "dict[str, Any]":
        try:
            with open(f"{self.run_folder}/{PROGRESS_NAME}") as file:
                stored = json.load(file)
            return {name: stored[name] for name in ("longest_pause", "longest_start", "attempts")}
        except (OSError, ValueError, KeyError):
            return {}

    def _save(self) -> None:
        """`hpckit/runs/progress.py` describes these notes. They hold no line of the log, which could have a secret."""
        training, self.saved_at = self.progress.counters.get(self.progress.training or ""), time.time()
        attempt = {"started": self.rhythm.began, "first_step": self.first_step_time}
        attempt.update(last_progress=self.rhythm.last_progress, outputs=self.outputs)
        facts: dict[str, Any] = dict(attempt, first=training and training.first, last=training and training.furthest)
        facts["end"] = self.end_of_progress
        facts["line"] = _checksum(self.progress.last_line)
        self.notes.setdefault("attempts", {})[str(self.attempt)] = facts
        self.notes.update(attempt=self.attempt, is_silent=self.is_silence_noted, is_stalled=self.is_stalled)
        self.notes.update(longest_pause=self.rhythm.longest_pause, longest_start=self.rhythm.longest_start)
        try:
            with open(f"{self.run_folder}/{PROGRESS_NAME}.tmp", "w") as file:
                json.dump(self.notes, file)
            os.rename(f"{self.run_folder}/{PROGRESS_NAME}.tmp", f"{self.run_folder}/{PROGRESS_NAME}")
        except OSError:  # A full disk must not end the watch.
            return


def _read_part(log: "Any", offset: int, size: int) -> str:
    log.seek(offset)
    return str(log.read(max(0, size)).decode(errors="replace"))


def _checksum(line: str) -> int:
    import zlib

    return zlib.crc32(line.encode(errors="replace")) & 0xFFFF


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def _send(group: int, number: int) -> None:
    try:
        os.killpg(group, number)
    except OSError:  # It has ended.
        return


if __name__ == "__main__":
    folder, *numbers = sys.argv[1:5]
    group_id, log_offset, attempt_number = map(int, numbers)
    given = dict(word.partition("=")[::2] for word in sys.argv[5:])
    exit_code = Monitor(folder, group_id, log_offset, attempt_number, given).watch()
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # While Python exits, it has no handler, and would die of it.
    sys.exit(exit_code)
