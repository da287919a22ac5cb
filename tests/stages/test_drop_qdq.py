import numpy as np
import onnx
import pytest
from onnx import helper

from convert_large import convert
from tests import reference
from tests.models import model_of, node, tensor

SHAPE = [1, 8, 4, 8]
OPERATORS = {
    "DepthToSpace": ([], {"blocksize": 2}),
    "DepthToSpace CRD": ([], {"blocksize": 2, "mode": "CRD"}),
    "SpaceToDepth": ([], {"blocksize": 2}),
    "Reshape": ([[16, -1]], {}),
    "Transpose": ([], {}),
    "Gather": ([[3, 1]], {"axis": 1}),
    "GatherElements": ([[[[[2, 0]]]]], {"axis": 3}),
    "Squeeze": ([[0]], {}),
    "Unsqueeze": ([[2]], {}),
    "Flatten": ([], {}),
    "Expand": ([[2, 8, 4, 8]], {}),
    "Tile": ([[1, 2, 1, 1]], {}),
    "Slice": ([[1], [3], [2]], {}),
    "Resize": ([None, None, [1, 8, 7, 5]], {}),
    "MaxPool": ([], {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}),
    "ReduceMax": ([[1]], {}),
    "ReduceMin": ([[1]], {}),
}


def sandwich(name, dtype=np.uint8, scales=(0.1, 0.1), zeros=(5, 5), outputs=(), **attributes):
    extra, usual = OPERATORS.get(name, ([], {}))
    inputs = ["" if values is None else f"c{i}" for i, values in enumerate(extra)]
    constants = [tensor(n, values, np.int64) for n, values in zip(inputs, extra, strict=True) if n]
    constants += [tensor(f"s{i}", s) for i, s in enumerate(scales)]
    constants += [tensor(f"z{i}", z, dtype) for i, z in enumerate(zeros)]
    nodes = [
        node("DequantizeLinear", ["x", "s0", "z0"], ["before"]),
        node(name.split()[0], ["before", *inputs], ["after"], **usual | attributes),
        node("QuantizeLinear", ["after", "s1", "z1"], ["y"]),
    ]
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    ends = {"y": (kind, None)} | dict.fromkeys(outputs)
    return onnx.shape_inference.infer_shapes(model_of(nodes, constants, {"x": (kind, SHAPE)}, ends))


async def operators_left(model, out, **options):
    report = await convert(model, out, drop_qdq=True, **options)
    onnx.checker.check_model(report.model, full_check=True)
    dtype = helper.tensor_dtype_to_np_dtype(model.graph.input[0].type.tensor_type.elem_type)
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).permutation(np.linspace(limits.min, limits.max, 256)).astype(dtype)
    expected = reference.session(model, optimise=False).run(None, {"x": x.reshape(SHAPE)})
    for optimise in (False, True):
        actual = reference.session(report.model, optimise).run(None, {"x": x.reshape(SHAPE)})
        np.testing.assert_equal(actual, expected)
    return [n.op_type for n in onnx.load(report.model).graph.node]


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("name", OPERATORS)
async def test_operator_runs_on_the_integers_with_identical_results(name, dtype, out):
    assert await operators_left(sandwich(name, dtype), out) == [name.split()[0]]


@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
@pytest.mark.parametrize("dtype", [np.uint16, np.int16])
@pytest.mark.parametrize("name", OPERATORS)
async def test_16_bits_stay_identical(name, dtype, target, out):
    left = await operators_left(sandwich(name, dtype), out, target=target)
    assert name != "Reshape" or left == ["Reshape"]


@pytest.mark.parametrize(
    "model",
    [
        sandwich("Transpose", scales=(0.1, 0.2)),
        sandwich("Transpose", zeros=(5, 6)),
        sandwich("Transpose", scales=[[0.1] * 8] * 2, zeros=[[5] * 8] * 2, perm=[0, 3, 2, 1]),
        sandwich("Transpose", scales=(3e38, 3e38)),
        sandwich("Transpose", outputs=["after"]),
        sandwich("MaxPool", scales=(-0.1, -0.1)),
        sandwich("Resize", mode="linear"),
        sandwich("Abs"),
    ],
    ids=["scales", "zeros", "per axis", "overflow", "read", "negative", "linear", "computes"],
)
async def test_pairs_that_do_not_cancel_out_stay(model, out):
    report = await convert(model, out, drop_qdq=True, clip=False)
    assert onnx.load(report.model).graph.node == model.graph.node


async def test_dequantized_value_that_something_else_reads_is_kept(out):
    left = await operators_left(sandwich("DepthToSpace", outputs=["before"]), out)
    assert left == ["DequantizeLinear", "DepthToSpace"]


async def test_only_where_the_target_takes_the_integer_type(out, tmp_path):
    floats = {"input": {"dataTypes": ["float32"]}}
    (limits := tmp_path / "limits.json").write_text(
        str({"constant": {}, "transpose": floats}).replace("'", '"')
    )
    assert len(await operators_left(sandwich("Transpose"), out, target=limits)) == 3
