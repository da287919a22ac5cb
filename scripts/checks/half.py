#!/usr/bin/env python3
"""Run real models' half-precision forms strictly: `half.py FOLDER [--peers] [FLAG...]`.

FOLDER is from export_models.py. Further flags go to convert-large, in place of `--dtype fp16`.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from convert_large import ConversionError, compare_sync
from convert_large.pipeline.graph.runtime import import_onnxruntime

onnxruntime = import_onnxruntime()
PEERS = {"onnxruntime": "ort_float16", "onnxconverter-common": "common_float16"}


def size(folder):
    return sum(path.stat().st_size for path in folder.glob("model*") if path.suffix != ".json")


def verdict(command, source, out, inputs):
    if subprocess.run([sys.executable, *command], capture_output=True).returncode:
        return "does not convert"
    try:
        if "bf16" not in command:  # The CPU provider has no BF16 MatMul.
            onnxruntime.InferenceSession(out / "model.onnx")
    except Exception:  # onnxruntime's errors share no other base.
        return "does not load"
    try:
        result = compare_sync(source, out / "model.onnx", inputs)
    except ConversionError:
        return "does not run"
    first = result.outputs[0]
    cells = [f"cosine {min(output.cosine for output in result.outputs):.6f}"]
    if any(output.non_finite for output in result.outputs):
        cells = ["NaN or infinity"]
    elif first.top1 is not None:
        cells += [f"top-1 {first.top1:.1%}", f"KL {first.kl_divergence:.1e}"]
    cells += ["overflows"] * bool(result.first_overflow)
    return ", ".join([*cells, f"size {size(out) / size(source.parent):.1%}"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--peers", action="store_true")
    parser.add_argument("--only", default="*", help="a pattern for the models' names")
    args, flags = parser.parse_known_args()
    onnxruntime.set_default_logger_severity(4)
    peers = PEERS if args.peers else {}
    print(f"| Model | {' | '.join(['convert-large', *peers])} |\n|{'---|' * (2 + len(peers))}")
    for inputs in sorted(args.folder.glob(f"{args.only}/*.npz")):
        source, cells = inputs.with_name("model.onnx"), []
        for peer in (None, *peers.values()):
            with tempfile.TemporaryDirectory() as scratch:
                out = Path(scratch, "out")
                ours = ["-m", "convert_large", source, out, *(flags or ["--dtype", "fp16"])]
                theirs = [Path(__file__).parents[1] / "benchmarks/peers.py", peer, source, out]
                cells.append(verdict(theirs if peer else ours, source, out, inputs))
        label = source.parent.name + ("" if inputs.stem == "inputs" else f", {inputs.stem}")
        print(f"| {label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
