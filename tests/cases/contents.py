"""Valid models: what the tensors hold."""

from typing import Any

import ml_dtypes
import numpy as np
from onnx import TensorProto
from onnx.helper import make_node as node
from onnx.numpy_helper import from_array

from tests.cases.building import (
    FLOAT32_MIN,
    OTHER_TYPES,
    OUTLIER,
    RUNNABLE_TYPES,
    WIDTH,
    Case,
    constant,
    expose,
    float32,
    info,
    int64,
    linear,
    model,
    samples,
    typed,
    valid,
)


@valid
def scalars_and_empty(case: Case) -> None:
    """Rank-0 and zero-element tensors, both inline and external."""
    tensors = [
        float32("scalar", OUTLIER),
        typed("typed_scalar", np.array(-OUTLIER, np.float32)),
        float32("empty", []),
        TensorProto(name="no_data_field", data_type=TensorProto.FLOAT, dims=[3, 0]),
        case.external(float32("external_empty", [])),
        case.external(float32("external_scalar", OUTLIER)),
        case.external(float32("empty_at_end_of_file", [])),
    ]
    case.runnable(expose(tensors))


@valid
def dtypes_external(case: Case) -> None:
    """Every numeric type that onnxruntime can cast, packed without gaps into one file."""
    tensors = [case.external(from_array(a, n)) for n, a in samples(case, RUNNABLE_TYPES).items()]
    case.runnable(expose(tensors, cast=True, opset=25, ir_version=13))


@valid
def dtypes_typed_fields(case: Case) -> None:
    """The same types in float_data, int32_data, int64_data, uint64_data and double_data."""
    tensors = [typed(name, array) for name, array in samples(case, RUNNABLE_TYPES).items()]
    case.runnable(expose(tensors, cast=True, opset=25, ir_version=13))


@valid
def dtypes_without_kernels(case: Case) -> None:
    """Complex, 4-bit and 6-bit floats, raw and typed, which onnxruntime's CPU cannot run."""
    arrays = samples(case, OTHER_TYPES)
    tensors = [from_array(array, f"raw_{name}") for name, array in arrays.items()]
    tensors += [typed(f"typed_{name}", array) for name, array in arrays.items()]
    case.save(expose(tensors, cast=True, opset=28, ir_version=14))


@valid
def strings(case: Case) -> None:
    """A large string tensor, which can never be external."""
    words = np.array(["", "naïve", "重み", *(f"token{i}" for i in range(1000))], dtype=object)
    case.runnable(expose([from_array(words, "vocabulary")]))


@valid
def special_values(case: Case) -> None:
    """Infinities, NaNs, signed zeros, subnormals and the edges of float16 and bfloat16."""
    edges = [0, np.inf, 65504, 65505, 65519, 65520, FLOAT32_MIN, 2**-14, 2**-24, 2**-25, 1e-45]
    ties = [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8]
    # Quiet, signalling (infinity once cut to 16 bits) and all-ones (overflows when rounded).
    nans = np.array([0x7FC00000, 0x7F800001, 0x7FFFFFFF], np.uint32)
    bits = np.concatenate([np.array(edges + ties, np.float32).view(np.uint32), nans])
    values = np.concatenate([bits, bits | np.uint32(1 << 31)]).view(np.float32)
    large = case.external(from_array(np.tile(values, 64), "large"))
    case.runnable(expose([from_array(values, "small"), large]))


@valid
def nan_beside_outlier(case: Case) -> None:
    """A NaN that makes min() and max() hide the out-of-range values next to it."""
    values = case.values(WIDTH * WIDTH)
    values[:3] = np.nan, OUTLIER, -OUTLIER
    case.runnable(expose([from_array(values, "w")]))


@valid
def attention_mask(case: Case) -> None:
    """Masks of float32's lowest value and of -inf, in tiny attribute tensors."""
    nodes = [
        node("Shape", ["x"], ["shape"]),
        node("ConstantOfShape", ["shape"], ["lowest"], value=float32("", [FLOAT32_MIN])),
        node("Trilu", ["lowest", "diagonal"], ["causal"]),
        node("Add", ["x", "causal"], ["scores"]),
        constant("minus_inf", float32("", -np.inf)),
        node("Where", ["keep", "scores", "minus_inf"], ["masked"]),
        node("Softmax", ["masked"], ["y"]),
    ]
    keep = from_array(np.arange(WIDTH) % 4 != 1, "keep")
    case.runnable(model(nodes, [int64("diagonal", WIDTH // 2), keep]))


@valid
def float32_only_inputs(case: Case) -> None:
    """Resize scales: they must stay inline and float32, and float16 would change the shape."""
    nodes = [node("Neg", ["x"], ["y"]), node("Resize", ["image", "", "scales"], ["resized"])]
    scales = float32("scales", [1, 1, 1 / 3, 1 / 3])
    image, resized = info("image", [1, 1, 9, 9]), info("resized", [1, 1, 3, 3])
    result = model(nodes, [scales], inputs=[image], outputs=[resized])
    case.runnable(result, image=case.values(1, 1, 9, 9))


@valid
def large_shape_input(case: Case) -> None:
    """Split sizes of 2 KiB: shape inference reads them, so they must stay inline."""
    parts = [f"part{i}" for i in range(256)]
    nodes = [
        node("Neg", ["x"], ["y"]),
        node("Split", ["row", "sizes"], parts),
        node("Concat", parts[::-1], ["flipped"], axis=0),
    ]
    row, flipped = info("row", [256]), info("flipped", [256])
    result = model(nodes, [int64("sizes", [1] * 256)], inputs=[row], outputs=[flipped])
    case.runnable(result, row=case.values(256))


@valid
def quantized_weights(case: Case) -> None:
    """Blocked int4, MatMulNBits, and an int32 bias whose scale is zero in float16."""
    size: dict[str, Any] = {"K": WIDTH, "N": WIDTH, "bits": 4, "block_size": 16}
    nodes = [
        node("DequantizeLinear", ["int4", "int4_scale"], ["w"], axis=0, block_size=16),
        node("MatMul", ["x", "w"], ["first"]),
        node(
            "MatMulNBits", ["x", "nbits", "nbits_scale"], ["second"], domain="com.microsoft", **size
        ),
        node("DequantizeLinear", ["int32", "int32_scale"], ["bias"]),
        node("Sum", ["first", "second", "bias"], ["y"]),
    ]
    arrays = {
        "int4": case.rng.integers(-8, 8, (WIDTH, WIDTH)).astype(ml_dtypes.int4),
        "int4_scale": np.abs(case.values(WIDTH // 16, WIDTH)),
        "nbits": case.rng.integers(0, 256, (WIDTH, WIDTH // 16, 8), np.uint8),
        "nbits_scale": np.abs(case.values(WIDTH, WIDTH // 16)),
        "int32": case.rng.integers(-(10**9), 10**9, WIDTH, np.int32),
        "int32_scale": np.array(1e-9, np.float32),
    }
    case.runnable(model(nodes, [from_array(array, name) for name, array in arrays.items()]))


@valid
def awkward_names(case: Case) -> None:
    """Non-ASCII letters, spaces and path characters in tensor and file names."""
    names = ["重み 1", "/encoder/layer.0/MatMul", "onnx::MatMul_7", "..", "w" * 300]
    case.runnable(linear([case.external(case.weight(n), "poids é 重.data") for n in names]))


@valid
def metadata(case: Case) -> None:
    """Doc strings and metadata on the model, graph, a node, an input and two tensors."""
    kernel, gate, head = case.weights()
    result = linear([kernel, case.external(gate), head])
    result.producer_name, result.producer_version, result.model_version = "exporter", "1.2", 7
    graph = result.graph
    owners: list[Any] = [result, graph, graph.node[0], graph.input[0], *graph.initializer[:2]]
    for index, owner in enumerate(owners):
        owner.doc_string = f"Note {index}: à garder"
        owner.metadata_props.add(key="note", value=str(index))
    case.runnable(result)
