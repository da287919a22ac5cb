"""In a runtime's own environment: `run.py RUNTIME INPUTS MODEL...` saves each `MODEL.npy`."""

import os
import sys
from pathlib import Path

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def in_onnxruntime(model, feeds):
    import onnxruntime

    session = onnxruntime.InferenceSession(model)
    for info in (info for info in session.get_inputs() if info.name not in feeds):
        dtype = "f2" if "float16" in info.type else "f4"
        feeds = feeds | {info.name: np.zeros((1, info.shape[1], 0, info.shape[3]), dtype)}
    return session.run(None, feeds)[0]


def in_openvino(model, feeds):
    from openvino import Core

    return Core().compile_model(model, "CPU")(feeds)[0]


def in_genai(model, feeds):
    """One token at a time, so that the cache is used."""
    import onnxruntime_genai as genai

    loaded, rows = genai.Model(str(Path(model).parent)), []
    generator = genai.Generator(loaded, genai.GeneratorParams(loaded))
    for token in feeds["input_ids"][0]:
        generator.append_tokens([int(token)])
        rows.append(generator.get_output("logits").copy())
    return np.concatenate(rows, axis=1)


if __name__ == "__main__":
    runtime, inputs, *models = sys.argv[1:]
    for model in models:
        np.save(f"{model}.npy", globals()[f"in_{runtime}"](model, dict(np.load(inputs))))
