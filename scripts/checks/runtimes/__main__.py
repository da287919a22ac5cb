"""Load converted models where people deploy them: `python scripts/checks/runtimes`.

Needs uv, npm and Chromium, and downloads all-MiniLM-L6-v2. Each result must be near the source's.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import huggingface_hub
import numpy as np
from browser import browser
from run import in_onnxruntime

from convert_large import convert_batch_sync, convert_sync

HERE = Path(__file__).parent
# By transformers.js's name: the options, and the largest relative error.
TYPES = {
    "fp32": ({}, 0.02),  # OpenVINO computes in BF16 where the processor can.
    "fp16": ({"dtype": "fp16"}, 0.02),
    "int8": ({"dtype": "int8"}, 0.1),
    "q4": ({"dtype": "int4"}, 0.3),
    "q4f16": ({"dtype": "int4", "compute": "fp16"}, 0.3),
}
STANDARD = {f"{n}-onnx": (TYPES[n][0] | {"target": "onnx"}, TYPES[n][1]) for n in ("int8", "q4")}
EVERYTHING, BOTH = TYPES | STANDARD, ("minilm", "decoder")
RUNTIMES = {
    "onnxruntime==1.20.*": ("onnxruntime", BOTH, ["fp32", "fp16", *STANDARD]),
    "onnxruntime==1.22.*": ("onnxruntime", BOTH, EVERYTHING),
    "onnxruntime": ("onnxruntime", BOTH, EVERYTHING),
    "openvino": ("openvino", ["minilm"], EVERYTHING),
    "onnxruntime-genai": ("genai", ["decoder"], TYPES),
}


def make_sources(root):
    """Return each model's file and inputs."""
    files = ["config.json", "tokenizer*.json", "onnx/model.onnx"]
    minilm = huggingface_hub.snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=files)
    subprocess.run(
        [sys.executable, HERE / "../../models/make_decoder.py", root / "decoder"], check=True
    )
    ids = np.array([[101, 1996, 7440, 2001, 4251, 2008, 2851, 1012, 102]])
    feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1}
    return {
        "minilm": (Path(minilm, "onnx/model.onnx"), feeds | {"token_type_ids": ids * 0}),
        "decoder": (root / "decoder/model.onnx", feeds | {"input_ids": ids % 1000}),
    }


def environment(root, package):
    folder, uv = Path(tempfile.mkdtemp(dir=root)), ["uv", "--quiet"]
    subprocess.run([*uv, "venv", "--python", sys.executable, folder], check=True)
    # OpenVINO's other dependency is its telemetry.
    packages = [package, "--no-deps", "numpy"] if package == "openvino" else [package]
    subprocess.run([*uv, "pip", "install", "--python", folder, *packages], check=True)
    return folder / "bin/python"


def results(root, sources):
    """Yield the runtime, the model, the type and the output."""
    for name, (source, feeds) in sources.items():
        np.savez(root / f"{name}.npz", **feeds)
        for kind, (options, _) in EVERYTHING.items():
            if name == "decoder":  # With its genai config.
                assert convert_batch_sync(source.parent, root / f"{name}-{kind}", **options).ok
            else:
                convert_sync(source, root / f"{name}-{kind}", **options)
        for options, _ in TYPES.values():
            convert_sync(source, root / "web" / name, naming="transformers-js", **options)
    for package, (runtime, names, kinds) in RUNTIMES.items():
        python = environment(root, package)
        for name in names:
            models = {kind: root / f"{name}-{kind}/model.onnx" for kind in kinds}
            command = [python, HERE / "run.py", runtime, root / f"{name}.npz", *models.values()]
            subprocess.run(command, check=True)
            yield from ((package, name, k, np.load(f"{m}.npy")) for k, m in models.items())
    with browser(root / "web") as (run, has_fp16):
        for device in ("wasm", "webgpu"):
            kinds = [kind for kind in TYPES if device == "wasm" or has_fp16 or "16" not in kind]
            for name, kind in ((name, kind) for name in sources for kind in kinds):
                yield (
                    f"transformers.js, {device}",
                    name,
                    kind,
                    run(name, kind, device, sources[name][1]),
                )


def main():
    if missing := [program for program in ("uv", "npm") if not shutil.which(program)]:
        sys.exit(f"This needs {missing[0]}.")
    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        sources = make_sources(Path(scratch))
        expected = {name: in_onnxruntime(*source) for name, source in sources.items()}
        for runtime, name, kind, actual in results(Path(scratch), sources):
            error = np.linalg.norm(actual - expected[name]) / np.linalg.norm(expected[name])
            failed |= (is_wrong := not error <= EVERYTHING[kind][1])
            print(
                f"{runtime}: {name} {kind}, off by {error:.4f}" + " FAILED" * is_wrong, flush=True
            )
    return failed


if __name__ == "__main__":
    sys.exit(main())
