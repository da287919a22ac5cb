import numpy as np
from onnx import TensorProto

from convert_large import convert
from convert_large.pipeline import Finding
from tests import reference
from tests.cases import write_case
from tests.models import arrays_of, holding, model_of, node, save, tensor


async def test_report_gives_name_count_and_largest_value_across_chunks(out):
    values = np.zeros(5_000_000, np.float32)
    values[[0, 1, 3_000_000, -1]] = 7e4, np.inf, -9e6, 8e4
    report = await convert(holding({"w": values, "fine": np.float32([65504, -65504])}), out)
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
    report = await convert(holding(arrays), out, keep=["head.*", "layer[0]", "typo"])

    assert [values[0] for values in arrays_of(report.model).values()] == [1e6, 1e6, 65504, 65504]
    assert [(f.tensor, f.reason) for f in report.left_alone] == [
        ("head.w", "--keep"),
        ("layer[0]", "--keep"),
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
    result = arrays_of((await convert(source, out)).model)["w"]
    assert (result.view(np.uint32)[0], result[1]) == (0x7F800001, 65504)
