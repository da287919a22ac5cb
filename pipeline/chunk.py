"""A chunk: a few MiB of one tensor's values, on their way through the stages."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt
from onnx import TensorProto

from convert_large.pipeline.errors import StageError
from convert_large.pipeline.graph.place import Place
from convert_large.pipeline.numbers import dtypes
from convert_large.pipeline.report import NO_LOSS, Finding, Loss
from convert_large.pipeline.storage.extents import Extent
from convert_large.pipeline.tensor import Address, Tensor


@dataclass(eq=False, slots=True)
class Chunk:
    """The values `start` to `stop` of the flattened tensor."""

    tensor: Tensor
    start: int
    stop: int
    memory: dtypes.Bytes = field(repr=False)
    """Starts with the values. In a pooled buffer it is page-aligned and padded to whole pages."""
    outputs: tuple[Chunk, ...] = ()
    """The chunks to fill, if the stage at work retyped the tensor or derived parts from it."""
    findings: list[Finding] = field(default_factory=list)
    copy_of: Extent | None = None
    """A range of a file with these very bytes, for as long as no stage has changed them."""
    nbytes: int = field(init=False)

    def __post_init__(self) -> None:
        self.nbytes = dtypes.byte_count(self.tensor.data_type, self.stop - self.start)

    @classmethod
    def of(cls, values: npt.ArrayLike, name: str = "weight") -> Chunk:
        """Return a copy of an array as a chunk, to try a stage alone."""
        array = np.array(values, order="C")
        data_type = dtypes.data_type_of(array.dtype)
        proto = TensorProto(name=name, data_type=data_type, dims=array.shape)
        tensor = Tensor(Place(proto, name, is_initializer=True), data_type, array.shape)
        return cls(tensor, 0, array.size, array.reshape(-1).view(np.uint8))

    @property
    def values(self) -> dtypes.Array:
        """A flat array. Types narrower than a byte stay packed in uint8."""
        return self.data.view(self.tensor.dtype)

    @values.setter
    def values(self, values: dtypes.Array) -> None:
        # Makes `chunk.values *= 2` work.
        assign(self, values)

    @property
    def data(self) -> dtypes.Bytes:
        return self.memory[: self.nbytes]

    @property
    def byte_start(self) -> int:
        return dtypes.byte_count(self.tensor.data_type, self.start)

    @property
    def address(self) -> Address | None:
        """The file and offset that Split gave these values, if it did."""
        address = self.tensor.address
        return address and Address(address.file, address.offset + self.byte_start)

    def report(
        self, action: str, count: int, largest: float, *, reason: str = "", loss: Loss = NO_LOSS
    ) -> None:
        """Add to the report what happened to `count` values. With a `reason`, they stayed."""
        finding = Finding(self.tensor.name, action, int(count), float(largest), reason, loss=loss)
        self.findings.append(finding)

    def copy(self) -> Chunk:
        """Return a chunk with memory of its own, which reports to the same findings."""
        outputs = tuple(output.copy() for output in self.outputs)
        return Chunk(self.tensor, self.start, self.stop, self.data.copy(), outputs, self.findings)


def assign(chunk: Chunk, values: object) -> None:
    """Put a stage's result into a chunk. numpy would broadcast or cast a wrong one silently."""
    target = chunk.values
    if not isinstance(values, np.ndarray):
        got = f"a {type(values).__name__}"
    elif values.dtype != target.dtype or values.size != target.size:
        got = f"{values.size:,} values of type {values.dtype}"
    else:
        if chunk.copy_of and not _is_same(np.ravel(values).view(np.uint8), chunk.data):
            chunk.copy_of = None
        target.reshape(values.shape)[...] = values
        return
    raise StageError(
        f"tensor {chunk.tensor.name!r} needs an array of {target.size:,} values of type "
        f"{target.dtype} for this chunk, but the stage gave {got}."
    )


def _is_same(first: dtypes.Bytes, second: dtypes.Bytes) -> bool:
    """Most changes show at once, which spares a pass."""
    return all(np.array_equal(first[:end], second[:end]) for end in (4096, None))
