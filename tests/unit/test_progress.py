"""What a log shows about progress, and how long a run may be silent."""

import random

import pytest

from hpckit.standalone.progress import LogProgress
from hpckit.standalone.start_over import has_started_over

STEPS = {
    "plain": "step {n} loss 0.5\n",
    "nanoGPT": "iter {n}: loss 4.2000, time 31.20ms, mfu 3.10%\n",
    "JSON": '{{"step": {n}, "loss": 0.5}}\n',
    "a rank": "[rank0]:step:{n}/100 train_loss:2.5\n",
    "tqdm": "\r {n}%|##   | {n}/100 [00:01<00:09, 9.1it/s]",
    "Lightning": "\rEpoch 0:  {n}%|##  | {n}/100 [00:01<00:09, 9.1it/s, loss=1.2]",
    "no loss": "[utils][INFO] step {n} | bpb 0.9 | gpu mem 45%\n",
    "MNIST": "Train Epoch: 1 [{n}0/60000 (1%)]\tLoss: 0.5\n",
    "batches": "| epoch 1 | {n}/ 2983 batches | loss 5.1\n",
    "Trainer": "{{'loss': '0.5', 'epoch': '0.{n:03}'}}\n",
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
    earlier.read("\nhpckit: resumed, on a.\n" + "".join(form.format(n=n) for n in [0] * is_bar + [31, 32]), 0)
    assert has_started_over(earlier, log_of(form, range(2))) is True


def test_lines_that_only_look_like_a_resume_a_save_or_the_first_step():
    start = "Saving checkpoints to out/ every 1000 steps\nLoading weights from base.pt\neval batch 1 loss 1\n"
    earlier, attempt = LogProgress(), LogProgress()
    earlier.read(
        start + "".join(f"step {n} loss 1\n" for n in range(1, 40)) + "eval batch 2 loss 1\neval batch 3 loss 1\n", 0
    )
    attempt.read(start, 0)
    assert (earlier.has_saved, has_started_over(earlier, attempt)) == (False, None)
    attempt.read("step 1 loss 1\n", 0)
    assert has_started_over(earlier, attempt) is True


def test_a_new_loss_is_progress_without_a_count():
    progress = LogProgress()
    for epoch in range(3):
        progress.read(f"Epoch {epoch}\n", 100 * epoch)
        assert all(progress.read(f"loss: 0.{epoch}{n}\n", 100 * epoch + n) for n in range(100))


def test_a_step_that_counts_within_each_epoch_is_no_start_over():
    earlier = log_of("batch {n} loss 1\n", [*range(10), *range(10)])
    assert not has_started_over(earlier, log_of("batch {n} loss 1\n", range(3)))


@pytest.mark.parametrize(
    "heartbeat",
    [
        "heartbeat {n}",
        "10:00:{n:02} GPU 0: {n}% util",
        "mem={n} MB",
        "[{n}s] rank 0 is at step 9",
        "[sysmon] iteration {n} rss=5",
        "queue has {n} items",
        "tick",
    ],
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


def bar(label, counts, total):
    return "".join(f"\r{label}: 1%|# | {count}/{total} [00:01<00:09, 9.1it/s]" for count in counts)


def read(text):
    return log_of(text.replace("{", "{{").replace("}", "}}") + "\n", [0])


@pytest.mark.parametrize(
    "first",
    [bar("tokenizing", range(90), 100), bar("data", range(9), 100), "iter 0 loss 1\niter 1 loss 1\niter 2 loss 1"],
)
def test_what_comes_before_the_training_is_no_start_over(first):
    earlier = read(first + "\n" + "".join(f"step {n} loss 1\n" for n in range(30)))
    assert has_started_over(earlier, read(first)) is None
    assert has_started_over(earlier, read(f"{first}\nstep 21 loss 1")) is False
    assert has_started_over(earlier, read(f"{first}\nstep 0 loss 1")) is True


def test_lightnings_bar_goes_back_within_an_epoch():
    earlier = read("".join(bar(f"Epoch {epoch}", [*range(16), 0], 15) for epoch in range(3)))
    assert has_started_over(earlier, read(bar("Epoch 0", range(2), 15))) is True
    assert has_started_over(earlier, read(bar("Epoch 2", range(2), 15))) is False


def test_only_the_trainings_own_total_shows_its_end():
    assert not read(bar("train", [*range(21)] * 6, 20)).is_complete
    assert read("".join(f"step {n}/60 loss 1\neval at step {n}: acc 0.5\n" for n in range(1, 61))).is_complete


def test_many_lines_for_one_epoch_are_progress():
    progress = read("epoch 1 | f1 0.1\nepoch 2 | f1 0.2")
    assert progress.read("epoch 2 | f1 0.3\n", 0)
