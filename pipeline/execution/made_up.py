"""Inputs that the user did not give: seeded ones, and those that go with tokens."""

from __future__ import annotations

import re
from collections.abc import Mapping

import numpy as np
from onnx import TensorProto, ValueInfoProto

from convert_large.pipeline.errors import SettingsError
from convert_large.pipeline.execution.inputs import required, sizes_of
from convert_large.pipeline.graph.editing import body
from convert_large.pipeline.graph.types import TypedGraph
from convert_large.pipeline.numbers.dtypes import FLOAT_TYPES, NUMERIC_TYPES, Array, numpy_dtype

_BATCH, _LENGTH, _IMAGE_SIDE = 2, 16, 64
# Exporters agree on these names, and a graph has no other sign of what an input means.
_COMPANION = re.compile(r"attention_mask|position|token_type|past|cache|logits_to_keep")
_CACHE = re.compile(r"past|present|cache")


def token_input(graph: TypedGraph) -> ValueInfoProto | None:
    """Return the input that takes a batch of tokens, or their embeddings."""
    for info in required(graph):
        is_integer = info.type.tensor_type.elem_type in (TensorProto.INT32, TensorProto.INT64)
        is_tokens = is_integer and len(sizes_of(info)) == 2 and not _COMPANION.search(info.name)
        if is_tokens or info.name in ("input_ids", "inputs_embeds"):
            return info
    return None


def is_cache(name: str, rank: int) -> bool:
    return rank > 2 and bool(_CACHE.search(name))


def completed(graph: TypedGraph, given: Mapping[str, Array]) -> dict[str, Array]:
    """Add the masks, positions and empty caches that are missing beside the tokens."""
    arrays, tokens = dict(given), token_input(graph)
    if tokens is None or np.ndim(arrays.get(tokens.name, 0)) < 2:
        return arrays
    batch, length = arrays[tokens.name].shape[:2]
    past = max((a.shape[-2] for name, a in given.items() if is_cache(name, a.ndim)), default=0)
    mask = given.get("attention_mask", np.ones((batch, past + length), np.int64))
    positions = np.broadcast_to(np.arange(past, past + length), (batch, length))
    if mask.shape == (batch, past + length):
        positions = np.maximum((mask != 0).cumsum(1) - 1, 0)[:, past:]
    for info in (info for info in required(graph) if info.name not in given):
        name, sizes = info.name, sizes_of(info)
        if is_cache(name, len(sizes)):
            arrays[name] = np.zeros(_empty_cache(graph, info, batch), np.float32)
        elif "attention_mask" in name and len(sizes) == 2:
            arrays[name] = np.ones((batch, sizes[1] or past + length), np.int64)
        elif "position" in name and len(sizes) == 2:
            arrays[name] = positions
        elif "position" in name and len(sizes) == 1:
            arrays[name] = np.arange(past, past + length)
        elif "token_type" in name:
            arrays[name] = np.zeros((batch, length), np.int64)
        elif name == "use_cache_branch" or "logits_to_keep" in name:  # 0 keeps all.
            arrays[name] = np.full([1] * len(sizes), int(name == "use_cache_branch" and past > 0))
    return arrays


def _empty_cache(graph: TypedGraph, info: ValueInfoProto, batch: int) -> list[int]:
    *outer, length, width = sizes_of(info)
    if not width:  # onnxruntime-genai leaves it open, but says how wide attention's result is.
        widths = {i.name: sizes_of(i)[-1:] for i in body(graph.main).value_info}
        for node in (
            n for n in graph.order[graph.main] if n.facts.caches and info.name in n.inputs
        ):
            width = sum(widths.get(node.outputs[0], [])) // max(node.attribute("num_heads", 1), 1)
    if not width or outer.count(0) > 1:
        raise SettingsError(
            f"the model does not say what shape {info.name!r} has. Put it in `inputs`."
        )
    return [*(size or batch for size in outer), length, width]


def made_up(graph: TypedGraph, seed: int) -> dict[str, Array]:
    random, known = np.random.default_rng(seed), dict[str, int]()
    tokens = token_input(graph)
    arrays = completed(graph, {tokens.name: _make(graph, tokens, known, random)} if tokens else {})
    rest = (info for info in required(graph) if info.name not in arrays)
    return arrays | {info.name: _make(graph, info, known, random) for info in rest}


def _make(
    graph: TypedGraph, info: ValueInfoProto, known: dict[str, int], random: np.random.Generator
) -> Array:
    declared, name = info.type.tensor_type, info.name
    if declared.elem_type not in NUMERIC_TYPES or not declared.HasField("shape"):
        raise SettingsError(f"input {name!r} has no fixed rank or is not numbers. Pass `inputs`.")
    rank, shape = len(declared.shape.dim), []
    for axis, dim in enumerate(declared.shape.dim):
        usual = _BATCH if axis == 0 and rank > 1 else _IMAGE_SIDE if rank == 4 else _LENGTH
        symbol = dim.dim_param or f"{name}.{axis}"
        shape.append(dim.dim_value if dim.dim_value > 0 else known.setdefault(symbol, usual))
    if "mask" in name:
        array: Array = np.ones(shape)
    elif declared.elem_type in FLOAT_TYPES:
        array = np.asarray(random.standard_normal(shape))
    elif "position" in name and shape:
        array = np.broadcast_to(np.arange(shape[-1]), shape)
    else:
        array = np.asarray(random.integers(0, index_limit(graph, info), shape))
    return array.astype(numpy_dtype(declared.elem_type))


def index_limit(graph: TypedGraph, info: ValueInfoProto) -> int:
    """Return the rows of the smallest table that an input indexes, or what suits its type."""
    names = {info.name}
    shapes = {
        str(name): shape for (scope, name), shape in graph.shapes.items() if scope is graph.main
    }
    rows: list[int] = []
    for node in graph.order[graph.main]:
        if node.op in ("Cast", "Reshape", "Identity") and node.inputs[0] in names:
            names.update(node.outputs)
        elif node.op == "Transpose" and len(shapes.get(node.inputs[0], ())) == 2:
            shapes[node.outputs[0]] = shapes[node.inputs[0]][::-1]
        elif node.op in ("Gather", "GatherBlockQuantized") and node.inputs[1] in names:
            rows += shapes.get(node.inputs[0], ())[:1]
    return min(rows, default=256 if info.type.tensor_type.elem_type == TensorProto.UINT8 else 2)
