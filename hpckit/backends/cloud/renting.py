"""What the backends that rent machines share: the price, the files to send, and the ledger."""

import base64
import threading
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from hpckit.backends import layout
from hpckit.backends.base import Backend, Need, Plan, Unconfirmed
from hpckit.backends.cloud import checks, leftovers, machines, upload
from hpckit.backends.cloud.agent_requests import CancelTrial, JobFile
from hpckit.backends.cloud.gpus import image_for
from hpckit.backends.cloud.ledger import Lease, Ledger, Phase
from hpckit.backends.cloud.orders import Orders
from hpckit.backends.cloud.provider import Account
from hpckit.backends.cloud.providers import account_keys, cloud_named, open_account
from hpckit.backends.cloud.quote import Quote, default_time, get_quote, machine_request, reserve
from hpckit.backends.cloud.reconcile import NotFetched
from hpckit.backends.cloud.tokens import needed_tokens
from hpckit.backends.request import JobRequest
from hpckit.backends.table import Feature, backend_for_provider, refusal
from hpckit.errors import HpckitError, in_words
from hpckit.remote.file_list import FileList
from hpckit.runs.record import Layout
from hpckit.runs.run import CANCEL_NAME, Run
from hpckit.runs.status import NOT_SUBMITTED, Status
from hpckit.runs.store import Store
from hpckit.runs.trials import Trial
from hpckit.snapshot.project import Project
from hpckit.snapshot.variables import SEARCH_PATHS
from hpckit.spec.clouds import Cloud
from hpckit.spec.config import load_config
from hpckit.spec.experiment import Experiment
from hpckit.spec.pins import Pins
from hpckit.spec.problems import Problems
from hpckit.spec.project import Source
from hpckit.spec.secrets import hub_token
from hpckit.spec.site import Site
from hpckit.spec.states import State
from hpckit.util import interrupts
from hpckit.util.progress import Progress


class RentingBackend(Backend):
    """The local run folder is a copy of the one on the machine, where the local backend runs the job."""

    def __init__(self, store: Store, progress: Progress) -> None:
        self.store, self.progress, self.ledger = store, progress, Ledger(store.root)
        self.caller = store.caller

    @abstractmethod
    def _check_files(self, files: FileList, plan: Plan) -> None:
        """Raise InputError if these files cannot be sent, or if the user does not agree to send them."""

    @abstractmethod
    def _launch(self, plan: Plan, files: FileList, orders: Orders) -> None:
        """Order a machine and start the job on it. After any error but Unconfirmed, the caller destroys the machine."""

    @abstractmethod
    def _take_steps(self, run: Run, lease: Lease, need: Need) -> Status:
        """Do what is due for a machine whose job was launched. The caller holds the run's lock in the ledger."""

    @abstractmethod
    def _cancel_now(self, lease: Lease) -> None:
        """Pass a cancel on at once, because it cannot be noted in the run's folder."""

    def _cloud(self, request: JobRequest) -> Cloud:
        cloud = cloud_named(load_config(Problems(), self.caller), request.experiment.partition)
        assert cloud
        return cloud

    def check(self, request: JobRequest, problems: Problems) -> JobRequest:
        cloud, pins = self._cloud(request), Pins(request.source.project, self.store.root, self.caller)
        experiment = checks.with_machine_image(request.experiment, pins)
        checks.refuse_what_cannot_run(experiment, cloud, problems)
        if not experiment.results and (message := refusal(self.name, Feature.KEPT_OUTPUTS, cloud.name)):
            problems.add(experiment.where("results") or experiment.where("file"), message)
        # With restarts or trials, only the rental as a whole gets a default limit.
        if experiment.time is None and not (experiment.requeue or experiment.sweep):
            experiment = replace(experiment, time=default_time(experiment))
        return request._replace(experiment=experiment, site=Site())

    def lay_out(self, plan: Plan, again: Sequence[int] | None, problems: Problems) -> Layout:
        """This is an estimate. The machine lays the trials out again, and its layout replaces this one."""
        from hpckit.backends.local.machine import usable_cpus

        gpus = machine_request(plan.request.experiment, self._cloud(plan.request)).gpus
        return layout.on_one_machine(plan.request.experiment, None, gpus, usable_cpus())

    def check_plan(self, plan: Plan, problems: Problems) -> Plan:
        experiment, source, secrets = plan.request.experiment, plan.request.source, dict(plan.secrets)
        if experiment.results and (token := hub_token(source, self.caller)):
            secrets = {"HF_TOKEN": token} | secrets
        with problems.at(experiment.where("models", "datasets")):
            secrets = needed_tokens(experiment, source, load_config(Problems(), self.caller), self.progress) | secrets
        return plan._replace(secrets=secrets)

    def experiment_to_run(self, plan: Plan) -> Experiment:
        experiment = checks.for_the_machine(plan.request.experiment)
        restored = {name: text for name, text in plan.restored.items() if text and name not in SEARCH_PATHS}
        return replace(experiment, env={**restored, **experiment.env})

    def check_project(self, project: Project, problems: Problems) -> None:
        checks.refuse_unnamed_credentials(project, problems)

    def preflight(self, plan: Plan, is_alone: bool, problems: Problems) -> Plan:
        cloud, source = self._cloud(plan.request), plan.request.source
        account = open_account(cloud, source)
        checks.refuse_the_key(plan, list(account_keys(source).values()))
        self.progress.status(f"asking {account.title} for offers")
        self._check_account(account)
        return plan._replace(price=get_quote(plan.request.experiment, cloud, account))

    def _check_account(self, account: Account) -> None:
        """Raise InputError if the account is not ready to run a job."""

    def private_keys(self, source: Source) -> Mapping[str, str]:
        return account_keys(source)

    def prepare(self, plan: Plan) -> Plan:
        quote, experiment = quote_of(plan), plan.request.experiment
        files = upload.files_to_send(plan, self.progress)
        self._check_files(files, plan)
        plan = upload.without_credentials(plan, self.progress)._replace(price=quote._replace(files=files))
        checks.warn_of_unused_settings(experiment, quote.cloud, self.progress)
        checks.show_price(quote, experiment, self.progress)
        if plan.options.dry_run and (quote.image or not quote.cloud.template):
            self.progress.step("image", image_for(quote.offers[0], quote.image).name)
        return plan

    @contextmanager
    def submitting(self, uuid: str) -> Iterator[threading.Event]:
        """Renting takes minutes, so Ctrl-C acts at once, and `submit` then destroys the machine."""
        leftovers.end_leftovers(self.store, self.progress)
        with interrupts.raised(), self.ledger.lock(uuid):
            yield threading.Event()

    def submit(self, run: Run, plan: Plan, interrupted: threading.Event) -> None:
        quote = quote_of(plan)
        assert quote.files is not None
        orders = Orders(run, quote, self.progress)
        try:
            self._launch(plan, quote.files, orders)
        except Unconfirmed:
            raise
        except BaseException:
            orders.destroy_machine()
            raise

    def _job(self, plan: Plan, run: Run, lease: Lease) -> JobFile:
        return {
            "id": run.id,
            "record": {**run.record, "experiment": self.experiment_to_run(plan).to_json()},
            "subfolder": run.source.subfolder,
            "files": {name: base64.b64encode(content).decode() for name, content in plan.attachments.items()},
            "limit": lease.limit - reserve(lease.cloud),
            "is_bid": bool(lease.offer.bid),
            "checks": plan.options.check,
            "shares_workspace": bool(lease.cloud.volume),
            "packages": plan.manifest.packages if plan.manifest else [],
        }

    def status(self, runs: Sequence[Run]) -> dict[str, Status]:
        """Read the ledger, which has each job's status as the last `reconcile` saw it."""
        known = {run.id: run.outcome or _last_seen(self.ledger.of_run(run)) for run in runs}
        return {run.id: known[run.id]._replace(partition=run.experiment.partition) for run in runs}

    def reconcile(self, runs: Sequence[Run], need: Need) -> dict[str, Status]:
        known, failures = {}, []
        for run in runs:  # a run that cannot be fetched must not keep the machines of the others running
            try:
                known[run.id] = self._reconcile_one(run, need)._replace(partition=run.experiment.partition)
            except NotFetched as error:
                failures.append(str(error))
            except HpckitError as error:  # its lease cannot be read
                if need is Need.STATE:
                    self.progress.warn(str(error))
                else:
                    failures.append(str(error))
                known[run.id] = Status(State.RUNNING)
        if failures:
            raise NotFetched("\n".join(failures))
        return known

    def _reconcile_one(self, run: Run, need: Need) -> Status:
        with self.ledger.lock(run.record["uuid"]) as is_locked:
            run.reload()
            lease = self.ledger.of_run(run)
            last_seen = lease.last_seen if lease else Status(State.CONFIGURING)
            # A run that had no lease a moment ago may turn out to belong to the other renting backend.
            if not is_locked or (lease and backend_for_provider(lease.cloud.provider) != self.name):
                return _last_seen(lease)
            is_open = lease is not None and self.ledger.is_open(lease.label)
            if not lease or lease.phase is not Phase.LAUNCHED or (lease.ended and not is_open):
                if lease and is_open:
                    leftovers.destroy(self.ledger, lease, self.progress)
                return last_seen if last_seen.finished else NOT_SUBMITTED
            try:
                return self._take_steps(run, lease, need)
            except NotFetched as error:
                if need is not Need.STATE:
                    raise
                self.progress.warn(str(error))
                return last_seen._replace(state=State.COMPLETING)
            except (HpckitError, OSError) as error:
                self.progress.warn(in_words(error) or f"hpckit failed on {lease.name}.")
                return last_seen

    def cancel(self, runs: Sequence[Run]) -> None:
        """Note the cancel. The next `reconcile` passes it on, whichever command calls that."""
        leases = [self.ledger.of_run(run) for run in runs]
        for run, lease in zip(runs, leases, strict=True):
            try:
                (run.dir / CANCEL_NAME).touch()
            except OSError:
                if not lease or lease.phase is not Phase.LAUNCHED or lease.stopped:
                    raise
                self._cancel_now(lease)

    def cancel_trial(self, trial: Trial) -> None:
        if trial.sweep.outcome:
            trial.cancel()
        else:
            machines.host_of_run(trial.sweep).call_agent(CancelTrial(trial.id), type(None), self.progress)


def quote_of(plan: Plan) -> Quote:
    assert isinstance(plan.price, Quote)
    return plan.price


def _last_seen(lease: Lease | None) -> Status:
    """Only `reconcile` may call a run finished, because the machine may still hold its results."""
    if not lease:
        return Status(State.CONFIGURING)
    if lease.last_seen.finished:
        return lease.last_seen._replace(state=State.COMPLETING)
    return lease.last_seen
