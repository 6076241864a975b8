"""Giving a rerun or a resume the inputs that the earlier run had, or refusing it with a list of what differs."""

import os
import time
from collections.abc import Collection, Iterable

from hpckit.backends.base import Plan
from hpckit.backends.request import SubmitOptions
from hpckit.backends.table import Feature
from hpckit.core.run_info import describe_code
from hpckit.core.submit import freeze
from hpckit.errors import InputError
from hpckit.runs.record import Code
from hpckit.runs.run import Run
from hpckit.snapshot import dotenv_files, git_copy, variables, verify
from hpckit.snapshot.index import Index, SecretSearch
from hpckit.snapshot.inputs import Roles, find_roles
from hpckit.snapshot.listing import Listing
from hpckit.snapshot.outputs import id_in_release_0_4, load_manifest
from hpckit.snapshot.project import live_states
from hpckit.snapshot.stored_data import DataStorer
from hpckit.snapshot.walk import is_environment
from hpckit.spec.problems import Problems
from hpckit.spec.secrets import searchable
from hpckit.spec.units import listed
from hpckit.standalone.manifest import Manifest, has_changed_during, is_under, matches_state, running_periods
from hpckit.util.progress import Progress

_MOST_LISTED = 20


class Repeater:
    """With `continues`, the job starts from the run's outputs, so the run's own changes to its inputs are accepted."""

    def __init__(self, run: Run, options: SubmitOptions, continues: bool, is_remote: bool, progress: Progress) -> None:
        self.run, self.options, self.continues, self.is_remote = run, options, continues, is_remote
        self.progress = progress
        self.differences: list[str] = []

    def repeat(self, plan: Plan) -> Plan:
        run, code = self.run, self.run.record["code"]
        if not code:
            self.progress.step("code", f"live, with the script of {run.id}")
            return plan
        manifest = self._upgraded(plan, code) if run.has_no_manifest else verify.verified_manifest(run)
        self._compare_live_files(manifest, plan.request.experiment.after == run.experiment.after)
        self._compare_packages(plan, manifest)
        if manifest.git and not git_copy.is_stored(run.storage, manifest.git):
            self.differences.append(
                "the copy of its git history is gone from storage, so git would not work in the job"
            )
            manifest.git = ""
        contents = dotenv_files.find_contents(run.source.project, manifest.dotenv, run.caller)
        contents = dotenv_files.withholding(contents, run.experiment.withheld_variables)
        self.differences += dotenv_files.changes(manifest.dotenv, contents, run.experiment.secrets)
        plan = self._with_variables(plan._replace(manifest=manifest))
        changed = {
            name for name, value in plan.request.experiment.vars.items() if run.experiment.vars.get(name) != value
        }
        for name in sorted(changed.intersection(manifest.prepare_variables)):
            self.differences.append(f"`prepare` made the data with another {name}, and a rerun does not run it")
        for name in sorted(changed.intersection(run.experiment.variables_in("build"))):
            self.differences.append(f"`build` made the env with another {name}, and a rerun does not run it")
        self._refuse_differences()
        manifest.is_checked = self.options.check
        if not self.options.check:  # The user has accepted the files as they are now.
            manifest.watched_since = time.time()
        self.progress.step("code", f"{describe_code(code)}, as frozen for {run.id}. Later edits need `submit`")
        code = code.copy()
        for key in ("large", "private"):
            code.pop(key, None)  # type: ignore[misc]
        code["stored"] = sum(size for _, size, _ in manifest.stored.values())
        return freeze.with_dotenv(plan._replace(code=code), contents)

    def _refuse_differences(self) -> None:
        lines = [f"  {line}" for line in self.differences[:_MOST_LISTED]]
        if len(self.differences) > _MOST_LISTED:
            lines.append(f"  and {len(self.differences) - _MOST_LISTED:,} more")
        if lines and self.options.check:
            heading = f"This would not be the same run as {self.run.label}:"
            raise InputError("\n".join([heading, *lines, "Restore those, submit again, or accept them: --no-check."]))
        if lines:
            self.progress.warn(f"This differs from {self.run.label}: {listed(self.differences)}.")

    def _compare_live_files(self, manifest: Manifest, follows_the_same_runs: bool) -> None:
        folders = [self.run.storage / "runs" / run_id for run_id in manifest.ancestors]
        if self.continues:
            folders.append(self.run.dir)
        elif follows_the_same_runs:
            manifest.live |= verify.taken_files(self.run)
        changes = manifest.live_changes([period for folder in folders for period in running_periods(str(folder))])
        if changes and not os.path.isdir(manifest.project):
            self.differences.append(f"the project {manifest.project} was moved or removed")
        self.differences += changes
        manifest.live = live_states(self.run.source.project, list(manifest.live))
        if not self.continues:
            now = live_states(self.run.source.project, [*manifest.inputs, *manifest.live_links])
            # A large folder is not listed whole, so a file that the manifest lacks need not be new.
            added = self._changed_since_the_start(path for path in now if path not in manifest.live)
            own_periods = running_periods(str((self.run.sweep or self.run).dir))
            # The run may have added a cache or a download to its `inputs`.
            own = [path for path in added if has_changed_during(os.path.join(manifest.project, path), own_periods)]
            self.differences += [f"{path} was added" for path in sorted({*added} - {*own})]
            if own:
                self.progress.warn(f"This run also sees {listed(own)}, from the time when {self.run.label} ran.")

    def _changed_since_the_start(self, paths: Iterable[str]) -> list[str]:
        """A run that never started has read nothing. One that is continued may have written these files itself."""
        periods = running_periods(str((self.run.sweep or self.run).dir))
        if not periods:
            return []
        started = self.run.record["created"]  # A rented machine got its files then.
        if self.run.supports(Feature.SHARED_STORAGE):
            started = max(started, periods[0][0])
        changed = []
        for path in sorted(paths):
            file = str(self.run.source.project / path)
            if os.lstat(file).st_ctime > started and not (self.continues and has_changed_during(file, periods)):
                changed.append(path)
        return changed

    def _compare_packages(self, plan: Plan, manifest: Manifest) -> None:
        records = verify.recorded_packages(self.run)
        started = {record["prefix"] for record in records}
        records += [record for record in manifest.packages if record["prefix"] not in started]
        was_remote = not self.run.supports(Feature.SHARED_STORAGE)
        if not (was_remote or self.is_remote or self.run.experiment.container):
            inherited = self.run.record.get("inherited")
            search_path = inherited["values"].get("PATH", "") if inherited else ""
            self.differences += verify.package_changes(records, str(plan.store.root / "envs"), search_path)
        # One machine's Python says nothing about another's, though both may be at /usr.
        is_comparable = self.options.check and was_remote == self.is_remote
        manifest.packages = records if is_comparable else []

    def _with_variables(self, plan: Plan) -> Plan:
        assert plan.manifest
        then = self.run.record.get("inherited")
        if not then:
            return plan if self.is_remote else freeze.with_inherited(plan)
        names = freeze.inherited_names(plan.request.experiment, plan.manifest)
        environment = {} if self.is_remote else freeze.inherited_environment(plan)
        self.differences += variables.differences(then["sums"], environment)
        restored = variables.to_restore(then, environment, names)
        if not self.options.check:  # what this shell sets is accepted
            restored = {name: value for name, value in restored.items() if name not in environment}
            kept = {name: value for name, value in restored.items() if value is not None}
            then = freeze.record_inherited(plan, environment | kept)
        if shown := [name for name in restored if name not in variables.SEARCH_PATHS]:
            self.progress.step("vars", f"{listed(shown)}: as for {self.run.label}, and not as in this shell")
        return plan._replace(inherited=then, restored=restored)

    def _upgraded(self, plan: Plan, code: Code) -> Manifest:
        """A run of hpckit 0.4 had links to its data. That data is stored now, except what `inputs` names."""
        run, manifest = self.run, load_manifest(self.run)
        if not (manifest and run.code_dir and run.code_dir.is_dir()) or id_in_release_0_4(manifest) != code["snapshot"]:
            raise verify.changed_code_error(run)
        for path, (size, modified) in code.get("large", {}).items():
            if not matches_state(str(run.source.project / path), [size, modified, None]):
                self.differences.append(f"{path} has changed since {run.id} was submitted")
        targets = {path: target for path, target in manifest.links.items() if os.path.isabs(target)}
        linked = [path for path, target in targets.items() if os.path.exists(target) and not is_environment(target)]
        named = list(find_roles(run.experiment, run.source, Problems()).inputs)
        manifest.inputs = [path for path in linked if is_under(path, named)]
        manifest.live = live_states(run.source.project, manifest.inputs)
        manifest.refreshed = time.time()  # not touched, as a queued job of that release would take that for an edit
        unrecorded = live_states(run.source.project, [path for path in linked if path not in code.get("large", {})])
        self.differences += [
            f"{path} has changed since {run.id} ran" for path in self._changed_since_the_start(unrecorded)
        ]
        add_data(plan, manifest, set(linked).difference(manifest.inputs), self.options, self.progress)
        return manifest


def add_data(
    plan: Plan, manifest: Manifest, paths: Collection[str], options: SubmitOptions, progress: Progress
) -> None:
    """Store these files and folders of the live project, and add them to an earlier run's manifest."""
    if not paths or options.dry_run:
        return
    source, extra = plan.request.source, Manifest(manifest.storage, manifest.project)
    listing = Listing(source, Roles(prepared=set(paths)), plan.store.root, lists_code=False)
    index = Index(plan.store.root, source.project)
    search = SecretSearch(searchable(plan.secrets), index)
    DataStorer(listing, plan.store, index, search, progress).store(extra)
    links = {path: target for path, target in manifest.links.items() if path not in paths}
    manifest.links = links | listing.links
    manifest.frozen = {path: entry for path, entry in manifest.frozen.items() if not listing.has(path)}
    manifest.stored = {path: entry for path, entry in manifest.stored.items() if not listing.has(path)} | extra.stored
    manifest.folders = sorted({*manifest.folders, *listing.folders})
    manifest.live_links = sorted({*manifest.live_links, *listing.live})
    manifest.live |= live_states(source.project, sorted(listing.live))
