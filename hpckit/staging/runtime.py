"""The little of hpckit that jobs use, copied to storage so that an upgrade cannot change a queued job."""

from pathlib import Path

from hpckit.files import short_hash, write_atomically


def runtime_folder(storage: Path, create: bool) -> Path:
    text = Path(__file__).with_name("job_site.py").read_text()
    file = storage / "runtime" / short_hash(text) / "sitecustomize.py"
    if create and not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, text, mode=0o444)
    return file.parent
