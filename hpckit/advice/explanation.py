"""What `why` is asked about, and what it answers."""

import shlex
from collections.abc import Sequence
from typing import NamedTuple

from hpckit.advice.wording import Change
from hpckit.files import for_display
from hpckit.runs.run import Run
from hpckit.runs.status import Status
from hpckit.slurm.details import Details

_MOST_LOGS = 20  # of an array


class Explanation(NamedTuple):
    cause: str  # one of the words in docs/why.md
    message: str
    advice: str  # a command to try, sometimes with a few words before it
    excerpt: Sequence[str] = ()  # from the log


class Subject(NamedTuple):
    """A job, with its run if hpckit submitted it. Commands to try differ between the two."""

    job: Details
    run: Run | None = None

    @property
    def label(self) -> str:
        return self.run.id if self.run else f"Job {self.job.id}"

    def command(self, verb: str) -> str:
        if self.run:
            return f"hpckit {verb} {shlex.quote(self.run.id)}"
        commands = {"cancel": "scancel", "release": "scontrol release", "wait": "squeue --start -j"}
        if verb.startswith("logs") and self.job.logs:
            return f"{'tail -f' if verb == 'logs -f' else 'less'} {shlex.quote(self.job.logs[0])}"
        return f"{commands.get(verb, 'sacct -j')} {self.job.id}"

    def again(self, change: Change | None = None) -> str:
        """The command that repeats the job, with that change."""
        if self.run and change and not change.has_flag:
            return f"set {change.as_sbatch_option() if self.run.batch else change.as_key()}, then: {self.resubmit()}"
        if self.run:
            return self.command("rerun") + (f" {change.as_flag()}" if change else "")
        return " ".join(filter(None, ["sbatch", change and change.as_sbatch_option(), self._script()]))

    def resubmit(self) -> str:
        """The command that submits the job afresh, for after an edit."""
        if not self.run:
            return self.again()
        if file := self.run.source.file:
            arguments = ["--", *self.run.batch["arguments"]] if self.run.batch and self.run.batch["arguments"] else []
            return f"hpckit submit {shlex.join([for_display(file), *arguments])}"
        command = self.run.experiment.run
        return f"hpckit submit -- {shlex.join([command] if isinstance(command, str) else command)}"

    def _script(self) -> str:
        return shlex.quote(self.job.command) if self.job.command else "YOUR_SCRIPT"


def details_of(run: Run, status: Status) -> Details:
    """What the run's folder knows."""
    experiment, cancel = run.experiment, run.events().get("cancel")
    return Details(
        id=run.job_id or "",
        state=status.state,
        reason=status.reason,
        exit_code=status.exit_code,
        elapsed=status.ended - status.started if status.started and status.ended else None,
        time_limit=experiment.time,
        mem=experiment.mem,
        nodes=status.nodes,
        partition=status.partition,
        logs=[str(path) for path in run.logs()[:_MOST_LOGS]],
        cancelled_by=int(cancel.words[0]) if cancel and cancel.words[0].isdecimal() else None,
    )
