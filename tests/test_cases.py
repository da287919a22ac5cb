"""Every awkward model converts to the reference, and every broken one is refused."""

import numpy as np
import onnx
import pytest

from convert_large import ModelError, SettingsError, compare, convert, verify
from tests import half, reference
from tests.cases import INVALID, VALID, write_case
from tests.models import contents

SETTINGS = {
    "clip all": {"clip": "all"},
    "everything out": {"size_threshold": 0, "max_shard_size": "10kB", "clip": "all"},
    "one file": {"split": False, "clip": "all"},
    "browser, buffered": {"naming": "transformers-js", "clip": False, "direct_io": False},
}
# Their outputs themselves are beyond FP16, so converting the outputs cannot be right.
BEYOND_HALF = {
    "sparse_external",
    "scalars_and_empty",
    "dtypes_external",
    "dtypes_typed_fields",
    "special_values",
    "nan_beside_outlier",
}
# The outliers that are neither masks nor strays in learned weights.
SPARED = {
    "scalars_and_empty": {"scalar", "typed_scalar", "external_scalar"},
    "dtypes_external": {"float32"},
    "dtypes_typed_fields": {"float32"},
    "special_values": {"small", "large"},
    "nan_beside_outlier": {"w"},
    "constant_value_floats": {"floor"},
    "training_info": {"momentum"},
    "custom_domain": {"kernel", "Mix.tables"},
    "one_huge_tensor": {"table"},
}
STAYS_INLINE = {"large_shape_input", "strings", "sparse_inline", "sparse_external"}


def test_all_cases_are_registered():
    assert (len(VALID), len(INVALID)) == (44, 19)


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("name", VALID)
async def test_valid_case_matches_the_reference_and_runs(name, settings, tmp_path, out):
    source, options = write_case(tmp_path / "cases", name), SETTINGS[settings]
    before = contents(tmp_path / "cases")
    report = await convert(source, out, **options)

    clip = options["clip"]
    reference.assert_converted(source, report.model, clip)
    assert contents(tmp_path / "cases") == before
    assert (await verify(out)).ok
    assert {file.path.name: file.size for file in report.files} == {
        name: len(data)
        for name, data in contents(report.model.parent).items()
        if name != "model.manifest.json"
    }
    if (inputs := source.with_name("inputs.npz")).exists():
        feeds = dict(np.load(inputs))
        expected = reference.session(reference.normalised(source, clip)).run(None, feeds)
        np.testing.assert_equal(reference.session(report.model).run(None, feeds), expected)


@pytest.mark.parametrize("name", VALID)
async def test_default_run_clips_weights_wherever_they_lie_and_names_the_rest(name, tmp_path, out):
    report = await convert(source := write_case(tmp_path, name), out)
    assert {finding.tensor for finding in report.left_alone} == SPARED.get(name, set())
    if name not in ("constant_value_floats", "custom_domain"):  # The reference goes by name.
        reference.assert_converted(source, report.model, spare=SPARED.get(name, ()))


@pytest.mark.parametrize("name", VALID)
async def test_large_tensors_move_out_aligned_and_pass_the_checker(name, tmp_path, out):
    source = write_case(tmp_path, name)
    report = await convert(source, out)

    for tensor in reference.tensors(onnx.load(report.model, load_external_data=False)):
        if entries := reference.reference_of(tensor):
            assert list(entries) == ["location", "offset", "length"]
            length = int(entries["length"])
            assert length > 1024
            assert int(entries["offset"]) % (65536 if length >= 2**20 else 4096) == 0
        elif name not in STAYS_INLINE:
            assert len(reference.raw_bytes(tensor, out)) <= 1024
    if reference.passes_checker(reference.normalised(source)):
        onnx.checker.check_model(report.model, full_check=True)


@pytest.mark.parametrize("name", [name for name in VALID if not name.startswith("hub_cache")])
async def test_model_proto_converts_like_its_file_and_is_not_modified(name, tmp_path, out):
    source = write_case(tmp_path, name)
    model = onnx.ModelProto.FromString(source.read_bytes())
    before = model.SerializeToString()
    report = await convert(model, out, base_dir=source.parent, clip="all")

    assert model.SerializeToString() == before
    reference.assert_converted(source, report.model)


@pytest.mark.parametrize("options", [{}, {"weights_only": True}, {"convert_io": True}])
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("name", VALID)
async def test_valid_case_converts_to_half_precision(name, dtype, options, tmp_path, out):
    source = write_case(tmp_path, name)
    if (name, dtype) == ("initializers_as_inputs", "bf16"):
        with pytest.raises(SettingsError, match="the target onnx"):
            await convert(source, out, dtype=dtype, **options)
        return
    report = await convert(source, out, dtype=dtype, **options)

    if reference.passes_checker(reference.normalised(source)):
        half.assert_tidy(reference.normalised(report.model), reference.normalised(source))
    again = await convert(report.model, tmp_path / "again", dtype=dtype, **options)
    assert reference.normalised(again.model) == reference.normalised(report.model)
    if (inputs := source.with_name("inputs.npz")).exists():
        if dtype == "fp16":
            reference.session(report.model)
        # An outlier either stays float32, or saturates just as clipping the source would make it.
        originals = [reference.normalised(source, clip) for clip in (False, True)]
        results = [await compare(original, report.model, inputs) for original in originals]
        if not (options.get("convert_io") and name in BEYOND_HALF):
            assert any(result.ok for result in results), results[0].failures


@pytest.mark.parametrize("name", INVALID)
async def test_broken_case_is_refused_before_anything_is_written(name, tmp_path, out):
    with pytest.raises(ModelError) as refusal:
        await convert(write_case(tmp_path, name), out)
    assert INVALID[name][1] in str(refusal.value).replace(str(tmp_path), "").lower()
    assert not out.exists()
