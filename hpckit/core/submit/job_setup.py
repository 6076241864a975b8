"""The steps of planning that depend on where a job's env, data and working tree are made."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from hpckit.backends.base import Plan
from hpckit.backends.table import Feature
from hpckit.checks import idle_nodes, installs, pasted_text, storage
from hpckit.core.run_info import asset_paths
from hpckit.core.submit import freeze
from hpckit.runs.record import Assets
from hpckit.runs.run import Run
from hpckit.script.prepared import needs_assets
from hpckit.snapshot.listing import Listing
from hpckit.snapshot.program import Program
from hpckit.snapshot.project import Project
from hpckit.spec.config import Config
from hpckit.spec.experiment import LOCAL, Experiment
from hpckit.spec.problems import Problems
from hpckit.spec.project import Source
from hpckit.util.progress import Progress

if TYPE_CHECKING:
    from hpckit.core.submit.assets import AssetMaker


@dataclass(repr=False, eq=False)
class JobSetup(ABC):
    """The planner chooses one subclass for all the jobs of a submit."""

    config: Config
    problems: Problems
    progress: Progress
    listings: dict[str, Listing] = field(default_factory=dict)  # Jobs that are submitted together share them.

    @abstractmethod
    def check_experiment(self, plan: Plan) -> None:
        """Check the settings that the job's set-up relies on."""

    @abstractmethod
    def look_at_environment(self, plan: Plan) -> "AssetMaker | None":
        """Check the env's file. Return the maker if the env, models or data are made ready on this machine."""

    @abstractmethod
    def read_project(self, plan: Plan) -> Project:
        """List the project's files, and check that the job will find those that it needs."""

    @abstractmethod
    def freeze(self, plan: Plan, project: Project, secrets: Mapping[str, str]) -> Plan:
        """Return the plan with its frozen code, which holds none of these secrets."""

    @abstractmethod
    def check_rerun(self, plan: Plan) -> None:
        """Check what can be checked before `repeat`."""

    @abstractmethod
    def repeat(self, plan: Plan, run: Run, continues: bool) -> Plan:
        """Return the plan with the code and the inputs of an earlier run."""

    @abstractmethod
    def check_profiler(self, plan: Plan, profiler: str) -> None:
        """Raise InputError if the env lacks the profiler. This is called once the assets are made."""

    def _asset_maker(self, plan: Plan) -> "AssetMaker | None":
        request = plan.request._replace(experiment=plan.backend.experiment_to_run(plan))
        if not needs_assets(request.experiment):
            return None
        from hpckit.core.submit.assets import AssetMaker

        return AssetMaker(request, self.config, plan.secrets, plan.options.dry_run, self.progress)

    def _resolved_maker(self, plan: Plan) -> "AssetMaker | None":
        maker = self._asset_maker(plan)
        if maker:
            with self.problems.at(plan.request.experiment.environment_origin):
                maker.resolve()
        return maker

    def _check_sweep(self, experiment: Experiment, runs_with_this_python: bool) -> None:
        if experiment.sweep:
            from hpckit.core.submit.sweeps import check_sweep

            check_sweep(experiment, runs_with_this_python, self.problems, self.progress)

    def _checked_project(self, plan: Plan, is_prepared: bool) -> Project:
        """Until `prepare` and `build` have run, a missing file is no mistake."""
        experiment, built = plan.request.experiment, _built_files(plan.store.root, plan.assets)
        is_complete = is_prepared or not experiment.prepare
        project = freeze.read_project(
            plan.request, plan.store, self.listings, self.problems if is_complete else None, built
        )
        is_complete = is_complete and bool(built or not experiment.build)
        if plan.options.check:
            freeze.check_project(project, self.problems, is_complete, freeze.takes_outputs(plan.request.dependencies))
            plan.backend.check_project(project, self.problems)
        return project


class SetupHere(JobSetup):
    """The job shares this machine's storage, so the submit builds the env and runs `prepare`."""

    def check_experiment(self, plan: Plan) -> None:
        experiment, root = plan.request.experiment, plan.store.root
        if not plan.request.existing:
            self._warn_of_ignored_settings(experiment)
        elif freeze.takes_outputs(plan.request.dependencies):
            self.progress.warn(
                "An sbatch script works in your project, so it does not get the outputs of the runs that it waits for. "
                "HPCKIT_AFTER_FILE has their folders."
            )
        for key, user in (("results", "a push"), ("sweep", "a sweep")):
            if getattr(experiment, key) and not storage.has_locks(root):
                self.problems.add(
                    experiment.where(key), f"{user} needs file locks, and {root} has none. {storage.locks_fix()}"
                )
        self._check_sweep(experiment, runs_with_this_python=True)

    def _warn_of_ignored_settings(self, experiment: Experiment) -> None:
        if os.environ.get("PYTHONPATH") and not experiment.keeps_pythonpath and "SLURM_JOB_ID" not in os.environ:
            self.progress.warn("Your PYTHONPATH does not reach the job. To pass it: `env: {PYTHONPATH: $PYTHONPATH}`.")
        if experiment.image and not experiment.container:
            self.progress.warn(
                "`image` is ignored, because it applies only to cloud runs. To run in that image here too, "
                f"write `container: docker://{experiment.image}` instead."
            )
        if experiment.pip and experiment.container:
            self.progress.warn("`pip` is ignored, because it applies only to cloud runs. The image is used as it is.")
        elif experiment.pip and not (experiment.environment_key or experiment.partition == LOCAL):
            self.progress.warn(
                "`pip` is ignored, because it applies only to cloud runs. The job uses your current Python environment."
            )

    def look_at_environment(self, plan: Plan) -> "AssetMaker | None":
        return self._resolved_maker(plan)

    def read_project(self, plan: Plan) -> Project:
        experiment, project = plan.request.experiment, self._checked_project(plan, is_prepared=not plan.options.dry_run)
        if plan.options.check:
            with self.problems.at(experiment.where("nodes")):
                idle_nodes.check(experiment, project.program)
        if plan.options.check and not self.config.caller.is_rented:  # A rented machine's env ends with the job.
            with self.problems.at(experiment.where("run")):
                installs.refuse_lasting_install(experiment, project.program)
        return project

    def freeze(self, plan: Plan, project: Project, secrets: Mapping[str, str]) -> Plan:
        contents = freeze.find_dotenv(project, self.config.caller)
        for note in (*pasted_text.in_scripts(project.program), *pasted_text.in_dotenv(contents, project.program)):
            self.progress.warn(note)
        plan = freeze.freeze(plan, project, secrets, plan.options, self.progress)
        assert plan.manifest
        freeze.expect_outputs(plan.manifest, project, plan.request.dependencies)
        freeze.point_out_lost_variables(plan, set(project.listing.senders_variables) - {*os.environ}, self.progress)
        for path in (*project.listing.inputs, *project.listing.live):
            if plan.options.check and not plan.backend.can_read(project.source.project / path):
                self.progress.warn(f"{project.source.project / path} is linked, but compute nodes cannot see it.")
        return freeze.with_dotenv(freeze.with_inherited(plan), contents)

    def check_rerun(self, plan: Plan) -> None:
        """The run's own env is used again, so the env's file is not read."""

    def repeat(self, plan: Plan, run: Run, continues: bool) -> Plan:
        from hpckit.core.submit.same_inputs import Repeater, add_data

        plan = Repeater(run, plan.options, continues, False, self.progress).repeat(plan)
        if not plan.manifest:
            return plan
        experiment, code = plan.request.experiment, plan.store.code(plan.manifest.snapshot)
        if plan.options.check and experiment.nodes != run.experiment.nodes:
            frozen = Source(code, code / plan.request.source.subfolder)
            with self.problems.at(experiment.where("nodes")):
                idle_nodes.check(experiment, Program.of(experiment, frozen, plan.manifest.frozen))
            self.problems.raise_if_any()
        maker = self._asset_maker(plan)
        if not maker:
            return plan
        if run.supports(Feature.SHARED_STORAGE):
            return _with_links_into_its_env(plan._replace(assets=maker.make_again(run, code)), run)
        maker.resolve()  # the run's env and data were made on its own machine
        with maker.make_and_hold() as assets:
            add_data(plan, plan.manifest, maker.prepared_paths(), plan.options, self.progress)
        return plan._replace(assets=assets)

    def check_profiler(self, plan: Plan, profiler: str) -> None:
        from hpckit.core.submit.job_shell import check_profiler

        ready = asset_paths(plan.store.root, plan.assets) if plan.assets else None
        check_profiler(plan.request, ready, profiler, self.progress)


class SetupOnItsMachine(JobSetup):
    """The job's own machine gets a copy of the project, builds the env, and runs `prepare`."""

    def check_experiment(self, plan: Plan) -> None:
        self._check_sweep(plan.request.experiment, runs_with_this_python=False)

    def look_at_environment(self, plan: Plan) -> None:
        if plan.options.check:
            self._resolved_maker(plan)

    def read_project(self, plan: Plan) -> Project:
        self.problems.raise_if_any()
        experiment = plan.request.experiment.without_full_paths()  # a full path is on the machine's volume
        plan = plan._replace(request=plan.request._replace(experiment=experiment))
        return self._checked_project(plan, is_prepared=False)

    def freeze(self, plan: Plan, project: Project, secrets: Mapping[str, str]) -> Plan:
        contents = freeze.find_dotenv(project, self.config.caller) if freeze.reads_dotenv(project) else {}
        plan = freeze.freeze(plan, project, secrets, plan.options, self.progress)
        freeze.point_out_lost_variables(plan, os.environ, self.progress)
        return freeze.with_dotenv(plan, contents)

    def check_rerun(self, plan: Plan) -> None:
        self.look_at_environment(plan)

    def repeat(self, plan: Plan, run: Run, continues: bool) -> Plan:
        from hpckit.core.submit.same_inputs import Repeater

        return Repeater(run, plan.options, continues, True, self.progress).repeat(plan)

    def check_profiler(self, plan: Plan, profiler: str) -> None:
        """The env exists only on the job's machine, whose own planner checks it."""


def _built_files(storage: Path, assets: Assets | None) -> Path | None:
    if not (assets and assets["env"]):
        return None
    from hpckit.environments.project_use import read_use

    prefix = storage / "envs" / assets["env"]
    use = read_use(prefix)
    return prefix / use.built if use else None


def _with_links_into_its_env(plan: Plan, run: Run) -> Plan:
    """If the env was built again, the earlier run's links lead into the old one."""
    earlier, built = run.record.get("provisions"), _built_files(plan.store.root, plan.assets)
    if plan.manifest and earlier and built:
        old = f"{plan.store.root}/envs/{earlier['env']}/"
        plan.manifest.links |= {
            path: str(built / path) for path, to in plan.manifest.links.items() if to.startswith(old)
        }
    return plan
