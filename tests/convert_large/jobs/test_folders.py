"""Folders that transformers.js and onnxruntime-genai load."""

import json

import pytest

from convert_large import convert, convert_batch, verify
from tests import processes
from tests.models import ROWS, chain, contents, layered, model_of, save, weight

BROWSER = {"naming": "transformers-js"}
TYPES = {
    "model.onnx": {},
    "model_fp16.onnx": {"dtype": "fp16"},
    "model_int8.onnx": {"dtype": "int8"},
    "model_q4.onnx": {"dtype": "int4"},
    "model_q4f16.onnx": {"dtype": "int4", "compute": "fp16"},
}


@pytest.fixture(params=["model.onnx", "onnx/model.onnx"])
def model(request, tmp_path):
    path = save(layered(layers=2, width=64), tmp_path / "export" / request.param)
    (tmp_path / "export/config.json").write_text('{"model_type": "bert"}')
    (tmp_path / "export/tokenizer.json").write_text("{}")
    return path


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("way", ["alone", "folder", "file in a batch"])
async def test_types_live_side_by_side(way, model, tmp_path, out):
    for options in TYPES.values():
        if way == "alone":
            await convert(model, out, **BROWSER, **options)
        else:
            source = tmp_path / "export" if way == "folder" else model
            assert (await convert_batch(source, out, **BROWSER, **options)).ok
    assert {name for name in contents(out) if name.endswith(".onnx")} == {
        f"onnx/{n}" for n in TYPES
    }
    counts = {"use_external_data_format": dict.fromkeys(TYPES, 1)}
    assert config_of(out) == {"model_type": "bert", "transformers.js_config": counts}
    assert (out / "tokenizer.json").exists()
    assert (await verify(out)).ok


async def test_converting_into_the_export_itself_keeps_its_config(model, tmp_path):
    report = await convert(model, tmp_path / "export", dtype="int4", **BROWSER)
    assert report.model == tmp_path / "export/onnx/model_q4.onnx"
    assert config_of(tmp_path / "export")["model_type"] == "bert"


async def test_dry_run_writes_no_config(model, out):
    await convert(model, out, dry_run=True, **BROWSER)
    assert not out.exists()


async def test_original_is_preferred_to_the_type_beside_it(model, tmp_path, out):
    other = save(layered(layers=1, width=64), model.with_name("model_fp16.onnx"))
    batch = await convert_batch(tmp_path / "export", out, dtype="fp16", **BROWSER)
    assert (batch.ok, [item.source for item in batch.models], batch.skipped) == (
        True,
        [model],
        (other,),
    )


def test_what_a_model_needs_is_copied_and_the_rest_is_listed(source, out):
    folder, needed = source.parent, ["lora/a.bin", "voices/af.bin", "b.onnx_adapter"]
    for name in [*needed, "pytorch_model.bin"]:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)
    (folder.parent / "private").write_text("secret")
    names = {"adapter_filename": "lora/a.bin", "filename": "model.onnx", "other": "../private"}
    (folder / "genai_config.json").write_text(json.dumps({"model": {"vision": names}}))
    result = processes.run("batch", folder, out)
    assert result.returncode == 0, result.stderr
    assert {name for name in contents(out) if "model" not in name} == {*needed, "genai_config.json"}
    assert "Left out: 1 file" in result.stdout
    assert "pytorch_model.bin" in result.stdout


def test_summary_begins_with_how_much_stayed_float(tmp_path, out):
    model = model_of(chain("h = MatMul x a \n y = MatMul h b"), [*map(weight, "ab")], *ROWS)
    result = processes.run(save(model, tmp_path / "m.onnx"), out, "--dtype", "int4", "--keep", "a")
    assert (
        result.stdout.splitlines()[2]
        == "50% of the weights stayed float, most of them because of --keep."
    )


@pytest.mark.parametrize("job", [convert, convert_batch])
async def test_chat_template_goes_where_transformers_js_looks(job, source, out):
    files = {"config.json": "{}", "tokenizer_config.json": '{"a": 1}', "chat_template.jinja": "é"}
    for name, text in files.items():
        source.with_name(name).write_text(text, "utf-8")
    for _ in range(2):
        result = await job(
            source if job is convert else source.parent, out, naming="transformers-js"
        )
        assert job is convert or result.ok
    assert json.loads((out / "tokenizer_config.json").read_text()) == {"a": 1, "chat_template": "é"}
