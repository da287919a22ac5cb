"""Check an output's files against their manifest, at disk speed."""

from __future__ import annotations

import heapq
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from convert_large.pipeline.numbers.memory import aligned_buffer
from convert_large.pipeline.numbers.sizes import MIB, PAGE
from convert_large.pipeline.storage import Location, checksums, open_input, stamp_of
from convert_large.pipeline.storage.manifest import FileEntry

_READERS, _WINDOW = 4, 8 * MIB
_REST = -1

HashedRange = tuple[range, int]
"""A range with a hash of its own, and the index of its tensor or `_REST`."""


@dataclass(frozen=True)
class Damage:
    file: Location
    tensor: str | None
    problem: str


def find_damage(path: Location, entry: FileEntry, on_read: Callable[[int], None]) -> list[Damage]:
    """`on_read` gets the size of each read, and may raise to stop."""
    try:
        if (size := stamp_of(path).size) != entry.size:
            lost = next((t.name for t in entry.tensors if t.offset + t.length > size), None)
            cut_at = "" if lost is None else f", and is cut short at tensor {lost!r}"
            return [Damage(path, lost, f"has {size:,} bytes instead of {entry.size:,}{cut_at}")]
        return _compare(path, entry, _hash_file(path, entry, on_read))
    except FileNotFoundError:
        return [Damage(path, None, "is missing")]
    except EOFError:
        return [Damage(path, None, "shrank while it was read")]
    except OSError as error:
        return [Damage(path, None, f"cannot be read: {error.strerror}")]


def _hash_file(
    path: Location, entry: FileEntry, on_read: Callable[[int], None]
) -> list[tuple[int, int, str]]:
    windows, own = list(_windows(entry)), threading.local()
    largest = max((w[-1][0].stop - w[0][0].start for w in windows), default=0)

    def read(window: list[HashedRange]) -> list[tuple[int, int, str]]:
        if not hasattr(own, "buffer"):
            own.buffer = aligned_buffer(largest + 2 * PAGE)
        base, size = window[0][0].start, window[-1][0].stop - window[0][0].start
        with open_input(path, entry.size) as file:
            file.read_into(own.buffer, base, size)
        on_read(size)
        return [
            (span.start, owner, checksums.hash_piece(own.buffer[span.start - base :][: len(span)]))
            for span, owner in window
        ]

    with ThreadPoolExecutor(_READERS, "convert-large") as readers:
        return [digest for digests in readers.map(read, windows) for digest in digests]


def _windows(entry: FileEntry) -> Iterator[list[HashedRange]]:
    """Group the file's pieces, which tile it, into runs that are worth one read."""
    rest = checksums.rest_pieces(entry.size, (tensor.span for tensor in entry.tensors))
    chunks = (
        (span, index)
        for index, tensor in enumerate(entry.tensors)
        for span in checksums.cut(tensor.span, tensor.chunk_bytes)
    )
    window: list[HashedRange] = []
    for piece in heapq.merge(((span, _REST) for span in rest), chunks, key=lambda p: p[0].start):
        if window and piece[0].stop - window[0][0].start > _WINDOW:
            yield window
            window = []
        window.append(piece)
    if window:
        yield window


def _compare(path: Location, entry: FileEntry, hashes: list[tuple[int, int, str]]) -> list[Damage]:
    by_owner: dict[int, list[str]] = defaultdict(list)
    for _, owner, digest in sorted(hashes):
        by_owner[owner].append(digest)
    damage = [
        Damage(path, tensor.name, f"is damaged in tensor {tensor.name!r}")
        for index, tensor in enumerate(entry.tensors)
        if checksums.combine(by_owner[index]) != tensor.checksum
    ]
    if checksums.combine(by_owner[_REST]) != entry.rest_checksum:
        part = "the graph" if path.name.endswith(".onnx") else "the padding between tensors"
        damage.append(Damage(path, None, f"is damaged in {part}"))
    return damage
