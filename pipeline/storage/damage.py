"""Check an output's files against their manifest, at disk speed."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from convert_large.pipeline.numbers.dtypes import Bytes
from convert_large.pipeline.numbers.sizes import MIB, PAGE
from convert_large.pipeline.running.buffers import aligned_buffer
from convert_large.pipeline.running.threads import Threads, task_group
from convert_large.pipeline.storage import Location, checksums, open_input, stamp_of
from convert_large.pipeline.storage.manifest import FileEntry

_READERS, _WINDOW = 4, 8 * MIB
_REST = -1

Piece = tuple[range, int]
"""A range with a hash of its own, and the index of its tensor or `_REST`."""


@dataclass(frozen=True)
class Damage:
    file: Location
    tensor: str | None
    problem: str


async def find_damage(
    path: Location,
    entry: FileEntry,
    threads: Threads,
    on_read: Callable[[int], None] = lambda _: None,
) -> list[Damage]:
    try:
        size = (await threads.run(stamp_of, path)).size
        if size != entry.size:
            lost = next((t.name for t in entry.tensors if t.offset + t.length > size), None)
            cut_at = "" if lost is None else f", and is cut short at tensor {lost!r}"
            return [Damage(path, lost, f"has {size:,} bytes instead of {entry.size:,}{cut_at}")]
        hashes = await _hash_pieces(path, entry, threads, on_read)
    except FileNotFoundError:
        return [Damage(path, None, "is missing")]
    except EOFError:
        return [Damage(path, None, "shrank while it was read")]
    except OSError as error:
        return [Damage(path, None, f"cannot be read: {error.strerror}")]
    return await threads.run(_compare, path, entry, hashes)


async def _hash_pieces(
    path: Location, entry: FileEntry, threads: Threads, on_read: Callable[[int], None]
) -> list[tuple[int, int, str]]:
    windows = await threads.run(lambda: list(_windows(entry)))
    largest = max((w[-1][0].stop - w[0][0].start for w in windows), default=0)
    hashes: list[tuple[int, int, str]] = []
    remaining = iter(windows)

    async def read() -> None:
        buffer = aligned_buffer(largest + 2 * PAGE)
        for window in remaining:
            hashes.extend(await threads.run(_hash_window, path, entry.size, window, buffer))
            on_read(sum(len(span) for span, _ in window))

    async with task_group() as tasks:
        for _ in range(min(_READERS, len(windows))):
            tasks.start_soon(read)
    return hashes


def _windows(entry: FileEntry) -> Iterator[list[Piece]]:
    """Group the file's pieces, which tile it, into runs that are worth one read."""
    rest = checksums.rest_pieces(entry.size, (tensor.span for tensor in entry.tensors))
    chunks = (
        (span, index)
        for index, tensor in enumerate(entry.tensors)
        for span in checksums.cut(tensor.span, tensor.chunk_bytes)
    )
    window: list[Piece] = []
    for piece in heapq.merge(((span, _REST) for span in rest), chunks, key=lambda p: p[0].start):
        if window and piece[0].stop - window[0][0].start > _WINDOW:
            yield window
            window = []
        window.append(piece)
    if window:
        yield window


def _hash_window(
    path: Location, size: int, window: list[Piece], buffer: Bytes
) -> list[tuple[int, int, str]]:
    base = window[0][0].start
    with open_input(path, size) as file:
        file.read_into(buffer, base, window[-1][0].stop - base)
    return [
        (span.start, owner, checksums.hash_piece(buffer[span.start - base : span.stop - base]))
        for span, owner in window
    ]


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
