import json
import os
import subprocess
from pathlib import Path

import pytest
from support.providers import KEY, RunPod, Vast
from support.runpod_spec import check_against_the_spec
from support.site import need


@pytest.fixture
def user(local):
    """Somebody with no Slurm, whose rented machines linger for long enough to be fetched."""
    need(os.getuid() == 0, "root, for the namespaces of rented machines")

    def configure(**partitions):
        local.write({".config/hpckit/config.yaml": json.dumps({"partitions": partitions})}, local.home)

    local.configure = configure
    yield local
    leak = subprocess.run(["grep", "-rlsF", "-e", KEY, "-e", "an-echoed-secret", local.storage], capture_output=True)
    assert not leak.stdout


def _serving(kind, user):
    provider = kind(Path(user.root, kind.name))
    user.env |= provider.env
    yield provider
    provider.close()
    assert not provider.mistakes
    if kind is RunPod:
        check_against_the_spec(provider.exchanges)


@pytest.fixture
def vast(user):
    yield from _serving(Vast, user)


@pytest.fixture
def runpod(user):
    yield from _serving(RunPod, user)


@pytest.fixture(params=["vast", "runpod"])
def cloud(request):
    return request.getfixturevalue(request.param)
