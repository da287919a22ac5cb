"""onnx's own operator test cases, with their inputs turned into weights."""

import warnings
from functools import cache

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

from tests.reference import session

NEWEST_OPSET = 28  # That onnxruntime loads.


@cache
def operator_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return collect_testcases(None)


def with_weights(case):
    """Return the case's model with no inputs left, or None if it takes more than tensors."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    for info, value in zip(case.model.graph.input, case.data_sets[0][0], strict=True):
        if isinstance(value, np.ndarray | np.generic) and info.type.HasField("tensor_type"):
            value = numpy_helper.from_array(np.asarray(value))
        if not isinstance(value, onnx.TensorProto):
            return None
        model.graph.initializer.append(value)
        model.graph.initializer[-1].name = info.name
    if model.ir_version >= 4:
        model.graph.ClearField("input")
    for opset in model.opset_import:
        if not opset.domain:
            opset.version = min(opset.version, NEWEST_OPSET)
    return model


def outputs_if_runnable(model):
    try:
        return session(model).run(None, {})
    except Exception:  # onnxruntime's errors share no other base.
        return None
