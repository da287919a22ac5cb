"""Quantized models are judged by the weights that onnxruntime really computes with."""

import asyncio
import random

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper

from convert_large import ModelError, SettingsError, compare, convert, verify
from convert_large.pipeline import Advanced, Map, Pipeline
from convert_large.pipeline.graph.opsets import raise_opset
from convert_large.stages import Loader, Quantize, Split, Writer
from convert_large.stages.quantize.packing import laid_out, round_blocks
from convert_large.stages.quantize.scheme import Layout, Scheme
from tests import half, reference
from tests.cases import VALID, write_case
from tests.models import (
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
from tests.operator_cases import (
    RANDOM,
    is_applicable,
    operator_cases,
    outputs_if_runnable,
    with_weights,
)

USES = {
    "MatMul": lambda w: (chain("y = MatMul x w"), w),
    "Gemm": lambda w: ([node("Gemm", ["x", "w"], ["y"])], w),
    "Gemm, transposed": lambda w: ([node("Gemm", ["x", "w"], ["y"], transB=1)], w.T),
    "Transpose": lambda w: (chain("t = Transpose w \n y = MatMul x t"), w.T),
    "Gather": lambda w: (chain("y = Gather w x"), w.T),
}


def revealing(use, matrix, opset=21):
    """Return a model whose output for its feeds is the matrix, with blocks down its columns."""
    nodes, stored = USES[use](matrix)
    kind, (inner, outer) = helper.np_dtype_to_tensor_dtype(matrix.dtype), matrix.shape
    x = np.arange(outer) if use == "Gather" else np.eye(inner, dtype=matrix.dtype)
    inputs = {"x": (helper.np_dtype_to_tensor_dtype(x.dtype), list(x.shape))}
    outputs = {"y": (kind, [outer, inner] if use == "Gather" else [inner, outer])}
    return model_of(nodes, [tensor("w", stored, matrix.dtype)], inputs, outputs, opset), {"x": x}


def revealed(use, path, feeds, optimise=True):
    (y,) = reference.session(path, optimise).run(None, feeds)
    return (y.T if use == "Gather" else y).astype(np.float64)


def plainly_rounded(matrix, bits, block):
    """Round each block to the nearest of the steps that span its range and zero."""
    result = matrix.astype(np.float64)
    for part in np.split(result, range(block, len(result), block)):
        low, high = part.min(0, initial=0), part.max(0, initial=0)
        scale = np.where(high > low, (high - low) / (2**bits - 1), 1)
        zero = np.rint(-low / scale)
        part[:] = ((np.rint(part / scale) + zero).clip(0, 2**bits - 1) - zero) * scale
    return result


@settings(max_examples=200)
@given(
    st.sampled_from(list(USES)),
    st.integers(40, 300),
    st.integers(9, 70),
    st.fixed_dictionaries(
        {
            "dtype": st.sampled_from(["int4", "int8"]),
            "block_size": st.sampled_from([16, 32, 64]),
            "symmetric": st.booleans(),
            "target": st.sampled_from([None, "onnx", "onnxruntime"]),
        }
    ),
    st.sampled_from([4096, 2**23]),
)
def test_onnxruntime_computes_with_weights_as_close_as_reported(
    tmp_path_factory, use, inner, outer, options, chunk_size
):
    matrix = np.random.default_rng([inner, outer]).standard_normal((inner, outer), np.float32)
    matrix[: options["block_size"], 3] = 0
    model, feeds = revealing(use, matrix, opset=17)
    stages = Loader(model, chunk_size=chunk_size), Quantize(uniform_bits=True, **options), Split()
    report = asyncio.run(Pipeline(*stages, Writer(tmp_path_factory.mktemp("q"))).run())
    onnx.checker.check_model(report.model, full_check=True)
    domains = {n.domain for n in onnx.load(report.model).graph.node}
    assert ("com.microsoft" in domains) == (options["target"] != "onnx" and use != "Gather")

    actual = revealed(use, report.model, feeds, optimise=options["target"] != "onnx")
    error = np.linalg.norm(actual - matrix) / np.linalg.norm(matrix)
    (finding,) = report.changed
    assert (finding.tensor, finding.count, finding.error) == (
        "w",
        matrix.size,
        pytest.approx(error, 1e-3),
    )
    plain = plainly_rounded(matrix, int(options["dtype"][3:]), options["block_size"])
    plain_error = np.linalg.norm(plain - matrix) / np.linalg.norm(matrix)
    assert error < plain_error * (1.4 if options["symmetric"] else 1.1)
    assert not actual[: options["block_size"], 3].any()


async def test_int4_beats_plain_rounding(out):
    matrix = np.random.default_rng(0).standard_normal((512, 256), np.float32)
    model, feeds = revealing("MatMul", matrix)
    actual = revealed("MatMul", (await convert(model, out, dtype="int4")).model, feeds)
    assert np.linalg.norm(actual - matrix) < 0.99 * np.linalg.norm(
        plainly_rounded(matrix, 4, 32) - matrix
    )


@pytest.mark.parametrize("scale", [1e-42, 1e-30, 1e37])
async def test_extreme_magnitudes_stay_finite_and_close(scale, out):
    matrix = (np.random.default_rng(0).standard_normal((64, 32)) * scale).astype(np.float32)
    model, feeds = revealing("MatMul", matrix)
    actual = revealed("MatMul", (await convert(model, out, dtype="int4")).model, feeds)
    assert abs(actual - matrix).max() < max(scale / 2, 1e-37)


@pytest.mark.parametrize("use", ["MatMul", "Transpose", "Gather"])
@pytest.mark.parametrize("dtype", ["f2", ml_dtypes.bfloat16])
async def test_half_sources_run_on_the_cpu_and_fp16_ones_stay_so(dtype, use, out):
    matrix = np.random.default_rng(0).standard_normal((96, 40)).astype(dtype)
    model, feeds = revealing(use, matrix)
    report = await convert(model, out, dtype="int8")
    assert arrays_of(report.model)["w_scales"].dtype == ("f2" if dtype == "f2" else "f4")
    reference.session(report.model)
    assert (await compare(model, report.model, feeds, min_cosine=0.9999)).failures == ()


@pytest.mark.parametrize("target", [None, "onnx"])
async def test_gemm_keeps_its_factors_bias_and_transposed_input(target, out):
    gemm = node("Gemm", ["x", "w", "c"], ["y"], alpha=0.5, beta=3.0, transA=1, transB=1)
    model = model_of([gemm], [weight("w"), weight("c", shape=[WIDTH])], {"x": [WIDTH, 4]}, ROWS[1])
    report = await convert(model, out, dtype="int8", target=target)
    assert (await compare(model, report.model, min_cosine=0.9999)).failures == ()


def language_model():
    nodes = chain("""
        e = Gather table ids
        q = MatMul e wq
        k = MatMul e wk
        v = MatMul e wv
        kt = Transpose k
        scores = MatMul q kt
        p = Softmax scores
        seen = MatMul p v
        o = MatMul seen wo
        h = Add e o
        unit = LayerNormalization h gamma
        head = Transpose table
        logits = MatMul unit head
    """)
    constants = [weight("table", 4, (500, WIDTH)), *map(weight, ["wq", "wk", "wv", "wo"])]
    constants.append(tensor("gamma", np.ones(WIDTH)))
    return model_of(nodes, constants, {"ids": (TensorProto.INT64, [20])}, {"logits": [20, 500]}, 18)


@pytest.mark.parametrize("options", [{}, {"compute": "fp16"}, {"target": "onnx"}])
async def test_tied_table_and_values_get_8_bits_and_the_table_is_stored_once(options, out):
    report = await convert(language_model(), out, dtype="int4", **options)
    bits = {finding.tensor: finding.action[-1] for finding in report.changed}
    assert bits == {"table": "8", "wq": "4", "wk": "4", "wv": "8", "wo": "4"}
    arrays = arrays_of(report.model)
    assert sum(array.size >= 500 * WIDTH for array in arrays.values()) == 1
    assert arrays["wq_scales"].dtype == ("f2" if "compute" in options else "f4")
    onnx.checker.check_model(report.model, full_check=True)
    reference.session(report.model)
    assert (
        await compare(language_model(), report.model, min_cosine=0.99, max_kl=0.1)
    ).failures == ()
    assert (await verify(out)).ok


async def test_packed_kernels_read_initializers_with_nothing_to_fold(out):
    report = await convert(language_model(), out, dtype="int4")
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(out / "optimised.onnx")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    onnxruntime.InferenceSession(report.model, options)
    graph = onnx.load(out / "optimised.onnx", load_external_data=False).graph
    packed = {t.name for t in graph.initializer if t.data_type == TensorProto.UINT8}
    # No norm comes before the values' 8 bits, so they are two exact products.
    assert sum(n.op_type == "MatMulNBits" and n.input[1] in packed for n in graph.node) == 6
    assert any(n.op_type == "Gather" and n.input[0] in packed for n in graph.node)


@pytest.mark.parametrize("target", [None, "onnx"])
@pytest.mark.parametrize("name", VALID)
async def test_valid_case_quantizes(name, target, tmp_path, out):
    source = write_case(tmp_path, name)
    report = await convert(source, out, dtype="int8", target=target)
    if reference.passes_checker(reference.normalised(source)):
        onnx.checker.check_model(reference.normalised(report.model), full_check=True)
    if name in (
        "if_branches",
        "scan_body",
        "function_attributes",
        "constant_nodes",
        "tied_weights",
    ):
        assert report.changed
        assert not report.left_alone
    if (inputs := source.with_name("inputs.npz")).exists():
        reference.session(report.model).run(None, dict(np.load(inputs)))
        assert (await compare(source, report.model, inputs)).failures == ()


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
async def test_weight_that_is_not_finite_is_an_error_that_points_to_keep(bad, out):
    matrix = np.ones((64, 64), np.float32)
    matrix[40, 7] = bad
    with pytest.raises(ModelError, match=r"'w'.*keep='w'"):
        await convert(revealing("MatMul", matrix)[0], out, dtype="int4")
    assert not (out / "model.onnx").exists()


async def test_report_lists_what_was_skipped_and_why(out):
    nodes = chain(
        "a1 = MatMul x a \n b1 = MatMul a1 b \n c1 = MatMul left b1 \n y = MatMul c1 thin"
    )
    constants = [
        weight("a"),
        weight("b", shape=(WIDTH, 2)),
        weight("left", shape=(4, 4)),
        weight("thin", shape=(2, WIDTH)),
    ]
    report = await convert(model_of(nodes, constants, *ROWS), out, dtype="int4", keep="a")
    assert {finding.tensor: finding.reason for finding in report.left_alone} == {
        "a": "`keep`",
        "left": "being read by MatMul in a way that needs floats",
        "thin": "being too small to gain",
    }


async def test_interrupted_run_resumes_to_the_same_bytes_and_report(source, tmp_path, out):
    def job(stop=""):
        gate = Map(lambda chunk: 1 / 0 if chunk.tensor.name == stop else None, identity=1)
        stages = Loader(source, chunk_size="16KiB"), gate, Quantize(), Split("50kB", 0), Writer(out)
        return Pipeline(*stages, max_memory="120KiB").run()

    expected, files = await job(), contents(out)
    out.rename(tmp_path / "clean")
    with pytest.raises(ZeroDivisionError):
        await job("w3")
    report = await job()
    assert report.effort.bytes_resumed > 0
    assert (report, contents(out)) == (expected, files)


@pytest.mark.parametrize(
    "options", [{"block_size": 48}, {"weights_only": True}, {"compute": "int8"}]
)
async def test_impossible_options_are_refused(options, out):
    with pytest.raises(SettingsError, match=next(iter(options))):
        await convert(language_model(), out, dtype="int4", **options)


def test_raising_the_opset_keeps_results_and_loses_nothing():
    old = [
        case for case in operator_cases() if any(o.version < 21 for o in case.model.opset_import)
    ]
    raised = 0
    for case in random.Random(0).sample(old, 200):
        model = with_weights(case)
        expected = outputs_if_runnable(model) if model and is_applicable(model) else None
        if expected is not None and not any(word in case.name for word in RANDOM):
            model.graph.node[0].doc_string = "mine"
            raise_opset(model, 21)
            onnx.checker.check_model(model, full_check=True)
            half.assert_close(reference.session(model).run(None, {}), expected, 1e-3)
            assert any(n.doc_string == "mine" for n in model.graph.node)
            raised += 1
    assert raised > 100


@pytest.mark.parametrize("shape", [[2, 3, WIDTH], None])
async def test_operators_that_changed_meaning_survive_the_rise(shape, out):
    nodes = [
        *chain("h = MatMul x w"),
        node("Softmax", ["h"], ["p"], axis=1),
        node("Split", ["p"], ["a", "b"], axis=0),
        node("Unsqueeze", ["a"], ["u"], axes=[0]),
        node("ReduceMean", ["u"], ["m"], axes=[2]),
        node("Clip", ["m"], ["y"], min=0.01),
    ]
    model = model_of(nodes, [weight("w")], {"x": shape}, {"y": None}, opset=9)
    report = await convert(model, out, dtype="int8", target="onnx")
    feeds = {"x": np.random.default_rng(0).standard_normal((2, 3, WIDTH), np.float32)}
    assert (await compare(model, report.model, feeds, min_cosine=0.9999)).failures == ()
    assert reference.session(report.model).run(None, feeds)[0].shape == (1, 1, 1, WIDTH)


async def test_progress_names_the_source_weight_and_not_its_parts(source, out):
    events = []
    await convert(source, out, dtype="int4", max_memory="400KiB", listeners=[events.append])
    named = {event.tensor for event in events if isinstance(event, Advanced)}
    assert len(named) > 1
    assert named <= {tensor.name for tensor in onnx.load(source).graph.initializer}


@pytest.mark.parametrize(
    ("options", "expected"), [({}, {"logits"}), ({"round_activations": False}, set())]
)
async def test_only_products_behind_a_norm_round_their_input(options, expected, out):
    report = await convert(language_model(), out, dtype="int4", **options)
    nodes = onnx.load(report.model).graph.node
    assert {
        n.output[0] for n in nodes for a in n.attribute if a.name == "accuracy_level"
    } == expected
    assert (await compare(language_model(), report.model)).failures == ()


async def test_weights_that_were_all_inputs_leave_them_with_a_note(out):
    model = model_of(
        chain("y = MatMul x a"), [weight("a")], ROWS[0] | {"a": [WIDTH, WIDTH]}, ROWS[1]
    )
    report = await convert(model, out, dtype="int4")
    assert [finding.tensor for finding in report.changed] == ["a"]
    assert "'a', are inputs no more" in report.notices[0]


async def test_values_of_a_fused_projection_get_8_bits(out):
    nodes = [*chain("all = MatMul x w"), node("Split", ["all"], [*"qkv"], axis=1, num_outputs=3)]
    nodes += chain("t = Transpose k \n s = MatMul q t \n p = Softmax s \n y = MatMul p v")
    model = model_of(nodes, [weight("w", shape=(WIDTH, 3 * WIDTH))], *ROWS)
    report = await convert(model, out, dtype="int4")
    assert {f.action[-1]: f.count for f in report.changed} == {"4": 2 * WIDTH**2, "8": WIDTH**2}
    assert (await compare(model, report.model)).failures == ()


@pytest.mark.parametrize("chunk_size", [4096, 2**23])
async def test_inputs_that_a_norm_makes_large_get_the_smaller_errors(chunk_size, out):
    gain, matrix = np.where(np.arange(256) % 37 == 0, 30, 1), weight("w", shape=(256, 256))
    nodes = chain("unit = LayerNormalization x gain \n y = MatMul unit w")
    model = model_of(nodes, [tensor("gain", gain), matrix], {"x": [256, 256]}, {"y": [256, 256]})
    stages = Loader(model, chunk_size=chunk_size), Quantize(), Writer(out)
    converted = onnx.load((await Pipeline(*stages).run()).model)
    converted.graph.node[0].CopyFrom(node("Identity", ["x"], ["unit"]))
    (actual,) = reference.session(converted).run(None, {"x": np.eye(256, dtype="f4")})
    errors = np.square(actual - onnx.numpy_helper.to_array(matrix)).mean(1)
    assert errors[gain > 1].mean() < 0.7 * errors[gain == 1].mean()


@pytest.mark.parametrize("dtype", ["f2", ml_dtypes.bfloat16])
def test_kernel_reads_every_finite_half_value_exactly(dtype):
    values = np.arange(2**16, dtype="u2").view(dtype)
    with np.errstate(invalid="ignore"):
        rows = values[np.isfinite(values)].reshape(-1, 32)
    scheme = Scheme(rows.shape, 1, 8, 32, False, Layout.PACKED, TensorProto.FLOAT)
    blocks = (round_blocks(r, 0, scheme, {}) for r in (rows, rows.astype("f4")))
    np.testing.assert_equal(*(laid_out(some, 32, scheme) for some in blocks))


@pytest.mark.parametrize("target", [None, "onnx"])
@pytest.mark.parametrize("tied", [False, True])
async def test_quantizing_twice_changes_nothing_more(tied, target, tmp_path):
    random, width = np.random.default_rng(0), 1024  # Its table has 32 scales to a row.
    constants = [tensor(name, random.standard_normal((512, width)) / 30) for name in "te"]
    text = "r = Gather e x \n n = LayerNormalization r g \n h = Transpose {} \n y = MatMul n h"
    shapes = {"x": (TensorProto.INT64, [4])}, {"y": [4, 512]}
    model = model_of(
        chain(text.format("te"[tied])), [*constants[tied:], tensor("g", np.ones(width))], *shapes
    )
    first = await convert(model, tmp_path / "first", dtype="int4", target=target)
    second = await convert(first.model, tmp_path / "second", dtype="int4", target=target)
    assert (bool(first.changed), second.changed) == (True, ())
