"""Downloading a rented machine's files into the local run folder, from the machine or from the Hub."""

import json
import os
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpckit.backends.cloud.ledger import Lease
from hpckit.errors import HpckitError
from hpckit.remote import rsync
from hpckit.remote.ssh import Connection
from hpckit.results.download import download, make_links, safe_files
from hpckit.results.files import ResultFile, describe_left_out
from hpckit.runs.events import note
from hpckit.runs.run import Run
from hpckit.runs.status import Status
from hpckit.spec.project import RECORD_NAME
from hpckit.spec.secrets import hub_token
from hpckit.spec.states import State
from hpckit.standalone.manifest import file_sha256
from hpckit.util.files import is_inside, remove_tree
from hpckit.util.progress import Progress

if TYPE_CHECKING:
    from hpckit.results.repository import PushedRun, Repository

_PROTECTED = (RECORD_NAME,)  # The machine's record of the run must not replace the local one.


def merge_record(run: Run, record: Mapping[str, Any]) -> None:
    """Copy the facts that only the machine's record of the run has into the local record."""
    earlier = record["earlier"] and record["earlier"] | {"job_ids": []}
    if (earlier, record["layout"]) != (run.record["earlier"], run.record["layout"]):
        run.record.update({"earlier": earlier, "layout": record["layout"]})
        run.save()
    code, prepared = run.record["code"], (record["code"] or {}).get("prepared")
    if code and prepared != code.get("prepared"):
        code["prepared"] = prepared
        run.save()


def download_run(
    connection: Connection,
    remote_folder: rsync.RemoteFolder,
    run: Run,
    files: Sequence[ResultFile],
    progress: Progress,
    *,
    verify: bool,
) -> None:
    download(connection, remote_folder, files, run.dir, progress, verify=verify, protected=_PROTECTED)


def restore(run: Run, lease: Lease, progress: Progress) -> Status | None:
    """If the machine has pushed the run, download it from the Hub and return how it ended."""
    if not (target := run.experiment.results):
        return None
    from hpckit.results.repository import Repository

    token = hub_token(lease.source, run.caller)
    hub, folder = Repository(target.push, token), run.dir / ".from-the-hub.tmp"
    if not (exists := hub.exists()) and not token:
        raise HpckitError(f"{lease.name} is gone, and {run.label} should be in {target.push}. Export HF_TOKEN to look.")
    entries = hub.entries() if exists else []
    if not (found := hub.complete([e for e in entries if e.uuid == lease.uuid[:8]])):
        return None
    manifest = hub.manifest(entry := found.pop())
    items = [item for item in manifest.items if is_inside(run.dir, item.path)]
    hub.download(entry, manifest.commit, [item for item in items if not item.link], folder, progress)
    record = json.loads((folder / RECORD_NAME).read_bytes())
    for item in (item for item in safe_files(items, run.dir, _PROTECTED) if not item.link):
        (run.dir / item.path).parent.mkdir(parents=True, exist_ok=True)
        os.replace(folder / item.path, run.dir / item.path)
    make_links(items, run.dir, _PROTECTED)
    remove_tree(folder)
    left_out = dict(manifest.left_out)
    for node in range(1, run.experiment.nodes or 1):
        if parts := hub.complete([e for e in entries if e.uuid == uuid_of_node(lease.uuid, node)[:8]]):
            left_out |= _add_files_of_node(run, node, hub, parts.pop(), folder, progress)
        elif manifest.state == State.COMPLETED:
            left_out[f"nodes/{node}"] = "that node has pushed nothing"
    merge_record(run, record)
    note(run.events_file, "pushed-in-part" if left_out else "pushed", target.push)
    if left_out:
        progress.warn(f"The push of {run.label} lacks:\n{describe_left_out(left_out)}")
    progress.step("fetch", f"{run.label} was downloaded from {target.push} on the Hub")
    return Run(run.dir, record, run.caller).outcome or Status(manifest.state or State.FAILED)


def uuid_of_node(run_uuid: str, node: int) -> str:
    """Return the identity under which a further node of a dstack task pushes its own files."""
    return str(uuid.uuid5(uuid.NAMESPACE_OID, f"{run_uuid} {node}"))


def _add_files_of_node(
    run: Run, node: int, hub: "Repository", entry: "PushedRun", folder: Path, progress: Progress
) -> dict[str, str]:
    """Put the files where shared storage would have them, so that the shards of a checkpoint lie together.

    If an earlier node has another file in that place, this one goes under nodes/N. Return what its push lacks.
    """
    manifest = hub.manifest(entry)
    items = safe_files(manifest.items, run.dir, _PROTECTED)
    files = [item for item in items if not item.link]
    hub.download(entry, manifest.commit, files, folder, progress)
    for item in files:
        target = run.dir / item.path
        if os.path.lexists(target) and not (target.is_file() and file_sha256(target) == item.stamp):
            target = run.dir / "nodes" / str(node) / item.path
        target.parent.mkdir(parents=True, exist_ok=True)
        os.replace(folder / item.path, target)
    make_links([item for item in items if not os.path.lexists(run.dir / item.path)], run.dir, _PROTECTED)
    remove_tree(folder)
    return {f"nodes/{node}/{path}": reason for path, reason in manifest.left_out.items()}
