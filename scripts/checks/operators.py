#!/usr/bin/env python3
"""Convert each of onnx's operator test cases, with its inputs as weights: `operators.py`.

The result must pass the checker, load, agree with the source, and not change when converted again.
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.operator_cases import check_cast, operator_cases


def main():
    failed = False
    for dtype, as_weights in [("fp16", True), ("bf16", True), ("fp16", False)]:
        outcomes = Counter()
        for case in operator_cases():
            with tempfile.TemporaryDirectory() as folder:
                try:
                    outcomes[check_cast(case, dtype, Path(folder), as_weights)] += 1
                except Exception as error:
                    outcomes["FAILED"] += 1
                    failed = True
                    print(f"{dtype} {case.name}: {' '.join(repr(error).split())[:300]}")
        print(dtype, "weights" if as_weights else "inputs", dict(outcomes))
    return failed


if __name__ == "__main__":
    sys.exit(main())
