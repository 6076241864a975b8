"""Copies the parts of hpckit that jobs use to storage, so that an upgrade cannot change a queued job."""

import os
from pathlib import Path

from hpckit.util.files import data_folder, keep_from_purge, short_hash, write_atomically

_PACKAGE = Path(__file__).parent.parent
_STANDALONE = _PACKAGE / "standalone"
_SOURCES = {
    "_hpckit_job.py": _PACKAGE / "job.py",
    "_hpckit_sampler.py": _STANDALONE / "sampler.py",
    **{
        f"_hpckit_{name}.py": _STANDALONE / f"{name}.py"
        for name in ("monitor", "progress", "silence", "stacks", "start_over")
    },
    "_hpckit_profiler.py": _STANDALONE / "profiler.py",
    "_hpckit_call.py": _STANDALONE / "executor_call.py",
    "_hpckit_manifest.py": _STANDALONE / "manifest.py",
    "_hpckit_tree.py": _STANDALONE / "work_tree.py",
    "_hpckit_git_folders.py": _STANDALONE / "git_folders.py",
    "_hpckit_taken.py": _STANDALONE / "taken.py",
    "_hpckit_earlier_outputs.py": _STANDALONE / "earlier_outputs.py",
    "_hpckit_copy_on_write.py": _STANDALONE / "copy_on_write.py",
    "_hpckit_compiled_writers.py": _STANDALONE / "compiled_writers.py",
    "_hpckit_packages.py": _STANDALONE / "packages.py",
    "_hpckit_audit_hook.py": _STANDALONE / "audit_hook.py",
    "bash_env.sh": data_folder("sbatch_templates") / "bash_env.sh",
    "sitecustomize.py": _STANDALONE / "python_startup.py",
}
_MAIN = "import importlib, sys\nimportlib.import_module(sys.argv[1]).main(*sys.argv[2:])\n"


def runtime_folder(storage: Path, create: bool) -> Path:
    """Returns the folder of the few files that run in the user's own Python and bash."""
    texts = {name: source.read_text() for name, source in _SOURCES.items()}
    folder = storage / "runtime" / short_hash("".join(texts.values()))
    for name, text in texts.items():
        if create and not _refresh_if_present(folder / name):
            folder.mkdir(parents=True, exist_ok=True)
            write_atomically(folder / name, text, mode=0o444)
    return folder


def program_archive(storage: Path, create: bool) -> Path:
    """Returns hpckit's code as one zip file. A job runs it with hpckit's Python: `python ZIP MODULE ARGUMENT...`."""
    package = str(_PACKAGE)
    folders = (entry for entry in os.walk(package) if not entry[0].startswith(f"{package}/trainers"))
    sources = sorted(f"{folder}/{name}" for folder, _, names in folders for name in names if name.endswith(".py"))
    # The name comes from sizes and times, because reading hundreds of files is slow on shared storage.
    statuses = {path: os.stat(path) for path in sources}
    stamps = [(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for path, status in statuses.items()]
    archive = storage / "runtime" / f"{short_hash(ascii(stamps))}.zip"
    if create and not _refresh_if_present(archive):
        import io
        import zipfile

        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as zipped:
            zipped.writestr("__main__.py", _MAIN)
            for path in sources:
                zipped.writestr(f"hpckit{path.removeprefix(package)}", Path(path).read_bytes())
        archive.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(archive, buffer.getvalue(), mode=0o444)
    return archive


def _refresh_if_present(file: Path) -> bool:
    try:
        keep_from_purge(file)
    except FileNotFoundError:
        return False
    return True
