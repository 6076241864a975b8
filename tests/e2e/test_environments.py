"""Modules, venvs and conda envs, under `submit` and in a rendered script."""

import sys

import pytest


def both_ways(site, **options):
    """The logs of the submitted job and of the rendered script."""
    site.hpckit("render", "-o", "job.sbatch")
    site.call("sbatch", "--wait", "job.sbatch", **options)
    (log,) = site.project.glob("*.out")
    return [site.finish(**options)["text"], log.read_text()]


def test_modules_load_in_a_shell_that_has_no_module_command(slurm):
    slurm.write({"modules/cuda/12.4.lua": 'setenv("CUDA_HOME", "/opt/cuda-12.4")'}, slurm.home)
    slurm.write({"exp.yaml": "modules: [cuda/12.4]\nrun: echo $CUDA_HOME"})
    slurm.env["MODULEPATH"] = str(slurm.home / "modules")
    assert both_ways(slurm) == ["/opt/cuda-12.4\n"] * 2
    slurm.write({"exp.yaml": "modules: [cuda/13]\nrun: echo ran"})
    assert "ran" not in slurm.hpckit("submit", "--follow", code=1).stdout.split()
    assert slurm.json("why")["advice"] == "module spider cuda"


def test_a_venv(slurm):
    slurm.write({"exp.yaml": "venv: my $venv\nrun: python -c 'import sys; print(sys.prefix)'"})
    slurm.call(sys.executable, "-m", "venv", "--without-pip", "my $venv")
    assert both_ways(slurm) == [f"{slurm.project}/my $venv\n"] * 2


@pytest.mark.parametrize("tool", ["conda", "micromamba"])
@pytest.mark.parametrize("named", ["ml", "~/envs/ml"])
def test_an_existing_conda_env(slurm, conda_tools, tool, named):
    slurm.env |= {"CONDA_EXE" if tool == "conda" else "MAMBA_EXE": str(conda_tools[tool])}
    slurm.env |= {"CONDA_ENVS_PATH": str(slurm.home / "envs"), "MAMBA_ROOT_PREFIX": str(slurm.home)}
    slurm.call(conda_tools[tool], "create", "-qy", "--offline", "-p", slurm.home / "envs/ml")
    slurm.write({"envs/ml/etc/conda/activate.d/a.sh": 'export HOOK="ran$NEVER_SET"'}, slurm.home)
    slurm.write({"exp.yaml": f"conda: {named}\nrun: echo $HOOK ${{PATH%%:*}}"})
    assert both_ways(slurm) == [f"ran {slurm.home}/envs/ml/bin\n"] * 2
    slurm.write({"exp.yaml": "conda: mll\nrun: echo ran"})
    assert "no conda env called mll. Did you mean ml?" in slurm.refused("submit")
    assert "ran" not in slurm.hpckit("submit", "--follow", "--no-check", code=1).stdout.split()
    assert slurm.json("why")["cause"] == "environment_not_found"


@pytest.mark.parametrize("command", ["prepare", "check"])
@pytest.mark.parametrize(("key", "message"), [("venv: .venv", "no venv environment"), ("conda: nope", "conda")])
def test_a_missing_env_is_noticed(local, command, key, message):
    local.write({"exp.yaml": f"{key}\nrun: 'true'"})
    assert message in local.refused(command)
