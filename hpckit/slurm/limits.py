"""The limits of QOSes and accounts, from sacctmgr."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hpckit.slurm.commands import call
from hpckit.slurm.records import Record, number, read_tres, seconds

# sacctmgr's columns. PU is for each user, PA for each account, and Grp for everyone under it together.
_TRES_COLUMNS: tuple[str, ...] = ("MaxTRES", "MaxTRESPerNode", "MaxTRESMins", "MaxTRESPU", "MaxTRESPA", "MinTRES")
_TRES_COLUMNS += ("GrpTRES", "GrpTRESMins", "GrpTRESRunMins")
_JOB_COLUMNS = ("MaxJobs", "MaxJobsPU", "MaxJobsPA", "GrpJobs", "MaxSubmit", "MaxSubmitPU", "MaxSubmitPA", "GrpSubmit")
_TIME_COLUMNS = ("MaxWall", "GrpWall")
_ASSOCIATION_FORMAT = (
    "Cluster,Account,User,Partition,QOS,DefaultQOS,MaxWall,MaxTRES,MaxTRESPerNode,MaxTRESMins,MaxJobs,MaxSubmit,"
    "GrpTRES,GrpTRESMins,GrpTRESRunMins,GrpJobs,GrpSubmit,GrpWall"
)
PARENT = "Par Name"


class Limit(NamedTuple):
    column: str
    resource: str  # a TRES such as `gres/gpu`, or `time` in seconds, or `jobs`
    amount: int
    owner: str  # such as `QOS normal` or `account my-lab`


def fetch_qoses() -> list[Record]:
    return read_table(call("sacctmgr", "--parsable2", "show", "qos"))


def fetch_associations(user: str) -> list[Record]:
    """The user's own, then those of their accounts and all above them, whose limits the whole group shares."""
    layout = f"format=DefaultAccount,{_ASSOCIATION_FORMAT}"
    own = read_table(call("sacctmgr", "--parsable2", "show", "user", user, "withassoc", layout))
    rows = (
        read_table(
            call("sacctmgr", "--parsable2", "show", "assoc", "user=", f"format={_ASSOCIATION_FORMAT},ParentName")
        )
        if own
        else []
    )
    accounts = {(row.get("Cluster"), row.get("Account")): row for row in rows if "User" not in row}
    above = {}
    for row in own:
        key = (row.get("Cluster"), row.get("Account"))
        while key in accounts and key not in above:
            above[key] = accounts[key]
            key = (key[0], accounts[key].get(PARENT))
    return own + list(above.values())


def read_table(text: str) -> list[Record]:
    header, *rows = [line.split("|") for line in text.splitlines() if "|" in line] or [[]]
    header = [PARENT if name == "ParentName" else name for name in header]  # its spelling varies
    return [{name: cell for name, cell in zip(header, row, strict=False) if cell} for row in rows]


def limits_in_force(qoses: Sequence[Record], own: Record | None, accounts: Sequence[Record]) -> list[Limit]:
    """Of several limits of one kind, Slurm applies only the first that is set. `qoses` are in that order."""
    first: dict[tuple[str, str], Limit] = {}
    for row, owner in [*((qos, f"QOS {qos['Name']}") for qos in qoses), *_owned(own)]:
        for limit in _limits(row, owner):
            first.setdefault((limit.column, limit.resource), limit)
    # The user's row has inherited the account's limits on single jobs, but not those on the group.
    from_qos = {key for key, limit in first.items() if limit.owner.startswith("QOS")}
    shared = [
        limit
        for account in accounts
        for row, owner in _owned(account)
        for limit in _limits(row, owner)
        if limit.column.startswith("Grp")
    ]
    return [*first.values(), *(limit for limit in shared if (limit.column, limit.resource) not in from_qos)]


def _owned(association: Record | None) -> list[tuple[Record, str]]:
    return [(association, f"account {association['Account']}")] if association else []


def _limits(row: Record, owner: str) -> Iterator[Limit]:
    for column in _TRES_COLUMNS:
        yield from (Limit(column, name, amount, owner) for name, amount in read_tres(row.get(column)).items())
    for columns, resource, read in ((_JOB_COLUMNS, "jobs", number), (_TIME_COLUMNS, "time", seconds)):
        for column in columns:
            if (amount := read(row.get(column))) is not None:
                yield Limit(column, resource, amount, owner)
