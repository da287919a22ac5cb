"""Run a model as its users do, in a default onnxruntime session with all its fusions."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnx import ModelProto

from convert_large.pipeline.errors import ModelError
from convert_large.pipeline.graph.runtime import import_onnxruntime
from convert_large.pipeline.numbers.dtypes import Array


def run_whole(model: Path | ModelProto, feeds: Mapping[str, Array]) -> dict[str, Any]:
    runtime = import_onnxruntime()
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    source = model.SerializeToString() if isinstance(model, ModelProto) else str(model)
    try:
        session = runtime.InferenceSession(source, options, ["CPUExecutionProvider"])
        results = session.run(None, dict(feeds))
    except Exception as error:  # onnxruntime's errors share no other base.
        raise ModelError(str(error).strip()) from error
    return {output.name: r for output, r in zip(session.get_outputs(), results, strict=True)}
