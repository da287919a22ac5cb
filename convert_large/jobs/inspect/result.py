"""What `inspect()` returns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from onnx import TensorProto

from convert_large.pipeline import Plan, Tensor
from convert_large.pipeline.graph.walk import Walk
from convert_large.pipeline.numbers import dtypes
from convert_large.pipeline.numbers.sizes import format_size
from convert_large.stages.statistics.concerns import concern
from convert_large.stages.statistics.measures import Figures


@dataclass(frozen=True)
class TensorInfo:
    name: str
    type: str
    shape: tuple[int, ...]
    nbytes: int
    is_weight: bool
    figures: Figures | None
    """None if the values were not read, are complex, or there are none."""
    concern: str


@dataclass(frozen=True)
class Inspection:
    """Sizes and parameters count tied weights once."""

    name: str
    producer: str
    opsets: dict[str, int]
    files: dict[str, int]
    """The .onnx file and its data files, with their sizes."""
    parameters: int
    """The values in float weights and, as in a quantized model, in integers of up to 8 bits."""
    size_by_type: dict[str, int]
    operators: dict[str, int]
    tied: tuple[tuple[str, ...], ...]
    converted_sizes: dict[str, int | None]
    """For each `dtype`, with default flags; None where that would be refused."""
    tensors: tuple[TensorInfo, ...]
    attention: tuple[int, ...]
    """The indices of the tensors that have a concern, worst first."""

    def largest(self, count: int) -> list[TensorInfo]:
        return sorted(self.tensors, key=lambda tensor: -tensor.nbytes)[:count]


def summarise(
    plan: Plan, figures: Mapping[Tensor, Figures], converted_sizes: dict[str, int | None]
) -> Inspection:
    model = plan.model
    tensors = [named for tensor in plan.tensors for named in (tensor, *tensor.ties)]
    concerns = [concern(t, figures[t]) if t in figures else ((), "") for t in tensors]
    size_by_type: Counter[str] = Counter()
    for tensor in plan.tensors:
        size_by_type[dtypes.name(tensor.data_type)] += tensor.nbytes
    operators = Counter(
        f"{node.proto.domain}.{node.proto.op_type}".removeprefix(".")
        for scope in Walk(model).scopes
        for node in scope.nodes
    )
    flagged = (index for index, (_, words) in enumerate(concerns) if words)
    return Inspection(
        name=plan.name,
        producer=f"{model.producer_name} {model.producer_version}".strip(),
        opsets={str(opset.domain or "ai.onnx"): opset.version for opset in model.opset_import},
        files={str(path): size for path, size in plan.source_files.items()},
        parameters=sum(tensor.size for tensor in plan.tensors if _holds_parameters(tensor)),
        size_by_type=dict(size_by_type.most_common()),
        operators=dict(operators.most_common()),
        tied=tuple(
            tuple(t.name for t in (first, *first.ties)) for first in plan.tensors if first.ties
        ),
        converted_sizes=converted_sizes,
        tensors=tuple(
            TensorInfo(
                t.name,
                dtypes.name(t.data_type),
                t.shape,
                t.nbytes,
                t.is_weight,
                figures.get(t),
                words,
            )
            for t, (_, words) in zip(tensors, concerns, strict=True)
        ),
        attention=tuple(sorted(flagged, key=lambda index: concerns[index][0], reverse=True)),
    )


def _holds_parameters(tensor: Tensor) -> bool:
    is_narrow = dtypes.bits(tensor.data_type) <= 8 and tensor.data_type != TensorProto.BOOL
    return tensor.is_weight or (is_narrow and tensor.size > 1)


def overview(result: Inspection) -> dict[str, list[tuple[str, str]]]:
    """Return the short lists that both the terminal and the page show."""
    converted = result.converted_sizes.items()
    return {
        "Size by type": [(name, format_size(size)) for name, size in result.size_by_type.items()],
        "With `dtype`": [
            (name, format_size(size) if size else "refused") for name, size in converted
        ],
        "Operators": [(name, f"{count:,}") for name, count in result.operators.items()],
        "Files": [(Path(path).name, format_size(size)) for path, size in result.files.items()],
        "Largest tensors": [(t.name, format_size(t.nbytes)) for t in result.largest(5)],
        "Tied weights": [(" = ".join(names), "") for names in result.tied],
    }
