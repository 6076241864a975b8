"""What a submit is asked to do, and what it will do."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NamedTuple

from hpckit.api.drafts import Draft
from hpckit.runs.record import Code, Layout, Provisions, Session
from hpckit.runs.run import Run
from hpckit.runs.store import Store
from hpckit.schedulers.base import Launch, Scheduler
from hpckit.spec.config import load_config
from hpckit.spec.problems import Problems

if TYPE_CHECKING:
    from hpckit.api.cloud.planning import Renting


class Options(NamedTuple):
    hold: bool = False
    after: Sequence[str] = ()
    dry_run: bool = False  # store nothing
    check: bool = True
    thorough: bool = False  # trust no cache, and ask sbatch too
    profiler: str | None = None
    skip_data: bool = False


class Plan(NamedTuple):
    """A draft that has been checked."""

    store: Store
    draft: Draft
    scheduler: Scheduler
    launch: Launch
    code: Code | None = None  # an existing script's is not frozen
    provisions: Provisions | None = None
    rerun_of: str | None = None
    resumed: Run | None = None  # the ended run whose folder the job continues in
    session: Session | None = None
    profiler: str | None = None
    layout: Layout | None = None
    attachments: Mapping[str, bytes] = {}  # files for the run's folder
    renting: "Renting | None" = None
    identity: tuple[str, float] | None = None  # the uuid and the time of a run that is known already

    @property
    def job(self) -> Draft:
        """What the scheduler is asked for."""
        return self.draft.as_job(self.layout)


def storage_in_use() -> AbstractContextManager[None]:
    """A mistake in the config is left for the caller to report, with all others."""
    return Store(load_config(Problems()).storage).in_use()
