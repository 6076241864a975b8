"""Runs as Slurm jobs."""

import functools
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from hpckit.backends.base import Backend, Need, Plan, Unconfirmed
from hpckit.backends.job_environment import job_environment
from hpckit.backends.request import JobRequest
from hpckit.backends.slurm import states
from hpckit.backends.slurm.states import matched_statuses, matches, record_job_ids, status_from_events, tag
from hpckit.backends.table import SLURM
from hpckit.errors import HpckitError, InputError
from hpckit.runs.batch import make_log_folders
from hpckit.runs.kinds import DebugSession
from hpckit.runs.record import Layout
from hpckit.runs.run import CANCEL_NAME, Run
from hpckit.runs.status import INFERRED_REASONS, NOT_SUBMITTED, Status
from hpckit.runs.store import Store
from hpckit.script.directives import omitted, options_for
from hpckit.slurm import jobs
from hpckit.slurm.commands import SlurmError
from hpckit.slurm.sbatch import Reply, SubmitTest, drops_variables, read_test_reply, sbatch, sbatch_command
from hpckit.slurm.sbatch_variables import read_variables
from hpckit.slurm.site import cluster_name
from hpckit.spec.problems import Problems
from hpckit.spec.states import FINISHED_STATES, State
from hpckit.util.progress import Progress

if TYPE_CHECKING:  # `ps` does not need the checks
    from hpckit.checks.slurm_request import Checker

_PAUSES_BETWEEN_SEARCHES = (0, 1, 2, 4)  # for a job whose id sbatch did not give
_MOST_CONFIRMED = 50  # runs that one command asks scontrol about
_MAY_RESTART = (State.NODE_FAIL, State.PREEMPTED)  # accounting has such a row for each attempt that Slurm has requeued


class _Unwanted(NamedTuple):
    cluster: str | None
    job_ids: list[str]
    unasked: set[str]  # those that the user did not cancel, and is therefore told about


class SlurmBackend(Backend):
    name = SLURM

    def __init__(self, store: Store, progress: Progress) -> None:
        self.warn = progress.warn
        self._checker: Checker | None = None
        self._unwanted: list[_Unwanted] = []
        self.cluster = cluster_name()
        self._unverified: dict[str, str] = {}  # by run id: why its job id cannot be trusted right now
        self._absent: set[str] = set()  # the runs whose jobs scontrol does not know either
        self._live_ids: dict[str, list[str]] = {}  # of a sweep, whose earlier arrays may be long gone

    def check(self, request: JobRequest, problems: Problems) -> JobRequest:
        given = dict(request.components()[0])
        if (
            request.experiment.gpus or request.experiment.launcher
        ):  # `gpus: 0` is a choice, and a launcher needs the key.
            given.setdefault("gres", "")
        filled, ignored = read_variables(given)
        for name, (option, value) in filled.items():
            request = request.with_sbatch_option(option, value, name, problems)
            self.warn(f"The {option} is {value}, from {name}.")
        if ignored:
            self.warn(f"Ignoring {', '.join(ignored)}. Set such options with flags, or in the file or the config.")
        if not request.existing and (left_out := omitted(request.experiment, request.site)):
            self.warn(f"Left out, by the site's settings: {', '.join(left_out)}.")
        return request

    def _checker_for(self, plan: Plan) -> "Checker":
        from hpckit.checks.slurm_request import Checker

        if not self._checker:
            self._checker = Checker(self.warn, fresh=plan.options.thorough)
        return self._checker

    def _nodes_are_here(self) -> bool:
        cluster = self._checker and self._checker.cluster
        return bool(cluster and cluster.is_this_machine)

    def lay_out(self, plan: Plan, again: Sequence[int] | None, problems: Problems) -> Layout:
        from hpckit.backends.slurm.checks import lay_out

        return lay_out(plan.request, again, self._checker_for(plan).cluster, plan.store.root, problems, self.warn)

    def check_plan(self, plan: Plan, problems: Problems) -> Plan:
        if not plan.options.check:
            return plan
        from hpckit.backends.slurm.checks import check_resources, check_visible

        job = plan.request.for_one_job()
        check_resources(job, self._checker_for(plan), functools.cache(lambda: test_submit(job)), problems)
        if not self._nodes_are_here():
            check_visible(plan.request, plan.store.root, problems, self.warn)
        return plan

    def preflight(self, plan: Plan, is_alone: bool, problems: Problems) -> Plan:
        """With one job, the submit is its own test. With more, none may be queued if Slurm would refuse another."""
        from hpckit.checks.slurm_request import lasting_refusal

        if self._checker:
            self._checker.warn_of_reservations()
        options = plan.options
        if options.thorough or (not is_alone and options.check and not options.dry_run):
            test = test_submit(plan.request.for_one_job())
            if test.refusal and (refusal := lasting_refusal(test, self._checker_for(plan).cluster)):
                problems.add(plan.request.experiment.where("file"), f"Slurm refuses the job:\n{refusal}")
        return plan

    def can_read(self, path: Path) -> bool:
        from hpckit.checks.storage import node_local_root

        return self._nodes_are_here() or not node_local_root(path)

    def is_here(self, run: Run) -> bool:
        # If the cluster's name is not known, Slurm is down or missing, and the next query reports that.
        same_cluster = self.cluster is None or run.record["slurm_cluster"] in (None, self.cluster)
        return same_cluster and run.record["user"] == os.getuid()

    def passes_environment(self, request: JobRequest) -> bool:
        experiment, site = request.experiment, request.site
        if _uses_salloc(request):
            return True
        if "export" not in site.omit and "ALL" not in str(experiment.sbatch.get("export", "ALL")).upper().split(","):
            return False
        return site.secrets == "environment" if site.secrets else not drops_variables(site.sbatch)

    def submit(self, run: Run, plan: Plan, interrupted: threading.Event) -> None:
        if run.batch:
            make_log_folders(run.batch)
        if not run.is_sweep:
            self._send(run, plan, interrupted)
            return
        from hpckit.backends.slurm.arrays import submit_arrays

        def send(tasks: str, earlier: str | None, first: int) -> None:
            if not (run.job_id and run.is_cancelled):
                self._send(run, plan, interrupted, tasks, earlier, [str(first)])

        submit_arrays(run, send, self.warn)

    def _send(
        self,
        run: Run,
        plan: Plan,
        interrupted: threading.Event,
        array: str | None = None,
        earlier: str | None = None,
        words: Sequence[str] = (),
    ) -> None:
        """Queue one job. `earlier` is a job that it must follow, and `words` are the script's arguments."""
        options = run.experiment.sbatch
        arguments = [f"--array={array}"] if array else []
        if plan.options.hold:
            arguments.append("--hold")
        if "comment" not in options:  # some sites give comments a meaning, so the user's own stays as it is
            arguments.append(f"--comment={tag(run)}")
        if conditions := _conditions(plan, earlier):
            if options.get("dependency"):
                conditions.append(str(options["dependency"]))
            arguments += [f"--dependency={','.join(conditions)}", "--kill-on-invalid-dep=yes"]
        sent_to = options.get("clusters") or os.environ.get("SLURM_CLUSTERS")
        if sent_to:
            run.record["sent_to"] = str(sent_to)
            run.save()
        if _uses_salloc(plan.request):
            from hpckit.slurm.interactive import salloc

            asked = {
                "job-name": run.record["name"],
                **options_for(run.experiment, plan.request.site),
                "chdir": str(run.dir),
            }
            reply = salloc(asked, arguments, run.script, run.log, job_environment(plan.secrets) | _routing())
        else:
            reply = _sbatch([*arguments, str(run.script), *words], plan.request, plan.secrets, interrupted)
        job_id, named = reply.job or (self._search(run, reply, interrupted), run.record["sent_to"])
        run.record["job_ids"].append(job_id)
        run.record["sent_to"] = None if named == self.cluster else named
        try:
            run.save()
        except OSError as error:
            raise Unconfirmed(
                f"{run.id} is job {job_id}, but its record cannot be written: {error.strerror}."
            ) from None
        if run.is_cancelled:  # `cancel` could not see this job yet
            with suppress(SlurmError):  # the next command tries again
                jobs.cancel([job_id], run.record["sent_to"])
        if reply.messages:
            with suppress(OSError):  # a closed terminal must not undo a job that is queued
                self.warn(reply.messages if reply.job else f"sbatch gave no clear answer, but job {job_id} is queued.")

    def _search(self, run: Run, reply: Reply, interrupted: threading.Event) -> str:
        """Find the id of the run's job after sbatch gave none. The job is never submitted a second time."""
        if reply.unreachable:
            raise _refusal(reply)
        failure = None
        for pause in _PAUSES_BETWEEN_SEARCHES:
            time.sleep(pause)
            try:
                found = matches([run], jobs.my_jobs(run.record["sent_to"])).get(run.id, [])
                for job in [job for job in found if job.id not in run.record["job_ids"]][:1]:
                    # Slurm keeps a record of some of the jobs that it refuses.
                    if not (reply.refused and job.state == State.FAILED and not job.nodes):
                        return job.id
                failure = None
            except SlurmError as error:
                failure = error
            if reply.refused or interrupted.is_set():
                break
        if not run.job_id and (start := run.events().get("start")):
            return start.words[0]
        if reply.refused:
            raise _refusal(reply)
        try:
            accounted = [] if failure else jobs.accounted_since(run.record["created"], run.record["sent_to"])
            if ids := states.unrecorded_ids(run, accounted):
                return ids[-1]
        except SlurmError as error:
            failure = error
        if failure or run.job_id or not run.withdraw():
            raise Unconfirmed(
                f"{reply.messages}\nSlurm did not say whether it queued {run.id}. "
                "Do not submit it again yet: `hpckit ps` finds out once Slurm answers."
            )
        # The run is kept, so that a job which appears after all is found by its tag, and cancelled.
        run.record["outcome"] = NOT_SUBMITTED._asdict()
        raise Unconfirmed(f"{reply.messages}\nSlurm does not have the job, so it is safe to submit again.".strip())

    def reconcile(self, runs: Sequence[Run], need: Need) -> dict[str, Status]:
        """Cancel the jobs that have turned up for runs which were cancelled, withdrawn or resumed."""
        statuses = self.status(runs)
        for cluster, job_ids, unasked in self._unwanted:
            with suppress(SlurmError):  # the next command tries again
                jobs.cancel(job_ids, cluster)
                if unasked:
                    self.warn(f"Job {', '.join(sorted(unasked))} was cancelled, as its run was withdrawn or resumed.")
        return statuses

    def status(self, runs: Sequence[Run]) -> dict[str, Status]:
        statuses: dict[str, Status] = {}
        self._absent, self._unwanted = set(), []
        self._unverified = {
            run.id: f"it belongs to user {run.record['user']} on cluster {run.record['slurm_cluster']}"
            for run in runs
            if not self.is_here(run)
        }
        for cluster, group in _by_cluster(run for run in runs if run.id not in self._unverified).items():
            statuses |= self._ask(group, cluster)
        return {
            run.id: statuses.get(run.id) or run.outcome or status_from_events(run, is_forgotten=False) for run in runs
        }

    def _ask(self, runs: list[Run], cluster: str | None) -> dict[str, Status]:
        try:
            remembered = jobs.my_jobs(cluster)
        except SlurmError as error:
            if cluster and (statuses := self._ask_without_routing(runs)):
                return statuses
            self.warn(f"Slurm does not answer, so states may be out of date: {error}")
            self._unverified |= {run.id: f"Slurm does not answer: {error}" for run in runs}
            return {}
        statuses = self._match(runs, remembered, cluster)
        unlisted = [run for run in runs if run.id not in statuses and not states.is_withdrawn(run)]
        return statuses | self._ask_about_unlisted(unlisted, cluster)

    def _match(self, runs: Sequence[Run], known: Sequence[jobs.Job], cluster: str | None) -> dict[str, Status]:
        """Return the statuses of the runs whose jobs are in `known`, which the controller has just listed."""
        if unwanted := states.unwanted_jobs(runs, known):
            unasked = set(unwanted).difference(*(run.record["job_ids"] for run in runs if run.is_cancelled))
            self._unwanted.append(_Unwanted(cluster, unwanted, unasked))
        statuses = matched_statuses(runs, known)
        sweeps = {run.id: run for run in runs if run.is_sweep}
        for run_id, tasks in matches(list(sweeps.values()), known).items():
            self._live_ids[run_id] = states.live_arrays(sweeps[run_id], tasks)
        for run in runs:
            if run.id not in statuses:
                continue
            if run.outcome and (run.is_cancelled or states.is_withdrawn(run)):
                statuses[run.id] = run.outcome
            else:
                states.when_present(run)
        return statuses

    def _ask_about_unlisted(self, runs: list[Run], cluster: str | None) -> dict[str, Status]:
        """One reply of squeue proves nothing. A site's wrapper may be stale, or print nothing when it fails."""
        for run in runs:
            self._unverified[run.id] = "Slurm does not say whether it has the job"
            if not run.job_id and (start := run.events().get("start")):
                record_job_ids(run, [start.words[0]])
        try:
            self._find_unrecorded([run for run in runs if not run.job_id and not run.is_being_submitted()], cluster)
            ids = [job_id for run in runs for job_id in run.record["job_ids"]]
            accounted = matched_statuses(runs, jobs.accounted_jobs(ids, cluster)) if ids else {}
        except SlurmError as error:
            self.warn(f"Slurm's accounting does not answer, so states may be out of date: {error}")
            return {}
        statuses = {run.id: states.without_a_job(run) for run in runs if not run.job_id}
        runs = [run for run in runs if run.job_id]
        doubtful = []
        for run in runs:
            status = accounted.get(run.id)
            # For an array, accounting may so far have only the tasks that have ended.
            if status and status.finished and status.state not in _MAY_RESTART and not (run.is_sweep or run.is_array):
                statuses[run.id] = status
            elif not (status and status.finished) and (end := states.recorded_end(run)):
                statuses[run.id] = end
            elif status or not run.outcome:
                doubtful.append(run)
        for place, run in enumerate(doubtful):
            status = accounted.get(run.id)
            confirmed = self._confirm(run, status, cluster) if place < _MOST_CONFIRMED else None
            unfinished = status if status and not status.finished else None
            statuses[run.id] = confirmed or unfinished or states.unknown(run)
        return statuses

    def _find_unrecorded(self, runs: Sequence[Run], cluster: str | None) -> None:
        if not runs:
            return
        accounted = jobs.accounted_since(min(run.record["created"] for run in runs), cluster)
        for run in runs:
            if ids := states.unrecorded_ids(run, accounted):
                record_job_ids(run, ids)

    def _confirm(self, run: Run, accounted: Status | None, cluster: str | None) -> Status | None:
        """Ask scontrol about the run's jobs. Return None if it does not answer either."""
        try:
            shown = [job for job_id in run.record["job_ids"] for job in jobs.shown_jobs(job_id, cluster)]
        except SlurmError:
            return None
        if status := self._match([run], shown, cluster).get(run.id):
            del self._unverified[run.id]
            return status
        self._absent.add(run.id)
        # If accounting says that the job still runs, it is lagging behind.
        if accounted and accounted.finished:
            return accounted
        return run.outcome or states.when_absent(run)

    def live_jobs(self, run: Run) -> list[str]:
        if not self.is_here(run):
            if run.outcome and run.outcome.reason in INFERRED_REASONS:
                raise InputError(
                    f"The job of {run.id} may still run, which only its owner on {run.record['slurm_cluster']} can "
                    "see. Resume it there."
                )
            return []
        cluster = run.record["sent_to"]
        known = jobs.my_jobs(cluster)
        # These are asked for even if they are listed, as a stale list may show the end of a requeued attempt.
        known += [job for job_id in run.record["job_ids"] for job in jobs.shown_jobs(job_id, cluster)]
        return sorted({job.id for job in matches([run], known).get(run.id, []) if job.state not in FINISHED_STATES})

    def _ask_without_routing(self, runs: list[Run]) -> dict[str, Status]:
        """Ask without -M, which needs the accounting database. The cluster that sbatch named may be this one."""
        with suppress(SlurmError):
            if len(statuses := matched_statuses(runs, jobs.my_jobs(None))) == len(runs):
                for run in runs:
                    run.record["sent_to"] = None
                    record_job_ids(run, run.record["job_ids"])
                return statuses
        return {}

    def cancel(self, runs: Sequence[Run]) -> None:
        # A run that has no job now is only marked, so that a job which appears later is cancelled.
        jobless = [run for run in runs if run.id in self._absent or (not run.job_id and run.withdraw())]
        others = [run for run in runs if run not in jobless]
        marked = [run for run in others if run.id not in self._unverified]
        for run in (*jobless, *marked):
            run.mark_cancelled()
        try:
            self._control(jobs.cancel, "cancelled", others)
        except SlurmError:
            for run in marked:  # the user is told that it failed, so no later command may cancel it
                (run.dir / CANCEL_NAME).unlink(missing_ok=True)
            raise

    def release(self, runs: Sequence[Run]) -> None:
        self._control(jobs.release, "released", runs)

    def _control(self, action: Callable[[list[str], str | None], None], done: str, runs: Sequence[Run]) -> None:
        # An id that Slurm has not just confirmed may belong to some other job by now.
        for cluster, group in _by_cluster(run for run in runs if run.id not in self._unverified).items():
            if ids := [job_id for run in group for job_id in self._live_ids.get(run.id, run.record["job_ids"])]:
                action(ids, cluster)
        if failed := [
            f"{run.id} was not {done}: {self._unverified[run.id]}." for run in runs if run.id in self._unverified
        ]:
            raise HpckitError("\n".join(failed))


def test_submit(request: JobRequest) -> SubmitTest:
    """Ask sbatch what would become of the request, without creating a job."""
    import tempfile

    with tempfile.NamedTemporaryFile() as file:
        file.write(os.fsencode(request.stub()))
        file.flush()
        reply = _sbatch(["--test-only", file.name], request, {"SLURM_TIME_FORMAT": "%s"}, threading.Event())
    return read_test_reply(reply)


def _conditions(plan: Plan, earlier: str | None) -> list[str]:
    """Return the parts of --dependency."""
    job_ids: dict[str, list[str]] = {"afterok": [], "afterany": [earlier] if earlier else []}
    for other in plan.awaited:
        job_ids["afterany" if other.id in plan.may_fail else "afterok"] += other.record["job_ids"]
    return [":".join([kind, *ids]) for kind, ids in job_ids.items() if ids]


def _uses_salloc(request: JobRequest) -> bool:
    return isinstance(request.kind, DebugSession) and request.site.debug == "salloc"


def _sbatch(
    arguments: list[str], request: JobRequest, variables: Mapping[str, str], interrupted: threading.Event
) -> Reply:
    options = [f"--{name}" if value is True else f"--{name}={value}" for name, value in request.command_line().items()]
    command = [*sbatch_command(request.site.sbatch), "--parsable", *options, *arguments]
    # The paths in the user's own script may be relative to the folder from which it was submitted.
    folder = request.existing.batch["submit_dir"] if request.existing else None
    return sbatch(command, job_environment(variables) | _routing(), folder, interrupted)


def _routing() -> dict[str, str]:
    """Sites with several clusters route jobs with this variable.

    sbatch then names the cluster, and the run records it.
    """
    return {name: os.environ[name] for name in ("SLURM_CLUSTERS",) if name in os.environ}


def _refusal(reply: Reply) -> HpckitError:
    if reply.unreachable:
        return HpckitError(f"{reply.messages}\nSlurm is set up here but does not answer. Try again later.")
    return InputError(f"Slurm refused the job:\n{reply.messages}")


def _by_cluster(runs: Iterable[Run]) -> dict[str | None, list[Run]]:
    groups: dict[str | None, list[Run]] = {}
    for run in runs:
        groups.setdefault(run.record["sent_to"], []).append(run)
    return groups
