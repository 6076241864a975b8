"""Follows a rented machine's job unattended. It ends the job in time, resumes it, and prepares its results."""

import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hpckit.agent.other_folders import gather_elsewhere, gather_home
from hpckit.agent.state import load_run, read_job, seconds_used, secrets_file
from hpckit.backends.cloud.quote import LONGEST_PUSH
from hpckit.backends.local.backend import LocalBackend
from hpckit.backends.request import SubmitOptions
from hpckit.core import push
from hpckit.core.status import open_store, reconcile, with_cause
from hpckit.core.submit import jobs
from hpckit.core.submit.again import plan_rerun
from hpckit.environments.registry import environment_for
from hpckit.errors import HpckitError
from hpckit.results import cloud_files
from hpckit.runs.events import note
from hpckit.runs.run import STOP_NAME, Run, this_host
from hpckit.runs.status import Status
from hpckit.runs.store import Store
from hpckit.spec.load import Overrides
from hpckit.spec.states import State
from hpckit.util import locks
from hpckit.util.caller import LOCAL_CALLER
from hpckit.util.files import remove_tree, write_atomically
from hpckit.util.progress import Lines

_RESTARTS_OF_A_SWEEP = 10
_PUSH_PAUSES = (2, 10, 0)  # seconds after each try
_FOLDERS_OF_TOOLS = ".cache .conda .config .hf_home .local .npm .nv .ssh .triton .vscode-server"  # in /workspace
_BALLAST = 1024**2  # bytes that are freed at the end, in case the job has filled the disk


class JobMonitor:
    def __init__(self, store: Store, run: Run) -> None:
        self.store, self.run, self.root, self.progress = store, run, store.root, Lines()
        self.job, self.backend = read_job(store.root), LocalBackend(store, self.progress)
        self.is_warned = self.is_ending = False
        self._begun = time.monotonic()
        with suppress(OSError):
            (self.root / "ballast").write_bytes(bytes(0 if (self.root / "ended").exists() else _BALLAST))
        if run.record["host"] != this_host():  # a container that starts again may have a new name
            run.record["host"] = this_host()
            run.save()

    @property
    def seconds_left(self) -> float:
        return float(self.job["limit"] - (seconds_used(self.root) or time.monotonic() - self._begun))

    def poll(self) -> Status | None:
        """Take the step that is due. Return the final status once the job has ended and will not be resumed."""
        run, cancelled = self.run, self.root / "cancelled"
        job = self.backend.status([run])[run.id]
        if not job.finished:
            warning = run.experiment.warning
            with suppress(OSError):
                if (cancelled.exists() or self.seconds_left <= 0) and not self.is_ending:
                    self.backend.cancel([run])
                    self.is_ending = True
                elif warning and self.seconds_left <= warning.before and not self.is_warned:
                    (run.dir / STOP_NAME).touch()
                    self.is_warned = True
            return None
        (self.root / "ballast").unlink(missing_ok=True)
        if cancelled.exists() and job.state != State.COMPLETED:
            note(run.events_file, "cancel", cancelled.read_text() or "0")
        run.reload()
        status = reconcile(self.store, [run], self.progress)[run.id]
        if job.reason == "SupervisorLost":  # the machine was stopped under it
            state, reason = (State.PREEMPTED, "Outbid") if self.job["is_bid"] else (State.NODE_FAIL, "MachineRestarted")
            ended = int(max(path.stat().st_mtime for path in (run.log, run.events_file) if path.exists()))
            status = self._end_as(status._replace(state=state, reason=reason, ended=ended))
            if cancelled.exists():
                return self._end_as(status._replace(state=State.CANCELLED, reason=None))
            if self._resume():
                return None
        if status.state == State.CANCELLED and not cancelled.exists() and self.seconds_left <= 0:
            return self._end_as(status._replace(state=State.TIMEOUT, reason="RentalLimit"))
        return status

    def _end_as(self, status: Status) -> Status:
        status = with_cause(self.run, status)
        self.run.store_outcome(status)
        return status

    def _resume(self) -> bool:
        run, runs = self.run, list[Run]()
        most_resumes = run.experiment.requeue or (_RESTARTS_OF_A_SWEEP if run.is_sweep else 0)
        if run.resumes >= most_resumes or self.seconds_left <= 0:
            return False
        try:
            # A restart may have wiped the packages.
            environment_for(run.experiment).set_up_rented_machine(run.source.folder, self.progress)
            options = SubmitOptions(check=False, profiler=run.record["profiler"])
            plan = plan_rerun(Run.load(run.dir, run.caller), Overrides(), options, self.progress, resume=True)
            self._log("the machine was stopped, and the job continues in its folder.")
            identity = run.record["uuid"], run.record["created"]
            jobs.submit([plan._replace(identity=identity)], runs.append, self.progress)
        except (HpckitError, OSError) as error:
            self._log(f"not resumed: {error}")
            return False
        self.run = runs[0]
        return True

    def finish(self, status: Status) -> None:
        """Collect and push the results.

        If this is interrupted, the next monitor skips the push, because the user has started the machine to fetch them.
        """
        ended = self.root / "ended"
        is_first_try = not ended.exists()
        write_atomically(ended, json.dumps(status._asdict()))
        secrets_file(self.root, self.job).unlink(
            missing_ok=True
        )  # it may be in the home folder, which is collected next
        with _delaying_shutdown(self.root):
            if not (is_gathered := self._gather()):
                (self.root / "left-behind").touch()
            if is_first_try and self._push(status) and is_gathered:
                (self.root / "safe").touch()
        ended.rename(self.root / "done")

    def _gather(self) -> bool:
        run, since, tools = (
            self.run,
            self.job["launched"],
            [self.root.parent / name for name in _FOLDERS_OF_TOOLS.split()],
        )
        for spare in ("cache", "hub", "envs", None):  # these may be deleted to make room, now that the job is over
            try:
                cloud_files.collect_written_files(run.source.project, since, run.dir / "project")
                cloud_files.collect_written_files(self.store.runs, since, run.dir / "workspace", besides=[run.dir])
                if not self.job["shares_workspace"]:
                    cloud_files.collect_written_files(
                        self.root.parent, since, run.dir / "workspace", besides=[self.root, *tools]
                    )
                gather_home(self.root, since, run.dir / "home")
                gather_elsewhere(self.root, since, run.dir / "elsewhere")
                return True
            except OSError as error:
                if spare:
                    remove_tree(self.root / spare)
                else:
                    self._log(f"files outside the job's folder cannot be gathered: {error}")
        return False

    def _push(self, status: Status) -> bool:
        """Return True if the Hub now has every file that a fetch would download."""
        if not (target := self.run.experiment.results):
            return False
        for pause in self._pauses_between_pushes():
            try:
                pushed = push.push_run(self._run_to_push(), status, target, self.progress)
                return not pushed.left_out and cloud_files.results_have_every_file(self.run)
            except Exception as error:  # the Hub's client has many kinds
                cause = error
            time.sleep(pause)
        self._log(f"not pushed: {cause}")
        return False

    def _run_to_push(self) -> Run:
        return self.run

    def _pauses_between_pushes(self) -> Iterator[int]:
        """The machine's disk is kept if the push fails, so a few tries are enough."""
        return iter(_PUSH_PAUSES)

    def _log(self, text: str) -> None:
        with suppress(OSError), open(self.run.log, "a") as log:
            log.write(f"hpckit: {text}\n")


@contextmanager
def _delaying_shutdown(root: Path) -> Iterator[None]:
    """Make the shutdown timer wait, for at most LONGEST_PUSH."""
    is_over, deadline = threading.Event(), time.monotonic() + LONGEST_PUSH

    def beat() -> None:
        while time.monotonic() < deadline and not is_over.is_set():
            with suppress(OSError):
                (root / "fetching").touch()
            is_over.wait(0.5)

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


def main() -> None:
    store = open_store(LOCAL_CALLER)
    with locks.exclusive(store.root / "warden.lock", lambda: None):
        if (store.root / "done").exists():
            return
        if not (run := load_run(store)):  # its launch was cut off, so the shutdown timer may destroy the machine
            (store.root / "keep").unlink(missing_ok=True)
            return
        monitor = JobMonitor(store, run)
        with suppress(FileNotFoundError):
            os.environ.update(json.loads(secrets_file(store.root, monitor.job).read_bytes()))
        ended = store.root / "ended"
        status = Status(**json.loads(ended.read_bytes())) if ended.exists() else None
        while not status and not (status := monitor.poll()):
            time.sleep(0.5)
        monitor.finish(status)


if __name__ == "__main__":
    main()
