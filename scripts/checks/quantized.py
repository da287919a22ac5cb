#!/usr/bin/env python3
"""Measure quantized language models in onnxruntime: `quantized.py FOLDER` (Linux).

FOLDER is from export_models.py. Each model with a `text.npy` is converted in several ways.
"""

import argparse
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from convert_large.pipeline.graph.runtime import import_onnxruntime

onnxruntime = import_onnxruntime()
PEER = "onnxruntime's int4"
METHODS = [PEER, "int4", "int4 --uniform-bits", "int4 --compute fp16", "int4 --target onnx", "int8"]


def log_probabilities(session, ids):
    feeds = {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "position_ids": np.arange(ids.size),
    }
    logits = session.run(None, {name: values[None] for name, values in feeds.items()})[0][0]
    logits -= logits.max(1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


def cost(path, ids):
    """In a new process: the MiB that a session holds, and its milliseconds for one token."""
    before = psutil.Process().memory_info().rss
    session, times = onnxruntime.InferenceSession(path), []
    for _ in range(30):
        start = time.perf_counter()
        log_probabilities(session, ids[:1])
        times.append(time.perf_counter() - start)
    return (psutil.Process().memory_info().rss - before) / 2**20, statistics.median(times) * 1e3


def row(label, path, source, text, expected):
    session, divergence, loss = onnxruntime.InferenceSession(path), [], []
    for ids, truth in zip(text, expected, strict=True):
        actual = log_probabilities(session, ids)
        divergence.append((np.exp(truth) * (truth - actual)).sum(1).mean())
        loss.append(-actual[np.arange(ids.size - 1), ids[1:]].mean())
    del session
    with multiprocessing.get_context("spawn").Pool(1) as process:
        memory, milliseconds = process.apply(cost, (path, text[0]))
    sizes = [sum(p.stat().st_size for p in m.parent.glob("model*.onnx*")) for m in (path, source)]
    print(
        f"| {label} | {sizes[0] / sizes[1]:.1%} | {np.mean(divergence):.4f} "
        f"| {np.exp(np.mean(loss)):.2f} | {memory:.0f} | {milliseconds:.1f} |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="*", help="a pattern for the models' names")
    parser.add_argument("--method", action="append", help="what follows --dtype; repeatable")
    args = parser.parse_args()
    for tokens in sorted(args.folder.glob(f"{args.only}/text.npy")):
        source, text = tokens.with_name("model.onnx"), np.load(tokens)
        print(f"\n| {source.parent.name} | Size | KL | Perplexity | Session MiB | ms a token |")
        print("|---|--:|--:|--:|--:|--:|")
        session = onnxruntime.InferenceSession(source)
        expected = [log_probabilities(session, ids) for ids in text]
        del session
        row("float32", source, source, text, expected)
        for method in args.method or METHODS:
            with tempfile.TemporaryDirectory() as scratch:
                out = Path(scratch, "out")
                ours = ["-m", "convert_large", source, out, "--quiet", "--dtype", *method.split()]
                theirs = [
                    Path(__file__).parents[1] / "benchmarks/peers.py",
                    "ort_int4",
                    source,
                    out,
                ]
                subprocess.run([sys.executable, *(theirs if method == PEER else ours)], check=True)
                row(method, out / "model.onnx", source, text, expected)


if __name__ == "__main__":
    main()
