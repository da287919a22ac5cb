"""Calibrated models are judged in onnxruntime, on other inputs, beside plainly rounded ones."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

from convert_large import ModelError, convert, verify
from convert_large.pipeline.execution import held, sweep
from convert_large.stages.quantize.calibration import moments
from tests.models import contents, model_of, node, save, tensor, weight
from tests.stages.calibration.models import (
    WIDE,
    WIDER,
    error,
    gain,
    gated,
    mixture,
    network,
    rows,
    saved_rows,
    with_branches,
)


async def both(model, folder, inputs=None, dtype="int4", **options):
    plain = await convert(model, folder / "plain", dtype=dtype, **options)
    inputs = saved_rows(folder) if inputs is None else inputs
    return plain, await convert(model, folder / "out", dtype=dtype, calibrate=inputs, **options)


def nodes_of(report, op):
    return [n for n in onnx.load(report.model).graph.node if n.op_type == op]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": "int8", "round_activations": False},
        {"symmetric": True},
        {"block_size": 64},
        {"target": "onnx"},
        {"compute": "fp16"},
        {"split": False},
    ],
    ids=str,
)
async def test_error_falls_by_half_at_the_same_size(options, tmp_path):
    model = network(*gated())
    plain, calibrated = await both(model, tmp_path, **options)
    assert error(model, calibrated.model) < 0.5 * error(model, plain.model)
    assert calibrated.size < 1.02 * plain.size
    onnx.checker.check_model(calibrated.model, full_check=True)
    assert (await verify(tmp_path / "out")).ok
    assert not [name for name in contents(tmp_path / "out") if name.startswith(".")]


@settings(max_examples=25)
@given(
    inner=st.integers(40, 200),
    outer=st.integers(20, 70),
    use=st.sampled_from(["MatMul", "Gemm", "transA", "transB"]),
    block=st.sampled_from([16, 32, 64]),
    dtype=st.sampled_from(["int4", "int8"]),
    stored=st.sampled_from(["f4", "f2"]),
)
async def test_report_gives_the_error_that_onnxruntime_shows(
    inner, outer, use, block, dtype, stored, tmp_path_factory
):
    folder, matrix = (
        tmp_path_factory.mktemp("case"),
        np.random.default_rng(0).normal(0, 0.1, (inner, outer)),
    )
    fields = {} if use == "MatMul" else {"alpha": 0.5} | ({} if use == "Gemm" else {use: 1})
    nodes = [node("Transpose" if use == "transA" else "Identity", ["x"], ["t"])]
    nodes += [node("MatMul" if use == "MatMul" else "Gemm", ["t", "w"], ["y"], **fields)]
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(stored))
    shapes = {"x": (kind, ["batch", inner])}, {"y": (kind, ["batch", outer])}
    model = model_of(nodes, [tensor("w", matrix.T if use == "transB" else matrix, stored)], *shapes)
    with pytest.MonkeyPatch.context() as patch:  # Several panels, bands and files.
        patch.setattr(moments, "PANEL", 64)
        patch.setattr(sweep, "BAND", 6000)
        patch.setattr(held, "IN_MEMORY", 5000)
        options = {"block_size": block, "round_activations": False}
        plain, report = await both(model, folder, {"x": rows(3000, inner)}, dtype, **options)
    feeds = {"x": rows(1000, inner, seed=1).astype(stored)}
    for finding in report.changed:
        assert finding.count == matrix.size
        assert finding.output_error == pytest.approx(
            error(model, report.model, feeds), rel=0.25, abs=4e-4
        )
        assert finding.plain_output_error == pytest.approx(
            error(model, plain.model, feeds), rel=0.25
        )
        assert finding.output_error < 0.7 * finding.plain_output_error
    assert len(report.changed) == len(plain.changed)


NORM = "n = LayerNormalization x gain bias"
FOLDS = {
    "into a norm": (f"{NORM} \n y = MatMul n w", (), 0),
    "into a gain and a bias": ("m = Mul x gain \n n = Add m bias \n y = MatMul n w", (), 0),
    "through a Relu": (
        f"{NORM} \n a = MatMul n v \n b = Add a bias2 \n r = Relu b \n y = MatMul r w",
        (),
        0,
    ),
    "into a Gemm": (f"{NORM} \n a = Gemm n v bias2 \n y = MatMul a w", (), 0),
    "for siblings": (f"{NORM} \n a = MatMul n v \n b = MatMul n w \n y = Mul a b", (), 0),
    "not into an input": ("a = MatMul x v \n b = MatMul x w \n y = Mul a b", (), 1),
    "not through a Tanh": (f"{NORM} \n t = Tanh n \n y = MatMul t w", (), 1),
    "not into a skip": (f"{NORM} \n a = MatMul n w \n y = Add a n", (), 1),
    "not into an output": (f"{NORM} \n y = MatMul n w", ("n",), 1),
    "not into a shared gain": (f"{NORM} \n a = MatMul n w \n y = Mul a gain", (), 1),
    "not into a square": ("m = Mul x gain \n s = Mul m m \n y = MatMul s w", (), 1),
    "not past a bias alone": ("n = Add x bias \n y = MatMul n w", (), 1),
}


@pytest.mark.parametrize("case", FOLDS)
async def test_factors_fold_only_where_nothing_else_notices(case, tmp_path):
    text, outputs, muls = FOLDS[case]
    constants = [*map(gain, ["gain", "bias", "bias2"]), *(weight(n, 1, (WIDE, WIDE)) for n in "vw")]
    model = network(text, [c for c in constants if f" {c.name} " in f"{text} "], more=outputs)
    plain, report = await both(model, tmp_path, dtype="int8", round_activations=False)
    assert len(nodes_of(report, "Mul")) - len(nodes_of(plain, "Mul")) == muls
    assert error(model, report.model) < error(model, plain.model) < 0.02
    assert all(error(model, report.model, output=1) == 0 for _ in outputs)


async def test_a_kept_gain_stays_as_it_is(tmp_path):
    _, report = await both(model := network(*gated()), tmp_path, keep="gain")
    gains = [
        t for m in (model, onnx.load(report.model)) for t in m.graph.initializer if t.name == "gain"
    ]
    assert gains[0].raw_data == gains[1].raw_data


@pytest.mark.parametrize("count", [1, 5, 30, "repeated", "zeros", "with NaN"])
async def test_poor_data_does_no_harm(count, tmp_path):
    special = {"repeated": rows(3).repeat(500, 0), "zeros": rows(500) * 0}
    special["with NaN"] = np.concatenate([rows(500), rows(1) * np.nan])
    model, x = network(*gated()), special[count] if count in special else rows(count)
    plain, report = await both(model, tmp_path, {"x": x}, round_activations=False)
    assert error(model, report.model) < 1.1 * error(model, plain.model)


@pytest.mark.parametrize(("year", "level"), [(0, [4]), (2000, [])])
async def test_only_products_that_bear_it_round_their_input(year, level, tmp_path):
    matrix = np.random.default_rng(0).standard_normal((WIDE, WIDE))
    x = np.random.default_rng(1).standard_normal((900, WIDE), np.float32)
    x[:, ::32] += year
    report = await convert(
        network("y = MatMul x w", [tensor("w", matrix)]), tmp_path, dtype="int4", calibrate={"x": x}
    )
    (product,) = nodes_of(report, "MatMulNBits")
    assert [a.i for a in product.attribute if a.name == "accuracy_level"] == level


@pytest.mark.parametrize("activation", ["silu", "swiglu"])
async def test_fused_experts_gain_as_far_as_tokens_reach_them(activation, tmp_path):
    model = mixture(activation=activation)
    plain, report = await both(model, tmp_path, round_activations=False, uniform_bits=True)
    assert nodes_of(report, "QMoE")
    assert [f.output_error < 0.6 * f.plain_output_error for f in report.changed] == [True, True]
    assert error(model, report.model) < 0.6 * error(model, plain.model)

    paths = []  # Now the expert that no token reached takes them all.
    for number, each in enumerate([model, onnx.load(plain.model), onnx.load(report.model)]):
        next(t for t in each.graph.initializer if t.name == "leaning").CopyFrom(
            tensor("leaning", [0, 0, 0, 100])
        )
        paths.append(save(each, tmp_path / f"{number}.onnx"))
    assert error(paths[0], paths[2]) < 1.1 * error(paths[0], paths[1])


async def test_branch_that_did_not_run_gains_too(tmp_path):
    model = with_branches()
    plain, report = await both(model, tmp_path, saved_rows(tmp_path, cached=[False]))
    for cached in (False, True):
        feeds = {"x": rows(300, seed=1), "cached": np.array([cached])}
        assert error(model, report.model, feeds) < 0.5 * error(model, plain.model, feeds)


async def test_matrix_of_two_layers_is_rounded_plainly(tmp_path):
    model = network(
        "a = MatMul x w \n t = Tanh a \n y = MatMul t w", [weight("w", 1, (WIDE, WIDE))]
    )
    plain, report = await both(model, tmp_path)
    assert report.model.read_bytes() == plain.model.read_bytes()
    assert "changes nothing" in report.notices[0]


async def test_bf16_source_is_calibrated(tmp_path):
    source = network(*gated())
    half = await convert(source, tmp_path / "bf16", dtype="bf16", convert_io=True)
    exact = await convert(half.model, tmp_path / "exact", dtype="int8", keep="*")
    plain, report = await both(half.model, tmp_path)
    assert error(exact.model, report.model) < 0.5 * error(exact.model, plain.model)


async def test_weight_that_is_not_finite_is_named(tmp_path):
    model = network("y = MatMul x w", [tensor("w", np.full((WIDE, WIDER), np.inf))])
    with pytest.raises(ModelError, match="'w' holds NaN or infinity"):
        await convert(model, tmp_path / "out", dtype="int4", calibrate=saved_rows(tmp_path))
    assert not contents(tmp_path / "out")


async def test_a_few_examples_do_not_sacrifice_the_features_that_they_leave_idle(tmp_path):
    shapes = {"x": (1, ["batch", "patches", 128])}, {"y": (1, ["batch", "patches", 64])}
    matrix = np.random.default_rng(0).normal(0, 0.1, (128, 64))
    model = model_of([node("MatMul", ["x", "w"], ["y"])], [tensor("w", matrix)], *shapes)
    seen, unseen = np.random.default_rng(1).standard_normal((2, 4, 1000, 128), np.float32)
    seen[..., ::4] = 0
    plain, calibrated = await both(model, tmp_path, {"x": seen})
    feeds = {"x": unseen}
    assert error(model, calibrated.model, feeds) < 1.05 * error(model, plain.model, feeds)
