"""One run: a folder of plain files, with a JSON record."""

import itertools
import json
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpckit.backends.table import BACKENDS, Feature, backend_for_provider, refusal, supports
from hpckit.errors import HpckitError
from hpckit.runs.batch import Batch, count_tasks
from hpckit.runs.events import EVENTS_NAME, Events
from hpckit.runs.kinds import LOG_NAME, OWN_SCRIPT_NAME, SCRIPT_NAME, DebugSession, Kind, SbatchScript, Sweep, kind_of
from hpckit.runs.record import FORMAT, Choice, Record, is_valid
from hpckit.runs.status import INFERRED_REASONS, Attempt, Status
from hpckit.spec.experiment import CLOUD, Experiment
from hpckit.spec.project import RECORD_NAME, TREE_NAME, Source
from hpckit.spec.states import State
from hpckit.util.caller import Caller
from hpckit.util.files import read_json, write_atomically
from hpckit.util.patterns import lazy_pattern

# The program may write anything else into the folder, so these names are ones that it would not choose.
STOP_NAME = "hpckit-stop"
DONE_NAME = "hpckit-done"
CANCEL_NAME = "hpckit-cancel"
MISSING_NAME = "hpckit-missing"  # made when Slurm is first found to have no trace of the job
CHOSEN_NAME = "hpckit-chosen"  # The job has checked the runs that it waited for, and has chosen these best trials.
COPIED_NAME = "hpckit-copied"  # the files that were copied from the completed run that this one continues
NOTICES_NAME = "hpckit-notices"
KEYS_NAME = "hpckit-keys"
JOURNAL_NAME = "hpckit-trials"
CALLS_NAME = "hpckit-calls.zip"
EXPERIMENT_NAME = "hpckit-experiment.yaml"  # written for pulled and pushed results
CACHE_NAME = "hpckit-metrics-read"
PROFILE_NAME = "hpckit-profile"
ATTEMPT_PREFIX = "hpckit-attempt-"  # the files of a trial's attempt that was not continued
USAGE_PREFIX = "hpckit-usage-"
OWN_NAMES = lazy_pattern(
    r"work|\.env|hpckit-(run\.json|job(-[0-9]+)?\.sh|job\.log|events|script|stop|done|copy|launch\.sh|ending|failed"
    r"|manifest\.json\.gz|changed|missed|taken|overwritten|chosen|copied|after\.json|packages|attempt-[0-9]+"
    r"|keys|cancel|missing|resume-[0-9.]+|trials|trial\.sh|metrics-read|metrics\.json|experiment\.yaml|usage-.*"
    r"|bin|container|models|progress(\.tmp)?|stacks-[0-9]+\.txt|notices)"
)

_LONGEST_SUBMIT = 600  # seconds; sbatch itself retries a busy controller for about two minutes
_CORRECTED_FOR = 30 * 86400  # seconds after a submit


class Run:
    sweep: "Run | None" = None  # that a trial belongs to

    def __init__(self, folder: Path, record: Record, caller: Caller) -> None:
        self.dir, self.record, self.caller = folder, record, caller
        self.id = folder.name

    @classmethod
    def load(cls, folder: Path, caller: Caller) -> "Run":
        """Raises FileNotFoundError if the folder holds no run."""
        file = folder / RECORD_NAME
        try:
            record = json.loads(file.read_bytes())
            if record["format"] > FORMAT:
                raise HpckitError(f"{folder.name} was written by a later hpckit. Upgrade to open it.")
            if not is_valid(record):
                raise ValueError
        except (ValueError, TypeError, KeyError):
            raise HpckitError(_damaged(folder)) from None
        if not record["outcome"] and record["scheduler"] not in BACKENDS:
            raise HpckitError(f"{folder.name} is on a scheduler that only a later hpckit knows. Upgrade to open it.")
        run = cls(folder, record, caller)
        run.read_choices()
        return run

    @property
    def choices(self) -> dict[str, Choice]:
        return self.record.get("choices", {})

    def read_choices(self) -> None:
        """Add what the job has chosen to the record. A job never writes the record, because commands do."""
        if not all(choice["is_made"] for choice in self.choices.values()):
            for name, choice in (read_json(self.dir / CHOSEN_NAME) or {}).items():
                self.apply_choice(name, choice)

    def apply_choice(self, name: str, choice: Choice) -> None:
        self.choices[name] = choice
        if choice["vars"]:
            self.record["experiment"]["vars"] |= choice["vars"]

    def reload(self) -> None:
        with suppress(OSError, HpckitError):
            self.record = Run.load(self.dir, self.caller).record

    def save(self) -> None:
        write_atomically(self.dir / RECORD_NAME, json.dumps(self.record, indent=1) + "\n")

    @property
    def label(self) -> str:
        """The id as the user sees it. For a caller on another machine, this host's name is in front."""
        return self.caller.label(self.id)

    @property
    def storage(self) -> Path:
        return self.dir.parent.parent

    @property
    def code_dir(self) -> Path | None:
        """The folder of the frozen code. An sbatch script and a debug session have none."""
        code = self.record["code"]
        return self.storage / "code" / code["snapshot"] if code else None

    @property
    def has_no_manifest(self) -> bool:
        """Whether its code was frozen by hpckit 0.4 or earlier."""
        return "large" in (self.record["code"] or {})

    @property
    def backend(self) -> str:
        """Its backend's name in the table. All rented runs store the scheduler `cloud`, so their order decides."""
        rental = self.record.get("rental")
        if self.record["scheduler"] == CLOUD and rental and "order" in rental:
            return backend_for_provider(rental["order"].get("cloud", {}).get("provider"))
        return self.record["scheduler"]

    def supports(self, feature: Feature) -> bool:
        """Return whether the run's backend has the feature. Without SHARED_STORAGE, this folder is a local copy."""
        return supports(self.backend, feature)

    def refusal(self, feature: Feature, fix: str | None = None) -> str | None:
        """Return the message for a feature that the run's backend lacks, or None."""
        return refusal(self.backend, feature, self.record["experiment"].get("partition") or self.backend, fix)

    @property
    def kind(self) -> Kind:
        return kind_of(self.record)

    @property
    def is_sweep(self) -> bool:
        return isinstance(self.kind, Sweep)

    @property
    def job_experiment(self) -> Experiment:
        """The experiment that one job asks the scheduler for."""
        kind = self.kind
        return Experiment.from_json(kind.layout["job"]) if isinstance(kind, Sweep) else self.experiment

    @property
    def is_session(self) -> bool:
        return isinstance(self.kind, DebugSession)

    @property
    def is_pipeline(self) -> bool:
        return bool(self.record.get("steps"))

    @property
    def step_ids(self) -> list[str]:
        """The ids of a pipeline's own steps, in order. Those that it has from an earlier pipeline are left out."""
        steps = self.record.get("steps") or {}
        return [step["id"] for name, step in steps.items() if step["id"] == f"{self.id}.{name}"]

    @property
    def pipeline_id(self) -> str | None:
        """For a step or one of its trials, the id of the pipeline."""
        return self.record.get("pipeline")

    @property
    def step_name(self) -> str | None:
        return (self.sweep or self).id.removeprefix(f"{self.pipeline_id}.") if self.pipeline_id else None

    @property
    def script(self) -> Path:
        return self.dir / SCRIPT_NAME

    @property
    def batch(self) -> Batch | None:
        kind = self.kind
        return kind.batch if isinstance(kind, SbatchScript) else None

    @property
    def is_array(self) -> bool:
        return bool(self.batch and self.batch["is_array"])

    @property
    def own_script(self) -> Path:
        """The copy of the user's sbatch script, which `script` starts."""
        return self.dir / OWN_SCRIPT_NAME

    @property
    def start_dir(self) -> Path:
        """The job's folder as the scheduler knows it."""
        return self.kind.start_dir(self.dir)

    def logs(self) -> list[Path]:
        if self.supports(Feature.SLURM_COMMANDS):
            return self.kind.slurm_logs(self.dir, self.job_id)
        return [self.dir / LOG_NAME]

    @property
    def log(self) -> Path:
        return self.logs()[0]

    @property
    def secrets_file(self) -> Path:
        return secrets_file(self.dir)

    @property
    def events_file(self) -> Path:
        return self.dir / EVENTS_NAME

    @property
    def tree(self) -> Path:
        """The job's private copy of the project."""
        return self.dir / TREE_NAME

    @property
    def has_started(self) -> bool:
        """Whether a job has ever got as far as the program. A job that only checked its dependencies has not."""
        if self.batch:
            events = self.events()
            return bool(self.resumes or (events.get("start") and not events.get("unfinished")))
        return (self.workdir if self.is_sweep else self.tree).exists()

    @property
    def workdir(self) -> Path:
        return self.kind.workdir(self.dir, self.source)

    @property
    def source(self) -> Source:
        file = self.record["file"]
        return Source(Path(self.record["project"]), Path(self.record["folder"]), Path(file) if file else None)

    @property
    def experiment(self) -> Experiment:
        return Experiment.from_json(self.record["experiment"])

    @property
    def job_id(self) -> str | None:
        return self.record["job_ids"][-1] if self.record["job_ids"] else None

    @property
    def all_job_ids(self) -> list[str]:
        earlier = self.record.get("earlier")
        return (earlier["job_ids"] if earlier else []) + self.record["job_ids"]

    @property
    def resumes(self) -> int:
        earlier = self.record.get("earlier")
        return earlier["resumes"] if earlier else 0

    def attempts(self, status: Status) -> list[Attempt]:
        earlier = self.record.get("earlier")
        stored = earlier["attempts"] if earlier else []
        attempts = [Attempt(**{key: attempt[key] for key in Attempt._fields}) for attempt in stored]
        if self.may_restart:  # For other runs, `ps` need not read the events.
            return attempts + self.events().attempts(status, self.job_id)
        return attempts + status.attempts(self.job_id)

    @property
    def may_restart(self) -> bool:
        """Whether its job may have several attempts. A sweep's trials have their own."""
        return not self.record["experiment"].keys().isdisjoint(("requeue", "recover")) and not self.is_sweep

    def attempt_settings(self) -> Iterator[dict[str, Any] | None]:
        """Yield the experiment of each attempt, endlessly. It is None where hpckit 0.4 did not keep it."""
        earlier = self.record.get("earlier")
        if earlier:
            yield from (attempt.get("experiment") for attempt in earlier["attempts"])
        yield from itertools.repeat(self.record["experiment"])

    @property
    def outcome(self) -> Status | None:
        stored = self.record["outcome"]
        status = Status(**{key: stored[key] for key in Status._fields if key in stored}) if stored else None
        # hpckit 0.4 took this for an end. In a federation, it means that another cluster runs the job.
        return None if status and status.state == State.REVOKED else status

    @property
    def is_worth_asking_about(self) -> bool:
        """Whether the run has not ended, has an end that its backend could still contradict, or may get a late job."""
        if not (outcome := self.outcome):
            return True
        if not self.supports(Feature.SHARED_STORAGE):  # its machine is gone
            return False
        is_recent = time.time() - self.record["created"] < _CORRECTED_FOR
        return (outcome.reason in INFERRED_REASONS or self.may_have_a_late_job) and is_recent

    @property
    def may_have_a_late_job(self) -> bool:
        earlier = self.record.get("earlier")
        return bool(earlier and earlier.get("may_have_a_late_job"))

    @property
    def is_cancelled(self) -> bool:
        """Whether the user has cancelled the run. A job that appears later is cancelled too."""
        return (self.dir / CANCEL_NAME).exists()

    def mark_cancelled(self) -> None:
        with suppress(OSError):  # a job can be cancelled on full or read-only storage too
            (self.dir / CANCEL_NAME).touch()

    def events(self) -> Events:
        task_count = count_tasks(str(self.experiment.sbatch.get("array", ""))) if self.is_array else 0
        return Events(self.events_file, is_own_script=bool(self.batch), task_count=task_count)

    def store_outcome(self, status: Status | None) -> None:
        """Store the final status, so that no backend is asked about the run again. None removes a wrong one."""
        if self.was_resumed_since():
            return
        self.record["outcome"] = status._asdict() if status else None
        if self.is_being_submitted():
            return
        with suppress(OSError):  # on full or read-only storage, the next command works it out again
            if status:
                self.remove_secrets()
            self.save()

    def remove_secrets(self) -> None:
        """Remove the run's secrets file, and the copies of .env that a killed job has left beside it."""
        own = re.compile(rf"{re.escape(self.id)}((\.[0-9]+)?\.env\.[0-9]+)?")
        with suppress(FileNotFoundError):
            for name in filter(own.fullmatch, os.listdir(self.secrets_file.parent)):
                self.secrets_file.with_name(name).unlink(missing_ok=True)

    def was_resumed_since(self) -> bool:
        """If it was, this loads the new record, so that a long-running command does not write the old one back."""
        with suppress(OSError, HpckitError):
            if (current := Run.load(self.dir, self.caller)).resumes != self.resumes:
                self.record = current.record
                return True
        return False

    def withdraw(self) -> bool:
        """Make sure that a job which appears late does not run. Return False if a job has started already.

        The script starts only if its events file exists.
        """
        had_a_tree = self.resumes or self.record.get("continues")
        if (self.tree.exists() and not had_a_tree) or self.events().get("start"):
            return False
        self.events_file.unlink(missing_ok=True)
        return True

    def is_being_submitted(self) -> bool:
        """Return whether the submitting process still runs.

        On another machine that cannot be seen, so it is assumed.
        """
        if not self.record.get("submitting") or time.time() - self.record["created"] > _LONGEST_SUBMIT:
            return False
        return self.record["host"] != this_host() or is_alive(self.record["pid"])

    def trials_without_a_job(self) -> int:
        """Count the trials whose arrays a killed submit did not queue."""
        layout = self.record.get("layout")
        if not layout or layout["is_shared"] or not self.supports(Feature.JOB_ARRAY) or self.is_being_submitted():
            return 0
        return max(layout["workers"] - len(self.record["job_ids"]) * layout["array_size"], 0)


def _damaged(folder: Path) -> str:
    events = Events(folder / EVENTS_NAME)
    noted = re.search(rb'"job_ids": \[\s*"([0-9]+)"', (folder / RECORD_NAME).read_bytes())
    job_id = noted[1].decode() if noted else None
    if start := events.get("start"):
        job_id = start.words[0]
    job = f"job {job_id}" if job_id else "its job (`squeue --me -o '%i %Z'` shows its folder)"
    live = "" if events.has_ended else f"hpckit cannot follow or cancel {job}, which may still run. "
    return f"The record of {folder.name} is damaged. {live}Its log and outputs are in {folder}"


def secrets_file(folder: Path) -> Path:
    """Return the file for secrets that a job's environment cannot carry. It is outside the shared run folder."""
    return folder.parent.parent / "secrets" / folder.name


def this_host() -> str:
    # A Mac's name changes with the network that it is on.
    return "mac" if sys.platform == "darwin" else os.uname().nodename


def is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True
