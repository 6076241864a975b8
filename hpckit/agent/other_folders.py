"""What a job has written outside the /workspace of a rented machine."""

import sys
from pathlib import Path

import psutil

from hpckit.results import cloud_files

# Programs also keep their checkpoints under .cache and .local/share, so there only the known tools' folders stay.
_OF_TOOLS = {
    "": ".aws .azure .cargo .conda .config .cupy .cursor-server .docker .dstack .gnupg .ipython .jupyter .kaggle .kube "
    ".mamba .npm .nv .pixi .pki .rustup .ssh .triton .vscode-server anaconda3 micromamba miniconda3 miniforge3",
    ".cache": "Microsoft conda flashinfer fontconfig hpckit huggingface jedi kagglehub matplotlib modelscope pip "
    "pypoetry rattler torch torch_extensions uv vllm wandb",
    ".local": "bin lib state",
    ".local/share": "hpckit jupyter mamba uv virtualenv wandb",
}
# These hold the system, the provider's own files, and temporary files.
_OF_THE_SYSTEM = "bin boot dev dstack etc lib lib32 lib64 libx32 opt/conda opt/nvidia proc run sbin sys tmp usr var"


def gather_home(root: Path, since: float, into: Path) -> None:
    """`root` is the run's storage, in /workspace."""
    home = Path.home().resolve()
    if root.is_relative_to(home) or home.is_relative_to(root.parent):  # then it is gathered with /workspace
        return
    tools = [home / parent / name for parent, names in _OF_TOOLS.items() for name in names.split()]
    cloud_files.collect_written_files(home, since, into, besides=[*tools, home / ".cache"])
    # The Hub accepts no folder named .cache.
    cloud_files.collect_written_files(home / ".cache", since, into / "_cache", besides=tools)
    _remove_hidden_files(into)


def gather_elsewhere(root: Path, since: float, into: Path) -> None:
    """The job runs as root, so a path that was meant for another machine, such as /scratch/ada, works here too."""
    top = Path("/")
    others = [root.parent, Path.home().resolve(), Path(sys.base_prefix), *top.glob(".*")]
    others += [top / name for name in _OF_THE_SYSTEM.split()]
    # A volume outlives the machine, and other machines may write to it, so nothing is taken from one.
    others += [Path(disk.mountpoint) for disk in psutil.disk_partitions(all=True)]
    cloud_files.collect_written_files(top, since, into, besides=others)
    _remove_hidden_files(into)


def _remove_hidden_files(folder: Path) -> None:
    """Hidden files at the top are the shell's history and tools' settings and logins, such as .netrc."""
    for path in folder.glob(".*"):
        if not path.is_dir():
            path.unlink()
    if folder.is_dir() and not any(folder.iterdir()):
        folder.rmdir()
