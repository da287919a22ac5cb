"""Run one node in onnxruntime, computing in float32 whatever half type it declares."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, ModelProto, NodeProto, TensorProto, TypeProto, helper

from convert_large.pipeline.graph.editing import anonymous
from convert_large.pipeline.graph.runtime import import_onnxruntime
from convert_large.pipeline.graph.signatures import BFLOAT16, FLOAT, FLOAT16
from convert_large.pipeline.graph.types import Type, to_proto
from convert_large.pipeline.graph.walk import Node
from convert_large.pipeline.numbers import dtypes
from convert_large.pipeline.numbers.casts import widened
from convert_large.pipeline.numbers.dtypes import Array, numpy_dtype

HALVES = (FLOAT16, BFLOAT16)
_HALF_DTYPES = tuple(map(numpy_dtype, HALVES))
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
_MANY_VALUES = 2**20  # From here on a node is worth a pool of threads.
_NEWEST_IR = 12
_Types = tuple[tuple[str, bytes], ...]
"""Each input's name and serialised type."""


class Kernels:
    def __init__(self, model: ModelProto, read: Callable[[TensorProto], Array]) -> None:
        self._model, self._read = model, read
        self._runtime = import_onnxruntime()
        self._templates: dict[Node, bytes] = {}
        # Those for large values are few, as each keeps a pool of threads.
        self._sessions = {False: lru_cache(512)(self._start), True: lru_cache(32)(self._start)}

    def run(
        self,
        node: Node,
        inputs: Sequence[Any],
        input_types: Sequence[Type | None],
        output_types: Sequence[Type | None],
    ) -> list[Any]:
        """Return a value for each output that has a name."""
        as_is = node.op == "BitCast"
        if node not in self._templates:
            self._templates[node] = self._anonymous(node.proto, as_is).SerializeToString()
        feeds, types, stored = {}, [], []
        for slot, (value, kind) in enumerate(zip(inputs, input_types, strict=True)):
            name, value = f"in{slot}", value if as_is else widen(value)
            # Types that numpy itself lacks cannot be fed, but can be stored. And MatMulNBits only
            # rounds its input, as it will for users, if its weights are stored.
            if isinstance(value, np.ndarray) and (
                (value.dtype.isbuiltin != 1 and value.dtype.kind != "U")
                or (node.op == "MatMulNBits" and slot)
            ):
                stored.append(dtypes.to_proto(value, name))
            elif node.inputs[slot]:
                feeds[name] = value
                types.append((name, _type_of(value, kind)))
        form = self._templates[node], tuple(types)
        if any(_is_foreign(kind) for kind in output_types):
            from onnx.reference import ReferenceEvaluator

            return list(ReferenceEvaluator(self._alone(*form, stored)).run(None, feeds))
        large = any(v.size > _MANY_VALUES for v in inputs if isinstance(v, np.ndarray))
        session = (
            self._start(*form, large, stored) if stored else self._sessions[large](*form, large)
        )
        return list(session.run(None, feeds))

    def _alone(self, template: bytes, types: _Types, stored: Sequence[TensorProto]) -> ModelProto:
        graph = helper.make_graph([node := NodeProto.FromString(template)], "node", [], [], stored)
        graph.input.extend(helper.make_value_info(n, TypeProto.FromString(t)) for n, t in types)
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in node.output if name)
        model = helper.make_model(graph, opset_imports=self._model.opset_import)
        model.ir_version = min(max(self._model.ir_version, 4), _NEWEST_IR)
        return model

    def _anonymous(self, proto: NodeProto, as_is: bool) -> NodeProto:
        """Return the node without names or half types, so that its like can share a session."""
        node = anonymous(proto)
        for attribute, original in zip(node.attribute, proto.attribute, strict=True):
            if attribute.type == AttributeProto.TENSOR:
                attribute.t.CopyFrom(dtypes.to_proto(widen(self._read(original.t))))
            elif attribute.name in _TYPE_ATTRIBUTES and attribute.i in HALVES and not as_is:
                attribute.i = FLOAT
        return node

    def _start(
        self, template: bytes, types: _Types, large: bool, stored: Sequence[TensorProto] = ()
    ) -> Any:
        model = self._alone(template, types, stored).SerializeToString()
        options = self._runtime.SessionOptions()
        options.graph_optimization_level = self._runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        options.intra_op_num_threads, options.log_severity_level = 0 if large else 1, 4
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return self._runtime.InferenceSession(model, options, ["CPUExecutionProvider"])


def is_half(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype in _HALF_DTYPES


def widen(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(widen, value))
    return widened(value) if is_half(value) else value


@cache
def element_type(kind: Type | None) -> int:
    """Return the element type of a tensor, or of those in a sequence or an optional."""
    proto = to_proto(kind)
    while (container := proto.WhichOneof("value")) in ("sequence_type", "optional_type"):
        proto = getattr(proto, container).elem_type
    return proto.tensor_type.elem_type


def _is_foreign(kind: Type | None) -> bool:
    """Whether onnxruntime cannot hand a result of this type to numpy."""
    return isinstance(kind, int) and kind > BFLOAT16


def _type_of(value: Any, declared: Type | None) -> bytes:
    if isinstance(value, np.ndarray):
        return _tensor_type(value.dtype, value.shape)
    if (
        isinstance(value, list)
        and element_type(declared) in (0, *HALVES)
        and not isinstance(next(iter(value), None), dict)
    ):
        element = to_proto(helper.np_dtype_to_tensor_dtype(value[0].dtype) if value else FLOAT)
        return helper.make_sequence_type_proto(element).SerializeToString()
    return to_proto(declared).SerializeToString()


@lru_cache(1024)
def _tensor_type(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    element = helper.np_dtype_to_tensor_dtype(dtype)
    return helper.make_tensor_type_proto(element, shape).SerializeToString()
