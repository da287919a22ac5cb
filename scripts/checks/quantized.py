#!/usr/bin/env python3
"""Measure quantized language models in onnxruntime: `quantized.py FOLDER --text FILE...` (Linux).

FOLDER is from export_models.py. Each model with a `text.npy`, which holds a part of Python's
reference manual, is converted in several ways, and measured on that and on each further text.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from convert_large.pipeline.execution.lazy_model import LazyModel
from convert_large.pipeline.execution.text import Framing
from convert_large.pipeline.graph.runtime import import_onnxruntime
from convert_large.stages import Loader

onnxruntime = import_onnxruntime()
PEERS = Path(__file__).parents[1] / "benchmarks/peers.py"
METHODS = [
    *("ort_int4", "ort_hqq", "ort_k_quant", "ort_gptq", "int4", "int4 --calibrate auto"),
    *("int4 --uniform-bits", "int4 --compute fp16", "int4 --target onnx"),
    *("int8", "int8 --calibrate auto"),
]
# A child's `ru_maxrss` starts from its parent's, so a small process stands in between.
MEASURE = (
    "import resource, subprocess, sys;"
    "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def log_probabilities(session, ids):
    feeds = {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "position_ids": np.arange(ids.size),
    }
    logits = session.run(None, {name: values[None] for name, values in feeds.items()})[0][0]
    logits -= logits.max(1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


def token_time(path, ids):
    session, times = onnxruntime.InferenceSession(path), []
    for _ in range(30):
        start = time.perf_counter()
        log_probabilities(session, ids[:1])
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def size_of(model):
    return sum(path.stat().st_size for path in model.parent.glob("model*.onnx*"))


def measures(path, texts, expected):
    session = onnxruntime.InferenceSession(path)
    divergences = [
        np.mean([(np.exp(t) * (t - log_probabilities(session, ids))).sum(1) for ids, t in pairs])
        for pairs in map(zip, texts, expected)
    ]
    cells = [f"{size_of(path) / 1e6:.1f}", *(f"{kl:.4f}" for kl in divergences)]
    return [*cells, f"{token_time(path, texts[0][0]):.1f}"]


def converted(method, source, out, other):
    """Return the seconds and the peak MiB. A method that begins with "other" runs that checkout."""
    words = method.removeprefix("other ").split()
    ours = ["-m", "convert_large", source, out, "--quiet", "--dtype", *words]
    command = [sys.executable, *([PEERS, method, source, out] if "ort_" in method else ours)]
    folder, start = other if method.startswith("other") else None, time.perf_counter()
    peak = subprocess.check_output([sys.executable, "-c", MEASURE, *command], cwd=folder)
    return f"{time.perf_counter() - start:.1f}", f"{int(peak) // 1024:,}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--text", type=Path, action="append", default=[], help="repeatable")
    parser.add_argument("--only", default="*", help="a pattern for the models' names")
    parser.add_argument("--method", action="append", help="a peer, or what follows --dtype")
    parser.add_argument("--other", type=Path, help="a checkout, for --method 'other int4'")
    args = parser.parse_args()
    for tokens in sorted(args.folder.absolute().glob(f"{args.only}/text.npy")):
        source, texts = tokens.with_name("model.onnx"), [np.load(tokens)]
        encode = Framing(source.parent, LazyModel(Loader(source)).graph).encode
        for path in args.text:
            ids = encode(" ".join(path.read_text("utf-8").split()))
            texts.append(np.reshape(ids[: texts[0].size], texts[0].shape))
        kinds = [f"KL, {name}" for name in ("manual", *(path.stem for path in args.text))]
        titles = [source.parent.name, "MB", *kinds, "ms a token", "Seconds", "Peak MiB"]
        print(f"\n| {' | '.join(titles)} |\n|---|{'--:|' * (len(titles) - 1)}")
        session = onnxruntime.InferenceSession(source)
        expected = [[log_probabilities(session, ids) for ids in text] for text in texts]
        del session
        print(f"| float32 | {' | '.join(measures(source, texts, expected))} | | |")
        for method in args.method or METHODS:
            with tempfile.TemporaryDirectory() as scratch:
                cost = converted(method, source, out := Path(scratch, "out"), args.other)
                cells = [method, *measures(out / "model.onnx", texts, expected), *cost]
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
