"""Graphs that break other converters, the options, and the values themselves."""

import random

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper

from convert_large import SettingsError, compare, convert, convert_sync
from convert_large.pipeline import Map, Pipeline
from convert_large.pipeline.graph.operators import operator_of
from convert_large.stages import Cast, Loader, Split, Writer
from tests import half, reference
from tests.cases import write_case
from tests.models import (
    F16,
    F32,
    ROWS,
    WIDTH,
    arrays_of,
    chain,
    contents,
    model_of,
    node,
    tensor,
    weight,
)
from tests.operator_cases import check_cast, operator_cases

X = {"x": np.random.default_rng(0).standard_normal((4, WIDTH), np.float32)}
info = helper.make_tensor_value_info


async def converted(model, out, feeds=X, runs=True, **options):
    """Convert, check, compare in onnxruntime and strictly, and return the model."""
    report = await convert(model, out, dtype="fp16", **options)
    half.assert_tidy(result := onnx.load(report.model))
    if runs:
        assert (await compare(model, report.model, feeds, min_cosine=0.99999)).failures == ()
        session = reference.session(report.model)
        if not options.get("convert_io"):
            expected = reference.session(model).run(None, feeds)
            half.assert_close(session.run(None, feeds), expected, half.TOLERANCE["fp16"])
    again = await convert(report.model, out / "again", dtype="fp16", **options)
    assert again.model.read_bytes() == report.model.read_bytes()
    return result


def stored(model):
    return {t.name: t.data_type for t in reference.tensors(model)}


def two_layers(middle="r = Relu h", constants=(), **options):
    middle = chain(middle) if isinstance(middle, str) else middle
    nodes = [*chain("t = Tanh x \n h = MatMul t a"), *middle, *chain("y = MatMul r b")]
    return model_of(nodes, [weight("a"), weight("b"), *constants], *ROWS, **options)


async def test_existing_casts_are_merged_with_ours(out):
    casts = [node("Cast", ["h"], ["low"], to=F16), node("Cast", ["low"], ["same"], to=F16)]
    model = two_layers([*casts, node("CastLike", ["same", "x"], ["r"])])
    result = await converted(model, out)
    assert [n.op_type for n in result.graph.node] == ["Tanh", "Cast", "MatMul", "MatMul", "Cast"]


@pytest.mark.parametrize(
    "makers",
    [
        [node("RandomUniformLike", ["h"], ["e"], dtype=F32, low=1.0, high=1.000001)],
        [node("RandomNormalLike", ["h"], ["e"], mean=1.0, scale=1e-7)],
        [node("EyeLike", ["h"], ["e"], dtype=F32)],
        [node("Shape", ["h"], ["s"]), node("ConstantOfShape", ["s"], ["e"])],
        [node("Shape", ["h"], ["s"]), node("ConstantOfShape", ["s"], ["e"], value=tensor("", [2]))],
        [node("Constant", [], ["e"], value_float=0.5)],
        [node("Constant", [], ["e"], value_floats=[0.25] * WIDTH)],
        [node("Constant", [], ["e"], value=weight("", shape=[WIDTH]))],
        [node("Constant", [], ["i"], value_int=3), node("CastLike", ["i", "h"], ["e"])],
        [
            node("Constant", [], [name], value_float=v)
            for name, v in [("o", 0.0), ("n", 32.0), ("d", 1.0)]
        ]
        + [node("Range", ["o", "n", "d"], ["e"])],
        [
            node("SequenceEmpty", [], ["none"], dtype=F32),
            node("SequenceInsert", ["none", "h"], ["one"]),
            node("ConcatFromSequence", ["one"], ["e"], axis=0),
        ],
    ],
    ids=lambda makers: makers[-1].op_type,
)
async def test_values_whose_type_an_attribute_decides(makers, out):
    result = await converted(two_layers([*makers, *chain("r = Add h e")]), out)
    assert stored(result)["a"] == stored(result)["b"] == F16


async def test_constant_shared_by_both_precisions_is_stored_in_both(out):
    result = await converted(two_layers("r = MatMul h a"), out, keep="r")
    assert stored(result) == {"a": F32, "a_fp16": F16, "b": F16}


def boundary(model):
    return [i.type.tensor_type.elem_type for i in [*model.graph.input, *model.graph.output]]


def merged_decoder():
    def branch(name, keys):
        nodes = (
            chain(f"{name}_t = Tanh x \n {name}_k = MatMul {name}_t a")
            + keys
            + chain(f"{name}_y = MatMul {name}_all b")
        )
        outputs = [info(f"{name}_{part}", F32, ["n", WIDTH]) for part in ("y", "all")]
        return helper.make_graph(nodes, name, [], outputs)

    later = branch("later", [node("Concat", ["past", "later_k"], ["later_all"], axis=0)])
    first = branch("first", chain("first_all = Identity first_k"))
    choose = node("If", ["use_cache"], ["y", "present"], then_branch=later, else_branch=first)
    inputs = ROWS[0] | {"past": ["p", WIDTH], "use_cache": (TensorProto.BOOL, [1])}
    outputs = {"y": ["n", WIDTH], "present": ["n", WIDTH]}
    return model_of([choose], [weight("a"), weight("b")], inputs, outputs)


@pytest.mark.parametrize("use_cache", [False, True])
async def test_merged_decoder_with_a_converted_cache(use_cache, tmp_path):
    feeds = X | {"past": X["x"][:3], "use_cache": np.array([use_cache])}
    result = await converted(merged_decoder(), tmp_path / "kept", feeds)
    assert boundary(result) == boundary(merged_decoder())

    result = await converted(merged_decoder(), tmp_path / "io", feeds, convert_io=["past", "pres*"])
    assert boundary(result) == [F32, F16, TensorProto.BOOL, F32, F16]
    cast = {n.input[0] for n in half.nodes_of(result) if n.op_type == "Cast"}
    assert not cast & {"past", "present", "later_all", "first_all"}, (
        "the cache should never be cast"
    )
    assert set(stored(result).values()) == {F16}


@pytest.mark.parametrize("name", ["loop_with_nested_if", "scan_body", "function_attributes"])
async def test_weights_in_subgraphs_and_functions_halve(name, tmp_path, out):
    clipped = await convert(write_case(tmp_path, name), tmp_path / "clipped", clip="all")
    report = await convert(clipped.model, out, dtype="fp16")
    matrices = [
        t for t in reference.tensors(reference.normalised(report.model)) if len(t.dims) == 2
    ]
    assert {t.data_type for t in matrices} == {F16}


async def test_function_named_by_keep_op_stays_a_function(out):
    imports = [helper.make_opsetid("", 21)]
    function = helper.make_function("local", "Mine", ["i"], ["o"], chain("o = Relu i"), imports)
    model = two_layers([node("Mine", ["h"], ["r"], domain="local")], functions=[function])
    result = await converted(model, out, keep_op="Mine")
    assert [f.name for f in result.functions] == ["Mine"]
    assert stored(result) == {"a": F16, "b": F16}


async def test_unknown_operator_keeps_its_types(out):
    model = two_layers([node("Mystery", ["h", "c"], ["r"], domain="com.example")], [weight("c")])
    result = await converted(model, out, runs=False)
    assert stored(result) == {"a": F16, "b": F16, "c": F32}
    mystery, *casts = (n for n in result.graph.node if {"h_fp32", "r"} & set(n.input))
    assert (mystery.op_type, [n.op_type for n in casts]) == ("Mystery", ["Cast"])


async def test_fused_operators_of_onnxruntime(out):
    ms = {"domain": "com.microsoft"}
    nodes = [
        node("Attention", ["x", "qkv", "qkv_bias"], ["seen"], num_heads=4, **ms),
        node("FusedMatMul", ["seen", "a"], ["out"], alpha=0.5, **ms),
        node("SkipLayerNormalization", ["out", "x", "gamma"], ["unit", "", "", "stream"], **ms),
        node("MatMul", ["unit", "b"], ["up"]),
        node("FastGelu", ["up"], ["act"], **ms),
        *chain("down = MatMul act c \n y = Add down stream"),
    ]
    constants = [weight("qkv", shape=(WIDTH, 96)), weight("qkv_bias", shape=[96])]
    constants += [*map(weight, "abc"), tensor("gamma", np.ones(WIDTH))]
    model = model_of(nodes, constants, {"x": [1, 4, WIDTH]}, {"y": [1, 4, WIDTH]})
    result = await converted(model, out, {"x": X["x"][None]})
    assert [stored(result)[name] for name in ("qkv", "a", "b", "c", "gamma")] == [F16] * 4 + [F32]


async def test_scales_of_dequantize_linear_stay_float32(tmp_path, out):
    source = write_case(tmp_path, "quantized_weights")
    result = await converted(onnx.load(source), out, dict(np.load(source.with_name("inputs.npz"))))
    scales = {name: kind for name, kind in stored(result).items() if name.endswith("_scale")}
    assert scales == {"int4_scale": F32, "int32_scale": F32, "nbits_scale": F16}


@pytest.mark.parametrize("stale", [False, True])
async def test_value_info_is_corrected_or_dropped(stale, out):
    model = onnx.shape_inference.infer_shapes(two_layers())
    if stale:
        model.graph.value_info[1].CopyFrom(info("h", TensorProto.INT8, [9]))
        model.graph.value_info.append(info("long_gone", F32, [1]))
    half.assert_tidy(result := onnx.load((await convert(model, out, dtype="fp16")).model))
    kept = [(i.name, i.type.tensor_type.elem_type) for i in result.graph.value_info]
    assert kept == ([] if stale else [("t", F32), ("h", F16), ("r", F16)])


async def test_unsorted_nodes_and_clashing_names(out):
    model = two_layers("x_fp16 = Relu h \n r = Neg x_fp16")
    for proto in model.graph.node:
        proto.name = "x_fp16/Cast"
    model.graph.node.reverse()
    report = await convert(model, out, dtype="fp16")
    half.assert_tidy(onnx.load(report.model))
    assert (await compare(model, report.model, X)).ok


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"keep": "a"}, [F32, F16]),
        ({"keep": "/second"}, [F16, F32]),
        ({"keep_op": "MatMul"}, [F32, F32]),
    ],
)
async def test_keep_holds_tensors_nodes_and_operators(options, expected, out):
    model = two_layers()
    model.graph.node[-1].name = "/second"
    assert list(stored(await converted(model, out, **options)).values()) == expected


async def test_weights_only_stores_half_and_computes_in_float32(out):
    result = await converted(two_layers(), out, weights_only=True)
    assert stored(result) == {"a": F16, "b": F16}
    assert {half.types_of(result)[n.output[0]] for n in result.graph.node} == {F32}


async def test_tied_weights_stay_tied(tmp_path, out):
    report = await convert(write_case(tmp_path, "tied_weights"), out, dtype="fp16")
    assert report.files[1].tensors == 3


async def test_half_options_need_a_dtype(out):
    with pytest.raises(SettingsError, match="`weights_only` needs `dtype`"):
        await convert(two_layers(), out, weights_only=True)


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("f4", "f2"),
        ("f4", ml_dtypes.bfloat16),
        ("f2", ml_dtypes.bfloat16),
        (ml_dtypes.bfloat16, "f2"),
    ],
)
async def test_values_round_to_nearest_even_and_finite_ones_saturate(source, target, out):
    source, target = np.dtype(source), np.dtype(target)
    # Every upper half, with the lower halves on and around both types' ties.
    lows = np.uint32([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    highs = np.arange(2**16, dtype=np.uint32)[:, None]
    values = (
        (highs << 16 | lows).view(source)
        if source == "f4"
        else highs.astype("u2").repeat(10, 1).view(source)
    )
    kind = helper.np_dtype_to_tensor_dtype(source)
    shapes = {"x": (kind, [1, 2**16])}, {"y": (kind, [1, 10])}
    values = np.roll(values, 2**15 - 0x3C00, axis=0)  # Planning sees the middle, and that must fit.
    nodes = chain("t = Tanh x \n h = MatMul t w \n y = MatMul h last")
    weights = [tensor("w", values, source), tensor("last", np.eye(10), source)]
    model = model_of(nodes, weights, *shapes)
    report = await convert(model, out, dtype="fp16" if target == "f2" else "bf16")

    with np.errstate(all="ignore"):
        wide, limit = values.astype("f4"), np.float32(ml_dtypes.finfo(target).max)
        expected = np.where(np.isfinite(wide), wide.clip(-limit, limit), wide).astype(target)
        actual, is_number = arrays_of(report.model)["w"], ~np.isnan(wide)
        np.testing.assert_equal(actual.view("u2")[is_number], expected.view("u2")[is_number])
        assert np.isnan(actual.astype("f4")[~is_number]).all()
        beyond = np.count_nonzero(np.isfinite(wide) & (abs(wide) > limit))
    assert sum(finding.count for finding in report.changed) == beyond


async def test_interrupted_cast_resumes_to_the_same_bytes(source, tmp_path, out):
    def job(folder, stop=""):
        gate = Map(lambda chunk: 1 / 0 if chunk.tensor.name == stop else None, identity=1)
        stages = Loader(source, chunk_size="16KiB"), gate, Cast(), Split("300kB"), Writer(folder)
        return Pipeline(*stages, max_memory="32KiB").run()

    with pytest.raises(ZeroDivisionError):
        await job(out, "w3")
    assert (await job(out)).effort.bytes_resumed >= 750_000
    await job(tmp_path / "clean")
    assert contents(out) == contents(tmp_path / "clean")


@pytest.mark.parametrize(("dtype", "as_weights"), [("fp16", True), ("bf16", True), ("fp16", False)])
def test_sample_of_onnxs_operator_cases(dtype, as_weights, tmp_path):
    def is_heavy(case):
        return any(operator_of("", n.op_type).heavy for n in half.nodes_of(case.model))

    # Constants that no layer reads have nothing to convert.
    cases = [case for case in operator_cases() if is_heavy(case) or not as_weights]
    sample = random.Random(f"{dtype}{as_weights}").sample(cases, 60 if as_weights else 150)
    outcomes = [check_cast(c, dtype, tmp_path / str(i), as_weights) for i, c in enumerate(sample)]
    assert sum(outcome.startswith("converted") for outcome in outcomes) > 25


STEPS = [
    "MatMul {} w",
    "MatMul {} t",
    "Add {} {}",
    "Mul {} {}",
    "Add {} c",
    "Tanh {}",
    "Softmax {}",
]
STEPS += ["Relu {}", "Identity {}", "Mul {} s", "LayerNormalization {} c", "Sin {}", "Cast", "If"]


@settings(max_examples=150)
@given(st.data())
def test_random_graphs_convert_tidily_closely_and_once(tmp_path_factory, data):
    names, nodes = ["x"], chain("t = Transpose w")
    for index in range(data.draw(st.integers(1, 12))):
        step, name = data.draw(st.sampled_from(STEPS)), f"v{index}"
        a, b = (data.draw(st.sampled_from(names[::-1])) for _ in "ab")
        if step == "Cast":
            nodes += [
                node("Cast", [a], [f"{name}h"], to=F16),
                node("Cast", [f"{name}h"], [name], to=F32),
            ]
        elif step == "If":
            bodies = {
                "then": chain(f"{name}then = MatMul {a} w"),
                "else": [node("Cast", [b], [f"{name}else"], to=F32)],
            }
            branches = {
                f"{k}_branch": helper.make_graph(v, k, [], [info(name + k, F32, [4, WIDTH])])
                for k, v in bodies.items()
            }
            nodes.append(node("If", ["flag"], [name], **branches))
        else:
            nodes += chain(f"{name} = {step.format(a, b)}")
        names.append(name)
    used = {name for n in half.nodes_of(model_of(nodes)) for name in n.input}
    outputs = {
        name: [4, WIDTH] for name in names[1:] if name not in used or data.draw(st.booleans())
    }
    constants = [weight("w"), weight("c", 5, [WIDTH]), tensor("s", 0.7)]
    model = model_of(nodes, constants, ROWS[0] | {"flag": (TensorProto.BOOL, [])}, outputs)
    options = data.draw(
        st.sampled_from([{}, {"convert_io": True}, {"keep": "v1"}, {"weights_only": True}])
    )

    out = tmp_path_factory.mktemp("random")
    report = convert_sync(model, out, dtype="fp16", **options)
    half.assert_tidy(onnx.load(report.model), model)
    feeds = {
        "x": (X["x"] / 2).astype("f2").astype("f4"),
        "flag": np.array(data.draw(st.booleans())),
    }
    expected = reference.session(model, optimise=False).run(None, feeds)
    feeds["x"] = feeds["x"].astype("f2" if "convert_io" in options else "f4")
    actual = [values.astype("f4") for values in half.run_strictly(report.model, **feeds)]
    half.assert_close(actual, expected, 0.02)
    again = convert_sync(report.model, out / "again", dtype="fp16", **options)
    assert again.model.read_bytes() == report.model.read_bytes()
