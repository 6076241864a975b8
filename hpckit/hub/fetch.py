"""Getting one repository into the cache. With nothing to fetch, this imports no client and uses no network."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from hpckit.extras import need_package
from hpckit.hub.cache import CachedRepo, File, cache_root
from hpckit.hub.client import HubClient, HubUnreachable
from hpckit.hub.file_filter import choose, seems_complete
from hpckit.spec.config import Config
from hpckit.spec.repos import MODELSCOPE, Repo
from hpckit.util.permissions import make_private_folder
from hpckit.util.progress import Progress


class WantedRepo(NamedTuple):
    repo: Repo
    commit: str
    listing: list[File]  # every file of the commit
    files: list[File]
    missing: list[File]
    snapshot: Path

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


class Fetcher:
    def __init__(
        self, config: Config, secrets: Mapping[str, str], progress: Progress, own: Mapping[str, str] = {}
    ) -> None:
        """`own` are the variables by which an experiment names its cache."""
        self.config, self.secrets, self.progress = config, secrets, progress
        self.root = cache_root(config, own)

    def resolve(self, repo: Repo, commit: str | None, may_be_old: bool = True) -> WantedRepo:
        """Find out what a fetch would do.

        With no commit, use the branch's newest. If the Hub cannot be reached and `may_be_old`, use the cached one.
        """
        entry = CachedRepo(self.root, repo)
        try:
            commit = commit or self._client(repo).newest_commit()
            listing = entry.listing(commit) or self._client(repo).files(commit)
        except HubUnreachable:
            if not commit and may_be_old:
                commit = entry.ref(repo.branch)
            if not commit:
                raise
            listing = entry.listing(commit) or []
            if not listing:
                listing = entry.files_on_disk(commit)
                if not seems_complete(repo, listing):
                    raise
            self.progress.warn(f"The Hub cannot be reached, so the cached copy of {repo.repo} is used.")
        files = choose(repo, listing)
        return WantedRepo(repo, commit, listing, files, entry.missing(commit, files), entry.snapshot(commit))

    def fetch(self, wanted: WantedRepo, moves_branch: bool = False) -> None:
        """Other programs use the cache's own ref, so it is moved only if the user asks for the newest commit."""
        entry = CachedRepo(self.root, wanted.repo)
        is_new = not entry.listing_file(wanted.commit).exists() and all(file.hash for file in wanted.listing)
        if wanted.missing:
            from hpckit.hub.download import download

            self.protect_own_cache()
            download(wanted.missing, wanted.commit, entry, self._client(wanted.repo), self.progress)
        try:
            entry.mark_complete(wanted.commit, wanted.files)
            if is_new:
                entry.save_listing(wanted.commit, wanted.listing)
            ref = entry.ref(wanted.repo.branch)
            if wanted.commit not in (ref, wanted.repo.branch) and (moves_branch or not ref):
                entry.set_ref(wanted.repo.branch, wanted.commit)
        except PermissionError:  # a site's cache, which users only read
            pass
        entry.use(wanted.commit)

    def protect_own_cache(self) -> None:
        """Make hpckit's own cache private, because it may get gated repositories. Other caches keep their modes."""
        if not self.config.hub_cache and self.root == self.config.storage / "hub":
            make_private_folder(self.root)

    def has_moved(self, wanted: WantedRepo) -> bool:
        """Whether a program that asks the hub for no revision would get another commit."""
        try:
            return self._client(wanted.repo._replace(revision=None)).newest_commit() != wanted.commit
        except HubUnreachable:
            return True

    def _client(self, repo: Repo) -> HubClient:
        if repo.source == MODELSCOPE:
            need_package("modelscope_hub", "modelscope-hub", "`source: modelscope`", self.progress)
            from hpckit.hub.modelscope import ModelScope

            return ModelScope(repo, self.secrets.get("MODELSCOPE_API_TOKEN"))
        from hpckit.hub.huggingface import HuggingFace

        return HuggingFace(repo, self.config.mirrors.get("hub"), self.secrets.get("HF_TOKEN"), self.progress)
