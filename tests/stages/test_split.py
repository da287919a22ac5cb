import numpy as np
import onnx
import pytest

from convert_large import SettingsError, convert
from convert_large.pipeline import Plan
from convert_large.stages import Split
from tests import reference
from tests.cases import write_case
from tests.models import holding, model_of, node


def planned(sizes, **options):
    """Lay out tensors of the given byte sizes, which need no values for that."""
    protos = [onnx.TensorProto(name=f"t{i}", data_type=2, dims=[n]) for i, n in enumerate(sizes)]
    Split(**options).plan(plan := Plan(model_of([], protos)))
    return plan


def test_defaults_are_qefficients():
    plan = planned([1024, 1025, 6 * 2**30, 4 * 2**30 - 65536, 2000])
    assert [tensor.address for tensor in plan.tensors] == [
        None,
        ("model_0.onnx.data", 0),
        ("model_0.onnx.data", 65536),
        ("model_0.onnx.data", 6 * 2**30 + 65536),
        ("model_1.onnx.data", 0),
    ]
    assert plan.shards == {"model_0.onnx.data": 10 * 2**30, "model_1.onnx.data": 2000}


def test_oversized_tensor_gets_a_shard_of_its_own():
    plan = planned([2000, 50_000, 2000], max_shard_size="20kB")
    assert list(plan.shards.values()) == [2000, 50_000, 2000]
    assert "'t1'" in plan.notices[0]


def test_browser_shards_have_its_names_size_and_count():
    plan = planned([2**30, 2**30 - 2**21, 2000], naming="transformers-js")
    assert plan.shards == {"model.onnx_data": 0x7FE00000, "model.onnx_data_1": 2000}
    with pytest.raises(SettingsError, match="at most 100"):
        planned([2000] * 101, naming="transformers-js", max_shard_size=2000)


async def test_tied_weights_are_written_once_and_both_reported(tmp_path, out):
    report = await convert(write_case(tmp_path, "tied_weights"), out)
    kernel, _, tied, _ = onnx.load(report.model, load_external_data=False).graph.initializer
    assert reference.reference_of(kernel) == reference.reference_of(tied)
    assert report.files[1].size == 3 * 4096
    assert {"kernel", "tied"} <= {finding.tensor for finding in report.changed}


async def test_equal_values_in_different_places_stay_apart(out):
    report = await convert(holding(dict.fromkeys("ab", np.ones(1024, np.float32))), out)
    assert report.files[1].size == 2 * 4096


async def test_large_attribute_of_a_kernel_stays_where_the_kernel_can_read_it(out):
    keys = onnx.numpy_helper.from_array(np.arange(1000, dtype=np.float32) * 100)
    encode = node(
        "LabelEncoder",
        ["x"],
        ["y"],
        domain="ai.onnx.ml",
        keys_tensor=keys,
        values_tensor=keys,
        default_float=-1.0,
    )
    model = model_of([encode])
    model.opset_import[1].version = 4
    report = await convert(model, out)
    assert reference.session(report.model).run(None, {"x": np.float32([99_900])}) == [99_900]
