#!/usr/bin/env python3
"""Write a runnable float32 ONNX model with the tensor shapes of a Llama 3.1 network.

The weights are seeded noise with a few planted values beyond the FP16 range. The graph keeps
Llama's operators and sizes but mixes no tokens, so it measures conversion, not language.

    make_llama.py out/8b --size 8b --layers 2      # 5.9 GB; all 32 layers are 32 GB
    make_llama.py out/70b --size 70b --holes       # 282 GB of sparse files, no disk used
"""

from __future__ import annotations

import argparse
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    key_value: int
    mlp: int
    vocabulary: int


SHAPES = {
    "tiny": Shape(4, 256, 64, 704, 2048),
    "1b": Shape(16, 2048, 512, 8192, 128256),
    "8b": Shape(32, 4096, 1024, 14336, 128256),
    "70b": Shape(80, 8192, 1024, 28672, 128256),
}
NOISE_LENGTH = 4_000_037  # a prime, so repeats never line up with rows or chunks


class Weights:
    """Stores each new weight in the chosen layout and keeps its initializer."""

    def __init__(self, folder: Path, layout: str, holes: bool, outliers: bool, seed: int) -> None:
        self.folder, self.layout, self.holes, self.outliers = folder, layout, holes, outliers
        self.random = np.random.default_rng(seed)
        self.noise = self.random.standard_normal(NOISE_LENGTH, dtype=np.float32) * np.float32(0.02)
        self.initializers: list[TensorProto] = []

    def add(self, name: str, *dims: int) -> str:
        count = int(np.prod(dims))
        tensor = TensorProto(name=name, data_type=TensorProto.FLOAT, dims=dims)
        if self.layout == "inline":
            tensor.raw_data = b"".join(piece.tobytes() for piece in self._pieces(count))
        else:
            location = name if self.layout == "per-tensor" else "model.onnx.data"
            offset = self._append(self.folder / location, count)
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in {"location": location, "offset": offset, "length": count * 4}.items():
                tensor.external_data.add(key=key, value=str(value))
        self.initializers.append(tensor)
        return name

    def _append(self, path: Path, count: int) -> int:
        with path.open("ab") as file:
            offset = file.tell()
            if self.holes:
                file.truncate(offset + count * 4)
            else:
                file.writelines(piece.data for piece in self._pieces(count))
                file.flush()
                os.fsync(file.fileno())
        return offset

    def _pieces(self, count: int) -> list[np.ndarray]:
        pieces = []
        while count:
            start = int(self.random.integers(NOISE_LENGTH // 2))
            pieces.append(self.noise[start : start + count])
            count -= pieces[-1].size
        if self.outliers and len(self.initializers) % 7 == 3:
            pieces[-1] = pieces[-1].copy()
            pieces[-1][[0, -1]] = 1e5, -7e4
        return pieces


def build(shape: Shape, layers: int, weights: Weights) -> onnx.ModelProto:
    nodes: list[onnx.NodeProto] = []

    def op(kind: str, *inputs: str, **attributes: object) -> str:
        output = f"{kind.lower()}_{len(nodes)}"
        nodes.append(helper.make_node(kind, inputs, [output], f"/{output}", **attributes))
        return output

    def norm(x: str, name: str) -> str:
        variance = op("ReduceMean", op("Pow", x, "two"), axes=[-1])
        unit = op("Div", x, op("Sqrt", op("Add", variance, "epsilon")))
        return op("Mul", unit, weights.add(f"{name}.weight", shape.hidden))

    def linear(x: str, name: str, rows: int, columns: int) -> str:
        return op("MatMul", x, weights.add(f"{name}.weight", rows, columns))

    hidden = shape.hidden
    x = op("Gather", weights.add("embed_tokens.weight", shape.vocabulary, hidden), "input_ids")
    for layer in (f"layers.{index}" for index in range(layers)):
        y = norm(x, f"{layer}.input_layernorm")
        query = linear(y, f"{layer}.q_proj", hidden, hidden)
        key, value = (linear(y, f"{layer}.{kv}_proj", hidden, shape.key_value) for kv in "kv")
        heads = [op("Mul", op("Softmax", key), value)] * (hidden // shape.key_value)
        mixed = op("Add", query, op("Concat", *heads, axis=-1))
        x = op("Add", x, linear(mixed, f"{layer}.o_proj", hidden, hidden))
        y = norm(x, f"{layer}.post_attention_layernorm")
        gate = linear(y, f"{layer}.gate_proj", hidden, shape.mlp)
        up = linear(y, f"{layer}.up_proj", hidden, shape.mlp)
        gated = op("Mul", op("Mul", gate, op("Sigmoid", gate)), up)
        x = op("Add", x, linear(gated, f"{layer}.down_proj", shape.mlp, hidden))
    linear(norm(x, "norm"), "lm_head", hidden, shape.vocabulary)
    nodes[-1].output[0] = "logits"

    scalars = [
        numpy_helper.from_array(np.array(v, "f4"), k) for k, v in [("two", 2), ("epsilon", 1e-5)]
    ]
    graph = helper.make_graph(
        nodes,
        "llama_shaped",
        [helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch", "tokens"])],
        [
            helper.make_tensor_value_info(
                "logits", TensorProto.FLOAT, ["batch", "tokens", shape.vocabulary]
            )
        ],
        scalars + weights.initializers,
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="a new folder for model.onnx and its data")
    parser.add_argument("--size", choices=SHAPES, default="tiny")
    parser.add_argument("--layers", type=int, help="fewer layers than the real network has")
    parser.add_argument(
        "--layout", choices=["one-file", "per-tensor", "inline"], default="one-file"
    )
    parser.add_argument("--holes", action="store_true", help="all-zero weights in sparse files")
    parser.add_argument(
        "--no-outliers", action="store_true", help="keep every value in the FP16 range"
    )
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    args.folder.mkdir(parents=True)
    shape = SHAPES[args.size]
    weights = Weights(args.folder, args.layout, args.holes, not args.no_outliers, args.seed)
    model = build(shape, args.layers or shape.layers, weights)
    (args.folder / "model.onnx").write_bytes(model.SerializeToString())


if __name__ == "__main__":
    main()
