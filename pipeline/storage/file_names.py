"""The names of an output's files."""

import re

NAMINGS = ("qefficient", "transformers-js")
MANIFEST_SUFFIX = ".manifest.json"


def model_name(stem: str) -> str:
    return f"{stem}.onnx"


def manifest_name(stem: str) -> str:
    return stem + MANIFEST_SUFFIX


def staging_name(stem: str) -> str:
    return f".{stem}.partial"


def calibration_name(stem: str) -> str:
    return f".{stem}.calibration"


def shard_name(stem: str, index: int, naming: str) -> str:
    if naming == "transformers-js":
        return f"{stem}.onnx_data" + (f"_{index}" if index else "")
    return f"{stem}_{index}.onnx.data"


def is_shard_name(stem: str, name: str) -> bool:
    pattern = re.escape(stem) + r"(_\d+\.onnx\.data|\.onnx_data(_\d+)?)"
    return re.fullmatch(pattern, name) is not None
