"""Stream a large `int32_data`, `int64_data` or `uint64_data` field, whose entries vary in size."""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
from google.protobuf.message import DecodeError
from onnx import TensorProto

from convert_large.pipeline import Chunk, Tensor
from convert_large.pipeline.graph import wire
from convert_large.pipeline.numbers import dtypes
from convert_large.pipeline.numbers.sizes import KIB
from convert_large.pipeline.plan import wrong_size
from convert_large.pipeline.storage import Input
from convert_large.pipeline.storage.extents import Extent, SourceFile

_BLOCK = 256 * KIB
# Decoding holds the interpreter's lock, so more threads would only multiply its temporary arrays.
_decoding = threading.Lock()


@dataclass(frozen=True, slots=True)
class Varints(Extent):
    """An index into the field: block `i` starts at `offsets[i]`, with entry `firsts[i]`."""

    offsets: tuple[int, ...]
    firsts: tuple[int, ...]

    @classmethod
    def index(cls, tensor: Tensor, file: SourceFile, span: range) -> Varints:
        offsets, firsts = [span.start], [0]
        while offsets[-1] < span.stop:
            block = file.read(offsets[-1], min(_BLOCK, span.stop - offsets[-1]))
            ends = np.flatnonzero(np.frombuffer(block, np.uint8) < 0x80)
            if not ends.size or np.diff(ends, prepend=-1).max() > 10:
                raise tensor.place.error("has damaged data")
            offsets.append(offsets[-1] + int(ends[-1]) + 1)
            firsts.append(firsts[-1] + ends.size)
        if firsts[-1] != _entries(tensor, tensor.size):
            raise wrong_size(tensor, firsts[-1] * dtypes.entry_bits(tensor.data_type) // 8)
        return cls(file, span.start, len(span), tuple(offsets), tuple(firsts))

    @classmethod
    def read(cls, opened: Input, chunks: Iterable[tuple[Self, Chunk]]) -> None:
        for varints, chunk in chunks:
            with _decoding:
                varints._read_chunk(opened, chunk)

    def _read_chunk(self, opened: Input, chunk: Chunk) -> None:
        tensor = chunk.tensor
        first, stop = _entries(tensor, chunk.start), _entries(tensor, chunk.stop)
        entries = np.empty(stop - first, f"u{max(dtypes.entry_bits(tensor.data_type) // 8, 1)}")
        block = bisect_right(self.firsts, first) - 1
        while self.firsts[block] < stop:
            base = self.firsts[block]
            low, high = max(first, base), min(stop, self.firsts[block + 1])
            decoded = self._decode(opened, block, tensor)
            entries[low - first : high - first] = decoded[low - base : high - base]
            block += 1
        chunk.data[:] = dtypes.pack_entries(entries, tensor.data_type)

    def _decode(self, opened: Input, block: int, tensor: Tensor) -> dtypes.Array:
        encoded = np.empty(self.offsets[block + 1] - self.offsets[block], np.uint8)
        opened.read_into(encoded, self.offsets[block], encoded.size)
        header = wire.header(TensorProto.UINT64_DATA_FIELD_NUMBER, encoded.size)
        try:
            # Negative values are sign-extended to 64 bits, so one field type decodes all three.
            return np.array(TensorProto.FromString(header + encoded.tobytes()).uint64_data, "u8")
        except DecodeError:
            raise tensor.place.error("has damaged data") from None


def _entries(tensor: Tensor, values: int) -> int:
    return -(-values * dtypes.bits(tensor.data_type) // dtypes.entry_bits(tensor.data_type))
