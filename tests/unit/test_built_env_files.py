"""Finding damage in a built env, and choosing wheels for a Mac."""

import os
import platform
import time
from types import SimpleNamespace

import pytest
from packaging import tags

from hpckit.environments import edits, pip_solver
from hpckit.environments.build_context import open_build_context
from hpckit.environments.cache import MARKER, EnvCache
from hpckit.environments.requirements import Requirements
from hpckit.util.files import remove_tree
from hpckit.util.progress import Lines

KEY = "0123456789abcdef"
PACKAGE = "lib/site-packages/a.py"
FILES = ["bin/python", "lib/__pycache__/six.pyc", "lib/six.py", PACKAGE, *(f"lib/pkg/m{n}.py" for n in range(50))]


def install(prefix, _):
    for name in FILES:
        (prefix / name).parent.mkdir(parents=True, exist_ok=True)
        (prefix / name).write_text("x = 1")
    for folder, _, _ in os.walk(prefix):  # as after a build that took longer than a tick of the clock
        os.utime(folder, (1, 1))


def build(cache):
    return cache.build(KEY, "venv", "requirements.txt", install, Lines())


def purge(path):
    path.parent.chmod(0o700)
    remove_tree(path)


@pytest.mark.parametrize("lost", ["lib/six.py", "lib/pkg/m37.py", "lib/pkg", "bin/python", MARKER])
def test_any_loss_is_found_and_the_env_is_left_to_its_jobs(tmp_path, lost):
    cache = EnvCache(tmp_path)
    assert build(cache) == (KEY, True)
    purge(cache.prefix(KEY) / lost)
    rest = sorted(cache.prefix(KEY).rglob("*"))
    assert (cache.find(KEY), cache.earlier_damage(KEY)) == (None, f"has lost {lost}")
    name, _ = build(cache)
    assert sorted(cache.prefix(KEY).rglob("*")) == rest
    assert (cache.prefix(name) / lost).exists()
    cache.remove(KEY)
    assert build(cache) == (name, False)


@pytest.mark.parametrize(
    ("name", "text", "moment"),
    [(PACKAGE, "x = 2", 5), (PACKAGE, "x = 22", None), ("lib/site-packages/added.pth", "", 5)],
    ids=["same size", "same time", "added"],
)
def test_an_edit_is_found(tmp_path, name, text, moment):
    build(cache := EnvCache(tmp_path))
    file, before = cache.prefix(KEY) / name, (cache.prefix(KEY) / PACKAGE).stat().st_mtime_ns
    if name != PACKAGE:  # The file system's clock may not tick between the build and the edit.
        os.utime(edits.record_file(cache.prefix(KEY)), (time.time() - 1,) * 2)
    for path in (file.parent, cache.prefix(KEY) / PACKAGE):
        path.chmod(0o700)
    file.write_text(text)
    os.utime(file, ns=(moment or before,) * 2)
    assert cache.damage(KEY) == f"was changed in {name}"
    if name == PACKAGE:  # No folder has changed, so a submit does not look. A job that opens the file leaves this sign.
        assert cache.find(KEY) == KEY
        os.utime(edits.record_file(cache.prefix(KEY)), (0, 0))
    assert (cache.find(KEY), cache.earlier_damage(KEY)) == (None, f"was changed in {name}")
    assert (cache.prefix(build(cache)[0]) / PACKAGE).read_text() == "x = 1"


def test_an_env_with_no_record_of_its_files_is_judged_by_their_times(tmp_path):
    build(cache := EnvCache(tmp_path))
    edits.record_file(cache.prefix(KEY)).unlink()
    later = (cache.built_at(KEY) + 3600,) * 2
    os.utime(cache.prefix(KEY) / MARKER, later)
    assert cache.find(KEY) == KEY
    os.utime(cache.prefix(KEY) / PACKAGE, later)
    assert cache.damage(KEY) == f"was changed in {PACKAGE}"


def test_touching_an_env_or_purging_its_bytecode_is_no_damage(tmp_path, monkeypatch):
    build(cache := EnvCache(tmp_path))
    purge(cache.prefix(KEY) / "lib/__pycache__")
    for path in cache.prefix(KEY).rglob("*"):
        os.utime(path, (5, 5))
    assert cache.find(KEY) == KEY
    monkeypatch.setattr(edits, "file_hash", lambda path: pytest.fail(f"{path} was read again"))
    assert cache.find(KEY) == KEY


def test_a_killed_build_is_replaced_where_it_is(tmp_path):
    cache = EnvCache(tmp_path)
    if not (child := os.fork()):
        cache.build(KEY, "venv", "requirements.txt", lambda *_: os._exit(0), Lines())
    os.waitpid(child, 0)
    assert (cache.keys(), cache.earlier_damage(KEY)) == ([KEY], None)
    assert build(cache) == (KEY, True)


def test_a_mac_gets_the_wheels_of_its_own_release(tmp_path, server, monkeypatch):
    server.add_wheel("tiny", "1.0", "py3-none-macosx_11_0_arm64")
    server.add_wheel("tiny", "2.0", "py3-none-macosx_14_0_arm64")
    server.add_wheel("tiny", "3.0", "py3-none-macosx_26_0_arm64")
    monkeypatch.delenv("MACOSX_DEPLOYMENT_TARGET", raising=False)
    monkeypatch.setattr(platform, "mac_ver", lambda: ("15.3.1", ("", "", ""), "arm64"))
    monkeypatch.setattr(pip_solver, "this_platform", lambda: "osx-arm64")
    monkeypatch.setattr(tags, "platform_tags", lambda: tags.mac_platforms((15, 0), "arm64"))
    python = SimpleNamespace(name="python", version=platform.python_version(), dependencies={})
    config = SimpleNamespace(storage=tmp_path, mirrors={"pip": f"{server.mirror}/simple"})
    with open_build_context(config, [], Lines()) as context:
        (entry,) = pip_solver.solve_with_uv(Requirements(["tiny"]), [python], tmp_path / "env.yml", context)
    assert entry["version"] == "2.0"
