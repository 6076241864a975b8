"""What was rented and what it has cost, and ending the machines that nothing will end."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hpckit.api import tracking
from hpckit.api.describing import timestamp
from hpckit.clouds import machines
from hpckit.clouds.base import Provider
from hpckit.clouds.choose import open_provider, usable_clouds
from hpckit.clouds.ledger import LABEL_START, Lease, Ledger
from hpckit.clouds.tracker import CloudTracker
from hpckit.errors import HpckitError, InputError
from hpckit.progress import Progress
from hpckit.runs.status import Status
from hpckit.runs.store import Store
from hpckit.spec.config import valid_config
from hpckit.spec.project import locate


class Stray(NamedTuple):
    name: str
    reason: str
    provider: Provider
    machine: str | None
    lease: Lease | None


def spending(store: Store, seconds: int | None, progress: Progress) -> list[dict[str, Any]]:
    """A row for each machine that is still rented, or was in the last so many seconds."""
    ledger = Ledger(store.root)
    _catch_up(store, progress)
    closed = ledger.leases(progress.warn, closed=True)
    recent = [lease for lease in closed if not seconds or time.time() - (lease.ended or 0) < seconds]
    return [_row(lease) for lease in sorted([*recent, *ledger.leases(progress.warn)], key=lambda lease: lease.ordered)]


def _catch_up(store: Store, progress: Progress) -> None:
    ids = {lease.run for lease in Ledger(store.root).leases(progress.warn)}
    tracking.statuses(store, [run for run in store.load(ids, progress.warn) if run.is_rented], progress)
    CloudTracker(store, progress).end_leftovers()


def _row(lease: Lease) -> dict[str, Any]:
    state = "destroyed" if lease.ended else "stopped" if lease.stopped else "running" if lease.id else "unconfirmed"
    return {
        "run": lease.run,
        "partition": lease.cloud.name,
        "provider": lease.cloud.provider,
        "machine": lease.id,
        "label": lease.label,
        "gpu": lease.offer.gpu,
        "gpus": lease.offer.gpus,
        "state": state,
        "rented": timestamp(lease.ordered),
        "seconds": round(lease.seconds),
        "price_per_hour": round(lease.offer.price, 4),
        "disk_price_per_day": round(lease.offer.disk_price, 4),
        "cost": round(lease.cost, 4),
        "cost_is_at_most": lease.is_guessed,
    }


def find_strays(store: Store, is_dry: bool, progress: Progress) -> tuple[list[Stray], bool]:
    """Those that carry this storage's label and serve no run, and whether every provider has answered."""
    ledger, source, is_whole = Ledger(store.root), locate(Path.cwd()), True
    if not is_dry:
        _catch_up(store, progress)
    places = [(lease.cloud, lease.source) for lease in ledger.leases(progress.warn)]
    places += [(cloud, source) for cloud in usable_clouds(valid_config(), source)]
    if not places:
        raise InputError("There is no key for any cloud, so nothing can be looked for. See: hpckit cloud --help")
    strays, asked = list[Stray](), set()
    for cloud, where in places:
        try:
            provider = open_provider(cloud, where)
            if (account := (cloud.provider, provider.account, cloud.project)) not in asked:
                asked.add(account)
                strays += _strays_of(provider, cloud.provider, store, progress)
        except HpckitError as error:
            progress.warn(f"{cloud.name} could not be searched: {error}")
            is_whole = False
    return strays, is_whole


def _strays_of(provider: Provider, kind: str, store: Store, progress: Progress) -> Iterator[Stray]:
    ledger = Ledger(store.root)
    for machine in provider.machines():
        name = f"{kind}-{machine.id}"
        if not machine.label.startswith(ledger.label()):
            if machine.label.startswith(LABEL_START):
                progress.warn(f"{name} is left alone: an hpckit with other storage has rented it.")
        elif not (lease := ledger.get(machine.label)) or lease.ended or lease.id not in (None, machine.id):
            yield Stray(name, "no run has it", provider, machine.id, None)
        else:
            with ledger.turn(lease.uuid) as is_idle:
                if is_idle and lease.phase != "launched":
                    yield Stray(name, f"left over from {lease.run}", provider, machine.id, lease)
                elif is_idle and not (store.runs / lease.run).exists():
                    yield Stray(name, f"{lease.run} was deleted; its results are lost", provider, machine.id, lease)


def to_give_up(store: Store, typed: Sequence[str], progress: Progress) -> list[Stray]:
    """The machines of these runs, with whatever is on them. A run whose folder is gone goes by its id."""
    leases, strays = Ledger(store.root).leases(progress.warn), []
    for word in typed:
        if not (own := [lease for lease in leases if lease.run == word]):
            (run,) = tracking.find_runs(store, [word])
            if not (own := [lease for lease in leases if lease.uuid == run.record["uuid"]]):
                raise InputError(f"{run.label} has no rented machine. `hpckit cloud cost` lists them.")
        for lease in own:
            reason = f"what {lease.run} has not brought home is lost"
            provider = open_provider(lease.cloud, lease.source)
            if provider.account != lease.account and not machines.find_by_label(provider, lease.label):
                reason = (
                    "this key does not show it, so it is only forgotten. Check on the provider's site that it is gone"
                )
            strays.append(Stray(lease.name, reason, provider, lease.id, lease))
    return strays


def destroy(store: Store, stray: Stray) -> None:
    if not (lease := stray.lease):
        return stray.provider.destroy(str(stray.machine))
    ledger = Ledger(store.root)
    with ledger.turn(lease.uuid) as is_mine:
        if not is_mine:
            raise HpckitError(f"Another command is working on {lease.name}. End that one, or try again.")
        if (lease := ledger.get(lease.label)) and not lease.ended:
            last = lease.last_seen if lease.status else Status("CANCELLED")
            if lease.phase == "launched":
                last = last._replace(state="CANCELLED", reason="GivenUp", ended=int(lease.stopped or time.time()))
            lease.id, lease.status = lease.id or stray.machine, last._asdict()
            machines.release(ledger, lease, stray.provider)
    return None
