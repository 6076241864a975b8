"""Where `results pull` takes a run's results from."""

import functools
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from hpckit.api import routing, tracking
from hpckit.cli import output, places
from hpckit.results import copying
from hpckit.results.bundle import Item, bundle
from hpckit.results.landing import Fetch, Pulled, land
from hpckit.spec.config import valid_config
from hpckit.spec.experiment import LOCAL
from hpckit.spec.values import name_from


class Origin(NamedTuple):
    place: str
    label: str
    uuid: str
    items: list[Item]
    fetch: Fetch


def from_its_host(typed: str | None, cluster: str | None, terminal: output.Terminal) -> Origin:
    config = valid_config()
    if host := routing.host_of_run(config, cluster, typed, terminal.warn):
        errand = places.errand_for(config, host, {})
        found = errand.run(list_results, typed=typed)
        fetch = functools.partial(copying.from_host, errand.connection, found["rsync"], progress=terminal)
    else:
        found, fetch = list_results(typed), functools.partial(copying.from_here, progress=terminal)
    return Origin(
        host.name if host else LOCAL, found["label"], found["uuid"], [Item(*i) for i in found["items"]], fetch
    )


def pull(origin: Origin, out: Path | None, terminal: output.Terminal) -> tuple[Path, Pulled]:
    folder = out or Path("results", name_from(origin.label.rpartition(":")[2]))
    return folder, land(folder, origin.uuid, origin.items, origin.fetch, terminal)


def list_results(typed: str | None) -> dict[str, Any]:
    """Where the run is."""
    store, terminal = tracking.open_store(), output.Terminal()
    (run,) = tracking.find_runs(store, [] if typed is None else [typed])
    if not (status := tracking.statuses(store, [run], terminal)[run.id]).finished:
        terminal.warn(f"{run.label} is still {status.state}. Pull again later for the rest.")
    return {"label": run.label, "uuid": run.record["uuid"], "items": bundle(store, run), "rsync": shutil.which("rsync")}
