"""The rules, each on a model that naive conversion breaks."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from convert_large import compare, convert
from tests import half, reference
from tests.models import F16, F32, ROWS, WIDTH, chain, model_of, node, tensor, weight


def rms_norm(x, y):
    return chain(f"""
        squares = Pow {x} two
        mean = ReduceMean squares last
        padded = Add mean epsilon
        root = Sqrt padded
        {y} = Div {x} root
    """), [tensor("two", 2), tensor("last", [-1], np.int64), tensor("epsilon", 1e-12)]


def naive(model):
    """Return the model with every float in FP16."""
    result = onnx.ModelProto()
    result.CopyFrom(model)
    for message in reference.messages(result):
        if isinstance(message, TensorProto) and message.data_type == F32:
            with np.errstate(over="ignore"):
                values = onnx.numpy_helper.to_array(message).astype(np.float16)
            message.CopyFrom(onnx.numpy_helper.from_array(values, message.name))
        elif isinstance(message, onnx.TypeProto.Tensor) and message.elem_type == F32:
            message.elem_type = F16
        elif isinstance(message, onnx.AttributeProto) and (message.name, message.i) == ("to", F32):
            message.i = F16
    return result


def norm_of_large_values():
    norm, constants = rms_norm("h", "unit")
    nodes = [*chain("h = MatMul x a"), *norm, *chain("y = MatMul unit b")]
    return model_of(nodes, [weight("a", 2000), weight("b"), *constants], *ROWS), {}


def rotary_at_far_positions():
    nodes = [node("Cast", ["positions"], ["where"], to=F32)]
    nodes += chain("angles = MatMul where frequencies \n cos = Cos angles")
    nodes += chain("q = MatMul x a \n turned = Mul q cos \n y = MatMul turned b")
    constants = [weight("a"), weight("b"), tensor("frequencies", [0.9 ** np.arange(WIDTH)])]
    inputs = ROWS[0] | {"positions": (TensorProto.INT64, [4, 1])}
    return model_of(nodes, constants, inputs, ROWS[1]), {"positions": np.c_[6001:6005]}


def fully_masked_row():
    nodes = [node("Cast", ["hidden"], ["ones"], to=F32)]
    nodes += chain("""
        mask = Mul ones lowest
        scores = MatMul x a
        masked = Add scores mask
        p = Softmax masked
        y = MatMul p b
    """)
    constants = [weight("a", 3), weight("b"), tensor("lowest", np.finfo("f4").min)]
    hidden = np.tri(4, WIDTH, dtype=bool) | (np.c_[:4] == 3)
    inputs = ROWS[0] | {"hidden": (TensorProto.BOOL, [4, WIDTH])}
    return model_of(nodes, constants, inputs, ROWS[1]), {"hidden": hidden}


def growing_residual(product="out = MatMul h b"):
    norm, constants = rms_norm("stream", "unit")
    nodes = chain(
        f"t = Tanh x \n up = MatMul t a \n h = Relu up \n {product} \n stream = Add t out"
    )
    nodes += [*norm, *chain("y = MatMul unit c")]
    constants += [weight("a", 300), weight("b", 400), weight("c"), weight("bias", 2e5, [WIDTH])]
    return model_of(nodes, constants, *ROWS), {}


def growing_residual_of_gemms():
    return growing_residual("out = Gemm h b bias")


def resize_by_a_third():
    nodes = [*chain("c = Conv x k"), node("Resize", ["c", "", "scales"], ["y"])]
    constants = [weight("k", shape=(4, 4, 1, 1)), tensor("scales", [1, 1, 1 / 3, 1 / 3])]
    return model_of(nodes, constants, {"x": [1, 4, 9, 9]}, {"y": [1, 4, 3, 3]}), {}


def integer_accumulator():
    nodes = [node("MatMulInteger", ["q", "w"], ["sums"]), node("Cast", ["sums"], ["f"], to=F32)]
    nodes += chain("scaled = Mul f scale \n z = Add scaled x \n y = MatMul z a")
    constants = [
        tensor("w", np.full((WIDTH, WIDTH), 200), np.uint8),
        tensor("scale", 1e-4),
        weight("a"),
    ]
    inputs = ROWS[0] | {"q": (TensorProto.UINT8, [4, WIDTH])}
    return model_of(nodes, constants, inputs, ROWS[1]), {"q": np.full((4, WIDTH), 99, np.uint8)}


def raw_features():
    nodes = chain("unit = Mul x scale \n y = MatMul unit a")
    x = np.random.default_rng(0).standard_normal((4, WIDTH)) * 3e5
    return model_of(nodes, [tensor("scale", 1e-4), weight("a")], *ROWS), {"x": x}


def tiny_layer_scale():
    nodes = chain("h = MatMul x a \n small = Mul h gamma \n y = Relu small")
    return model_of(nodes, [weight("a"), weight("gamma", 1e-8, [WIDTH])], *ROWS), {}


def mel_bands():
    nodes = chain("""
        spectrum = MatMul x a
        power = Mul spectrum spectrum
        bands = MatMul power filters
        logs = Log bands
        y = MatMul logs b
    """)
    filters = tensor("filters", np.random.default_rng(0).random((WIDTH, WIDTH)))
    return model_of(nodes, [weight("a", 1000), weight("b"), filters], *ROWS), {}


TRAPS = [
    norm_of_large_values, rotary_at_far_positions, fully_masked_row, growing_residual,
    growing_residual_of_gemms, resize_by_a_third, integer_accumulator, raw_features,
    tiny_layer_scale, mel_bands,
]  # fmt: skip


def with_inputs(trap):
    model, feeds = trap()
    shape = [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim]
    return model, {"x": np.random.default_rng(1).standard_normal(shape, np.float32)} | feeds


@pytest.mark.parametrize("trap", TRAPS)
async def test_rules_keep_right_what_naive_conversion_breaks(trap, out, tmp_path):
    model, feeds = with_inputs(trap)
    assert not (await compare(model, naive(model), feeds, min_cosine=0.9999)).ok

    report = await convert(model, out, dtype="fp16")
    assert (await compare(model, report.model, feeds, min_cosine=0.9999)).failures == ()
    half.assert_tidy(converted := onnx.load(report.model))
    stored = {t.name: t.data_type for t in converted.graph.initializer if t.name in "abck"}
    assert set(stored.values()) == {F16}
    # With its optimiser on, onnxruntime must not fuse the scaling away.
    feeds["x"] = feeds["x"].astype(np.float32)
    expected = reference.session(model).run(None, feeds)
    half.assert_close(reference.session(report.model).run(None, feeds), expected, 0.01)
    again = await convert(report.model, tmp_path / "again", dtype="fp16")
    assert again.model.read_bytes() == report.model.read_bytes()


@pytest.mark.parametrize("trap", TRAPS[:5])
@pytest.mark.parametrize(("first", "second"), [("bf16", "fp16"), ("fp16", "bf16")])
async def test_half_sources_convert_to_the_other_half(first, second, trap, tmp_path):
    model, feeds = with_inputs(trap)
    one = await convert(model, tmp_path / "one", dtype=first)
    two = await convert(one.model, tmp_path / "two", dtype=second)
    half.assert_tidy(converted := onnx.load(two.model))
    assert {"fp16": F16, "bf16": TensorProto.BFLOAT16}[first] not in half.types_of(
        converted
    ).values()
    assert (await compare(model, two.model, feeds)).failures == ()


@pytest.mark.parametrize("trap", [norm_of_large_values, growing_residual])
async def test_naive_fp16_model_is_mended(trap, out):
    model, feeds = with_inputs(trap)
    report = await convert(naive(model), out, dtype="fp16")
    assert (await compare(model, report.model, feeds, min_cosine=0.9999)).failures == ()


async def test_plain_network_is_half_from_the_first_layer_to_the_last(out):
    nodes = chain("""
        t = Tanh x
        a = Conv t k
        b = Relu a
        c = Conv b k
        d = Add c b
        e = Conv d k
        y = Relu e
    """)
    shapes = {"x": [1, 4, 9, 9]}, {"y": [1, 4, 9, 9]}
    report = await convert(
        model_of(nodes, [weight("k", shape=(4, 4, 1, 1))], *shapes), out, dtype="fp16"
    )
    ops = [n.op_type for n in onnx.load(report.model).graph.node]
    assert ops == ["Tanh", "Cast", "Conv", "Relu", "Conv", "Add", "Conv", "Cast", "Relu"]


async def test_calibration_adds_what_no_rule_can_see(tmp_path):
    nodes = chain(
        "t = Tanh x \n a1 = MatMul t a \n b1 = MatMul a1 b \n c1 = MatMul b1 c \n y = MatMul c1 d"
    )
    weights = [weight("a", 500), weight("b", 500), weight("c", 1e-3), weight("d")]
    model, feeds = with_inputs(lambda: (model_of(nodes, weights, *ROWS), {}))
    np.savez(tmp_path / "x.npz", **feeds)

    plain = await convert(model, tmp_path / "plain", dtype="fp16")
    assert "'b1'" in (await compare(model, plain.model, feeds)).first_overflow
    report = await convert(model, tmp_path / "out", dtype="fp16", calibrate=tmp_path / "x.npz")
    assert (await compare(model, report.model, feeds)).ok
    assert [t.data_type for t in onnx.load(report.model).graph.initializer] == [F16, F32, F32, F16]


async def test_calibration_never_replaces_a_rule(tmp_path):
    model, feeds = with_inputs(growing_residual)
    np.savez(tmp_path / "quiet.npz", x=feeds["x"] / 1e4)
    calibrated = await convert(
        model, tmp_path / "a", dtype="fp16", calibrate=tmp_path / "quiet.npz"
    )
    plain = await convert(model, tmp_path / "b", dtype="fp16")
    assert calibrated.model.read_bytes() == plain.model.read_bytes()


@pytest.mark.parametrize("size", [WIDTH, 256])
async def test_weight_that_fp16_would_zero_stays(size, out):
    nodes = chain(
        "t = Tanh x \n h = MatMul t a \n g = MatMul h b \n u = MatMul g c \n y = Mul u gain"
    )
    weights = [
        weight(name, scale, (size, size)) for name, scale in zip("abc", [1, 1e-8, 1], strict=True)
    ]
    model = model_of(nodes, [*weights, tensor("gain", 1e8)], {"x": [4, size]}, {"y": [4, size]})
    report = await convert(model, out, dtype="fp16")
    assert [finding.tensor for finding in report.left_alone] == ["b"]
    assert (await compare(model, report.model, min_cosine=0.99999)).failures == ()


async def test_table_with_untrained_rows_is_converted(out):
    table = np.random.default_rng(0).standard_normal((4096, WIDTH))
    table[1500:2500] *= 1e-20
    nodes = chain("e = Gather table x \n y = MatMul e a")
    model = model_of(
        nodes, [tensor("table", table), weight("a")], {"x": (TensorProto.INT64, [4])}, ROWS[1]
    )
    assert (await convert(model, out, dtype="fp16")).retyped == {"float16": 2}


def fused_decoder():
    heads = {"num_heads": 2, "kv_num_heads": 2, "domain": "com.microsoft"}
    operands = ["q", "k", "v", "past.key", "past.value", "seen", "total"]
    nodes = chain(
        "e = Gather table input_ids \n q = MatMul e a \n k = MatMul e b \n v = MatMul e c"
    )
    nodes.append(
        node("GroupQueryAttention", operands, ["y", "present.key", "present.value"], **heads)
    )
    constants = [
        *map(weight, ["table", *"abc"]),
        tensor("seen", [3], "i4"),
        tensor("total", 4, "i4"),
    ]
    inputs = {"input_ids": (TensorProto.INT64, [1, 4])}
    inputs |= dict.fromkeys(operands[3:5], (1, 2, "past", "width"))
    outputs = {"y": [1, 4, WIDTH], "present.key": [1, 2, 4, 16], "present.value": [1, 2, 4, 16]}
    model = model_of(
        nodes, constants, {k: list(v) if "past" in k else v for k, v in inputs.items()}, outputs
    )
    model.graph.value_info.append(model.graph.output[0])
    return model


@pytest.mark.parametrize(
    ("options", "expected"), [({}, F16), ({"keep": "past*"}, F32), ({"weights_only": True}, F32)]
)
async def test_cache_of_fused_attention_takes_the_type_and_is_never_cast(options, expected, out):
    report = await convert(fused_decoder(), out, dtype="fp16", **options)
    graph = onnx.load(report.model).graph
    caches = {i.name: i.type.tensor_type.elem_type for i in [*graph.input[1:], *graph.output[1:]]}
    assert set(caches.values()) == {expected}
    assert not any(caches.keys() & {*n.input, *n.output} for n in graph.node if n.op_type == "Cast")
    assert any("cache" in notice for notice in report.notices) == (expected == F16)
    assert (await compare(fused_decoder(), report.model)).failures == ()


@pytest.mark.parametrize("dtype", ["fp16", "int4"])
async def test_default_of_an_input_can_still_be_overridden(dtype, out):
    inputs = ROWS[0] | {"b": [WIDTH, WIDTH]}
    model = model_of(
        chain("h = MatMul x a \n y = MatMul h b"), [*map(weight, "ab")], inputs, ROWS[1]
    )
    report = await convert(model, out, dtype=dtype)
    feeds = {"x": np.ones((4, WIDTH), "f4"), "b": np.zeros((WIDTH, WIDTH), "f4")}
    assert not reference.session(report.model).run(None, feeds)[0].any()
    assert report.retyped or report.changed
