"""The file in which one process shows its figures to the other workers.

The first part is mapped into memory and holds the live cells of every series, each after a line
that names it, so a count is safe from the moment it is made. At `_NOTES_AT` follow the notes
(status and exemplars), which are rewritten from time to time under a checksum. The gap between
the two is a hole and takes no space.
"""

import json
import mmap
import os
import struct
import zlib
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import msgspec

from llmtrace._safety import log
from llmtrace._serve.snapshot import Series, Snapshot
from llmtrace._sinks.store import Cells

_NOTES_AT = 16 * 2**20  # Room for about 40,000 histograms.
_NOTES_HEADER = struct.Struct("II")  # length, checksum
_LONGEST_LINE = 8192
_CELL = 8


class Record:
    """The writing side. It keeps the file open, so that it works on after a change of user."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._used = 0
        self._warned = False
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        self._opened = os.fstat(self._descriptor)
        try:
            os.ftruncate(self._descriptor, _NOTES_AT)
            self._memory = memoryview(mmap.mmap(self._descriptor, _NOTES_AT))
        except OSError:
            self.close()
            path.unlink()
            raise

    def place(self, name: str, labels: tuple[str, ...], cells: Cells) -> Cells:
        """Move a series into the file. If there is no room, it stays where it is."""
        line = msgspec.json.encode((name, labels, len(cells)))
        line += b" " * (-(len(line) + 1) % _CELL) + b"\n"
        size = len(line) + _CELL * len(cells)
        # No lock, since a finalizer could come back here: no thread switch falls in this line.
        self._used = end = self._used + size
        if end > _NOTES_AT:
            self._warn("it is full")
        # Written, not stored through the map: on a full disk that would be a fatal signal.
        elif self._write(line + bytes(cells), end - size):
            return self._memory[end - size + len(line) : end].cast("d")
        return cells

    def write_notes(self, snapshot: Snapshot) -> None:
        with_exemplars = [
            Series(series.name, series.labels, [], series.exemplars)
            for series in snapshot.series
            if series.exemplars
        ]
        notes = _encode(Snapshot(with_exemplars, snapshot.status))
        self._write(_NOTES_HEADER.pack(len(notes), zlib.crc32(notes)) + notes, _NOTES_AT)

    def checksum(self) -> int:
        """Changes when any series does."""
        used = min(self._used, _NOTES_AT)
        return zlib.crc32(os.pread(self._descriptor, used, 0)) if self._is_open() else 0

    def is_deleted(self) -> bool:
        return self._is_open() and os.fstat(self._descriptor).st_nlink == 0

    def close(self) -> None:
        if self._is_open():
            os.close(self._descriptor)

    def _is_open(self) -> bool:
        """A daemon may close every descriptor, and this number may then be one of its own files."""
        try:
            return os.path.samestat(os.fstat(self._descriptor), self._opened)
        except OSError:
            return False

    def _write(self, data: bytes, offset: int) -> bool:
        try:
            if self._is_open() and os.pwrite(self._descriptor, data, offset) == len(data):
                return True
            self._warn("it was closed, or the disk is full")
        except OSError as error:
            self._warn(error.strerror)
        return False

    def _warn(self, cause: str | None) -> None:
        if not self._warned:
            self._warned = True
            log.warning("other workers will miss figures: cannot write %s: %s", self.path, cause)


def _encode(notes: Snapshot) -> bytes:
    try:
        return msgspec.msgpack.encode(notes)
    except UnicodeEncodeError:  # A name holds a lone surrogate, as a file's name can.
        text = json.dumps(msgspec.to_builtins(notes), ensure_ascii=False)
        return msgspec.msgpack.encode(json.loads(text.encode(errors="replace")))


def read(path: Path) -> Snapshot:
    with path.open("rb") as file:
        series = _read_series(file)
        notes = _read_notes(file.fileno())
    exemplars = {(noted.name, noted.labels): noted.exemplars for noted in notes.series}
    for one in series:
        one.exemplars = exemplars.pop((one.name, one.labels), [])
    return Snapshot(series, notes.status, processes=1)


def _read_series(file: BinaryIO) -> list[Series]:
    decoder = msgspec.json.Decoder(tuple[str, tuple[str, ...], int])
    series = []
    # The series end at the first thing that is none: the hole, or one that is being added.
    with suppress(msgspec.DecodeError, ValueError, struct.error):
        while True:
            name, labels, count = decoder.decode(file.readline(_LONGEST_LINE))
            cells = struct.unpack(f"{count}d", file.read(count * _CELL))
            series.append(Series(name, labels, list(cells)))
    return series


def _read_notes(descriptor: int) -> Snapshot:
    for _ in range(3):  # A read can meet a write.
        with suppress(msgspec.DecodeError, struct.error):
            header = os.pread(descriptor, _NOTES_HEADER.size, _NOTES_AT)
            length, checksum = _NOTES_HEADER.unpack(header)
            notes = os.pread(descriptor, length, _NOTES_AT + _NOTES_HEADER.size)
            if zlib.crc32(notes) == checksum:
                return msgspec.msgpack.decode(notes, type=Snapshot)
    return Snapshot()
