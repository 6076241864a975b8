import fcntl
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("support")

from support import images  # noqa: E402
from support.laptop import Laptop  # noqa: E402
from support.minicluster import MiniCluster, free_ports  # noqa: E402
from support.notices import Inbox  # noqa: E402
from support.server import Server  # noqa: E402
from support.site import CLUSTER, SLURM_CONF, Site, need  # noqa: E402

# A shell's `&` ignores Ctrl-C and nohup ignores hang-ups, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")

# The quick tier is the tests under these paths that need no cluster.
QUICK = (
    "tests/unit/",
    "tests/e2e/test_commands.py",
    "tests/e2e/test_earlier_releases.py",
    "tests/e2e/test_life_cycle.py",
)


def pytest_collection_modifyitems(items):
    for item in items:
        is_slurm_case = hasattr(item, "callspec") and item.callspec.params.get("site") == "slurm"
        if item.nodeid.startswith(QUICK) and not is_slurm_case and "shared_folder" not in item.fixturenames:
            item.add_marker(pytest.mark.quick)


@pytest.fixture(scope="session")
def shared_folder():
    """A folder that the test cluster's nodes see."""
    ping = ["scontrol", "ping"]
    up = os.getuid() == 0 and SLURM_CONF.exists()
    up = up and not subprocess.run(ping, env=os.environ | {"SLURM_CONF": SLURM_CONF}, capture_output=True).returncode
    need(up, "real Slurm: run tests/run as root on Debian")
    folder = Path(tempfile.mkdtemp(dir=CLUSTER / "data"))
    folder.chmod(0o755)
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


def _folder_in(parent):
    folder = Path(tempfile.mkdtemp(dir=parent))
    folder.chmod(0o755)
    return folder


@pytest.fixture
def slurm(shared_folder):
    """An ordinary user on the test cluster's login node."""
    site = Site(_folder_in(shared_folder), "researcher", SLURM_CONF)
    yield site
    site.close()


@pytest.fixture
def laptop(request, slurm):
    """A user at the test cluster's laptop, whose `ssh login` leads to `laptop.far`. No cluster is added yet."""
    laptop = Laptop(slurm, **getattr(request, "param", {}))
    yield laptop
    laptop.close()


@pytest.fixture
def lab(laptop):
    """The same, with that login node as the cluster `lab`."""
    laptop.hpckit("cluster", "add", "-y", "lab", "login")
    return laptop


@pytest.fixture
def colleague(shared_folder):
    """Another user of the cluster, who has no hpckit."""
    site = Site(_folder_in(shared_folder), "colleague", SLURM_CONF)
    site.env["PATH"] = "/usr/bin:/bin"
    del site.env["HPCKIT_STORAGE"]
    yield site
    site.close()


@pytest.fixture
def local(tmp_path):
    """Whoever runs the tests, on a machine with no Slurm configured."""
    site = Site(tmp_path.resolve())
    site.env["CUDA_VISIBLE_DEVICES"] = ""
    yield site
    site.close()


@pytest.fixture(params=["local", "slurm"])
def site(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def mini(request, shared_folder):
    """An ordinary user of a cluster that belongs to this test alone, as `mini.cluster`."""
    root = _folder_in(shared_folder)
    cluster = MiniCluster(_folder_in(shared_folder) / "slurm", **getattr(request, "param", {}))
    site = Site(root, "researcher", cluster.conf)
    site.cluster = cluster
    try:
        cluster.start()
        yield site
    finally:
        cluster.close()


@pytest.fixture(scope="session")
def conda_tools():
    """Real conda, mamba and micromamba, kept beside the tests' venv."""
    need(micromamba := shutil.which("micromamba"), "micromamba on PATH")
    prefix = Path(sys.prefix, "conda")
    with open(Path(sys.prefix, "conda.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "has-all-three").exists():
            shutil.rmtree(prefix, ignore_errors=True)
            create = [micromamba, "create", "-qy", "--always-copy", "-p", prefix, "-c", "conda-forge", "conda", "mamba"]
            subprocess.run(create, check=True, capture_output=True)
            shutil.copy(micromamba, prefix / "micromamba")
            (prefix / "has-all-three").touch()
    return {"conda": prefix / "bin/conda", "mamba": prefix / "bin/mamba", "micromamba": prefix / "micromamba"}


@pytest.fixture(scope="session")
def forge_tools():
    """A folder with real Apptainer and pixi, and with image.sif and image.sqsh. It is kept beside the tests' venv."""
    need(micromamba := shutil.which("micromamba"), "micromamba on PATH")
    need(os.path.exists("/usr/lib/python3.11"), "Debian 12, whose programs make the test image")
    folder = Path(sys.prefix, "forge")
    with open(Path(sys.prefix, "forge.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "image.sif").exists():
            shutil.rmtree(folder, ignore_errors=True)
            create = [micromamba, "create", "-qy", "--always-copy", "-p", folder / "env", "-c", "conda-forge"]
            subprocess.run([*create, "apptainer", "pixi"], check=True, capture_output=True)
            (folder / "bin").mkdir()
            for name in ("apptainer", "pixi", "mksquashfs", "unsquashfs", "squashfuse_ll"):
                (folder / "bin" / name).symlink_to(folder / "env/bin" / name)
            with tempfile.TemporaryDirectory() as root:
                os.chmod(root, 0o755)
                subprocess.run(["tar", "-xC", root], input=images.layer(), check=True)
                tools = os.environ | {"PATH": f"{folder}/bin:/usr/bin:/bin"}
                for make in (["mksquashfs", root, "image.sqsh"], ["apptainer", "build", "image.sif", root]):
                    subprocess.run(make, cwd=folder, env=tools, check=True, capture_output=True)
    return folder


@pytest.fixture
def registry(tmp_path):
    need(shutil.which("docker-registry"), "Debian's docker-registry")
    registry = images.Registry(tmp_path, free_ports())
    yield registry
    registry.close()


@pytest.fixture
def server():
    server = Server()
    yield server
    server.close()


@pytest.fixture
def inbox():
    inbox = Inbox()
    yield inbox
    inbox.close()
