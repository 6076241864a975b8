"""Telling home how the job stands and which files there are, and taking its cancels."""

import json
import shutil
from typing import Any

from hpckit import locks
from hpckit.api import steering, tracking
from hpckit.api.aboard.home import Home
from hpckit.api.aboard.state import seconds_used, summon_warden, the_run
from hpckit.files import write_atomically
from hpckit.results import cargo
from hpckit.runs.status import Status


def report(cancelled_by: str | None, everything: bool) -> dict[str, Any] | None:
    """A finished status comes with all files and their checksums, and only once the warden is done."""
    store, progress = tracking.open_store(), Home()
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
    steering.cancel(store, tracking.find_runs(store, typed), Home())
