"""A model's inputs: the user's arrays, or seeded ones that suit the graph."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Mapping

import numpy as np
from onnx import TensorProto, ValueInfoProto

from convert_large.pipeline.errors import SettingsError, os_errors_as
from convert_large.pipeline.graph.editing import body
from convert_large.pipeline.graph.types import TypedGraph
from convert_large.pipeline.numbers.dtypes import FLOAT_TYPES, NUMERIC_TYPES, Array, numpy_dtype
from convert_large.pipeline.storage import locate, open_whole
from convert_large.pipeline.storage.checksums import hash_piece

Inputs = str | os.PathLike[str] | Mapping[str, Array]

_BATCH, _LENGTH, _IMAGE_SIDE = 2, 16, 64


def load_inputs(inputs: Inputs) -> dict[str, Array]:
    if isinstance(inputs, Mapping):
        return {name: np.asarray(array) for name, array in inputs.items()}
    location = locate(inputs)
    with os_errors_as(SettingsError, "read", location), open_whole(location) as file:
        try:
            with np.lib.npyio.NpzFile(file) as archive:
                return {name: np.asarray(archive[name]) for name in archive}
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
            raise SettingsError(
                f"{location} is not an .npz file of plain arrays ({error}). "
                "Save it with numpy.savez(path, input_name=array, ...)."
            ) from None


def digest_of(arrays: Mapping[str, Array]) -> str:
    facts = [(n, a.dtype.str, a.shape, hash_piece(a.tobytes())) for n, a in sorted(arrays.items())]
    return hash_piece(repr(facts).encode())


def feeds_for(graph: TypedGraph, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Return the arrays in the types that the model declares."""
    feeds = {}
    for info in _required(graph):
        if info.name not in arrays:
            raise SettingsError(f"the inputs lack {info.name!r}; they have {sorted(arrays)}.")
        array, declared = arrays[info.name], info.type.tensor_type
        dims = [d.dim_value if d.dim_value > 0 else "?" for d in declared.shape.dim]
        fits = len(dims) == array.ndim and all(
            d in ("?", n) for d, n in zip(dims, array.shape, strict=True)
        )
        if declared.HasField("shape") and not fits:
            raise SettingsError(
                f"input {info.name!r} needs the shape {dims}, not {list(array.shape)}."
            )
        if declared.elem_type in NUMERIC_TYPES:
            if array.dtype.kind in "OSU":
                raise SettingsError(f"input {info.name!r} needs numbers, not {array.dtype}.")
            with np.errstate(over="ignore", invalid="ignore"):
                typed = array.astype(numpy_dtype(declared.elem_type))
            if declared.elem_type not in FLOAT_TYPES and not np.array_equal(typed, array):
                raise SettingsError(
                    f"input {info.name!r} has values that {typed.dtype} cannot hold."
                )
            array = typed
        feeds[info.name] = array
    return feeds


def made_up(graph: TypedGraph, seed: int) -> dict[str, Array]:
    random = np.random.default_rng(seed)
    sizes: dict[str, int] = {}
    arrays = {}
    for info in _required(graph):
        declared, name = info.type.tensor_type, info.name
        if declared.elem_type not in NUMERIC_TYPES or not declared.HasField("shape"):
            raise SettingsError(
                f"input {name!r} has no fixed rank or is not numbers. Pass `inputs`."
            )
        rank, shape = len(declared.shape.dim), []
        for axis, dim in enumerate(declared.shape.dim):
            usual = _BATCH if axis == 0 and rank > 1 else _IMAGE_SIDE if rank == 4 else _LENGTH
            symbol = dim.dim_param or f"{name}.{axis}"
            shape.append(dim.dim_value if dim.dim_value > 0 else sizes.setdefault(symbol, usual))
        if "mask" in name:
            array: Array = np.ones(shape)
        elif declared.elem_type in FLOAT_TYPES:
            array = np.asarray(random.standard_normal(shape))
        elif "position" in name and shape:
            array = np.broadcast_to(np.arange(shape[-1]), shape)
        else:
            array = np.asarray(random.integers(0, _limit(graph, info), shape))
        arrays[name] = array.astype(numpy_dtype(declared.elem_type))
    return arrays


def _limit(graph: TypedGraph, info: ValueInfoProto) -> int:
    """Return the rows of the smallest table that an input indexes, or what suits its type."""
    names = {info.name}
    rows: list[int] = []
    for node in graph.order[graph.main]:
        if node.op in ("Cast", "Reshape", "Identity") and node.inputs[0] in names:
            names.update(node.outputs)
        elif node.op == "Gather" and node.inputs[1] in names:
            table = graph.constants.get((graph.main, node.inputs[0]))
            rows += table.describe()[1][:1] if table else ()
    return min(rows, default=256 if info.type.tensor_type.elem_type == TensorProto.UINT8 else 2)


def _required(graph: TypedGraph) -> list[ValueInfoProto]:
    return [i for i in body(graph.main).input if (graph.main, i.name) not in graph.constants]
