"""One look at a machine whose job was launched, and the step that is due: fetch, destroy, stop or start."""

import os
import time
from contextlib import suppress

from hpckit.clouds import homecoming, machines
from hpckit.clouds.base import Machine, Provider
from hpckit.clouds.ledger import Lease, Ledger
from hpckit.errors import HpckitError, explain_os_error
from hpckit.hosts.rsync import FarFolder
from hpckit.hosts.ssh import Unreachable
from hpckit.progress import Progress
from hpckit.results.bundle import Item
from hpckit.runs.run import CANCEL_NAME, Run
from hpckit.runs.status import NOT_SUBMITTED, Status
from hpckit.spec.units import describe_bytes, describe_dollars, plural

ON_DISK = "ResultsOnDisk"
_OVERDUE = 60  # seconds past its limit at which a machine should have ended itself
_BETWEEN_STARTS = 60  # seconds


class NotFetched(HpckitError):
    pass


class Tender:
    """The caller has the ledger's turn. Starting a stopped machine costs money, so that is done only if it `wakes`."""

    def __init__(self, run: Run, lease: Lease, progress: Progress, wakes: bool, pulls: bool) -> None:
        self.run, self.lease, self.progress, self.wakes, self.pulls = run, lease, progress, wakes, pulls
        self.ledger, self.is_cancelled = Ledger(run.storage), (run.dir / CANCEL_NAME).exists()
        self.provider: Provider | None = None

    @property
    def last_seen(self) -> Status:
        return Status(**self.lease.status) if self.lease.status else Status("CONFIGURING")

    def tend(self, provider: Provider, machine: Machine | None) -> Status:
        self.provider, lease = provider, self.lease
        if not machine:
            return self._gone()
        if machine.state in ("stopped", "outbid"):
            return self._stopped(provider, machine)
        if machine.state == "failed":
            self.progress.warn(f"{lease.name}, of {self.run.label}, is down ({machine.message}).{self._ways_on()}")
            return self.last_seen._replace(state="SUSPENDED", reason="MachineDown")
        if lease.stopped:
            lease.down, lease.stopped = lease.down + time.time() - lease.stopped, None
        lease.ssh = machine.ssh or lease.ssh
        self.ledger.save(lease)
        is_waking = time.time() - lease.woken < lease.cloud.boot_timeout
        try:
            if machine.ssh:
                return self.visit()
        except Unreachable as error:
            if not is_waking:
                self.progress.warn(f"{error.args[0].partition('. ')[0]}. This is how {self.run.label} was last seen.")
        if not is_waking and (lease.woken or self.is_cancelled or lease.seconds > lease.limit + _OVERDUE):
            return self._stop(provider)
        return self.last_seen

    def visit(self) -> Status:
        run, lease, errand = self.run, self.lease, machines.errand_to(self.lease, self.progress)
        cancels = str(os.getuid()) if self.is_cancelled else None
        report = errand.run("hpckit.api.aboard.report", cancelled_by=cancels, everything=self.pulls)
        if not report:  # its submit was cut off just before the job was to start
            return self._finish(NOT_SUBMITTED)
        status = Status(**report["status"])._replace(nodes=lease.name)
        if report["used"] and time.time() - lease.ordered - lease.down - report["used"] > _OVERDUE:
            lease.down = time.time() - lease.ordered - report["used"]  # it was outbid, or stopped, unseen
        far, items = FarFolder(*report["folder"]), [Item(*item) for item in report["files"]]
        try:
            homecoming.adopt(run, report["record"])
            if not status.finished:
                homecoming.copy_news(errand.connection, far, run, items, self.progress)
                lease.woken = 0
                return self._remember(status)
            with errand.connection.touching(f"{lease.root}/fetching"):
                homecoming.copy_all(errand.connection, far, run, items, self.progress)
        except (HpckitError, OSError) as error:
            if not status.finished:
                raise
            cause = explain_os_error(error) if isinstance(error, OSError) else error
            if self.provider:
                with suppress(HpckitError, OSError):
                    self._stop(self.provider)
            raise NotFetched(f"The results of {run.label} could not be fetched: {cause}\n{self._kept()}") from None
        size = describe_bytes(sum(item.size for item in items))
        self.progress.step("fetch", f"{run.label} is at home and verified: {plural(len(items), 'file')}, {size}")
        lease.phase = "fetched"
        self._remember(status)
        errand.connection.run(f"touch {lease.root}/safe")
        return self._finish(status)

    def _remember(self, status: Status) -> Status:
        self.lease.status = status._asdict()
        self.ledger.save(self.lease)
        return status

    def _finish(self, status: Status) -> Status:
        self.lease.phase = "fetched"
        self._remember(status)
        if self.provider:
            try:
                machines.release(self.ledger, self.lease, self.provider)
                self.progress.step("end", f"{self.lease.name} is destroyed, after {describe_dollars(self.lease.cost)}")
            except HpckitError as error:
                self.progress.warn(f"{self.lease.name} is not destroyed yet: {error}\n`hpckit ps` tries again.")
        return status

    def _gone(self) -> Status:
        lease, status = self.lease, homecoming.restore(self.run, self.lease, self.progress)
        ended = min(lease.latest_end(), status.ended + lease.cloud.linger) if status and status.ended else None
        if not status and lease.cloud.volume:
            self.progress.warn(f"What {self.run.label} wrote is on the volume {lease.cloud.volume}, in {lease.root}.")
        lost = self.last_seen._replace(state="CANCELLED" if self.is_cancelled else "NODE_FAIL", reason="MachineGone")
        lease.status = (status := (status or lost)._replace(nodes=lease.name))._asdict()
        machines.close(self.ledger, lease, max(ended or lease.latest_end(), lease.stopped or lease.ordered))
        return status

    def _stop(self, provider: Provider) -> Status:
        provider.stop(str(self.lease.id))
        machines.hang_up(self.lease)
        self.lease.stopped, self.lease.woken = time.time(), 0
        self.ledger.save(self.lease)
        if self.wakes:
            raise NotFetched(f"{self.lease.name} cannot be reached, so it was stopped.\n{self._kept()}")
        return self.last_seen._replace(state="COMPLETING", reason=ON_DISK)

    def _stopped(self, provider: Provider, machine: Machine) -> Status:
        lease, is_outbid = self.lease, machine.state == "outbid"
        if not lease.stopped:
            machines.hang_up(lease)
            lease.stopped = lease.latest_end()
            self.ledger.save(lease)
        if is_outbid and self.is_cancelled:  # else its job would go on once the bid wins again
            provider.stop(machine.id)
        elif is_outbid:
            self.progress.warn(f"{self.run.label} is outbid, until its bid wins again. {self._kept()}")
            return self.last_seen._replace(state="SUSPENDED", reason="Outbid")
        if not self.wakes:
            self.progress.warn(f"The results of {self.run.label} are not at home yet. {self._kept()}")
        elif time.time() - lease.woken > _BETWEEN_STARTS:
            self._wake(provider, machine)
        return self.last_seen._replace(state="COMPLETING", reason=ON_DISK)

    def _wake(self, provider: Provider, machine: Machine) -> None:
        self.lease.woken = time.time()
        self.ledger.save(self.lease)
        try:
            provider.start(machine.id)
        except HpckitError as error:
            with suppress(HpckitError):  # vast.ai would start it whenever it can, with nobody there
                provider.stop(machine.id)
            self.lease.woken = 0
            self.ledger.save(self.lease)
            raise NotFetched(f"{self.lease.name} cannot be started now. {error}\n{self._kept()}") from None
        self.progress.step("start", f"{self.lease.name} is starting again, to fetch {self.run.label}")

    def _kept(self) -> str:
        price = describe_dollars(self.lease.offer.disk_price)
        return f"{self.lease.name} keeps its disk, at {price} a day.{self._ways_on()}"

    def _ways_on(self) -> str:
        return f"\nFetch the results: hpckit wait {self.run.id}, or give them up: hpckit cloud reap {self.run.id}"
