"""Runs as dstack tasks. hpckit cannot log in there, so a task takes all its files along, and reports in its log."""

import json
import tarfile
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import yaml

from hpckit.backends.base import Need, Plan
from hpckit.backends.cloud import download, gpus, machines
from hpckit.backends.cloud.agent_requests import JobFile
from hpckit.backends.cloud.dstack import ANOTHER_NODE_FAILED, Dstack
from hpckit.backends.cloud.ledger import Lease, Ledger, Phase
from hpckit.backends.cloud.lifecycle import Action, Report, next_action
from hpckit.backends.cloud.orders import Orders
from hpckit.backends.cloud.provider import Account, Machine, MachineState, Unclear
from hpckit.backends.cloud.providers import checked_credentials
from hpckit.backends.cloud.quote import Quote
from hpckit.backends.cloud.renting import RentingBackend
from hpckit.backends.request import JobRequest
from hpckit.backends.table import DSTACK
from hpckit.errors import HpckitError, InputError
from hpckit.remote import build
from hpckit.remote.file_list import FileList
from hpckit.remote.install import script_command, setup_input
from hpckit.runs.run import CANCEL_NAME, Run
from hpckit.runs.status import Status
from hpckit.spec.problems import Problems
from hpckit.spec.states import State
from hpckit.spec.units import describe_bytes
from hpckit.util.files import data_folder, write_atomically
from hpckit.util.progress import Progress

LAST_LINE = "hpckit-ended "  # and the job's status, as JSON
LARGEST_PROJECT = 2 * 1000**2  # bytes, packed: dstack's limit
# Megabytes for each GPU. Docker's 64 MB break data loaders and NCCL. It is a limit, and reserves nothing.
_SHARED_MEMORY = 16 * 1024
_LONGEST_START = 3600  # seconds
_FLEET = (
    "printf 'type: fleet\\nname: {}\\nnodes: 0..2\\nidle_duration: 0s\\n' >fleet.dstack.yml"
    " && dstack apply -f fleet.dstack.yml"
)
_ENDINGS = {
    "failed_to_start_due_to_no_capacity": (State.FAILED, "NoCapacity"),
    "interrupted_by_no_capacity": (State.PREEMPTED, "Outbid"),
    "max_duration_exceeded": (State.TIMEOUT, "RentalLimit"),
    "instance_unreachable": (State.NODE_FAIL, "MachineGone"),
    ANOTHER_NODE_FAILED: (State.FAILED, "AnotherNodeFailed"),
    **dict.fromkeys(("stopped_by_user", "aborted_by_user"), (State.CANCELLED, None)),
}


class DstackBackend(RentingBackend):
    name = DSTACK

    def check(self, request: JobRequest, problems: Problems) -> JobRequest:
        experiment = request.experiment
        is_plain_torchrun = experiment.launcher == "torchrun" and not (experiment.sweep or experiment.may_restart)
        if (experiment.nodes or 1) > 1 and not is_plain_torchrun:
            problems.add(
                request.where("nodes"),
                "on dstack, several nodes need `launcher: torchrun`, and no sweep, `requeue` or `recover`.",
            )
        return super().check(request, problems)

    def _check_account(self, account: Account) -> None:
        assert isinstance(account, Dstack)
        if not account.has_fleet():
            fleet = account.cloud.fleet
            lack = f"no fleet {fleet}" if fleet else "no fleet"
            raise InputError(f"dstack has {lack}, so the run would fail. Make one:\n  {_FLEET.format(fleet or 'pool')}")

    def _check_files(self, files: FileList, plan: Plan) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            _pack_project(files, Path(scratch, "project.tgz"))

    def _launch(self, plan: Plan, files: FileList, orders: Orders) -> None:
        dstack, quote = orders.account, orders.quote
        assert isinstance(dstack, Dstack)
        dstack.variables |= plan.secrets
        with tempfile.TemporaryDirectory() as folder:
            _pack_project(files, Path(folder, "project.tgz"))
            lease = orders.new_lease(quote.offers[0])
            lease.id, lease.phase = lease.label, Phase.LAUNCHED  # dstack starts the job by itself
            job = self._job(plan, orders.run, lease)
            job["offer"] = files.to_json()
            task = _write_task(Path(folder), lease, quote, job, plan.secrets)
            orders.place(lease, gpus.image_for(lease.offer, quote.image).name, partial(dstack.apply, task, lease.label))
        _wait_for_start(dstack, orders, lease)

    def _take_steps(self, run: Run, lease: Lease, need: Need) -> Status:
        dstack = _open(lease)
        return _follow(run, lease, dstack, machines.look_up(dstack, lease), self.progress)

    def cancel(self, runs: Sequence[Run]) -> None:
        for run in runs:
            lease = self.ledger.of_run(run)
            if lease and run.experiment.results and lease.last_seen.started:
                self._confirm_loss(run)
        super().cancel(runs)

    def _confirm_loss(self, run: Run) -> None:
        loss = f"dstack gives {run.label} 10 seconds to push its results, and what is not pushed by then is lost."
        if not (self.progress.is_interactive and self.progress.confirm(f"{loss} Cancel it?")):
            raise HpckitError(
                f"No run on dstack was cancelled. {loss} Agree on a terminal, "
                f"or discard its results: hpckit cloud reap -y {run.id}"
            )

    def _cancel_now(self, lease: Lease) -> None:
        _open(lease).stop(str(lease.id))


def _open(lease: Lease) -> Dstack:
    return Dstack(lease.cloud, checked_credentials(lease.cloud, lease.source))


def _wait_for_start(dstack: Dstack, orders: Orders, lease: Lease) -> None:
    while True:
        with suppress(Unclear):  # its server may be restarting
            machine = dstack.machine(lease.label)
            if not machine or machine.state is not MachineState.STARTING:
                break
        if time.time() - lease.ordered > _LONGEST_START:
            raise HpckitError("dstack has not started the task in an hour. See what its server says: dstack ps -v")
        orders.pause(lease, "is starting")
    if not machine or machine.message.startswith("failed_to_start"):
        raise HpckitError("dstack has found no capacity. Check that a fleet allows this GPU, or try again later.")


def _pack_project(files: FileList, archive: Path) -> None:
    sizes = {path: state[0] for path, state in (files.code | files.data).items()}
    if sum(sizes.values()) < 20 * LARGEST_PROJECT:  # more is not worth packing
        with tarfile.open(archive, "w:gz") as tar:
            for path in (*sorted(files.folders), *sizes):
                tar.add((files.project / path).resolve(), path, recursive=False)
            for path in files.links.keys() - files.folders:
                tar.add(files.project / path, path)
        if archive.stat().st_size < LARGEST_PROJECT:
            return
    largest = max(sizes, key=lambda path: sizes[path])
    raise InputError(
        f"dstack takes a project of at most 2 MB, packed, and this has {describe_bytes(sum(sizes.values()))}, "
        f"most of all in {largest}. Download data in `prepare`, and pass --skip-data."
    )


def _write_task(folder: Path, lease: Lease, quote: Quote, job: JobFile, secrets: Mapping[str, str]) -> Path:
    """Write the task beside the packed project. It only names the secrets, which dstack reads from its environment."""
    cloud, offer, root = lease.cloud, lease.offer, lease.root
    nodes = job["record"]["experiment"].get("nodes", 1)
    (folder / "hpckit.bin").write_bytes(setup_input("", ""))
    (folder / "job.json").write_text(json.dumps(job))
    python = build.program("python").replace("/bin/", "/$HOSTTYPE/bin/")
    unpack = script_command(data_folder("sbatch_templates") / "unpack.sh")
    gpu = quote.request.gpu or (offer.gpu if offer.gpus else "")
    shared_memory = max(quote.request.mem or 0, _SHARED_MEMORY * max(offer.gpus, 1))
    task = {
        "type": "task",
        "name": lease.label,
        "image": gpus.image_for(offer, quote.image).name,
        "user": "root",
        "shell": "bash",
        "nodes": nodes,
        "working_dir": root,
        "files": [f"./{name}:{root}/{name}" for name in ("hpckit.bin", "job.json", "project.tgz")],
        "env": list(secrets),
        "commands": [
            f"({unpack}) <hpckit.bin >setup.log || cat setup.log",
            f"HPCKIT_STORAGE={root} exec {python} -I -X utf8 -m hpckit.agent.dstack_task",
        ],
        "resources": Dstack.resources(quote.request._replace(gpu=gpu)) | {"shm_size": f"{shared_memory}MB"},
        "max_duration": f"{lease.limit}s",
        "idle_duration": "0s",
        "spot_policy": cloud.spot_policy,
        **({"max_price": offer.price / nodes + 1e-4} if offer.price else {}),
        **({"fleets": [cloud.fleet]} if cloud.fleet else {}),
    }
    (file := folder / "task.dstack.yml").write_text(yaml.safe_dump(task, sort_keys=False))
    return file


def _follow(run: Run, lease: Lease, dstack: Dstack, machine: Machine | None, progress: Progress) -> Status:
    ledger, status, cancel = Ledger(run.storage), lease.last_seen, run.dir / CANCEL_NAME
    action = next_action(lease, machine, Report.NOT_ASKED, time.time(), is_cancelled=cancel.exists())
    if action is Action.STOP and not cancel.read_text():
        dstack.stop(lease.label)
        cancel.write_text("dstack was told\n")
    reported = _copy_log(run, lease, dstack) if machine and machine.state is not MachineState.STARTING else None
    if action is not Action.CLOSE:
        if machine and machine.state is MachineState.RUNNING:
            status = Status(State.RUNNING, started=status.started or int(time.time()), nodes=lease.name)
        lease.status = status._asdict()
        ledger.save(lease)
        return status
    lease.stopped = lease.stopped or min(lease.latest_end(), (reported and reported.ended) or time.time())
    ledger.save(lease)
    state, reason = _ENDINGS.get(machine.message, (State.FAILED, None)) if machine else (State.NODE_FAIL, "MachineGone")
    restored = download.restore(run, lease, progress)
    status = reported or restored or status._replace(state=state, reason=reason, ended=int(lease.stopped))
    if machine and _is_overruled(status, machine.message):
        status = status._replace(state=state, reason=reason, exit_code=None, cause=None)
    if not restored and status.started:
        progress.warn(f"Of {run.label}, only the log is left: nothing was pushed, and dstack keeps no disk.")
    status = status._replace(nodes=lease.name)
    lease.status = status._asdict()
    machines.close(ledger, lease, lease.stopped)
    return status


def _is_overruled(status: Status, ending: str) -> bool:
    """The first node takes any signal from dstack for a cancel, and does not see how the other nodes end."""
    if status.state == State.CANCELLED:
        return ending in _ENDINGS and _ENDINGS[ending][0] != State.CANCELLED
    return status.state == State.COMPLETED and ending == ANOTHER_NODE_FAILED


def _copy_log(run: Run, lease: Lease, dstack: Dstack) -> Status | None:
    whole = dstack.call("logs", lease.label).replace("\r\n", "\n")
    log, is_over, last = whole.rpartition(f"\n{LAST_LINE}")
    write_atomically(run.log, log if is_over else whole)
    if is_over:
        with suppress(ValueError, TypeError):
            return Status(**json.loads(last.partition("\n")[0]))
    return None
