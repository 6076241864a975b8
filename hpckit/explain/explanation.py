"""The job that `why` is asked about, and the answer that it gives."""

import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hpckit.backends.table import Feature
from hpckit.checks.suggestions import Change, flag_words
from hpckit.explain.causes import Cause
from hpckit.runs.record import Record
from hpckit.runs.run import CALLS_NAME, Run
from hpckit.runs.status import Status
from hpckit.slurm.details import Details
from hpckit.slurm.records import megabytes
from hpckit.util.files import for_display

# Slurm's commands for a job that hpckit did not submit, by the hpckit command that does the same.
_SLURM_COMMANDS = {"cancel": "scancel", "release": "scontrol release", "wait": "squeue --start -j"}


class Explanation(NamedTuple):
    cause: Cause
    message: str
    advice: str  # This follows "Try:". It is a command, sometimes with a few words before it, or else empty.
    excerpt: Sequence[str] = ()  # lines of the log


class Subject(NamedTuple):
    """A job to explain. It has a run only if hpckit submitted it, and the suggested commands depend on that."""

    job: Details
    run: Run | None = None
    secrets: Mapping[str, str] = {}  # These are masked, because a program may print one in its error.

    @property
    def label(self) -> str:
        if not self.run:
            return f"Job {self.job.id}"
        task = self.job.id.partition("_")[2]
        return f"Task {task} of {self.run.label}" if task else self.run.label

    def command(self, verb: str) -> str:
        """Return the command `hpckit VERB` for this job, or the nearest equivalent if the job has no run."""
        if self.run:
            return f"hpckit {verb} {shlex.quote(self.run.label)}"
        if verb.startswith("logs") and self.job.logs:
            viewer = "tail -f" if verb == "logs -f" else "less"
            return f"{viewer} {shlex.quote(self.job.logs[0])}"
        return f"{_SLURM_COMMANDS.get(verb, 'sacct -j')} {self.job.id}"

    def rerun_command(self, change: Change | None = None) -> str:
        """Return the command that runs the same job again, with one setting changed if `change` is given."""
        run = self.run
        if not run:
            return self._sbatch_command(change)
        flag = f" {change.as_flag()}" if change and change.has_flag else ""
        if run.is_session:
            return f"hpckit debug{flag}"
        if change and not change.has_flag:
            setting = change.as_sbatch_option() if run.batch else change.as_key()
            return f"set {setting}, then: {self.submit_command()}"
        if run.sweep and run.supports(Feature.RESUME):
            return f"hpckit rerun {shlex.quote(run.sweep.label)} --failed{flag}"
        # The later steps of a pipeline follow only a step that is resumed.
        stays_in_place = run.experiment.may_restart or run.resumes or run.is_sweep or run.pipeline_id
        can_resume = stays_in_place and run.supports(Feature.RESUME)
        resume = " --resume" if can_resume else ""
        return f"{self.command('rerun')}{resume}{flag}"

    def resume_command(self, change: Change | None = None) -> str:
        run = self.run
        if run and not (run.sweep or run.batch or run.is_session) and run.supports(Feature.RESUME):
            return f"{self.command('rerun')} --resume" + (f" {change.as_flag()}" if change else "")
        return self.rerun_command(change)

    def submit_command(self) -> str:
        """Return the command that submits the job from the live project, for use after the user has edited a file."""
        run = self.run
        if not run or run.is_session:
            return self.rerun_command()
        if ((run.sweep or run).dir / CALLS_NAME).exists():
            return "run your Python program again"
        words = submit_arguments(run)
        if run.step_name:
            words += ["--from", f"{run.pipeline_id}.{run.step_name}"]
        if command := _command_line(run):
            words += ["--", *command]
        return f"hpckit submit {shlex.join(words)}"

    def _sbatch_command(self, change: Change | None) -> str:
        words = ["sbatch", self._sbatch_option(change)] if change else ["sbatch"]
        if not self.job.command:
            return f"{shlex.join(words)} ..."
        return shlex.join([*words, self.job.command])

    def _sbatch_option(self, change: Change) -> str:
        per_cpu = megabytes((self.job.options or {}).get("mem-per-cpu"))
        if change.key == "mem" and per_cpu and self.job.mem:
            # sbatch refuses --mem for a script that has --mem-per-cpu.
            scaled = Change("mem", per_cpu * int(change.value) // self.job.mem)
            return f"--mem-per-cpu={scaled.text}"
        return change.as_sbatch_option()


def submit_arguments(run: Run) -> list[str]:
    """Return the file and the flags with which the run was submitted."""
    words = [for_display(run.source.file)] if run.source.file else []
    for key, value in run.record.get("flags", {}).items():
        words += flag_words(key, value)
    for values in run.record.get("sweeps", []):
        words += ["--sweep", values]
    if run.caller.host_name and not run.caller.is_server:
        words += ["--cluster", run.caller.host_name]
    for assignment in run.record.get("assignments", []):
        words += ["-s", assignment]
    for flag, arguments in _recorded_options(run.record).items():
        if not arguments:
            words.append(flag)
        for argument in arguments:
            words += [flag, argument]
    return words


def _recorded_options(record: Record) -> dict[str, list[str]]:
    if "options" in record:
        return record["options"]
    return {"--after": record["after"]} if record["after"] else {}  # Earlier releases stored only this option.


def _command_line(run: Run) -> Sequence[str]:
    """Return the words that followed `--` when the run was submitted."""
    if run.batch:
        return run.batch["arguments"]
    if run.source.file:
        return []
    command = run.experiment.run
    return [command] if isinstance(command, str) else command


def details_of(run: Run, status: Status) -> Details:
    """Describe the run's job from its folder alone, without asking Slurm. For an array, pick a task that failed."""
    events = run.events()
    cancel = events.get("cancel")
    job_id = run.job_id or ""
    failed_tasks = [task.number for task in events.tasks if task.exit_code]
    if failed_tasks and status.finished:
        job_id = f"{run.job_id}_{failed_tasks[0]}"
    log_count = len(run.batch["logs"]) if run.batch else 1
    return Details(
        id=job_id,
        state=status.state,
        reason=status.reason,
        exit_code=status.exit_code,
        elapsed=status.ended - status.started if status.started and status.ended else None,
        time_limit=run.experiment.time,
        mem=run.experiment.mem,
        nodes=status.nodes,
        partition=status.partition,
        logs=[str(path) for path in run.logs()[:log_count]],
        cancelled_by=int(cancel.words[0]) if cancel and cancel.words[0].isdecimal() else None,
    )
