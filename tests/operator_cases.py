"""onnx's own operator test cases, with their inputs turned into weights."""

import re
import warnings
from functools import cache

import ml_dtypes
import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

from convert_large import SettingsError, convert_sync
from tests.half import TOLERANCE, assert_close, assert_tidy, run_strictly
from tests.reference import passes_checker, session

FLOAT = onnx.TensorProto.FLOAT
RANDOM = ("training_dropout", "bernoulli")
# What onnxruntime says of the sound models that it cannot run. All else is a failure.
CANNOT_RUN = (
    "NOT_IMPLEMENTED|No corresponding Numpy type|is not a registered function|not supported"
    "|Unsupported pooling|not defined for empty set|configure locales|'Range' op should be scalars"
    "|inconsistent total_sequence_length"
    r"|bfloat16\).* in node \(\) is invalid"  # In its own expansion of a function.
)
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


def outputs_if_runnable(model, feeds=None, optimise=True):
    try:
        return session(model, optimise).run(None, feeds or {})
    except Exception as error:  # onnxruntime's errors share no other base.
        # Some cases are no longer sound at the newest opset that it loads.
        if not re.search(CANNOT_RUN, str(error)) and passes_checker(model):
            raise
        return None


def is_applicable(model):
    """Whether a model is sound, and of an opset that half precision and `compare` both take."""
    opset = next((o.version for o in model.opset_import if not o.domain), NEWEST_OPSET)
    is_old_scan = opset < 9 and model.graph.node[0].op_type == "Scan"
    return opset >= 7 and not is_old_scan and passes_checker(model)


def check_cast(case, dtype, folder, as_weights=True):
    """Convert a case and return how it was checked, or raise if the result is wrong.

    Unless they become weights, the case's float32 inputs stay inputs, and are converted as well.
    """
    model = with_weights(case)
    floats = [t for t in model.graph.initializer if t.data_type == FLOAT] if model else []
    half = np.dtype(np.float16 if dtype == "fp16" else ml_dtypes.bfloat16)
    feeds = {}
    for tensor in [] if as_weights else floats:
        with np.errstate(over="ignore"):
            feeds[tensor.name] = numpy_helper.to_array(tensor).astype(half)
        tensor.CopyFrom(numpy_helper.from_array(feeds[tensor.name].astype("f4"), tensor.name))
    expected = outputs_if_runnable(model) if floats else None
    if expected is None or not is_applicable(model):
        return "not applicable"
    for name in feeds:
        model.graph.initializer.remove(next(t for t in model.graph.initializer if t.name == name))
        if model.ir_version >= 4:
            model.graph.input.extend(info for info in case.model.graph.input if info.name == name)

    options = {"dtype": dtype, "convert_io": list(feeds)}
    try:
        report = convert_sync(model, folder / "once", **options)
    except SettingsError as error:
        if dtype == "fp16" or "at opset" not in str(error):
            raise
        return "refused, as its opset lacks BF16"
    assert_tidy(converted := onnx.load(report.model), model)
    again = convert_sync(report.model, folder / "twice", **options)
    assert again.model.read_bytes() == report.model.read_bytes(), "converting twice changed it"

    outcome = "nothing to convert" if any("left to" in n for n in report.notices) else "converted"
    # With live inputs, onnxruntime's optimiser trips over a cast Dropout ratio and empty tensors.
    actual = outputs_if_runnable(converted, feeds, optimise=as_weights)
    if actual is None:
        assert dtype == "bf16", session(converted).run(None, feeds)
        outcome += ", run by the reference evaluator"
        with np.errstate(all="ignore"):
            actual = ReferenceEvaluator(converted).run(None, feeds)
    if not any(word in case.name for word in RANDOM):
        for outputs in (actual, run_strictly(report.model, **feeds)):
            if model.graph.node[0].op_type == "Attention":  # Its cache takes the type.
                outputs = [output.astype("f4") for output in outputs]
            assert_close(outputs, expected, TOLERANCE[dtype])
    return outcome
