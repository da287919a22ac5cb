#!/usr/bin/env python3
"""Time pooling of a 268 MB matrix beside onnxruntime's operators, on one and on two threads."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from onnx import TensorProto, helper

from convert_large.pipeline.graph.runtime import import_onnxruntime
from convert_large.stages.pooling import AVERAGE, MAX, pool

SIZE, ROUNDS = 8192, 15
WINDOWS = [(2, 2), (3, 3), (8, 8), (64, 64), (32, 1), (1, 32)]
onnxruntime = import_onnxruntime()


def operator(op, window, threads, matrix):
    """onnxruntime shares out channels, so it gets the matrix as bands of whole windows."""
    node = helper.make_node(op, ["x"], ["y"], kernel_shape=window, strides=window, ceil_mode=1)
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xy")
    graph = helper.make_graph([node], op, [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return partial(session.run, None, {"x": matrix.reshape(1, 2, -1, SIZE)})


def bare_read(matrix, threads):
    """The memory's own limit: look at every byte, and do as little as can be with it."""
    with ThreadPoolExecutor(threads) as workers:
        list(workers.map(np.bitwise_or.reduce, matrix.view(np.uint64).reshape(threads, -1)))


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def medians(runs):
    rounds = [list(map(seconds, runs)) for _ in range(ROUNDS)]
    return map(statistics.median, zip(*rounds, strict=True))


def main():
    matrix = np.random.default_rng(0).standard_normal((SIZE, SIZE), np.float32)
    print("| Kind | Window | ms, 1 thread | 2 threads | Gain | onnxruntime over ours, 1 | 2 |")
    print("|---|---|--:|--:|--:|--:|--:|")
    one, two = medians([partial(bare_read, matrix, threads) for threads in (1, 2)])
    print(f"| A bare read | | {one * 1e3:.1f} | {two * 1e3:.1f} | {one / two:.2f} | | |")
    for op, kind in {"MaxPool": MAX, "AveragePool": AVERAGE}.items():
        for window in WINDOWS:
            runs = [partial(pool, matrix, window, kind, workers=threads) for threads in (1, 2)]
            runs += [operator(op, window, threads, matrix) for threads in (1, 2)]
            one, two, their_one, their_two = medians(runs)
            print(
                f"| {op} | {window[0]} by {window[1]} | {one * 1e3:.0f} | {two * 1e3:.0f} "
                f"| {one / two:.2f} | {their_one / one:.1f} | {their_two / two:.1f} |"
            )


if __name__ == "__main__":
    main()
