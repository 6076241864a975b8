"""Finds the submodules and the Git LFS files whose content a clone has not fetched."""

from collections.abc import Iterator
from contextlib import suppress

from hpckit.snapshot.listing import Listing
from hpckit.spec.units import listed

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_POINTER_SIZES = range(120, 200)  # bytes


def missing_content(listing: Listing) -> Iterator[str]:
    """Yields warnings. The program may not need that content, so its lack is no mistake."""
    if empty := listing.empty_submodules:
        yield (
            f"The submodule{'s' if empty[1:] else ''} {listed(empty)} {'are' if empty[1:] else 'is'} empty. "
            "If the job needs that code, run `git submodule update --init --recursive`, and submit again."
        )
    if pointers := _lfs_pointers(listing):
        yield (
            f"Git LFS has not fetched {listed(pointers)}, so the job gets only a pointer to that content. "
            "If the job needs it, run `git lfs pull`, and submit again."
        )


def _lfs_pointers(listing: Listing) -> list[str]:
    attributes = [path for path in listing.files if path.endswith(".gitattributes")]
    if not any(b"filter=lfs" in _read(listing, path) for path in attributes):
        return []
    suspects = [path for path, status in (listing.files | listing.stored).items() if status.st_size in _POINTER_SIZES]
    return [path for path in sorted(suspects) if _read(listing, path).startswith(_LFS_POINTER)]


def _read(listing: Listing, path: str) -> bytes:
    with suppress(OSError):
        return (listing.root / path).read_bytes()
    return b""
