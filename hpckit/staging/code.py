"""From an experiment to its frozen code."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress

from hpckit.errors import InputError
from hpckit.runs.record import Code
from hpckit.runs.run import Run
from hpckit.runs.store import Store, Warn
from hpckit.spec.experiment import Experiment
from hpckit.spec.secrets import searchable
from hpckit.staging.listing import Listing
from hpckit.staging.mentions import may_be_written
from hpckit.staging.snapshot import Freezer, is_intact


def private_files(experiment: Experiment, listing: Listing) -> list[str]:
    """Large files that a job may write. Through a link, runs would overwrite each other's, and the user's."""
    text = f"{experiment.command_text}\n{listing.source_text}" if listing.large else ""
    return sorted(path for path, status in listing.large.items() if may_be_written(path, status.st_size, text))


def freeze(
    experiment: Experiment, listing: Listing, store: Store, secrets: Mapping[str, str], dry_run: bool, warn: Warn
) -> Code:
    freezer = Freezer(listing, store, searchable(secrets), dry_run)
    snapshot = freezer.freeze()
    for path, name in freezer.withheld.items():
        warn(f"{path} holds the value of the secret {name}, so it is linked, not frozen.")
    checkout = listing.checkout
    return Code(
        snapshot=snapshot,
        commit=checkout.commit if checkout else None,
        uncommitted=len(checkout.uncommitted - listing.links.keys() - {".env"}) if checkout else 0,
        files=len(listing.files),
        large={path: [status.st_size, status.st_mtime_ns] for path, status in listing.large.items()},
        private=private_files(experiment, listing),
    )


def verify(run: Run, code: Code, store: Store, warn: Warn) -> None:
    """Refuse an earlier run's code unless it is still exactly what that run had."""
    if not is_intact(folder := store.code(code["snapshot"])):
        raise InputError(f"The frozen code of {run.id}, {folder}, was changed or removed. Submit from the project.")
    with suppress(OSError):
        os.utime(folder)  # a job takes any file that is newer than the folder for an edit, and these are not
    for path in _changed_large_files(run, code):
        warn(f"{path} was linked, not frozen, and it has changed since {run.id} was submitted.")


def _changed_large_files(run: Run, code: Code) -> Iterator[str]:
    for path, then in code["large"].items():
        file = run.source.project / path
        if not file.exists() or [file.stat().st_size, file.stat().st_mtime_ns] != then:
            yield path
