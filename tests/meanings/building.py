"""Write a graph as if it were numpy."""

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
from onnx import TensorProto, helper, numpy_helper

Array = npt.NDArray[Any]
LARGEST = float(np.finfo(np.float32).max)
MICROSOFT = "com.microsoft"


class Graph:
    """Operators are methods, as in ``g.MatMul(x, w)``. Any operand but a name is a constant."""

    def __init__(self, name: str) -> None:
        self.rng = np.random.default_rng(zlib.crc32(name.encode()))
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self.feeds: dict[str, Array] = {}

    def normal(self, *shape: int, scale: float = 1) -> Array:
        return (self.rng.standard_normal(shape) * scale).astype(np.float32)

    def matrix(self, *shape: int) -> Array:
        return self.normal(*shape, scale=shape[-2] ** -0.5)

    def input(self, values: Any) -> str:
        name = f"input{len(self.feeds)}"
        self.feeds[name] = _array(values)
        return name

    def constant(self, values: Any) -> str:
        self.constants.append(numpy_helper.from_array(_array(values), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def __getattr__(self, op: str) -> Callable[..., Any]:
        def add(*operands: Any, results: int = 1, **attributes: Any) -> Any:
            inputs = [x if isinstance(x, str) else self.constant(x) for x in operands]
            outputs = [f"v{len(self.nodes)}_{index}" for index in range(results)]
            self.nodes.append(helper.make_node(op, inputs, outputs, **attributes))
            return outputs if results > 1 else outputs[0]

        return add

    def model(self, output: str) -> onnx.ModelProto:
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.feeds.items()
        ]
        outputs = [helper.make_tensor_value_info(output, TensorProto.FLOAT, None)]
        graph = helper.make_graph(self.nodes, "case", inputs, outputs, self.constants)
        opsets = [helper.make_opsetid("", 18), helper.make_opsetid(MICROSOFT, 1)]
        model = helper.make_model(graph, ir_version=10, opset_imports=opsets)
        return onnx.shape_inference.infer_shapes(model)


def _array(values: Any) -> Array:
    array = np.asarray(values)
    return array.astype(np.float32) if array.dtype == np.float64 else array


def built(build):
    """Return the model that a function draws, and its inputs."""
    graph = Graph(build.__name__)
    return graph.model(build(graph)), graph.feeds
