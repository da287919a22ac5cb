#!/usr/bin/env python3
"""Check clip, split and inspect on real models: `real_models.py MODEL.onnx...`.

Each output must equal the tests' numpy reference bit for bit, pass onnx's checker, and run in
onnxruntime. With an `inputs.npz` beside the model, its results are compared with the source's.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

from convert_large import convert_sync, inspect_sync

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests import reference


def check(source):
    with tempfile.TemporaryDirectory() as out:
        report = convert_sync(source, out, max_shard_size="200MB")
        reference.assert_converted(source, report.model)  # So no mask may have been left.
        onnx.checker.check_model(report.model, full_check=True)
        converted = reference.session(report.model)
        print(f"{source}: equals the reference, in {len(report.files) - 1} shards")
        reference.assert_statistics(source, inspect_sync(source))
        print("  its statistics equal numpy's")
        for finding in report.changed + report.left_alone:
            print(f"  {finding}")
        if (inputs := source.with_name("inputs.npz")).exists():
            feeds = dict(np.load(inputs))
            before, after = reference.session(source).run(None, feeds), converted.run(None, feeds)
            print(f"  largest change in the output: {np.abs(before[0] - after[0]).max():.3g}")


if __name__ == "__main__":
    for path in sys.argv[1:]:
        check(Path(path))
