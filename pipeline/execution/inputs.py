"""A model's inputs: the user's arrays, in the types that it declares."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Mapping

import numpy as np
from onnx import ValueInfoProto

from convert_large.pipeline.errors import SettingsError, os_errors_as
from convert_large.pipeline.graph.editing import body
from convert_large.pipeline.graph.types import TypedGraph
from convert_large.pipeline.numbers.dtypes import FLOAT_TYPES, NUMERIC_TYPES, Array, numpy_dtype
from convert_large.pipeline.numbers.sizes import MIB
from convert_large.pipeline.storage import locate, open_whole
from convert_large.pipeline.storage.checksums import hash_piece

Inputs = str | os.PathLike[str] | Mapping[str, Array]

_LARGEST_TEXT = 64 * MIB


def arrays_or_text(inputs: Inputs) -> dict[str, Array] | bytes:
    if isinstance(inputs, Mapping):
        return {name: np.asarray(array) for name, array in inputs.items()}
    location = locate(inputs)
    with os_errors_as(SettingsError, "read", location), open_whole(location) as file:
        if (start := file.read(4)) != b"PK\x03\x04" and not location.name.endswith(".npz"):
            if len(text := start + file.read(_LARGEST_TEXT)) > _LARGEST_TEXT:
                raise SettingsError(f"{location} is no .npz file, and too large for text: 64 MiB.")
            return text
        try:
            with np.lib.npyio.NpzFile(file) as archive:
                return {name: np.asarray(archive[name]) for name in archive}
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
            raise _no_arrays(f"{location} ({error})") from None


def _no_arrays(name: object) -> SettingsError:
    return SettingsError(
        f"{name} is not an .npz file of plain arrays. "
        "Save it with numpy.savez(path, input_name=array, ...)."
    )


def digest_of(arrays: Mapping[str, Array]) -> str:
    facts = [(n, a.dtype.str, a.shape, hash_piece(a.tobytes())) for n, a in sorted(arrays.items())]
    return hash_piece(repr(facts).encode())


def feeds_for(graph: TypedGraph, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Return the arrays in the types that the model declares."""
    feeds = {}
    for info in required(graph):
        if info.name not in arrays:
            raise SettingsError(f"the inputs lack {info.name!r}; they have {sorted(arrays)}.")
        array, declared = arrays[info.name], info.type.tensor_type
        dims = [size or "?" for size in sizes_of(info)]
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


def required(graph: TypedGraph) -> list[ValueInfoProto]:
    return [i for i in body(graph.main).input if (graph.main, i.name) not in graph.constants]


def sizes_of(info: ValueInfoProto) -> list[int]:
    """Return the declared shape, with 0 for each size that is left open."""
    return [max(dim.dim_value, 0) for dim in info.type.tensor_type.shape.dim]
