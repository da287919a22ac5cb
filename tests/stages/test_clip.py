import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from convert_large import convert
from convert_large.pipeline import Finding
from tests import processes, reference
from tests.cases import write_case
from tests.meanings.building import built
from tests.meanings.large_constants import MASKED, SPARED
from tests.models import arrays_of, chain, holding, model_of, node, save, tensor


async def test_report_gives_name_count_and_largest_value_across_chunks(out):
    values = np.zeros(5_000_000, np.float32)
    values[[0, 1, 3_000_000, -1]] = 7e4, np.inf, -9e6, 8e4
    model = holding({"w": values, "fine": np.float32([65504, -65504])})
    report = await convert(model, out, clip="all")
    assert report.changed == (Finding("w", "clipped", 3, -9e6),)


async def test_rotary_base_is_left_and_named_while_the_mask_is_clipped(out):
    nodes = [
        node("Constant", [], ["base"], value_float=500_000.0),
        node("Pow", ["base", "x"], ["frequencies"]),
        node("Mul", ["x", "mask"], ["y"]),
    ]
    outputs = {"frequencies": ["n"], "y": ["n"]}
    report = await convert(model_of(nodes, [tensor("mask", -3e38)], outputs=outputs), out)

    assert reference.session(report.model).run(None, {"x": np.float32([1])}) == [500_000, -65504]
    assert report.left_alone == (Finding("base", "left alone", 1, 500_000, "Pow input 0"),)


async def test_keep_takes_patterns_and_literal_names(out):
    arrays = {name: np.float32([1e6, 0]) for name in ("head.w", "layer[0]", "layer0x", "other")}
    report = await convert(holding(arrays), out, keep=["head.*", "layer[0]", "typo"], clip="all")

    assert [values[0] for values in arrays_of(report.model).values()] == [1e6, 1e6, 65504, 65504]
    assert [(f.tensor, f.reason) for f in report.left_alone] == [
        ("head.w", "`keep`"),
        ("layer[0]", "`keep`"),
    ]
    (notice,) = report.notices
    assert "'typo' matches nothing" in notice


async def test_keeping_one_of_two_tied_weights_unties_them(tmp_path, out):
    source = write_case(tmp_path, "tied_weights")
    report = await convert(source, out, keep="tied")
    reference.assert_converted(source, report.model, spare={"tied"})


async def test_signalling_nan_in_float_data_stays_bit_for_bit(tmp_path, out):
    bits = np.uint32([0x7F800001, 0x4F000000])
    proto = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[2])
    proto.MergeFromString(b"\x22\x08" + bits.tobytes())
    source = save(model_of([node("Neg", ["w"], ["y"])], [proto]), tmp_path / "m.onnx", False)
    result = arrays_of((await convert(source, out, clip="all")).model)["w"]
    assert (result.view(np.uint32)[0], result[1]) == (0x7F800001, 65504)


def large_values(path):
    arrays = map(onnx.numpy_helper.to_array, reference.tensors(onnx.load(path)))
    return sum(np.count_nonzero(abs(a) > 65504) for a in arrays if a.dtype == np.float32)


@pytest.mark.parametrize("build", SPARED + MASKED)
async def test_default_run_changes_no_result_and_leaves_no_mask(build, out):
    model, feeds = built(build)
    report = await convert(model, out)

    expected = reference.session(model).run(None, feeds)
    np.testing.assert_equal(reference.session(report.model).run(None, feeds), expected)
    assert large_values(report.model) == sum(finding.count for finding in report.left_alone)
    if build in MASKED:
        assert ({f.role for f in report.changed}, report.left_alone) == ({"mask"}, ())
    else:
        assert (report.changed, bool(report.left_alone)) == ((), True)


async def test_clip_all_cuts_what_the_default_spares(out):
    model, feeds = built(next(b for b in SPARED if b.__name__ == "offset_of_a_timestamp"))
    report = await convert(model, out, clip="all")
    (y,) = reference.session(report.model).run(None, feeds)
    np.testing.assert_equal(y, feeds["input0"] - 65504)


@pytest.mark.parametrize(
    ("lines", "shape"),
    [
        ("y = MatMul x w", (16, 16)),
        ("t = Transpose w \n y = Gemm x t", (16, 16)),
        ("y = Conv x w", (8, 8, 3, 3)),
        ("rows = Gather w x \n sum = Add rows x \n y = LayerNormalization sum x", (16, 16)),
        ("h = MatMul x x \n y = Add w h", (256,)),
        ("y = LayerNormalization x w", (256,)),
        ("root = Sqrt x \n unit = Div x root \n y = Mul unit w", (256,)),
    ],
)
@pytest.mark.parametrize(("count", "clipped"), [(2, True), (16, False)])
async def test_only_a_few_strays_are_clipped_in_weights(lines, shape, count, clipped, out):
    values = np.ones(shape)
    values.flat[:count] = 1e5
    report = await convert(model_of(chain(lines), [tensor("w", values)]), out)
    (finding,) = report.changed if clipped else report.left_alone
    assert (finding.count, finding.role) == (count, "weight")
    assert large_values(report.model) == (0 if clipped else count)


async def test_function_shared_by_a_mask_and_a_price_keeps_them_apart(out):
    imports = [helper.make_opsetid("", 21)]
    times = helper.make_function("local", "Times", "ab", "r", chain("r = Mul a b"), imports)
    nodes = [
        node("Times", ["x", "lowest"], ["mask"], domain="local"),
        node("Times", ["x", "price"], ["cost"], domain="local"),
        *chain("scores = Add x mask \n shares = Softmax scores \n y = Add shares cost"),
    ]
    constants = [tensor("lowest", -1e6), tensor("price", -1e6)]
    report = await convert(model_of(nodes, constants, functions=[times]), out)
    assert arrays_of(report.model) == {"lowest": -65504, "price": -1e6}


async def test_keeping_a_mask_keeps_what_it_is_compared_with(out):
    model, _ = built(next(b for b in MASKED if b.__name__ == "mask_compared_with_its_own_value"))
    assert not (await convert(model, out, keep="c1")).changed


async def test_tied_weights_with_different_roles_stay_tied_and_whole(tmp_path, out):
    model = onnx.load(source := write_case(tmp_path, "tied_weights"), load_external_data=False)
    model.graph.node[2].op_type = "Less"
    source.write_bytes(model.SerializeToString())
    report = await convert(source, out)
    assert report.files[1].tensors == 3
    assert {"kernel", "tied"} <= {finding.tensor for finding in report.left_alone}


async def test_long_chains_and_functions_that_call_themselves_are_no_obstacle(out):
    nodes = [node("Add", [f"v{i}", f"c{i}"], [f"v{i + 1}"]) for i in range(3000)]
    nodes.append(node("F", ["v3000"], ["y"], domain="local"))
    calls = [node("F", [a], [b], domain="local") for a, b in ("ab", "bc", "cr")]
    endless = helper.make_function("local", "F", "a", "r", calls, [])
    constants = [tensor(f"c{i}", 1e6) for i in range(3000)]
    report = await convert(model_of(nodes, constants, {"v0": [1]}, functions=[endless]), out)
    assert len(report.left_alone) == 3000


def test_summary_warns_of_clipped_weights_but_not_of_masks(source, tmp_path):
    shown = processes.run(source, tmp_path / "a").stdout
    assert "Results may change" in shown
    assert "--no-clip, or --keep for each, as in --keep 'w0'" in shown
    assert "Results may change" in processes.run("batch", source, tmp_path / "b").stdout
    shown = processes.run(source, tmp_path / "c", "--keep", "w*").stdout
    assert ("Clipped: 1 tensor" in shown, "may change" in shown) == (True, False)
