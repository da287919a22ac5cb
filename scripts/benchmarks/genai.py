#!/usr/bin/env python3
"""Time decoding in onnxruntime-genai, at the model's own `max_length`: `genai.py FOLDER`.

FOLDER is from `python -m onnxruntime_genai.models.builder -p fp32 -e cpu -m MODEL -o FOLDER`.
"""

import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from convert_large import convert_sync

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime_genai as genai

ROUNDS, TOKENS = 5, 40
JOBS = {
    "fp16": {"dtype": "fp16"},
    "fp16 --keep 'past*'": {"dtype": "fp16", "keep": "past*"},
    "int8": {"dtype": "int8"},
    "int4": {"dtype": "int4"},
    "int4 --no-round-activations": {"dtype": "int4", "round_activations": False},
}


def decode(model):
    """Return the tokens a second, and the text."""
    tokenizer, generator = (
        genai.Tokenizer(model),
        genai.Generator(model, genai.GeneratorParams(model)),
    )
    generator.append_tokens(tokenizer.encode("Once upon a time, in a town by the sea,"))
    generator.generate_next_token()
    began = time.perf_counter()
    for _ in range(TOKENS):
        generator.generate_next_token()
    return TOKENS / (time.perf_counter() - began), tokenizer.decode(generator.get_sequence(0))


def main(source, *others):
    with tempfile.TemporaryDirectory() as scratch:
        folders = {"float32": Path(source), **{other: Path(other) for other in others}}
        for number, (label, options) in enumerate(JOBS.items()):
            folders[label] = out = Path(scratch, str(number))
            shutil.copytree(source, out, ignore=shutil.ignore_patterns("model.onnx*"))
            convert_sync(Path(source, "model.onnx"), out, **options)
        models = {label: genai.Model(str(folder)) for label, folder in folders.items()}
        rounds = [{label: decode(model) for label, model in models.items()} for _ in range(ROUNDS)]
        speeds = {label: statistics.median(r[label][0] for r in rounds) for label in models}
        print("| Model | Tokens a second | Ratio | Same text |\n|---|--:|--:|---|")
        for label, speed in speeds.items():
            same = "yes" if rounds[0][label][1] == rounds[0]["float32"][1] else "no"
            print(f"| {label} | {speed:.0f} | {speed / speeds['float32']:.2f} | {same} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
