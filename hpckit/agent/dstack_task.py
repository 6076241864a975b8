"""The command of a dstack task. It runs the job as on any rented machine, and prints its log."""

import json
import os
import signal
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from hpckit.agent.launch import start_job
from hpckit.agent.machine_check import gpu_fault
from hpckit.agent.monitor import JobMonitor
from hpckit.agent.state import read_job
from hpckit.backends.cloud.agent_requests import JobFile
from hpckit.backends.cloud.download import uuid_of_node
from hpckit.backends.cloud.dstack_backend import LAST_LINE
from hpckit.core.status import open_store
from hpckit.errors import HpckitError
from hpckit.runs.logs import LogReader
from hpckit.runs.run import Run
from hpckit.runs.status import Status
from hpckit.snapshot.outputs import load_manifest, outputs
from hpckit.snapshot.sync_note import FileManifest, SentFile, SyncNote
from hpckit.spec.experiment import Experiment
from hpckit.spec.states import State
from hpckit.util import processes
from hpckit.util.caller import LOCAL_CALLER, Caller
from hpckit.util.progress import Lines

_PORT = 29500
_LATER_PAUSES = (30, 60, 120, 120, 120, 120, 0)  # seconds after each further try of a push


class TaskMonitor(JobMonitor):
    """dstack keeps no disk, and its nodes share none. Whatever a node does not push is therefore lost."""

    node = int(os.environ.get("DSTACK_NODE_RANK") or 0)

    @property
    def has_outputs(self) -> bool:
        return any(outputs(self.run, load_manifest(self.run)))

    def _push(self, status: Status) -> bool:
        if self.node and status.state != State.COMPLETED and not self.has_outputs:  # Its exit ends the other nodes.
            return True
        for folder, names, _ in os.walk(self.run.dir, topdown=False):
            if ".cache" in names and "_cache" not in names:  # The Hub accepts no folder named .cache.
                os.rename(f"{folder}/.cache", f"{folder}/_cache")
        return super()._push(status)

    def _run_to_push(self) -> Run:
        """Each further node has its own folder on the Hub."""
        if not self.node:
            return self.run
        record = self.run.record.copy()
        record["uuid"] = uuid_of_node(record["uuid"], self.node)
        part = Run(self.run.dir, record, self.run.caller)
        part.id = f"{self.run.id}-node-{self.node}"
        return part

    def _pauses_between_pushes(self) -> Iterator[int]:
        yield from super()._pauses_between_pushes()
        for pause in _LATER_PAUSES:
            if (self.root / "cancelled").exists():  # dstack is about to kill the task.
                return
            yield pause


def _on_this_node(experiment: Experiment) -> Experiment:
    """dstack runs the task on every node. The variables make the launcher of each node join those of the others."""
    nodes = experiment.nodes or 1
    if nodes == 1:
        return experiment
    node_rank = os.environ["DSTACK_NODE_RANK"]
    place = {
        "HPCKIT_RANK_NODES": str(nodes),
        "SLURM_NODEID": node_rank,
        "WORLD_SIZE": str(nodes * experiment.ranks_per_node),
        "MASTER_ADDR": os.environ["DSTACK_MASTER_NODE_IP"],
        "MASTER_PORT": str(_PORT),
    }
    return replace(experiment, env={**place, **experiment.env}, nodes=None)


def _unpack(storage: Path, offer: FileManifest) -> Path:
    """The note beside the project says that these files were chosen already, whatever .gitignore says."""
    (project := storage / "projects" / "sent" / "project").mkdir(parents=True)
    processes.run(["tar", "--no-same-owner", "-xzf", storage / "project.tgz"], cwd=project, check=True)
    synced = SyncNote({path: SentFile(None, None, path in offer["data"]) for path in (*offer["code"], *offer["data"])})
    synced.take_facts(offer)
    synced.save(project)
    return project


def _run(job: JobFile) -> int:
    store, progress, begun = open_store(LOCAL_CALLER), Lines(), time.monotonic()
    progress.caller = Caller()
    progress.caller.is_rented = True
    experiment = _on_this_node(Experiment.from_json(job["record"]["experiment"]))
    job["record"]["experiment"] = experiment.to_json()
    if fault := gpu_fault(experiment.gpu_count, progress):
        raise HpckitError(f"The machine is of no use: {fault}.")
    project = _unpack(store.root, job.pop("offer"))
    monitor = TaskMonitor(store, start_job(job, project / job["subfolder"], progress))
    monitor.job["limit"] -= time.monotonic() - begun  # dstack counts the set-up too
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: (store.root / "cancelled").touch())
    log, status = LogReader(monitor.run.log), None
    while not status:
        time.sleep(0.5)
        if status := monitor.poll():
            monitor.finish(status)
        sys.stdout.buffer.writelines(log.new_bytes())
        sys.stdout.flush()
    sys.stdout.write(f"\n{LAST_LINE}{json.dumps(status._asdict())}\n")
    return int(status.state != State.COMPLETED)


def main() -> None:
    try:
        sys.exit(_run(read_job(open_store(LOCAL_CALLER).root)))
    except HpckitError as error:
        sys.exit(f"hpckit: {error}")


if __name__ == "__main__":
    main()
