"""Checking everything that a submit needs, before anything is queued or rented."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from hpckit.backends import registry
from hpckit.backends.base import Backend, Plan
from hpckit.backends.request import JobRequest, SubmitOptions
from hpckit.backends.table import Feature
from hpckit.checks import storage
from hpckit.checks.shell_text import check_text
from hpckit.core.submit.checks import check_files
from hpckit.core.submit.job_setup import JobSetup, SetupHere, SetupOnItsMachine
from hpckit.core.submit.push_target import ready_to_push
from hpckit.core.submit.requests import load_requests
from hpckit.errors import InputError
from hpckit.runs.kinds import Sweep
from hpckit.runs.record import Choice
from hpckit.runs.run import Run
from hpckit.runs.store import Store
from hpckit.spec.config import Config, load_config
from hpckit.spec.load import Overrides
from hpckit.spec.problems import Problems
from hpckit.spec.secrets import find_secrets
from hpckit.spec.units import describe_dollars
from hpckit.util.progress import Progress

if TYPE_CHECKING:
    from hpckit.core.submit.dependencies import DependencyFinder

ASKS_ABOVE_COST, ASKS_ABOVE_PRICE = 10, 5  # dollars at worst, and dollars an hour


def plan_submit(
    files: Sequence[Path], command: Sequence[str], overrides: Overrides, options: SubmitOptions, progress: Progress
) -> list[Plan]:
    problems = Problems()
    config = load_config(problems, progress.caller)
    requests = load_requests(files, command, overrides, config, problems, progress, as_steps=True)
    if options.from_steps or any(request.step for request in requests):
        from hpckit.core.submit.pipelines import choose_steps

        requests = choose_steps(requests, options.from_steps, config, problems, progress)
    return Planner(config, options, problems, progress).plan(requests)


def _choices_of(run: Run) -> dict[str, Choice]:
    """A run that never started has not used a trial, so it takes the one that is best now."""
    top = run.sweep or run
    return {name: choice for name, choice in top.choices.items() if choice["is_made"] and top.has_started}


class Planner:
    def __init__(self, config: Config, options: SubmitOptions, problems: Problems, progress: Progress) -> None:
        self.config, self.options, self.problems, self.progress = config, options, problems, progress
        self.store = Store(config.storage, config.caller)
        self._backends: dict[str, Backend] = {}
        self._finder: DependencyFinder | None = None

    def with_dependencies(self, request: JobRequest, kept: Mapping[str, Choice]) -> JobRequest:
        """Find the runs that the job waits for. `kept` has the best trials that a repeated run started from."""
        experiment = request.experiment
        # In a pipeline, the flag is for the steps that come first.
        is_first = not (request.pipeline and request.pipeline.steps[str(request.step)]["after"])
        if takes_flag := bool(self.options.after) and is_first:
            origins = {**experiment.origins, "after": "--after"}
            experiment = replace(experiment, after=tuple(self.options.after), origins=origins)
        if not (experiment.after or request.step):
            return request
        from hpckit.core.submit import dependencies

        self._finder = self._finder or dependencies.DependencyFinder(self.store, self.problems, self.progress)
        request = self._finder.resolve(request._replace(experiment=experiment), kept)
        if takes_flag:  # by id, because a name may mean another run later
            self.options = self.options._replace(after=request.experiment.after)
        return request

    def with_options(self, request: JobRequest) -> JobRequest:
        """Add the flags to what the record keeps, so that `why` can print the whole command again."""
        options, typed = self.options, dict(request.overrides.options)
        if options.after:
            typed["--after"] = list(options.after)
        for flag, value in (("--parallel", request.overrides.parallel), ("--profiler", options.profiler)):
            if value:
                typed[flag] = [str(value)]
        switches = {"--hold": options.hold, "--no-check": not options.check, "--skip-data": options.skip_data}
        typed |= {flag: [] for flag, is_given in switches.items() if is_given}
        return request._replace(overrides=request.overrides._replace(options=typed))

    def plan(self, requests: Sequence[JobRequest]) -> list[Plan]:
        requests = [self.with_options(self.with_dependencies(request, {})) for request in requests]
        setup = self._setup_for(requests)
        plans = [self._check(request, setup, is_frozen=False) for request in requests]
        to_freeze = [index for index, request in enumerate(requests) if not request.existing]
        makers = {index: setup.look_at_environment(plans[index]) for index in to_freeze}
        # Building an env can take long, so every check that can comes before it. `prepare` changes the project, so a
        # project with one is read afterwards.
        projects = {}
        for index in to_freeze:
            if not (requests[index].experiment.prepare and makers[index]):
                projects[index] = setup.read_project(plans[index])
        plans = self._finish_checks(plans)
        if any(makers.values()):  # The user may edit the project while an env is built.
            setup.listings.clear()
        # Experiments that are submitted together share a project, so each one's code is kept free of all their secrets.
        secrets: dict[str, str] = {}
        for plan in plans:
            secrets |= {**plan.secrets, **plan.backend.private_keys(plan.request.source)}
            secrets |= {f"URL {number} of `notify`": url for number, url in enumerate(plan.urls, 1)}
        for index in sorted(to_freeze, key=lambda index: index in projects):  # those with a `prepare` come first
            maker = makers[index]
            with maker.make_and_hold() if maker else nullcontext() as assets:
                if maker and requests[index].experiment.prepare:
                    setup.listings.clear()
                if any(makers.values()):
                    projects[index] = setup.read_project(plans[index]._replace(assets=assets))
                    self.problems.raise_if_any()
                plans[index] = setup.freeze(plans[index]._replace(assets=assets), projects[index], secrets)
        return self._finish(plans, setup)

    def plan_again(self, request: JobRequest, run: Run, trials: Sequence[int] | None, continues: bool) -> Plan:
        setup = self._setup_for([request])
        request = self.with_options(self.with_dependencies(request, _choices_of(run)))
        plan = self._check(request, setup, is_frozen=True, trials=trials)
        setup.check_rerun(plan)
        (plan,) = self._finish_checks([plan])
        plan = setup.repeat(plan._replace(rerun_of=run.id), run, continues)
        if not plan.manifest:
            return plan
        return self._finish([plan], setup)[0]

    def plan_session(self, request: JobRequest) -> Plan:
        setup = self._setup_for([request])
        request = request._replace(experiment=replace(request.experiment, after=()))
        plan = self._check(request, setup, is_frozen=True)
        maker = setup.look_at_environment(plan)
        (plan,) = self._finish_checks([plan])
        if maker:
            plan = plan._replace(assets=maker.make())
        return self._finish([plan], setup)[0]

    def _setup_for(self, requests: Sequence[JobRequest]) -> JobSetup:
        shares_storage = [Feature.SHARED_STORAGE in self._backend(request).features for request in requests]
        if any(shares_storage) and not all(shares_storage):
            raise InputError("Only some of these files are for a cloud. Submit them separately, or choose one with -p.")
        kind = SetupHere if all(shares_storage) else SetupOnItsMachine
        return kind(self.config, self.problems, self.progress)

    def _backend(self, request: JobRequest) -> Backend:
        name = registry.name_for(self.config, request.experiment.partition)
        if name not in self._backends:
            self._backends[name] = registry.open_backend(name, self.store, self.progress)
        return self._backends[name]

    def _check(
        self, request: JobRequest, setup: JobSetup, is_frozen: bool, trials: Sequence[int] | None = None
    ) -> Plan:
        problems, backend = self.problems, self._backend(request)
        registry.refuse_missing_features(self.config, request, self.options, problems)
        if request.existing and Feature.SBATCH_SCRIPT not in backend.features:
            problems.raise_if_any()
        secrets: dict[str, str] = {}
        if not request.existing:
            experiment = request.experiment
            check_text(experiment, problems, self.progress.warn)
            with problems.at():
                secrets = find_secrets(experiment, request.source, problems, caller=self.config.caller)
                experiment, secrets = ready_to_push(experiment, request.source, secrets, problems, self.config.caller)
            request = request._replace(experiment=experiment)
        with problems.at(request.where("partition")):
            registry.check_partition(self.config, request.experiment.partition)
        if Feature.AFTER in backend.features:
            self._check_queue_of_dependencies(request, backend)
        plan = Plan(self.store, request, self.options, backend, secrets)
        if request.experiment.notify:
            from hpckit.core.submit.notifier import with_recipients

            plan = with_recipients(plan, self.config, problems, self.progress)
        request = backend.check(plan.request, problems)
        plan = plan._replace(request=request)
        if self.options.check:
            check_files(request._replace(experiment=backend.experiment_to_run(plan)), is_frozen, problems)
        setup.check_experiment(plan)
        if request.experiment.sweep:
            plan = plan._replace(request=request._replace(kind=Sweep(backend.lay_out(plan, trials, problems))))
        return backend.check_plan(plan, problems)

    def _check_queue_of_dependencies(self, request: JobRequest, backend: Backend) -> None:
        for other in (dependency.run for dependency in request.dependencies):
            if (
                other
                and not other.outcome
                and (other.record["scheduler"] != backend.name or not backend.is_here(other))
            ):
                self.problems.add(
                    request.where("after"),
                    f"{other.id} is in another queue than this job would be. Use `hpckit wait` first.",
                )

    def _finish_checks(self, plans: Sequence[Plan]) -> list[Plan]:
        self.problems.raise_if_any()
        checked = [plan.backend.preflight(plan, len(plans) == 1, self.problems) for plan in plans]
        self.problems.raise_if_any()
        if self.options.check and (shortage := storage.shortage(self.store.root)):
            self.progress.warn(shortage)
        if not self.options.dry_run:
            self.store.create()
        return checked

    def _finish(self, plans: Sequence[Plan], setup: JobSetup) -> list[Plan]:
        for plan in plans:
            if self.options.profiler and self.options.check:
                setup.check_profiler(plan, self.options.profiler)
        prepared = [plan.backend.prepare(plan) for plan in plans]
        if not self.options.dry_run:
            self._confirm_price(prepared)
        return prepared

    def _confirm_price(self, plans: Sequence[Plan]) -> None:
        prices = [plan.price for plan in plans if plan.price]
        hourly, worst = sum(price.hourly for price in prices), sum(price.worst for price in prices)
        if hourly <= ASKS_ABOVE_PRICE and worst <= ASKS_ABOVE_COST:
            return
        terms = f"up to {describe_dollars(hourly)} an hour, and {describe_dollars(worst)} at worst"
        if self.progress.confirm(f"Rent for {terms}?"):
            return
        if self.progress.is_interactive:
            raise InputError("Nothing was rented.")
        limits = f"${ASKS_ABOVE_PRICE} an hour or ${ASKS_ABOVE_COST} in all"
        fix = "agree with -y" if hourly > ASKS_ABOVE_PRICE else "agree with -y, or set --max-cost"
        raise InputError(f"This costs {terms}. Above {limits}, {fix}.")
