"""Models and data sets, with the real client libraries against a server on loopback."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
from support.server import TOKEN
from support.site import PATIENCE, until

WEIGHTS = bytes(range(256)) * 4000
READS = "python -c \"import huggingface_hub as h; print(open(h.snapshot_download('lab/m') + '/config.json').read())\""
ROWS = "".join(json.dumps({"text": f"row {n}"}) + "\n" for n in range(3))
TWO_CONFIGS = """---
configs:
- {config_name: en, data_files: [{split: train, path: en/*}]}
- {config_name: de, data_files: [{split: train, path: de/*}]}
---
"""


def push_model(server, version="v1", **options):
    files = {"config.json": version, "model.safetensors": WEIGHTS, "pytorch_model.bin": WEIGHTS[::-1]}
    return server.push("models/lab/m", files, **options)


def on_hub(site, server, settings=f"models: [lab/m]\nrun: {READS}"):
    site.env |= {"HF_ENDPOINT": server.url, "MODELSCOPE_ENDPOINT": server.url}
    site.write({"exp.yaml": settings})
    return site


def test_the_pin_holds_after_the_branch_has_moved(slurm, colleague, server):
    first = push_model(server)
    held = on_hub(slurm, server).submit("--hold")
    assert sorted(server.downloads()) == ["config.json", "model.safetensors"]
    second = push_model(server, "v2")
    server.requests.clear()
    assert slurm.finish()["text"] == "v1\n"
    assert server.requests == []

    colleague.env |= {"PATH": slurm.env["PATH"], "HPCKIT_STORAGE": str(colleague.storage)}
    colleague.write({"hpckit.lock": (slurm.project / "hpckit.lock").read_text()})
    assert on_hub(colleague, server).finish()["text"] == "v1\n"

    slurm.hpckit("hf", "fetch", "--update")
    assert slurm.finish()["text"] == "v2\n"
    assert slurm.release(held)["text"] == slurm.completed(*slurm.json("rerun", held["id"]))["text"] == "v1\n"
    assert slurm.show(held)["hub"][0]["commit"] == first
    assert {entry["commit"] for entry in slurm.json("hf", "list")} == {first, second}


def test_a_revision_and_a_var_choose_the_model(local, server):
    push_model(server)
    push_model(server, "tagged", branch="v2")
    on_hub(local, server, f"models: {{repo: 'lab/${{name}}', revision: v2}}\nvars: {{name: other}}\nrun: {READS}")
    assert local.finish("-s", "name=m")["text"] == "tagged\n"


def test_why_names_a_model_that_is_not_listed(local, server):
    push_model(server)
    on_hub(local, server, f"models: [lab/m]\nrun: {READS.replace('lab/m', 'lab/other')}").hpckit(
        "submit", "--wait", code=1
    )
    assert "list it under `models`" in local.json("why")["advice"]


def test_a_dry_run_and_patterns(local, server):
    push_model(server)
    on_hub(local, server)
    assert "skip   1000 KB  pytorch_model.bin" in local.hpckit("hf", "fetch", "lab/m", "--dry-run").stdout
    assert "to be fetched" in local.hpckit("submit", "--dry-run").stderr
    assert not local.storage.exists()
    assert os.listdir(local.project) == ["exp.yaml"]
    local.hpckit("hf", "fetch", "lab/m", "--exclude", "*.safetensors", "--exclude", "*.json", "--local-dir", "out")
    assert os.listdir(local.project / "out") == ["pytorch_model.bin"]
    assert not (local.project / "out/pytorch_model.bin").is_symlink()
    assert "Repeat --include" in local.refused("hf", "fetch", "lab/m", "--exclude", "*.bin", "*.pth")
    assert "No file of lab/m matches `*.onnx`" in local.refused("hf", "fetch", "lab/m", "--include", "*.onnx")


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_fetch_goes_on_where_it_stopped(local, server, ending):
    push_model(server)
    server.stall = "model.safetensors"
    fetch = on_hub(local, server).start("hpckit", "hf", "fetch")
    assert server.stalled.wait(PATIENCE)
    until(lambda: any(path.stat().st_size == len(WEIGHTS) // 2 for path in local.storage.rglob("*-partial")))
    fetch.send_signal(ending)
    assert fetch.wait() in (-signal.SIGKILL, 130)
    server.go_on.set()
    (fetched,) = local.json("hf", "fetch")
    assert Path(fetched["path"], "model.safetensors").read_bytes() == WEIGHTS
    assert [asked for path, asked in server.requests if path.endswith("safetensors")] == [None, "bytes=512000-"]


def test_each_failure_has_its_own_message(local, server):
    push_model(server)
    on_hub(local, server)
    server.push("models/lab/huge", {"model.safetensors": 10**15})
    assert "has no model lab/typo. Check its spelling" in local.refused("hf", "fetch", "lab/typo")
    assert "has no such revision" in local.refused("hf", "fetch", "lab/m", "--revision", "v9")
    assert "lab/huge needs 909.5 TB" in local.refused("hf", "fetch", "lab/huge")
    server.spoils = True
    assert "arrived damaged" in local.hpckit("submit", code=1).stderr
    server.spoils = False
    server.gated.add("models/lab/m")
    assert "is gated. Accept its terms" in local.refused("submit")
    assert "your token has no access" in local.refused("submit", env={"HF_TOKEN": "hf_wrong"})
    local.write({".env": f"HF_TOKEN={TOKEN}"})
    assert local.finish()["text"] == "v1\n"
    assert local.call("grep", "-rl", TOKEN, local.storage, code=1).stdout == ""
    server.close()
    assert "cannot be reached for lab/new" in local.hpckit("hf", "fetch", "lab/new", code=1).stderr
    assert len(local.json("ps")) == 1


@pytest.mark.parametrize("variable", ["HF_HOME", None])
def test_a_cache_that_the_user_has_is_respected(local, server, variable):
    push_model(server)
    on_hub(local, server).env |= {variable: str(local.root / "mine")} if variable else {}
    local.call("python", "-c", "import huggingface_hub as h; h.snapshot_download('lab/m')")
    server.requests.clear()
    if variable:
        server.close()
    assert local.finish()["text"] == "v1\n"
    assert server.downloads() == []
    assert (local.storage / "hub").exists() != bool(variable)


def test_a_lab_shares_one_cache_and_no_token(slurm, colleague, server):
    push_model(server)
    server.gated.add("models/lab/m")
    cache = slurm.root / "lab-cache"
    subprocess.run(["install", "-d", "-m", "770", "-g", "users", cache], check=True)
    colleague.env |= {"PATH": slurm.env["PATH"], "HPCKIT_STORAGE": str(colleague.storage)}
    for site in (slurm, colleague):
        site.groups = ["users"]
        site.write({".config/hpckit/config.yaml": f"hub_cache: {cache}", ".cache/huggingface/token": TOKEN}, site.home)
        on_hub(site, server)
    slurm.sh("umask 077; hpckit hf fetch")
    server.requests.clear()
    assert colleague.finish("-p", "local")["text"] == "v1\n"
    colleague.sh("umask 077; hpckit hf fetch lab/m --include '*.bin'")
    assert server.downloads() == ["pytorch_model.bin"]
    push_model(server, "v2")
    colleague.sh("umask 077; hpckit hf fetch --update")
    assert slurm.finish("-p", "local")["text"] == "v1\n"
    assert subprocess.run(["grep", "-rl", TOKEN, cache]).returncode == 1
    assert {item["kept_for"] for item in slurm.json("gc", "--older-than", "0", "-y") if item["kind"] == "model"} == {
        "not hpckit's own cache"
    }


def test_load_dataset_finds_the_pinned_data_offline(slurm, server):
    server.push("datasets/lab/MyData.v2", {"train.jsonl": ROWS})
    server.push("datasets/lab/langs", {"README.md": TWO_CONFIGS, "en/a.jsonl": ROWS, "de/b.jsonl": ROWS * 2})
    program = """
        from datasets import load_dataset
        print("rows", len(load_dataset("lab/MyData.v2")["train"]), len(load_dataset("lab/langs", "de", split="train")))
    """
    slurm.write({"t.py": program})
    on_hub(slurm, server, "datasets: [lab/MyData.v2, {repo: lab/langs, config: de}]\nrun: python t.py")
    held = slurm.submit("--hold")
    assert "a.jsonl" not in server.downloads()
    server.push("datasets/lab/MyData.v2", {"train.jsonl": ROWS * 3})
    slurm.hpckit("hf", "fetch", "--update")
    assert "rows 9 6" in slurm.finish()["text"]
    assert "rows 3 6" in slurm.release(held)["text"]


def test_a_data_set_has_only_the_files_and_all_the_configurations_that_are_listed(local, server):
    server.push("datasets/lab/parts", {"train-0.jsonl": ROWS, "train-1.jsonl": ROWS})
    server.push("datasets/lab/langs", {"README.md": TWO_CONFIGS, "en/a.jsonl": ROWS, "de/b.jsonl": ROWS * 2})
    asked = [("lab/parts",), ("lab/langs", "en"), ("lab/langs", "de")]
    local.write({"t.py": f"import datasets; print([len(datasets.load_dataset(*a)['train']) for a in {asked}])"})
    entries = "{repo: lab/parts, include: '*-0.*'}, {repo: lab/langs, config: en}, {repo: lab/langs, config: de}"
    on_hub(local, server, f"datasets: [{entries}]\nrun: python t.py").hpckit("hf", "fetch", "--dataset", "lab/parts")
    assert "[3, 3, 6]" in local.finish()["text"]


def test_prepare_gets_the_pinned_commit_and_follows_it(local, server):
    push_model(server)
    local.write({"get.sh": f"mkdir -p data; {READS} >data/seen"})
    on_hub(local, server, "models: [lab/m]\nprepare: bash get.sh\nrun: cat data/seen").hpckit("hf", "fetch")
    push_model(server, "v2")
    assert local.finish()["text"] == "v1\n"
    local.hpckit("hf", "fetch", "--update")
    assert local.finish()["text"] == "v2\n"


def test_a_file_that_was_left_out_of_a_long_list_is_fetched_later(local, server):
    server.push("models/lab/m", {f"f{n:03}.txt": str(n) for n in range(210)})
    on_hub(local, server).hpckit("hf", "fetch", "lab/m", "--exclude", "f001.txt")
    assert len(os.listdir(local.json("hf", "fetch", "lab/m")[0]["path"])) == 210


def test_what_another_tool_cached_is_not_trusted_blindly_nor_removed(local, server):
    push_model(server)
    on_hub(local, server).env["HF_HUB_CACHE"] = str(local.storage / "hub")
    local.call("python", "-c", "import huggingface_hub as h; h.hf_hub_download('lab/m', 'config.json')")
    assert "is not in the cache" in local.hpckit("submit", env={"HF_HUB_OFFLINE": "1"}, code=1).stderr
    local.finish()
    local.hpckit("gc", "--older-than", "0", "-y")
    assert len(local.json("hf", "list")) == 1


def test_modelscope(local, server):
    push_model(server, branch="master")
    program = """
        from modelscope_hub.compat import snapshot_download
        print(open(snapshot_download("lab/m", local_files_only=True) + "/config.json").read())
    """
    local.write({"t.py": program})
    on_hub(local, server, f"models: [{{repo: lab/m, source: modelscope}}]\nrun: {READS}; python t.py 2>/dev/null")
    assert local.finish()["text"] == "v1\nv1\n"
    push_model(server, "v2", branch="master")
    assert local.finish()["text"] == "v1\nv1\n"
    (fresh,) = local.json("hf", "fetch", env={"HF_HUB_CACHE": str(local.root / "empty")})
    assert Path(fresh["path"], "config.json").read_text() == "v1"
    assert "ModelScope has no model lab/typo" in local.refused("hf", "fetch", "lab/typo", "--source", "modelscope")


@pytest.mark.parametrize(("source", "branch"), [("huggingface", "main"), ("modelscope", "master")])
def test_a_submit_from_python_leaves_the_clients_logger_as_it_was(local, server, source, branch):
    push_model(server, branch=branch)
    program = f"""
        import logging, hpckit
        import huggingface_hub.utils.logging, modelscope_hub  # on import, they set their own levels
        logger = logging.getLogger("{source}_hub")
        logger.setLevel(logging.INFO)
        logger.addHandler(own := logging.NullHandler())
        propagates = logger.propagate
        hpckit.submit("exp.yaml").wait()
        assert (logger.level, own in logger.handlers, logger.propagate) == (logging.INFO, True, propagates)
    """
    local.write({"t.py": program})
    on_hub(local, server, f"models: [{{repo: lab/m, source: {source}}}]\nrun: echo").call("python", "t.py")


def test_a_listing_that_modelscope_has_cut_is_refused(local, server):
    server.push("models/lab/m", {f"f{n}.txt": "" for n in range(3001)}, branch="master")
    assert "lists only some" in on_hub(local, server).refused("hf", "fetch", "lab/m", "--source", "modelscope")


def test_a_fetch_waits_for_the_rate_limit(local, server):
    push_model(server)
    server.refusals += [("/revision/", 429, {"RateLimit": '"api";r=0;t=0'}), (".safetensors", 429, {"Retry-After": 1})]
    said = on_hub(local, server).hpckit("hf", "fetch").stderr
    assert ("hpckit waits 1 s" in said, "hpckit waits 2 s" in said) == (True, True)
    server.refusals.append(("/revision/", 429, {"RateLimit": '"api";r=0;t=3000'}))
    assert "Try again in 3001 s" in local.hpckit("hf", "fetch", "--update", code=1).stderr


def test_copies_of_a_model_are_private_and_a_view_gets_no_shared_blobs(local, server):
    push_model(server)
    local.storage.mkdir(0o755)
    code = "from huggingface_hub import constants; print(constants.HF_HUB_DISABLE_SHARED_BLOBS)"
    assert on_hub(local, server, f"models: [lab/m]\nrun: python -c '{code}'").finish()["text"] == "True\n"
    local.hpckit("hf", "fetch", "lab/m", "--local-dir", "out")
    copies = [local.storage / "hub", *local.storage.glob("views/*"), local.project / "out/config.json"]
    assert [path.stat().st_mode & 0o077 for path in copies] == [0, 0, 0]


def test_a_committed_script_finds_its_model_after_prepare(local, server):
    push_model(server)
    on_hub(local, server).hpckit("render", "-o", "job.sh")
    assert "hpckit prepare exp.yaml" in local.call("bash", "job.sh", code=1).stderr
    local.hpckit("prepare")
    assert local.sh("bash job.sh") == "v1\n"
    push_model(server, "v2")
    local.hpckit("hf", "fetch", "--update")
    assert "hpckit prepare exp.yaml" in local.call("bash", "job.sh", code=1).stderr


def test_init_offers_lines_that_leave_the_token_at_home(local):
    lines = local.json("init")["shell_lines"]
    assert f"export HF_HUB_CACHE={local.storage}/hub" in lines
    assert not any("HF_HOME" in line for line in lines)
    assert lines[0] in local.hpckit("init").stdout


def test_a_submit_with_nothing_to_fetch_imports_no_client(local, server):
    push_model(server)
    on_hub(local, server).submit("--hold")
    imported = local.hpckit("submit", "--hold", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "hpckit.hub.fetch" in imported
    assert "huggingface_hub" not in imported


READS_THE_MODEL = 'cd "$HF_HUB_CACHE/models--${model/\\//--}"; cat "snapshots/$(cat refs/main)/config.json"'


def with_two_models(site, server):
    commits = {name: server.push(f"models/a/{name}", {"config.json": f"{name}\n"}) for name in ("one", "two")}
    site.env["HF_ENDPOINT"] = server.url
    site.write({"exp.yaml": f"vars: {{model: a/one}}\nmodels: ['${{model}}']\nrun: {READS_THE_MODEL}\n"})
    return commits


@pytest.mark.parametrize(("name", "below"), [("HF_HOME", "hub"), ("HF_HUB_CACHE", "")])
def test_models_go_where_the_experiment_says(local, server, name, below):
    with_two_models(local, server)
    local.sh(f"echo 'env: {{{name}: $PLACE/hf}}' >>exp.yaml")
    assert local.finish(env={"PLACE": str(local.root)})["text"] == "one\n"
    assert (local.root / "hf" / below / "models--a--one").is_dir()
    assert not list(local.home.rglob("models--*")) + list(local.storage.glob("hub/*"))


def test_a_sweep_ranges_over_models(local, server):
    with_two_models(local, server)
    (sweep,) = local.json("wait", local.submit("--sweep", "model=a/one,a/two")["id"])
    assert [local.hpckit("logs", f"{sweep['id']}.{n}").stdout for n in (0, 1)] == ["one\n", "two\n"]
    assert "is not the name of a model" in local.refused("submit", "--sweep", "model=a/one,a b")
    assert "more than 100 downloads" in local.refused("submit", "--sweep", "model=1..101")


def test_each_trial_gets_its_own_revision(local, server):
    with_two_models(local, server)
    server.push("models/a/one", {"config.json": "early\n"}, branch="step1")
    local.sh("""sed -i 's/^vars: {/&step: main, /; s/{model}/&@${step}/' exp.yaml""")
    (sweep,) = local.json("wait", local.submit("--sweep", "step=step1,main")["id"])
    assert [local.hpckit("logs", f"{sweep['id']}.{n}").stdout for n in (0, 1)] == ["early\n", "one\n"]
    local.sh("sed -i s/^models/datasets/ exp.yaml")
    assert "Submit once for each revision" in local.refused("submit", "--sweep", "step=step1,main")


def test_a_committed_script_takes_models_from_a_colleagues_cache(local, server):
    pinned = with_two_models(local, server)["one"]
    local.hpckit("hf", "fetch")
    local.hpckit("render", "-o", "job.sh")
    local.call("shellcheck", "job.sh")
    server.push("models/a/one", {"config.json": "newer\n"})
    local.call("hf", "download", "a/one")
    assert (
        f"hf download a/one --revision {pinned} --cache-dir {local.home}/"
        in local.call("bash", "job.sh", code=1).stderr
    )
    local.call("hf", "download", "a/one", "--revision", pinned)
    assert local.sh("bash job.sh", env={"PATH": "/usr/bin:/bin"}) == "one\n"
