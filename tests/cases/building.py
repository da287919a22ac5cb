"""What the cases are built from, and their registry."""

import hashlib
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper
from onnx.helper import make_node as node
from onnx.numpy_helper import from_array

Array = npt.NDArray[Any]

WIDTH = 32  # A WIDTH x WIDTH float32 weight is 4 KiB: above the usual inline thresholds.
OPSET = 21
DATA = "weights.bin"
OUTLIER = 1e5  # Beyond float16's largest value, 65504.
FLOAT32_MIN = float(np.finfo(np.float32).min)


class Case:
    """One case's folder and its own seeded random numbers."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.root = folder.parent.parent
        self.path = folder / "model.onnx"
        self.rng = np.random.default_rng(zlib.crc32(folder.name.encode()))

    def values(self, *shape: int) -> Array:
        """Return small random float32 values."""
        return (self.rng.standard_normal(shape) / 8).astype(np.float32)

    def weight(self, name: str, *, outlier: bool = True) -> TensorProto:
        """Return a square weight; its one outlier reveals whether a converter visited it."""
        values = self.values(WIDTH, WIDTH)
        if outlier:
            values.flat[self.rng.integers(values.size)] = OUTLIER
        return from_array(values, name)

    def weights(self) -> list[TensorProto]:
        """Return the three weights of the default model."""
        return [self.weight("kernel"), self.weight("gate", outlier=False), self.weight("head")]

    def external(
        self, tensor: TensorProto, location: str = DATA, *, gap: int = 0, omit: Sequence[str] = ()
    ) -> TensorProto:
        """Move a tensor's bytes to the end of a data file, after `gap` filler bytes."""
        path = self.folder / location
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(b"\xff" * gap)
            entries = {"location": location, "offset": file.tell(), "length": len(tensor.raw_data)}
            file.write(tensor.raw_data)
        tensor.ClearField("raw_data")
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in entries.items():
            if key not in omit:
                tensor.external_data.add(key=key, value=str(value))
        return tensor

    def external_model(self) -> ModelProto:
        """Return the default model, with its weights in one data file."""
        return linear([self.external(weight) for weight in self.weights()])

    def save(self, content: ModelProto | bytes) -> None:
        """Write the model file as it is, with no validation."""
        self.path.write_bytes(
            content if isinstance(content, bytes) else content.SerializeToString()
        )

    def runnable(self, content: ModelProto | bytes, **feeds: Array) -> None:
        """Write the model file and its inputs; `x` defaults to two random rows."""
        self.save(content)
        arrays: dict[str, Any] = {"x": self.values(2, WIDTH), **feeds}
        np.savez(self.folder / "inputs.npz", **arrays)


# Registry

Builder = Callable[[Case], None]
VALID: dict[str, Builder] = {}
INVALID: dict[str, tuple[Builder, str]] = {}


def valid(build: Builder) -> Builder:
    """Register a model that should be accepted."""
    VALID[build.__name__] = build
    return build


def invalid(expect: str) -> Callable[[Builder], Builder]:
    """Register a model that should be refused with a message containing `expect`."""

    def register(build: Builder) -> Builder:
        # Otherwise any message that merely quotes the model's path would pass.
        if expect in f"invalid/{build.__name__}/model.onnx":
            raise ValueError(f"{build.__name__}: the path gives away {expect!r}")
        INVALID[build.__name__] = (build, expect)
        return build

    return register


# Graph helpers


def info(
    name: str, shape: Sequence[int] = (2, WIDTH), dtype: int = TensorProto.FLOAT
) -> onnx.ValueInfoProto:
    """Describe a graph input or output."""
    return helper.make_tensor_value_info(name, dtype, shape)


def int64(name: str, values: int | Sequence[int]) -> TensorProto:
    """Return an int64 scalar or vector."""
    return from_array(np.array(values, np.int64), name)


def float32(name: str, values: float | Sequence[float]) -> TensorProto:
    """Return a float32 scalar or vector."""
    return from_array(np.array(values, np.float32), name)


def model(
    nodes: Sequence[NodeProto],
    weights: Sequence[TensorProto] = (),
    *,
    inputs: Sequence[onnx.ValueInfoProto] = (),
    outputs: Sequence[onnx.ValueInfoProto] = (),
    opset: int = OPSET,
    ir_version: int = 10,
) -> ModelProto:
    """Return a model from `x` and `inputs` to `y` and `outputs`."""
    graph = helper.make_graph(nodes, "main", [info("x"), *inputs], [info("y"), *outputs], weights)
    imports = [helper.make_opsetid("", opset)]
    imports += [helper.make_opsetid(d, 1) for d in sorted({n.domain for n in nodes} - {""})]
    return helper.make_model(graph, opset_imports=imports, ir_version=ir_version)


def projections(names: Sequence[str]) -> list[NodeProto]:
    """Return nodes for y = sum of x @ w over the named weights."""
    products = [f"product{i}" for i in range(len(names))]
    nodes = [node("MatMul", ["x", w], [p]) for w, p in zip(names, products, strict=True)]
    return [*nodes, node("Sum", products, ["y"])]


def linear(weights: Sequence[TensorProto], **options: Any) -> ModelProto:
    """Return a model whose output depends on each of the given square weights."""
    return model(projections([weight.name for weight in weights]), weights, **options)


def expose(tensors: Sequence[TensorProto], *, cast: bool = False, **options: Any) -> ModelProto:
    """Return a model that outputs each tensor, unchanged or, unless complex, cast to float32."""
    nodes, outputs = [node("Neg", ["x"], ["y"])], []
    for tensor in tensors:
        name = f"{tensor.name}_out"
        if cast and tensor.data_type not in (TensorProto.COMPLEX64, TensorProto.COMPLEX128):
            nodes.append(node("Cast", [tensor.name], [name], to=TensorProto.FLOAT))
            outputs.append(info(name, tensor.dims))
        else:
            nodes.append(node("Identity", [tensor.name], [name]))
            outputs.append(info(name, tensor.dims, tensor.data_type))
    return model(nodes, tensors, outputs=outputs, **options)


def constant(output: str, tensor: TensorProto) -> NodeProto:
    """Return a Constant node."""
    return node("Constant", [], [output], value=tensor)


def branch(weight: TensorProto) -> GraphProto:
    """Return an If branch that multiplies the outer `x` by its own weight."""
    nodes = [node("MatMul", ["x", weight.name], ["chosen"])]
    return helper.make_graph(nodes, "branch", [], [info("chosen")], [weight])


def function(nodes: Sequence[NodeProto], **options: Any) -> onnx.FunctionProto:
    """Return the local function `Dense`, from `x` to `y`."""
    imports = [helper.make_opsetid("", OPSET)]
    return helper.make_function("local", "Dense", ["x"], ["y"], nodes, imports, **options)


def sparse(case: Case, name: str, *, external: bool) -> onnx.SparseTensorProto:
    """Return a square weight with every second element stored."""
    stored = case.values(WIDTH * WIDTH // 2)
    stored[3] = OUTLIER
    values = from_array(stored, name)
    indices = int64(f"{name}_indices", range(0, WIDTH * WIDTH, 2))
    if external:
        case.external(values)
    return helper.make_sparse_tensor(values, indices, [WIDTH, WIDTH])


def sparse_model(case: Case, *, external: bool) -> ModelProto:
    """Return a model with a sparse initializer and a sparse Constant."""
    value = sparse(case, "b", external=external)
    result = model([node("Constant", [], ["b"], sparse_value=value), *projections(["a", "b"])])
    result.graph.sparse_initializer.append(sparse(case, "a", external=external))
    return result


def set_entry(tensor: TensorProto, key: str, value: object) -> None:
    """Replace one of a tensor's external-data entries."""
    next(entry for entry in tensor.external_data if entry.key == key).value = str(value)


def relocate(result: ModelProto, location: object) -> ModelProto:
    """Point every initializer at another data file."""
    for tensor in result.graph.initializer:
        set_entry(tensor, "location", location)
    return result


def move_to_blobs(case: Case) -> list[Path]:
    """Replace the model and its data file by symlinks into ../../blobs; return the blobs."""
    (case.root / "blobs").mkdir(exist_ok=True)
    blobs = []
    for path in (case.path, case.folder / DATA):
        # The case's name keeps cases with equal model files from sharing a blob.
        digest = hashlib.sha256(case.folder.name.encode() + path.read_bytes()).hexdigest()
        blobs.append(path.replace(case.root / "blobs" / digest))
        path.symlink_to(Path("..", "..", "blobs", digest))
    return blobs


# Data types

RUNNABLE_TYPES = [
    *(np.float32, np.float64, np.float16, np.bool_, ml_dtypes.bfloat16),
    *(np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64),
    *(ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e8m0fnu),
    *(ml_dtypes.float8_e5m2, ml_dtypes.float8_e5m2fnuz),
    *(ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2, ml_dtypes.uint2),
]
OTHER_TYPES = [
    *(np.complex64, np.complex128),
    *(ml_dtypes.float4_e2m1fn, ml_dtypes.float6_e2m3fn, ml_dtypes.float6_e3m2fn),
]


def samples(case: Case, dtypes: Sequence[Any]) -> dict[str, Array]:
    """Return an array per type; the odd length leaves packed types a partial last byte."""
    arrays = {}
    for dtype in map(np.dtype, dtypes):
        positive = dtype.name.startswith("uint") or dtype == ml_dtypes.float8_e8m0fnu
        values = case.rng.choice([1, 2, 3] if positive else [-2, -1, 0, 1], 4099).astype(np.float32)
        if dtype in (np.float32, np.float64, np.complex64, ml_dtypes.bfloat16):
            values[0] = OUTLIER
        arrays[dtype.name] = values.astype(dtype)
    return arrays


def typed(name: str, array: Array) -> TensorProto:
    """Return a tensor stored in its type's own field instead of raw_data."""
    return helper.make_tensor(
        name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape, array
    )


# Protobuf wire format, for encodings that the Python library reads but never writes


def varint(value: int) -> bytes:
    """Encode a non-negative integer."""
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + varint(value >> 7)


def field(number: int, payload: bytes) -> bytes:
    """Encode a length-delimited field."""
    return varint(number << 3 | 2) + varint(len(payload)) + payload


def with_initializers(names: Sequence[str], encoded: Sequence[bytes]) -> bytes:
    """Return a model file with one graph field that ends with the encoded tensors."""
    result = model(projections(names))
    graph = result.graph.SerializeToString()
    graph += b"".join(field(GraphProto.INITIALIZER_FIELD_NUMBER, tensor) for tensor in encoded)
    result.ClearField("graph")
    head: bytes = result.SerializeToString()
    return head + field(ModelProto.GRAPH_FIELD_NUMBER, graph)
