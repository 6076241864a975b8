"""The little of hpckit that jobs use, copied to storage so that an upgrade cannot change a queued job."""

from pathlib import Path

from hpckit.files import short_hash, write_atomically

_HERE = Path(__file__).parent
# The file that is written last shows that the folder is whole.
_SOURCES = {"_hpckit_job.py": _HERE.parent / "job.py", "sitecustomize.py": _HERE / "job_site.py"}


def runtime_folder(storage: Path, create: bool) -> Path:
    texts = {name: source.read_text() for name, source in _SOURCES.items()}
    folder = storage / "runtime" / short_hash("".join(texts.values()))
    if create and not (folder / "sitecustomize.py").exists():
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            write_atomically(folder / name, text, mode=0o444)
    return folder
