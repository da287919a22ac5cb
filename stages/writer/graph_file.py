"""The .onnx file: the serialised graph, with a gap for each large tensor that stays inside it."""

from __future__ import annotations

import io
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from google.protobuf.message import EncodeError

from convert_large.pipeline import Plan, SettingsError, StageError, Tensor
from convert_large.pipeline.graph import wire
from convert_large.pipeline.graph.markers import Markers
from convert_large.pipeline.numbers.sizes import format_size
from convert_large.pipeline.storage import file_names
from convert_large.pipeline.tensor import Address


@dataclass(frozen=True)
class _Gap:
    tensor: Tensor

    def __len__(self) -> int:
        return self.tensor.nbytes


class GraphFile:
    """Gives the large inline tensors their addresses. Small ones are filled in at the end."""

    def __init__(self, plan: Plan) -> None:
        self.name = file_names.model_name(plan.name)
        self._plan = plan
        self._gaps = Markers[_Gap]()
        self.small: list[Tensor] = []
        large = []
        for tensor in plan.tensors:
            if tensor.address:
                continue
            if tensor.nbytes > wire.SMALL and tensor.place.floats is None:
                tensor.place.write(self._gaps.add(_Gap(tensor)).ljust(wire.SMALL + 1))
                large.append(tensor)
            else:
                self.small.append(tensor)
                _fix_size(tensor)
        self._has_gaps = bool(large)
        self.size, self.parts = self._lay_out()
        if self.size > wire.MAX_MESSAGE:
            raise self._too_large(format_size(self.size))

    def fill(self, values: Mapping[Tensor, bytearray]) -> None:
        """Put the small tensors' final values into `parts`."""
        changed = [tensor for tensor, raw in values.items() if bytes(raw) != tensor.place.read()]
        for tensor in changed:
            tensor.place.write(bytes(values[tensor]))
        if changed:
            planned = self.size, [(offset, len(part)) for offset, part in self.parts]
            self.size, self.parts = self._lay_out()
            if planned != (self.size, [(offset, len(part)) for offset, part in self.parts]):
                raise StageError("a stage edited the graph after the plan was made.")

    def _lay_out(self) -> tuple[int, list[tuple[int, bytes]]]:
        """Return the file's size, and each run of bytes between the gaps with its offset."""
        parts: list[tuple[int, bytes]] = []
        run: list[bytes] = []
        offset = 0
        for piece in self._pieces():
            if isinstance(piece, _Gap):
                parts.append((offset, b"".join(run)))
                offset += len(parts[-1][1])
                piece.tensor.address = Address(self.name, offset)
                offset, run = offset + len(piece), []
            else:
                run.append(piece)
        parts.append((offset, b"".join(run)))
        return offset + len(parts[-1][1]), parts

    def _pieces(self) -> Iterator[bytes | _Gap]:
        try:
            graph = self._plan.model.SerializeToString()
        except (EncodeError, ValueError):
            raise self._too_large("more than 2 GiB") from None
        if not self._has_gaps:
            yield graph
            return
        for piece in wire.swap_payloads(
            io.BytesIO(graph), len(graph), lambda _, at: self._gaps.find(graph[at.start : at.stop])
        ):
            yield graph[piece.start : piece.stop] if isinstance(piece, range) else piece

    def _too_large(self, size: str) -> SettingsError:
        return SettingsError(
            f"{self.name} would take {size}, but an .onnx file can hold at most 2 GiB. "
            "Let Split move the weights out: drop `split=False`, or lower `size_threshold`."
        )


def _fix_size(tensor: Tensor) -> None:
    """Make a small tensor take as many bytes in the graph as it will with its final values."""
    place = tensor.place
    if not tensor.size:
        return
    may_change = any(stage for ancestor in tensor.lineage() for stage, _ in ancestor.treatments)
    if (current := place.read()) is None:
        place.write(bytes(tensor.nbytes))
    elif may_change and not place.keeps_size_when_written(current):
        place.write(current)
