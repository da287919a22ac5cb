"""What calibration leaves for the Quantize stage: a few facts, and files of rounded blocks."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from convert_large.pipeline import OutputError
from convert_large.pipeline.errors import os_errors_as
from convert_large.pipeline.graph import wire
from convert_large.pipeline.numbers.dtypes import Array
from convert_large.pipeline.storage.checksums import hash_piece
from convert_large.stages.quantize.scheme import Scheme

PROBE = 256
IN_THE_GRAPH = wire.SMALL // 2
"""So many factors may be stored in the graph itself, and so count in its fingerprint."""


@dataclass(frozen=True)
class Rounded:
    """A matrix, or those of its columns that have one scheme. Its file is named by its hash."""

    form: list[int]
    file: str
    error: float
    norm: float
    largest: float
    output_error: float
    plain_output_error: float


@dataclass(frozen=True)
class Matrix:
    name: str
    probe: str
    """A hash of its first values."""
    bears_rounding: bool
    """Whether its product may round its input to 8 bits."""
    rounded: list[Rounded]
    factors: str = ""
    """The file of what its inputs are multiplied by. Its own rows are divided by the same."""
    few_factors: list[float] = field(default_factory=list)


@dataclass
class Calibration:
    """Without a `folder`, it is good for planning only."""

    inputs: str
    """A hash of the data."""
    matrices: list[Matrix] = field(default_factory=list)
    folder: Path | None = None

    @property
    def identity(self) -> dict[str, Any]:
        matrices = [vars(m) | {"rounded": list(map(vars, m.rounded))} for m in self.matrices]
        return {"inputs": self.inputs, "matrices": matrices}

    def factors(self, matrix: Matrix, count: int) -> Array:
        if matrix.few_factors or self.folder is None:
            return np.array(matrix.few_factors or np.ones(count), np.float32)
        return self._read(matrix.factors, np.dtype("<f4"), 0, count)

    def blocks(self, rounded: Rounded, scheme: Scheme, first: int, rows: int) -> Array:
        """Return the blocks of some rows of the source, as `[outputs, blocks]`."""
        if scheme.axis:
            first, lines, width = first, rows, scheme.blocks
        else:
            first, lines, width = first // scheme.block, -(-rows // scheme.block), scheme.outer[0]
        blocks = self._read(rounded.file, block_type(scheme), first * width, lines * width)
        return blocks.reshape(lines, width) if scheme.axis else blocks.reshape(lines, width).T

    def _read(self, file: str, dtype: np.dtype[Any], first: int, count: int) -> Array:
        assert self.folder
        with os_errors_as(OutputError, "read", path := self.folder / file):
            items = np.fromfile(path, dtype, count, offset=first * dtype.itemsize)
        if len(items) < count:
            raise OutputError(f"{path} has been cut short. Run the same command again.")
        return items


def block_type(scheme: Scheme) -> np.dtype[Any]:
    """A file holds these in the source's order, so that each chunk's lie together."""
    codes = f"V{scheme.block * scheme.bits // 8}"
    return np.dtype([("codes", codes), ("scale", "<f4"), ("zero", "u1")])


def form_of(scheme: Scheme) -> list[int]:
    """Return all of a scheme that its blocks depend on. The rest only says how they are stored."""
    first = scheme.only.start if scheme.only else 0
    return [
        scheme.axis,
        scheme.bits,
        scheme.block,
        int(scheme.symmetric),
        first,
        *scheme.outer,
        scheme.inner,
    ]


def probe_of(values: Array) -> str:
    return hash_piece(values.tobytes())
