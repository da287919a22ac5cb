#!/usr/bin/env python3
"""Time an RFDN-shaped int8 network in onnxruntime, before and after `--drop-qdq`.

It has RFDN's layout (4 distillation blocks of 48 channels, then a 4x DepthToSpace) without its
attention branch, and random weights. onnxruntime's own tool quantizes it.
"""

import itertools
import logging
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from convert_large import convert_sync
from convert_large.pipeline.graph.runtime import import_onnxruntime

onnxruntime = import_onnxruntime()
WIDTH, SIDE, ROUNDS = 48, 128, 15
random = np.random.default_rng(0)


def network():
    nodes, weights, numbers = [], [], itertools.count()

    def op(kind, *inputs, **attributes):
        nodes.append(helper.make_node(kind, inputs, [f"v{next(numbers)}"], **attributes))
        return nodes[-1].output[0]

    def conv(x, inputs, outputs, size):
        kernel = random.standard_normal((outputs, inputs, size, size)) / (size * inputs**0.5)
        weights.append(numpy_helper.from_array(kernel.astype("f4"), f"w{next(numbers)}"))
        return op("Conv", x, weights[-1].name, pads=[size // 2] * 4)

    x = first = conv("x", 3, WIDTH, 3)
    blocks = []
    for _ in range(4):
        distilled = []
        for _ in range(3):
            distilled.append(op("LeakyRelu", conv(x, WIDTH, WIDTH // 2, 1)))
            x = op("LeakyRelu", op("Add", conv(x, WIDTH, WIDTH, 3), x))
        distilled.append(op("LeakyRelu", conv(x, WIDTH, WIDTH // 2, 3)))
        blocks.append(x := conv(op("Concat", *distilled, axis=1), 2 * WIDTH, WIDTH, 1))
    x = op("LeakyRelu", conv(op("Concat", *blocks, axis=1), 4 * WIDTH, WIDTH, 1))
    x = conv(op("Add", conv(x, WIDTH, WIDTH, 3), first), WIDTH, 3 * 16, 3)
    y = op("DepthToSpace", x, blocksize=4, mode="CRD")
    ends = [("x", [1, 3, SIDE, SIDE]), (y, [1, 3, 4 * SIDE, 4 * SIDE])]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in ends)
    graph = helper.make_graph(nodes, "rfdn", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def quantized(path, feeds):
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        remaining = iter([feeds])

        def get_next(self):
            return next(self.remaining, None)

    logging.disable()
    onnx.save(network(), path)
    quantization.quantize_static(
        path,
        path,
        Reader(),
        activation_type=quantization.QuantType.QUInt8,
        op_types_to_quantize=["Conv", "Add", "Concat", "LeakyRelu", "DepthToSpace"],
    )
    return path


def rate(session, feeds):
    start = time.perf_counter()
    session.run(None, feeds)
    return 1 / (time.perf_counter() - start)


def main():
    feeds = {"x": random.random((1, 3, SIDE, SIDE), np.float32)}
    with tempfile.TemporaryDirectory() as scratch:
        source = quantized(Path(scratch, "rfdn.onnx"), feeds)
        report = convert_sync(source, Path(scratch, "out"), drop_qdq=True)
        print(
            *report.notices,
            "\n\n| Optimiser | Before, a second | After | Gain |\n|---|--:|--:|--:|",
        )
        for label, level in {"off": "ORT_DISABLE_ALL", "on": "ORT_ENABLE_ALL"}.items():
            options = onnxruntime.SessionOptions()
            options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
            sessions = [onnxruntime.InferenceSession(m, options) for m in (source, report.model)]
            np.testing.assert_array_equal(*(session.run(None, feeds)[0] for session in sessions))
            rounds = [[rate(session, feeds) for session in sessions] for _ in range(ROUNDS)]
            before, after = map(statistics.median, zip(*rounds, strict=True))
            print(f"| {label} | {before:.1f} | {after:.1f} | {after / before - 1:+.1%} |")


if __name__ == "__main__":
    main()
