"""What runs on a rented machine when hpckit at home calls: inspect it, launch its one job, and report on that.

Two programs stay there between calls: the `warden` sees the job through, and the guard (`clouds.guard`)
ends the bill.
"""

import base64
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpckit import caller, locks
from hpckit.api import steering, tracking
from hpckit.errors import HpckitError
from hpckit.files import write_atomically
from hpckit.processes import run_tool
from hpckit.progress import Lines, Progress
from hpckit.results import cargo
from hpckit.runs.run import Run
from hpckit.runs.status import Status
from hpckit.runs.store import Store
from hpckit.schedulers.local.gpus import gpu_pool
from hpckit.spec.config import valid_config
from hpckit.spec.experiment import LOCAL, Experiment
from hpckit.spec.project import Source

_TRIAL_OF_THE_GPUS = """
try:
    import torch
except ImportError:
    raise SystemExit
for index in range(int(__import__("sys").argv[1]) if torch.version.cuda else 0):
    ones = torch.ones(256, 256, device=f"cuda:{index}")
    assert (ones @ ones).sum().item() == 256**3, "a wrong sum"
"""
_PATIENCE = 300  # seconds


class _Home(Lines):
    """A `Progress` through the terminal at home, which leaves out what it has said already."""

    def step(self, label: str, text: str) -> None:
        if label != "code":
            caller.tell("progress", ["step", label, text])

    def warn(self, text: str) -> None:
        caller.tell("progress", ["warn", text])

    def status(self, text: str) -> None:
        caller.tell("progress", ["status", text])

    def output(self, line: str) -> None:
        caller.tell("progress", ["output", line])


def inspect(gpus: int) -> dict[str, Any]:
    armed, deadline = tracking.open_store().root / "armed", time.monotonic() + 70
    while not (armed.exists() and armed.read_text()):
        if time.monotonic() > deadline:
            return {"fault": "the program that ends its bill has not started"}
        time.sleep(0.1)
    return {"fault": gpu_fault(gpus, _Home()), "can_end_itself": armed.read_text() == "yes"}


def gpu_fault(gpus: int, progress: Progress) -> str | None:
    if not gpus:
        return None
    progress.status("trying the GPU")
    if (found := len(gpu_pool())) < gpus:
        return f"nvidia-smi shows {found} of its {gpus} GPUs"
    argv = ["timeout", str(_PATIENCE), _image_python(), "-c", _TRIAL_OF_THE_GPUS, str(gpus)]
    if (done := run_tool(argv, os.environ, lambda line: None, Path("/"))).code:
        errors = [line for line in done.lines if "Error" in line] or ["it hangs or crashes"]
        return f"its GPU does not work: {errors[-1][:200]}"
    return None


def _image_python() -> str:
    return shutil.which("python") or "python3"


def install_packages(experiment: Experiment, folder: Path, progress: Progress) -> None:
    if experiment.pip:
        pip = [_image_python(), "-m", "pip", "install", "--no-input", "--disable-pip-version-check", *experiment.pip]
        if (done := run_tool(pip, os.environ | {"PIP_BREAK_SYSTEM_PACKAGES": "1"}, progress.status, folder)).code:
            raise HpckitError(f"pip could not install {' '.join(experiment.pip)}:\n{done.tail(8)}")
        progress.step("env", f"the image's Python, with {' '.join(experiment.pip)}")


def launch(job: Mapping[str, Any]) -> None:
    """In the copy of the experiment's folder."""
    assert caller.current
    root = tracking.open_store().root
    with locks.exclusive(root / "launch.lock", lambda: None):
        try:
            start_job(job, Path.cwd(), _Home())
        finally:
            if (root / "keep").exists():  # the job may have started, even if the connection was lost meanwhile
                write_atomically(secrets_file(root, job), json.dumps(caller.current.secrets), 0o600)
                summon_warden(root)


def secrets_file(root: Path, job: Mapping[str, Any]) -> Path:
    """Not on a network volume, which outlives the machine."""
    return (Path.home() if job["shares_workspace"] else root) / "secrets.json"


def start_job(job: Mapping[str, Any], folder: Path, progress: Progress) -> Run:
    """The run has the same id here as at home."""
    from dataclasses import replace

    from hpckit.api import submitting
    from hpckit.api.drafts import Draft
    from hpckit.api.planning import Planner
    from hpckit.api.plans import Options
    from hpckit.spec.load import Overrides
    from hpckit.spec.problems import Problems
    from hpckit.spec.site import Site

    config, home, runs = valid_config(), job["record"], list[Run]()
    experiment = replace(Experiment.from_json(home["experiment"]), partition=LOCAL)
    project = Path(os.path.normpath(folder / os.path.relpath(".", job["subfolder"])))
    source = Source(project, folder, home["file"] and folder / os.path.basename(home["file"]))
    install_packages(experiment, folder, progress)
    planner = Planner(config, Options(check=job["checks"], profiler=home["profiler"]), Problems(), progress)
    draft = Draft(experiment, source, Site(), Overrides())
    plan = planner.plan_session(draft, home["session"]) if home["session"] else planner.plan([draft])[0]
    files = {name: base64.b64decode(content) for name, content in job["files"].items()}
    write_atomically(config.storage / "counters" / home["name"], str(int(job["id"].rpartition("-")[2]) - 1))
    write_atomically(config.storage / "job.json", json.dumps({**job, "launched": time.time()}))
    if caller.current:
        caller.current.ask("ready")
    (config.storage / "keep").touch()
    submitting.submit(
        [plan._replace(identity=(home["uuid"], home["created"]), attachments=files)], runs.append, progress
    )
    return runs[0]


def summon_warden(root: Path) -> None:
    """Nothing happens if there is one. The machine's start runs the same file."""
    warden = shlex.join([sys.executable, "-I", "-X", "utf8", "-m", "hpckit.api.cloud.warden"])
    write_atomically(root / "resume.sh", f"HPCKIT_STORAGE={shlex.quote(str(root))} exec {warden}\n")
    with open(root / "warden.log", "a") as log:
        subprocess.Popen(["bash", "resume.sh"], cwd=root, stdout=log, stderr=log, start_new_session=True)


def the_run(store: Store) -> Run | None:
    with suppress(FileNotFoundError):
        return Run.load(store.runs / json.loads((store.root / "job.json").read_bytes())["id"])
    return None


def seconds_used(root: Path) -> float | None:
    """By the guard's count."""
    with suppress(OSError, ValueError):
        return float(os.readlink(root / "used"))
    return None


def report(cancelled_by: str | None, everything: bool) -> dict[str, Any] | None:
    """A finished status comes with all files and their checksums, and only once the warden is done."""
    store, progress = tracking.open_store(), _Home()
    with locks.exclusive(store.root / "launch.lock", lambda: None):
        if not (run := the_run(store)) or not (run.job_id or run.resumes):
            return None
    if (done := store.root / "done").exists():
        run.reload()
        status = Status(**json.loads(done.read_bytes()))
        files = cargo.with_checksums(run, lambda: (store.root / "fetching").touch())
    else:
        if cancelled_by and not (store.root / "cancelled").exists():
            write_atomically(store.root / "cancelled", cancelled_by)
        if locks.is_free(store.root / "warden.lock"):
            summon_warden(store.root)
        status = tracking.statuses(store, [run], progress)[run.id]
        status = status._replace(state="COMPLETING", reason=None) if status.finished else status
        files = cargo.so_far(run, everything)
    facts = {"status": status._asdict(), "record": run.record, "used": seconds_used(store.root), "files": files}
    return facts | {
        "folder": [str(run.dir), shutil.which("rsync")],
        "left_behind": (store.root / "left-behind").exists(),
    }


def cancel_trials(typed: list[str]) -> None:
    store = tracking.open_store()
    steering.cancel(store, tracking.find_runs(store, typed), _Home())
