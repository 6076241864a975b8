"""With torch, transformers and DeepSpeed: `hf convert`, and `finetune` on a real model from the Hub."""

import re
from pathlib import Path

MAKE = """
    import json, os, torch, transformers
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=2, n_head=2, n_embd=16, vocab_size=50)).eval()
    torch.save(model(torch.tensor([[1, 2, 3]])).logits, "logits.pt")
    state = model.state_dict()
    for folder in ("whole", "sharded"):
        model.config.save_pretrained(folder)
    torch.save(state, "whole/pytorch_model.bin")
    where = {name: f"pytorch_model-0000{1 + ('.h.' in name)}-of-00002.bin" for name in state}
    for shard in set(where.values()):
        torch.save({name: state[name] for name in state if where[name] == shard}, f"sharded/{shard}")
    json.dump({"weight_map": where}, open("sharded/pytorch_model.bin.index.json", "w"))
    base = torch.tensor([[1.0, float("nan")], [3, 4]], dtype=torch.bfloat16)
    torch.save({"all": base, "row": base[1], "turned": base.T, "count": torch.tensor(3)}, "views.pth")
    class Bomb:
        def __reduce__(self):
            return os.mkdir, ("exploded",)
    torch.save({"weight": Bomb()}, "bomb.bin")
"""
COMPARE = """
    import safetensors.torch, torch, transformers
    for folder in ("whole", "out"):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, use_safetensors=True)
        assert torch.equal(model(torch.tensor([[1, 2, 3]])).logits, torch.load("logits.pt"))
    views = safetensors.torch.load_file("views.safetensors")
    assert (views["row"].tolist(), views["turned"][0].tolist(), views["count"].item()) == ([3, 4], [1, 3], 3)
"""


def test_convert(local):
    local.write({"make.py": MAKE, "compare.py": COMPARE})
    local.call("python", "make.py")
    assert local.json("hf", "convert", "whole")["tied"] == {"lm_head.weight": "transformer.wte.weight"}
    local.hpckit("hf", "convert", "sharded", "--out", "out")
    local.hpckit("hf", "convert", "views.pth")
    local.call("python", "compare.py")
    assert not list(local.project.glob("out/*.bin*"))
    assert "exists already" in local.refused("hf", "convert", "whole")
    assert "would run code" in local.refused("hf", "convert", "bomb.bin")
    assert not {"exploded", "bomb.safetensors"} & {path.name for path in local.project.iterdir()}


def test_finetune_loads_a_real_model_by_name_on_an_offline_node_and_resumes(slurm):
    slurm.go_online()
    slurm.hpckit("init", "--template", "finetune")
    gated = """
        import os, runpy, time
        exists = os.path.exists
        def wait_for_the_warning(path):
            is_first_attempt = "SLURM_RESTART_COUNT" not in os.environ
            while is_first_attempt and path == os.environ["HPCKIT_STOP_FILE"] and not exists(path):
                time.sleep(0.1)
            return exists(path)
        os.path.exists = wait_for_the_warning
        runpy.run_path("finetune.py", run_name="__main__")
    """
    small = "{STEPS: 6, BATCH_SIZE: 2, CONTEXT: 32, LOG_EVERY: 1}"
    slurm.write({"gated.py": gated, "small.yaml": f"extends: exp.yaml\nrun: python gated.py\ncpus: 1\nvars: {small}"})
    run = slurm.submit("small.yaml")
    slurm.logged(run, "step:1/6 train_loss")
    slurm.warn(run)
    run = slurm.completed(run)
    assert "Resumed at step 1." in run["text"]
    first, last = map(float, re.findall(r"val_loss:(\S+)", run["text"]))
    assert last < first < 7  # Random weights would start near 11.
    assert Path(run["dir"], "model", "model.safetensors").stat().st_size > 300e6
    assert not (slurm.home / ".cache/huggingface/hub").exists()
