"""What a conversion must give, worked out with onnx and numpy alone."""

import math

import numpy as np
import onnx
import onnxruntime
from onnx import AttributeProto, TensorProto, numpy_helper

DATA_FIELDS = ["raw_data", "float_data", "double_data", "int32_data", "int64_data", "uint64_data"]


def messages(message):
    """Yield every message below this one, by reflection, so that no place can be forgotten."""
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for child in value if hasattr(value, "extend") else [value]:
                yield from messages(child)


def tensors(model):
    return [message for message in messages(model) if isinstance(message, TensorProto)]


def reference_of(tensor):
    return {entry.key: entry.value for entry in tensor.external_data}


def raw_bytes(tensor, folder):
    if tensor.data_location != TensorProto.EXTERNAL:
        return tensor.raw_data or numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    length = len(numpy_helper.from_array(np.zeros(math.prod(tensor.dims), dtype)).raw_data)
    entries = reference_of(tensor)
    with (folder / entries["location"]).open("rb") as file:
        file.seek(int(entries.get("offset", 0)))
        return file.read(length)


def clipped(values):
    result = np.array(values, np.float32)
    with np.errstate(invalid="ignore"):
        result[np.isfinite(result) & (result > 65504)] = 65504
        result[np.isfinite(result) & (result < -65504)] = -65504
    return result


def normalised(path, clip=False, spare=()):
    """Return a model with every tensor inline as raw_data and, if asked, clipped."""
    model = onnx.ModelProto.FromString(path.read_bytes())
    for tensor in tensors(model):
        if tensor.data_type == TensorProto.STRING:
            continue
        raw = raw_bytes(tensor, path.parent)
        if clip and tensor.data_type == TensorProto.FLOAT and tensor.name not in spare:
            raw = clipped(np.frombuffer(raw, np.float32)).tobytes()
        for field in (*DATA_FIELDS, "external_data", "data_location"):
            tensor.ClearField(field)
        tensor.raw_data = raw
    for attribute in messages(model) if clip else ():
        if isinstance(attribute, AttributeProto) and attribute.name.startswith("value_float"):
            attribute.floats[:] = clipped(attribute.floats).tolist()
            if attribute.HasField("f"):
                attribute.f = float(clipped(attribute.f))
    return model


def assert_converted(source, converted, clip=True, spare=()):
    """The graph, unknown fields included, is the same and every value is as expected."""
    expected = normalised(source, clip, spare).SerializeToString()
    matches = normalised(converted).SerializeToString() == expected
    assert matches, f"{converted} differs from the reference"


def session(model, optimise=True):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    model = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def passes_checker(model):
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True


def assert_statistics(source, inspection):
    """Every tensor's figures equal numpy's. Names repeat, so tensors are paired by value."""
    model, expected = normalised(source), []
    arrays = [numpy_helper.to_array(tensor) for tensor in tensors(model)]
    for attribute in messages(model):
        if isinstance(attribute, AttributeProto) and attribute.name.startswith("value_float"):
            arrays.append(np.float32(attribute.floats or [attribute.f]))
    for array in (a for a in arrays if a.size and a.dtype.kind not in "OUc"):
        with np.errstate(all="ignore"):
            values = array.astype(np.float64).ravel()
            finite = values[np.isfinite(values)]
            floats = finite if "float" in array.dtype.name else finite[:0]
            zero = np.count_nonzero((floats != 0) & (floats.astype(np.float16) == 0))
        counts = [np.isnan(values).sum(), np.isinf(values).sum(), (abs(floats) > 65504).sum(), zero]
        if finite.size:
            peak = abs(finite).max() or 1
            moments = [
                (finite / peak).mean() * peak,
                np.sqrt(np.square(finite / peak).mean()) * peak,
            ]
            expected.append([finite.size, *counts, finite.min(), finite.max(), *moments])
        else:
            expected.append([0, *counts, 0, 0, 0, 0])
    names = [
        "finite",
        "nan",
        "infinite",
        "beyond_fp16",
        "zero_in_fp16",
        "min",
        "max",
        "mean",
        "rms",
    ]
    actual = [[getattr(t.figures, n) or 0 for n in names] for t in inspection.tensors if t.figures]
    for ours, theirs in zip(sorted(actual), sorted(expected), strict=True):
        assert ours[:7] == theirs[:7]
        np.testing.assert_allclose(ours[7:], theirs[7:], rtol=0, atol=1e-6 * theirs[8])
