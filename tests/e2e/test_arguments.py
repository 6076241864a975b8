"""`args`, and Hydra's launcher, with real Hydra."""

import json
import re
from pathlib import Path

import pytest

PRINTS = "import json, sys; print(json.dumps(sys.argv[1:]))"
APP = """
    import hydra

    @hydra.main(config_path="conf", config_name="config", version_base=None)
    def main(config):
        print("got", config.optim.lr, config.model.width, config.get("note"))
        open(hydra.core.hydra_config.HydraConfig.get().runtime.output_dir + "/model.pt", "w").close()
        return 1 / config.optim.lr

    main()
"""
CONFIGS = {
    "conf/config.yaml": "defaults: [_self_, {model: small}]\noptim: {lr: 1}",
    "conf/model/small.yaml": "width: 8",
    "conf/model/large.yaml": "width: 64",
}


def logs_of(site, run_id, count):
    site.hpckit("wait", run_id, code=None)
    return [site.hpckit("logs", f"{run_id}.{number}").stdout for number in range(count)]


@pytest.mark.parametrize("run", ["python t.py", "[python, t.py]", 'python t.py "${args}" | cat\nlauncher: srun'])
def test_values_stay_text(local, run):
    local.write({"t.py": PRINTS, "exp.yaml": f"args: hydra\nvars: {{optim.lr: 1e-3, seed: 07}}\nrun: {run}"})
    text = local.finish("exp.yaml", "-s", "+note=a b $(c) '*", "-s", "~model", "--", "optim.lr=1e-4", "~old")["text"]
    assert json.loads(text) == ["optim.lr=1e-4", "seed=07", "+note=a b $(c) '*", "~model", "~old"]


def test_flags_in_a_sweep_a_later_run_and_a_committed_script(local):
    settings = "args: flags\nrun: python t.py ${args} last; echo loss 1\nmetric: {name: loss, goal: min}"
    local.write({"t.py": PRINTS, "exp.yaml": settings})
    sweep = local.submit("--sweep", "batch-size=8,16")
    assert [log.partition("\n")[0] for log in logs_of(local, sweep["id"], 2)] == [
        '["--batch-size=8", "last"]',
        '["--batch-size=16", "last"]',
    ]
    local.write({"later.yaml": "args: flags\nvars: {batch-size: 1}\nrun: python t.py out-${batch-size}"})
    assert local.finish("later.yaml", "--after", f"{sweep['id']}.best")["text"] == '["out-8", "--batch-size=8"]\n'
    local.hpckit("render", "-o", "job.sh", "-s", "a.b=1", "-s", "lr=2")
    local.call("shellcheck", "job.sh")
    assert local.sh("bash job.sh lr=3").startswith('["--a.b=1", "--lr=3", "last"]')


def test_a_sweep_file_of_wandb_gives_its_values_as_arguments_and_as_config(local):
    cases = [
        ("8", 8), ("true", True), ("no", False), ("null", None), ("1_000", 1000), ("010", 8), ("0.50", 0.5),
        ("'1.10'", "1.10"), ("'12'", "12"), ("!!str 12", "12"), ("None", "None"), ("'True'", "True"),
        ("1.2.3e4", "1.2.3e4"), ("''", ""), (r'''"it's: \"a\"\n\\n & é"''', 'it\'s: "a"\n\\n & é'),
    ]  # fmt: skip
    parameters = ", ".join(f"p.{number}: {{value: {typed} }}" for number, (typed, _) in enumerate(cases))
    parameters += ", lr: {values: [1e-5]}, mixed: {values: ['1', 2]}"
    reads = "import os, yaml; print(json.dumps(yaml.safe_load(open(os.environ['WANDB_SWEEP_PARAM_PATH']))))"
    local.write(
        {"t.py": f"{PRINTS}\n{reads}", "sweep.yaml": f"program: t.py\nmethod: grid\nparameters: {{{parameters}}}"}
    )
    fixed = {f"p.{number}": value for number, (_, value) in enumerate(cases)}
    for log, mixed in zip(logs_of(local, local.submit("sweep.yaml")["id"], 2), ("1", 2), strict=True):
        arguments, config = log.splitlines()
        assert json.loads(arguments) == [
            *(f"--{name}={value}" for name, value in fixed.items()),
            "--lr=1e-5",
            f"--mixed={mixed}",
        ]
        entries = {name: {"value": value} for name, value in (fixed | {"lr": 1e-5, "mixed": mixed}).items()}
        assert config == json.dumps({"wandb_version": 1, **entries})


def test_an_array_of_an_experiment_is_a_sweep(local):
    local.write({"exp.yaml": "run: echo $SLURM_ARRAY_TASK_ID of $SLURM_ARRAY_TASK_COUNT"})
    assert logs_of(local, local.submit("--array", "1-3:2,7%2")["id"], 3) == ["1 of 3\n", "3 of 3\n", "7 of 3\n"]
    assert "name no program" in local.refused("submit", "--", "lr=1", "a.b=2")
    assert "not a list of tasks" in local.refused("submit", "--array", "0..3")


@pytest.mark.parametrize(
    ("keys", "message"),
    [("run: a\nvars: {optim.lr: 1}", "add `args: hydra`"), ("run: a; b\nargs: flags", "Write ${args} where")],
)
def test_mistakes(local, keys, message):
    local.write({"exp.yaml": keys})
    assert message in local.refused("check")


def test_a_multirun_is_one_sweep_with_frozen_configs(slurm):
    slurm.write({"app.py": APP, **CONFIGS})
    slurm.wrap("sbatch", 'exec "$real" --hold "$@"')
    launch = "hydra/launcher=hpckit hydra.launcher.wait=false hydra.launcher.partition=a800 hydra.launcher.gpus=0.5"
    said = slurm.sh(f"python app.py -m {launch} model=small,large optim.lr=2 '+note=\"a b\"'")
    assert "hpckit show app-1" in said
    slurm.write({"conf/model/large.yaml": "width: 0"})
    (slurm.bin / "sbatch").unlink()
    (sweep,) = slurm.json("ps")
    slurm.call("scontrol", "release", *sweep["job_ids"])
    assert logs_of(slurm, "app-1", 2) == ["got 2 8 a b\n", "got 2 64 a b\n"]
    trial = slurm.json("show", "app-1")["trials"][1]
    assert trial["params"]["model"] == "large"
    assert list(Path(trial["workdir"]).glob("multirun/*/*/1/model.pt"))
    assert slurm.completed(*slurm.json("rerun", "app-1.1", "-s", "optim.lr=4"))["text"] == "got 4 64 a b\n"


def test_a_multirun_waits_and_fails_with_its_job(local):
    local.write({"app.py": APP, **CONFIGS})
    launch = "hydra/launcher=hpckit hydra.launcher.timeout_min=5 hydra.sweep.dir=$PWD/conf/runs"
    said = local.sh(f"python app.py -m {launch} optim.lr=1,0 2>&1", code=1)
    assert (local.project / "conf/runs/0/model.pt").exists()
    assert "ZeroDivisionError" in said
    assert local.ended({"id": "app-1"})["trial_states"] == {"COMPLETED": 1, "FAILED": 1}
    (local.project / "conf/runs/0/model.pt").write_text("first")
    (local.project / "conf/runs/0/last.ckpt").touch()
    for flags, files in (([], []), (["--resume"], ["last.ckpt"])):
        folder = Path(local.completed(*local.json("rerun", "app-1.0", *flags))["dir"], "multirun/0")
        assert sorted(path.name for path in folder.glob("*pt")) == [*files, "model.pt"]
    assert (local.project / "conf/runs/0/model.pt").read_text() == "first"


def test_neither_library_is_imported_before_it_is_used(local):
    local.write({"exp.yaml": "args: hydra\nrun: 'true'"})
    assert "hydra" not in local.hpckit("submit", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    plugins = "import hydra_plugins.hpckit_launcher, submitit; submitit.AutoExecutor('x', cluster='debug')"
    imported = local.call("python", "-X", "importtime", "-c", plugins).stderr
    assert not re.search(r"hpckit\.(core|spec)", imported)
