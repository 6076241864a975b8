"""Whether this machine has a Slurm, and which."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from hpckit.errors import HpckitError
from hpckit.slurm.commands import SlurmError, call

_USUAL_FILES = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")
_UNCONFIGURED = re.compile(r"Could not establish a configuration source|unable to status file.*No such file")


def has_slurm() -> bool:
    """True also for a Slurm that is down: a job must never fall back onto a login node."""
    file = _config_file()
    if not shutil.which("sbatch"):
        if file:
            raise HpckitError(
                f"Slurm is set up here ({file}), but sbatch is not on PATH. "
                "Add it, perhaps with `module load slurm`, or use -p local to run on this machine."
            )
        return False
    if file or os.environ.get("SLURM_CONF") or os.environ.get("SLURM_CONF_SERVER"):
        return True
    try:
        call("scontrol", "ping")  # it may have been built with another path, or find its config through DNS
    except SlurmError as error:
        return not _UNCONFIGURED.search(str(error))
    return True


def cluster_name() -> str | None:
    """Read from the config, to spare the controller a call. Clusters that share a home share hpckit's storage."""
    if file := _config_file():
        with suppress(OSError):
            if match := re.search(r"(?im)^\s*ClusterName\s*=\s*([^\s#]+)", file.read_text(errors="replace")):
                return match[1].lower()
    return None


def _config_file() -> Path | None:
    named = os.environ.get("SLURM_CONF")
    return next((Path(file) for file in ([named] if named else _USUAL_FILES) if os.path.isfile(file)), None)
