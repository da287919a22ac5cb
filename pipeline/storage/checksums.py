"""Checksums that can be computed in any order: XXH3-64 of each piece, then of those hashes."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import xxhash

from convert_large.pipeline.numbers.dtypes import Bytes
from convert_large.pipeline.numbers.sizes import MIB

ALGORITHM = "xxh3-64"
_REST_PIECE = 4 * MIB


def hash_piece(data: Bytes | bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)  # type: ignore[arg-type]


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return combine(map(hash_piece, iter(lambda: file.read(_REST_PIECE), b"")))


def combine(hashes: Iterable[str]) -> str:
    return xxhash.xxh3_64_hexdigest(bytes.fromhex("".join(hashes)))


def cut(span: range, piece_size: int) -> Iterator[range]:
    for start in span[::piece_size]:
        yield range(start, min(start + piece_size, span.stop))


def rest_pieces(size: int, tensors: Iterable[range]) -> Iterator[range]:
    """Yield the pieces of a file that lie outside its tensors: padding, or the graph."""
    end = 0
    for span in (*tensors, range(size, size)):
        yield from cut(range(end, span.start), _REST_PIECE)
        end = span.stop
