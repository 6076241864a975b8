"""`hpckit.submit`, and the runs that it returns. They call the same operations as the command line."""

import json
import math
import os
import shlex
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Protocol

from hpckit.backends.request import SubmitOptions
from hpckit.core import cancel, follow, logs, metrics, show
from hpckit.core.router import Router
from hpckit.core.run_info import RunsRequest
from hpckit.core.submit.operations import Queued, QueuedPipeline, QueueSettings, SubmitRequest, send_submit
from hpckit.errors import HpckitError, InputError, explain_os_error
from hpckit.metrics.series import as_number
from hpckit.metrics.sources import name_with_task
from hpckit.python.utf8 import as_bytes, in_locale, in_utf8_mode
from hpckit.remote.host import Host
from hpckit.script.directives import as_directives
from hpckit.spec.load import Overrides
from hpckit.util.progress import CollectedWarnings, Lines, Progress


class SlurmObject(Protocol):
    """A `simple_slurm.Slurm`."""

    namespace: Any
    run_cmds: Any
    shell: Any


@contextmanager
def _as_hpckit_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HpckitError(explain_os_error(error)) from error


def _router(cluster: str | None, ui: Progress) -> Router:
    return Router(cluster or os.environ.get("HPCKIT_CLUSTER") or None, ui)


class Run:
    """A run, a sweep, a trial, a pipeline or a step, by its id or its name."""

    def __init__(self, id: str) -> None:
        self.id = id

    def __repr__(self) -> str:
        return f"hpckit.Run({self.id!r})"

    @in_utf8_mode
    def show(self) -> dict[str, Any]:
        """Return what `hpckit show --json` prints."""
        with self._host() as (host, ui):
            details, trials = show.show_on(host, show.ShowRequest(self.id, with_all_trials=True), ui)
            # Plain strings and lists, whether the run is here or on a host.
            return dict(json.loads(json.dumps(show.as_json(details, trials), default=list)))

    @property
    def state(self) -> str:
        return str(self.show()["state"])

    @in_utf8_mode
    def wait(self, timeout: float | None = None) -> str:
        """Return the final state, whichever it is. After `timeout` seconds, raise TimeoutError and leave the job.

        The time is checked between two queries. A slow login, query or download can make the call last longer.
        """
        with self._host() as (host, ui):
            host.send_secrets()
            for event in follow.follow_on(host, follow.FollowRequest([self.id], timeout=timeout), ui):
                if isinstance(event, follow.Ended):
                    return str(event.runs[0].status.state)
        raise TimeoutError(f"{self.id} has not ended after {timeout} seconds.")

    @in_utf8_mode
    def logs(self, tail: int | None = None) -> str:
        if tail is not None and tail < 0:
            raise InputError(f"tail is {tail}. Make it 0 or more.")
        with self._host() as (host, ui):
            host.send_secrets()
            items = host.stream(logs.read_log, logs.LogRequest(self.id, tail), ui)
            return b"".join(item for item in items if isinstance(item, bytes)).decode(errors="replace")

    @in_utf8_mode
    def metrics(self) -> dict[str, list[tuple[float, float]]]:
        """Return steps and values by name. A value that is not finite is NaN. For a sweep, ask each of its trials."""
        points = {}
        with self._host() as (host, ui):
            for found in host.stream(metrics.read_metrics, metrics.MetricsRequest([self.id]), ui):
                if found.stands_for_sweep and found.step:
                    continue
                if found.stands_for_sweep:
                    raise InputError(f"{self.id} is a sweep. Ask each of its trials() for their metrics.")
                for name, series in found.flattened().items():
                    own = [(as_number(step), _finite_or_nan(value)) for step, value in series.points()]
                    points[name_with_task(f"{found.step}/{name}" if found.step else name, found.task)] = own
        return points

    def trials(self) -> list["Run"]:
        return [Run(in_locale(trial["id"])) for trial in self.show().get("trials", ())]

    def steps(self) -> dict[str, "Run"]:
        """Return a pipeline's steps by name, in order."""
        return {step["step"]: Run(in_locale(step["id"])) for step in self.show().get("steps", ())}

    @in_utf8_mode
    def cancel(self) -> None:
        with self._host() as (host, ui):
            host.call(cancel.cancel_runs, RunsRequest([self.id]), ui)

    @contextmanager
    def _host(self) -> Iterator[tuple[Host, Progress]]:
        ui = CollectedWarnings(Lines())  # only `submit` prints
        with _as_hpckit_errors():
            yield _router(None, ui).for_run(self.id), ui


def submit(
    experiment: str | os.PathLike[str] | SlurmObject | None = None,
    command: str | Sequence[str] | None = None,
    *,
    name: str | None = None,
    vars: Mapping[str, object] | None = None,
    sweep: Mapping[str, Iterable[object]] | None = None,
    parallel: int | None = None,
    partition: str | None = None,
    cluster: str | None = None,
    gpus: float | str | None = None,
    cpus: int | None = None,
    mem: str | None = None,
    time: str | None = None,
    nodes: int | None = None,
    account: str | None = None,
    qos: str | None = None,
    constraint: str | None = None,
    array: str | None = None,
    sbatch: Mapping[str, object] | None = None,
    hold: bool = False,
    after: Run | str | Iterable[Run | str] = (),
    from_step: str | None = None,
    max_price: float | None = None,
    max_cost: float | None = None,
    yes: bool = False,
) -> Run:
    """Queue a job, as `hpckit submit` does. Raises InputError if it is refused, and HpckitError if it fails.

    `experiment` is an experiment file, an sbatch script or a `simple_slurm.Slurm`. `command` is bash or an argv: alone,
    or as the last line of a Slurm object. `yes` agrees to what would be asked, such as a cloud's price.
    """
    if parallel is not None and not (str(parallel).isdecimal() and int(parallel)):
        raise InputError(f"parallel is {parallel}. Make it a whole number of 1 or more.")
    keys = {"name": name, "partition": partition, "gpus": gpus, "cpus": cpus, "mem": mem, "time": time}
    keys |= {"nodes": nodes, "max_price": max_price, "max_cost": max_cost}
    keys |= {"account": account, "qos": qos, "constraint": constraint, "array": array}
    keys |= {
        f"sbatch.{option}": "" if value is True else str(value)
        for option, value in (sbatch or {}).items()
        if value not in (False, None)
    }
    overrides = Overrides(
        keys={key: str(value) for key, value in keys.items() if value is not None},
        assignments=[f"{var}={value}" for var, value in (vars or {}).items()],
        sweeps=[f"{var}={_as_sweep_flag(values)}" for var, values in (sweep or {}).items()],
        parallel=None if parallel is None else int(parallel),
    )
    if isinstance(after, str | Run):
        after = [after]
    options = SubmitOptions(
        hold=hold,
        after=[run.id if isinstance(run, Run) else str(run) for run in after],
        from_steps=[from_step] if from_step else [],
    )
    with _as_hpckit_errors(), ExitStack() as stack:
        files = []
        if isinstance(experiment, str | os.PathLike):
            files.append(Path(os.path.abspath(experiment)))
        elif experiment is not None:
            files.append(stack.enter_context(_as_a_script(experiment, command)))
            command = None
        request = SubmitRequest(files, _as_argv(command), QueueSettings(overrides, options))
        return Run(in_locale(_queue(request, cluster, yes)))


@in_utf8_mode
def _queue(request: SubmitRequest, cluster: str | None, yes: bool) -> str:
    ui = Lines(agrees=yes)
    with _as_hpckit_errors():
        _, events = send_submit(request, _router(cluster, ui), ui)
        (queued,) = (event for event in events if isinstance(event, Queued | QueuedPipeline))
    for job in queued.steps if isinstance(queued, QueuedPipeline) else [queued]:
        ui.step("queue", f"{job.label} is job {job.job_id}, with its log in {job.log}")
    return queued.label


def _finite_or_nan(value: float) -> float:
    return as_number(value) if math.isfinite(value) else math.nan


def _as_argv(command: str | Sequence[str] | None) -> list[str]:
    if not isinstance(command, str):
        return [os.fspath(word) for word in command or ()]
    if len(command.split()) > 1:
        return [command]
    return ["bash", "-c", command]  # one word with no space would be taken for the name of a program


def _as_sweep_flag(values: Iterable[object]) -> str:
    if isinstance(values, str):
        return values
    if isinstance(values, range) and values and values.step > 0:
        return f"{values[0]}..{values[-1]}..{values.step}"
    return ",".join('"' + str(value).replace('"', '""') + '"' for value in values)


@contextmanager
def _as_a_script(slurm: SlurmObject, command: str | Sequence[str] | None) -> Iterator[Path]:
    """Write the script from the object's values, because the text that simple-slurm makes loses their quoting."""
    if not all(hasattr(slurm, name) for name in ("namespace", "run_cmds", "shell")):
        raise TypeError(f"Expected a path or a simple_slurm.Slurm, not {type(slurm).__name__}.")
    options = {
        key.replace("_", "-"): str(value) or True
        for key, value in slurm.namespace.__dict__.items()
        if value is not None
    }
    if broken := [key for key, value in options.items() if not str(value).isprintable()]:
        raise InputError(f"--{broken[0]} holds a line break or a control character. Remove it.")
    lines = list(slurm.run_cmds)
    if command:
        lines.append(command if isinstance(command, str) else shlex.join(command))
    if not lines:
        raise InputError("The Slurm object has no command. Use add_cmd, or pass one.")
    head = [f"#!{slurm.shell}", *(f"#SBATCH {line}" for line in as_directives(options))]
    # The script is written into the project, so that it can be sent to a cluster.
    with tempfile.TemporaryDirectory(prefix=".hpckit-", dir=".") as folder:
        script = Path(folder, "job.sbatch")
        script.write_bytes(b"".join(as_bytes(line) + b"\n" for line in [*head, *lines]))
        yield script.absolute()
