"""The tables of `avail` and `cloud`."""

from collections.abc import Sequence
from typing import Any

from hpckit.cli import output
from hpckit.spec.units import describe_bytes, describe_dollars, describe_duration

Row = dict[str, Any]
Table = Sequence[Sequence[str]]


def partitions(rows: Sequence[Row]) -> Table:
    return [("PARTITION", "GPU", "FREE", "ON ONE NODE", "CPUS", "MEMORY", "TIME LIMIT", "WAITING", "NOTES")] + [
        (
            row["partition"] + ("*" if row["is_default"] else ""),
            row["gpu_type"] or "-",
            _free(row),
            str(row["most_on_a_node"]) if row["gpus_free"] else "-",
            f"{row['cpus_free']:,}",
            _memory(row),
            describe_duration(row["max_time_seconds"]) if row["max_time_seconds"] else "-",
            _waiting(row),
            "; ".join(_notes(row)),
        )
        for row in rows
    ]


def nodes(rows: Sequence[Row]) -> Table:
    return [("NODE", "PARTITIONS", "STATE", "GPU", "FREE", "CPUS", "MEMORY")] + [
        (
            row["node"],
            ",".join(row["partitions"]),
            row["state"],
            row["gpu_type"] or "-",
            _free(row),
            str(row["cpus_free"]),
            _memory(row),
        )
        for row in rows
    ]


def starts(rows: Sequence[Row]) -> Table:
    return [("PARTITION", "STARTS", "GPU", "FREE", "WAITING", "NOTES")] + [
        (
            row["partition"],
            _start(row),
            row["gpu_type"] or "-",
            _free(row),
            _waiting(row),
            " ".join(row["problem"].split("\n")) if row["problem"] else "; ".join(_notes(row)),
        )
        for row in rows
    ]


def offers(rows: Sequence[Row]) -> Table:
    return [("PARTITION", "GPU", "MEMORY", "AN HOUR", "NOTES")] + [
        (
            row["partition"],
            f"{row['gpus']} × {row['gpu']}",
            f"{row['gpu_memory_gb']} GB",
            describe_dollars(row["price_per_hour"]),
            row["details"],
        )
        for row in rows
    ]


def spending(rows: Sequence[Row]) -> Table:
    return [("RUN", "PARTITION", "MACHINE", "GPU", "STATE", "TIME", "AN HOUR", "COST")] + [
        (
            row["run"],
            row["partition"],
            row["machine"] or "-",
            f"{row['gpus']} × {row['gpu']}",
            row["state"],
            output.span(row["seconds"]),
            describe_dollars(row["price_per_hour"]),
            output.cost(row),
        )
        for row in rows
    ]


def _start(row: Row) -> str:
    wait = row["wait_seconds"]
    if wait is None:
        return "never" if row["problem"] else "unknown"
    return "now" if wait < 5 else f"by Slurm's guess, in {output.span(wait)}"


def _free(row: Row) -> str:
    if not row["gpus_total"]:
        return "-"
    return f"{'unknown' if row['gpus_free'] is None else row['gpus_free']} of {row['gpus_total']}"


def _memory(row: Row) -> str:
    return describe_bytes(row["mem_free_mb"] * 1024**2)


def _waiting(row: Row) -> str:
    return "unknown" if row["jobs_waiting"] is None else str(row["jobs_waiting"])


def _notes(row: Row) -> list[str]:
    notes = {
        f"partition is {row['state']}": row["state"] not in ("UP", None),
        "preemptible": row["preemptible"],
        f"{row['gpus_asleep']} asleep": row["gpus_asleep"],
        f"{row['gpus_out_of_service']} down, drained or reserved": row["gpus_out_of_service"]
        and row["state"] in ("UP", None),
    }
    return [note for note, applies in notes.items() if applies] + [limit["text"] for limit in row["limits"]]
