"""Which kind of environment an experiment gets, and the keys under which built ones are stored."""

from types import SimpleNamespace

import pytest

from hpckit.environments import lockfile, uv, venv
from hpckit.environments.builder import BuildOptions
from hpckit.environments.registry import environment_for
from hpckit.spec.env_files import EnvSpec
from hpckit.spec.experiment import Experiment
from hpckit.spec.site import Site
from hpckit.util.progress import Lines

FILES = {
    "requirements.txt": "six==1.16.0  # a comment\n",
    "uv.lock": "version = 1\n",
    "conda-lock.yml": "metadata:\n  content_hash: {}\npackage:\n- {name: six, platform: linux-64}\n",
}


@pytest.mark.parametrize(
    ("keys", "kind", "must_build", "can_build"),
    [
        ({}, "Inherited", False, False),
        ({"pip": ("six",)}, "ImagePython", False, False),
        ({"conda": "mine", "pip": ("six",)}, "Conda", False, False),
        ({"conda": "llm"}, "Conda", False, True),
        ({"conda": "./env.yml"}, "Conda", True, True),
        ({"venv": ".venv"}, "Venv", False, False),
        ({"venv": "requirements.txt"}, "Venv", True, True),
        ({"venv": "sub/uv.lock"}, "UvLock", True, True),
        ({"conda": {"value": "./pixi.toml", "environment": "cuda"}}, "Pixi", True, True),
        ({"container": "docker://ubuntu", "pip": ("six",)}, "Container", True, True),
        ({"container": "a.sif"}, "Container", False, False),
    ],
)
def test_the_kind(keys, kind, must_build, can_build):
    found = environment_for(Experiment.from_json({"name": "name", "run": "true", **keys}))
    assert (type(found).__name__, found.must_build, found.can_build) == (kind, must_build, can_build)


@pytest.mark.parametrize(
    ("key", "file", "expected"),
    [
        ("venv", "requirements.txt", "a819afa7c13f86a9"),
        ("venv", "uv.lock", "385bb47a1160b406"),
        ("conda", "conda-lock.yml", "cc3f463641a8618e"),
    ],
)
def test_envs_that_release_0_4_built_are_still_found(tmp_path, monkeypatch, key, file, expected):
    for module in (lockfile, uv, venv):
        monkeypatch.setattr(module, "this_platform", lambda: "linux-64")
    (tmp_path / file).write_text(FILES[file])
    project = SimpleNamespace(root=tmp_path, folder=tmp_path)
    options = BuildOptions(SimpleNamespace(storage=tmp_path), ["python/3.12"], None, Site(), Lines(), project)
    assert (
        environment_for(Experiment("name", "true", **{key: EnvSpec(file)})).builder(tmp_path, options).key() == expected
    )
