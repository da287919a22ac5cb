#!/usr/bin/env python3
"""Calibrate a few layers of the largest shapes: `calibration.py SCRATCH_FOLDER TOKENIZER` (Linux).

It needs 30 GB of disk. The tokenizer sets how many tokens `auto`'s text has.
"""

import json
import shutil
import sys
import tempfile
import time
from pathlib import Path

from scale import llama, run

CASES = {"8b": (2, 32), "70b": (1, 80)}  # The layers that are run, and those of the whole model.


def convert(source, tokenizer):
    """Print what was stated, and the operations and seconds of the layers alone."""
    import numpy as np

    from convert_large import convert_sync
    from convert_large.jobs.calibrate import Calibrator
    from convert_large.stages import Loader, Quantize

    times = {}

    def watch(event):
        name = getattr(event, "tensor", "")
        times.setdefault(name.partition(".")[0], time.perf_counter())

    options = {"dtype": "int4", "calibrate": "auto", "tokenizer": tokenizer}
    convert_sync(source, Path(source).with_name("out"), listeners=[watch], **options)
    budget = Calibrator(Loader(source), "auto", tokenizer, Quantize(), None).budget
    costs = [
        c for leg, c in budget.costs.items() if any("layers" in s.weight[1] for s in leg.sites)
    ]
    matrix, bare = np.ones((4096, 4096), np.float32), []
    for _ in range(5):
        start = time.perf_counter()
        matrix @ matrix
        bare.append(2 * 4096**3 / (time.perf_counter() - start))
    seconds, products = times["lm_head"] - times["layers"], sum(cost.products for cost in costs)
    print(json.dumps([budget.describe(), budget.memory, seconds, products, np.median(bare)]))


def main(scratch, tokenizer):
    print("| Shape | Seconds | A layer | Peak MiB | Stated MiB | GFLOP/s | Bare | Whole, hours |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for size, (layers, all_layers) in CASES.items():
        folder = Path(tempfile.mkdtemp(dir=scratch))
        source = llama(folder / size, "--size", size, "--layers", layers, "--no-outliers")
        total, peak, output = run(sys.executable, __file__, "convert", source, tokenizer)
        shutil.rmtree(folder)
        stated, memory, seconds, products, bare = json.loads(output)
        whole = total + seconds / layers * (all_layers - layers)
        cells = [
            total,
            seconds / layers,
            peak,
            memory / 2**20,
            products / seconds / 1e9,
            bare / 1e9,
        ]
        row = " | ".join(f"{cell:,.0f}" for cell in cells)
        print(
            f"| {size}, {layers} of {all_layers} layers | {row} | {whole / 3600:.1f} |", flush=True
        )
        print(stated, file=sys.stderr)


if __name__ == "__main__":
    convert(*sys.argv[2:]) if sys.argv[1] == "convert" else main(*sys.argv[1:])
