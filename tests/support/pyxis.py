"""Stand-ins for Pyxis and Enroot. They accept the options that those document, and have Apptainer do the work.

As a program, this file is `srun` or `enroot`, as its first argument says.
"""

import os
import re
import shutil
import sys
from pathlib import Path

_FLAGS = {"--no-container-mount-home", "--no-container-remap-root", "--no-container-entrypoint", "--container-readonly"}


def install(site, forge_tools):
    """Apptainer itself is not on the site's PATH."""
    site.env["PATH"] = site.env["PATH"].replace(f":{forge_tools}/bin", "")
    shutil.copy(__file__, site.bin / "stand_in.py")
    for name in ("srun", "enroot"):
        (site.bin / name).write_text(
            f'#!/bin/sh\nexec /usr/bin/python3 -I {site.bin}/stand_in.py {name} {forge_tools} "$@"\n'
        )
        (site.bin / name).chmod(0o755)


def _apptainer(tools, image, mounts):
    """Enroot reads a mount as a line of fstab, in which a space ends a field."""
    assert not any(" " in mount for mount in mounts), mounts
    binds = [f"--bind={mount}".replace("\\040", " ") for mount in mounts if mount != "/tmp"]
    command = ["env", f"PATH={tools}/bin:/usr/bin", "apptainer", "--silent", "exec", "--no-mount=home,cwd", "--pwd=/"]
    return [*command, *binds, image]


def _srun(tools, words):
    if words == ["--help"]:
        print("      --container-image=[USER@][REGISTRY#]IMAGE[:TAG]|PATH")
        return
    count = next((number for number, word in enumerate(words) if not word.startswith("-")), len(words))
    own = dict(word.partition("=")[::2] for word in words[:count] if "container-" in word)
    others, command = [word for word in words[:count] if "container-" not in word], words[count:]
    if own:
        assert own.keys() == {"--container-image", "--container-mounts", *_FLAGS}, own
        wants_gpus = (
            os.environ["NVIDIA_VISIBLE_DEVICES"] == "all" and "compute" in os.environ["NVIDIA_DRIVER_CAPABILITIES"]
        )
        assert wants_gpus == bool(os.environ.get("SLURM_JOB_GPUS"))
        command = _apptainer(tools, own["--container-image"], own["--container-mounts"].split(",")) + command
    os.execv("/usr/bin/srun", ["srun", *others, *command])


def _enroot(tools, words):
    if words[0] == "import":
        _, option, image, address = words
        assert option == "--output"
        assert re.fullmatch(r"docker://[^#/@]+#[a-z0-9/._-]+:[\w.:-]+", address)
        shutil.copy(f"{tools}/image.sqsh", image)
        Path.home().joinpath("imported").write_text(address)
        return
    assert words.pop(0) == "start"
    option, rc, *words = words
    assert (option, Path(rc).read_text()) == ("--rc", 'exec "$@"\n')
    mounts, kept = [], {}
    while words[0] in ("--mount", "--env"):
        option, value, *words = words
        if option == "--mount":
            mounts.append(re.sub(r":x-create=auto,rbind$", "", value.replace("x-create=auto,rbind,", "")))
        else:
            kept[value] = os.environ.get(value, "").partition("\n")[0]  # Enroot keeps them in a file, line by line.
    os.execve("/usr/bin/env", _apptainer(tools, words[0], mounts) + words[1:], kept)


if __name__ == "__main__":
    {"srun": _srun, "enroot": _enroot}[sys.argv[1]](sys.argv[2], sys.argv[3:])
