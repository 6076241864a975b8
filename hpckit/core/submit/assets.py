"""A job's assets: its built environment, its models and data sets, and what its `prepare` command makes.

They are made before the job is queued, because a compute node may have no internet.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from hpckit.backends.request import JobRequest
from hpckit.core.submit.build_options import build_options, cache_variables
from hpckit.core.submit.datasets import configurations, provide_tables, tables_folder
from hpckit.core.submit.prepare_command import prepare_lock, read_stamp, run_prepare
from hpckit.environments import prepared_home
from hpckit.environments.builder import Builder, BuildOptions
from hpckit.environments.cache import EnvCache, is_same_recipe
from hpckit.environments.pins import has_pins
from hpckit.environments.project_use import changed_inputs
from hpckit.environments.registry import environment_for
from hpckit.errors import InputError
from hpckit.hub.cache import datasets_root
from hpckit.hub.fetch import Fetcher, WantedRepo
from hpckit.hub.view import make_view, view_folder
from hpckit.runs.record import Assets, Pinned
from hpckit.runs.run import Run
from hpckit.script.prepared import CACHE_VARIABLES, AssetPaths, text_of_prepare
from hpckit.spec.config import Config
from hpckit.spec.pins import Pins
from hpckit.spec.problems import BadValue
from hpckit.spec.project import Source
from hpckit.spec.repos import MODELSCOPE, Repo
from hpckit.spec.secrets import HUB_TOKENS, optional_secrets
from hpckit.spec.units import describe_bytes, listed
from hpckit.util.files import for_display, mark_used
from hpckit.util.permissions import make_private_folder
from hpckit.util.progress import Progress


class AssetMaker:
    """Makes the assets of one experiment. With `dry_run`, it only says what it would do."""

    def __init__(
        self, request: JobRequest, config: Config, secrets: Mapping[str, str], dry_run: bool, progress: Progress
    ) -> None:
        self.request, self.config, self.secrets, self.dry_run, self.progress = (
            request,
            config,
            secrets,
            dry_run,
            progress,
        )
        self.experiment, self.source, self.env_cache = request.experiment, request.source, EnvCache(config.storage)
        tokens = optional_secrets(HUB_TOKENS, request.source, config.caller) if self.experiment.repos else {}
        self._own_variables = cache_variables(self.experiment)
        self._datasets = datasets_root(config.storage, self._own_variables)
        self.fetcher = Fetcher(config, tokens, progress, self._own_variables)
        self.pins = Pins(request.source.project, config.storage, config.caller)
        self.builder: Builder | None = None
        self.wanted: list[WantedRepo] = []

    def resolve(self) -> None:
        """Find the mistakes first. A misspelt model should be reported before an env is built, not after."""
        self.builder = self._builder_in(self.source)
        self.wanted = [self.fetcher.resolve(repo, self.pins.get(repo)) for repo in self.experiment.repos]

    def make(self, force: bool = False) -> Assets:
        with self.make_and_hold(force) as assets:
            return assets

    @contextmanager
    def make_and_hold(self, force: bool = False) -> Iterator[Assets]:
        """Until the block ends, no other `prepare` can overwrite what this one has made."""
        key = self._build() if self.builder else None
        for wanted in self.wanted:
            self._fetch(wanted)
            if not self.dry_run and self.pins.set(wanted.repo, wanted.commit):
                self.progress.step("pin", f"{wanted.repo.repo} is pinned in {for_display(self.pins.file)}. Commit it.")
        assets = self._link_for_job(key)
        if key and self.builder and (pins := self.builder.pins(key)):
            assets["pins"] = pins
        if self.experiment.prepare and self.dry_run:
            self.progress.step("data", "`prepare` will run, unless it has already run with these settings.")
        if self.dry_run or not self.experiment.prepare:
            yield assets
            return
        with prepare_lock(self.request, self.progress):
            self._prepare(assets, force)
            self._add_home(assets, read_stamp(self.request).home)
            yield assets

    def prepared_paths(self) -> list[str]:
        return read_stamp(self.request).made if self.experiment.prepare else []

    def make_again(self, run: Run, code: Path) -> Assets:
        """Make the same assets as an earlier run had, even if the project's locks have changed since."""
        earlier = run.record.get("provisions")
        key, pins, commits = None, [], {}
        if earlier:
            key, pins = earlier["env"], earlier.get("pins", [])
            commits = {_identity(pin): pin["commit"] for pin in earlier["hub"]}
        if key and not self.dry_run and not self._is_intact(run, key, pins):
            key, pins = self._build_again(run, key, pins, code)
        if key:
            self.env_cache.use(key)
            self.progress.step("env", f"{self.env_cache.prefix(key)}, as for {run.id}")
            if self.experiment.gpu_count and any(self.env_cache.prefix(key).glob("conda-meta/pytorch-[0-9]*cpu*")):
                self.progress.warn(
                    "That env has the CPU build of pytorch, which cannot use the GPUs. Submit a new run."
                )
        for repo in self.experiment.repos:
            commit = commits.get(_identity(_pinned(repo, ""))) or self.pins.get(repo)
            self.wanted.append(self.fetcher.resolve(repo, commit))
            self._fetch(self.wanted[-1])
        assets = self._link_for_job(key)
        if pins:
            assets["pins"] = pins
        home = earlier["variables"].get(prepared_home.VARIABLE, "") if earlier else ""
        if home and not prepared_home.is_whole(home):
            raise InputError(f"What `prepare` wrote to the home of {run.label} is gone or damaged. Submit a new run.")
        self._add_home(assets, home)
        return assets

    def _add_home(self, assets: Assets, home: str) -> None:
        if home:
            mark_used(Path(home))
            assets["variables"][prepared_home.VARIABLE] = home
            assets["folders"].append(os.path.relpath(home, self.config.storage))

    def _is_intact(self, run: Run, key: str, pins: list[str]) -> bool:
        """An env that was built after the run has only the name of the run's own, which `gc` has removed."""
        if self.env_cache.built_at(key) > run.record["created"]:
            return False
        return not self.env_cache.damage(key) and has_pins(self.env_cache.prefix(key), pins)

    def _builder_in(self, source: Source, git: str | None = None) -> Builder | None:
        return environment_for(self.experiment).builder(source.folder, self._options_in(source, git))

    def _options_in(self, source: Source, git: str | None = None) -> BuildOptions:
        return build_options(self.request._replace(source=source), self.config, self.progress, git)

    def _build(self) -> str:
        assert self.builder
        if not self.dry_run:
            return self.builder.build()
        key = self.builder.key()
        found = key and self.builder.find(key)
        if not key:
            state = "to be locked and built"
        elif found:
            state = "ready"
        else:
            self.builder.check_lock()
            state = "to be built"
        self.progress.step("env", f"{self.builder.label}, {state}")
        return found or key or "not-locked-yet"

    def _build_again(self, run: Run, key: str, pins: list[str], code: Path) -> tuple[str, list[str]]:
        """Build from the run's frozen lock, and return the env's name and its pins.

        A lock that git ignores, or that is outside the project, was not frozen, so the live one is tried next.
        """
        frozen = Source(code, code / self.source.subfolder)
        for source, git in ((frozen, run.record["code"] and run.record["code"].get("git")), (self.source, None)):
            try:
                builder = self._builder_in(source, git or None)
                keys = [builder.key(), builder.key(pins)] if builder else []
            except (BadValue, InputError):
                continue
            if not builder or not any(is_same_recipe(key, other) for other in keys):
                continue
            if not pins and not builder.is_locked:
                self._refuse_another_env(run, "the run has no record of its packages' versions")
            name = keys[0] and builder.find(keys[0])
            if not (name and has_pins(self.env_cache.prefix(name), pins)):
                name = builder.build(pins)
            if changed := changed_inputs(
                self.env_cache.prefix(name),
                builder.options.project,
                self._options_in(frozen).project,
                run.record["created"],
            ):
                self._refuse_another_env(run, f"it is built from files that have changed since: {listed(changed)}")
            return name, pins or builder.pins(name)
        raise InputError(
            f"The environment of {run.id} is gone or damaged, and its lock cannot be found. Submit a new run."
        )

    def _refuse_another_env(self, run: Run, reason: str) -> None:
        problem = f"The environment of {run.label} is gone or damaged, and {reason}."
        if "--no-check" not in self.request.overrides.options:
            raise InputError(f"{problem} Submit a new run, or accept another environment: --no-check.")
        self.progress.warn(problem)

    def _fetch(self, wanted: WantedRepo) -> None:
        if not self.dry_run:
            self.fetcher.fetch(wanted)
        state = "cached"
        if wanted.missing:
            state = "to be fetched" if self.dry_run else "fetched"
        facts = f"{wanted.repo.repo} at {wanted.commit[:7]}, {describe_bytes(wanted.size)}, {state}"
        self.progress.step("model" if wanted.repo.kind == "model" else "data", facts)

    def _link_for_job(self, key: str | None) -> Assets:
        storage, cache = self.config.storage, self.fetcher.root
        variables = self._shared_cache_variables() if self.wanted or self.experiment.prepare else {}
        if variables and not self.dry_run:  # the job and `prepare` download into these by themselves
            self.fetcher.protect_own_cache()
            if self._datasets == storage / "datasets":
                make_private_folder(storage / "datasets")
        folders: list[Path] = []
        tables: dict[str, Path] = {}
        for want in self.wanted:
            if want.repo.kind != "dataset":
                continue
            folders.append(tables_folder(storage, want, self.request, self._prefix(key)))
            if not self.dry_run:
                make_private_folder(folders[-1].parent)  # the data set may be private or gated
                provide_tables(folders[-1], want, self.request, self._prefix(key), self.progress)
            tables |= configurations(folders[-1])
        if self.wanted:
            # A job that goes online may move the refs of its view, so it does not share that of the others.
            view = view_folder(storage, cache, self.wanted, tables, "HF_HUB_OFFLINE" in self.experiment.env)
            if not self.dry_run:
                make_view(view, cache, self._datasets, self.wanted, tables)
            folders.append(view)
            variables |= {"HF_HUB_CACHE": str(view / "hub"), "HF_HUB_OFFLINE": "1"}
            # Otherwise a download would put its content in the view, and leave a link in the cache that leads nowhere.
            variables["HF_HUB_DISABLE_SHARED_BLOBS"] = "1"
            if tables:
                variables["HF_DATASETS_CACHE"] = str(view / "datasets")
            # `env` may name the cache that these two are views of.
            variables |= {
                f"HPCKIT_RUN_{name}": variables[name] for name in CACHE_VARIABLES if name in self.experiment.env
            }
            if any(want.repo.source == MODELSCOPE for want in self.wanted):
                variables["MODELSCOPE_CACHE"] = str(view / "modelscope")
        return Assets(
            env=key,
            hub=[_pinned(want.repo, want.commit) for want in self.wanted],
            variables=variables,
            folders=[str(folder.relative_to(storage)) for folder in folders],
        )

    def _shared_cache_variables(self) -> dict[str, str]:
        variables = {"HF_HUB_CACHE": str(self.fetcher.root), "HF_DATASETS_CACHE": str(self._datasets)}
        if self.experiment.container:  # It mounts these.
            variables["HPCKIT_RUN_CACHES"] = ":".join([str(self.config.storage), *variables.values()])
        return variables

    def _prepare(self, assets: Assets, force: bool) -> None:
        text = text_of_prepare(self.experiment, self.source)
        used = [wanted for wanted in self.wanted if wanted.repo.repo in text]

        def find_paths() -> AssetPaths:
            """Online, a program gets a branch's newest commit, and the data that it makes would not fit the job's."""
            moved = [wanted.repo.repo for wanted in used if self.fetcher.has_moved(wanted)]
            if moved:
                self.progress.warn(f"{moved[0]} is not pinned at its newest commit, so `prepare` has the Hub offline.")
            return AssetPaths(
                self._prefix(assets["env"]), assets["variables"] if moved else self._shared_cache_variables()
            )

        commits = [wanted.commit for wanted in used]
        run_prepare(self.request, self.config.storage, find_paths, commits, self.secrets, force, self.progress)

    def _prefix(self, key: str | None) -> Path | None:
        return self.env_cache.prefix(key) if key else None


def _pinned(repo: Repo, commit: str) -> Pinned:
    return Pinned(kind=repo.kind, repo=repo.repo, revision=repo.branch, source=repo.source, commit=commit)


def _identity(pin: Pinned) -> tuple[str, ...]:
    return pin["kind"], pin["repo"], pin["revision"], pin["source"]
