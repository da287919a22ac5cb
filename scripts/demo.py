#!/usr/bin/env python3
"""Make a small Llama-shaped model in `demo/`, convert it and verify the result."""

import subprocess
import sys
from pathlib import Path

if not Path("demo/llama/model.onnx").exists():
    make = Path(__file__).parent / "models/make_llama.py"
    subprocess.run([sys.executable, make, "demo/llama"], check=True)
for words in ("demo/llama/model.onnx demo/out --max-shard-size 5MB --overwrite", "verify demo/out"):
    print(f"$ convert-large {words}", flush=True)
    subprocess.run([sys.executable, "-m", "convert_large", *words.split()], check=True)
