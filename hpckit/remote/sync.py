"""Bringing a host's copy of the project up to date. `project_copy` is the other end."""

import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from hpckit.errors import InputError
from hpckit.remote import rsync
from hpckit.remote.file_list import FileList, signature
from hpckit.remote.messages import RemoteFile, Sent, SyncPlan, WillSend
from hpckit.remote.server_process import ServerProcess
from hpckit.remote.upload import OnEdit, Policy
from hpckit.spec.hosts import HostConfig
from hpckit.spec.units import describe_bytes, listed, plural
from hpckit.standalone.manifest import file_sha256
from hpckit.util.files import is_inside
from hpckit.util.progress import Progress

ASKS_ABOVE = 5 * 1024**3  # bytes


def sync(server: ServerProcess, files: FileList, plan: SyncPlan, policy: Policy, progress: Progress) -> None:
    name, remote, offered = (
        server.connection.host.name,
        rsync.RemoteFolder(plan.folder, plan.rsync),
        files.code | files.data,
    )
    alike = {path: offered[path] for path, copy in plan.doubtful.items() if _is_alike(files, path, copy)}
    edited = {path: copy for path, copy in sorted(plan.doubtful.items()) if path not in alike and path in files.code}
    other_data = plan.doubtful.keys() - alike.keys() - edited.keys()
    both = sorted(path for path in other_data if plan.doubtful[path].original_changed)
    if both and policy.on_edit is OnEdit.REFUSE:
        raise InputError(
            f"This data was changed both here and on {name}: {listed(both)}. "
            f"To send yours, remove it in {remote.path}. To use the one on {name}, add --skip-data."
        )
    if kept := sorted({*plan.blocked, *other_data}):
        progress.warn(
            f"{name} has its own {listed(kept)}, which is kept and used. To send yours, remove it in {remote.path}"
        )
    to_send = [*plan.to_send, *(edited if policy.on_edit is OnEdit.REPLACE else ())]
    if policy.on_edit is OnEdit.PULL:
        alike |= _pull(server, files.project, remote, edited | plan.made_there, progress)
    elif edited and policy.on_edit is not OnEdit.REPLACE:
        _report_edits(edited, server.connection.host, policy, progress)

    sizes = {path: offered[path][0] for path in to_send}
    amount = f"{plural(len(sizes), 'file')}, {describe_bytes(sum(sizes.values()))}"
    if not policy.is_agreed:
        agree_to_send(list(sizes.values()), name, progress)
    gone = [path for path in plan.left_over if not os.path.lexists(files.project / path)]
    history = files.git_files(progress) if plan.needs_git else {}
    server.channel.send(WillSend(to_send, gone if policy.prunes else [], dict(history)))
    if sizes:
        rsync.send(server.connection, files.project, remote, sizes, progress)
    progress.step("sync", f"{amount}, sent to {name}" if sizes else f"{name} is up to date")
    if skipped := files.describe_skipped():
        progress.step("skip", skipped)
    for warning in files.warnings:
        progress.warn(warning)
    if gone and policy.prunes:
        progress.step("prune", f"deleted on {name}: {listed(gone)}")
    elif gone and not files.skips_data:
        progress.warn(f"Gone here, but {name} still keeps it: {listed(gone)}. To delete it: hpckit sync --prune")
    server.channel.send(Sent(to_send, alike))


def agree_to_send(sizes: Sequence[int], name: str, progress: Progress) -> None:
    amount = f"{plural(len(sizes), 'file')}, {describe_bytes(sum(sizes))}"
    if sum(sizes) > ASKS_ABOVE and not progress.confirm(f"Send {amount}, to {name}?"):
        raise InputError(
            f"This would send {amount}, to {name}. To agree, add -y. "
            "To send less, add --skip-data, or list only the data that the job needs under `inputs`."
        )


def _is_alike(files: FileList, path: str, copy: RemoteFile) -> bool:
    return bool(copy.digest) and bool(file_sha256(files.project / path) == copy.digest)


def _report_edits(edited: Mapping[str, RemoteFile], host: HostConfig, policy: Policy, progress: Progress) -> None:
    both = [path for path, copy in edited.items() if copy.original_changed]
    if both and policy.on_edit is OnEdit.REFUSE:
        raise InputError(
            f"Changed both here and on {host.name}: {listed(both)}. "
            "`hpckit sync --pull` fetches that version to merge, and `hpckit sync --force` replaces it."
        )
    fix = "It is downloaded when the session ends." if host.rented else "Fetch it: hpckit sync --pull"
    progress.warn(f"Edited on {host.name}: {listed(list(edited))}. That version is used. {fix}")


def _pull(
    server: ServerProcess,
    project: Path,
    remote: rsync.RemoteFolder,
    copies: Mapping[str, RemoteFile],
    progress: Progress,
) -> dict[str, list[int]]:
    """Download the code that was edited on the host. Returns the files that are now the same at both ends."""
    name, pulled = server.connection.host.name, {}
    copies = {path: copy for path, copy in copies.items() if copy.digest and is_inside(project, path)}
    if not copies:
        progress.step("pull", f"no code was edited on {name}")
        return {}
    with tempfile.TemporaryDirectory() as folder:
        rsync.fetch(
            server.connection, remote, Path(folder), {path: copy.size for path, copy in copies.items()}, progress
        )
        for path, copy in copies.items():
            target = project / path
            if target.is_file() and file_sha256(target) == copy.digest:
                continue
            target.parent.mkdir(parents=True, exist_ok=True)
            if os.path.lexists(target) and copy.original_changed:
                shutil.copy(Path(folder, path), f"{target}.{name}")
                progress.warn(f"{path} was changed here too. Merge {path}.{name} into it, then: hpckit sync --force")
            else:
                shutil.copy(Path(folder, path), target)
                pulled[path] = signature(target.stat())
                progress.step("pull", path)
    return pulled
