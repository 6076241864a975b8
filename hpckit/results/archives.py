"""Reads the files inside compressed files and archives, which it recognizes by their first bytes.

A damaged archive is read as far as it can be unpacked. One that is whole but cannot be read raises Unreadable.
"""

import bz2
import gzip
import io
import lzma
import shutil
import sys
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO, Any

_DAMAGE_ERRORS = (OSError, EOFError, RuntimeError, ValueError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
_MAX_DEPTH = 8  # archives within archives
_HEAD_BYTES = 512
_ZIP_MAGIC = b"PK\x03\x04"
_ZSTD_MAGICS = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # pzstd starts with the second.
_ZLIB_MAGICS = (b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda")  # joblib compresses with zlib.
_LARGEST_ZSTD_WINDOW = 31  # as a power of two, which `zstd --long=31` writes
_UNREADABLE_FORMATS = {
    b"\x04\x22\x4d\x18": "lz4",
    b"7z\xbc\xaf\x27\x1c": "7z",
    b"Rar!\x1a\x07": "rar",
    b"LZIP\x01": "lzip",
}


class Unreadable(Exception):
    """The text says why the content of a file cannot be searched."""


class _ZstdReader:
    def __init__(self, source: IO[bytes]) -> None:
        try:
            if sys.version_info >= (3, 14):
                from compression import zstd
            else:
                from backports import zstd
        except ImportError:
            raise Unreadable("this Python cannot read zstd") from None
        options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: _LARGEST_ZSTD_WINDOW}
        self._file, self._error = zstd.ZstdFile(source, options=options), zstd.ZstdError

    def read1(self, size: int) -> bytes:
        with suppress(self._error):
            return self._file.read1(size)
        return b""


class _ZlibReader:
    def __init__(self, source: IO[bytes]) -> None:
        self._source, self._state = source, zlib.decompressobj()

    def read1(self, size: int) -> bytes:
        while not self._state.eof:
            packed = self._state.unconsumed_tail or self._source.read(io.DEFAULT_BUFFER_SIZE)
            block = self._state.decompress(packed, size)
            if block or not packed:
                return block
        return b""


_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
    b"\x5d\0\0": lzma.open,
    **dict.fromkeys(_ZSTD_MAGICS, _ZstdReader),
    **dict.fromkeys(_ZLIB_MAGICS, _ZlibReader),
}


class Stream(io.RawIOBase):
    """A stream whose first bytes are available as `head`. It never seeks, as decompression would then restart."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self.head = b""
        while len(self.head) < _HEAD_BYTES and (block := self._read_some(_HEAD_BYTES - len(self.head))):
            self.head += block
        self._unread = self.head
        self._remembered: list[bytes] | None = None

    def remember(self) -> None:
        """Keep what is read from now until `go_on`."""
        self._remembered = []

    def go_on(self, from_the_start: bool) -> None:
        if from_the_start:
            self._unread = b"".join([*(self._remembered or ()), self._unread])
        self._remembered = None

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        """Returns fewer than `size` bytes only at the end of the stream. gzip relies on that."""
        if size < 0:
            return self.readall()
        blocks, self._unread = [self._unread[:size]], self._unread[size:]
        size -= len(blocks[0])
        while size and (block := self._read_some(size)):
            blocks.append(block)
            size -= len(block)
        if self._remembered is not None:
            self._remembered += blocks
        return b"".join(blocks)

    def _read_some(self, size: int) -> bytes:
        """Unlike `read`, `read1` returns what it has unpacked before it reaches a damaged part."""
        with suppress(*_DAMAGE_ERRORS, tarfile.TarError):
            return bytes(self._source.read1(size))
        return b""

    @property
    def is_packed(self) -> bool:
        return (
            self.head.startswith((*_DECOMPRESSORS, *_UNREADABLE_FORMATS, _ZIP_MAGIC)) or self.head[257:262] == b"ustar"
        )


def packed_files(file: IO[bytes]) -> Iterator[Stream]:
    """Yields the content of each file inside this one. Read each stream before you ask for the next."""
    file.seek(0)
    stream = Stream(file)
    if stream.head.startswith(_ZIP_MAGIC):
        yield from _zip_members(file, _MAX_DEPTH)
    elif stream.is_packed:
        yield from _unpack(stream, _MAX_DEPTH)


def _unpack(stream: Stream, depth: int) -> Iterator[Stream]:
    decompress = next((opener for start, opener in _DECOMPRESSORS.items() if stream.head.startswith(start)), None)
    unreadable = next((name for start, name in _UNREADABLE_FORMATS.items() if stream.head.startswith(start)), None)
    if not stream.is_packed:
        yield stream
    elif unreadable:
        raise Unreadable(f"hpckit cannot read {unreadable}")
    elif depth == 0:
        raise Unreadable("it has too many archives within archives")
    elif decompress:
        stream.remember()
        unpacked = Stream(decompress(stream))
        stream.go_on(from_the_start=not unpacked.head)
        if unpacked.head:
            yield from _unpack(unpacked, depth - 1)
        else:  # It only starts like a compressed file.
            yield stream
    elif stream.head.startswith(_ZIP_MAGIC):  # A zip file must be seekable, because its index is at its end.
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(stream, copy)
            yield from _zip_members(copy, depth)
    else:
        with suppress(tarfile.TarError), tarfile.open(fileobj=stream, mode="r|") as tar:
            for entry in tar:
                if entry.isfile():
                    yield from _unpack(Stream(tar.extractfile(entry)), depth - 1)


def _zip_members(file: IO[bytes], depth: int) -> Iterator[Stream]:
    try:
        archive = zipfile.ZipFile(file)
    except _DAMAGE_ERRORS:
        return
    for entry in archive.infolist():
        try:
            stream = Stream(archive.open(entry))
        except NotImplementedError:
            raise Unreadable("hpckit cannot read the compression method of this zip file") from None
        except _DAMAGE_ERRORS:  # An encrypted member also raises one of these.
            continue
        # The caller has read the outermost file's own bytes, so a checkpoint's tensors are not read again.
        is_seen = depth == _MAX_DEPTH and entry.compress_type == zipfile.ZIP_STORED and b"\0" in stream.head
        if stream.is_packed or not is_seen:
            yield from _unpack(stream, depth - 1)
