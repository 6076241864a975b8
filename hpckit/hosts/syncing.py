"""Bringing a host's copy of the project up to date. `mirror` is the other end."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from hpckit.errors import InputError
from hpckit.files import file_digest, is_inside
from hpckit.hosts import rsync
from hpckit.hosts.calling import Call
from hpckit.hosts.offer import Offer
from hpckit.progress import Progress
from hpckit.spec.units import describe_bytes, plural
from hpckit.staging.gaps import some

ASKS_ABOVE = 5 * 1024**3  # bytes
# What to do about code that was edited on the host: refuse if it was here too, keep it, replace it, or fetch it.
OnEdit = Literal["refuse", "keep", "force", "pull"]


def sync(call: Call, offer: Offer, plan: Mapping[str, Any], on_edit: OnEdit, progress: Progress) -> None:
    name, far, offered = call.connection.host.name, rsync.FarFolder(*plan["folder"]), offer.code | offer.data
    same = {path for path, there in plan["doubtful"].items() if _is_same(offer.project / path, there)}
    edited = {
        path: there for path, there in sorted(plan["doubtful"].items()) if path not in same and path in offer.code
    }
    if own := sorted({*plan["blocked"], *(plan["doubtful"].keys() - same - edited.keys())}):
        progress.warn(f"{name} has its own {some(own)}, which is kept and used.")
    to_send = [*plan["send"], *(edited if on_edit == "force" else ())]
    if on_edit == "pull":
        _pull(call, offer.project, far, edited | plan["made_there"], progress)
    elif edited and on_edit != "force":
        _point_out(edited, name, on_edit, progress)

    sizes = {path: offered[path][0] for path in to_send}
    amount = f"{plural(len(sizes), 'file')}, {describe_bytes(sum(sizes.values()))}"
    if sum(sizes.values()) > ASKS_ABOVE and not progress.confirm(f"Send {amount}, to {name}?"):
        raise InputError(f"This would send {amount}, to {name}. Agree with -y, or send less: --skip-data, or `inputs`.")
    deleted = [path for path in plan["unoffered"] if _was_deleted(offer, path)]
    call.wire.send("expect", {"paths": to_send, "deleted": deleted})
    if sizes:
        rsync.send(call.connection, offer.project, far, sizes, progress)
    progress.step("sync", f"{amount}, sent to {name}" if sizes else f"{name} is up to date")
    if skipped := offer.describe_skipped():
        progress.step("skip", skipped)
    if named := offer.named_but_skipped():
        progress.warn(
            f"The command names {some(list(named))}, which is not sent. If the job reads it, list it under `inputs`."
        )
    call.wire.send("received", [*to_send, *same])


def _is_same(file: Path, there: Mapping[str, Any]) -> bool:
    status = file.stat()
    if status.st_size != there["size"]:
        return False
    return bool(file_digest(file) == there["digest"] if there["digest"] else int(status.st_mtime) == there["mtime"])


def _was_deleted(offer: Offer, path: str) -> bool:
    """Not if the whole input is missing here: it may have been removed to make room, once the host had it."""
    is_covered = any(str(parent) in offer.data_folders for parent in Path(path).parents)
    return is_covered and not os.path.lexists(offer.project / path)


def _point_out(edited: Mapping[str, Any], name: str, on_edit: OnEdit, progress: Progress) -> None:
    both = [path for path, there in edited.items() if there["is_changed_there"]]
    if both and on_edit == "refuse":
        raise InputError(
            f"{some(both)} was changed both here and on {name}. "
            "`hpckit sync --pull` fetches that version to merge, and `hpckit sync --force` replaces it."
        )
    progress.warn(f"{some(list(edited))} was edited on {name}, and that version is used. Fetch it: hpckit sync --pull")


def _pull(call: Call, project: Path, far: rsync.FarFolder, files: Mapping[str, Any], progress: Progress) -> None:
    name = call.connection.host.name
    files = {path: there for path, there in files.items() if there["digest"] and is_inside(project, path)}
    with tempfile.TemporaryDirectory() as folder:
        if files:
            rsync.fetch(call.connection, far, Path(folder), {path: f["size"] for path, f in files.items()}, progress)
        for path, there in files.items():
            target = project / path
            clashes = os.path.lexists(target) and there.get("is_changed_there", True)
            if clashes and target.is_file() and file_digest(target) == there["digest"]:
                continue
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(Path(folder, path), f"{target}.{name}" if clashes else target)
            if clashes:
                progress.warn(f"{path} was changed here too. Merge {path}.{name} into it, then: hpckit sync --force")
            else:
                progress.step("pull", path)
    if not files:
        progress.step("pull", f"nothing was edited on {name}")
