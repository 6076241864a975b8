"""The `gpt` trainer, with real torch and DeepSpeed on CPUs."""

import re
import struct
from pathlib import Path

import pytest
from support.site import until
from support.training import MOST_OF_A_NODE, preemptible

TEXT = "".join(f"Line {n}: the quick brown fox jumps over {n % 7} lazy dögs.\n" for n in range(2000))
SMALL = {"STEPS": 40, "BATCH_SIZE": 4, "VAL_TOKENS": 1000, "DROPOUT": 0.1, "TRAIN_LOG_EVERY": 10}
# Stands in for a slow step: in each attempt that has a gate, training waits at that step until it is warned.
GATED = """
    import os, pathlib, runpy, time
    import checkpoints
    real_resume, real_exists, progress = checkpoints.resume, os.path.exists, []
    gate = {"0": 7, "1": 19}.get(os.environ.get("SLURM_RESTART_COUNT", "0"))
    checkpoints.resume = lambda *args: progress.append(real_resume(*args)) or progress[0]
    def exists(path):
        if path == os.environ["HPCKIT_STOP_FILE"] and progress[0].step == gate:
            print("at the gate", gate)
            while not real_exists(path):
                time.sleep(0.1)
        return real_exists(path)
    os.path.exists = exists
    runpy.run_path("train.py", run_name="__main__")
"""
# A rank on the second node is stopped in the first attempt, and finds its GPU broken in the second. The third waits.
FAULTY = """
    import os, runpy, signal, time
    import checkpoints
    real_resume, real_exists, progress = checkpoints.resume, os.path.exists, []
    checkpoints.resume = lambda *args: progress.append(real_resume(*args)) or progress[0]
    def exists(path):
        moment = path == os.environ["HPCKIT_STOP_FILE"] and (os.environ["HPCKIT_ATTEMPT"], progress[0].step)
        if moment == ("1", 12) and os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGSTOP)
        if moment == ("2", 23) and os.environ["RANK"] == "1":
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
        while moment == ("3", 34) and not real_exists(path):
            print("at the gate, step", time.time_ns())
            time.sleep(1)
        return real_exists(path)
    os.path.exists = exists
    runpy.run_path("train.py", run_name="__main__")
"""


def set_up(site):
    site.hpckit("init", "--template", "gpt")
    site.write({"corpus.txt": TEXT})
    site.call("python", "make_shards.py", "corpus.txt", "--shard-tokens", "20000")


def flags(**changes):
    return [word for name, value in (SMALL | changes).items() for word in ("-s", f"{name}={value}")]


def train(site, code=0, program="train.py", **changes):
    variables = {name: str(value) for name, value in (SMALL | changes).items()}
    return site.call("python", program, env=variables, code=code)


def values(text, name):
    return [float(value) for value in re.findall(rf"\b{name}:(\S+?),?\s", text)]


def tokens_of(path):
    magic, version, count = struct.unpack("<3i", path.read_bytes()[:12])
    assert (magic, version, path.stat().st_size) == (20240520, 1, 1024 + 2 * count)
    return struct.unpack(f"<{count}H", path.read_bytes()[1024:])


@pytest.mark.parametrize(("launcher", "stage"), [("torchrun", 0), ("deepspeed", 3)])
def test_it_learns_on_two_nodes_and_ends_the_same_if_warned_and_preempted(slurm, launcher, stage):
    set_up(slurm)
    procs = 1 if stage else 2  # DeepSpeed takes long to start. Under DDP, only more than two ranks can round apart.
    slurm.write({"two.yaml": f"extends: exp.yaml\nlauncher: {launcher}\nnodes: 2\nprocs: {procs}", "gated.py": GATED})
    slurm.write({"broken.yaml": f"extends: two.yaml\nrun: python gated.py\nmem: {MOST_OF_A_NODE}"})
    unbroken = slurm.finish("two.yaml", "-p", "a800", *flags(ZERO_STAGE=stage))
    first, *_, last = values(unbroken["text"], "val_loss")
    assert last < first - 2

    with preemptible(slurm) as preempt:
        run = slurm.submit("broken.yaml", "-p", "scavenge", *flags(ZERO_STAGE=stage))
        slurm.logged(run, "at the gate 7", times=2 * procs)
        slurm.warn(run)
        slurm.logged(run, "at the gate 19", times=2 * procs)
        preempt(run)
        run = slurm.completed(run)
    assert [attempt["cause"] for attempt in run["attempts"]] == ["time_limit", "preempted", None]
    assert re.findall(r"Resumed at step (\d+)", run["text"]) == ["8", "20"]
    assert values(run["text"], "val_loss")[-1] == last
    model, same = (Path(r["dir"], "gpt", "model.int8.zlib").read_bytes() for r in (run, unbroken))
    assert model == same


def test_it_ends_the_same_after_a_stopped_rank_a_faulty_gpu_and_a_preemption(slurm):
    """The partition has only these two nodes, so the job has nowhere else to go after the fault."""
    set_up(slurm)
    slurm.write({"two.yaml": "extends: exp.yaml\nnodes: 2\nprocs: 1", "faulty.py": FAULTY})
    broken = f"extends: two.yaml\nrun: python faulty.py\nmem: {MOST_OF_A_NODE}\nrecover: {{hang: 20s}}"
    slurm.write({"broken.yaml": broken})
    settings = flags(CHECKPOINT_EVERY=10, TRAIN_LOG_EVERY=1)
    unbroken = slurm.finish("two.yaml", "-p", "a800", *settings)
    with preemptible(slurm) as preempt:
        run = slurm.submit("broken.yaml", "-p", "scavenge", *settings)
        slurm.logged(run, "Resumed at step 10")
        slurm.logged(run, "at the gate")
        preempt(run)
        run = slurm.completed(run)
    assert [attempt["cause"] for attempt in run["attempts"]] == ["hang", "node_fault", "preempted", None]
    assert "Rank 1 on gpu-002 is stopped." in run["text"]
    assert values(run["text"], "val_loss")[-1] == values(unbroken["text"], "val_loss")[-1]


@pytest.mark.parametrize("stage", [1, 2])
def test_the_other_zero_stages_learn(local, stage):
    set_up(local)
    first, *_, last = values(local.finish(*flags(ZERO_STAGE=stage))["text"], "val_loss")
    assert last < first - 2


def test_what_it_reports(local):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    set_up(local)
    text = train(local, RUN_ID="first", VAL_LOSS_EVERY=20).stdout
    out = local.project / "runs" / "first"
    board = EventAccumulator(str(out / "tensorboard")).Reload()
    for name in ("train_loss", "val_loss", "val_bpb", "tokens_per_second", "int8_val_loss"):
        assert [event.value for event in board.Scalars(name)] == pytest.approx(values(text, name), rel=1e-5)
    assert [event.step for event in board.Scalars("val_loss")] == [0, 20, 40]
    assert values(text, "val_bpb")[-1] == pytest.approx(values(text, "val_loss")[-1] / 0.693147, rel=1e-5)
    assert values(text, "int8_zlib_bytes") == [(out / "model.int8.zlib").stat().st_size]
    assert 0 < abs(values(text, "int8_val_loss")[0] - values(text, "val_loss")[-1]) < 0.05
    assert "within the budget of 16 MB" in text


def test_the_wallclock_cap_ends_training_on_the_sample_text(local):
    local.hpckit("init", "--template", "gpt")
    text = train(local, STEPS="1e9", MAX_WALLCLOCK_SECONDS=1).stdout
    assert "sample text" in text
    assert values(text, "int8_val_loss")


def test_a_kill_during_a_save_leaves_the_last_checkpoint(local):
    set_up(local)
    killed = """
        import os, runpy, torch
        real_save = torch.save
        def save(state, path, **options):
            real_save(state, path, **options)
            if "step-20" in str(path):
                os.truncate(path, 1000)
                os.kill(os.getpid(), 9)
        torch.save = save
        runpy.run_path("train.py", run_name="__main__")
    """
    local.write({"killed.py": killed})
    unbroken = train(local, RUN_ID="unbroken").stdout
    train(local, program="killed.py", code=-9, CHECKPOINT_EVERY=10)
    assert "was saved for tiny with 256 tokens" in train(local, code=1, VOCAB_SIZE=300).stderr
    resumed = train(local, CHECKPOINT_EVERY=10).stdout
    assert "Resumed at step 10." in resumed
    assert values(resumed, "val_loss")[-1] == values(unbroken, "val_loss")[-1]
    assert [path.name for path in (local.project / "runs/gpt/checkpoints").iterdir()] == ["step-40"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_shards_hold_the_text_whole(local, encoding):
    local.hpckit("init", "--template", "gpt")
    local.write({"texts/a.txt": TEXT.replace("\n", "\r\n").encode(encoding)})
    local.call("python", "make_shards.py", "texts", "--shard-tokens", "30000")
    local.call("python", "make_shards.py", "texts", "--shard-tokens", "30000", "--train-shards", "2", "--out", "two")
    whole, subset = (sorted(folder.glob("*.bin")) for folder in (local.project / "data/shards", local.project / "two"))
    assert bytes(token for path in [whole[-1], *whole[:-1]] for token in tokens_of(path)) == TEXT.encode()
    assert [*map(tokens_of, subset)] == [*map(tokens_of, [*whole[:2], whole[-1]])]
    assert "has shards already" in local.call("python", "make_shards.py", "texts", code=1).stderr


@pytest.mark.parametrize("file", ["tokenizer.json", "pieces.model"])
def test_bits_per_byte_count_the_text_not_the_tokens(local, file):
    local.hpckit("init", "--template", "gpt")
    make = """
        import sentencepiece, tokenizers
        bpe = tokenizers.ByteLevelBPETokenizer()
        bpe.train("corpus.txt", vocab_size=300, show_progress=False)
        bpe.save("tokenizer.json")
        sentencepiece.SentencePieceTrainer.train(input="corpus.txt", model_prefix="pieces", vocab_size=320,
                                                 model_type="bpe", byte_fallback=True)
    """
    local.write({"corpus.txt": TEXT, "make.py": make})
    local.call("python", "make.py")
    local.call("python", "make_shards.py", "corpus.txt", "--tokenizer", file)
    assert "Set TOKENIZER_PATH" in train(local, code=1).stderr
    text = train(local, TOKENIZER_PATH=file, STEPS=2).stdout
    count = sum(len(tokens_of(path)) for path in (local.project / "data/shards").iterdir())
    bytes_per_token = values(text, "val_loss")[0] / values(text, "val_bpb")[0] / 0.693147
    assert bytes_per_token == pytest.approx(len(TEXT.encode()) / count, rel=0.2)
    assert bytes_per_token > 1.5


def test_a_rendered_script_trains_with_no_hpckit(slurm):
    set_up(slurm)
    slurm.hpckit("render", "-o", "job.sbatch", *flags())
    job = {"job_ids": [slurm.call("sbatch", "--parsable", "job.sbatch").stdout.strip()]}
    until(lambda: slurm.job_field(job, "State") == "COMPLETED", "the job")
    assert list(slurm.project.glob("runs/gpt-*/gpt/model.int8.zlib"))
    assert not any("import hpckit" in file.read_text() for file in slurm.project.glob("*.py"))


def test_a_template_replaces_nothing(local):
    local.write({"train.py": "mine"})
    assert "would replace train.py" in local.refused("init", "--template", "gpt")
    assert [path.name for path in local.project.iterdir()] == ["train.py"]
    assert "Did you mean gpt?" in local.refused("init", "--template", "gtp")
    assert [local.json("init", "new", "--template", "hello")["created"] for _ in range(2)] == [True, False]


def test_a_search_over_the_trainer(slurm):
    set_up(slurm)
    search = "sweep: {params: {LR: {log_uniform: [1e-5, 1e-2]}}, method: tpe, trials: 4, asha: {min_step: 20}}"
    slurm.write({"search.yaml": f"extends: exp.yaml\nlauncher: none\nmetric: {{name: val_loss, goal: min}}\n{search}"})
    sweep = slurm.show(slurm.finish("search.yaml", "--parallel", "2", *flags(VAL_LOSS_EVERY=20)))
    done = [trial for trial in sweep["trials"] if trial["state"] == "COMPLETED"]
    losses = [values(Path(trial["log"]).read_text(), "val_loss")[-1] for trial in done]
    assert [trial["value"] for trial in done] == losses
    assert sweep["best"]["value"] == min(losses) == min(trial["value"] for trial in sweep["trials"])
    assert len({trial["value"] for trial in sweep["trials"]}) == 4
