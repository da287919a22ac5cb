"""How one weight is quantized, and the shapes of the tensors that it becomes."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass, field, replace

from onnx import TensorProto

from convert_large.pipeline.numbers.dtypes import byte_count
from convert_large.pipeline.tensor import Part

CODES, SCALES, ZEROS = "codes", "scales", "zeros"
LOW_CODES, LOW_ZEROS = "low_codes", "low_zeros"


class Layout(enum.Enum):
    PACKED = "bytes as MatMulNBits takes them, with a row for each output"
    EXPERTS = "the same bytes, in the shape that QMoE takes"
    STANDARD = "4-bit types in the source's order, for DequantizeLinear"


@dataclass(frozen=True)
class Scheme:
    source: tuple[int, ...]
    """The weight's shape. All but its last axis count as rows."""
    axis: int
    """0 if blocks run down the columns, and 1 if along the rows: the way that a product sums."""
    bits: int
    block: int
    symmetric: bool
    layout: Layout
    scale_type: int
    in_halves: bool = False
    """Whether 8 bits are stored as two matrices of 4. Only so are they both quick and exact."""
    only: range | None = None
    """The columns that it covers, if blocks run down them and others have another scheme."""
    importance: bytes = field(default=b"", repr=False)
    """A float32 for each of the product's inputs: how much an error in its weights costs."""
    rounded: str = field(default="", repr=False)
    """The file in which calibration left its blocks."""
    folded: str = field(default="", repr=False)
    """The matrix whose input's factors its scales take in."""

    @property
    def stored_bits(self) -> int:
        return 4 if self.in_halves else self.bits

    @property
    def columns(self) -> int:
        return self.source[-1]

    @property
    def inner(self) -> int:
        return self.columns if self.axis else self.source[0]

    @property
    def outer(self) -> tuple[int, ...]:
        return self.source[:-1] if self.axis else (len(self.only or range(self.columns)),)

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

    def shape(self, role: str, rows: int | None = None) -> tuple[int, ...]:
        """Return a part's shape, for the whole weight or for some rows of it."""
        if rows is not None:
            return replace(self, source=(rows, self.columns)).shape(role)
        if self.layout is Layout.STANDARD:
            per_block = (*self.outer, self.blocks) if self.axis else (self.blocks, *self.outer)
            return self.source if role == CODES else per_block
        if role in (CODES, LOW_CODES):
            size = self.block * self.stored_bits // 8
            is_flat = self.layout is Layout.EXPERTS
            return (*self.outer, *([self.blocks * size] if is_flat else [self.blocks, size]))
        return (
            *self.outer,
            self.blocks if role == SCALES else -(-self.blocks * self.stored_bits // 8),
        )

    def data_type(self, role: str) -> int:
        if role == SCALES:
            return self.scale_type
        if self.layout is not Layout.STANDARD:
            return TensorProto.UINT8
        # Without a zero point, DequantizeLinear takes 0 for it.
        return TensorProto.INT4 if self.symmetric else TensorProto.UINT4

    def part(self, role: str) -> Part:
        # Whole blocks, and for 4 bits an even number of zero points.
        rows = (1 if self.axis else self.block) * 8 // self.stored_bits
        lines = self.outer[0] if not self.axis and self.layout is not Layout.STANDARD else 1
        return Part((role, self), rows * self.columns, math.prod(self.shape(role, rows)), lines)
