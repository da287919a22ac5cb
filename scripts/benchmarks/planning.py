#!/usr/bin/env python3
"""Time the planning of FP16 for the 70B graph, with cached and with uncached target look-ups."""

import asyncio
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from convert_large.pipeline import Pipeline
from convert_large.pipeline.graph.targets import load_target
from convert_large.stages import Cast, Loader, Split, Writer

ROUNDS = 7


def plan(folder, target_name, cached):
    target = load_target(target_name)
    if not cached:
        target.supports = target.look_up
    stages = Loader(folder / "model.onnx"), Cast(target=target), Split(), Writer(folder / "out")
    return asyncio.run(Pipeline(*stages).dry_run()).effort.seconds


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder, make = Path(scratch, "70b"), Path(__file__).parents[1] / "models/make_llama.py"
        subprocess.run([sys.executable, make, folder, "--size", "70b", "--holes"], check=True)
        print("| Target | Cached, seconds | Uncached | Ratio |\n|---|--:|--:|--:|")
        for name in ("onnx", "onnxruntime"):
            runs = [[plan(folder, name, cached) for cached in (True, False)] for _ in range(ROUNDS)]
            cached, uncached = map(statistics.median, zip(*runs, strict=True))
            print(f"| {name} | {cached:.2f} | {uncached:.2f} | {uncached / cached:.1f} |")


if __name__ == "__main__":
    main()
