"""What `inspect()` returns."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from onnx import TensorProto, ValueInfoProto

from convert_large.jobs.inspect.parameters import count_parameters
from convert_large.pipeline import Plan, Tensor
from convert_large.pipeline.graph.walk import Walk
from convert_large.pipeline.numbers import dtypes
from convert_large.pipeline.numbers.sizes import format_size
from convert_large.pipeline.storage.folders import name_parts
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
    title: str
    """The name or, if that is just "model", what its folder is called."""
    producer: str
    inputs: dict[str, str]
    """Each one's type and shape."""
    outputs: dict[str, str]
    opsets: dict[str, int]
    files: dict[str, int]
    """The .onnx file and its data files, with their sizes."""
    parameters: int
    """The values in float and quantized weights, without the scales and zero points."""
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
    model, walk = plan.model, Walk(plan.model)
    constants = {tensor.name for tensor in model.graph.initializer}
    tensors = [named for tensor in plan.tensors for named in (tensor, *tensor.ties)]
    concerns = [concern(t, figures[t]) if t in figures else ((), "") for t in tensors]
    size_by_type: Counter[str] = Counter()
    for tensor in plan.tensors:
        size_by_type[dtypes.name(tensor.data_type)] += tensor.nbytes
    operators = Counter(
        f"{node.proto.domain}.{node.proto.op_type}".removeprefix(".")
        for scope in walk.scopes
        for node in scope.nodes
    )
    flagged = (index for index, (_, words) in enumerate(concerns) if words)
    return Inspection(
        name=plan.name,
        title=_title(plan),
        inputs={i.name: _typed(i) for i in model.graph.input if i.name not in constants},
        outputs={info.name: _typed(info) for info in model.graph.output},
        producer=f"{model.producer_name} {model.producer_version}".strip(),
        opsets={str(opset.domain or "ai.onnx"): opset.version for opset in model.opset_import},
        files={str(path): size for path, size in plan.source_files.items()},
        parameters=count_parameters(plan.tensors, walk),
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


def _title(plan: Plan) -> str:
    files = list(plan.source_files)[:1] if plan.name.partition("_")[0] == "model" else []
    folders = [name for file in files for name in name_parts(file)[0][:-1] if name != "onnx"]
    cached = [
        name.removeprefix("models--").replace("--", "/")
        for name in folders
        if name.startswith("models--")
    ]
    folder = "".join((cached or folders)[-1:])
    return f"{folder} ({plan.name})" if folder and plan.name != "model" else folder or plan.name


def _typed(info: ValueInfoProto) -> str:
    if (kind := info.type.WhichOneof("value")) != "tensor_type":
        return str(kind or "unknown").removesuffix("_type")
    tensor = info.type.tensor_type
    sizes = (str(dim.dim_param or dim.dim_value or "?") for dim in tensor.shape.dim)
    element = (
        dtypes.name(tensor.elem_type)
        if tensor.elem_type in TensorProto.DataType.values()
        else "unknown"
    )
    return f"{element} [{', '.join(sizes)}]" if tensor.HasField("shape") else element


def _condensed(values: dict[str, str]) -> list[tuple[str, str]]:
    """Show a cache's many layers as one."""
    alike: dict[tuple[str, str], list[str]] = {}
    for name, kind in values.items():
        alike.setdefault((re.sub(r"\d+", "*", name), kind), []).append(name)
    return [
        pair
        for (pattern, kind), names in alike.items()
        for pair in (
            [(pattern, f"{len(names)} of {kind}")] if len(names) > 2 else [(n, kind) for n in names]
        )
    ]


def overview(result: Inspection) -> dict[str, list[tuple[str, str]]]:
    """Return the short lists that both the terminal and the page show."""
    converted = result.converted_sizes.items()
    return {
        "Inputs": _condensed(result.inputs),
        "Outputs": _condensed(result.outputs),
        "Size by type": [(name, format_size(size)) for name, size in result.size_by_type.items()],
        "Converted": [(name, format_size(size) if size else "refused") for name, size in converted],
        "Operators": [(name, f"{count:,}") for name, count in result.operators.items()],
        "Files": [(Path(path).name, format_size(size)) for path, size in result.files.items()],
        "Largest tensors": [(t.name, format_size(t.nbytes)) for t in result.largest(5)],
        "Tied weights": [(" = ".join(names), "") for names in result.tied],
    }
