"""Checks on half-precision models."""

import numpy as np
import onnx

from convert_large.pipeline.execution.interpreter import Execution
from convert_large.pipeline.execution.lazy_model import LazyModel
from convert_large.stages import Loader
from tests import reference

# Ten roundings, relative to the largest value.
TOLERANCE = {"fp16": 10 * 2**-11, "bf16": 10 * 2**-8}
FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)


def run_strictly(model, **feeds):
    run = Execution(LazyModel(Loader(model)), lambda *_: None, lambda _: None)
    return list(run.run(feeds).values())


def assert_close(actual, expected, tolerance):
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair, tolerance)
    elif isinstance(expected, np.ndarray) and expected.dtype.kind == "f":
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)
    elif isinstance(expected, np.ndarray) and actual.dtype.name.startswith("float8"):
        np.testing.assert_equal(actual.view(np.uint8), expected)  # onnxruntime gives the bits.
    else:
        np.testing.assert_equal(actual, expected)


def nodes_of(model):
    return [m for m in reference.messages(model) if isinstance(m, onnx.NodeProto)]


def types_of(model):
    """Return every value's element type, as onnx infers it."""
    inferred = onnx.shape_inference.infer_shapes(model)
    types = {t.name: t.data_type for t in reference.tensors(model)}
    infos = (m for m in reference.messages(inferred) if isinstance(m, onnx.ValueInfoProto))
    return types | {info.name: info.type.tensor_type.elem_type for info in infos}


def assert_tidy(model, source=None):
    """The checker passes, names are unique, and no Cast of ours is dead or undone by the next.

    A model that equals its `source` has only the source's own Casts.
    """
    onnx.checker.check_model(model, full_check=True)
    graphs = [m for m in reference.messages(model) if isinstance(m, onnx.GraphProto)]
    for graph in graphs:
        names = [node.name for node in graph.node if node.name]
        assert len(set(names)) == len(names)
    nodes, types = nodes_of(model), types_of(model)
    read = {name for node in nodes for name in node.input}
    read |= {output.name for graph in graphs for output in graph.output}
    casts = {
        node.output[0]: node
        for node in nodes
        if node.op_type == "Cast" and {types.get(node.input[0]), node.attribute[0].i} <= set(FLOATS)
    }
    if source is None or nodes != nodes_of(source):
        for name, cast in casts.items():
            assert name in read, f"{name} is dead"
            assert cast.input[0] not in casts, f"{name} casts a Cast"
            assert types[cast.input[0]] != cast.attribute[0].i, f"{name} does nothing"
