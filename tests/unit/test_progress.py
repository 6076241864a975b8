"""What a log shows about progress, and how long a run may be silent."""

import random

import pytest

from hpckit.standalone.progress import LogProgress, has_started_over

STEPS = {
    "plain": "step {n} loss 0.5\n",
    "nanoGPT": "iter {n}: loss 4.2000, time 31.20ms, mfu 3.10%\n",
    "JSON": '{{"step": {n}, "loss": 0.5}}\n',
    "a rank": "[rank0]:step:{n}/100 train_loss:2.5\n",
    "tqdm": "\r {n}%|##   | {n}/100 [00:01<00:09, 9.1it/s]",
    "Lightning": "\rEpoch 0:  {n}%|##  | {n}/100 [00:01<00:09, 9.1it/s, loss=1.2]",
    "epochs": "2026-01-01 10:00:00 INFO Epoch [{n}/100] loss: 0.5\n",
}


def log_of(form, numbers):
    progress = LogProgress()
    for number in numbers:
        progress.read(form.format(n=number), 0)
    return progress


@pytest.mark.parametrize("form", STEPS.values(), ids=STEPS)
def test_only_a_new_step_is_progress(form):
    progress = log_of(form, range(5))
    assert progress.read(form.format(n=5), 0)
    assert not progress.read(form.format(n=5), 0)


@pytest.mark.parametrize("form", STEPS.values(), ids=STEPS)
def test_an_attempt_that_starts_over_is_told_from_one_that_resumes(form):
    earlier = log_of(form, range(40))
    is_bar = form.startswith("\r")
    assert has_started_over(earlier, log_of(form, range(2))) is True
    assert has_started_over(earlier, log_of(form, [0] * is_bar + [31, 32])) is False
    assert has_started_over(earlier, LogProgress()) is None


def test_a_step_that_counts_within_each_epoch_is_no_start_over():
    earlier = log_of("batch {n} loss 1\n", [*range(10), *range(10)])
    assert not has_started_over(earlier, log_of("batch {n} loss 1\n", range(3)))


@pytest.mark.parametrize(
    "heartbeat", ["heartbeat {n}", "10:00:{n:02} GPU 0: {n}% util", "mem={n} MB", "[{n}s] rank 0 is at step 9", "tick"]
)
def test_a_heartbeat_is_no_progress(heartbeat):
    progress = LogProgress()
    for second in range(10):
        progress.read(f"step {second} loss 1\n" + heartbeat.format(n=second) + "\n", second)
    assert not any(progress.read(heartbeat.format(n=second) + "\n", second) for second in range(10, 40))


def test_the_lines_of_an_evaluation_are_progress():
    progress, now = LogProgress(), 0
    for _ in range(3):
        for step in range(20):
            now += 1
            progress.read(f"step {now} loss 1\n", now + step)
        for number in range(10):
            now += random.Random(number).random()
            assert progress.read(f"scored sample {number}: {now:.3f}\n", now)


@pytest.mark.parametrize(("last", "is_complete"), [(99, False), (100, True)])
def test_a_bar_is_complete_at_its_total(last, is_complete):
    assert log_of(STEPS["tqdm"], range(last + 1)).is_complete == is_complete
