#!/usr/bin/env python3
"""Check that another installation writes the same bytes: `same_bytes.py PYTHON [MODEL...]`.

PYTHON may have older dependencies, or another version of convert-large. Without models, the tests'
awkward ones are converted. An element type that the other's onnx does not know must be refused.
"""

import hashlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

JOBS = [
    {},
    {"clip": "all", "size_threshold": 0, "max_shard_size": "50MB"},
    {"dtype": "fp16"},
    {"dtype": "bf16", "convert_io": True},
    {"dtype": "int4", "compute": "fp16"},
    {"dtype": "int8", "target": "onnx", "drop_qdq": True},
]


def digests(*models):
    from convert_large import ConversionError, convert_sync, inspect_sync

    def digest(model, options):
        if options is None:
            return [
                (t.name, t.concern, t.figures and t.figures.max)
                for t in inspect_sync(model).tensors
            ]
        with tempfile.TemporaryDirectory() as out:
            files = convert_sync(model, out, **options).files
            return [hashlib.sha1(file.path.read_bytes()).hexdigest() for file in files]

    results = {}
    for model in models:
        for options in [*JOBS, None]:
            try:
                results[f"{model} {options}"] = digest(model, options)
            except ConversionError as error:
                results[f"{model} {options}"] = str(error)
    print(json.dumps(results))


def main(python, *models):
    with tempfile.TemporaryDirectory() as folder:
        if not models:
            sys.path.insert(0, str(Path(__file__).parents[2]))
            from tests.cases import VALID, write_case

            models = [write_case(Path(folder), name) for name in VALID]
        ours, theirs = (
            json.loads(subprocess.check_output([program, __file__, "--digests", *models]))
            for program in (sys.executable, python)
        )
    too_new = {job for job, result in theirs.items() if "a newer onnx may know it" in str(result)}
    different = [job for job in ours if ours[job] != theirs[job] and job not in too_new]
    for job in different:
        print(f"{job}:\n  {str(ours[job])[:200]}\n  {str(theirs[job])[:200]}")
    print(f"{len(ours)} jobs: {len(different)} differ, {len(too_new)} have types too new for it")
    return bool(different)


if __name__ == "__main__":
    sys.exit(digests(*sys.argv[2:]) if sys.argv[1] == "--digests" else main(*sys.argv[1:]))
