"""How one matrix is quantized, and the shapes of the tensors that it becomes."""

from __future__ import annotations

import math
from dataclasses import dataclass

from onnx import TensorProto

from convert_large.pipeline.numbers.dtypes import byte_count
from convert_large.pipeline.tensor import Part

CODES, SCALES, ZEROS = "codes", "scales", "zeros"
LOW_CODES, LOW_ZEROS = "low_codes", "low_zeros"


@dataclass(frozen=True)
class Scheme:
    rows: int
    columns: int
    axis: int
    """The axis that blocks run along, which is the one that the product sums over."""
    bits: int
    block: int
    symmetric: bool
    for_dequantize_linear: bool
    """Laid out for DequantizeLinear. Otherwise for onnxruntime's operators, which take bytes."""
    scale_type: int
    in_halves: bool = False
    """Whether 8 bits are stored as two matrices of 4. Only so are they both quick and exact."""

    @property
    def stored_bits(self) -> int:
        return 4 if self.in_halves else self.bits

    @property
    def inner(self) -> int:
        return self.columns if self.axis else self.rows

    @property
    def outer(self) -> int:
        return self.rows if self.axis else self.columns

    @property
    def blocks(self) -> int:
        return -(-self.inner // self.block)

    @property
    def roles(self) -> tuple[str, ...]:
        roles = (CODES, SCALES) if self.symmetric else (CODES, SCALES, ZEROS)
        return (*roles, LOW_CODES, LOW_ZEROS) if self.in_halves else roles

    @property
    def nbytes(self) -> int:
        return sum(byte_count(self.data_type(r), math.prod(self.shape(r))) for r in self.roles)

    def shape(self, role: str, rows: int | None = None) -> tuple[int, int]:
        """Return a part's shape, for the whole matrix or for some rows of it."""
        source = [self.rows if rows is None else rows, self.columns]
        blocks = -(-source[self.axis] // self.block)
        if role not in (CODES, LOW_CODES):
            source[self.axis] = blocks
        elif not self.for_dequantize_linear:
            source[self.axis] = blocks * self.block
        if role != SCALES and not self.for_dequantize_linear:
            source[self.axis] = -(-source[self.axis] * self.stored_bits // 8)
        return source[0], source[1]

    def data_type(self, role: str) -> int:
        if role == SCALES:
            return self.scale_type
        if not self.for_dequantize_linear:
            return TensorProto.UINT8
        # Without a zero point, DequantizeLinear takes 0 for it.
        return int(TensorProto.DataType.Value(f"{'' if self.symmetric else 'U'}INT{self.bits}"))

    def part(self, role: str) -> Part:
        # Whole blocks, and for 4 bits an even number of zero points.
        rows = (1 if self.axis else self.block) * 8 // self.stored_bits
        height, width = self.shape(role, rows)
        return Part((role, self), rows * self.columns, height * width)
